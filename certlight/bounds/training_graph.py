"""Traces a network for training on bounds, and checks that the graph has every weight that training updates."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from certlight.bounds.graph import Graph, find_tensors
from certlight.bounds.tracing import trace
from certlight.errors import InputError, UnsupportedNetwork
from certlight.utils.contexts import enable_gradients, has_custom_train, preserve_modes


def trace_for_training(network: nn.Module, x: Tensor) -> Graph:
    """Trace `network` on the batch `x`. The graph reads the live weights, so it serves a whole training run.

    Trace again after moving the network to another device or dtype, which replaces its buffers.

    Raises:
        UnsupportedNetwork: If the network cannot be trained on bounds.
    """
    graph = trace(network, x)
    _check_mode_independent_weights(network, graph, x)
    return graph


def validate_graph(graph: Graph, network: nn.Module, x: Tensor) -> None:
    """Raise `InputError` unless `graph` reads the current parameters of `network`, for samples shaped like `x`."""
    graph.validate_input_shape(x)
    parameter_ids = set(map(id, network.parameters()))
    for node in graph.nodes:
        tensors = find_tensors((node.args, node.kwargs))
        if any(isinstance(tensor, nn.Parameter) and id(tensor) not in parameter_ids for tensor in tensors):
            raise InputError(
                f"graph must be a trace of network; got one in which {node.layer_description} reads another parameter. "
                "Trace again after copying the network or replacing a layer."
            )


def _check_mode_independent_weights(network: nn.Module, graph: Graph, x: Tensor) -> None:
    """Check that no custom `train()` hides a parameter from `graph`, as a merging low-rank adapter does.

    Training on bounds reads the evaluation-mode graph with the training-mode weights, so it would bound such a network
    without its adapter.

    Raises:
        UnsupportedNetwork: If such a parameter affects the output for the batch `x` in training mode.
    """
    traced_ids = {id(tensor) for node in graph.recorded_nodes for tensor in find_tensors((node.args, node.kwargs))}
    custom_modules = filter(has_custom_train, network.modules())
    untraced_ids = {id(parameter) for module in custom_modules for parameter in module.parameters()} - traced_ids
    untraced_names = [name for name, parameter in network.named_parameters() if id(parameter) in untraced_ids]
    if not untraced_names:
        return
    used_names = _find_parameters_used_in_training(network, untraced_names, x)
    if used_names:
        raise UnsupportedNetwork(
            f"Cannot train on bounds: the parameter '{used_names[0]}' is used in training mode but not in evaluation "
            "mode, as in a low-rank adapter that merges into its weight. Disable merging (merge_weights=False in "
            "loralib)."
        )


def _find_parameters_used_in_training(network: nn.Module, names: list[str], x: Tensor) -> list[str]:
    """Return those of `names` on which the training-mode output depends. Buffers and generators are unchanged."""
    with preserve_modes(network), enable_gradients(), torch.random.fork_rng([x.device] if x.is_cuda else []):
        network.train()
        parameters = {name: network.get_parameter(name).detach().requires_grad_() for name in names}
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        logits = functional_call(network, parameters | buffers, torch.cat([x[:1], x[-1:]]).requires_grad_().clone())
        gradients = torch.autograd.grad(find_tensors(logits)[0].sum(), list(parameters.values()), allow_unused=True)
    return [name for name, gradient in zip(names, gradients, strict=True) if gradient is not None]
