"""Wide 3x3 convolutions on a CPU with a quarter of the multiplications (Lavin and Gray 2016, arXiv 1509.09308).

Each 4x4 tile of the output is A^T [(G w G^T) * (B^T d B)] A, for the 6x6 tile d of the input around it. Its rounding
error is larger than a direct convolution's, so it is used for training and attacks, never for verdicts.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

# Layers with fewer channels spend more time on the transforms than they save.
_MIN_CHANNEL_COUNT = 64
# The pixels in one chunk of the batch: 256 tiles, which stay in cache from one transform to the next.
_CHUNK_PIXEL_COUNT = 256 * 16


def _build_transforms() -> list[Tensor]:
    """Return B^T, G and A^T, each as the one matrix that acts on both sides of a flattened tile.

    They come from evaluating polynomials at five points and at infinity. These points keep the rounding error small.
    """
    points = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)

    def build_vandermonde(term_count: int) -> Tensor:
        row_at_infinity = torch.eye(term_count, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(term_count), row_at_infinity])

    matrices = (build_vandermonde(6).inverse().T, build_vandermonde(3), build_vandermonde(4).T)
    return [torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in matrices]


_INPUT_TRANSFORM, _KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = _build_transforms()


def _view_as_tiles(images: Tensor, tile_size: int) -> Tensor:
    """View (batch, height, width, channels) as (batch, rows, columns, tile_size, tile_size, channels), at stride 4."""
    return images.unfold(1, tile_size, 4).unfold(2, tile_size, 4).movedim(3, -1)


def _multiply_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Multiply each of the (tiles, values, channels) `tiles` by `matrix`. One wide product would be slower."""
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Map a result of `_view_as_tiles` to the Winograd domain, with shape (36, tiles, channels)."""
    return _multiply_tiles(matrix, tiles.reshape(-1, matrix.shape[1], tiles.shape[-1])).transpose(0, 1)


def _transform_input(x: Tensor) -> Tensor:
    return _transform_tiles(_INPUT_TRANSFORM, _view_as_tiles(F.pad(x, (0, 0, 1, 1, 1, 1)), 6))


def _iterate_chunks(x: Tensor) -> Iterator[slice]:
    chunk_size = max(1, _CHUNK_PIXEL_COUNT // (x.shape[1] * x.shape[2]))
    return (slice(start, start + chunk_size) for start in range(0, len(x), chunk_size))


class _WinogradConvolution(torch.autograd.Function):
    """Convolves (batch, height, width, inputs) with transformed (36, inputs, outputs) kernels, with padding 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, kernels)
        output = torch.empty(len(x), kernels.shape[2], *x.shape[1:3], memory_format=torch.channels_last, dtype=x.dtype)
        for chunk in _iterate_chunks(x):
            output_tiles = _view_as_tiles(output[chunk].permute(0, 2, 3, 1), 4)
            products = torch.bmm(_transform_input(x[chunk]), kernels).transpose(0, 1)
            output_tiles.copy_(_multiply_tiles(_OUTPUT_TRANSFORM, products).view(output_tiles.shape))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, kernels = ctx.saved_tensors
        gradient = gradient.permute(0, 2, 3, 1)
        x_gradient = gradient.new_empty(*gradient.shape[:3], kernels.shape[1])
        kernel_gradient = None if x is None else torch.zeros_like(kernels)
        for chunk in _iterate_chunks(gradient):
            product_gradient = _transform_tiles(_OUTPUT_TRANSFORM.T, _view_as_tiles(gradient[chunk], 4))
            if kernel_gradient is not None:
                kernel_gradient.baddbmm_(_transform_input(x[chunk]).mT, product_gradient)
            sample_count, height, width, channel_count = x_gradient[chunk].shape
            padded_gradient = gradient.new_zeros(sample_count, height + 2, width + 2, channel_count)
            padded_tiles = _view_as_tiles(padded_gradient, 6)
            tile_gradients = _multiply_tiles(
                _INPUT_TRANSFORM.T, torch.bmm(product_gradient, kernels.mT).transpose(0, 1)
            ).view(padded_tiles.shape)
            # Tiles overlap by two pixels, but no two of them overlap within one of these four blocks.
            for rows in (slice(4), slice(4, 6)):
                for columns in (slice(4), slice(4, 6)):
                    padded_tiles[..., rows, columns, :].add_(tile_gradients[..., rows, columns, :])
            x_gradient[chunk] = padded_gradient[:, 1:-1, 1:-1]
        return x_gradient, kernel_gradient


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Compute `F.conv2d`, by Winograd's method where that is faster. The result is then channels-last."""
    is_supported = _is_wide(weight) and all(option in (1, (1, 1)) for option in (stride, padding, dilation, groups))
    is_tiled = input.is_contiguous(memory_format=torch.channels_last) and input.shape[2] % 4 == input.shape[3] % 4 == 0
    is_large = input.numel() >= _CHUNK_PIXEL_COUNT * weight.shape[1]
    is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_supported and is_tiled and is_large and is_float32):
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    kernels = (_KERNEL_TRANSFORM @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, weight.shape[1], -1)
    output = _WinogradConvolution.apply(input.permute(0, 2, 3, 1), kernels)
    return output if bias is None else output.add_(bias[:, None, None])


def _is_wide(weight: Tensor) -> bool:
    return weight.is_cpu and weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= _MIN_CHANNEL_COUNT


class _WinogradMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (conv2d if func is F.conv2d else func)(*args, **(kwargs or {}))


def use_winograd_convolutions(network: nn.Module) -> AbstractContextManager[Any]:
    """Return a context in which this module's `conv2d` replaces `F.conv2d`, if a layer of `network` could be faster."""
    return _WinogradMode() if any(map(_is_wide, network.parameters())) else nullcontext()
