"""The frequency masking threshold of a clip, below which added sound is hard to hear.

See Qin et al. 2019, arXiv 1903.10346.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from certlight.errors import require

# Powers are scaled so that the peak of the clean clip's spectrogram is at this level.
_PEAK_LEVEL_DB = 96.0
_MIN_MASKER_SPACING_BARK = 0.5


def _get_window_size(sample_rate: int) -> int:
    return 4 * round(0.032 * sample_rate)


def validate_masking_length(length: int, sample_rate: int) -> None:
    """Raise `InputError` if a clip of `length` samples is shorter than one analysis window."""
    window_size = _get_window_size(sample_rate)
    require(length >= window_size, f"Psychoacoustic masking needs clips of >= {window_size} samples; got {length}.")


@dataclass(frozen=True)
class MaskingThreshold:
    """The masking threshold of one clip, in 128 ms windows every 32 ms.

    Attributes:
        threshold: The (frames, frequencies) threshold as a power, on a scale where the clip's peak is 96 dB.
        window: The analysis window.
        power_scale: The factor that converts a squared STFT magnitude to that scale.
    """

    threshold: Tensor
    window: Tensor
    power_scale: float

    @classmethod
    def from_clip(cls, clip: Tensor, sample_rate: int) -> Self:
        """Compute the threshold of a clean, unpadded (samples,) clip."""
        validate_masking_length(len(clip), sample_rate)
        window = torch.hann_window(_get_window_size(sample_rate)).to(clip)
        power = _compute_power_spectrogram(clip, window)
        power_scale = 10 ** (_PEAK_LEVEL_DB / 10) / float(power.max())
        frequencies = torch.fft.rfftfreq(len(window), 1 / sample_rate, dtype=torch.float64).clamp(min=20)
        barks = _convert_to_bark(frequencies)
        hearing_threshold_db = _compute_hearing_threshold_db(frequencies)
        frame_thresholds = [
            _compute_frame_threshold(frame_power, barks, hearing_threshold_db)
            for frame_power in (power_scale * power).cpu().double()
        ]
        return cls(torch.stack(frame_thresholds).to(clip), window, power_scale)

    def compute_excess_power(self, perturbation: Tensor) -> Tensor:
        """Return the mean power by which a (samples,) `perturbation` exceeds the threshold."""
        power = self.power_scale * _compute_power_spectrogram(perturbation, self.window)
        return (power - self.threshold).relu().mean()


def _compute_power_spectrogram(waveform: Tensor, window: Tensor) -> Tensor:
    """Return the (frames, frequencies) power. Half a window of zero padding at each end covers every sample."""
    size = len(window)
    spectrum = torch.stft(waveform, size, size // 4, window=window, pad_mode="constant", return_complex=True)
    return torch.view_as_real(spectrum).square().sum(2).T


def _convert_to_bark(frequencies: Tensor) -> Tensor:
    return 13 * (0.00076 * frequencies).atan() + 3.5 * (frequencies / 7500).square().atan()


def _compute_hearing_threshold_db(frequencies: Tensor) -> Tensor:
    """Return the absolute threshold of hearing at `frequencies`, which are in Hz."""
    kilohertz = frequencies / 1000
    levels = 3.64 * kilohertz**-0.8 - 6.5 * (-0.6 * (kilohertz - 3.3) ** 2).exp() + 0.001 * kilohertz**4 - 12
    return levels.clamp(max=200)


def _find_maskers(power: Tensor, barks: Tensor, hearing_threshold_db: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (maskers, 1) frequencies in Bark and levels in dB of one frame's maskers.

    A masker is a local maximum of `power` that is audible and is the loudest within half a Bark.
    """
    is_peak = (power[1:-1] > power[:-2]) & (power[1:-1] > power[2:])
    peak_indices = is_peak.nonzero()[:, 0] + 1
    peak_levels = 10 * (power[peak_indices - 1] + power[peak_indices] + power[peak_indices + 1]).log10()
    is_audible = peak_levels > hearing_threshold_db[peak_indices]
    maskers: list[tuple[float, float]] = []
    for bark, level in zip(barks[peak_indices][is_audible].tolist(), peak_levels[is_audible].tolist(), strict=True):
        if not maskers or bark - maskers[-1][0] >= _MIN_MASKER_SPACING_BARK:
            maskers.append((bark, level))
        elif level > maskers[-1][1]:
            maskers[-1] = (bark, level)
    masker_barks, masker_levels = torch.tensor(maskers, dtype=torch.float64).view(-1, 2, 1).unbind(1)
    return masker_barks, masker_levels


def _compute_frame_threshold(power: Tensor, barks: Tensor, hearing_threshold_db: Tensor) -> Tensor:
    """Return one frame's threshold as a power: the threshold of hearing plus the spreading function of each masker."""
    masker_barks, masker_levels = _find_maskers(power, barks, hearing_threshold_db)
    slopes = torch.where(barks > masker_barks, -27 + 0.37 * (masker_levels - 40).clamp(min=0), 27)
    masker_thresholds_db = masker_levels - 6.025 - 0.275 * masker_barks + slopes * (barks - masker_barks)
    thresholds_db = torch.cat([masker_thresholds_db, hearing_threshold_db[None]])
    return (thresholds_db * math.log(10) / 10).exp().sum(0)
