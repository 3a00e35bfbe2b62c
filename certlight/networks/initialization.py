"""IBP initialization (Shi et al. 2021, arXiv 2103.17268)."""

import math

import torch
from torch import nn

from certlight.bounds import Graph


@torch.no_grad()
def ibp_init(graph: Graph) -> None:
    """Draw hidden weights from N(0, 2 pi / n^2) for fan-in n, so that no layer widens or narrows intervals.

    A layer that follows a residual sum gets half of that standard deviation. The last layer is unchanged, and so is any
    weight that is frozen or computed by a parametrization.
    """
    layers = []
    sum_node_ids: set[int] = set()
    for node in graph.nodes:
        follows_sum = not sum_node_ids.isdisjoint(node.get_input_ids())
        if node.operator.is_weight_layer:
            layers.append((node, follows_sum))
        elif follows_sum or (node.operator.is_addition and len(graph.get_source_ids(node)) == 2):
            sum_node_ids.add(node.node_id)
    for node, follows_sum in layers[:-1]:
        weight = node.arguments["weight"]
        if isinstance(weight, nn.Parameter) and weight.requires_grad:
            std = math.sqrt(2 * math.pi) / weight[0].numel() / (2 if follows_sum else 1)
            # Drawn on the CPU and in the default memory format, so that the device does not change the experiment.
            weight.copy_(torch.randn(weight.shape) * std)
