"""Decoding image files: transparency, bit depths, EXIF and size limits."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from certlight.datamodules.sources.image_io import find_common_size, read_image
from certlight.errors import InputError
from certlight.networks.preprocessing import ImageResize

STROKE = np.eye(8, dtype=bool)
RAMP = np.linspace(0, 255, 64).round().astype(np.uint8).reshape(8, 8)


def save_and_read(image, path, size=(8, 8), drops_alpha=False, **options):
    image.save(path, **options)
    return read_image(path, 1, size, drops_alpha=drops_alpha)[0].numpy()


def draw_stroke(mode, level):
    """Return an image in which only the alpha channel distinguishes the stroke, and its save options."""
    if mode == "P":
        image = Image.fromarray(STROKE.astype(np.uint8)).convert("P")
        image.putpalette([level] * 6)
        return image, {"transparency": 0}
    image = Image.new("L", (8, 8), level).convert(mode)
    image.putalpha(Image.fromarray(STROKE))
    return image, {}


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("level", "background"), [(0, 255), (128, 255), (255, 0)])
def test_read_image_keeps_transparent_drawing(mode, level, background, tmp_path):
    image, options = draw_stroke(mode, level)
    np.testing.assert_array_equal(
        save_and_read(image, tmp_path / "a.png", **options), np.where(STROKE, level, background)
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_read_image_drops_alpha_for_format_1(mode, tmp_path):
    image, options = draw_stroke(mode, 0)
    assert not save_and_read(image, tmp_path / "a.png", drops_alpha=True, **options).any()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_image_applies_transparent_color(dtype, tmp_path):
    image = Image.fromarray(np.where(STROKE, 0, 1).astype(dtype))
    np.testing.assert_array_equal(save_and_read(image, tmp_path / "a.png", transparency=1), np.where(STROKE, 0, 255))


def test_read_image_puts_black_and_white_drawing_on_gray(tmp_path):
    levels = np.where(STROKE, 0, 255).astype(np.uint8)
    is_visible = STROKE | STROKE[::-1]
    image = Image.fromarray(np.dstack([levels, is_visible.astype(np.uint8) * 255]))
    np.testing.assert_array_equal(save_and_read(image, tmp_path / "a.png"), np.where(is_visible, levels, 128))


@pytest.mark.parametrize("alpha", [0, 255])
def test_read_image_ignores_constant_extreme_alpha(alpha, tmp_path):
    image = Image.fromarray(np.dstack([RAMP, np.full_like(RAMP, alpha)]))
    np.testing.assert_array_equal(save_and_read(image, tmp_path / "a.png"), RAMP)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_read_image_divides_16_bit_values_by_257(suffix, tmp_path):
    values = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    actual = save_and_read(Image.fromarray(values), tmp_path / f"a.{suffix}", (256, 256))
    np.testing.assert_array_equal(actual, (values / 257).round())


@pytest.mark.parametrize(
    ("dtype", "scale", "is_stretched"),
    [
        (np.float32, 1 / 255, False),
        (np.float32, 1, False),
        (np.int32, 1, False),
        (np.int32, 257, False),
        (np.float32, 0.02, True),
        (np.int32, 12, True),
        (np.int32, 1 << 20, True),
    ],
)
def test_read_image_scales_32_bit_values(dtype, scale, is_stretched, tmp_path):
    levels = RAMP // 3
    image = Image.fromarray((levels.astype(np.float64) * scale).astype(dtype))
    expected = levels * 3 if is_stretched else levels
    np.testing.assert_array_equal(save_and_read(image, tmp_path / "a.tif"), expected)


def test_read_image_stretches_signed_floats_and_makes_nan_black(tmp_path):
    values = RAMP.astype(np.float32) - 100
    values[4, 4] = np.nan
    expected = np.where(np.isnan(values), 0, RAMP)
    np.testing.assert_array_equal(save_and_read(Image.fromarray(values), tmp_path / "a.tif"), expected)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_read_image_applies_exif_orientation(suffix, orientation, tmp_path):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RAMP[:4]).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert find_common_size([path]) == expected.shape
    np.testing.assert_array_equal(read_image(path, 1, expected.shape)[0], expected)


def build_exif(*entries):
    """Return EXIF data from (tag, type, count, 4-byte value) entries, which are not validated."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + fields + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize(
    ("exif", "expected_size"),
    [
        (b"Exif\0\0not a TIFF header", (4, 8)),
        (b"Exif\0\0II*\0", (4, 8)),
        (build_exif((0x0112, 2, 4, b"top\0")), (4, 8)),
        (build_exif((0x0112, 3, 1, b"\x06\0\0\0"), (0x011A, 2, 4, b"abc\0")), (8, 4)),
    ],
    ids=["invalid_header", "truncated", "text_orientation", "text_resolution"],
)
def test_read_image_tolerates_malformed_exif(suffix, exif, expected_size, tmp_path):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RAMP[:4]).save(path, exif=exif)
    assert find_common_size([path]) == expected_size
    assert read_image(path, 3, expected_size).dtype == torch.uint8


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [12_000, 100_000])
def test_read_image_rejects_oversized_header(size, tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(RAMP).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", size, size) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match=r"a\.png.*limit"):
        read_image(path, 3, (8, 8))


def test_read_image_rejects_aspect_ratio_that_scales_beyond_limit(tmp_path):
    Image.new("L", (60_000, 1)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png.*limit"):
        read_image(tmp_path / "a.png", 3, (224, 224), ImageResize((224, 224), (256, 256)))
