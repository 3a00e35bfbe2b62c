"""Reading, writing, padding and measuring audio clips."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from certlight.errors import InputError, require
from certlight.threats.waveform import get_unpadded_mask
from certlight.utils.importing import import_extra

SUFFIXES = {".wav", ".flac"}
MAX_SECONDS = 60
# The 16-bit PCM value that corresponds to an amplitude of 1.
PCM_FULL_SCALE = 32768
# Floating-point files may overshoot full scale. A higher peak indicates unscaled integer samples.
_MAX_PEAK = 2
# The resampling filter needs some input beyond the last sample that is kept.
_RESAMPLING_MARGIN_SECONDS = 0.1
# Nonzero, so that silence at the end of a clip is not mistaken for padding, and far below any quantization step.
_END_MARKER = 2.0**-40


def read_header(path: Path) -> tuple[int, float]:
    """Return the sample rate in Hz and the duration in seconds of an audio file, reading only its header."""
    soundfile = import_extra("soundfile", "audio")
    try:
        with path.open("rb") as file:
            header = soundfile.info(file)
    except (soundfile.SoundFileError, OSError) as error:
        raise InputError(f"Cannot read {path} as WAV or FLAC: {getattr(error, 'error_string', error)}") from error
    require(header.frames > 0, f"{path} is empty: it contains 0 samples.")
    return header.samplerate, header.duration


def read_clip(path: Path, sample_rate: int, max_samples: int | None = None) -> Tensor:
    """Read an audio file as a (samples,) mono clip, resampled to `sample_rate` and truncated to `max_samples`."""
    from scipy.signal import resample_poly  # slow to import

    soundfile = import_extra("soundfile", "audio")
    file_sample_rate, seconds = read_header(path)
    if max_samples is not None:
        seconds = min(seconds, max_samples / sample_rate)
    require(seconds <= MAX_SECONDS, f"{path} lasts {seconds:.0f} s. Split it into clips of at most {MAX_SECONDS} s.")
    frame_count = math.ceil((seconds + _RESAMPLING_MARGIN_SECONDS) * file_sample_rate)
    try:
        with path.open("rb") as file:
            channels, _ = soundfile.read(file, frame_count, always_2d=True)
    except soundfile.SoundFileError as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'error_string', error)}") from error
    waveform = channels.mean(1)
    require(np.isfinite(waveform).all(), f"{path} contains samples that are not finite.")
    require(waveform.any(), f"{path} is silent: all of the {len(waveform)} samples that were read are 0.")
    peak = np.abs(waveform).max()
    require(peak <= _MAX_PEAK, f"The peak of {path} must be <= {_MAX_PEAK}, where full scale is 1; got {peak:g}.")
    if file_sample_rate != sample_rate:
        waveform = resample_poly(waveform, sample_rate, file_sample_rate)
    return torch.from_numpy(waveform[:max_samples].clip(-1, 1)).float()


def padded(clips: Sequence[Tensor], samples: int | None = None) -> Tensor:
    """Stack one-dimensional `clips` into a zero-padded batch of shape (len(clips), 1, samples).

    `samples` defaults to the length of the longest clip. A clip that ends in an exact zero gets a tiny nonzero last
    sample, which keeps its trailing silence distinct from the padding.
    """
    x = clips[0].new_zeros(len(clips), 1, samples or max(map(len, clips)))
    for padded_clip, clip in zip(x[:, 0], clips, strict=True):
        padded_clip[: len(clip)] = clip
        if len(clip) and clip[-1] == 0:
            padded_clip[len(clip) - 1] = _END_MARKER
    return x


def get_clip_lengths(x: Tensor) -> Tensor:
    """Return the (batch,) number of samples that precede the padding of each clip."""
    return get_unpadded_mask(x)[:, 0].sum(1)


def validate_clips(x: Tensor) -> None:
    """Raise `InputError` unless `x` is a floating-point (batch, 1, samples) batch of non-silent clips in [-1, 1]."""
    require(x.dim() == 3 and x.shape[1] == 1, f"Clips must have shape (batch, 1, samples); got {tuple(x.shape)}.")
    require(x.numel() > 0, f"Clips must not be empty; got shape {tuple(x.shape)}.")
    require(x.is_floating_point(), f"Clips must be floating point; got {x.dtype}.")
    peaks = x.detach().abs().amax((1, 2))
    max_peak = float(peaks.max())
    require(max_peak <= 1, f"Clips must lie in [-1, 1]; got a peak of {max_peak:g}.")
    silent_indices = (peaks < 0.5 / PCM_FULL_SCALE).nonzero()[:, 0].tolist()
    if silent_indices:
        raise InputError(f"Clip {silent_indices[0]} is silent, so distortion relative to its peak is undefined.")


def quantize_clips(x: Tensor) -> Tensor:
    """Round `x` to the values that a 16-bit PCM file can store."""
    return (x * PCM_FULL_SCALE).round().clamp(-PCM_FULL_SCALE, PCM_FULL_SCALE - 1) / PCM_FULL_SCALE


def encode_wav(clip: Tensor, sample_rate: int) -> bytes:
    """Encode a (samples,) clip as the contents of a 16-bit WAV file."""
    soundfile = import_extra("soundfile", "audio")
    pcm_samples = (quantize_clips(clip.detach()) * PCM_FULL_SCALE).short().cpu().numpy()
    buffer = io.BytesIO()
    soundfile.write(buffer, pcm_samples, sample_rate, "PCM_16", format="WAV")
    return buffer.getvalue()


def compute_distortion_db(x: Tensor, x_adv: Tensor) -> Tensor:
    """Return the (batch,) distortion in dB: 20 log10(peak of the perturbation / peak of the clean clip)."""
    perturbation_peaks = (x_adv - x).flatten(1).abs().amax(1)
    clean_peaks = x.flatten(1).abs().amax(1)
    return 20 * (perturbation_peaks / clean_peaks).log10()
