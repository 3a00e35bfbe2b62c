"""Random numbers as functions of a key, so that results do not depend on the rank, the batching or a resume.

The strings in a key determine results, so changing one is a change of behavior.
"""

import copy
import hashlib
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_LOW_32_BITS = 0xFFFFFFFF
# Small enough that its product with a 32-bit word never overflows int64.
_HASH_MULTIPLIER = 0x45D9F3B


def derive_seed(*key: int | str) -> int:
    """Return the 63-bit seed of a key such as `(seed, "order", epoch)`."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def make_generator(*key: int | str) -> torch.Generator:
    """Return a new CPU generator that is seeded by `key`."""
    return torch.Generator().manual_seed(derive_seed(*key))


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators that a user's code may draw from. `torch.manual_seed` is too slow for each step."""
    random.seed(seed)
    np.random.seed(seed & _LOW_32_BITS)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def _hash_words(words: Tensor) -> Tensor:
    """Apply a bijective hash to 32-bit words held in int64."""
    for _ in range(2):
        words = (words ^ (words >> 16)).mul_(_HASH_MULTIPLIER).bitwise_and_(_LOW_32_BITS)
    return words ^ (words >> 16)


class SampleDraws:
    """Random numbers for each sample of `x`, which depend only on the seed, a key and that sample's own values."""

    def __init__(self, x: Tensor, seed: int) -> None:
        self.seed = seed
        self.dtype = x.dtype
        self.hashes = x.detach().flatten(1).float().contiguous().view(torch.int32).sum(1, keepdim=True)

    def __getitem__(self, indices: Tensor) -> "SampleDraws":
        subset = copy.copy(self)
        subset.hashes = self.hashes[indices]
        return subset

    def make_generators(self, *key: int | str) -> Iterator[torch.Generator]:
        """Yield one generator per sample, on the device of the samples."""
        for sample_hash in self.hashes[:, 0].tolist():
            yield torch.Generator(self.hashes.device).manual_seed(derive_seed(self.seed, sample_hash, *key))

    def uniform(self, shape: Sequence[int], *key: int | str) -> Tensor:
        """Return uniform random numbers in [0, 1), of shape (batch, *shape)."""
        return self._draw_uniform(math.prod(shape), derive_seed(self.seed, *key)).view(-1, *shape)

    def draw_uniform_for_keys(self, shape: Sequence[int], keys: Sequence[Sequence[int | str]]) -> Tensor:
        """Return the results of `uniform` for several keys, stacked to the shape (keys, batch, *shape)."""
        seeds = self.hashes.new_tensor([derive_seed(self.seed, *key) for key in keys])
        return self._draw_uniform(math.prod(shape), seeds[:, None, None]).view(len(keys), -1, *shape)

    def _draw_uniform(self, count: int, seed: int | Tensor) -> Tensor:
        sample_words = _hash_words((self.hashes + (seed >> 32)) & _LOW_32_BITS)
        position_words = _hash_words(torch.arange(count, device=sample_words.device) ^ (seed & _LOW_32_BITS))
        # The top bits of a product depend on every bit of its factors, so one round is enough here.
        words = (sample_words ^ position_words).mul_(_HASH_MULTIPLIER).bitwise_and_(_LOW_32_BITS)
        return words.bitwise_right_shift_(8).to(self.dtype).mul_(2.0**-24)
