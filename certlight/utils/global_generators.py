"""The global random generators of Python, NumPy and torch, from which a user's network may draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from certlight.randomness import seed_generators


class GeneratorStates(NamedTuple):
    """A snapshot of the global generators. `accelerator` is None on a CPU."""

    python: Any
    numpy: Any
    cpu: Tensor
    accelerator: Tensor | None

    def is_equal(self, other: "GeneratorStates") -> bool:
        if self.python != other.python:
            return False
        if not all(map(np.array_equal, self.numpy, other.numpy)):
            return False
        if not torch.equal(self.cpu, other.cpu):
            return False
        return self.accelerator is None or other.accelerator is None or torch.equal(self.accelerator, other.accelerator)


def get_generator_states(device: torch.device) -> GeneratorStates:
    """Return the states of the global generators of the host and of `device`."""
    accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return GeneratorStates(random.getstate(), np.random.get_state(), torch.get_rng_state(), accelerator)  # noqa: NPY002


def set_generator_states(states: GeneratorStates, device: torch.device) -> None:
    """Restore the states that `get_generator_states` returned for `device`."""
    random.setstate(states.python)
    np.random.set_state(states.numpy)  # noqa: NPY002
    torch.set_rng_state(states.cpu)
    if states.accelerator is not None:
        torch.get_device_module(device).set_rng_state(states.accelerator, device)


@contextmanager
def fork_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the host and of `device`, and restore their states on exit."""
    states = get_generator_states(device)
    try:
        # CUDA seeds its current device, which may not be `device`.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            seed_generators(seed, device)
        yield
    finally:
        set_generator_states(states, device)
