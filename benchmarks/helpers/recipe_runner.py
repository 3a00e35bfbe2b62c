"""Times a recipe as users run it: the whole command, from start-up to the report."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.helpers.timing import measure_seconds

IBP_ONLY_ARGUMENTS = ["--evaluation.attacks=[]", "--evaluation.curve=[]", "--evaluation.certifiers=[ibp]"]


def run_recipe(arguments, out=None):
    """Run a training command, and return its seconds and the first entry of its results.

    The run is kept only if `out` names a new directory for it.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(out or temporary_directory)
        if (run_directory / "config.yaml").exists():
            sys.exit(f"{run_directory} already holds a run, which would be resumed instead of timed.")
        command = [sys.executable, Path(__file__).parents[2] / "train.py", *arguments, "--out", run_directory]
        duration = measure_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
        return duration, json.loads((run_directory / "results.json").read_text())["threats"][0]
