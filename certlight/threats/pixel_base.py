"""The base class of threats under which some pixels of an image may take any value."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from certlight.errors import require
from certlight.threats.base import Threat


@dataclass(frozen=True)
class PixelThreat(Threat):
    """Some pixels of a (batch, channels, height, width) image may take any value in `valid_range`."""

    default_certifiers: ClassVar[tuple[str, ...]] = ("ibp",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            all(map(math.isfinite, self.valid_range)),
            f"{type(self).__name__}.valid_range must be finite, because it is the only limit on a changed pixel; "
            f"got {self.valid_range}.",
        )

    def check_inputs(self, x: Tensor) -> None:
        self.check_fits(x)
        super().check_inputs(x)

    def check_fits(self, x: Tensor) -> None:
        """Reject a batch `x` to whose shape the threat does not apply."""
        require(x.dim() == 4, f"{self} needs inputs of shape (batch, channels, height, width); got {tuple(x.shape)}.")

    def get_pixel_bounds(self, x: Tensor, scale: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
        """Return the lower and upper bounds of a changed pixel.

        They interpolate between `x` at `scale` 0 and `valid_range` at `scale` 1, which lets training ramp them up.
        """
        low, high = self.valid_range
        lower = x * (1 - scale) + low * scale
        upper = x * (1 - scale) + high * scale
        return lower, upper
