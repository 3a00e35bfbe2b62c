"""Coefficients of linear functions of one node's values, as the backward pass propagates them.

Values are stored flat. A (channels, height, width) feature map is flattened in channels-last order.
"""

import math
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.patch.cropped_interval import Rectangles

Shape = tuple[int, ...]


def flatten_values(values: Tensor) -> Tensor:
    """Convert (batch, *shape) values to the flat (batch, size) layout."""
    return (values.permute(0, 2, 3, 1) if values.dim() == 4 else values).reshape(len(values), -1)


def unflatten_values(values: Tensor, shape: Shape) -> Tensor:
    """Convert flat (..., size) values to (batch, *shape), with the leading dimensions merged."""
    batch_size = math.prod(values.shape[:-1])  # -1 would be ambiguous for an empty `shape`.
    if len(shape) == 3:
        return values.reshape(batch_size, *shape[1:], shape[0]).permute(0, 3, 1, 2)
    return values.reshape(batch_size, *shape)


@dataclass(frozen=True)
class PatchesWindow:
    """Each spec's window on a feature map. Its corner is `anchors * stride + offset`, and may be outside the map.

    Attributes:
        anchors: (specs, 2) the row and column of the neuron that each spec bounds.
        size: The height and width of the windows.
    """

    anchors: Tensor
    stride: tuple[int, ...] = (1, 1)
    offset: tuple[int, ...] = (0, 0)
    size: tuple[int, ...] = (1, 1)
    _position_cache: dict[Shape, Tensor] = field(default_factory=dict, init=False)

    def get_positions(self, shape: Shape) -> Tensor:
        """Return `Rectangles.compute_positions` of the windows, on a feature map of `shape`."""
        if shape not in self._position_cache:
            corners = self.anchors * self.anchors.new_tensor(self.stride) + self.anchors.new_tensor(self.offset)
            rectangles = Rectangles(corners, (self.size[0], self.size[1]))
            self._position_cache[shape] = rectangles.compute_positions(*shape[1:])
        return self._position_cache[shape]


@dataclass(frozen=True)
class LinearCoefficients:
    """Coefficients of linear functions of one node, grouped into specs that each belong to one sample.

    Attributes:
        coefficients: (specs, functions, values), over the values in the window or in the whole node.
        shape: The node's shape for one sample.
        sample_indices: (specs,) the sample of each spec, or None if there is one spec per sample.
        window: If set, only the receptive field is stored (auto_LiRPA's patches mode).
    """

    coefficients: Tensor
    shape: Shape
    sample_indices: Tensor | None = None
    window: PatchesWindow | None = None

    def replace_coefficients(self, coefficients: Tensor) -> "LinearCoefficients":
        return LinearCoefficients(coefficients, self.shape, self.sample_indices, self.window)

    def multiply_elementwise(self, factors: Tensor) -> "LinearCoefficients":
        """Return the coefficients multiplied element-wise by `factors`."""
        return self.replace_coefficients(self.coefficients * factors)

    def select_neurons(self, neurons: Tensor) -> Tensor:
        """Return the (specs, functions, len(neurons)) coefficients of the flat indices `neurons`."""
        if self.window is None:
            return self.coefficients[:, :, neurons]
        # Column 0 collects the coefficients of all other neurons.
        selected_columns = torch.arange(len(neurons)).to(neurons)[None] + 1
        columns = neurons.new_zeros(1, math.prod(self.shape)).index_copy(1, neurons, selected_columns)
        selected = self.coefficients.new_zeros(*self.coefficients.shape[:2], len(neurons) + 1)
        return selected.scatter_(2, self.gather_values(columns).expand_as(self.coefficients), self.coefficients)[
            :, :, 1:
        ]

    def gather_values(self, values: Tensor) -> Tensor:
        """Return the entries of flat (batch or 1, size) `values` that align with each spec's coefficients.

        The result has shape (specs or 1, 1, values), with 0 outside the feature map.
        """
        sample_indices = None if len(values) == 1 else self.sample_indices
        if self.window is None:
            return (values if sample_indices is None else values.index_select(0, sample_indices))[:, None]
        channel_count = self.shape[0]
        padded = F.pad(values, (0, channel_count)).view(len(values), -1, channel_count)
        positions = self.window.get_positions(self.shape)
        if sample_indices is not None:
            positions = positions + sample_indices[:, None] * padded.shape[1]
        return padded.flatten(0, 1).index_select(0, positions.flatten()).view(len(positions), 1, -1)

    def dot(self, values: Tensor, coefficients: Tensor | None = None) -> Tensor:
        """Return the (specs, functions) products of flat `values` with `coefficients` (default: the stored ones)."""
        coefficients = self.coefficients if coefficients is None else coefficients
        aligned = self.gather_values(values)
        return coefficients @ aligned[0, 0] if len(aligned) == 1 else torch.bmm(aligned, coefficients.mT)[:, 0]

    def to_dense(self) -> "LinearCoefficients":
        """Return the same functions with coefficients for the whole node, and no window."""
        if self.window is None:
            return self
        spec_count, function_count, _ = self.coefficients.shape
        channel_count, height, width = self.shape
        dense = self.coefficients.new_zeros(spec_count, function_count, height * width + 1, channel_count)
        positions = self.window.get_positions(self.shape)[:, None, :, None]
        positions = positions.expand(-1, function_count, -1, channel_count)
        dense = dense.scatter_(2, positions, self.coefficients.unflatten(2, (-1, channel_count)))
        return LinearCoefficients(dense[:, :, :-1].flatten(2), self.shape, self.sample_indices)

    def __add__(self, other: "LinearCoefficients") -> "LinearCoefficients":
        if self.window is None or other.window is None or self.window.stride != other.window.stride:
            coefficients = self.to_dense().coefficients + other.to_dense().coefficients
            return LinearCoefficients(coefficients, self.shape, self.sample_indices)
        windows = (self.window, other.window)
        offset = tuple(min(window.offset[axis] for window in windows) for axis in (0, 1))
        stop = tuple(max(window.offset[axis] + window.size[axis] for window in windows) for axis in (0, 1))
        union = replace(self.window, offset=offset, size=(stop[0] - offset[0], stop[1] - offset[1]))
        return replace(self, coefficients=self._pad_to_window(union) + other._pad_to_window(union), window=union)

    def _pad_to_window(self, window: PatchesWindow) -> Tensor:
        assert self.window is not None
        padding = [0, 0]
        for axis in (1, 0):
            leading = self.window.offset[axis] - window.offset[axis]
            padding += [leading, window.size[axis] - self.window.size[axis] - leading]
        if not any(padding):
            return self.coefficients
        return F.pad(self.coefficients.unflatten(2, (*self.window.size, -1)), padding).flatten(2)


def make_neuron_coefficients(
    shape: Shape, sample_indices: Tensor, neurons: Tensor, signs: Tensor
) -> LinearCoefficients:
    """Return one spec for each flat index in `neurons`, whose functions are that neuron times each of `signs`."""
    if len(shape) != 3:
        return LinearCoefficients(F.one_hot(neurons, math.prod(shape))[:, None] * signs[:, None], shape, sample_indices)
    channel_count, _, width = shape
    positions = neurons // channel_count
    window = PatchesWindow(torch.stack([positions // width, positions % width], 1))
    coefficients = F.one_hot(neurons % channel_count, channel_count)[:, None] * signs[:, None]
    return LinearCoefficients(coefficients, shape, sample_indices, window)
