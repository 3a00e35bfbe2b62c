"""The Linf threat on zero-padded audio clips."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from certlight.errors import require
from certlight.threats.lp import Linf


def get_unpadded_mask(x: Tensor) -> Tensor:
    """Return the (batch, 1, samples) mask that is true up to the last nonzero sample of each clip."""
    positions = torch.arange(1, x.shape[-1] + 1, device=x.device, dtype=torch.float32)
    lengths = (x.detach().sign().abs_() * positions).amax(tuple(range(1, x.dim())), keepdim=True)
    return positions <= lengths


@dataclass(frozen=True)
class Waveform(Linf):
    """Every sample of a (batch, channels, samples) clip may change by up to `eps`, except for trailing zero padding.

    Args:
        eps: The radius, where full scale is 1: 0.001 is 33 levels of 16-bit audio.
    """

    kind: ClassVar[str] = "waveform"
    example: ClassVar[str] = "--threat.eps 0.001"
    norm: ClassVar[float | None] = math.inf
    is_box: ClassVar[bool] = True
    is_audio: ClassVar[bool] = True

    valid_range: tuple[float, float] = field(default=(-1.0, 1.0), kw_only=True)

    def check_inputs(self, x: Tensor) -> None:
        require(x.dim() == 3, f"{self} needs clips of shape (batch, channels, samples); got {tuple(x.shape)}.")
        super().check_inputs(x)

    def get_input_bounds(self, x: Tensor, scale: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
        radius = get_unpadded_mask(x).to(x.dtype) * (scale * self.eps)
        lower = (x - radius).clamp_(*self.valid_range)
        upper = (x + radius).clamp_(*self.valid_range)
        return lower, upper

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        return candidate.clamp(*self.get_input_bounds(x))

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        is_padding_unchanged = (get_unpadded_mask(x) | (candidate == 0)).flatten(1).all(1)
        return super().contains(x, candidate) & is_padding_unchanged
