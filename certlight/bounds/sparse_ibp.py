"""Interval bounds when any k pixels may change (after Chiang et al. 2020, arXiv 2003.06693).

A neuron of the first layer increases by at most the sum of the k largest increases that single pixels can cause, and
likewise for decreases. The later layers use plain IBP.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.graph import INPUT_ID, Graph, Node
from certlight.bounds.interval import Ends, Interval, TensorPair
from certlight.bounds.propagation import BoundPropagator, NodeValues
from certlight.bounds.receptive_field import is_pointwise, to_pair
from certlight.errors import UnsupportedNetwork
from certlight.threats import Sparse
from certlight.utils.chunking import map_in_chunks


class SparsePropagator:
    """Propagates intervals under a `Sparse` threat, with a dedicated bound for the first layers that combine pixels.

    Attributes:
        pixelwise_ids: The nodes in which each value depends on one pixel.
        first_layer_ids: The dense layers and convolutions that read such nodes.

    Raises:
        UnsupportedNetwork: If another operation combines pixels first. Its only bound would be the whole valid range.
    """

    def __init__(self, graph: Graph, threat: Sparse) -> None:
        threat.validate_certifiable()
        self.threat = threat
        self.pixelwise_ids = {INPUT_ID}
        self.first_layer_ids: set[int] = set()
        for node in graph.nodes:
            source_ids = graph.get_source_ids(node)
            if not source_ids or not self.pixelwise_ids.issuperset(source_ids):
                continue
            is_flat = len(node.shape) == 1
            if is_pointwise(graph, node) or (is_flat and (node.operator.is_reshape or node.operator.is_identity)):
                self.pixelwise_ids.add(node.node_id)
            elif (is_flat and node.operator.is_dense) or _is_supported_convolution(node):
                self.first_layer_ids.add(node.node_id)
            else:
                raise UnsupportedNetwork(
                    f"Cannot bound {node.layer_description} under {threat}: a dense layer, or a convolution with "
                    "no groups and numeric padding, must be the first to combine pixels."
                )

    def propagate_bounds(
        self, propagator: BoundPropagator, x: Tensor, scale: float | Tensor = 1.0, per_pixel: bool = True
    ) -> Interval:
        """Return an interval that contains the logits of every perturbation of `x`.

        Args:
            scale: The fraction of the distance to the limits of the valid range by which a pixel may change.
            per_pixel: Use each pixel's own maximum change instead of the largest one in its image. This is tighter,
                and costs a top-k selection for each image and neuron.
        """
        values: NodeValues = {INPUT_ID: Ends(*self.threat.get_pixel_bounds(x, scale))}
        clean_ids = self.pixelwise_ids | self.first_layer_ids
        clean = propagator.propagate_point(x, [node for node in propagator.nodes if node.node_id in clean_ids])
        bound_changes = self._bound_changes_per_pixel if per_pixel else self._bound_changes_uniformly
        for node in propagator.nodes:
            if node.node_id not in self.first_layer_ids:
                values[node.node_id] = propagator.propagate_node(node, values)
                continue
            (source_id,) = propagator.graph.get_source_ids(node)
            input_increase, input_decrease = _bound_input_changes(propagator, node, values[source_id], clean[source_id])
            input_increase = input_increase.reshape(len(x), -1, *x.shape[2:])
            input_decrease = input_decrease.reshape(input_increase.shape)
            weight = propagator.get_constant(node, "weight")
            increase, decrease = bound_changes(node, weight, input_increase, input_decrease)
            lower, upper = clean[node.node_id].ends()
            values[node.node_id] = Ends(lower - decrease, upper + increase)
        return values[propagator.graph.output_id]

    def _sum_top_k(self, changes: Tensor) -> Tensor:
        return changes.topk(min(self.threat.pixels, changes.shape[-1]), sorted=False).values.sum(-1)

    def _bound_changes_uniformly(self, node: Node, weight: Tensor, increase: Tensor, decrease: Tensor) -> TensorPair:
        """Bound each neuron's increase and decrease as if every input could change by the image's maximum."""
        gains = self._sum_top_k(weight.reshape(len(weight), increase.shape[1], -1).abs().sum(1))
        change = increase.maximum(decrease).flatten(1).amax(1, keepdim=True) * gains
        change = change.view(*change.shape, *[1] * (len(node.shape) - 1))
        return change, change

    def _bound_changes_per_pixel(self, node: Node, weight: Tensor, increase: Tensor, decrease: Tensor) -> TensorPair:
        """Bound each neuron's increase and decrease exactly, given those of each input."""
        weight_by_pixel = weight.reshape(len(weight), increase.shape[1], -1)
        # The shape is (output channels, 2 * input channels, pixels that a neuron reads).
        split_weight = torch.cat([weight_by_pixel.relu(), (-weight_by_pixel).relu()], 1)

        def bound_increase(changes: Tensor) -> Tensor:
            if node.operator.is_conv2d:
                options = {name: to_pair(node.arguments[name]) for name in ("dilation", "padding", "stride")}
                changes = F.unfold(changes, weight.shape[2:], **options)
            windows = changes.reshape(len(changes), *split_weight.shape[1:], -1).transpose(2, 3)
            pixel_effects = windows[:, None, 0] * split_weight[:, 0, None]
            for channel in range(1, split_weight.shape[1]):
                pixel_effects = pixel_effects.addcmul_(windows[:, None, channel], split_weight[:, channel, None])
            return self._sum_top_k(pixel_effects).reshape(len(changes), *node.shape)

        elements_per_sample = weight_by_pixel.shape[2] * math.prod(node.shape)
        output_increase = map_in_chunks(bound_increase, elements_per_sample, torch.cat([increase, decrease], 1))
        output_decrease = map_in_chunks(bound_increase, elements_per_sample, torch.cat([decrease, increase], 1))
        return output_increase, output_decrease


def _bound_input_changes(propagator: BoundPropagator, node: Node, perturbed: Interval, clean: Interval) -> TensorPair:
    """Return the maximum increase and decrease of each input of the first layer `node`, from the center of `clean`."""
    center = clean.to_center_radius()[0]
    lower, upper = perturbed.ends()
    min_change, max_change = propagator.widen_layer_input(node, Ends(lower - center, upper - center)).ends()
    return max_change, -min_change


def _is_supported_convolution(node: Node) -> bool:
    return node.operator.is_conv2d and node.arguments["groups"] == 1 and not isinstance(node.arguments["padding"], str)
