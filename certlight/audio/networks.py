"""Networks on waveforms, whose front ends are layers of the network.

Each builder takes the shape of one clip, (1, samples), the number of classes and the sample rate in Hz.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from certlight.errors import require

_MEL_COUNT = 40
_POWER_FLOOR = 1e-4
_MIN_SECONDS = 0.1


class LogMel(nn.Module):
    """Computes log(floor + power) in triangular mel bands, from 32 ms Hann windows every 16 ms.

    The output has shape (batch, mel_count, frames).

    Args:
        sample_rate: The sample rate of the clips, in Hz.
        mel_count: The number of mel bands.
        nyquist_fraction: The upper edge of the highest band, as a fraction of the Nyquist frequency.
        floor: The power that is added to each band before the logarithm.
    """

    window: Tensor
    filterbank: Tensor

    def __init__(
        self, sample_rate: int, mel_count: int = _MEL_COUNT, nyquist_fraction: float = 0.9, floor: float = _POWER_FLOOR
    ) -> None:
        super().__init__()
        self.floor = floor
        window_size = 2 * round(0.016 * sample_rate)
        frequencies = torch.fft.rfftfreq(window_size, 1 / sample_rate)
        filterbank = _build_mel_filterbank(frequencies, mel_count, nyquist_fraction * sample_rate / 2)
        self.register_buffer("filterbank", filterbank, persistent=False)
        self.register_buffer("window", torch.hann_window(window_size), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        frames = x[:, 0].unfold(1, len(self.window), len(self.window) // 2)
        spectrum = torch.view_as_real(torch.fft.rfft(frames * self.window))
        # The power of a loud clip overflows half precision.
        with torch.autocast(x.device.type, enabled=False):
            # Real and imaginary parts are interleaved, so one product sums their squares and applies the filterbank.
            band_power = spectrum.square().flatten(2) @ self.filterbank.repeat_interleave(2, 1).T
            return (band_power + self.floor).log().mT


def _build_mel_filterbank(frequencies: Tensor, mel_count: int, max_frequency: float) -> Tensor:
    """Return (mel_count, len(frequencies)) triangular filters, evenly spaced in mels from 0 to `max_frequency` Hz."""
    max_mel = torch.tensor(1 + max_frequency / 700).log10()
    edges = 700 * (10 ** torch.linspace(0, max_mel, mel_count + 2) - 1)[:, None]
    edge_spacings = edges.diff(dim=0)
    rising_slopes = (frequencies - edges[:-2]) / edge_spacings[:-1]
    falling_slopes = (edges[2:] - frequencies) / edge_spacings[1:]
    return rising_slopes.minimum(falling_slopes).clamp(min=0)


class MeanMaxPool(nn.Module):
    """Concatenates the mean and the maximum over time: (batch, channels, frames) to (batch, 2 * channels)."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x.mean(2), x.amax(2)], 1)


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv1d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [convolution, nn.BatchNorm1d(out_channels), nn.ReLU()]


def _validate_input_shape(input_shape: Sequence[int], sample_rate: int) -> None:
    require(
        len(input_shape) == 2 and input_shape[0] == 1,
        f"The input_shape of an audio network must be (1, samples); got {tuple(input_shape)}.",
    )
    require(
        input_shape[1] / sample_rate >= _MIN_SECONDS,
        f"Clips for an audio network must last >= {_MIN_SECONDS} s; got {input_shape[1]} samples at {sample_rate} Hz.",
    )


def _build_mel_encoder(sample_rate: int, width: int, floor: float) -> list[nn.Module]:
    """Return the layers that map clips to (batch, 2 * width) features."""
    return [
        LogMel(sample_rate, floor=floor),
        nn.BatchNorm1d(_MEL_COUNT),
        *_build_conv_block(_MEL_COUNT, width, 5),
        *_build_conv_block(width, width, 5, stride=2),
        *_build_conv_block(width, width, 5),
        MeanMaxPool(),
    ]


def keyword_cnn(
    input_shape: Sequence[int], classes: int, sample_rate: int, width: int = 64, floor: float = _POWER_FLOOR
) -> nn.Sequential:
    """Build a keyword classifier: log-mel features, then convolutions along time with `width` channels."""
    _validate_input_shape(input_shape, sample_rate)
    return nn.Sequential(*_build_mel_encoder(sample_rate, width, floor), nn.Linear(2 * width, classes))


def speaker_net(
    input_shape: Sequence[int], classes: int, sample_rate: int, width: int = 64, embedding: int = 32
) -> nn.Sequential:
    """Build `keyword_cnn` with a centered embedding of size `embedding` before the last layer, for cosine scoring."""
    _validate_input_shape(input_shape, sample_rate)
    embedding_layers = [nn.Linear(2 * width, embedding, bias=False), nn.BatchNorm1d(embedding, affine=False)]
    encoder = _build_mel_encoder(sample_rate, width, _POWER_FLOOR)
    return nn.Sequential(*encoder, *embedding_layers, nn.Linear(embedding, classes))


def waveform_cnn(input_shape: Sequence[int], classes: int, sample_rate: int, width: int = 48) -> nn.Sequential:
    """Build a classifier on the raw waveform: `width` learned 16 ms filters, pooling, then convolutions along time.

    Every layer has an interval rule, so this network can be certified.
    """
    _validate_input_shape(input_shape, sample_rate)
    return nn.Sequential(
        *_build_conv_block(1, width, round(0.016 * sample_rate), stride=round(0.002 * sample_rate)),
        nn.AvgPool1d(8),
        *_build_conv_block(width, 64, 5, stride=2),
        *_build_conv_block(64, 64, 5, stride=2),
        MeanMaxPool(),
        nn.Linear(128, classes),
    )


# The keys are values of `network.name`, and are stored in runs.
ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "keyword_cnn": keyword_cnn,
    "speaker_net": speaker_net,
    "waveform_cnn": waveform_cnn,
}
