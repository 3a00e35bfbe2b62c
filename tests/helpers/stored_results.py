"""Builds finished runs with chosen results from a stored one, so that tests of their readers train nothing."""

import csv
import json
import shutil

from certlight.trainers.config.yaml_io import format_yaml, read_yaml
from tests.helpers.cli import ROOT, read_results_file

STORED_DIRECTORY = ROOT / "tests" / "trainers" / "stored"
_TEMPLATE_RUN = STORED_DIRECTORY / "format-1" / "finished"


def write_run(run_directory, config_sections=None, **entry_values):
    """Copy the stored run, replacing `config_sections` of its config and `entry_values` of its first result."""
    shutil.copytree(_TEMPLATE_RUN, run_directory, dirs_exist_ok=True)
    config = read_yaml(_TEMPLATE_RUN / "config.yaml") | (config_sections or {})
    (run_directory / "config.yaml").write_text(format_yaml(config))
    results = read_results_file(_TEMPLATE_RUN)
    results["threats"][0] |= entry_values
    (run_directory / "results.json").write_text(json.dumps(results))
    return run_directory


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
