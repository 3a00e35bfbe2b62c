"""The time and peak memory of an IBP training step, beside auto_LiRPA's. Each implementation has its own process."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.helpers import step_functions
from benchmarks.helpers.timing import create_process_executor, get_peak_memory_mib, measure_seconds
from certlight.trainers.runtime.performance import tune_process


class Implementation(NamedTuple):
    build_step: Callable
    tunes_process: bool


IMPLEMENTATIONS = {
    "auto_LiRPA": Implementation(step_functions.build_auto_lirpa_step, tunes_process=False),
    "auto_LiRPA, with our allocator settings": Implementation(step_functions.build_auto_lirpa_step, tunes_process=True),
    "certlight": Implementation(step_functions.build_certlight_step, tunes_process=True),
    "certlight, compiled": Implementation(
        partial(step_functions.build_certlight_step, compiled=True), tunes_process=True
    ),
}
# The step function of this worker process.
_worker_state = {}


def time_first_step(name, network_name, batch_size):
    """Build the step of the implementation `name` in this process, and return the seconds of its first call."""
    implementation = IMPLEMENTATIONS[name]
    if implementation.tunes_process:
        tune_process()
    network, x, y = step_functions.build_network_and_batch(network_name, (3, 32, 32), batch_size)
    _worker_state["run_step"] = implementation.build_step(network, x, y)
    return time_step()


def time_step():
    return measure_seconds(_worker_state["run_step"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", default="cnn7")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    workers = {name: create_process_executor() for name in IMPLEMENTATIONS}
    first_durations = {
        name: worker.submit(time_first_step, name, options.network, options.batch).result()
        for name, worker in workers.items()
    }
    durations = {name: [] for name in workers}
    for _ in range(options.repeats):
        for name, worker in workers.items():
            durations[name].append(worker.submit(time_step).result())
    baseline_median = statistics.median(durations["auto_LiRPA"])
    for name, worker in workers.items():
        median = statistics.median(durations[name])
        print(
            f"{name:42}{1000 * median:7.0f} ms{baseline_median / median:6.2f}x"
            f"{worker.submit(get_peak_memory_mib).result():7.0f} MiB   first step {first_durations[name]:.0f} s"
        )


if __name__ == "__main__":
    main()
