"""Runs a network on many views of each image, in memory that does not grow with the number of views.

A view is one masked, ablated or noisy copy of an image.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from certlight.acceleration.memory_format import ChannelsLast, has_kernels_on_cpu
from certlight.utils.chunking import get_chunk_size

ViewFunction = Callable[[Tensor, slice], Tensor]
"""Maps a batch of images and a slice of view indices to (images, views, classes) logits."""

_MIN_CHUNK_SIZE = 4
# For each network and input shape, the number of elements in the largest activation of one input.
_MAX_ACTIVATION_SIZES: WeakKeyDictionary[nn.Module, dict[torch.Size, int]] = WeakKeyDictionary()


def get_forward_chunk_size(network: nn.Module, run_network: Callable[[Tensor], Any], x: Tensor) -> int:
    """Return how many inputs like those of `x` to pass to `run_network`, a call of `network`, at one time."""
    activation_sizes = _MAX_ACTIVATION_SIZES.setdefault(network, {})
    input_shape = x.shape[1:]
    if input_shape not in activation_sizes:
        activation_sizes[input_shape] = _measure_max_activation_size(network, run_network, x)
    return get_chunk_size(activation_sizes[input_shape] // 2, x, _MIN_CHUNK_SIZE)


@torch.no_grad()
def _measure_max_activation_size(network: nn.Module, run_network: Callable[[Tensor], Any], x: Tensor) -> int:
    sizes = [x[0].numel()]

    def record_size(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())

    with ExitStack() as hooks:
        for layer in network.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which does not support hooks
                hooks.enter_context(layer.register_forward_hook(record_size))
        run_network(x[:1])
    return max(sizes)


def map_over_views(
    compute_logits: ViewFunction, network: nn.Module, x: Tensor, view_count: int, can_batch_views: bool = True
) -> Tensor:
    """Return the (batch, view_count, classes) outputs of `compute_logits`, computed in chunks.

    Only `x` receives a gradient, and the backward pass recomputes each chunk. If `can_batch_views` is false, each call
    of `compute_logits` gets a single view index.
    """
    chunk_size = get_forward_chunk_size(network, lambda image: compute_logits(image, slice(1)), x)
    views_per_chunk = max(1, min(view_count, chunk_size // len(x))) if can_batch_views else 1
    chunking = _ViewChunking(view_count, views_per_chunk, images_per_chunk=chunk_size // views_per_chunk)
    uses_channels_last = has_kernels_on_cpu(network) and not torch.is_grad_enabled()
    with ChannelsLast() if uses_channels_last else nullcontext():
        return _CheckpointedViews.apply(x, compute_logits, chunking)


class _ViewChunking(NamedTuple):
    view_count: int
    views_per_chunk: int
    images_per_chunk: int


def _iterate_slices(length: int, slice_length: int) -> Iterator[slice]:
    return (slice(start, start + slice_length) for start in range(0, length, slice_length))


class _CheckpointedViews(torch.autograd.Function):
    """Gradient checkpointing over chunks of images and views."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, compute_logits: ViewFunction, chunking: _ViewChunking) -> Tensor:
        ctx.save_for_backward(x)
        ctx.compute_logits = compute_logits
        ctx.chunking = chunking
        chunk_logits = []
        for images in x.split(chunking.images_per_chunk):
            view_slices = _iterate_slices(chunking.view_count, chunking.views_per_chunk)
            chunk_logits.append(torch.cat([compute_logits(images, view_slice) for view_slice in view_slices], 1))
        return torch.cat(chunk_logits)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        chunking = ctx.chunking
        input_gradient = torch.zeros_like(x)
        for image_slice in _iterate_slices(len(x), chunking.images_per_chunk):
            images = x[image_slice].detach().requires_grad_()
            for view_slice in _iterate_slices(chunking.view_count, chunking.views_per_chunk):
                with torch.enable_grad():
                    logits = ctx.compute_logits(images, view_slice)
                    (gradient,) = torch.autograd.grad(logits, images, output_gradient[image_slice, view_slice])
                    input_gradient[image_slice] += gradient
        return input_gradient, None, None
