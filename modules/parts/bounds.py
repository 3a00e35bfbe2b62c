"""Variants of `IntervalBounds`, which selects the input box of an IBP step and how it is propagated."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from certlight.bounds import BoundPropagator, Graph, Interval
from certlight.bounds.graph import Node
from certlight.bounds.interval import CenterRadiusInterval, Ends
from certlight.bounds.propagation import NodeValues
from certlight.losses.certified_training import IntervalBounds, StepContext
from certlight.modules.parts.attack import TrainingAttack
from certlight.utils.batch_norm import BatchStatistics
from certlight.utils.validation import validate_fraction


class SmallBoxBounds(IntervalBounds):
    """Propagates a small box around an adversarial example (SABR; Müller et al. 2023, arXiv 2210.04871).

    The result does not bound the threat's whole set.

    Args:
        attack: Finds the center of the box on `network`.
        box_fraction: The width of the small box, as a fraction of the whole one's.
        shrink: The factor on the upper bound of each unstable ReLU.
    """

    def __init__(self, network: nn.Module, attack: TrainingAttack, box_fraction: float, shrink: float) -> None:
        validate_fraction("objective.box", box_fraction, allow_zero=False)
        validate_fraction("objective.shrink", shrink, allow_zero=False)
        self.network = network
        self.attack = attack
        self.box_fraction = box_fraction
        self.shrink = shrink

    def select_box(self, step: StepContext) -> tuple[Tensor, Tensor]:
        if self.box_fraction == 1:
            return step.box
        lower, upper = step.box
        radius = self.box_fraction * (upper - lower) / 2
        x_adv = self.attack.generate_examples(self.network, step.x, step.y, step.statistics, step.schedule)
        center = x_adv.clamp(lower + radius, upper - radius)
        return center - radius, center + radius

    def build_propagator(self, graph: Graph, step: StepContext, relu_inputs: list[Interval] | None) -> BoundPropagator:
        if self.shrink == 1:
            return super().build_propagator(graph, step, relu_inputs)
        propagator = _ShrinkingPropagator(graph, step.x, step.statistics, relu_inputs)
        propagator.shrink = self.shrink
        return propagator


class CenterStatisticsBounds(IntervalBounds):
    """Takes each BatchNorm's moments from the interval centers that reach it, so that no clean pass is needed."""

    uses_clean_statistics = False

    def __init__(self, network: nn.Module) -> None:
        self.batch_norms = [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]

    def build_propagator(self, graph: Graph, step: StepContext, relu_inputs: list[Interval] | None) -> BoundPropagator:
        propagator = _CenterStatisticsPropagator(graph, step.x, None, relu_inputs)
        propagator.trained_running_means = [layer.running_mean for layer in self.batch_norms if layer.training]
        return propagator


class _ShrinkingPropagator(BoundPropagator):
    """Multiplies the upper bound of each unstable ReLU by `shrink`. The result is not a sound bound."""

    shrink: float

    def propagate_node(self, node: Node, values: NodeValues) -> Any:
        interval = super().propagate_node(node, values)
        if not node.operator.is_relu:
            return interval
        lower, upper = interval.ends()
        return Ends(lower, upper.where(lower > 0, self.shrink * upper))


class _CenterStatisticsPropagator(BoundPropagator):
    """Measures the moments of each BatchNorm in training mode, which is identified by its running mean."""

    trained_running_means: list[Tensor | None]

    def propagate_node(self, node: Node, values: NodeValues) -> Any:
        if node.operator.is_batch_norm:
            (interval, running_mean, running_var), options = self.resolve_arguments(node, values)
            if any(running_mean is trained_mean for trained_mean in self.trained_running_means):
                center, radius = interval.to_center_radius()
                moments = BatchStatistics().measure_moments(
                    center, running_mean, running_var, True, options["momentum"]
                )
                self.calls[node.node_id].moments = moments
                # A lazy interval of the preceding layer would be computed again, with the moments folded in.
                values = values | {self.graph.get_source_ids(node)[0]: CenterRadiusInterval(center, radius)}
        return super().propagate_node(node, values)
