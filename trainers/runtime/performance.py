"""The performance settings of a job."""

import ctypes
import math
import platform
import warnings

import torch

from certlight.errors import InputError

# Compiling takes a minute or two. On a GPU it saves launches and passes over the activations; on a CPU, nothing.
_STEPS_TO_REPAY_COMPILING = {"cuda": 10_000}
# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def tune_process() -> None:
    """Change settings of the whole process. The command line may do so, and the library may not."""
    # The momentum of a dead neuron decays into the denormal range, where many CPUs are several times slower.
    torch.set_flush_denormal(True)
    # Have glibc reuse large blocks. Mapping each anew costs more in page faults than most element-wise work.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def should_compile(requested: bool | None, device: torch.device, step_count: int) -> bool:
    """Return whether to compile the training step, given the value `requested` of `trainer.compile`.

    The default depends on `step_count` and never on a clock, so that a resumed run decides the same.
    """
    is_worthwhile = step_count >= _STEPS_TO_REPAY_COMPILING.get(device.type, math.inf)
    if not (is_worthwhile if requested is None else requested):
        return False
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        if requested:
            raise InputError(f"trainer.compile is true, but torch.compile does not work here: {reason}") from error
        warnings.warn(f"Training without torch.compile, which does not work here: {reason}", stacklevel=2)
        return False
    return True
