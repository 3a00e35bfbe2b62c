"""The positions of each feature map that a patch can affect, computed from a graph one axis at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from certlight.bounds.graph import INPUT_ID, Graph, Node, NodeRef, get_leaves


class Window(NamedTuple):
    """Along one axis, output i reads `extent` inputs, starting at i * stride - padding."""

    extent: int = 1
    stride: int = 1
    padding: int = 0


class LocalOpGeometry(NamedTuple):
    """The geometry of an operation that applies one function to each window of its (channels, height, width) inputs.

    Attributes:
        windows: The vertical and the horizontal window.
        fill_value: The value of the padding.
        has_padding_argument: Whether the operation pads through an argument named `padding`, which can be set to 0.
        is_copy: Whether the result is the window itself.
    """

    windows: tuple[Window, Window] = (Window(), Window())
    fill_value: float = 0.0
    has_padding_argument: bool = False
    is_copy: bool = False


class Span(NamedTuple):
    """For each patch location along one axis, the half-open range of the positions that it affects."""

    start: Tensor
    stop: Tensor


def to_pair(value: Any) -> tuple[int, int]:
    """Return the vertical and horizontal values of an argument such as `stride`."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def make_windows(kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1) -> tuple[Window, Window]:
    """Return the vertical and horizontal windows of a convolution or pooling. `stride` defaults to `kernel_size`."""
    stride = stride or kernel_size

    def make_window(axis: int) -> Window:
        extent = to_pair(dilation)[axis] * (to_pair(kernel_size)[axis] - 1) + 1
        return Window(extent, to_pair(stride)[axis], to_pair(padding)[axis])

    return make_window(0), make_window(1)


def get_constant_shapes(graph: Graph, node: Node) -> list[tuple[int, ...]]:
    """Return the shapes of the tensor arguments of `node` that do not depend on the input."""
    return [
        graph.get_constant_shape(leaf)
        for leaf in get_leaves((node.args, node.kwargs))
        if isinstance(leaf, Tensor) or (isinstance(leaf, NodeRef) and leaf.node_id not in graph.shapes)
    ]


def is_pointwise(graph: Graph, node: Node) -> bool:
    """Return whether one function maps each position of the input feature maps to that position of the result."""
    spatial_shape = node.shape[1:]
    if len(spatial_shape) != 2:
        return False
    if any(graph.shapes[source_id][1:] != spatial_shape for source_id in graph.get_source_ids(node)):
        return False
    if node.operator.is_pointwise:
        return True
    if not node.operator.is_elementwise:
        return False
    if node.operator.has_channel_constants:
        return True
    return all(size == 1 for shape in get_constant_shapes(graph, node) for size in shape[-2:])


def get_local_geometry(graph: Graph, node: Node) -> LocalOpGeometry | None:
    """Return how `node` reads its input feature maps, or None if its operator does not declare that it is local."""
    if len(node.shape) != 3 or any(len(graph.shapes[source_id]) != 3 for source_id in graph.get_source_ids(node)):
        return None
    return LocalOpGeometry() if is_pointwise(graph, node) else node.operator.geometry


def compute_spans(graph: Graph, axis: int, size: int, for_crops: bool = False) -> dict[int, Span]:
    """Return the span that a patch of `size` pixels along `axis` affects, for each node with only local ancestors.

    Args:
        for_crops: Widen an empty span to one position, and stop at resizing, which cannot be applied to a crop.
    """
    locations = torch.arange(graph.shapes[INPUT_ID][1 + axis] - size + 1)
    spans = {INPUT_ID: Span(locations, locations + size)}
    for node in graph.nodes:
        source_ids = graph.get_source_ids(node)
        if not source_ids or not spans.keys() >= set(source_ids):
            continue
        input_span = Span(
            torch.stack([spans[source_id].start for source_id in source_ids]).amin(0),
            torch.stack([spans[source_id].stop for source_id in source_ids]).amax(0),
        )
        geometry = get_local_geometry(graph, node)
        if geometry is not None:
            start, stop = _map_span_through_window(input_span, geometry.windows[axis], node.shape[1 + axis])
        elif node.operator.is_resize and len(node.shape) == 3 and not for_crops:
            start, stop = _map_span_through_resize(input_span, node, graph.shapes[source_ids[0]], axis)
        else:
            continue
        output_size = node.shape[1 + axis]
        if for_crops:
            start = start.clamp(max=output_size - 1)
            spans[node.node_id] = Span(start, stop.maximum(start + 1))
        else:
            is_empty = start >= stop
            spans[node.node_id] = Span(start.masked_fill(is_empty, output_size), stop.masked_fill(is_empty, 0))
    return spans


def get_covered_mask(span: Span, size: int) -> Tensor:
    """Return the (locations, size) mask of the positions in `span`."""
    positions = torch.arange(size)
    return (positions >= span.start[:, None]) & (positions < span.stop[:, None])


def _map_span_through_window(span: Span, window: Window, output_size: int) -> Span:
    start = -((window.extent - 1 - window.padding - span.start) // window.stride)
    stop = (span.stop - 1 + window.padding) // window.stride + 1
    return Span(start.clamp(min=0), stop.clamp(max=output_size).masked_fill(span.start >= span.stop, 0))


def _map_span_through_resize(span: Span, node: Node, input_shape: tuple[int, ...], axis: int) -> Span:
    """Resize the indicator of `span`. No coefficient is negative, so the affected positions are the nonzero ones."""
    indicator = get_covered_mask(span, input_shape[1 + axis]).float().unsqueeze(2 - axis).expand(-1, *input_shape[1:])
    resized = node.function(indicator[:, None], *node.args[1:], **node.kwargs)[:, 0]
    is_affected = resized.amax(2 - axis).gt(0).int()
    stop = (is_affected.shape[1] - is_affected.flip(1).argmax(1)) * is_affected.amax(1)
    return Span(is_affected.argmax(1), stop)
