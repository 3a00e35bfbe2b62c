"""Decodes image files to uint8 tensors of one size."""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from torch import Tensor
from torch.utils.data import Dataset

from certlight.errors import InputError
from certlight.networks.preprocessing import MAX_IMAGE_PIXELS, ImageResize

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
# These count as images, so that a missing decoder is reported and the files are not skipped.
IMAGE_SUFFIXES |= {".heic", ".heif"}

_MAX_NATIVE_SIZE = 320
_DEFAULT_SIZE = 224

# What Pillow raises for malformed pixel data or metadata.
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, TypeError, EOFError, OverflowError, struct.error)

# For each EXIF orientation, the operation that makes the image upright. Those from 5 on swap height and width.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# White, black and gray, in order of preference.
_BACKGROUND_LEVELS = (255, 0, 128)
_MIN_CONTRAST = 32
_MAX_HIDDEN_FRACTION = 0.25


@dataclass(eq=False)
class ImageFiles(Dataset[tuple[Tensor, Tensor]]):
    """Labeled image files under `root`, which `read_image` decodes on access."""

    root: Path
    names: Sequence[str]
    labels: Tensor
    channels: int
    size: tuple[int, int]
    resize: ImageResize | None = None
    drops_alpha: bool = False

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x = read_image(self.root / self.names[index], self.channels, self.size, self.resize, self.drops_alpha)
        return x, self.labels[index]


def read_image(
    path: Path, channels: int, size: tuple[int, int], resize: ImageResize | None = None, drops_alpha: bool = False
) -> Tensor:
    """Decode an image to an upright, opaque uint8 tensor of shape (channels, height, width).

    Args:
        size: The (height, width) of the result. The image is scaled bilinearly to cover it, and center-cropped.
        resize: A publisher's resize to apply instead. Its `size` must equal `size`.
        drops_alpha: Decode as format 1 runs did: discard transparency, and scale 32-bit integers like 16-bit ones.
    """
    with _open_image(path) as stored:
        stored.load()
        transposition = _TRANSPOSITIONS.get(_read_orientation(stored))
        image = _convert_to_8_bits(stored, drops_alpha)
        if image.has_transparency_data and not drops_alpha:
            image = _composite_over_background(image)
        image.info.pop("transparency", None)
        mode = "RGB" if channels == 3 else "L"
        if image.mode != mode:
            image = image.convert(mode)
        if transposition is not None:
            image = image.transpose(transposition)
        if resize is not None:
            image = resize.resize_image(image)
        elif image.size != size[::-1]:
            image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)).view(*size, channels).permute(2, 0, 1)


def find_common_size(paths: Sequence[Path]) -> tuple[int, int]:
    """Return the most common upright (height, width) among `paths`, or 224 x 224 if either exceeds 320."""
    size_counts: Counter[tuple[int, int]] = Counter()
    for path in paths:
        with _open_image(path) as image:
            # Pillow reports the upright size of a TIFF.
            is_transposed = image.format != "TIFF" and _read_orientation(image) >= 5
            size_counts[image.size if is_transposed else image.size[::-1]] += 1
    size = size_counts.most_common(1)[0][0]
    return size if max(size) <= _MAX_NATIVE_SIZE else (_DEFAULT_SIZE, _DEFAULT_SIZE)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image whose declared size is within the limit, and name `path` in any decoding error."""
    try:
        with Image.open(path) as image:
            if image.height * image.width > MAX_IMAGE_PIXELS:
                raise ValueError(
                    f"it declares {image.height}x{image.width} pixels, and the limit is {MAX_IMAGE_PIXELS:,}"
                )
            yield image
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {str(error).rstrip('.')}.") from error


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. It is 1 (upright) if the EXIF data is absent or malformed."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _TRANSPOSITIONS else 1
    except _DECODING_ERRORS:
        return 1


def _convert_to_8_bits(image: Image.Image, drops_alpha: bool) -> Image.Image:
    """Scale 16-bit and 32-bit grayscale images, which `Image.convert` would clip, and return others unchanged."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "F":
        return _scale_32_bit_values(values)
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else None
    if tags is not None and tags.get(TiffImagePlugin.BITSPERSAMPLE) == (32,) and not drops_alpha:
        # Pillow holds unsigned samples in signed integers.
        is_unsigned = tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,)) == (1,)
        return _scale_32_bit_values(values.view(np.uint32) if is_unsigned else values)
    result = Image.fromarray((values / np.float32(257)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result


def _scale_32_bit_values(values: np.ndarray) -> Image.Image:
    """Scale a (height, width) array, whose file states no range, to 8 bits.

    Floats within [0, 1] have that range. Other values have the range [0, 255] or [0, 65535] if they fit in it and
    reach a sixteenth of it. Any other image is scaled from min(0, its minimum) to its maximum. NaN is black.
    """
    is_finite = np.isfinite(values)
    lower = float(values.min(initial=0, where=is_finite))
    upper = float(values.max(initial=lower, where=is_finite))
    if lower == 0 and upper <= 1:
        upper = 1
    elif lower == 0:
        upper = next((limit for limit in (255, 65535) if limit / 16 < upper <= limit), upper)
    scale = 255 / ((upper - lower) or 1)
    scaled = values.astype(np.float32)
    scaled *= scale
    scaled -= lower * scale
    np.nan_to_num(scaled, copy=False)
    return Image.fromarray(scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8))


def _composite_over_background(image: Image.Image) -> Image.Image:
    """Composite a transparent image over a background against which its drawing is visible.

    An image that is transparent everywhere has no drawing in its alpha channel, and keeps its color channels.
    """
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = rgba.getchannel("A")
    min_alpha, max_alpha = alpha.getextrema()
    if min_alpha == 255 or max_alpha == 0:
        return image
    level = _select_background_level(rgba.convert("L").histogram(mask=alpha))
    background = Image.new("RGB", rgba.size, (level, level, level))
    background.paste(rgba, mask=alpha)
    return background


def _select_background_level(luminance_histogram: list[int]) -> int:
    """Return the first background that hides at most a quarter of the visible pixels, or else the one hiding fewest."""
    hidden_counts = {
        level: sum(luminance_histogram[max(0, level - _MIN_CONTRAST) : level + _MIN_CONTRAST + 1])
        for level in _BACKGROUND_LEVELS
    }
    max_hidden_count = max(_MAX_HIDDEN_FRACTION * sum(luminance_histogram), min(hidden_counts.values()))
    return next(level for level, count in hidden_counts.items() if count <= max_hidden_count)
