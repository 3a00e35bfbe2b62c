"""The base class of threat models.

Attacks import threats. A threat therefore imports its default attacks inside the method that builds them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from certlight.errors import InputError, UnsupportedNetwork, require
from certlight.utils.inheritance import get_definition_depth
from certlight.utils.validation import validate_non_negative

if TYPE_CHECKING:
    from certlight.attacks import Attack, AttackPlan

# Resized or converted inputs may exceed `valid_range` by this rounding error.
RANGE_SLACK = 1e-6
# `RANGE_SLACK`, rounded up, in multiples of the machine epsilon of float32.
ROUNDING_SLACK = 9
# Rescaling data by a range that is this many times as wide costs 6 of float32's 24 bits.
_MAX_RANGE_RATIO = 64

# The methods that define a threat's set, and the declarations about that set with their defaults.
_GEOMETRY_METHODS = (
    *("contains", "project", "get_input_bounds", "is_in_valid_range"),
    *("get_pixel_bounds", "build_mask", "count_locations"),  # Patch and Sparse
    *("input_threat", "compute_parameter_radii"),  # Joint
)
_GEOMETRY_DECLARATIONS = {"norm": None, "is_box": False, "is_certifiable": False}


def broadcast_per_sample(values: Tensor, reference_tensor: Tensor) -> Tensor:
    """Reshape the (batch,) `values` so that they broadcast over the (batch, ...) `reference_tensor`."""
    return values.view(-1, *[1] * (reference_tensor.dim() - 1))


def validate_radius(value: Any, name: str) -> float:
    """Return `value` as a float, or raise `InputError` if it is not a valid radius for the parameter `name`."""
    validate_non_negative(f"The radius {name}", value)
    return float(value)


def format_radius(eps: float) -> str:
    """Format `eps` as a fraction of 255 if it is a whole number of 8-bit levels with no short decimal form."""
    level_count = round(eps * 255)
    if math.isclose(eps * 255, level_count) and round(eps, 3) != eps:
        return f"{level_count}/255"
    return f"{eps:.6g}"


def _is_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.equal(second)
    return np.array_equal(first, second)


@dataclass(frozen=True)
class Threat(ABC):
    """A set of allowed inputs around each clean input `x`, of shape (batch, ...).

    Other packages read the declarations below, all of which are off by default. A subclass that overrides `contains`,
    `project`, `get_input_bounds` or another method that defines the set does not inherit `norm`, `is_box` or
    `is_certifiable`, and must declare them again. Its settings must be dataclass fields (see `replace_fields`).

    Args:
        valid_range: The minimum and maximum of any input value. Either may be infinite, except under Patch and Sparse.

    Attributes:
        kind: The name in configs and results. It is not inherited, and defaults to the class name in lower case.
        example: Command-line arguments that set the radius, for error messages.
        norm: A p such that every perturbation has an Lp norm of at most `radius`.
        is_box: Whether the set is exactly the box that `get_input_bounds` returns.
        is_certifiable: Whether certifiers may rely on the geometry of the built-in class that this one derives from.
        default_certifiers: The names of the certifiers that an evaluation runs by default, cheapest first.
        perturbs_weights: Whether the network's weights are perturbed as well as its input.
        has_radius_grid: Whether the threat has two radii, over which an evaluation computes a `RadiusGrid`.
        is_audio: Whether inputs are zero-padded audio clips whose padding is not perturbed.
    """

    kind: ClassVar[str]
    example: ClassVar[str] = "--threat.KEY VALUE"
    norm: ClassVar[float | None] = None
    is_box: ClassVar[bool] = False
    is_certifiable: ClassVar[bool] = False
    default_certifiers: ClassVar[tuple[str, ...]] = ()
    perturbs_weights: ClassVar[bool] = False
    has_radius_grid: ClassVar[bool] = False
    is_audio: ClassVar[bool] = False

    valid_range: tuple[float, float] = field(default=(0.0, 1.0), kw_only=True)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "kind" not in vars(cls):
            cls.kind = cls.__name__.lower()
        geometry_depth = get_definition_depth(cls, *_GEOMETRY_METHODS)
        for declaration, default in _GEOMETRY_DECLARATIONS.items():
            if get_definition_depth(cls, declaration) > geometry_depth:
                setattr(cls, declaration, default)

    def __post_init__(self) -> None:
        low, high = self.valid_range
        require(low < high, f"valid_range must be (low, high) with low < high; got {self.valid_range}.")

    @property
    @abstractmethod
    def radius(self) -> float:
        """The size of the set, in the threat's own measure. At 0 the set contains only `x`."""

    @abstractmethod
    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return the (batch,) mask of the candidates that lie in the set around their clean input."""

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.radius:.4g})"

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with `changes` to its dataclass fields, which the constructor builds.

        Raises:
            InputError: If the constructor does not reproduce this threat from its own fields, as when it converts the
                unit of `eps`. A certificate for the copy would then cover another set.
        """
        requirement = (
            f"The constructor of {type(self).__name__} must reproduce a threat from its dataclass fields, because "
            "certifiers and radius schedules copy it. Declare every setting as a field, and convert units before "
            "calling the constructor"
        )
        try:
            rebuilt = replace(self)
        except TypeError as error:
            raise InputError(f"{requirement}; got {error}.") from error
        for name, value in vars(self).items():
            if isinstance(getattr(type(self), name, None), cached_property):
                continue
            rebuilt_value = getattr(rebuilt, name, None)
            if not _is_equal(value, rebuilt_value):
                raise InputError(f"{requirement}; got {name}={rebuilt_value!r} in a copy of {name}={value!r}.")
        return replace(self, **changes)

    def describe(self) -> dict[str, Any]:
        """Return the threat's entry in results.json. `valid_range` is omitted if it has its default value."""
        description: dict[str, Any] = {"kind": self.kind}
        for key, value in vars(self).items():
            if key != "valid_range":
                description[key] = list(value) if isinstance(value, tuple) else value
        if tuple(self.valid_range) != type(self).valid_range:
            description["valid_range"] = list(self.valid_range)
        return description

    @classmethod
    def format_name(cls, description: Mapping[str, Any]) -> str:
        """Return the display name for the result of `describe`. Only built-in threats can override it."""
        settings = [format_radius(description["eps"])] if isinstance(description.get("eps"), Real) else []
        omitted_keys = {"kind", "valid_range", "eps"} if settings else {"kind", "valid_range"}
        settings += [f"{key} {description[key]}" for key in sorted(description.keys() - omitted_keys)]
        return f"{description['kind']} {', '.join(settings)}".rstrip()

    def check_inputs(self, x: Tensor) -> None:
        """Reject a batch `x` whose dtype or range would change the meaning of the radius."""
        low, high = self.valid_range
        require(x.is_floating_point(), f"Inputs must be floating point in [{low:g}, {high:g}]; got {x.dtype}.")
        if x.numel() == 0:
            return
        min_value = x.detach().amin().item()
        max_value = x.detach().amax().item()
        if math.isinf(high - low) and not math.isfinite(max_value - min_value):
            raise InputError(f"Inputs must be finite, but span [{min_value:g}, {max_value:g}].")
        if not (low - RANGE_SLACK <= min_value and max_value <= high + RANGE_SLACK):
            raise InputError(
                f"Inputs must lie in [{low:g}, {high:g}], but span [{min_value:g}, {max_value:g}]. "
                "Scale them to that range, and move any normalization into the network."
            )

    def validate_network(self, network: nn.Module) -> None:
        """Reject a network to which the threat cannot be applied. By default every network is accepted."""
        return

    def describe_network(self, network: nn.Module) -> dict[str, Any]:
        """Return additional keys of the threat's result that put its radius in relation to `network`."""
        return {}

    def is_in_valid_range(self, candidate: Tensor) -> Tensor:
        """Return the (batch,) mask of the candidates whose values lie in `valid_range`, up to rounding."""
        low, high = self.valid_range
        return ((candidate >= low - RANGE_SLACK) & (candidate <= high + RANGE_SLACK)).flatten(1).all(1)

    def is_range_much_wider(self, width: float) -> bool:
        """Return whether `valid_range` is infinite, or too wide to serve as the scale of data that spans `width`."""
        low, high = self.valid_range
        return high - low > _MAX_RANGE_RATIO * width

    def project_imported_examples(self, x: Tensor, examples: Tensor) -> Tensor:
        """Move another tool's `examples` into the set. A threat without a projection returns them unchanged."""
        return examples

    def build_radius_curve(self, factors: Sequence[float]) -> list[Self]:
        """Return the threat at each multiple of its radius, or an empty list if it has no radius curve."""
        return []

    def build_attack_plan(self, sources: Sequence[nn.Module] = ()) -> "AttackPlan":
        """Return the default attacks of an evaluation. `sources` are networks from which to transfer examples."""
        raise InputError(
            f"The threat {self} declares no default attacks. Define {type(self).__name__}.build_attack_plan(sources) "
            "to return an AttackPlan, or derive the class from NormBall to use the gradient attacks."
        )

    def build_validation_attacks(self) -> "list[Attack]":
        """Return the short attacks by which checkpoints are compared during training."""
        return []

    def build_oblivious_attack(self) -> "Attack | None":
        """Return the attack on the undefended network that is reported beside a defense without a certificate."""
        return None

    def validate_certifiable(self) -> None:
        """Raise `UnsupportedNetwork` unless the threat declares a geometry that certifiers can rely on."""
        if not self.is_certifiable:
            raise UnsupportedNetwork(
                f"The threat {self} cannot be certified, because it does not declare its geometry. A subclass of "
                "NormBall declares it by setting `norm` to a p such that every perturbation has an Lp norm <= eps."
            )

    def get_enclosing_l2_radius(self, input_size: int) -> float:
        """Return the radius of an L2 ball that contains the set, for inputs of `input_size` values.

        Raises:
            UnsupportedNetwork: If the threat declares no `norm`.
        """
        if self.norm is None:
            raise UnsupportedNetwork(f"The threat {self} declares no `norm`, so no L2 ball is known to contain it.")
        # Hoelder's inequality gives |d|_2 <= n^(1/2 - 1/p) |d|_p for p >= 2. For p <= 2, |d|_2 <= |d|_p.
        return self.radius * math.sqrt(math.pow(input_size, max(0.0, 1 - 2 / self.norm)))

    def add_rounding_slack(self, dtype: torch.dtype, input_size: int) -> Self:
        """Return the slightly larger threat that certificates cover.

        It allows for the absolute rounding error that `contains` accepts of values up to 1. The error of larger values
        is relative, and is part of the first operation's rounding term.

        Raises:
            UnsupportedNetwork: If the threat is not certifiable.
        """
        self.validate_certifiable()
        low, high = self.valid_range
        slack = ROUNDING_SLACK * torch.finfo(dtype).eps
        return self.replace_fields(valid_range=(low - slack, high + slack))
