"""The `sweep` command. Its trials run in the test's own process."""

import shutil

import numpy as np
import pytest

from certlight.trainers.cli import main
from certlight.trainers.sweeps import launcher
from tests.helpers.cli import read_first_result, read_results_file, run_cli, run_cli_expecting_error
from tests.helpers.stored_results import read_csv_rows


@pytest.fixture(autouse=True)
def skip_report_plots(monkeypatch):
    monkeypatch.setattr("certlight.trainers.reporting.plots.to_svg_uri", lambda figure: "")


def write_sweep_file(directory, search):
    path = directory / "sweep.yaml"
    path.write_text(f"config: ibp.yaml\n{search}")
    return path


def launch_in_process(arguments, sweep_directory):
    main(arguments)
    return True


@pytest.mark.parametrize(
    "search",
    [
        "parameters:\n  optimizer.lr: [1e-6, 0.02, 0.01]",
        "method: optuna\ntrials: 3\nparameters:\n  optimizer.lr: {min: 1e-4, max: 0.03, log: true}",
    ],
    ids=["grid", "optuna"],
)
def test_sweep_resumes_and_evaluates_only_best_trial_on_test_split(search, quick, tmp_path, monkeypatch):
    commands = []

    def interrupt_second_command(arguments, sweep_directory):
        commands.append(arguments)
        if len(commands) == 2:
            raise KeyboardInterrupt
        return launch_in_process(arguments, sweep_directory)

    monkeypatch.setattr(launcher, "launch_command", interrupt_second_command)
    arguments = ["sweep", write_sweep_file(tmp_path, search), *quick]
    sweep_directory = tmp_path / "out"
    with pytest.raises(SystemExit, match="130"):
        run_cli(*arguments, out=sweep_directory)
    run_cli(*arguments, out=sweep_directory)

    # After the interruption: the check of trial 1, trials 2 and 3, and the test evaluation.
    assert len(commands) == 6
    assert [argument for argument in commands[3] if "split_version" not in argument] == commands[1]
    trials = sorted(sweep_directory.glob("trial-*"))
    assert [read_results_file(trial)["split"] for trial in trials] == ["validation"] * 3
    assert len(read_csv_rows(sweep_directory / "comparison.csv")) == 3
    best_trial = max(trials, key=lambda trial: read_first_result(trial)["certified"])
    assert list(sweep_directory.glob("*/test")) == [best_trial / "test"]
    assert read_results_file(best_trial / "test")["split"] == "test"


def test_sweep_rejects_changed_data_and_settings_when_repeated(quick, small_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(launcher, "launch_command", launch_in_process)
    data_path = shutil.copy(small_data, tmp_path / "data.npz")
    sweep_file = write_sweep_file(tmp_path, "parameters:\n  optimizer.lr: [0.02]")
    arguments = ["sweep", sweep_file, *quick, f"--data.source={data_path}", "--trainer.max_epochs=1"]
    output_argument = f"--out={run_cli(*arguments, out=tmp_path / 'out')}"
    assert "differs in threat.eps" in run_cli_expecting_error(capsys, *arguments, "--threat.eps=0.01", output_argument)
    arrays = dict(np.load(data_path))
    np.savez(data_path, **(arrays | {"y_train": np.roll(arrays["y_train"], 1)}))
    assert "changed" in run_cli_expecting_error(capsys, *arguments, output_argument)


@pytest.mark.parametrize(
    ("search", "expected_text"),
    [
        ("parameters:\n  optimizer.name: [adam, adamm]", "adamm"),
        ("parameters:\n  optimizer.lr: {min: 0.1, max: 1}", "with method optuna; got {"),
        ("parameters:\n  seed: [0, 1]", "the sweep sets it"),
        ("seeds: 3\nparameters: {}", "got 3"),
        ("metrc: clean\nparameters: {}", "Did you mean 'metric'"),
    ],
)
def test_sweep_rejects_invalid_file_before_training(search, expected_text, tmp_path, capsys):
    sweep_file = write_sweep_file(tmp_path, search)
    assert expected_text in run_cli_expecting_error(capsys, "sweep", sweep_file, f"--out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()
