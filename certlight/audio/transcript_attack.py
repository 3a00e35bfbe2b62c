"""A targeted attack on speech recognizers.

See Carlini and Wagner 2018, arXiv 1801.01944, and for the psychoacoustic stage Qin et al. 2019, arXiv 1903.10346.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from certlight.attacks.base import compute_input_gradient
from certlight.audio.clips import PCM_FULL_SCALE, get_clip_lengths, quantize_clips, validate_clips
from certlight.audio.psychoacoustics import MaskingThreshold, validate_masking_length
from certlight.audio.recognizers import Recognizer
from certlight.errors import require
from certlight.threats.waveform import get_unpadded_mask
from certlight.utils.contexts import enable_gradients, use_evaluation_mode, use_full_precision
from certlight.utils.validation import validate_finite, validate_integer, validate_positive

# The step size decays linearly over this many steps, to converge, and then restarts, to leave a local minimum.
_RESTART_PERIOD = 100
# After a success, the bound becomes this fraction of the successful perturbation's peak.
_BOUND_DECAY = 0.8


class TranscriptAttackResult(NamedTuple):
    """The output of `TranscriptAttack`. All clips are quantized to 16 bits.

    Attributes:
        x_clean: The input clips.
        x_adv: For each clip, the success with the smallest peak perturbation, or the last iterate if there is none.
        is_success: (batch,) whether `x_adv` is transcribed as the target.
        step_counts: (batch,) the number of steps that were spent on each clip.
    """

    x_clean: Tensor
    x_adv: Tensor
    is_success: Tensor
    step_counts: Tensor


@dataclass(frozen=True)
class _TranscriptProblem:
    """A batch of clips and their targets. The model receives only 16-bit values, so a success survives being saved."""

    recognizer: Recognizer
    x: Tensor
    lengths: Tensor
    unpadded_mask: Tensor
    target_texts: list[str]
    target_token_ids: list[list[int]]

    @classmethod
    def from_clips(cls, recognizer: Recognizer, x: Tensor, targets: Sequence[str]) -> Self:
        validate_clips(x)
        require(len(targets) == len(x), f"targets must have one text for each of {len(x)} clips; got {len(targets)}.")
        x = x.detach().clone()
        lengths = get_clip_lengths(x)
        x_quantized = quantize_clips(x)
        texts = [recognizer.normalize_text(target) for target in targets]
        with torch.no_grad():
            frame_counts = [len(log_probs) for log_probs in recognizer(x_quantized, lengths)]
        token_ids = [recognizer.encode_text(text, count) for text, count in zip(texts, frame_counts, strict=True)]
        return cls(recognizer, x_quantized, lengths, get_unpadded_mask(x), texts, token_ids)

    @property
    def peaks(self) -> Tensor:
        """The (batch, 1, 1) peak amplitude of each clean clip."""
        return self.x.abs().amax((1, 2), keepdim=True)

    def evaluate_perturbations(self, indices: Tensor, perturbations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the perturbed clips at `indices`, whether each is transcribed as its target, and the CTC gradient."""
        x_adv = quantize_clips(self.x[indices] + perturbations).requires_grad_()
        log_probs = self.recognizer(x_adv, self.lengths[indices])
        index_list = indices.tolist()
        is_success = [
            self.recognizer.decode_greedy(clip_log_probs) == self.target_texts[index]
            for clip_log_probs, index in zip(log_probs, index_list, strict=True)
        ]
        losses = self.recognizer.compute_ctc_losses(log_probs, [self.target_token_ids[index] for index in index_list])
        gradient = compute_input_gradient(losses, x_adv)
        return x_adv.detach(), torch.tensor(is_success, device=indices.device), gradient


class _GradientMomentum:
    """An exponential moving average of each clip's gradients, each normalized to a root mean square of 1."""

    def __init__(self, problem: _TranscriptProblem) -> None:
        self.average = torch.zeros_like(problem.x)
        self.lengths = problem.lengths.view(-1, 1, 1)

    def update_direction(self, indices: Tensor, gradient: Tensor) -> Tensor:
        """Add the `gradient` of the clips at `indices` to their averages, and return those averages."""
        root_mean_square = (gradient.square().sum(2, keepdim=True) / self.lengths[indices]).sqrt()
        self.average[indices] = self.average[indices].lerp(gradient / root_mean_square.clamp(min=1e-30), 0.2)
        return self.average[indices]


