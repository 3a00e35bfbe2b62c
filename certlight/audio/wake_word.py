"""A universal background sound that attacks a wake-word detector (after Li et al. 2019, arXiv 1911.00126)."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.attacks.base import Criterion, compute_input_gradient
from certlight.attacks.losses import log_odds_loss
from certlight.classifier import run_network
from certlight.errors import require
from certlight.randomness import SampleDraws, derive_seed
from certlight.threats import Waveform
from certlight.threats.waveform import get_unpadded_mask
from certlight.utils.contexts import enable_gradients, use_evaluation_mode, use_full_precision
from certlight.utils.validation import validate_fraction, validate_integer

# A fitted sound peaks at this fraction of eps at most, so that rounding never makes the projection clip it.
_MAX_PEAK_FRACTION = 0.999


class WakeWordDetector:
    """A keyword network that activates when one class reaches a probability threshold.

    A background sound is a (samples,) loop. It is mixed into each clip at a random offset and a random gain.

    Args:
        network: Maps clips to logits.
        word: The class index of the wake word.
        threat: Limits the peak of a background sound to `threat.eps`.
        probability: The probability of `word` at or above which the detector activates.
        min_gain: Gains are drawn uniformly between this value and 1.
    """

    def __init__(
        self, network: nn.Module, word: int, threat: Waveform, probability: float = 0.5, min_gain: float = 0.5
    ) -> None:
        validate_fraction("probability", probability, self, allow_zero=False, allow_one=False)
        validate_fraction("min_gain", min_gain, self, allow_zero=False)
        self.network = network
        self.word = word
        self.threat = threat
        self.min_gain = min_gain
        self.log_odds_threshold = math.log(probability / (1 - probability))

    def compute_activation_margin(self, x: Tensor) -> Tensor:
        """Return the (batch,) log-odds of the wake word minus the threshold. A value >= 0 is an activation."""
        labels = torch.full((len(x),), self.word, device=x.device)
        log_odds = -log_odds_loss(run_network(self.network, x), Criterion(labels), None)[0]
        return log_odds - self.log_odds_threshold

    def _sample_offsets_and_gains(self, x: Tensor, sound_length: int, seed: int) -> tuple[list[int], Tensor]:
        offset_fractions, gain_fractions = SampleDraws(x, seed).uniform((2,), "background").unbind(1)
        offsets = (offset_fractions * sound_length).long().tolist()
        gains = 1 - gain_fractions * (1 - self.min_gain)
        return offsets, gains.view(-1, 1, 1)

    def mix_sound(self, x: Tensor, sound: Tensor, seed: int) -> Tensor:
        """Add the looped `sound` to each clip of `x` at a random offset and gain, and project onto the threat."""
        offsets, gains = self._sample_offsets_and_gains(x, len(sound), seed)
        looped_sound = sound.repeat(x.shape[2] // len(sound) + 2)
        backgrounds = torch.stack([looped_sound[None, offset : offset + x.shape[2]] for offset in offsets])
        return self.threat.project(x, backgrounds.mul_(gains).add_(x))

    def _compute_sound_gradient(self, input_gradient: Tensor, x: Tensor, sound_length: int, seed: int) -> Tensor:
        """Apply the transpose of `mix_sound`. Autograd would allocate a whole loop of zeros for each clip."""
        offsets, gains = self._sample_offsets_and_gains(x, sound_length, seed)
        loop_gradient = x.new_zeros(x.shape[2] // sound_length + 2, sound_length)
        background_gradients = (input_gradient * gains * get_unpadded_mask(x))[:, 0]
        for offset, background_gradient in zip(offsets, background_gradients, strict=True):
            loop_gradient.view(-1)[offset : offset + len(background_gradient)] += background_gradient
        return loop_gradient.sum(0)

    def fit(
        self, x: Tensor, should_activate: bool, sound_length: int, steps: int = 200, batch_size: int = 32, seed: int = 0
    ) -> Tensor:
        """Optimize a (sound_length,) sound that makes the training clips `x` activate the detector, or prevents it."""
        require(len(x) > 0, "A background sound needs >= 1 training clip; got 0.")
        validate_integer("sound_length", sound_length)
        validate_integer("steps", steps)
        validate_integer("batch_size", batch_size)
        eps = self.threat.eps
        generator = torch.Generator().manual_seed(seed)
        sound = (0.1 * eps * (2 * torch.rand(sound_length, generator=generator) - 1)).to(x)
        with use_evaluation_mode(self.network), use_full_precision(x.device), enable_gradients():
            optimizer = torch.optim.Adam([sound], lr=0.1 * eps)
            for step in range(steps):
                x_batch = x[torch.randint(len(x), (batch_size,), generator=generator)]
                step_seed = derive_seed(seed, step)
                x_mixed = self.mix_sound(x_batch, sound, step_seed).requires_grad_()
                margins = self.compute_activation_margin(x_mixed)
                losses = F.softplus(-margins if should_activate else margins)
                input_gradient = compute_input_gradient(losses, x_mixed)
                sound.grad = self._compute_sound_gradient(input_gradient, x_batch, sound_length, step_seed)
                optimizer.step()
                sound.clamp_(-_MAX_PEAK_FRACTION * eps, _MAX_PEAK_FRACTION * eps)
        return sound.detach()

    @torch.no_grad()
    def compute_error_rates(
        self, batches: Iterable[Sequence[Tensor]], sound: Tensor, draw_count: int = 5, seed: int = 0
    ) -> dict[str, float]:
        """Return the miss rate and the false activation rate, with `sound` mixed into each clip `draw_count` times."""
        validate_integer("draw_count", draw_count)
        confusion_counts = torch.zeros(4, dtype=torch.long)
        for x, y in batches:
            with use_evaluation_mode(self.network), use_full_precision(x.device):
                for draw_index in range(draw_count):
                    x_mixed = self.mix_sound(x, sound, derive_seed(seed, "test", draw_index))
                    is_activated = self.compute_activation_margin(x_mixed) >= 0
                    confusion_counts += torch.bincount(2 * (y == self.word) + is_activated, minlength=4).cpu()
        true_negatives, false_positives, false_negatives, true_positives = confusion_counts.tolist()
        positive_count = false_negatives + true_positives
        negative_count = true_negatives + false_positives
        require(positive_count > 0, f"A miss rate needs >= 1 clip of the wake word, class {self.word}; got 0.")
        require(negative_count > 0, f"A false activation rate needs >= 1 clip that is not of class {self.word}; got 0.")
        return {"missed": false_negatives / positive_count, "false_activations": false_positives / negative_count}
