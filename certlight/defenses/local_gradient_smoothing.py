"""Local gradients smoothing (Naseer et al. 2019, arXiv 1807.01216), a heuristic defense without a certificate."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.defenses.base import Defense
from certlight.defenses.windows import make_window_masks
from certlight.utils.validation import (
    validate_choice,
    validate_fraction,
    validate_integer,
    validate_non_negative,
    validate_parameter,
)

# The smoothing kernel of each operator, perpendicular to the direction of the derivative.
_SMOOTHING_KERNELS = {"sobel": (1.0, 2.0, 1.0), "prewitt": (1.0, 1.0, 1.0)}


class LocalGradientSmoothing(Defense):
    """Attenuates regions with large spatial gradients: the network receives x * (1 - clip(strength * g, 0, 1)).

    g is the gradient magnitude of the grayscale image, normalized to [0, 1], and set to 0 outside the blocks whose mean
    exceeds `threshold`. Attacks differentiate through every step except the selection of blocks.

    Args:
        gradients: The gradient operator: differences, sobel or prewitt.
        block: The side length of a block, in pixels. The defaults are the paper's values for ImageNet.
        overlap: The overlap of neighboring blocks, in pixels. The last block of each axis ends at the border.
        threshold: The mean of g above which a block is attenuated.
        strength: The factor on g.
    """

    name = "lgs"

    def __init__(
        self,
        network: nn.Module,
        gradients: Literal["differences", "sobel", "prewitt"] = "differences",
        block: int = 15,
        overlap: int = 5,
        threshold: float = 0.1,
        strength: float = 2.3,
    ) -> None:
        super().__init__(network)
        validate_choice("gradients", gradients, ("differences", *_SMOOTHING_KERNELS), self)
        validate_integer("block", block, self)
        validate_integer("overlap", overlap, self, minimum=0)
        validate_parameter("overlap", overlap, overlap < block, f"< block, which is {block}", self)
        validate_fraction("threshold", threshold, self)
        validate_non_negative("strength", strength, self)
        self.gradients = gradients
        self.block = block
        self.overlap = overlap
        self.threshold = threshold
        self.strength = strength

    def _compute_spatial_gradients(self, grayscale: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vertical and the horizontal gradient of (batch, 1, height, width) images."""
        if self.gradients == "differences":
            return F.pad(grayscale.diff(dim=2), (0, 0, 0, 1)), F.pad(grayscale.diff(dim=3), (0, 1))
        kernel = torch.outer(grayscale.new_tensor([-1, 0, 1]), grayscale.new_tensor(_SMOOTHING_KERNELS[self.gradients]))
        kernels = torch.stack([kernel, kernel.T])[:, None]
        vertical, horizontal = F.conv2d(F.pad(grayscale, (1, 1, 1, 1), "replicate"), kernels).split(1, 1)
        return vertical, horizontal

    def _build_block_masks(self, x: Tensor, dim: int) -> Tensor:
        """Return the (blocks, pixels) 0-1 masks of the blocks along dimension `dim` of `x`."""
        axis_size = x.shape[dim]
        validate_parameter("block", self.block, self.block <= axis_size, f"<= the image size, {axis_size}", self)
        return make_window_masks(axis_size, self.block, self.block - self.overlap, x.device).to(x)

    def smooth_images(self, x: Tensor) -> Tensor:
        """Return the images that the network receives."""
        self.validate_images(x)
        vertical, horizontal = self._compute_spatial_gradients(x.mean(1, keepdim=True))
        # The constant keeps the derivative of the square root finite in flat regions.
        magnitude = (vertical.square() + horizontal.square() + 1e-12).sqrt()
        magnitude = magnitude - magnitude.amin((2, 3), keepdim=True)
        magnitude = magnitude / magnitude.amax((2, 3), keepdim=True).clamp(min=1e-6)
        row_masks = self._build_block_masks(x, 2)
        column_masks = self._build_block_masks(x, 3)
        block_sums = row_masks @ magnitude.detach() @ column_masks.T
        is_block_selected = block_sums > self.threshold * self.block**2
        is_pixel_selected = row_masks.T @ is_block_selected.to(x.dtype) @ column_masks > 0
        return x * (1 - (self.strength * magnitude * is_pixel_selected).clamp(max=1))

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_base_model(self.smooth_images(x))
