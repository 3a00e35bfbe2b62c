"""The joint threat on a network's input and weights (Tsai et al. 2021, arXiv 2102.11935)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from certlight.errors import require
from certlight.threats.base import Threat, format_radius, validate_radius
from certlight.threats.lp import Linf

if TYPE_CHECKING:
    from certlight.attacks import Attack, AttackPlan

WeightLayer = nn.Linear | nn.Conv1d | nn.Conv2d


@dataclass(frozen=True)
class Joint(Threat):
    """Every input value may change by up to `eps`, and every weight by up to its layer's radius, for each sample.

    The layers are the network's Linear, Conv1d and Conv2d modules. No other parameter is perturbed.

    Args:
        eps: The radius of the input, in its own units.
        weight_eps: One radius for all layers, or a list with one for each, in the order of `network.modules()`.
        relative: Whether `weight_eps` is a fraction of each layer's largest weight. Rounding to 8 bits is 1/254.
        biases: Whether a layer's biases are perturbed, with the same radius as its weights.
    """

    kind: ClassVar[str] = "joint"
    example: ClassVar[str] = "--threat.eps 0.01 --threat.weight_eps 0.001"
    is_certifiable: ClassVar[bool] = True
    default_certifiers: ClassVar[tuple[str, ...]] = ("ibp", "norm-product")
    perturbs_weights: ClassVar[bool] = True
    has_radius_grid: ClassVar[bool] = True

    eps: float
    weight_eps: float | Sequence[float]
    relative: bool = False
    biases: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "eps", validate_radius(self.eps, "eps"))
        weight_eps = self.weight_eps
        if isinstance(weight_eps, Sequence) and not isinstance(weight_eps, str) and weight_eps:
            weight_eps = tuple(validate_radius(radius, "weight_eps") for radius in weight_eps)
        else:
            weight_eps = validate_radius(weight_eps, "weight_eps")
        object.__setattr__(self, "weight_eps", weight_eps)

    @property
    def largest_weight_eps(self) -> float:
        return max(self.weight_eps) if isinstance(self.weight_eps, Sequence) else self.weight_eps

    @property
    def radius(self) -> float:
        return max(self.eps, self.largest_weight_eps)

    @property
    def input_threat(self) -> Linf:
        """The part of the threat that applies to the input."""
        return Linf(self.eps, valid_range=self.valid_range)

    def __str__(self) -> str:
        suffix = ", relative" if self.relative else ""
        return f"{type(self).__name__}({self.eps:.4g}, {self.largest_weight_eps:.4g}{suffix})"

    @classmethod
    def format_name(cls, description: Mapping[str, Any]) -> str:
        weight_eps = description["weight_eps"]
        radii = weight_eps if isinstance(weight_eps, list) else [weight_eps]
        name = f"{cls.kind} {format_radius(description['eps'])}, weights "
        name += " ".join(f"{radius:.4g}" for radius in radii)
        if description["relative"]:
            name += " relative"
        if not description["biases"]:
            name += ", fixed biases"
        return name

    def scale_radius(self, factor: float, weight_factor: float) -> Self:
        """Return the threat with `eps` multiplied by `factor` and `weight_eps` by `weight_factor`."""
        if isinstance(self.weight_eps, Sequence):
            radii = [radius * weight_factor for radius in self.weight_eps]
            return self.replace_fields(eps=self.eps * factor, weight_eps=radii)
        return self.replace_fields(eps=self.eps * factor, weight_eps=self.weight_eps * weight_factor)

    def add_rounding_slack(self, dtype: torch.dtype, input_size: int) -> Self:
        self.validate_certifiable()
        # Not `self.input_threat`: an override that derives its radius from `eps` would be applied twice.
        input_threat = Linf(self.eps, valid_range=self.valid_range).add_rounding_slack(dtype, input_size)
        return self.replace_fields(eps=input_threat.eps, valid_range=input_threat.valid_range)

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return the (batch,) mask of the inputs that lie in the set. Weight offsets are checked separately."""
        return self.input_threat.contains(x, candidate)

    def validate_network(self, network: nn.Module) -> None:
        self.get_layers(network)

    def describe_network(self, network: nn.Module) -> dict[str, Any]:
        """Report each layer's largest weight, without which an absolute radius cannot be interpreted."""
        layers = self.get_layers(network)
        weights = [layer.weight.detach() for layer in layers.values()]
        entries = [
            {
                "name": name.removeprefix("backbone."),
                "largest_weight": float(weight.abs().max()),
                "radius": float(radius),
            }
            for name, weight, radius in zip(layers, weights, self.compute_layer_radii(weights), strict=True)
        ]
        return {"layers": entries}

    def get_layers(self, network: nn.Module) -> dict[str, WeightLayer]:
        """Return the perturbed layers of `network` by name.

        Raises:
            InputError: If there are none, if any shares or computes its parameters, or if `weight_eps` does not match.
        """
        layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, WeightLayer)}
        require(layers, f"{self} perturbs Linear, Conv1d and Conv2d layers, and this network has none.")
        self._validate_parameters(layers)
        if isinstance(self.weight_eps, Sequence):
            require(
                len(self.weight_eps) == len(layers),
                f"weight_eps has {len(self.weight_eps)} radii for {len(layers)} layers: {', '.join(layers)}.",
            )
        return layers

    def _validate_parameters(self, layers: Mapping[str, WeightLayer]) -> None:
        layer_names_by_parameter: dict[int, str] = {}
        for name, layer in layers.items():
            parameters = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
            for parameter in parameters:
                require(
                    isinstance(parameter, nn.Parameter),
                    f"{self} perturbs stored weights, but layer '{name}' computes its own. "
                    "Remove its parametrization or pruning first.",
                )
                first_name = layer_names_by_parameter.setdefault(id(parameter), name)
                require(
                    first_name == name,
                    f"{self} needs separate weights, but layers '{first_name}' and '{name}' share theirs.",
                )

    def compute_layer_radii(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the absolute radius of each perturbed layer, given its weight. A relative radius is differentiable."""
        radii = self.weight_eps if isinstance(self.weight_eps, Sequence) else [self.weight_eps] * len(weights)
        return [
            radius * weight.abs().amax() if self.relative else weight.new_full((), radius)
            for radius, weight in zip(radii, weights, strict=True)
        ]

    def compute_parameter_radii(self, network: nn.Module) -> dict[str, Tensor]:
        """Return the radius of each perturbed parameter by its name in `network`. Other parameters are omitted."""
        layers = self.get_layers(network)
        weights = [layer.weight.detach() for layer in layers.values()]
        radii: dict[str, Tensor] = {}
        for (name, layer), radius in zip(layers.items(), self.compute_layer_radii(weights), strict=True):
            if not radius > 0:
                continue
            prefix = f"{name}." if name else ""
            radii[f"{prefix}weight"] = radius
            if self.biases and layer.bias is not None:
                radii[f"{prefix}bias"] = radius
        return radii

    def build_attack_plan(self, sources: Sequence[nn.Module] = ()) -> "AttackPlan":
        from certlight.attacks import default_plans

        return default_plans.build_joint_plan(self)

    def build_validation_attacks(self) -> "list[Attack]":
        from certlight.attacks import JointPGD, default_plans

        return default_plans.build_validation_attacks(JointPGD)
