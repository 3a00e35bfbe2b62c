"""The nodes that use the perturbed weights of a joint threat, and the radii of those weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from certlight.bounds.graph import Graph, find_tensors
from certlight.bounds.interval import WeightRadius
from certlight.errors import UnsupportedNetwork
from certlight.threats import Joint


class _LayerUse(NamedTuple):
    layer_index: int
    has_bias: bool


class PerturbedWeights:
    """The nodes of `graph`, a trace of `network`, that use weights which `threat` perturbs.

    Raises:
        UnsupportedNetwork: If such a weight is used other than by its own layer. Bounds would ignore that use.
    """

    def __init__(self, graph: Graph, network: nn.Module, threat: Joint) -> None:
        layers = threat.get_layers(network)
        self.threat = threat
        self.weights = [layer.weight for layer in layers.values()]
        self._uses: dict[int, _LayerUse] = {}
        layer_names = {id(tensor): name for name, layer in layers.items() for tensor in (layer.weight, layer.bias)}
        for node in graph.recorded_nodes:
            tensors = find_tensors((node.args, node.kwargs))
            layer_name = next((layer_names[id(tensor)] for tensor in tensors if id(tensor) in layer_names), None)
            if layer_name is None:
                continue
            layer = layers[layer_name]
            is_layer_call = (
                node.operator.supports_weight_radius
                and node.arguments["weight"] is layer.weight
                and node.arguments["bias"] is layer.bias
            )
            if not is_layer_call:
                raise UnsupportedNetwork(
                    f"Cannot bound {node.layer_description} under {threat}: it uses a parameter of layer "
                    f"'{layer_name}' other than by calling that layer on its input."
                )
            self._uses[node.node_id] = _LayerUse(list(layers).index(layer_name), layer.bias is not None)

    def compute_weight_radii(self, reference_tensor: Tensor, scale: float | Tensor = 1.0) -> dict[int, WeightRadius]:
        """Return `scale` times the threat's radii by node ID, in the dtype and on the device of `reference_tensor`."""
        if self.threat.largest_weight_eps == 0:
            return {}
        weights = [weight.to(reference_tensor) for weight in self.weights]
        layer_radii = [scale * radius for radius in self.threat.compute_layer_radii(weights)]
        radii_by_node = {}
        for node_id, use in self._uses.items():
            radius = layer_radii[use.layer_index]
            bias_radius = radius if use.has_bias and self.threat.biases else torch.zeros_like(radius)
            radii_by_node[node_id] = WeightRadius(radius, bias_radius)
        return radii_by_node
