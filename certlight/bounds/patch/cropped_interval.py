"""Intervals that differ from the clean activation only inside a small rectangle."""

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.interval import CenterRadiusInterval, Ends, Interval, TensorPair


class Rectangles:
    """Rectangles of one (height, width) `size`, whose top left corners are the rows of `corners`."""

    def __init__(self, corners: Tensor, size: tuple[int, int]) -> None:
        self.corners = corners
        self.size = size

    def compute_positions(self, map_height: int, map_width: int) -> Tensor:
        """Return the (rectangles, area) indices into a flattened map. Outside the map, the index is the map's area."""
        rows = self.corners[:, 0, None] + torch.arange(self.size[0], device=self.corners.device)
        columns = self.corners[:, 1, None] + torch.arange(self.size[1], device=self.corners.device)
        is_row_inside = (rows >= 0) & (rows < map_height)
        is_column_inside = (columns >= 0) & (columns < map_width)
        is_inside = is_row_inside[:, :, None] & is_column_inside[:, None]
        return (rows[:, :, None] * map_width + columns[:, None]).where(is_inside, map_height * map_width).flatten(1)


def extract_crops(maps: Tensor, rectangles: Rectangles, fill_value: float = 0.0) -> Tensor:
    """Return the (batch * rectangles, channels, *size) crops of (batch, channels, height, width) `maps`."""
    channel_count, height, width = maps.shape[1:]
    positions = rectangles.compute_positions(height, width).flatten()
    is_outside = positions == height * width
    indices = positions.masked_fill(is_outside, 0).to(maps.device)
    crops = maps.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, indices)
    if is_outside.any():
        crops.index_fill_(1, is_outside.nonzero()[:, 0].to(maps.device), fill_value)
    return crops.view(-1, *rectangles.size, channel_count).permute(0, 3, 1, 2)


class CroppedInterval(Interval):
    """For each image and patch location: `crop` inside the location's rectangle, and the `clean` map elsewhere.

    The first dimension of `crop` is ordered by image and then by location. As a plain interval, this is the full map,
    ordered by location and then by image, like the result of a product with each location's own weights.

    Args:
        clean: The (batch, channels, height, width) clean activation. Its radius is the rounding error.
        is_flat: Whether the network has flattened the map.
    """

    def __init__(
        self, crop: Interval, clean: CenterRadiusInterval, rectangles: Rectangles, is_flat: bool = False
    ) -> None:
        self.crop = crop
        self.clean = clean
        self.rectangles = rectangles
        self.is_flat = is_flat

    def extract_windows(self, windows: Rectangles, fill_value: float) -> Interval:
        """Return the interval inside `windows`, which must all have the same offset from `self.rectangles`."""
        top, left = (self.rectangles.corners[0] - windows.corners[0]).tolist()
        if top == left == 0 and windows.size == self.rectangles.size:
            return self.crop
        window_height, window_width = windows.size
        height, width = self.rectangles.size
        # Negative padding removes the part of the crop that a strided window does not read.
        padding = (left, window_width - left - width, top, window_height - top - height)
        overlap = (..., slice(max(top, 0), max(top + height, 0)), slice(max(left, 0), max(left + width, 0)))
        background = CenterRadiusInterval(
            extract_crops(self.clean.center, windows, fill_value), extract_crops(self.clean.radius, windows)
        )
        if min(background.center[overlap].shape) == 0:
            return background

        def paste_crop(target: Tensor, crop: Tensor) -> Tensor:
            target[overlap] = crop if min(padding) >= 0 else F.pad(crop, [min(0, amount) for amount in padding])
            return target

        if fill_value == -torch.inf:  # An infinite interval has no center.
            return Ends(*map(paste_crop, background.ends(), self.crop.ends()))
        return CenterRadiusInterval(*map(paste_crop, background.to_center_radius(), self.crop.to_center_radius()))

    def to_center_radius(self) -> TensorPair:
        batch_size, channel_count, height, width = self.clean.center.shape
        location_count = len(self.rectangles.corners)
        positions = self.rectangles.compute_positions(height, width).to(self.clean.center.device)
        positions = positions[:, None, None].expand(-1, batch_size, channel_count, -1)
        shape = (location_count * batch_size, -1) if self.is_flat else (-1, channel_count, height, width)

        def paste_crop(clean: Tensor, crop: Tensor) -> Tensor:
            background = clean.flatten(2).expand(location_count, -1, -1, -1)
            crop = crop.flatten(2).unflatten(0, (batch_size, location_count)).transpose(0, 1)
            return background.scatter(3, positions, crop).reshape(shape)

        center, radius = self.crop.to_center_radius()
        return paste_crop(self.clean.center, center), paste_crop(self.clean.radius, radius)

    def ends(self) -> TensorPair:
        return CenterRadiusInterval(*self.to_center_radius()).ends()

    def compute_change(self) -> Interval:
        """Return the interval of the difference from the clean activation, inside the rectangles."""
        center, radius = self.crop.to_center_radius()
        return CenterRadiusInterval(center - extract_crops(self.clean.center, self.rectangles), radius)

    def apply_dense_layer(
        self, input_change: Interval, weights: TensorPair, clean_output: CenterRadiusInterval
    ) -> Interval:
        """Apply a dense layer to the flattened map, given `compute_change`, `crop_weights` and its clean output."""
        batch_size = len(self.clean.center)

        def multiply_by_weight(values: Tensor, weight: Tensor) -> Tensor:
            return torch.bmm(values.permute(0, 2, 3, 1).reshape(batch_size, len(weight), -1).transpose(0, 1), weight)

        change, radius = map(multiply_by_weight, input_change.to_center_radius(), weights)
        if len(self.rectangles.corners) == 1:
            change = change.sum(0, keepdim=True)
            radius = radius.sum(0, keepdim=True)
        radius = radius.add_(clean_output.radius)
        upper = change.add_(clean_output.center).add_(radius)
        lower = torch.sub(upper, radius, alpha=2, out=radius)
        return Ends(lower.flatten(0, 1), upper.flatten(0, 1))


def arrange_weights_by_position(weight: Tensor, map_shape: tuple[int, ...]) -> TensorPair:
    """Return W and |W| of a dense layer on a flattened map, each of shape (height, width, channels, outputs)."""
    weight = weight.view(-1, *map_shape).permute(2, 3, 1, 0).contiguous()
    return weight, weight.abs()


def crop_weights(weights: TensorPair, rectangles: Rectangles) -> TensorPair:
    """Return the (rectangles, area * channels, outputs) crops of both results of `arrange_weights_by_position`.

    A single rectangle may cover most of a large weight, so it is not copied: the result has one matrix per row.
    """
    if len(rectangles.corners) == 1:
        top, left = rectangles.corners[0].tolist()
        height, width = rectangles.size
        crops = [weight[top : top + height, left : left + width].flatten(1, 2) for weight in weights]
    else:
        positions = rectangles.compute_positions(*weights[0].shape[:2]).to(weights[0].device)
        crops = [
            weight.flatten(0, 1).index_select(0, positions.flatten()).view(len(positions), -1, weight.shape[3])
            for weight in weights
        ]
    return crops[0], crops[1]
