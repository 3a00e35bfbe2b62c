"""A network's forward pass as a list of torch calls."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from certlight.bounds.operators import IntervalRule, Operator
from certlight.errors import InputError

INPUT_ID = 0
# The record of a call on weights alone, and of selecting one tensor from a call that returns several.
DIRECT_CALL = Operator(is_exact=True)


@cache
def _inspect_rule(interval_rule: IntervalRule) -> tuple[list[str], dict[str, Any]]:
    """Return the names of a rule's positional parameters after the `Call`, and the defaults of its parameters."""
    parameters = inspect.signature(interval_rule).parameters.values()
    positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    positional_names = [parameter.name for parameter in parameters if parameter.kind in positional_kinds]
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
    }
    return positional_names[1:], defaults


@dataclass(frozen=True)
class NodeRef:
    """A reference to the network's input (`INPUT_ID`) or to the result of an earlier node."""

    node_id: int


@dataclass
class Node:
    """One call. Its arguments contain `NodeRef`s, the network's own tensors, and Python constants.

    Attributes:
        node_id: The key under which the result is stored.
        operator: The operation's record. A call on weights alone, such as a parametrization, has `DIRECT_CALL`.
        shape: The shape of the result for one sample, or its full shape for a call on weights alone.
        last_uses: The IDs of the inputs that no later node reads.
        layer_description: The layer that made the call, for error messages.
        arguments: The arguments by the names of the interval rule's parameters, including the defaults.
        positions: The index in `args` of each named argument that was passed by position.
    """

    node_id: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operator: Operator = DIRECT_CALL
    shape: tuple[int, ...] = ()
    last_uses: tuple[int, ...] = ()
    layer_description: str = "this network"
    arguments: dict[str, Any] = field(default_factory=dict)
    positions: dict[str, int] = field(default_factory=dict)

    def get_input_ids(self) -> list[int]:
        """Return the IDs of the nodes that this node reads, including those that depend on weights alone."""
        return [leaf.node_id for leaf in get_leaves((self.args, self.kwargs)) if isinstance(leaf, NodeRef)]

    def bind_arguments(self) -> None:
        """Set `arguments` and `positions` from the signature of the interval rule."""
        positional_names, defaults = _inspect_rule(self.operator.interval_rule)
        self.positions = {name: position for position, name in enumerate(positional_names[: len(self.args)])}
        self.arguments = defaults | dict(zip(positional_names, self.args, strict=False)) | self.kwargs


# The compiler of torch 2.11 treats a `Tensor` method as a method of the node, unless it is stored in a tuple.
Node.function = property(  # type: ignore[assignment]
    lambda node: node._boxed_function[0], lambda node, function: setattr(node, "_boxed_function", (function,))
)


