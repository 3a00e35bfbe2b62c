"""Training against joint input and weight perturbations (Tsai et al. 2021, arXiv 2102.11935)."""

from typing import Any, Literal, TypedDict, Unpack, get_args

from torch import nn

from certlight.bounds import BoundPropagator, Graph, compute_interval_margins
from certlight.bounds.joint.norm_product import check_norm_bound, compute_norm_terms
from certlight.bounds.joint.perturbed_weights import PerturbedWeights
from certlight.classifier import get_min_margin
from certlight.datamodules.splits import Batch
from certlight.errors import InputError
from certlight.losses.clean_pass import mix_clean_loss, run_optional_clean_pass
from certlight.losses.ibp import robust_cross_entropy
from certlight.modules.base import Metrics, global_means
from certlight.modules.certified_base import CertifiedObjective
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import RadiusRamp
from certlight.threats import Joint, Threat
from certlight.utils.validation import validate_choice, validate_fraction, validate_non_negative

JointLossName = Literal["interval", "norm_product"]


class NonsingularSchedule(TypedDict):
    """The fraction of both training radii at this step."""

    eps_fraction: Any


class NonsingularTraining(CertifiedObjective):
    """Minimizes cross-entropy on interval bounds with interval weights, or the paper's CE + alpha tau + beta zeta.

    Args:
        loss: interval accepts any network that can be bounded. norm_product accepts dense networks, and uses the
            largest tau and zeta over the other classes.
        alpha: For norm_product, the weight of tau, the bound on the effect of the input perturbation on a margin.
        beta: For norm_product, the weight of zeta, the bound on the additional effect of the weight perturbation.
        kappa: For interval, the weight of the clean loss.
        warmup: The fraction of the run at radius 0.
        ramp: The fraction of the run over which both radii then increase.
        eps_factor: Train at this multiple of threat.eps; 0 trains against weight perturbations alone.
        weight_eps_factor: Train at this multiple of threat.weight_eps; 0 trains against input perturbations alone.
    """

    name = "nonsingular"
    threat: Joint

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        loss: JointLossName = "interval",
        alpha: float = 0.1,
        beta: float = 0.1,
        kappa: float = 0.0,
        warmup: float = 0.0,
        ramp: float = 0.4,
        eps_factor: float = 1.0,
        weight_eps_factor: float = 1.0,
    ) -> None:
        if not isinstance(threat, Joint):
            raise InputError(f"The objective {self.name} needs a joint threat; got {threat}.")
        super().__init__(network, threat, optimizer, seed, RadiusRamp(warmup, ramp), init=False)
        validate_choice("objective.loss", loss, get_args(JointLossName))
        validate_non_negative("objective.alpha", alpha)
        validate_non_negative("objective.beta", beta)
        validate_fraction("objective.kappa", kappa)
        validate_non_negative("objective.eps_factor", eps_factor)
        validate_non_negative("objective.weight_eps_factor", weight_eps_factor)
        self.uses_norm_product = loss == "norm_product"
        self.alpha = alpha
        self.beta = beta
        self.kappa = kappa
        self.training_threat = threat.scale_radius(eps_factor, weight_eps_factor)
        if self.uses_norm_product or eps_factor == 0 or weight_eps_factor == 0:
            self.monitor = "clean"  # these do not train for the joint certificate, which may stay at 0

    def prepare_graph(self, graph: Graph) -> Graph:
        if self.uses_norm_product:
            check_norm_bound(graph)
        self.perturbed_weights = PerturbedWeights(graph, self.network, self.training_threat)
        return graph

    def schedule(self, progress: float) -> NonsingularSchedule:
        return NonsingularSchedule(eps_fraction=self.radius_ramp.get_eps_fraction(progress))

    def loss(self, batch: Batch, **schedule: Unpack[NonsingularSchedule]) -> Metrics:  # type: ignore[override]
        x, y = batch
        graph = self.get_graph()
        eps_fraction = schedule["eps_fraction"]
        clean_logits, statistics = run_optional_clean_pass(self.network, x, self.kappa, graph.has_batch_norm)
        propagator = BoundPropagator(
            graph, x, statistics, weight_radii=self.perturbed_weights.compute_weight_radii(x, eps_fraction)
        )
        if self.uses_norm_product:
            terms = compute_norm_terms(propagator, x, y, eps_fraction * self.training_threat.eps)
            margins = terms.compute_lower_bounds()
            penalties = self.alpha * terms.tau.amax(1) + self.beta * terms.zeta.amax(1)
            losses = robust_cross_entropy(terms.margins, y) + penalties
        else:
            box = self.training_threat.input_threat.get_input_bounds(x, eps_fraction)
            margins = compute_interval_margins(propagator.propagate_bounds(*box), y)
            losses = mix_clean_loss(robust_cross_entropy(margins, y), clean_logits, y, self.kappa, self.criterion)
        metrics = global_means(loss=losses, bounded_accuracy=get_min_margin(margins.detach(), y) > 0)
        return {**metrics, "radius": eps_fraction * self.training_threat.radius}
