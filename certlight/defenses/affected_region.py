"""The local logits of a network with a small receptive field, and the positions in them that a patch can affect."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from certlight.bounds import trace
from certlight.bounds.receptive_field import compute_spans, get_covered_mask
from certlight.defenses.windows import make_window_masks
from certlight.errors import InputError, UnsupportedNetwork
from certlight.threats import Patch


class SpatialMean(nn.Module):
    """Averages (batch, classes, height, width) local logits to (batch, classes). A BagNet head bypasses this layer."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def extract_local_logits(network: nn.Module, x: Tensor) -> Tensor:
    """Return the (batch, classes, height, width) output of `network`, bypassing a final `SpatialMean`."""
    *_, last_module = network.modules()
    has_pooling = isinstance(last_module, SpatialMean)
    with last_module.register_forward_hook(lambda _, inputs, __: inputs[0]) if has_pooling else nullcontext():
        local_logits = network(x.clone())
    if not (isinstance(local_logits, Tensor) and local_logits.dim() == 4 and local_logits.shape[1] > 1):
        output = tuple(local_logits.shape) if isinstance(local_logits, Tensor) else type(local_logits).__name__
        raise InputError(
            "This defense needs local evidence: a bagnet, or a network that returns (batch, classes, height, width) "
            f"with >= 2 classes; got {output}."
        )
    return local_logits


class AffectedSpans(NamedTuple):
    """The positions that a patch can affect along one axis of the local logits.

    Attributes:
        masks: The distinct (spans, positions) 0-1 masks.
        mask_indices: For each patch location along the axis, the index of its mask.
    """

    masks: Tensor
    mask_indices: Tensor

    @property
    def max_length(self) -> int:
        return int(self.masks.sum(1).max())

    def expand_to_windows(self, window_size: int) -> "AffectedSpans":
        """Return every window of `window_size`, and assign each patch location a window that contains its span."""
        windows = make_window_masks(self.masks.shape[1], window_size, 1, self.masks.device).to(self.masks)
        window_indices = self.masks.argmax(1).clamp(max=len(windows) - 1)
        return AffectedSpans(windows, window_indices[self.mask_indices])


class AffectedRegion(NamedTuple):
    """The rectangles of the local logits that a patch can affect: each pairs a row span with a column span."""

    rows: AffectedSpans
    columns: AffectedSpans

    @property
    def areas(self) -> Tensor:
        """The (row spans, column spans) number of positions in each rectangle."""
        return self.rows.masks.sum(1)[:, None] * self.columns.masks.sum(1)

    @property
    def max_size(self) -> tuple[int, int]:
        """The largest height and the largest width of a rectangle."""
        return self.rows.max_length, self.columns.max_length

    def gather_locations(self, values: Tensor) -> Tensor:
        """Map (batch, row spans, column spans) `values` to (batch, locations), with one entry per patch location."""
        return values[:, self.rows.mask_indices][:, :, self.columns.mask_indices].flatten(1)

    def expand_to_windows(self, height: int, width: int) -> "AffectedRegion":
        """Return every window of this size, and assign each patch location a window that contains its rectangle."""
        return AffectedRegion(self.rows.expand_to_windows(height), self.columns.expand_to_windows(width))


class _FlatLocalLogits(nn.Module):
    """Returns the local logits as (batch, values), which is the output shape that the tracer accepts."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return extract_local_logits(self.network, x).flatten(1)


def trace_affected_region(network: nn.Module, x: Tensor, patch: Patch) -> AffectedRegion:
    """Compute the region that `patch` can affect from the operations that `network` runs on the batch `x`.

    Raises:
        UnsupportedNetwork: If an operation is not known to be local.
    """
    patch.check_fits(x)
    graph = trace(_FlatLocalLogits(network), x)
    (logits_id,) = graph.get_source_ids(graph.nodes[-1])
    axis_spans = []
    for axis, patch_length in enumerate(patch.dimensions):
        spans = compute_spans(graph, axis, patch_length)
        if logits_id not in spans:
            node = next(node for node in graph.nodes if node.node_id in graph.shapes and node.node_id not in spans)
            raise UnsupportedNetwork(
                f"This certificate needs a small receptive field, but {node.layer_description} calls "
                f"`{node.function.__name__}` in a way that is not known to be local."
            )
        location_masks = get_covered_mask(spans[logits_id], graph.shapes[logits_id][1 + axis])
        masks, mask_indices = location_masks.unique(dim=0, return_inverse=True)
        axis_spans.append(AffectedSpans(masks.to(x), mask_indices.to(x.device)))
    return AffectedRegion(*axis_spans)


class AffectedRegionCache:
    """Caches `trace_affected_region` for one network, by input shape, dtype, device and patch size."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._regions: dict[object, AffectedRegion] = {}

    def get_region(self, x: Tensor, patch: Patch) -> AffectedRegion:
        key = (x.shape[1:], x.dtype, x.device, patch.dimensions)
        if key not in self._regions:
            # Cached tensors must remain usable in training.
            with torch.inference_mode(False):
                self._regions[key] = trace_affected_region(self.network, x, patch)
        return self._regions[key]
