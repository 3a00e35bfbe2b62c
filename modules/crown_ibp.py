"""Training on CROWN-IBP bounds (Zhang et al. 2020, arXiv 1906.06316), with loss fusion (Xu et al. 2020, 2002.12920)."""

from typing import Any

from torch import Tensor, nn

from certlight.bounds import BoundPropagator, Graph, compute_interval_margins
from certlight.bounds.linear.backward import BackwardPropagator
from certlight.bounds.linear.crown import compute_crown_bounds
from certlight.bounds.linear.lowering import lower_to_relus
from certlight.losses.certified_training import StepContext, compute_interval_losses
from certlight.losses.ibp import robust_cross_entropy
from certlight.losses.loss_fusion import fused_cross_entropy
from certlight.modules.ibp import IBPSchedule, IBPTraining
from certlight.modules.optimization import OptimizerSettings
from certlight.threats import Threat
from certlight.utils.validation import validate_fraction


class CrownIBPSchedule(IBPSchedule):
    """The keys of IBP, the weight of the CROWN-IBP bound, and whether that weight is above 0."""

    crown_weight: Any
    uses_crown: bool


class CrownIBPTraining(IBPTraining):
    """Minimizes the loss of `ibp` on a convex combination of CROWN-IBP's bounds and IBP's.

    Args:
        crown: The weight of CROWN-IBP after the ramp. The weight starts at 1.
        fusion: Bound the loss itself (loss fusion), so that the cost does not grow with the number of classes.
        **ibp_options: The keywords of `IBPTraining`.
    """

    name = "crown_ibp"
    compiles = False

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        crown: float = 0.0,
        fusion: bool = True,
        **ibp_options: Any,
    ) -> None:
        super().__init__(network, threat, optimizer, seed, **ibp_options)
        validate_fraction("objective.crown", crown)
        self.final_crown_weight = crown
        self.uses_loss_fusion = fusion
        if crown:
            self.monitor = "attacked"  # validation certifies with IBP, which is not the bound that is trained

    def prepare_graph(self, graph: Graph) -> Graph:
        return lower_to_relus(graph)

    def schedule(self, progress: float) -> CrownIBPSchedule:
        crown_weight = 1 + (self.final_crown_weight - 1) * self.radius_ramp.get_eps_fraction(progress)
        return {**super().schedule(progress), "crown_weight": crown_weight, "uses_crown": crown_weight > 0}

    def robust_losses(self, propagator: BoundPropagator, step: StepContext) -> tuple[Tensor, Tensor]:
        if not step.schedule["uses_crown"]:
            return compute_interval_losses(propagator, step)
        crown_weight = step.schedule["crown_weight"]
        backward = BackwardPropagator(propagator, step.x)
        crown = compute_crown_bounds(backward, step.x, self.threat, step.schedule["radius_factor"])
        margins = compute_interval_margins(crown.logits, step.y)
        if self.uses_loss_fusion:
            interval_losses = robust_cross_entropy(margins, step.y)
            return interval_losses.lerp(fused_cross_entropy(crown, margins, step.y), crown_weight), margins
        margins = margins.lerp(crown.compute_linear_margins(step.y).to(margins), crown_weight)
        return robust_cross_entropy(margins, step.y), margins
