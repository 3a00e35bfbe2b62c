"""Times start-up, and every objective, attack and certifier at a base size and at ten times that size.

Columns:
  library   the time of the library call, followed by its peak memory
  passes    that time divided by the time of a forward pass over the same samples
  floor     the FLOPs of its convolutions and matrix products divided by those of the forward pass
  command   the time of the whole command without imports, followed by its peak memory
  baseline  the time of the fastest other library divided by certlight's

auto_LiRPA, torchattacks and foolbox are used as baselines if they are on PYTHONPATH.
"""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.helpers.timing import measure_interleaved
from benchmarks.survey.cases import CASES, write_patch_image
from benchmarks.survey.measurement import measure_command, measure_library, run_in_subprocess
from benchmarks.survey.workloads import train_required_run

ROOT = Path(__file__).parents[2]
STARTUP_COMMANDS = {
    "list": ["train.py", "list"],
    "--help": ["train.py", "--help"],
    "--print_config": ["train.py", "--config=ibp.yaml", "--print_config"],
    "from certlight import evaluate": ["-c", "from certlight import evaluate"],
    "import torch": ["-c", "import torch"],
}
# The fork server imports these once, so that the measurements exclude import time.
_PRELOADED_MODULES = [
    "benchmarks.survey.measurement",
    "certlight.trainers.commands.evaluate",
    "certlight.trainers.commands.train",
    "certlight.trainers.reporting.html_report",
    "torch._dynamo",
    "benchmarks.attack_speed",
    "benchmarks.helpers.auto_lirpa_baseline",
]


def print_startup_times():
    for name, arguments in STARTUP_COMMANDS.items():
        run_command = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True, cwd=ROOT)
        duration = measure_interleaved({name: run_command}, 3, warmup_count=0)[name]
        print(f"start-up  {name:32}{duration:6.2f} s", flush=True)


def print_case_rows(case, include_command):
    """Measure `case` at both sizes, and print one table row for each."""
    if case.required_recipe and not Path(case.required_recipe).exists():
        run_in_subprocess(train_required_run, case.required_recipe)
    for size in (case.size, 10 * case.size):
        measurement = run_in_subprocess(measure_library, case, size)
        row = f"{case.kind:10}{case.name:19}{size:5}{measurement.seconds:8.3f} s{measurement.peak_memory_mib:6.0f}"
        row += f"{measurement.time_ratio:9.1f}{measurement.flop_ratio:9.1f}"
        if include_command:
            command_seconds, command_memory_mib = run_in_subprocess(measure_command, case, size)
            row += f"{command_seconds:7.2f} s{command_memory_mib:6.0f}"
        else:
            row += " " * 15
        if measurement.baseline_name:
            row += f"{measurement.speedup:10.2f} {measurement.baseline_name}"
        print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="Kinds or names, such as attack or ibp. Default: all, and start-up.")
    parser.add_argument("--library", action="store_true", help="Skip the command-line measurements.")
    options = parser.parse_args()
    if options.only:
        cases = [case for case in CASES if case.kind in options.only or case.name in options.only]
    else:
        cases = CASES
        print_startup_times()
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
    header = f"{'':29}{'size':>5}{'library':>10}{'MiB':>6}{'passes':>9}{'floor':>9}"
    print(f"{header}{'command':>9}{'MiB':>6}{'baseline':>10}")
    # Start the fork server before changing directory, so that it can import this package.
    run_in_subprocess(os.getpid)
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        write_patch_image()
        for case in cases:
            print_case_rows(case, include_command=not options.library)


if __name__ == "__main__":
    main()
