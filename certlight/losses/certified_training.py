"""The loss of one step of training on interval bounds, for a plain PyTorch loop and for the IBP objectives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from certlight.bounds import BoundPropagator, Graph, Interval, compute_interval_margins
from certlight.bounds.interval import Ends
from certlight.bounds.training_graph import trace_for_training, validate_graph
from certlight.classifier import get_min_margin
from certlight.losses.batch_means import Metrics, global_means
from certlight.losses.clean_pass import (
    LogitLoss,
    is_active_weight,
    mix_clean_loss,
    per_sample_cross_entropy,
    run_optional_clean_pass,
)
from certlight.losses.ibp import robust_cross_entropy, warmup_regularizer
from certlight.threats import NormBall, require_norm_ball
from certlight.utils.batch_norm import BatchStatistics
from certlight.utils.validation import validate_fraction, validate_non_negative


class StepContext(NamedTuple):
    """The values that the parts of one training step share.

    Attributes:
        x: The clean inputs.
        y: Their labels.
        box: The lower and upper input bounds, each shaped like `x`.
        statistics: The BatchNorm moments of the clean pass, if there was one.
        schedule: The objective's schedule at this step.
    """

    x: Tensor
    y: Tensor
    box: tuple[Tensor, Tensor]
    statistics: BatchStatistics | None
    schedule: Mapping[str, Any]


class IntervalBounds:
    """Selects the input box of a training step and how it is propagated: by default the whole box, with IBP.

    Attributes:
        uses_clean_statistics: Whether BatchNorm takes its moments from a clean pass.
    """

    uses_clean_statistics = True

    def select_box(self, step: StepContext) -> tuple[Tensor, Tensor]:
        """Return the box to propagate, given a `step` whose box is that of the whole threat."""
        return step.box

    def build_propagator(self, graph: Graph, step: StepContext, relu_inputs: list[Interval] | None) -> BoundPropagator:
        """Return the step's propagator. It appends the interval that enters each ReLU to `relu_inputs`, if given."""
        return BoundPropagator(graph, step.x, step.statistics, relu_inputs)


def compute_interval_losses(propagator: BoundPropagator, step: StepContext) -> tuple[Tensor, Tensor]:
    """Return the (batch,) cross-entropy of the worst-case logits, and the (batch, classes) interval margins."""
    margins = compute_interval_margins(propagator.propagate_bounds(*step.box), step.y)
    return robust_cross_entropy(margins, step.y), margins


def compute_ibp_loss(
    network: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: NormBall,
    *,
    graph: Graph | None = None,
    radius_factor: float | Tensor = 1.0,
    kappa: float | Tensor = 0.0,
    regularizer_weight: float | Tensor = 0.0,
    criterion: LogitLoss = per_sample_cross_entropy,
    bounds: IntervalBounds | None = None,
    robust_losses: Callable[[BoundPropagator, StepContext], tuple[Tensor, Tensor]] = compute_interval_losses,
    schedule: Mapping[str, Any] | None = None,
    validate_args: bool = True,
) -> Metrics:
    """Compute the IBP training loss of one batch (Gowal et al. 2018, arXiv 1810.12715; Shi et al. 2021, 2103.17268).

    A BatchNorm in training mode normalizes the bounds with the moments of the clean batch, through which gradients
    flow, and updates its running statistics once. In a plain loop:

        graph = trace_for_training(network, x)
        for x, y in loader:
            optimizer.zero_grad()
            compute_ibp_loss(network, x, y, Linf(0.1), graph=graph)["loss"].backward()
            optimizer.step()

    Args:
        graph: The result of `trace_for_training` for `network`, on its present device and dtype. Without it, every
            call traces the network, which is slower.
        radius_factor: The multiple of the threat's radius to train at. Increase it from near 0 early in the run.
        kappa: The weight of the clean loss. The robust loss has the weight 1 - kappa.
        regularizer_weight: The weight of the warm-up regularizers of Shi et al. They need a radius above 0.
        criterion: The clean loss.
        bounds: Selects the input box and the propagator. By default `IntervalBounds()`.
        robust_losses: Replaces `compute_interval_losses`. It must propagate the box exactly once.
        schedule: Passed to `bounds` and `robust_losses` as `StepContext.schedule`.
        validate_args: Whether to check the arguments, the range of `x` included. This synchronizes with the device, so
            disable it for compilation and CUDA graphs.

    Returns:
        Means over the global batch: `loss`; `bounded_accuracy`, which is not a certificate; and `accuracy`, if a clean
        pass was needed.
    """
    if validate_args:
        _validate_arguments(x, threat, radius_factor, kappa, regularizer_weight)
        if graph is not None:
            validate_graph(graph, network, x)
    if graph is None:
        graph = trace_for_training(network, x)
    if bounds is None:
        bounds = IntervalBounds()
    needs_statistics = bounds.uses_clean_statistics and graph.has_batch_norm
    clean_logits, statistics = run_optional_clean_pass(network, x, kappa, needs_statistics)
    step = StepContext(x, y, threat.get_input_bounds(x, radius_factor), statistics, schedule or {})
    step = step._replace(box=bounds.select_box(step))
    relu_inputs: list[Interval] | None = [] if is_active_weight(regularizer_weight) else None
    losses, margins = robust_losses(bounds.build_propagator(graph, step, relu_inputs), step)
    accuracies = {"bounded_accuracy": get_min_margin(margins.detach(), y) > 0}
    if clean_logits is not None:
        accuracies["accuracy"] = clean_logits.argmax(1) == y
    metrics = global_means(loss=mix_clean_loss(losses, clean_logits, y, kappa, criterion), **accuracies)
    if relu_inputs is not None:
        metrics["loss"] = metrics["loss"] + regularizer_weight * warmup_regularizer(Ends(*step.box), relu_inputs)
    return metrics


def _validate_arguments(
    x: Tensor,
    threat: NormBall,
    radius_factor: float | Tensor,
    kappa: float | Tensor,
    regularizer_weight: float | Tensor,
) -> None:
    require_norm_ball(threat, "compute_ibp_loss").check_inputs(x)
    validate_non_negative("radius_factor", float(radius_factor))
    validate_fraction("kappa", float(kappa))
    validate_non_negative("regularizer_weight", float(regularizer_weight))
