"""The last step of every bound certifier: the float64 fallback, and the rounding of the margins themselves."""

import math
from collections.abc import Callable

from torch import Tensor

from certlight.bounds import Graph
from certlight.classifier import get_min_margin
from certlight.rounding import compute_relative_error, to_float64
from certlight.utils.contexts import use_full_precision

BoundFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps `x` and `y` to (batch, classes) lower bounds on logit[y] - logit[k], computed in the dtype of `x`."""

# A sample is bounded again in float64 if its smallest bound misses 0 by less than this, or by less than this fraction
# of its largest bound. Soundness does not depend on either value.
FLOAT64_BAND = 0.25
_RELATIVE_FLOAT64_BAND = 0.02


def _get_log_softmax_error(graph: Graph) -> float:
    """Bound how much the rounding of a final log-softmax, which the graph omits, can shrink a margin."""
    if not graph.ends_in_log_softmax:
        return 0.0
    return compute_relative_error(0, graph.dtype) * (1 + math.log(graph.class_count))


def get_decision_threshold(graph: Graph) -> float:
    """Return a value above which a bound stays positive after `subtract_output_error`."""
    return 2 * _get_log_softmax_error(graph)


def subtract_output_error(graph: Graph, bounds: Tensor) -> Tensor:
    """Lower `bounds` by the error of their last subtraction and of a conversion to the network's dtype.

    A bound that is not finite becomes minus infinity.
    """
    magnitudes = bounds.detach().abs()
    if graph.ends_in_log_softmax and bounds.dim() == 2:
        # A log-softmax subtracts the largest logit, which may be far above both logits of a margin.
        magnitudes = magnitudes - bounds.detach().amin(1, keepdim=True).clamp(max=0)
    error = magnitudes * compute_relative_error(0, graph.dtype) + _get_log_softmax_error(graph)
    return (bounds - error).nan_to_num(-math.inf, -math.inf, -math.inf)


def compute_bounds_with_float64_fallback(bound_function: BoundFunction, graph: Graph, x: Tensor, y: Tensor) -> Tensor:
    """Return (batch, classes) bounds in the dtype of `x`, with 0 in column y.

    Float64 removes the certifier's own rounding error. That of the network is the same in both passes.
    """

    def compute_bounds(x: Tensor, y: Tensor) -> Tensor:
        with use_full_precision(x.device):
            return subtract_output_error(graph, bound_function(x, y)).scatter(1, y[:, None], 0.0)

    graph.validate_input_shape(x)
    bounds = compute_bounds(x, y)
    min_bounds = get_min_margin(bounds.detach(), y)
    band = (_RELATIVE_FLOAT64_BAND * bounds.detach().amax(1)).clamp(min=FLOAT64_BAND)
    is_near_zero = (min_bounds <= 0) & (min_bounds >= -band)
    if x.element_size() == 8 or not is_near_zero.any():
        return bounds
    x_float64 = to_float64(x[is_near_zero])
    recomputed = compute_bounds(x_float64, y[is_near_zero].to(x_float64.device))
    return bounds.index_put((is_near_zero,), recomputed.to(x.dtype).to(x.device))
