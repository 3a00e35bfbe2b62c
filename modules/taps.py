"""TAPS and STAPS (Mao et al. 2023, arXiv 2305.04574)."""

from typing import Any

from torch import Tensor, nn

from certlight.bounds import BoundPropagator, Graph, compute_interval_margins
from certlight.bounds.interval import Ends
from certlight.losses.certified_training import StepContext, compute_interval_losses
from certlight.losses.ibp import robust_cross_entropy
from certlight.losses.taps import GraphPartition, estimate_latent_margins
from certlight.modules.ibp import IBPSchedule, IBPTraining
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import SmallBoxBounds
from certlight.modules.parts.attack import build_hybrid_attack
from certlight.randomness import SampleDraws
from certlight.threats import Threat
from certlight.utils.distributed import all_reduce_mean
from certlight.utils.validation import validate_integer, validate_positive


class TAPSSchedule(IBPSchedule):
    """The keys of IBP, and whether the radius has reached its full value."""

    is_ramp_complete: bool


class TAPSTraining(IBPTraining):
    """Bounds the feature extractor with IBP, and attacks the classifier within that latent box, once for each class.

    After the ramp, the loss is the cross-entropy of that estimate times the loss of `ibp`.
    The loss is not a bound, and IBP certifies few samples of these networks, so set `evaluation.budget`.

    Args:
        back: The number of final dense and convolutional layers that form the classifier.
        latent_steps: The number of PGD steps within the latent box.
        gradient_scale: The weight of the estimate's gradient, relative to that of IBP.
        box: Below 1, the feature extractor starts from SABR's small box of this relative width, which is STAPS.
        shrink: The factor on the upper bound of each unstable ReLU, as in SABR.
        steps: The number of attack steps, from a random start.
        step_size: A fraction of the attack's radius, at least 1 / steps. By default 2.5 / steps, and at most 2.
        attack_factor: Attack at this multiple of the training radius.
        **ibp_options: The keywords of `IBPTraining`.
    """

    name = "taps"
    monitor = "attacked"
    compiles = False

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        back: int = 2,
        latent_steps: int = 5,
        gradient_scale: float = 4.0,
        box: float = 1.0,
        shrink: float = 1.0,
        steps: int = 1,
        step_size: float | None = None,
        attack_factor: float = 1.0,
        **ibp_options: Any,
    ) -> None:
        super().__init__(network, threat, optimizer, seed, **ibp_options)
        validate_integer("objective.back", back)
        validate_integer("objective.latent_steps", latent_steps)
        validate_positive("objective.gradient_scale", gradient_scale)
        self.attack = build_hybrid_attack(steps, step_size, attack_factor)
        self.bounds = SmallBoxBounds(network, self.attack, box, shrink)
        self.classifier_layer_count = back
        self.latent_steps = latent_steps
        self.gradient_scale = gradient_scale

    def prepare_graph(self, graph: Graph) -> Graph:
        self.partition = GraphPartition(graph, self.classifier_layer_count)
        return graph

    def schedule(self, progress: float) -> TAPSSchedule:
        return {**super().schedule(progress), "is_ramp_complete": self.radius_ramp.get_eps_fraction(progress) == 1}

    def robust_losses(self, propagator: BoundPropagator, step: StepContext) -> tuple[Tensor, Tensor]:
        if not step.schedule["is_ramp_complete"]:
            return compute_interval_losses(propagator, step)
        partition = self.partition
        latent_box = propagator.propagate_nodes({0: Ends(*step.box)}, partition.front_nodes, partition.node_id)
        margins = compute_interval_margins(
            propagator.propagate_nodes({partition.node_id: latent_box}, partition.back_nodes), step.y
        )
        rng = SampleDraws(step.x, step.schedule["attack_seed"])
        estimated_margins = estimate_latent_margins(
            propagator, partition, *latent_box.ends(), step.y, self.latent_steps, rng
        )
        interval_losses = robust_cross_entropy(margins, step.y)
        estimated_losses = robust_cross_entropy(estimated_margins, step.y)
        return self._multiply_losses(interval_losses, estimated_losses), margins

    def _multiply_losses(self, interval_losses: Tensor, estimated_losses: Tensor) -> Tensor:
        """Return (batch,) losses whose mean is the product of the two means, with its two gradient terms reweighted."""
        estimate_weight = self.gradient_scale / (1 + self.gradient_scale)
        interval_mean = all_reduce_mean(interval_losses.detach()[:, None])[0]
        estimated_mean = all_reduce_mean(estimated_losses.detach()[:, None])[0]
        estimate_terms = 2 * estimate_weight * estimated_losses * interval_mean
        interval_terms = (2 - 2 * estimate_weight) * interval_losses * estimated_mean
        return estimate_terms + interval_terms - interval_mean * estimated_mean