@dataclass
class TranscriptAttack:
    """Minimizes the CTC loss of a target text within an Linf bound, which shrinks after each success.

    Args:
        steps: The maximum number of steps for each clip.
        start_db: The initial bound, in dB relative to the clip's peak.
        stop_db: A clip stops once it succeeds at this distortion or less. By default every step is taken.
        relative_step_size: The root mean square of the largest step, as a fraction of the bound.
        masking_steps: The number of steps of `apply_masking`.
    """

    steps: int = 1000
    start_db: float = -20.0
    stop_db: float | None = None
    relative_step_size: float = 0.1
    masking_steps: int = 500

    def __post_init__(self) -> None:
        validate_integer("steps", self.steps, self)
        validate_finite("start_db", self.start_db, self)
        if self.stop_db is not None:
            validate_finite("stop_db", self.stop_db, self)
        validate_positive("relative_step_size", self.relative_step_size, self)
        validate_integer("masking_steps", self.masking_steps, self, minimum=0)

    def validate_inputs(self, recognizer: Recognizer, x: Tensor, targets: Sequence[str]) -> None:
        """Reject a clip that is too quiet or too short, and a target that the model cannot emit within its clip."""
        with use_evaluation_mode(recognizer):
            problem = self._build_problem(recognizer, x, targets)
        if self.masking_steps:
            validate_masking_length(int(problem.lengths.min()), recognizer.sample_rate)

    def _build_problem(self, recognizer: Recognizer, x: Tensor, targets: Sequence[str]) -> _TranscriptProblem:
        problem = _TranscriptProblem.from_clips(recognizer, x, targets)
        min_peak = problem.peaks.min()
        require(
            min_peak * 10 ** (self.start_db / 20) * PCM_FULL_SCALE >= 1,
            f"A clip with a peak of {float(min_peak):.3g} is too quiet: start_db {self.start_db:g} allows less than "
            "one 16-bit quantization step.",
        )
        return problem

    def __call__(
        self, recognizer: Recognizer, x: Tensor, targets: Sequence[str], on_step: Callable[[], None] = lambda: None
    ) -> TranscriptAttackResult:
        """Attack the (batch, 1, samples) clips `x`, with one target text for each. `on_step` runs after each step."""
        with use_evaluation_mode(recognizer), use_full_precision(x.device), enable_gradients():
            return self._minimize_distortion(self._build_problem(recognizer, x, targets), on_step)

    def _minimize_distortion(self, problem: _TranscriptProblem, on_step: Callable[[], None]) -> TranscriptAttackResult:
        active_indices = torch.arange(len(problem.x), device=problem.x.device)
        result = TranscriptAttackResult(
            x_clean=problem.x,
            x_adv=problem.x.clone(),
            is_success=torch.zeros_like(active_indices, dtype=torch.bool),
            step_counts=torch.zeros_like(active_indices),
        )
        perturbations = torch.zeros_like(problem.x)
        momentum = _GradientMomentum(problem)
        bounds = problem.peaks * 10 ** (self.start_db / 20)
        stop_norms = problem.peaks * (0 if self.stop_db is None else 10 ** (self.stop_db / 20))
        for step in range(self.steps):
            x_adv, is_success, gradient = problem.evaluate_perturbations(active_indices, perturbations[active_indices])
            norms = (x_adv - problem.x[active_indices]).abs().amax(2, keepdim=True)

            keep_mask = is_success | ~result.is_success[active_indices]
            result.x_adv[active_indices[keep_mask]] = x_adv[keep_mask]
            result.is_success[active_indices[is_success]] = True
            result.step_counts[active_indices] += 1

            bounds[active_indices[is_success]] = _BOUND_DECAY * norms[is_success]
            quantized_bounds = (bounds[active_indices] * PCM_FULL_SCALE).floor() / PCM_FULL_SCALE
            step_size = self.relative_step_size * (1 - step % _RESTART_PERIOD / _RESTART_PERIOD)
            direction = momentum.update_direction(active_indices, gradient)
            updated = perturbations[active_indices] - step_size * bounds[active_indices] * direction
            projected = updated.clamp(-quantized_bounds, quantized_bounds)
            perturbations[active_indices] = projected * problem.unpadded_mask[active_indices]

            has_reached_stop_db = is_success & (norms <= stop_norms[active_indices]).flatten()
            has_nonzero_bound = (quantized_bounds > 0).flatten()
            active_indices = active_indices[~has_reached_stop_db & has_nonzero_bound]
            on_step()
            if len(active_indices) == 0:
                break
        return result

    def apply_masking(
        self,
        recognizer: Recognizer,
        x: Tensor,
        targets: Sequence[str],
        result: TranscriptAttackResult,
        on_step: Callable[[], None] = lambda: None,
    ) -> tuple[Tensor, Tensor]:
        """Move each successful perturbation of `result` below its clip's masking threshold. Its peak may grow.

        The loss is CTC + alpha * log(1 + excess power). Alpha rises while the transcript is the target, and falls
        otherwise.

        Returns:
            For each clip, the success with the lowest excess power; and that power before and after this stage, of
            shape (2, batch). A clip on which the first stage failed is unchanged, and its powers are NaN.
        """
        with use_evaluation_mode(recognizer), use_full_precision(x.device), enable_gradients():
            return self._minimize_excess_power(_TranscriptProblem.from_clips(recognizer, x, targets), result, on_step)

    def _minimize_excess_power(
        self, problem: _TranscriptProblem, result: TranscriptAttackResult, on_step: Callable[[], None]
    ) -> tuple[Tensor, Tensor]:
        best_clips = result.x_adv.clone()
        excess_powers = problem.x.new_full((2, len(problem.x)), math.nan)
        indices = result.is_success.nonzero()[:, 0]
        if len(indices) == 0:
            return best_clips, excess_powers
        lengths = problem.lengths[indices].tolist()
        thresholds = [
            MaskingThreshold.from_clip(clip[:length], problem.recognizer.sample_rate)
            for clip, length in zip(problem.x[indices, 0], lengths, strict=True)
        ]

        def compute_excess_powers(perturbations: Tensor) -> Tensor:
            powers = [
                threshold.compute_excess_power(perturbation[:length])
                for threshold, perturbation, length in zip(thresholds, perturbations[:, 0], lengths, strict=True)
            ]
            return torch.stack(powers)

        perturbations = (best_clips - problem.x)[indices]
        excess_powers[:, indices] = compute_excess_powers(perturbations)
        alpha = torch.ones_like(perturbations[:, :, :1])
        initial_step_sizes = self.relative_step_size * perturbations.abs().amax(2, keepdim=True) / 3
        momentum = _GradientMomentum(problem)
        for step in range(self.masking_steps):
            x_adv, is_success, ctc_gradient = problem.evaluate_perturbations(indices, perturbations)
            quantized_perturbations = (x_adv - problem.x[indices]).requires_grad_()
            powers = compute_excess_powers(quantized_perturbations)

            is_improved = is_success & (powers < excess_powers[1, indices])
            best_clips[indices[is_improved]] = x_adv[is_improved]
            excess_powers[1, indices[is_improved]] = powers.detach()[is_improved]

            # The logarithm is needed because the power spans many orders of magnitude.
            gradient = ctc_gradient + alpha * compute_input_gradient(powers.log1p(), quantized_perturbations)
            alpha = (alpha * torch.where(is_success, 1.2, 0.8).view(-1, 1, 1)).clamp(1e-3, 1e3)
            step_sizes = initial_step_sizes * (1 - step / self.masking_steps)
            direction = momentum.update_direction(indices, gradient)
            perturbations = (perturbations - step_sizes * direction) * problem.unpadded_mask[indices]
            on_step()
        return best_clips, excess_powers
