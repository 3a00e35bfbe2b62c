"""Runs each command of a sweep in a child process, which may start its own ranks."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import certlight
from certlight.errors import CertlightError, TrainingDivergedError
from certlight.trainers.runtime.distributed import STOP_SIGNALS, JobInterruptedError


def launch_command(arguments: Sequence[str], sweep_directory: Path) -> bool:
    """Run certlight with `arguments`, forwarding stop signals to it. Return False if its training diverged."""
    process = subprocess.Popen([sys.executable, "-m", "certlight", *arguments], env=_build_environment())
    received_signals: list[int] = []

    def forward_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        process.send_signal(signal.SIGTERM)

    previous_handlers = {number: signal.signal(number, forward_signal) for number in STOP_SIGNALS}
    try:
        exit_status = process.wait()
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received_signals:
        raise JobInterruptedError(received_signals[0], sweep_directory)
    if exit_status not in (0, TrainingDivergedError.status):
        raise CertlightError(f"A trial failed with exit status {exit_status}. Repeating the command resumes the sweep.")
    return exit_status == 0


def _build_environment() -> dict[str, str]:
    """Add certlight to PYTHONPATH: a clone that is not installed is found only through the directory of train.py."""
    package_parent = str(Path(certlight.__file__).parent.parent)
    search_paths = filter(None, [os.environ.get("PYTHONPATH"), package_parent])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_paths)}
