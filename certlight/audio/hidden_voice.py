"""The hidden-voice transforms (Abdullah et al. 2019, arXiv 1904.05734), which distort a clip without gradients.

The attack succeeds if the model's output is unchanged. Intelligibility to a human listener is not measured.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from certlight.audio.clips import get_clip_lengths, validate_clips
from certlight.errors import make_unknown_name_error
from certlight.randomness import SampleDraws
from certlight.threats.waveform import get_unpadded_mask
from certlight.utils.validation import validate_parameter

_WINDOW_MILLISECONDS = (0.5, 1, 2, 4, 8, 16, 24, 32, 48, 64)
# The parameter of each transform at each severity level, in ascending order. `HiddenVoice` gives the units.
SEVERITY_LEVELS: dict[str, Sequence[float]] = {
    "inversion": _WINDOW_MILLISECONDS,
    "phase": _WINDOW_MILLISECONDS,
    "tone": (-36, -30, -24, -18, -12, -9, -6, -3, 0, 6),
    "speed": (1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.4, 1.5, 1.75, 2),
}
LEVEL_COUNT = len(_WINDOW_MILLISECONDS)
_DEFAULT_TONE_NYQUIST_FRACTION = 0.97


def _transform_windows(
    x: Tensor, window_size: int, transform: Callable[[Tensor], Tensor], lengths: Tensor | None
) -> Tensor:
    """Apply `transform` to each complete window of each clip. The remainder at the end of a clip is unchanged."""
    validate_parameter("window_size", window_size, window_size >= 2, ">= 2 samples")
    if window_size > x.shape[2]:
        return x
    if lengths is None:
        lengths = get_clip_lengths(x)
    windowed_size = x.shape[2] // window_size * window_size
    windows = x[..., :windowed_size].unflatten(2, (-1, window_size))
    transformed = torch.cat([transform(windows).flatten(2), x[..., windowed_size:]], 2)
    windowed_lengths = lengths // window_size * window_size
    is_in_window = torch.arange(x.shape[2], device=x.device) < windowed_lengths.view(-1, 1, 1)
    return torch.where(is_in_window, transformed, x)


def reverse_windows(x: Tensor, window_size: int, lengths: Tensor | None = None) -> Tensor:
    """Apply time-domain inversion: reverse each window of `window_size` samples."""
    return _transform_windows(x, window_size, lambda windows: windows.flip(3), lengths)


def randomize_phase(x: Tensor, window_size: int, seed: int = 0, lengths: Tensor | None = None) -> Tensor:
    """Give each window random phases and keep its magnitude spectrum. The result may exceed full scale."""

    def randomize_windows(windows: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(windows)
        phases = 2 * math.pi * SampleDraws(x, seed).uniform(spectrum.shape[1:], "phase")
        complex_bins = slice(1, (window_size + 1) // 2)  # the DC and Nyquist bins must stay real
        spectrum[..., complex_bins] = torch.polar(spectrum.abs(), phases)[..., complex_bins]
        return torch.fft.irfft(spectrum, window_size)

    return _transform_windows(x, window_size, randomize_windows, lengths)


def add_tone(x: Tensor, hertz: float, level_db: float, sample_rate: int) -> Tensor:
    """Apply high-frequency addition: add a sine wave whose peak is `level_db` relative to each clip's peak."""
    nyquist = sample_rate / 2
    validate_parameter("hertz", hertz, 0 < hertz < nyquist, f"> 0 and below the Nyquist frequency, {nyquist:g} Hz")
    phases = torch.arange(x.shape[2], dtype=torch.float64) * (2 * math.pi * hertz / sample_rate)
    amplitudes = x.abs().amax(2, keepdim=True) * 10 ** (level_db / 20)
    return x + get_unpadded_mask(x) * phases.sin().to(x) * amplitudes


