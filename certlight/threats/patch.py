"""The patch threat: one rectangle of the image may take any content."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from certlight.errors import require
from certlight.threats.pixel_base import PixelThreat
from certlight.utils.validation import validate_integer, validate_parameter

if TYPE_CHECKING:
    from certlight.attacks import Attack, AttackPlan


def parse_size(size: Any, name: str) -> tuple[int, int]:
    """Return the (height, width) for an integer or a pair `size`. `name` is the parameter's name in the error."""
    lengths = list(size) if isinstance(size, Sequence) else [size, size]
    validate_parameter(name, size, len(lengths) == 2, "an integer or [height, width]")
    for length in lengths:
        validate_integer(name, length)
    return int(lengths[0]), int(lengths[1])


@dataclass(frozen=True)
class Patch(PixelThreat):
    """One axis-aligned rectangle, at any location entirely inside the image, may take any content.

    Locations are indexed in row-major order of the rectangle's top left corner.

    Args:
        size: The side length, or [height, width], in pixels of the image before any resizing.
    """

    kind: ClassVar[str] = "patch"
    example: ClassVar[str] = "--threat.size 5"
    is_certifiable: ClassVar[bool] = True

    size: int | Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        height, width = self.dimensions
        object.__setattr__(self, "size", height if height == width else (height, width))

    @property
    def dimensions(self) -> tuple[int, int]:
        """The (height, width) of the patch."""
        return parse_size(self.size, "Patch.size")

    @property
    def radius(self) -> float:
        return max(self.dimensions)

    def __str__(self) -> str:
        height, width = self.dimensions
        return f"{type(self).__name__}({height}x{width})"

    @classmethod
    def format_name(cls, description: Mapping[str, Any]) -> str:
        height, width = parse_size(description["size"], "size")
        return f"{cls.kind} {height}x{width}"

    def check_fits(self, x: Tensor) -> None:
        super().check_fits(x)
        require(
            min(self.count_locations(x)) > 0, f"{self} is larger than the image, which is {x.shape[2]}x{x.shape[3]}."
        )

    def count_locations(self, x: Tensor) -> tuple[int, int]:
        """Return the number of rows and of columns of patch locations in the images `x`."""
        height, width = self.dimensions
        return x.shape[-2] - height + 1, x.shape[-1] - width + 1

    def build_mask(self, x: Tensor, locations: Tensor) -> Tensor:
        """Return the (batch, 1, height, width) mask of each image's patch, for the (batch,) `locations`."""
        height, width = self.dimensions
        column_count = self.count_locations(x)[1]
        row_offsets = torch.arange(x.shape[-2], device=x.device) - locations[:, None] // column_count
        column_offsets = torch.arange(x.shape[-1], device=x.device) - locations[:, None] % column_count
        row_mask = (row_offsets >= 0) & (row_offsets < height)
        column_mask = (column_offsets >= 0) & (column_offsets < width)
        return row_mask[:, None, :, None] & column_mask[:, None, None]

    def get_input_bounds(self, x: Tensor, locations: Tensor, scale: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
        """Return the lower and upper bounds of each image with its patch at its entry of the (batch,) `locations`."""
        mask = self.build_mask(x, locations)
        lower, upper = self.get_pixel_bounds(x, scale)
        return lower.where(mask, x), upper.where(mask, x)

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        height, width = self.dimensions
        row_mask, column_mask = compute_changed_span(x, candidate)
        return (row_mask.sum(1) <= height) & (column_mask.sum(1) <= width) & self.is_in_valid_range(candidate)

    def build_attack_plan(self, sources: Sequence[nn.Module] = ()) -> "AttackPlan":
        from certlight.attacks import default_plans

        return default_plans.build_patch_plan()

    def build_oblivious_attack(self) -> "Attack":
        from certlight.attacks import PatchPGD

        return PatchPGD()


def compute_changed_span(x: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (batch, height) row mask and (batch, width) column mask of the bounding box of the changed pixels."""
    is_changed = (candidate != x).any(1)
    return _fill_span(is_changed.any(2)), _fill_span(is_changed.any(1))


def _fill_span(mask: Tensor) -> Tensor:
    """Set every entry of a (batch, length) mask between the first and the last true entry of its row."""
    return (mask.cumsum(1) > 0) & (mask.flip(1).cumsum(1) > 0).flip(1)
