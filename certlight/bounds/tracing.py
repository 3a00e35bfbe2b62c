"""Recording of the torch calls that a network makes.

The network runs on real inputs, so hooks, overridden `forward` methods, parametrizations and shape arithmetic need no
special case. Every operation on the input must have a rule. Data-dependent control flow appears as a call without one,
such as `bool` or `item`.
"""

import inspect
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from certlight.bounds.graph import INPUT_ID, Graph, Node, NodeRef, find_tensors, map_leaves
from certlight.bounds.interval import Ends
from certlight.bounds.propagation import propagate
from certlight.bounds.rules import Call, get_operator
from certlight.classifier import Classifier, to_logits
from certlight.errors import UnsupportedNetwork, require
from certlight.utils.contexts import enable_gradients, use_evaluation_mode, use_full_precision
from certlight.utils.inference_tensors import get_tensor_version

# Tensor attributes that do not depend on the tensor's values.
_METADATA_NAMES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "layout"),
    *("is_cuda", "is_cpu", "is_nested", "is_floating_point", "is_contiguous", "stride", "requires_grad", "get_device"),
}
# Functions whose results allow data-dependent control flow.
_BRANCHING_NAMES = {
    *("__bool__", "__int__", "__float__", "item", "tolist", "numpy", "__array__"),
    *("gt", "ge", "lt", "le", "eq", "ne"),
}

# For each network, the last graph that reproduced its forward pass.
_CHECKED_GRAPHS: WeakKeyDictionary[nn.Module, Graph] = WeakKeyDictionary()


def trace(network: nn.Module, x: Tensor, always_check: bool = True) -> Graph:
    """Return the graph of `network` in evaluation mode, for inputs with the shape of the real batch `x`.

    Args:
        always_check: Whether to compare the graph with the forward pass even if an identical graph of `network` has
            passed that check. The calls are recorded again in either case.

    Raises:
        UnsupportedNetwork: If an operation has no rule, or the graph at radius 0 does not reproduce the forward pass.
    """
    require(len(x) > 0, f"Cannot bound a network on an empty batch; got x of shape {tuple(x.shape)}.")
    if isinstance(network, Classifier):
        if type(network) is not Classifier:
            raise UnsupportedNetwork(
                f"Cannot bound a {type(network).__name__}: bounds on its network do not apply to its predictions."
            )
        network.validate_no_overrides()
        network = network.network
    if x.dtype not in (torch.float32, torch.float64):
        raise UnsupportedNetwork(f"Bounds need float32 or float64 inputs and weights; got {x.dtype}.")
    with use_evaluation_mode(network), use_full_precision(x.device), _disable_compilation():
        with enable_gradients():
            first = x[:1].detach().clone()
            last = x[-1:].detach().clone()
            # The size, order and values differ from those of the traced batch, which exposes captured constants.
            check_batch = torch.cat([last, (first + last.flip(-1)) / 2, first])
            if not always_check and network in _CHECKED_GRAPHS:
                graph = _Tracer(network).record_graph(check_batch.clone())
                if graph.has_same_calls(_CHECKED_GRAPHS[network]):
                    return graph
            graph = _Tracer(network).record_graph(torch.cat([first, last]))
        _check_at_radius_zero(graph, network, check_batch)
        _CHECKED_GRAPHS[network] = graph
    return graph


def _disable_compilation() -> AbstractContextManager[Any]:
    # Nothing can be compiled before the compiler is imported, and importing it takes seconds.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@torch.no_grad()
def _check_at_radius_zero(graph: Graph, network: nn.Module, x: Tensor) -> None:
    logits = to_logits(network(x.clone()))
    try:
        bounds = torch.stack(propagate(graph, x, x).ends())
    except RuntimeError as error:
        raise UnsupportedNetwork(f"Cannot bound this network: it depends on the batch size ({error}).") from error
    if not logits.isfinite().all():
        raise UnsupportedNetwork("Cannot bound this network: its logits are not finite.")
    # Only differences between logits are compared, because the graph omits a final log-softmax.
    max_difference = ((bounds - bounds[..., :1]) - (logits - logits[:, :1])).abs().max()
    relative_tolerance = 1e-3 if x.dtype == torch.float32 else 1e-6
    if not max_difference <= relative_tolerance * logits.abs().max().clamp(min=1):
        raise UnsupportedNetwork(
            f"Cannot bound this network: at radius 0 its bounds differ from its forward pass by {max_difference:.3g}. "
            "It may be random, keep state, depend on the batch, or compute outside torch."
        )


