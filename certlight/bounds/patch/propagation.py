"""Interval bounds under a patch (Chiang et al. 2020, arXiv 2003.06693) that recompute only the affected positions.

Outside the region that a patch affects, an interval equals the clean activation. One clean pass is therefore stored,
and each location propagates a crop through the local layers and into the first dense one. The result equals that of a
full pass for each location.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from certlight.bounds.graph import INPUT_ID, Graph, Node
from certlight.bounds.interval import CenterRadiusInterval, Ends, Interval, TensorPair
from certlight.bounds.margins import compute_interval_margins, compute_margins_of_copies
from certlight.bounds.patch.cropped_interval import (
    CroppedInterval,
    Rectangles,
    arrange_weights_by_position,
    crop_weights,
    extract_crops,
)
from certlight.bounds.propagation import BoundPropagator, NodeValues
from certlight.bounds.receptive_field import LocalOpGeometry, compute_spans, get_local_geometry
from certlight.threats import Patch
from certlight.utils.chunking import get_chunk_size, get_memory_limits, map_in_chunks

# A group of locations is kept small enough that a chunk can contain this many images.
_MIN_IMAGES_PER_CHUNK = 32


def compute_patch_margins(
    propagator: BoundPropagator, x: Tensor, y: Tensor, patch: Patch, locations: Tensor, scale: float | Tensor = 1.0
) -> Tensor:
    """Return (batch, classes) margin bounds over each image's (batch, count) `locations`, with a full pass for each."""

    def bound_margins(x: Tensor, y: Tensor, locations: Tensor) -> Tensor:
        return compute_interval_margins(propagator.propagate_bounds(*patch.get_input_bounds(x, locations, scale)), y)

    x_repeated = x.repeat_interleave(locations.shape[1], 0)
    y_repeated = y.repeat_interleave(locations.shape[1])
    margins = map_in_chunks(
        bound_margins, propagator.graph.max_activation_size, x_repeated, y_repeated, locations.flatten()
    )
    return margins.unflatten(0, locations.shape).amin(1)


def _select_samples(
    intervals: dict[int, CenterRadiusInterval], index: Tensor | slice
) -> dict[int, CenterRadiusInterval]:
    return {
        node_id: CenterRadiusInterval(interval.center[index], interval.radius[index])
        for node_id, interval in intervals.items()
    }


