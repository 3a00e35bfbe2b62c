"""The resize and center crop with which a pretrained network's publisher evaluates it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from certlight.errors import require

# The largest height or width of a network's input.
MAX_IMAGE_SIZE = 4096
# The most pixels of an image in memory, before or after scaling.
MAX_IMAGE_PIXELS = 120_000_000

_CHOICES = {
    "mode": ("cover", "stretch", "pad"),
    "interpolation": ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"),
    "backend": ("pillow", "transformers"),
}


@dataclass(frozen=True)
class ImageResize:
    """Scales an image, then crops or pads it around its center.

    Attributes:
        size: The (height, width) of the result.
        scaled_size: The (height, width) to which the image is scaled first.
        mode: `cover` keeps the aspect ratio and covers `scaled_size`, `pad` keeps it and fits inside `scaled_size`,
            and `stretch` scales each axis separately.
        interpolation: The resampling filter, which is antialiased.
        backend: Whose rounding to reproduce. timm and torchvision resample with Pillow and round the crop offset to
            the nearest even integer. transformers resamples 8-bit tensors and rounds the offset down.
        fill: The 8-bit RGB color of any padding.
    """

    size: tuple[int, int]
    scaled_size: tuple[int, int]
    mode: Literal["cover", "stretch", "pad"] = "cover"
    interpolation: str = "bilinear"
    backend: Literal["pillow", "transformers"] = "pillow"
    fill: tuple[int, ...] = (0, 0, 0)

    def __post_init__(self) -> None:
        for name, limit in (("size", MAX_IMAGE_SIZE), ("scaled_size", 2 * MAX_IMAGE_SIZE)):
            value = getattr(self, name)
            require(
                len(value) == 2 and all(isinstance(length, int) and 1 <= length <= limit for length in value),
                f"ImageResize.{name} must be (height, width), each from 1 to {limit}; got {value}.",
            )
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            require(value in choices, f"ImageResize.{name} must be one of {', '.join(choices)}; got {value!r}.")

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "ImageResize":
        """Rebuild the result of `dataclasses.asdict`, whose tuples JSON stores as lists."""
        arguments: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
        }
        return cls(**arguments)

    def __str__(self) -> str:
        verb = {"cover": "scale to cover", "stretch": "stretch to", "pad": "scale to fit"}[self.mode]
        scaling = f"{verb} {self.scaled_size[0]}x{self.scaled_size[1]} ({self.interpolation})"
        if self.mode == "stretch" and self.scaled_size == self.size:
            return scaling
        operation = "pad" if self.mode == "pad" else "center-crop"
        return f"{scaling}, {operation} to {self.size[0]}x{self.size[1]}"

    def replace_size(self, size: tuple[int, int]) -> "ImageResize":
        """Return the resize to (height, width) `size` that has the same crop fraction and interpolation."""
        scaled_height = self.scaled_size[0] * size[0] // self.size[0]
        scaled_width = self.scaled_size[1] * size[1] // self.size[1]
        return dataclasses.replace(self, size=size, scaled_size=(scaled_height, scaled_width))

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Resize an RGB or grayscale image to the same pixels as the publisher's pipeline."""
        height, width = self._compute_scaled_size(image.height, image.width)
        if self.backend == "transformers":
            from torchvision.transforms.v2 import functional  # slow to import

            pixels = functional.resize(functional.pil_to_tensor(image), [height, width], self._get_filter().value)
            scaled = functional.to_pil_image(pixels)
        else:
            scaled = image.resize((width, height), self._get_filter())
        result = Image.new("RGB", self.size[::-1], self.fill).convert(image.mode)
        top = self._compute_crop_offset(height, self.size[0])
        left = self._compute_crop_offset(width, self.size[1])
        result.paste(scaled, (-left, -top))
        return result

    def compute_matrices(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Return the resize of `height` x `width` images as a linear map, without rounding to 8 bits.

        Returns:
            A (size[0], height) matrix and a (size[1], width) matrix, such that the result is
            `first @ image @ second.T`. The rows of padding are zero.
        """
        scaled_height, scaled_width = self._compute_scaled_size(height, width)
        return (
            self._compute_axis_matrix(height, scaled_height, self.size[0]),
            self._compute_axis_matrix(width, scaled_width, self.size[1]),
        )

    def _compute_axis_matrix(self, length: int, scaled_length: int, crop_length: int) -> Tensor:
        identity = Image.fromarray(np.eye(length, dtype=np.float32))
        scaled = identity.resize((length, scaled_length), self._get_filter())
        offset = self._compute_crop_offset(scaled_length, crop_length)
        return torch.from_numpy(np.array(scaled.crop((0, offset, length, offset + crop_length))))

    def _get_filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _compute_scaled_size(self, height: int, width: int) -> tuple[int, int]:
        target_height, target_width = self.scaled_size
        if self.mode == "stretch":
            return self.scaled_size
        if self.mode == "cover" and target_height == target_width:
            # torchvision and transformers truncate the longer edge, whereas timm's own scaling below rounds it.
            shorter_edge = min(height, width)
            size = (int(target_height * height / shorter_edge), int(target_width * width / shorter_edge))
        else:
            ratios = (height / target_height, width / target_width)
            ratio = min(ratios) if self.mode == "cover" else max(ratios)
            size = (max(1, round(height / ratio)), max(1, round(width / ratio)))
        require(
            math.prod(size) <= MAX_IMAGE_PIXELS,
            f"Scaling a {height}x{width} image to {size[0]}x{size[1]} exceeds the limit of {MAX_IMAGE_PIXELS:,} pixels",
        )
        return size

    def _compute_crop_offset(self, length: int, crop_length: int) -> int:
        """Return where the crop starts on an axis of `length` pixels. The offset is negative if the axis is padded."""
        if length < crop_length:
            return -((crop_length - length) // 2)
        if self.backend == "transformers":
            return (length - crop_length) // 2
        return round((length - crop_length) / 2)