def scale_time(x: Tensor, speed: float) -> Tensor:
    """Apply time scaling: drop samples, which also raises the pitch. Padding fills the end of the shortened clip."""
    validate_parameter("speed", speed, 1 <= speed < math.inf, "finite and >= 1")
    size = x.shape[2]
    source_indices = (torch.arange(size, dtype=torch.float64) * speed).long().to(x.device)
    return x[..., source_indices.clamp(max=size - 1)] * (source_indices < size)


@dataclass(frozen=True)
class HiddenVoice:
    """A mixture of the four transforms. Those set to None are skipped, and a clip that exceeds full scale is rescaled.

    Args:
        inversion: The window of time-domain inversion, in milliseconds.
        phase: The window of phase randomization, in milliseconds.
        tone: The level of the added tone, in dB relative to the clip's peak.
        speed: The factor of time scaling, >= 1.
        hertz: The frequency of the tone. The default is 0.97 of the Nyquist frequency.
    """

    inversion: float | None = None
    phase: float | None = None
    tone: float | None = None
    speed: float | None = None
    hertz: float | None = None

    @classmethod
    def from_level(cls, transforms: Sequence[str], level: int, hertz: float | None = None) -> Self:
        """Build the mixture of `transforms` at severity `level`, from 1 to `LEVEL_COUNT`."""
        validate_parameter("level", level, 1 <= level <= LEVEL_COUNT, f"in [1, {LEVEL_COUNT}]")
        for name in transforms:
            if name not in SEVERITY_LEVELS:
                raise make_unknown_name_error("hidden-voice transform", name, SEVERITY_LEVELS)
        return cls(**{name: SEVERITY_LEVELS[name][level - 1] for name in transforms}, hertz=hertz)

    def __call__(self, x: Tensor, sample_rate: int, seed: int = 0) -> Tensor:
        """Return the distorted clips."""
        validate_clips(x)
        if self.speed is not None:
            x = scale_time(x, self.speed)
        lengths = get_clip_lengths(x)
        if self.inversion is not None:
            x = reverse_windows(x, round(self.inversion * sample_rate / 1000), lengths)
        if self.phase is not None:
            x = randomize_phase(x, round(self.phase * sample_rate / 1000), seed, lengths)
        if self.tone is not None:
            hertz = _DEFAULT_TONE_NYQUIST_FRACTION * sample_rate / 2 if self.hertz is None else self.hertz
            x = add_tone(x, hertz, self.tone, sample_rate)
        return x / x.abs().amax(2, keepdim=True).clamp(min=1)


@torch.no_grad()
def search_severity_levels(
    predict: Callable[[Tensor], Sequence[Any]],
    x: Tensor,
    sample_rate: int,
    transforms: Sequence[str],
    hertz: float | None = None,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Apply the mixture of `transforms` at every severity level, because success is not monotonic in the level.

    A level succeeds if it changes the clip and leaves a non-empty output unchanged.

    Args:
        predict: Returns the model's label or transcript for each clip of a batch. An empty string means no output.

    Returns:
        A (batch, levels) mask of successes, and each clip at its highest successful level (unchanged if it has none).
    """
    mixtures = [HiddenVoice.from_level(transforms, level, hertz) for level in range(1, LEVEL_COUNT + 1)]
    clean_outputs = predict(x)
    strongest_clips = x
    success_masks = []
    for mixture in mixtures:
        x_adv = mixture(x, sample_rate, seed)
        has_same_output = [
            output == clean_output and clean_output != ""
            for output, clean_output in zip(predict(x_adv), clean_outputs, strict=True)
        ]
        is_modified = (x_adv != x).flatten(1).any(1)  # a clip that is shorter than one window is not
        is_success = x.new_tensor(has_same_output).bool() & is_modified
        success_masks.append(is_success)
        strongest_clips = torch.where(is_success.view(-1, 1, 1), x_adv, strongest_clips)
    return torch.stack(success_masks, 1), strongest_clips
