"""Models of the rounding error of one operation."""

import math
from typing import NamedTuple

from certlight.bounds.graph import Graph, Node

# The error of an elementary function such as exp, tanh or erf, in multiples of the unit roundoff.
_ELEMENTARY_FUNCTION_ERROR = 32


class OperationError(NamedTuple):
    """A model in which the computed result is the exact result for perturbed inputs, plus an output perturbation.

    Attributes:
        input_count: The relative perturbation of each input, as a number of operations, or None if there is none. For
            a weighted sum, this is the number of terms.
        output_count: The same for each output, or None if the operation only copies its inputs.
        is_normwise: Whether an input's perturbation is relative to its sample's largest value instead of its own.
        output_offset: Added to an output's magnitude, for formulas in which a constant can cancel.
    """

    input_count: int | None = 0
    output_count: int | None = 0
    is_normwise: bool = False
    output_offset: float = 0.0


# A few arithmetic operations per element, which `rounding.EXTRA_OPERATIONS` covers.
ARITHMETIC_ERROR = OperationError()
# The operation is exact, but its interval rule converts the input to center and radius.
CONVERSION_ERROR = OperationError(output_count=None)
# An activation that is built from elementary functions.
ACTIVATION_ERROR = OperationError(output_count=_ELEMENTARY_FUNCTION_ERROR, output_offset=1.0)


def get_operation_error(graph: Graph, node: Node) -> OperationError | None:
    """Return the error model of `node`, or None if it is exact.

    An operator that declares no model gets the most conservative one: that of a sum over its whole input.
    """
    if node.operator.is_exact:
        return None
    if node.operator.rounding_error is not None:
        return node.operator.rounding_error
    operation_count = math.prod(graph.get_source_shape(node)) + _ELEMENTARY_FUNCTION_ERROR
    return OperationError(operation_count, operation_count, is_normwise=True, output_offset=1.0)
