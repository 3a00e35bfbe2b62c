"""Attacks on a network's input and weights together. They never modify the network's parameters."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from certlight.attacks.base import Attack, Criterion, get_true_indices
from certlight.attacks.gradient import validate_gradient_options
from certlight.attacks.gradient_variants import PGD
from certlight.attacks.losses import log_odds_loss
from certlight.attacks.step_sizes import covers_distance
from certlight.attacks.weight_perturbation import PerSampleWeightPerturbation
from certlight.classifier import Classifier, run_network, to_classifier
from certlight.errors import require
from certlight.stochastic import MajorityVote
from certlight.threats import Joint, Linf
from certlight.utils.chunking import get_memory_limits
from certlight.utils.validation import validate_integer

# What to add to each parameter, by its name in the network.
Offsets = dict[str, Tensor]


@dataclass
class JointExamples:
    """The adversarial examples of an attack under `Joint`.

    Attributes:
        inputs: Shaped like the clean inputs.
        scores: The (batch, classes) scores of each input under its own perturbed weights.
        offsets: Maps a sample's index in the batch to the offset of each parameter, by its name in the network.
    """

    inputs: Tensor
    scores: Tensor
    offsets: Callable[[int], Offsets]

    def group_by_offsets(self, mask: Tensor) -> Iterator[tuple[Tensor, Offsets]]:
        """Yield indices that cover the (batch,) `mask`, in groups that share their offsets."""
        for index in get_true_indices(mask):
            yield index[None], self.offsets(int(index))


class _SharedExamples(JointExamples):
    """Examples that all have the same offsets."""

    def group_by_offsets(self, mask: Tensor) -> Iterator[tuple[Tensor, Offsets]]:
        yield torch.arange(len(mask), device=mask.device), self.offsets(0)


def run_with_offsets(network: nn.Module, offsets: Offsets, x: Tensor) -> Tensor:
    """Return the output of `network` on `x`, with `offsets` added to its parameters."""
    parameters = {name: network.get_parameter(name).detach() + offset for name, offset in offsets.items()}
    return run_network(lambda inputs: functional_call(network, parameters, inputs), x)


class OffsetNetwork(nn.Module):
    """`network` with `offsets` added to its parameters."""

    def __init__(self, network: nn.Module, offsets: Offsets) -> None:
        super().__init__()
        self.network = network
        self.offsets = offsets

    def forward(self, x: Tensor) -> Tensor:
        return run_with_offsets(self.network, self.offsets, x)


@dataclass
class JointAttack(Attack):
    """An attack whose examples are inputs together with weight offsets."""

    threats = Joint

    def __call__(  # type: ignore[override]
        self,
        network: nn.Module,
        x: Tensor,
        y: Tensor,
        threat: Joint,
        *,
        target: Tensor | None = None,
        seed: int | None = None,
    ) -> JointExamples:
        require(len(x) > 0, f"The attack {self.name} needs at least one sample; got an empty batch.")
        classifier = to_classifier(network)
        if isinstance(classifier, MajorityVote):
            classifier = to_classifier(classifier.network)
        require(type(classifier) is Classifier, f"{threat} needs a plain network, not a {type(classifier).__name__}.")
        with self.prepare_inputs(network, x, y, threat, target, seed) as (classifier, x, goal, seed):
            return self.search_with_averaging(classifier, x, goal, threat, seed)

    def get_chunk_size(self, classifier: Classifier, x: Tensor, threat: Joint) -> int:
        """Return how many samples of the batch `x` to attack in one call."""
        return len(x)


@dataclass(frozen=True)
class _JointConstraint:
    """The `ConstraintSet` of flattened inputs followed by weight controls in [-1, 1].

    Step sizes are fractions of each value's own radius, so `eps` is 1.
    """

    input_threat: Linf
    input_size: int
    eps: float = 1.0

    def select_samples(self, indices: Tensor) -> Self:
        return self

    def sample(self, x: Tensor, uniform: Tensor) -> Tensor:
        return self.project(x, x + self._scale_input_step(2 * uniform - 1))

    def normalize_gradient(self, gradient: Tensor) -> Tensor:
        return self._scale_input_step(gradient.sign())

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        inputs = self.input_threat.project(x[:, : self.input_size], candidate[:, : self.input_size])
        controls = candidate[:, self.input_size :].clamp(-1, 1)
        return torch.cat([inputs, controls], 1)

    def _scale_input_step(self, step: Tensor) -> Tensor:
        """Multiply the input part of `step` by the input radius, in place."""
        step[:, : self.input_size] *= self.input_threat.eps
        return step


@dataclass
class JointPGD(JointAttack):
    """PGD on the input and the weights, with separate weights for each sample, as the certificates assume.

    Args:
        steps: The number of gradient steps.
        step_size: The step, as a fraction of each radius. By default it follows `PGD`'s schedule.
        restarts: The number of runs, each from a random start.
        loss: The loss that is maximized, as for `PGD`.
        targets: The number of other classes that are each tried as a target. 0 is an untargeted attack.
        surrogate_width: The width of the surrogate gradients, as for `PGD`. 0 uses the true gradients.
    """

    name = "joint-pgd"
    steps: int = 40
    step_size: float | None = None
    restarts: int = 1
    loss: str = "cross_entropy"
    targets: int = 0
    surrogate_width: float = 0.0

    def __post_init__(self) -> None:
        validate_gradient_options(self)

    def can_reach_radius(self, threat: Joint) -> bool:
        return self.step_size is None or covers_distance(self.steps, self.step_size, 1.0)

    def get_chunk_size(self, classifier: Classifier, x: Tensor, threat: Joint) -> int:
        point_size = x[0].numel() + PerSampleWeightPerturbation(classifier.network, threat, x).control_count
        return max(1, get_memory_limits().joint_attack_elements // point_size)

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Joint, seed: int) -> JointExamples:
        pgd = PGD(
            self.steps,
            self.step_size,
            restarts=self.restarts,
            loss=self.loss,
            targets=self.targets,
            surrogate_width=self.surrogate_width,
        )
        perturbed_network = PerSampleWeightPerturbation(classifier.network, threat, x)
        input_size = x[0].numel()
        clean_points = F.pad(x.flatten(1), (0, perturbed_network.control_count))
        constraint = _JointConstraint(threat.input_threat, input_size)
        points = pgd.search(type(classifier)(perturbed_network), clean_points, goal, constraint, seed).detach()
        with torch.no_grad():
            scores, compute_offsets = perturbed_network.compute_scores_and_offsets(points)
        return JointExamples(points[:, :input_size].reshape(x.shape), scores, compute_offsets)


@dataclass
class SharedJointPGD(JointAttack):
    """Signed gradient ascent on the summed cross-entropy, with one set of weights for the whole batch.

    It models one faulty copy of a network. It is weaker than `JointPGD`, increasingly so for larger batches.

    Args:
        steps: The number of gradient steps.
    """

    name = "shared-joint-pgd"
    steps: int = 40

    def __post_init__(self) -> None:
        validate_integer("steps", self.steps, self)

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Joint, seed: int) -> JointExamples:
        network = classifier.network
        radii = threat.compute_parameter_radii(network)
        schedule = PGD(self.steps)
        point = x
        offsets = {name: torch.zeros_like(network.get_parameter(name)) for name in radii}
        best_examples = None
        min_robust_count = math.inf
        for step in range(self.steps + 1):
            variables = [tensor.detach().requires_grad_() for tensor in (point, *offsets.values())]
            scores = run_with_offsets(network, dict(zip(radii, variables[1:], strict=True)), variables[0])
            robust_count = int((goal.shortfall(scores) > 0).sum())
            if robust_count <= min_robust_count:
                min_robust_count = robust_count
                best_examples = _build_shared_examples(point, scores.detach(), offsets)
            loss = F.softplus(log_odds_loss(scores, Criterion(goal.labels), None)[0]).sum()
            gradients = torch.autograd.grad(-loss if goal.targeted else loss, variables, materialize_grads=True)
            input_direction, *offset_directions = (gradient.nan_to_num().sign() for gradient in gradients)
            step_fraction = schedule.get_step_size(step, 1.0)
            point = threat.input_threat.project(x, point + step_fraction * threat.eps * input_direction)
            offsets = {
                name: (offsets[name] + step_fraction * radius * direction).clamp(-radius, radius)
                for (name, radius), direction in zip(radii.items(), offset_directions, strict=True)
            }
        assert best_examples is not None
        return best_examples


def _build_shared_examples(inputs: Tensor, scores: Tensor, offsets: Offsets) -> JointExamples:
    return _SharedExamples(inputs, scores, lambda index: offsets)
