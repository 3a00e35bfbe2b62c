"""The `compare` command, with and without `--transfer`."""

import json
import shutil
import statistics

import pytest

from certlight.trainers.reporting.trade_off_plot import compute_pareto_front
from certlight.trainers.reporting.transfer_matrix import TransferMatrix, TransferRow, find_masking_warnings
from tests.helpers.cli import read_first_result, read_results_file, run_cli, run_cli_expecting_error
from tests.helpers.stored_results import read_csv_rows, write_run


def test_compare_pools_runs_that_differ_only_in_seed(quick, finished_run, tmp_path, capsys):
    arguments = [*quick, "--evaluation.curve=[0.5, 1, 2]"]
    seed_runs = [finished_run, run_cli(*arguments, "--seed=1", out=tmp_path / "seed-1")]
    other_run = run_cli(*quick, "--optimizer.lr=0.01", out=tmp_path / "lower-lr")
    run_cli("compare", *seed_runs, other_run, out=tmp_path)
    pooled_row, single_row = read_csv_rows(tmp_path / "comparison.csv")
    clean_accuracies = [read_first_result(run)["clean"] for run in seed_runs]
    assert float(pooled_row["clean"]) == statistics.fmean(clean_accuracies)
    assert float(pooled_row["clean_std"]) == statistics.stdev(clean_accuracies)
    assert pooled_row["seeds"] == "2"
    assert single_row["seeds"] == "1"
    assert single_row["optimizer.lr"] == "0.01"
    assert single_row["clean_std"] == ""
    assert "±" in capsys.readouterr().out
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_compare_rejects_unfinished_run(finished_run, tmp_path, capsys):
    assert "not a finished run" in run_cli_expecting_error(capsys, "compare", finished_run, tmp_path)


def test_compare_rejects_newer_format(finished_run, tmp_path, capsys):
    run_directory = shutil.copytree(finished_run, tmp_path / "newer")
    (run_directory / "results.json").write_text(json.dumps(read_results_file(run_directory) | {"format": 99}))
    assert "Upgrade" in run_cli_expecting_error(capsys, "compare", run_directory)


@pytest.mark.parametrize("option", ["--sources=other", "--attacks=pgd", "--fusion=loss", "--threat.eps=0.1"])
def test_compare_rejects_transfer_options_without_transfer(option, tmp_path, capsys):
    assert "--transfer" in run_cli_expecting_error(capsys, "compare", tmp_path, option)


def test_compare_needs_no_code_of_outside_classes(tmp_path):
    config_sections = {
        "objective": {"name": "absent.py:Objective", "target_metric": "attacked"},
        "threat": {"kind": "absent.py:L4", "eps": 0.5},
    }
    attack = {"name": "absent.py:Attack", "steps": None, "targets": "all", "restarts": 2}
    run_directory = write_run(tmp_path / "run", config_sections, threat={"kind": "l4", "eps": 0.5}, attacks=[attack])
    (row,) = read_csv_rows(run_cli("compare", run_directory, out=tmp_path) / "comparison.csv")
    assert row["threat"] == "l4 0.5"
    assert row["attacks"] == "absent.py:Attack (2 restarts)"


def test_compute_pareto_front_drops_dominated_points():
    assert compute_pareto_front([(1, 5), (2, 5), (3, 1), (2, 2), (4, 3), (4, 0)]) == [(2, 5), (4, 3)]


def test_transfer_reports_each_source_attack_and_target(finished_run, tmp_path, capsys):
    first, second = (shutil.copytree(finished_run, tmp_path / name) for name in ("a", "b"))
    options = ["--sources", first, f"{first}+{second}", "--attacks", "fgsm", "{name: pgd, steps: 2}"]
    run_cli("compare", first, second, "--transfer", *options, out=tmp_path)
    rows = read_csv_rows(tmp_path / "transfer.csv")
    assert [(row["source"], row["attack"], row["white_box"]) for row in rows if row["target"] == "b"] == [
        ("none", "clean", "False"),
        ("a", "fgsm", "False"),
        ("a", "pgd-2", "False"),
        ("a+b", "fgsm", "True"),
        ("a+b", "pgd-2", "True"),
    ]
    clean_accuracy = read_first_result(finished_run)["clean"]
    assert float(rows[0]["accuracy"]) == clean_accuracy
    assert all(float(row["accuracy"]) < clean_accuracy for row in rows[2:])
    assert "preprocessing" in capsys.readouterr().out


@pytest.mark.parametrize(("black_box_accuracy", "expected_count"), [(0.3, 1), (0.6, 0)])
def test_find_masking_warnings_flags_stronger_transferred_examples(black_box_accuracy, expected_count):
    rows = [
        TransferRow("none", "clean", [0.9], [False]),
        TransferRow("a", "fgsm", [0.5], [True]),
        TransferRow("b", "fgsm", [black_box_accuracy], [False]),
    ]
    assert len(find_masking_warnings(TransferMatrix(["a"], rows, "linf 0.1", "test", 100))) == expected_count
