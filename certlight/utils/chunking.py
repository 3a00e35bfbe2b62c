"""The memory limits of bound computations and attacks, and helpers that split a batch to respect them."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.utils.validation import validate_integer


@dataclass(frozen=True)
class MemoryLimits:
    """Upper limits on the size of intermediate tensors, in elements. The `_gpu` limits apply to every accelerator.

    The two `bab_` limits decide which samples a search can verify. The others only set how work is split into chunks,
    which affects memory, speed and floating-point rounding.

    Args:
        chunk_elements_cpu: The widest activation of one chunk. At the default, a chunk stays in the CPU's cache and in
            memory that is already mapped.
        chunk_elements_gpu: The same on a GPU, which needs larger chunks to be fully occupied.
        margin_elements_cpu: The (sample, class, feature) weight differences of the last layer that exist at one time.
        margin_elements_gpu: The same on a GPU.
        cached_weight_elements: The largest linear layer for which interval propagation uses cache-sized chunks.
        patch_activation_elements: The clean activations that a patch certificate holds at one time.
        patch_weight_elements: The weights of linear layers under a group of patch locations.
        bab_coefficient_elements: The coefficients of one sample's reduced network; a sample that needs more is not
            searched. The default is 3 GiB, in float64 with a float32 copy.
        bab_domain_elements: The parameters of all open branch-and-bound domains; the search stops above it.
        stacked_restart_elements: The inputs of the restarts that a gradient attack runs as one batch.
        joint_attack_elements: The inputs and weight perturbation variables of one chunk of a joint attack.
    """

    chunk_elements_cpu: int = 1 << 20
    chunk_elements_gpu: int = 1 << 27
    margin_elements_cpu: int = 1 << 20
    margin_elements_gpu: int = 1 << 25
    cached_weight_elements: int = 1 << 21
    patch_activation_elements: int = 1 << 26
    patch_weight_elements: int = 1 << 21
    bab_coefficient_elements: int = 1 << 28
    bab_domain_elements: int = 1 << 27
    stacked_restart_elements: int = 1 << 17
    joint_attack_elements: int = 1 << 24

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            validate_integer(field.name, getattr(self, field.name), self)


# A module variable, because torch.compile cannot trace a ContextVar.
_memory_limits = MemoryLimits()


def get_memory_limits() -> MemoryLimits:
    """Return the limits in force. Call this where a limit is used, since a value read at import time goes stale."""
    return _memory_limits


def set_memory_limits(limits: MemoryLimits) -> None:
    """Apply `limits` to every thread of this process."""
    global _memory_limits
    _memory_limits = limits


@contextmanager
def use_memory_limits(limits: MemoryLimits) -> Iterator[None]:
    """Apply `limits`, and restore the previous limits on exit."""
    previous_limits = get_memory_limits()
    set_memory_limits(limits)
    try:
        yield
    finally:
        set_memory_limits(previous_limits)


def get_chunk_size(width: int, reference_tensor: Tensor, min_size: int = 1) -> int:
    """Return how many rows of `width` elements make a chunk on the device of `reference_tensor`."""
    limits = get_memory_limits()
    max_elements = limits.chunk_elements_cpu if reference_tensor.is_cpu else limits.chunk_elements_gpu
    return max(min_size, max_elements // max(1, width))


def map_in_chunks(function: Callable[..., Tensor], width: int, *batches: Tensor) -> Tensor:
    """Compute `function(*batches)` chunk by chunk.

    `function` must treat each sample independently. `width` is the number of elements that it holds per sample.
    """
    chunk_size = get_chunk_size(width, batches[0], min_size=4)
    chunks = zip(*(batch.split(chunk_size) for batch in batches), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])
