"""Argument checks for interval rules. The tracer adds the layer and the operation to their messages."""

from collections.abc import Sequence
from typing import Any

from certlight.bounds.interval import Interval
from certlight.errors import UnsupportedNetwork


def require_constants(*arguments: Any) -> None:
    """Raise `UnsupportedNetwork` if any of `arguments` depends on the input."""
    if any(isinstance(argument, Interval) for argument in arguments):
        raise UnsupportedNetwork("only its first operand may depend on the input")


def require_non_batch_dims(dims: int | Sequence[int] | None, rank: int) -> None:
    """Raise `UnsupportedNetwork` if `dims` selects all dimensions, or includes the batch dimension."""
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or any(dim % rank == 0 for dim in dims):
        raise UnsupportedNetwork(f"its dimensions must exclude the batch dimension; got {dims}")
