"""Determines whether a user's class or function loads its own weights, by building it under a second seed."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certlight.classifier import to_classifier
from certlight.errors import require
from certlight.networks import ModelConfig
from certlight.networks.layers import get_weight_layers
from certlight.utils.contexts import use_evaluation_mode
from certlight.utils.global_generators import fork_generators

_CPU = torch.device("cpu")


@dataclass
class RebuiltBackbone:
    """A user's backbone, and a second instance that was built under another seed.

    Attributes:
        is_inconclusive: Whether equal weights prove nothing, because the constructor sets the seed itself or returns
            one cached instance.
    """

    model_config: ModelConfig
    first: nn.Module
    second: nn.Module
    is_inconclusive: bool

    @classmethod
    def from_backbone(cls, model_config: ModelConfig, backbone: nn.Module, second_seed: int) -> "RebuiltBackbone":
        with fork_generators(second_seed, _CPU):
            second = model_config.build_backbone()
            sets_seed = torch.initial_seed() != second_seed
        return cls(model_config, backbone, second, sets_seed or second is backbone)

    def find_random_keys(self) -> list[str]:
        """Return the state-dict keys whose values depend on the seed."""
        second_state = self.second.state_dict()
        return [
            key
            for key, value in self.first.state_dict().items()
            if isinstance(value, Tensor) and not _are_equal(value, second_state.get(key))
        ]

    def has_loaded_layer(self) -> bool:
        """Return whether the weight of any dense or convolutional layer is neither random nor a fixed initialization.

        Fixed initializations (constant, identity, Dirac) have one value, or only zeros and ones.
        """
        for first, second in zip(get_weight_layers(self.first), get_weight_layers(self.second), strict=False):
            weight = first.weight
            if _are_equal(weight, second.weight) and weight.min() < weight.max() and (weight * (weight - 1)).any():
                return True
        return False

    def validate_for_evaluation(self, x: Tensor) -> None:
        """Reject a backbone with random weights, unless it loads others and the random ones do not affect `x`."""
        random_keys = self.find_random_keys()
        if not random_keys:
            return
        require(
            self.has_loaded_layer() and _are_equal(*(self._compute_logits(b, x) for b in (self.first, self.second))),
            f"There is nothing to evaluate: '{self.model_config.name}' has random weights, which differ between two "
            f"seeds ({', '.join(random_keys[:3])}). Load them in its constructor, or give network.weights.",
        )

    @torch.no_grad()
    def _compute_logits(self, backbone: nn.Module, x: Tensor) -> Tensor:
        network = self.model_config.add_preprocessing(backbone).to(x.dtype)
        classifier = to_classifier(self.model_config.apply_defense(network))
        with fork_generators(0, _CPU), use_evaluation_mode(classifier):
            return classifier(x[:2])


def _are_equal(first: Tensor, second: Tensor | None) -> bool:
    if second is None or nn.parameter.is_lazy(first) or nn.parameter.is_lazy(second):
        return False
    return first.equal(second.to(first))
