"""The margin estimate of TAPS (Mao et al. 2023, arXiv 2305.04574): PGD in the interval of a hidden layer."""

import torch
from torch import Tensor

from certlight.bounds import BoundPropagator, Graph
from certlight.classifier import compute_margins
from certlight.errors import require
from certlight.randomness import SampleDraws


class GraphPartition:
    """A graph that is split before its last `back_layer_count` dense and convolutional layers.

    Attributes:
        front_nodes: The nodes before the split, which TAPS calls the feature extractor.
        back_nodes: The other nodes, which TAPS calls the classifier.
        node_id: The ID of the only node of `front_nodes` that `back_nodes` reads.
    """

    def __init__(self, graph: Graph, back_layer_count: int) -> None:
        nodes = [node for node in graph.nodes if node.node_id in graph.shapes]
        layer_indices = [index for index, node in enumerate(nodes) if node.operator.is_weight_layer]
        require(
            back_layer_count < len(layer_indices),
            f"objective.back must be < {len(layer_indices)}, the network's number of dense and convolutional layers; "
            f"got {back_layer_count}.",
        )
        split_index = layer_indices[-back_layer_count]
        self.front_nodes = nodes[:split_index]
        self.back_nodes = nodes[split_index:]
        source_ids = {source_id for node in self.back_nodes for source_id in graph.get_source_ids(node)}
        boundary_ids = source_ids - {node.node_id for node in self.back_nodes}
        require(
            len(boundary_ids) == 1,
            f"objective.back must not split a residual block; got {back_layer_count}, which splits the network at "
            f"{self.back_nodes[0].layer_description}.",
        )
        (self.node_id,) = boundary_ids


def estimate_latent_margins(
    propagator: BoundPropagator,
    partition: GraphPartition,
    lower: Tensor,
    upper: Tensor,
    y: Tensor,
    steps: int,
    rng: SampleDraws,
) -> Tensor:
    """Return (batch, classes) margins, each at the point between `lower` and `upper` that PGD finds for its class.

    `lower` and `upper` bound the hidden layer at the partition. Each receives the gradient of the points near it.
    """
    class_count = propagator.graph.class_count
    other_classes = (y[:, None] + torch.arange(1, class_count, device=y.device)) % class_count

    def compute_point_margins(points: Tensor) -> Tensor:
        activations = propagator.compute_activations(points.flatten(0, 1), partition.back_nodes, partition.node_id)
        margins = compute_margins(activations[propagator.graph.output_id], y.repeat_interleave(class_count - 1))
        return margins.gather(1, other_classes.view(-1, 1)).view_as(other_classes)

    origin = lower[:, None]
    width = (upper - lower)[:, None]
    hidden_shape = lower.shape[1:]
    # Each point is origin + fractions * width.
    fractions = rng.uniform((1, *hidden_shape), "latent").expand(-1, class_count - 1, *hidden_shape)
    for _ in range(steps):
        points = torch.addcmul(origin, fractions, width).detach().requires_grad_()
        gradient = torch.autograd.grad(compute_point_margins(points).sum(), points)[0]
        fractions = torch.add(fractions, gradient.sign_(), alpha=-min(1.0, 1.25 / steps)).clamp_(0, 1)
    # A bound's weight in the gradient decreases from 1 at that bound to 0 at the center.
    connector = (1 - 2 * fractions).relu_() * origin + (2 * fractions - 1).relu_() * upper[:, None]
    points = torch.addcmul(origin, fractions, width).detach() + (connector - connector.detach())
    margins = compute_point_margins(points).to(lower.dtype)
    return lower.new_zeros(len(y), class_count).scatter(1, other_classes, margins)
