"""Runs that a release wrote must open in every later release. Never regenerate them; add a set for each new format.

stored/format-1 was written by 0.1.0, and stored/format-1-release-0.3.0 by 0.3.0. Each `stopped` directory is a job that
received SIGTERM, and the `finished` directory beside it is the same job without the interruption. Reports and plots
were deleted, and the absolute path of the data was replaced by `DIRECTORY_PLACEHOLDER`.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from certlight import load_network
from certlight.trainers.cli import main
from tests.helpers.cli import read_first_result, read_run_weights, run_cli
from tests.helpers.stored_run_data import write_stored_run_data

STORED_DIRECTORY = Path(__file__).with_name("stored")
DIRECTORY_PLACEHOLDER = "STORED_DIRECTORY"
TRAINING_CASES = ["weight-averaging", "muon", "defense", "image-directory", "npz-without-validation"]
# Another CPU rounds differently. A lost optimizer state or another data order changes the weights by far more.
WEIGHT_TOLERANCE = 1e-3


@pytest.fixture
def first_release_runs(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "stored")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored_run_data")
    write_stored_run_data(directory)
    return directory


@pytest.fixture
def runs(data_directory, tmp_path, monkeypatch):
    """A copy of the runs of 0.3.0, which is also the working directory, as it was when they were written."""
    directory = shutil.copytree(STORED_DIRECTORY / "format-1-release-0.3.0", tmp_path / "stored")
    for path in [*directory.rglob("config.yaml"), *directory.rglob("sweep.json")]:
        path.write_text(path.read_text().replace(DIRECTORY_PLACEHOLDER, data_directory.as_posix()))
    monkeypatch.chdir(directory)
    return directory


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_sample_columns(run_directory, columns):
    return [[row[column] for column in columns] for row in read_csv_rows(run_directory / "samples.csv")]


def read_margins(run_directory):
    return [float(row["margin"] or "nan") for row in read_csv_rows(run_directory / "samples.csv")]


def assert_same_weights(run_directory, expected_directory, name):
    actual = read_run_weights(run_directory, name)
    expected = read_run_weights(expected_directory, name)
    torch.testing.assert_close(actual, expected, rtol=0, atol=WEIGHT_TOLERANCE)


def assert_same_verdicts(run_directory, expected_directory):
    columns = ["index", "file", "label", "prediction", "verdict"]
    assert read_sample_columns(run_directory, columns) == read_sample_columns(expected_directory, columns)


def assert_same_history(run_directory, expected_directory):
    """Compare the losses and the validation accuracies, which differ if the data is split in another way."""
    rows = read_csv_rows(run_directory / "metrics.csv")
    expected_rows = read_csv_rows(expected_directory / "metrics.csv")
    for column in ("step", "train/loss", "val/clean"):
        values = [float(row[column]) for row in rows if row[column]]
        expected_values = [float(row[column]) for row in expected_rows if row[column]]
        assert values == pytest.approx(expected_values, abs=1e-3)


def test_first_release_run_evaluates_compares_and_exports(first_release_runs, tmp_path):
    finished = first_release_runs / "finished"
    arguments = ["evaluate", finished, "--wandb.mode=disabled", "--evaluation.certifiers=[ibp]"]
    result = read_first_result(run_cli(*arguments, out=tmp_path / "evaluation"))
    assert result["clean"] == read_first_result(finished)["clean"]
    assert result["certified"] == read_first_result(finished)["certified"]
    assert "finished" in (run_cli("compare", finished, out=tmp_path) / "comparison.csv").read_text()
    assert load_network(run_cli("export", finished, out=tmp_path / "export")).backbone[1].out_features == 4


def test_first_release_run_resumes(first_release_runs):
    stopped = first_release_runs / "stopped"
    run_cli("--config", stopped / "config.yaml", out=stopped)
    assert_same_weights(stopped, first_release_runs / "finished", "last.ckpt")


@pytest.mark.parametrize("case", TRAINING_CASES)
def test_stopped_run_resumes_to_uninterrupted_result(case, runs):
    stopped = runs / case / "stopped"
    finished = runs / case / "finished"
    run_cli("--config", stopped / "config.yaml", out=stopped)
    assert_same_weights(stopped, finished, "last.ckpt")
    assert_same_weights(stopped, finished, "best.ckpt")
    assert_same_history(stopped, finished)
    assert_same_verdicts(stopped, finished)


@pytest.mark.parametrize(
    ("case", "data_arguments"),
    [
        ("image-directory", ["--data.source={}/images", "--data.channels=1"]),
        ("npz-without-validation", ["--data.source={}/no_validation.npz"]),
    ],
)
def test_stopped_run_keeps_its_split_when_original_command_is_repeated(case, data_arguments, runs, data_directory):
    arguments = [argument.format(data_directory) for argument in data_arguments]
    stopped = run_cli("--config=sweep/base.yaml", *arguments, out=runs / case / "stopped")
    assert_same_weights(stopped, runs / case / "finished", "last.ckpt")
    assert_same_verdicts(stopped, runs / case / "finished")


def test_stored_config_repeats_its_run(runs):
    finished = runs / "muon" / "finished"
    repeated = run_cli("--config", finished / "config.yaml", out=runs / "repeated")
    assert_same_weights(repeated, finished, "last.ckpt")


@pytest.mark.parametrize("case", TRAINING_CASES)
def test_finished_run_evaluates_on_same_samples(case, runs):
    finished = runs / case / "finished"
    evaluation = run_cli("evaluate", finished, "--wandb.mode=disabled", out=runs / "new-evaluation")
    assert_same_verdicts(evaluation, finished)
    assert read_margins(evaluation) == pytest.approx(read_margins(finished), abs=1e-2, nan_ok=True)


@pytest.mark.parametrize("case", TRAINING_CASES)
def test_finished_run_exports_its_best_weights(case, runs, monkeypatch):
    finished = runs / case / "finished"
    # Without the ONNX extra the command writes only the weights, and takes seconds less.
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    exported_weights = torch.load(run_cli("export", finished, out=runs / "new-export") / "weights.pt")
    torch.testing.assert_close(exported_weights, read_run_weights(finished, "best.ckpt"), rtol=0, atol=0)


def test_finished_runs_compare(runs):
    comparison = run_cli("compare", *(runs / case / "finished" for case in TRAINING_CASES), out=runs / "comparison")
    assert len(read_csv_rows(comparison / "comparison.csv")) == len(TRAINING_CASES)


def test_stored_export_loads_as_its_run(runs):
    x = torch.rand(4, 1, 7, 7)
    assert torch.equal(load_network(runs / "export")(x), load_network(runs / "muon" / "finished")(x))


def test_stopped_evaluation_resumes_and_recomputes_its_certificates(runs):
    stopped = runs / "evaluation" / "stopped"
    # A margin that no certifier would compute would show that the stored certificates are used.
    (pending_path,) = stopped.rglob("0-0.pt")
    pending_result = torch.load(pending_path)
    pending_result["margins"][pending_result["margins"].argmax()] = 1234.0
    torch.save(pending_result, pending_path)
    with pytest.warns(UserWarning, match="certificates of certlight 0.3.0"):
        run_cli("evaluate", "weight-averaging/finished", "--wandb.mode=disabled", "--threat.eps=0.05", out=stopped)
    assert 1234.0 not in read_margins(stopped)
    assert_same_verdicts(stopped, runs / "evaluation" / "finished")


def test_stopped_sweep_resumes_to_uninterrupted_result(runs, data_directory, monkeypatch):
    start_process = subprocess.Popen

    def run_trial_in_process(command, **options):
        """Save the seconds that each trial's own process would spend on imports."""
        if command[:3] != [sys.executable, "-m", "certlight"]:
            return start_process(command, **options)
        main(command[3:])
        return SimpleNamespace(wait=lambda: 0)

    monkeypatch.setattr(subprocess, "Popen", run_trial_in_process)
    finished = runs / "sweep" / "finished"
    source_argument = f"--data.source={data_directory / 'split.npz'}"
    stopped = run_cli("sweep", "sweep/sweep.yaml", source_argument, out=runs / "sweep" / "stopped")
    trials = json.loads((stopped / "sweep.json").read_text())["trials"]
    assert trials == json.loads((finished / "sweep.json").read_text())["trials"]
    assert (stopped / "best.yaml").read_text() == (finished / "best.yaml").read_text()
    assert_same_weights(stopped / "trial-002-seed-0", finished / "trial-002-seed-0", "last.ckpt")
    assert_same_verdicts(stopped / "trial-002-seed-0" / "test", finished / "trial-002-seed-0" / "test")