class Graph:
    """The nodes on which the logits depend, in execution order.

    The nodes reference the network's own tensors, so one graph stays valid throughout training.

    Attributes:
        output_id: The ID of the logits.
        class_count: The number of logits.
        shapes: By ID, the shape for one sample of each value that depends on the input.
        constant_shapes: By ID, the full shape of each value that depends on the weights alone.
        recorded_nodes: Every traced call, including those whose results were unused or read as Python numbers.
        dtype: The lowest precision in which the network stores a value that depends on the input.
        ends_in_log_softmax: Whether the network applies a log-softmax to the logits, which the graph omits.
        max_activation_size: The number of elements per sample in the largest value that depends on the input.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        output_id: int,
        class_count: int,
        input_shape: Sequence[int],
        dtype: torch.dtype,
        ends_in_log_softmax: bool,
    ) -> None:
        self.dtype = dtype
        self.ends_in_log_softmax = ends_in_log_softmax
        self.output_id = output_id
        self.class_count = class_count
        self.recorded_nodes = nodes
        self.nodes = _prune_unused_nodes(nodes, output_id)
        self.shapes = {INPUT_ID: tuple(input_shape)}
        self.constant_shapes: dict[int, tuple[int, ...]] = {}
        self._source_ids: dict[int, list[int]] = {}
        for node in self.nodes:
            source_ids = [node_id for node_id in node.get_input_ids() if node_id in self.shapes]
            self._source_ids[node.node_id] = source_ids
            if source_ids or node.operator.interval_rule is not None:
                self.shapes[node.node_id] = node.shape
            else:
                self.constant_shapes[node.node_id] = node.shape
            if node.operator.specialize is not None:
                node.operator = node.operator.specialize(self, node)
        self.has_batch_norm = any(node.operator.is_batch_norm for node in self.nodes)
        self.max_activation_size = max(math.prod(shape) for shape in self.shapes.values())

    def has_same_calls(self, other: "Graph") -> bool:
        """Return whether `other` records the same calls, with equal arguments."""
        if (self.output_id, self.dtype, self.shapes) != (other.output_id, other.dtype, other.shapes):
            return False
        return len(self.recorded_nodes) == len(other.recorded_nodes) and all(
            map(_is_same_call, self.recorded_nodes, other.recorded_nodes)
        )

    def validate_input_shape(self, x: Tensor) -> None:
        """Reject a batch `x` of another sample shape than the traced one, which the graph's constants depend on."""
        if x.shape[1:] != self.shapes[INPUT_ID]:
            raise InputError(
                f"The samples of x must have the shape {self.shapes[INPUT_ID]}, for which the network was traced; got "
                f"{tuple(x.shape[1:])}. Trace it again."
            )

    def get_weight_shape(self, node: Node) -> tuple[int, ...]:
        """Return the shape of the weight of a dense layer or a convolution."""
        return self.get_constant_shape(node.arguments["weight"])

    def get_constant_shape(self, constant: Tensor | NodeRef) -> tuple[int, ...]:
        """Return the shape of an argument that does not depend on the input."""
        return tuple(constant.shape) if isinstance(constant, Tensor) else self.constant_shapes[constant.node_id]

    def get_source_ids(self, node: Node) -> list[int]:
        """Return the IDs of the arguments of `node` that depend on the input, with repetitions."""
        return self._source_ids[node.node_id]

    def get_source_shape(self, node: Node) -> tuple[int, ...]:
        """Return the shape for one sample of the largest argument of `node` that depends on the input."""
        return max((self.shapes[source_id] for source_id in self.get_source_ids(node)), key=math.prod)


def _prune_unused_nodes(nodes: Sequence[Node], output_id: int) -> list[Node]:
    """Return the nodes on which `output_id` depends, and set their `last_uses`."""
    used_nodes = []
    used_ids = {output_id}
    for node in reversed(nodes):
        if node.node_id in used_ids:
            input_ids = node.get_input_ids()
            node.last_uses = tuple(set(input_ids) - used_ids)
            used_ids.update(input_ids)
            used_nodes.append(node)
    return used_nodes[::-1]


def _is_same_call(first: Node, second: Node) -> bool:
    if (first.function, first.operator, list(first.kwargs)) != (second.function, second.operator, list(second.kwargs)):
        return False
    first_arguments = get_leaves((first.args, first.kwargs))
    second_arguments = get_leaves((second.args, second.kwargs))
    if len(first_arguments) != len(second_arguments):
        return False
    return all(map(_is_same_argument, first_arguments, second_arguments))


def _is_same_argument(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.device == second.device and first.equal(second)
    return (first == second) is True


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to every leaf of nested lists, tuples and dicts."""
    if isinstance(tree, (list, tuple)):
        mapped = [map_leaves(function, item) for item in tree]
        return mapped if isinstance(tree, list) else tuple(mapped)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def get_leaves(tree: Any) -> list[Any]:
    """Return the leaves of nested lists, tuples and dicts, in order."""
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def find_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts, in order."""
    return [leaf for leaf in get_leaves(tree) if isinstance(leaf, Tensor)]