class PatchPropagator:
    """Propagates cropped intervals through `graph` for every location of `patch`.

    Attributes:
        spans: For each axis, the affected positions of each node that has only local ancestors.
        geometries: The geometry of each such node.
        flattened_map_ids: For each node that is a flattened feature map, the ID of that map.
        dense_map_ids: For each dense layer that reads a flattened feature map, the ID of that map.
        crop_classes: For each location, a label that is equal where all crops have the same sizes and offsets.
    """

    def __init__(self, graph: Graph, patch: Patch) -> None:
        patch.validate_certifiable()
        self.graph = graph
        self.patch = patch
        self.spans = [compute_spans(graph, axis, size, for_crops=True) for axis, size in enumerate(patch.dimensions)]
        self.geometries = {
            node.node_id: get_local_geometry(graph, node) for node in graph.nodes if node.node_id in self.spans[0]
        }
        self.flattened_map_ids: dict[int, int] = {}
        self.dense_map_ids: dict[int, int] = {}
        for node in filter(graph.get_source_ids, graph.nodes):
            source_id = graph.get_source_ids(node)[0]
            if node.operator.is_reshape and len(node.shape) == 1 and source_id in self.spans[0]:
                self.flattened_map_ids[node.node_id] = source_id
            elif node.operator.is_identity and source_id in self.flattened_map_ids:
                self.flattened_map_ids[node.node_id] = self.flattened_map_ids[source_id]
            # The last layer is excluded, so that the label can be folded into it.
            elif node.operator.is_dense and source_id in self.flattened_map_ids and node.node_id != graph.output_id:
                self.dense_map_ids[node.node_id] = self.flattened_map_ids[source_id]
        row_classes = self._classify_locations(axis=0)
        column_classes = self._classify_locations(axis=1)
        self.column_count = len(column_classes)
        self.crop_classes = (row_classes[:, None] * self.column_count + column_classes).flatten()

    def _classify_locations(self, axis: int) -> Tensor:
        """Return a label for each location along `axis`, equal where the crops have the same sizes and offsets."""
        spans = self.spans[axis]
        features = [span.stop - span.start for span in spans.values()]
        for node in self.graph.nodes:
            geometry = self.geometries.get(node.node_id)
            if geometry is not None:
                window_start = spans[node.node_id].start * geometry.windows[axis].stride
                features += [spans[source_id].start - window_start for source_id in self.graph.get_source_ids(node)]
        return torch.stack(features, 1).unique(dim=0, return_inverse=True)[1]

    @torch.no_grad()
    def find_worst_locations(
        self,
        propagator: BoundPropagator,
        x: Tensor,
        y: Tensor,
        locations: Tensor | None = None,
        scale: float | Tensor = 1.0,
        early_stop_threshold: float | None = None,
    ) -> TensorPair:
        """Return the smallest bound on each margin over `locations` (default: all), and the location that gives it.

        Both results have shape (batch, classes).

        Args:
            propagator: It must not be reused for training, because the parameters that it caches have no gradient.
            early_stop_threshold: Once a bound of an image is below this, all its bounds may be set to minus infinity.
        """
        locations = torch.arange(len(self.crop_classes)) if locations is None else locations
        dense_weights = {
            node.node_id: arrange_weights_by_position(
                propagator.get_constant(node, "weight"), self.graph.shapes[self.dense_map_ids[node.node_id]]
            )
            for node in propagator.nodes
            if node.node_id in self.dense_map_ids
        }
        elements_per_image = sum(math.prod(shape) for shape in self.graph.shapes.values())
        chunk_size = max(1, get_memory_limits().patch_activation_elements // elements_per_image)
        results = [
            self._search_chunk(propagator, dense_weights, x_chunk, y_chunk, locations, scale, early_stop_threshold)
            for x_chunk, y_chunk in zip(x.split(chunk_size), y.split(chunk_size), strict=True)
        ]
        min_margins, worst_locations = map(torch.cat, zip(*results, strict=True))
        return min_margins, worst_locations

    def _search_chunk(
        self,
        propagator: BoundPropagator,
        dense_weights: dict[int, TensorPair],
        x: Tensor,
        y: Tensor,
        locations: Tensor,
        scale: float | Tensor,
        early_stop_threshold: float | None,
    ) -> TensorPair:
        clean_ids = self.spans[0].keys() | self.dense_map_ids.keys()
        clean = {
            node_id: CenterRadiusInterval(*propagator.widen_for_conversion(interval).to_center_radius())
            for node_id, interval in propagator.propagate_point(x).items()
            if node_id in clean_ids
        }
        min_margins = x.new_full((len(x), self.graph.class_count), torch.inf)
        worst_locations = torch.zeros_like(min_margins, dtype=torch.long)
        active_indices = torch.arange(len(x), device=x.device)
        for group, chunk_size in self._iterate_location_groups(locations, x):
            if early_stop_threshold is not None:
                has_failed = min_margins[active_indices].amin(1) < early_stop_threshold
                # Dropping images copies the clean activations, so it waits until a quarter of them have failed.
                if 4 * has_failed.sum() >= len(active_indices):
                    min_margins[active_indices[has_failed]] = -torch.inf
                    active_indices = active_indices[~has_failed]
                    clean = _select_samples(clean, ~has_failed)
                if len(active_indices) == 0:
                    break
            rectangles = self._make_rectangles(group)
            group_on_device = group.to(x.device)
            cropped_weights = {
                node_id: crop_weights(weights, rectangles[self.dense_map_ids[node_id]])
                for node_id, weights in dense_weights.items()
            }
            for start in range(0, len(active_indices), chunk_size):
                chunk = slice(start, start + chunk_size)
                indices = active_indices[chunk]
                clean_chunk = _select_samples(clean, chunk)
                logits = self._propagate_crops(propagator, clean_chunk, rectangles, cropped_weights, scale)
                group_margins = compute_margins_of_copies(logits, y[indices]).nan_to_num_(-math.inf, -math.inf)
                margins, group_indices = group_margins.min(1)
                is_lower = margins < min_margins[indices]
                worst_locations[indices] = group_on_device[group_indices].where(is_lower, worst_locations[indices])
                min_margins[indices] = min_margins[indices].minimum(margins)
        return min_margins, worst_locations

    def _iterate_location_groups(self, locations: Tensor, x: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Yield groups of locations of one crop class, most frequent class first, and the images per chunk for each."""
        shapes = self.graph.shapes
        crop_classes, counts = self.crop_classes[locations].unique(return_counts=True)
        full_sizes = [math.prod(shape) for node_id, shape in shapes.items() if not self._is_cropped(node_id)]
        # An operation that is not local reads its cropped inputs as full maps.
        full_sizes += [
            math.prod(shapes[source_id])
            for node in self.graph.nodes
            if not self._is_cropped(node.node_id) and node.node_id not in self.dense_map_ids
            for source_id in self.graph.get_source_ids(node)
        ]
        for crop_class in crop_classes[counts.argsort(descending=True, stable=True)]:
            class_locations = locations[self.crop_classes[locations] == crop_class]
            crop_sizes = {
                node_id: shapes[node_id][0] * math.prod(rectangles.size)
                for node_id, rectangles in self._make_rectangles(class_locations[:1]).items()
            }
            crops_per_chunk = get_chunk_size(max(*full_sizes, *crop_sizes.values()), x)
            weight_count = sum(
                crop_sizes[map_id] * shapes[node_id][0] for node_id, map_id in self.dense_map_ids.items()
            )
            activation_limit = crops_per_chunk // min(len(x), _MIN_IMAGES_PER_CHUNK)
            weight_limit = get_memory_limits().patch_weight_elements // max(1, weight_count)
            group_size = max(1, min(activation_limit, weight_limit))
            for group in class_locations.tensor_split(math.ceil(len(class_locations) / group_size)):
                yield group, max(1, crops_per_chunk // len(group))

    def _is_cropped(self, node_id: int) -> bool:
        return node_id in self.spans[0] or node_id in self.flattened_map_ids

    def _make_rectangles(self, locations: Tensor) -> dict[int, Rectangles]:
        """Return the affected rectangles of each cropped node, for `locations` of one crop class."""
        rows = locations // self.column_count
        columns = locations % self.column_count
        rectangles = {}
        for node_id, vertical_span in self.spans[0].items():
            horizontal_span = self.spans[1][node_id]
            corners = torch.stack([vertical_span.start[rows], horizontal_span.start[columns]], 1)
            height = int(vertical_span.stop[rows[0]] - corners[0, 0])
            width = int(horizontal_span.stop[columns[0]] - corners[0, 1])
            rectangles[node_id] = Rectangles(corners, (height, width))
        return rectangles

    def _propagate_crops(
        self,
        propagator: BoundPropagator,
        clean: dict[int, CenterRadiusInterval],
        rectangles: dict[int, Rectangles],
        cropped_weights: dict[int, TensorPair],
        scale: float | Tensor,
    ) -> Interval:
        """Return the interval of the logits, ordered by location and then by image."""
        clean_patches = extract_crops(clean[INPUT_ID].center, rectangles[INPUT_ID])
        patch_interval = propagator.widen_for_conversion(Ends(*self.patch.get_pixel_bounds(clean_patches, scale)))
        values: NodeValues = {INPUT_ID: CroppedInterval(patch_interval, clean[INPUT_ID], rectangles[INPUT_ID])}
        for node in propagator.nodes:
            source = values[self.graph.get_source_ids(node)[0]]
            geometry = self.geometries.get(node.node_id)
            if geometry is not None:
                crop = self._propagate_local_node(propagator, node, geometry, values, rectangles[node.node_id])
                crop = propagator.widen_for_conversion(crop)
                values[node.node_id] = CroppedInterval(crop, clean[node.node_id], rectangles[node.node_id])
            elif node.node_id in self.flattened_map_ids:
                values[node.node_id] = CroppedInterval(source.crop, source.clean, source.rectangles, is_flat=True)
            elif node.node_id in self.dense_map_ids:
                change = propagator.widen_layer_input(node, source.compute_change())
                values[node.node_id] = source.apply_dense_layer(
                    change, cropped_weights[node.node_id], clean[node.node_id]
                )
            else:
                values[node.node_id] = propagator.propagate_node(node, values)
            for node_id in node.last_uses:
                values.pop(node_id, None)
        return values[self.graph.output_id]

    def _propagate_local_node(
        self,
        propagator: BoundPropagator,
        node: Node,
        geometry: LocalOpGeometry,
        values: NodeValues,
        outputs: Rectangles,
    ) -> Interval:
        """Apply `node` without padding to the input windows that the rectangles `outputs` read."""
        vertical, horizontal = geometry.windows
        strides = torch.tensor([vertical.stride, horizontal.stride])
        padding = torch.tensor([vertical.padding, horizontal.padding])
        height = (outputs.size[0] - 1) * vertical.stride + vertical.extent
        width = (outputs.size[1] - 1) * horizontal.stride + horizontal.extent
        windows = Rectangles(outputs.corners * strides - padding, (height, width))
        inputs = {
            source_id: values[source_id].extract_windows(windows, geometry.fill_value)
            for source_id in self.graph.get_source_ids(node)
        }
        if geometry.is_copy:
            return next(iter(inputs.values()))
        if geometry.has_padding_argument:
            return propagator.propagate_unpadded(node, inputs)
        return propagator.propagate_node(node, inputs)
