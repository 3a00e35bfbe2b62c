"""Runs the command line, in this process or in subprocesses, and reads the files of a run directory."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from certlight import checkpoints
from certlight.trainers.cli import main

ROOT = Path(__file__).parents[2]
JOB_TIMEOUT_SECONDS = 240


def run_cli(*arguments, out):
    """Run a command in this process with the output directory `out`, and return `out`."""
    main([*map(str, arguments), f"--out={out}"])
    return out


def run_cli_expecting_error(capsys, *arguments):
    """Run a command in this process, assert that it fails with a one-line error message, and return that message."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    message = capsys.readouterr().err
    assert exit_info.value.code not in (0, None)
    assert message.startswith("certlight: ")
    assert message.count("\n") == 1
    return message


def start_job(*arguments, launcher=(sys.executable,), environment=None):
    """Start train.py in a new process group, so that one signal can reach all of its ranks."""
    return subprocess.Popen(
        [*launcher, str(ROOT / "train.py"), *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(environment or {})},
    )


def wait_for_job(process, status=0):
    """Wait for `process`, assert that it exits with `status`, and return its output."""
    try:
        output = process.communicate(timeout=JOB_TIMEOUT_SECONDS)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail(f"The job did not exit within {JOB_TIMEOUT_SECONDS} s:\n{process.communicate()[0]}")
    assert process.returncode == status, output
    return output


def read_results_file(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def read_first_result(run_directory):
    """Return the entry of the first threat in results.json."""
    return read_results_file(run_directory)["threats"][0]


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_run_weights(run_directory, name="last.ckpt"):
    return checkpoints.read_weights(run_directory / name)[0]


def assert_same_run(first, second):
    """Assert that two run directories hold bit-identical weights, training metrics and per-sample results."""
    for name in ("last.ckpt", "best.ckpt"):
        torch.testing.assert_close(read_run_weights(first, name), read_run_weights(second, name), rtol=0, atol=0)
    for name in ("metrics.csv", "samples.csv"):
        assert (first / name).read_text() == (second / name).read_text()
