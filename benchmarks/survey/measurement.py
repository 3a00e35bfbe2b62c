"""Measures the time, peak memory and FLOPs of a case in a separate process."""

import contextlib
import io
import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.helpers.timing import get_peak_memory_mib, measure_interleaved, measure_seconds
from benchmarks.survey.workloads import build_workload

_TARGET_SECONDS_PER_FUNCTION = 0.6
_MAX_REPEATS = 25


class LibraryMeasurement(NamedTuple):
    """The cost of one library call.

    `time_ratio` and `flop_ratio` are relative to a forward pass over the same samples. `speedup` is relative to the
    fastest baseline, `baseline_name`; both are None if the case has no baseline.
    """

    seconds: float
    peak_memory_mib: float
    time_ratio: float
    flop_ratio: float
    baseline_name: str | None
    speedup: float | None


class _FlopCounter(TorchDispatchMode):
    """Counts FLOPs like `FlopCounterMode`, which fails on gradients with respect to a network's input."""

    flop_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        flop_formula = flop_registry.get(func.overloadpacket)
        if flop_formula is not None:
            self.flop_count += flop_formula(*args, **kwargs, out_val=result)
        return result


def count_flops(function):
    """Return the FLOPs of the convolutions and matrix products in one call of `function`."""
    with _FlopCounter() as counter:
        function()
    return counter.flop_count


def measure_steady_state(functions):
    """Return the median seconds of each named function after a warmup call.

    If the warmup call already exceeds `_TARGET_SECONDS_PER_FUNCTION`, its time is returned instead.
    """
    first_durations = measure_interleaved(functions, 1, warmup_count=0)
    target_seconds = len(functions) * _TARGET_SECONDS_PER_FUNCTION
    repeat_count = min(_MAX_REPEATS, int(target_seconds / sum(first_durations.values())))
    if repeat_count == 0:
        return first_durations
    return measure_interleaved(functions, repeat_count, warmup_count=0)


def measure_library(case, size):
    """Return the `LibraryMeasurement` of `case` at `size`."""
    workload = build_workload(case, size)
    workload.load_inputs()
    library_call = workload.build_library_call()
    run_forward = torch.no_grad()(workload.run_forward)
    flop_ratio = count_flops(library_call) / count_flops(run_forward)
    memory_mib = get_peak_memory_mib()

    # Baselines modify the network, so they get their own copy, which is loaded after peak memory has been read.
    baseline_workload = build_workload(case, size)
    baseline_workload.load_inputs()
    durations = measure_steady_state({"certlight": library_call, **baseline_workload.build_baseline_calls()})
    library_seconds = durations.pop("certlight")
    baseline_name = min(durations, key=durations.get, default=None)
    speedup = durations[baseline_name] / library_seconds if baseline_name else None

    time_ratio = library_seconds / measure_steady_state({"forward": run_forward})["forward"]
    return LibraryMeasurement(library_seconds, memory_mib, time_ratio, flop_ratio, baseline_name, speedup)


def measure_command(case, size):
    """Return the seconds and the peak memory in MiB of the command of `case` at `size`."""
    duration = measure_seconds(build_workload(case, size).run_command)
    return duration, get_peak_memory_mib()


def _run_without_output(function, *arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments)


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process of the fork server, so that peak memory excludes earlier calls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        return executor.submit(_run_without_output, function, *arguments).result()
