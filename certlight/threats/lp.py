"""Threats that bound a norm of the perturbation."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from certlight.errors import InputError, UnsupportedNetwork
from certlight.threats.base import ROUNDING_SLACK, Threat, broadcast_per_sample, validate_radius
from certlight.utils.inheritance import get_definition_depth
from certlight.utils.validation import validate_parameter

if TYPE_CHECKING:
    from certlight.attacks import Attack, AttackPlan


@dataclass(frozen=True)
class NormBall(Threat):
    """The inputs within a distance of the clean input, which gradient attacks can search.

    A subclass implements `contains`, `sample`, `normalize_gradient` and `project`. It is certifiable if it declares
    `norm`, unless it sets `is_certifiable` to False.

    Args:
        eps: The radius, in the units of the input: 8/255 is eight gray levels.
    """

    example: ClassVar[str] = "--threat.eps 8/255"
    default_certifiers: ClassVar[tuple[str, ...]] = ("ibp", "crown", "branch-and-bound")

    eps: float

    def __init_subclass__(cls, **kwargs: Any) -> None:
        has_new_norm = get_definition_depth(cls, "norm") < get_definition_depth(cls, "is_certifiable")
        allows_certificates = has_new_norm or cls.is_certifiable
        super().__init_subclass__(**kwargs)
        cls.is_certifiable = allows_certificates and cls.norm is not None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "eps", validate_radius(self.eps, "eps"))
        validate_parameter("norm", self.norm, self.norm is None or self.norm >= 1, ">= 1", self)

    @property
    def radius(self) -> float:
        return self.eps

    @abstractmethod
    def sample(self, x: Tensor, uniform: Tensor) -> Tensor:
        """Return a random point of the set, computed from `uniform` values in [0, 1) shaped like `x`."""

    @abstractmethod
    def normalize_gradient(self, gradient: Tensor) -> Tensor:
        """Return each sample's steepest ascent direction of unit norm. It is zero for a zero gradient."""

    @abstractmethod
    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return a point of the set near `candidate`, which is `candidate` itself if that lies in the set."""

    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        """Return the (batch,) dual norms of `gradient`: the directional derivatives along `normalize_gradient`."""
        return (gradient * self.normalize_gradient(gradient)).flatten(1).sum(1)

    def get_input_bounds(self, x: Tensor, scale: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
        """Return the lower and upper bounds of a box that contains every Lp ball of radius `scale * eps`."""
        radius = scale * self.eps
        lower = (x - radius).clamp_(*self.valid_range)
        upper = (x + radius).clamp_(*self.valid_range)
        return lower, upper

    def scale_radius(self, factor: float) -> Self:
        return self.replace_fields(eps=self.eps * factor)

    def select_samples(self, indices: Tensor) -> Self:
        """Return the constraint set of the samples at `indices`. A ball is the same for every sample."""
        return self

    def validate_certifiable(self) -> None:
        super().validate_certifiable()
        # Interval and linear bounds read `eps`, whereas `norm` is declared for `radius`.
        if self.radius != self.eps:
            raise UnsupportedNetwork(
                f"The threat {self} cannot be certified, because its radius must equal eps; got radius={self.radius} "
                f"and eps={self.eps}."
            )
        cls = type(self)
        has_custom_box = cls.get_input_bounds is not NormBall.get_input_bounds
        if has_custom_box and get_definition_depth(cls, "contains") < get_definition_depth(cls, "get_input_bounds"):
            raise UnsupportedNetwork(
                f"The threat {self} cannot be certified, because it overrides `contains` and inherits the box of "
                f"another set. Define {cls.__name__}.get_input_bounds."
            )

    def add_rounding_slack(self, dtype: torch.dtype, input_size: int) -> Self:
        widened = super().add_rounding_slack(dtype, input_size)
        assert self.norm is not None
        # Every value may be rounded at once, so the slack grows with the norm of the all-ones vector.
        norm_of_ones = math.pow(input_size, 1 / self.norm)
        slack = ROUNDING_SLACK * torch.finfo(dtype).eps * (norm_of_ones + self.eps)
        return widened.replace_fields(eps=self.eps + slack)

    def project_imported_examples(self, x: Tensor, examples: Tensor) -> Tensor:
        # The other tool may have rounded differently, or used a larger radius.
        return self.project(x, examples)

    def build_radius_curve(self, factors: Sequence[float]) -> list[Self]:
        return [self.scale_radius(factor) for factor in factors]

    def build_attack_plan(self, sources: Sequence[nn.Module] = ()) -> "AttackPlan":
        from certlight.attacks import default_plans

        return default_plans.build_norm_ball_plan(self, sources)

    def build_validation_attacks(self) -> "list[Attack]":
        from certlight.attacks import PGD, default_plans

        return default_plans.build_validation_attacks(PGD)


@dataclass(frozen=True)
class Linf(NormBall):
    """Every input value may change by up to `eps`, within the valid range."""

    kind: ClassVar[str] = "linf"
    norm: ClassVar[float | None] = math.inf
    is_box: ClassVar[bool] = True

    def sample(self, x: Tensor, uniform: Tensor) -> Tensor:
        return self.project(x, x + (2 * uniform - 1) * self.eps)

    def normalize_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        return candidate.maximum(x - self.eps).clamp_(max=x + self.eps).clamp_(*self.valid_range)

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        # Another tool may round x + eps one unit in the last place further than `project` does.
        slack = torch.finfo(x.dtype).eps * x.abs().clamp(min=max(1.0, self.eps))
        lower, upper = self.get_input_bounds(x)
        is_inside = (candidate >= lower.minimum(x) - slack) & (candidate <= upper.maximum(x) + slack)
        return is_inside.flatten(1).all(1)


@dataclass(frozen=True)
class L2(NormBall):
    """The perturbation may have a Euclidean norm of up to `eps`, within the valid range."""

    kind: ClassVar[str] = "l2"
    norm: ClassVar[float | None] = 2

    def sample(self, x: Tensor, uniform: Tensor) -> Tensor:
        """Sample from the sphere, near which nearly all of a ball's volume lies."""
        gaussian = torch.erfinv((2 * uniform - 1).clamp(min=-0.999999))
        return self.project(x, x + self.eps * self.normalize_gradient(gaussian))

    def normalize_gradient(self, gradient: Tensor) -> Tensor:
        # Scale first, so that neither underflow of the squares nor an epsilon in the divisor shortens the step.
        scaled = gradient / broadcast_per_sample(gradient.abs().flatten(1).amax(1), gradient)
        return (scaled / broadcast_per_sample(_compute_l2_norm(scaled), scaled)).nan_to_num_(0.0)

    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        return _compute_l2_norm(gradient)

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        distance = broadcast_per_sample(_compute_l2_norm(candidate - x), x)
        factor = torch.where(distance > self.eps, self.eps / distance, 1.0)
        return x.lerp(candidate, factor).clamp_(*self.valid_range)

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        input_scale = _compute_l2_norm(x.abs().clamp(min=1))
        rounding_error = torch.finfo(x.dtype).eps * (8 * self.eps + input_scale)
        range_excess = _compute_l2_norm(x - x.clamp(*self.valid_range))
        is_within_radius = _compute_l2_norm(candidate - x) <= self.eps + rounding_error + range_excess
        return is_within_radius & self.is_in_valid_range(candidate)


def _compute_l2_norm(vectors: Tensor) -> Tensor:
    # `sum` uses pairwise summation, whereas `norm` loses precision on a large image.
    return vectors.square().flatten(1).sum(1).sqrt()


def require_norm_ball(threat: Threat, caller_name: str) -> NormBall:
    """Return `threat` if it is a `NormBall`, and otherwise raise an `InputError` that names `caller_name`."""
    if not isinstance(threat, NormBall):
        raise InputError(f"{caller_name} needs a Linf or L2 threat, or another NormBall; got {threat}.")
    return threat
