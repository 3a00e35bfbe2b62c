"""Measurements of wall-clock time and peak memory."""

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch


def measure_seconds(function, device="cpu"):
    """Return the wall-clock seconds of one call of `function`, including the kernels that it queues on `device`."""
    synchronize = torch.cuda.synchronize if str(device).startswith("cuda") else torch.cpu.synchronize
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def measure_interleaved(functions, repeats, device="cpu", warmup_count=1):
    """Return the median seconds of each named function. Alternating them spreads the machine's drift evenly."""
    durations = {name: [] for name in functions}
    for _ in range(warmup_count + repeats):
        for name, function in functions.items():
            durations[name].append(measure_seconds(function, device))
    return {name: statistics.median(values[warmup_count:]) for name, values in durations.items()}


def get_peak_memory_mib():
    """Return the peak resident memory of this process in MiB. Linux reports it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def create_process_executor():
    """Return an executor with one new process, whose peak memory and allocator settings are its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