@dataclass
class _TrackedTensor:
    """A parameter, buffer or traced result. Storing `tensor` prevents the reuse of its `id`."""

    tensor: Tensor
    reference: NodeRef | Tensor
    depends_on_input: bool
    version: int


def _get_versions(tensors: list[Tensor]) -> list[int]:
    return [get_tensor_version(tensor) for tensor in tensors]


def _get_name(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", repr(function))
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def _make_out_of_place(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def apply_to_copy(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        target = target.clone()
        function(target, *args, **kwargs)
        return target

    return apply_to_copy


def _find_out_of_place_variant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `Tensor.add` for `Tensor.add_` and so on, and any other function unchanged."""
    name = _get_name(function)
    for namespace in (Tensor, torch, F):
        if name.endswith("_") and getattr(namespace, name, None) is function:
            return getattr(namespace, name[:-1], function)
    return function


def _run_for_shape(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a call on the input, whose values the tracer never reads.

    A dense layer is replaced by zeros that depend on its input: reading a large weight would dominate the trace.
    """
    if function is F.linear and len(args) > 1 and args[1].dim() == 2:
        return args[0].sum(-1, keepdim=True) * args[1].new_zeros(len(args[1]))
    return function(*args, **kwargs)


def _get_random_state(device: torch.device) -> Tensor:
    device_states = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *device_states])


class _Tracer(TorchFunctionMode):
    """Records one forward pass of `network`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.state = [*network.parameters(), *network.buffers()]
        self.state_ids = set(map(id, self.state))
        self.tracked = {
            id(tensor): _TrackedTensor(tensor, tensor, False, get_tensor_version(tensor)) for tensor in self.state
        }
        self.layer_names = {id(module): name for name, module in network.named_modules() if name}
        self.nodes: list[Node] = []
        self.error: UnsupportedNetwork | None = None

    def record_graph(self, x: Tensor) -> Graph:
        self.batch_size = len(x)
        # Autograd marks every tensor that derives from the input, even through code that this mode does not intercept.
        x = x.requires_grad_().clone()
        self.tracked[id(x)] = _TrackedTensor(x, NodeRef(INPUT_ID), True, get_tensor_version(x))
        versions = _get_versions(self.state)
        random_state = _get_random_state(x.device)
        with self:
            logits = to_logits(self.network(x))
        if self.error is not None:  # The network caught the exception.
            raise self.error
        if versions != _get_versions(self.state):
            self.reject("its forward pass changes its own parameters or buffers")
        if not torch.equal(random_state, _get_random_state(x.device)):
            self.reject("it draws random numbers in evaluation mode")
        if not (logits.dim() == 2 and logits.shape[1] > 1):
            self.reject(f"it must return logits of shape (batch, classes); got {tuple(logits.shape)}")
        reference = self.get_reference(logits)
        if not self.depends_on_input(logits):
            self.reject("its logits do not come from its input through torch operations")
        output_id = reference.node_id
        ends_in_log_softmax = output_id != INPUT_ID and self.nodes[output_id - 1].operator.is_log_softmax
        if ends_in_log_softmax:
            output_id = self.nodes[output_id - 1].get_input_ids()[0]
        dtypes = {tracked.tensor.dtype for tracked in self.tracked.values() if tracked.depends_on_input}
        dtype = torch.float32 if torch.float32 in dtypes else torch.float64
        return Graph(self.nodes, output_id, logits.shape[1], x.shape[1:], dtype, ends_in_log_softmax)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _get_name(func) in _METADATA_NAMES:
            return func(*args, **kwargs)
        if not args and "input" in kwargs:  # The first operand of a node is always positional.
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        if func in (Tensor.to, Tensor.type_as) and find_tensors(args[1:2]):  # Only the other tensor's type is read.
            func = Tensor.to
            args = (args[0], args[1].device, args[1].dtype)
        operands = find_tensors((args, kwargs))
        if not any(id(operand) in self.tracked or operand.grad_fn for operand in operands):
            return func(*args, **kwargs)  # The result is a constant, which is captured where it is used.
        if kwargs.get("out") is not None:
            self.reject(f"`{_get_name(func)}` writes into an `out` argument")
        node = Node(len(self.nodes) + 1, func, *map_leaves(self.get_reference, (args, kwargs)))
        node.layer_description = self.describe_current_layer()
        if any(self.depends_on_input(operand) for operand in operands):
            return self.record_call_on_input(node, args, kwargs)
        return self.record_call_on_weights(node, args, kwargs, operands)

    def record_call_on_input(self, node: Node, args: Any, kwargs: Any) -> Any:
        function = node.function
        self.assign_operator(node)
        result = _run_for_shape(function, args, kwargs)
        self.validate_call(node, args, kwargs, result)
        self.add_node(node, result, depends_on_input=True)
        return result

    def record_call_on_weights(self, node: Node, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        versions = _get_versions(operands)
        result = node.function(*args, **kwargs)
        if versions == _get_versions(operands):
            self.add_node(node, result, depends_on_input=False)
            return result
        if versions[1:] != _get_versions(operands[1:]):
            self.reject(f"`{_get_name(node.function)}` writes into an argument other than its first")
        node.function = _make_out_of_place(node.function)
        self.add_node(node, args[0], depends_on_input=False)
        return result

    def add_node(self, node: Node, result: Any, depends_on_input: bool) -> None:
        if isinstance(result, Tensor):
            if id(result) not in self.state_ids:
                node.shape = tuple(result.shape[1:] if depends_on_input else result.shape)
                self.nodes.append(node)
                reference = NodeRef(node.node_id)
                self.tracked[id(result)] = _TrackedTensor(
                    result, reference, depends_on_input, get_tensor_version(result)
                )
        elif isinstance(result, (tuple, list)):
            self.nodes.append(node)
            for index, item in enumerate(result):
                item_node = Node(len(self.nodes) + 1, operator.getitem, (NodeRef(node.node_id), index), {})
                item_node.layer_description = node.layer_description
                self.add_node(item_node, item, depends_on_input)

    def depends_on_input(self, tensor: Tensor) -> bool:
        return id(tensor) in self.tracked and self.tracked[id(tensor)].depends_on_input

    def get_reference(self, argument: Any) -> Any:
        """Return the value that represents `argument` in the graph."""
        if not isinstance(argument, Tensor):
            return argument
        tracked = self.tracked.get(id(argument))
        if tracked is None:
            if argument.grad_fn is not None:
                self.reject("it uses an untraced tensor, computed by TorchScript, an extension or an earlier pass")
            return argument.detach().clone()
        if tracked.version != get_tensor_version(argument):
            self.reject("it reads a tensor after an in-place write through a view of it")
        return tracked.reference

    def assign_operator(self, node: Node) -> None:
        function = node.function
        if _get_name(function) in _BRANCHING_NAMES:
            self.reject(f"`{_get_name(function)}` lets it branch on the data")
        node.function = _find_out_of_place_variant(function)
        node.kwargs.pop("inplace", None)
        record = get_operator(node.function)
        if record is None:
            self.reject(f"there is no interval rule for `{resolve_name(function) or _get_name(function)}`")
        node.operator = record

    def validate_call(self, node: Node, args: Any, kwargs: Any, result: Any) -> None:
        """Run the interval rule and bind the arguments, while an error can still name the layer that made the call."""
        assert node.operator.interval_rule is not None
        operation = f"`{_get_name(node.function)}`"
        for tensor in find_tensors(result):
            if tensor.dtype not in (torch.float32, torch.float64):
                self.reject(f"{operation} converts to {tensor.dtype}")
            if tensor.dim() == 0 or len(tensor) != self.batch_size:
                self.reject(f"{operation} does not keep the batch as the first dimension")
        node.shape = tuple(result.shape[1:]) if isinstance(result, Tensor) else ()
        kwargs = {name: kwargs[name] for name in node.kwargs}
        rule_args, rule_kwargs = map_leaves(lambda x: Ends(x, x) if self.depends_on_input(x) else x, (args, kwargs))
        try:
            with torch.no_grad():
                node.operator.interval_rule(Call(node.function, node.shape), *rule_args, **rule_kwargs)
                if node.operator.canonicalize is not None:
                    node.operator.canonicalize(node, args[0])
            node.bind_arguments()
        except UnsupportedNetwork as error:
            self.reject(f"{operation} is not supported here: {error}")
        except TypeError as error:
            self.reject(f"{operation} is not supported with these arguments ({error})")

    def describe_current_layer(self) -> str:
        """Return the name and type of the innermost layer on the call stack."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not _Tracer.record_graph.__code__:
            module = frame.f_locals.get("self")
            if id(module) in self.layer_names:
                return f"layer '{self.layer_names[id(module)]}' ({type(module).__name__})"
            frame = frame.f_back
        return "this network"

    def reject(self, reason: str) -> NoReturn:
        self.error = UnsupportedNetwork(f"Cannot bound {self.describe_current_layer()}: {reason}.")
        raise self.error
