"""The L0 threat: a limited number of pixels may take any value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from certlight.threats.pixel_base import PixelThreat
from certlight.utils.validation import validate_integer

if TYPE_CHECKING:
    from certlight.attacks import Attack, AttackPlan


@dataclass(frozen=True)
class Sparse(PixelThreat):
    """Pixels anywhere in the image may take any value.

    Args:
        pixels: The maximum number of changed pixels. A pixel is all the channels at one position.
    """

    kind: ClassVar[str] = "sparse"
    example: ClassVar[str] = "--threat.pixels 1"
    is_certifiable: ClassVar[bool] = True

    pixels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("pixels", self.pixels, self, minimum=0)
        object.__setattr__(self, "pixels", int(self.pixels))

    @property
    def radius(self) -> float:
        return self.pixels

    @classmethod
    def format_name(cls, description: Mapping[str, Any]) -> str:
        return f"{cls.kind} {description['pixels']}"

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        changed_counts = (candidate != x).any(1).sum((1, 2))
        return (changed_counts <= self.pixels) & self.is_in_valid_range(candidate)

    def build_attack_plan(self, sources: Sequence[nn.Module] = ()) -> "AttackPlan":
        from certlight.attacks import default_plans

        return default_plans.build_sparse_plan()

    def build_oblivious_attack(self) -> "Attack":
        from certlight.attacks import SparsePGD

        return SparsePGD(steps=30, targets=9)
