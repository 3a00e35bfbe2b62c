"""Resuming an evaluation whose stored results are damaged or stale, and evaluating non-consecutive samples."""

import csv
import signal
from dataclasses import replace

import pytest
import torch
from torch import nn

from certlight.evaluation import EvaluationResult, Evaluator
from certlight.trainers.commands.export_vnncomp import BenchmarkExport
from certlight.trainers.evaluation.pending_results import EvaluationInputs, PendingResults, open_pending_results
from certlight.trainers.runtime.context import RunContext
from tests.helpers.cli import read_results_file, run_cli, run_cli_expecting_error

INPUTS = EvaluationInputs("weights", "data", (4, None), torch.arange(4), torch.arange(2), {}, [])


def build_result(indices):
    zeros = torch.zeros(len(indices), dtype=torch.long)
    return EvaluationResult(torch.tensor(indices), zeros, zeros, zeros, zeros.float())


def read_verdicts(directory):
    with (directory / "samples.csv").open() as file:
        return {int(row["index"]): row["verdict"] for row in csv.DictReader(file)}


def test_evaluation_repeats_only_a_truncated_batch(finished_run, tmp_path, monkeypatch, capsys):
    evaluate_batch = Evaluator.evaluate_batch
    first_indices = []

    def signal_during_second_batch(self, x, y, indices):
        first_indices.append(int(indices[0]))
        if len(first_indices) == 2:
            signal.raise_signal(signal.SIGTERM)
        return evaluate_batch(self, x, y, indices)

    monkeypatch.setattr(Evaluator, "evaluate_batch", signal_during_second_batch)
    command = ["evaluate", finished_run, "--evaluation.curve=[]", "--wandb.mode=disabled"]
    assert "Stopped" in run_cli_expecting_error(capsys, *command, f"--out={tmp_path}")
    (path,) = tmp_path.glob("evaluation-in-progress/*/0-0.pt")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.warns(match="0-0.pt is truncated or unreadable.* 40 samples from index 0 to 39"):
        run_cli(*command, out=tmp_path)
    assert first_indices == [0, 40, 0, 80]
    assert read_verdicts(tmp_path) == read_verdicts(finished_run)


@pytest.mark.parametrize(
    "damage_file",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"text"),
        lambda path: torch.save([1, 2], path),
        lambda path: torch.save({"indices": torch.tensor([7])}, path),
        lambda path: torch.save(build_result([7]).to_dict() | {"codes": torch.zeros(2)}, path),
        lambda path: torch.save(build_result([8]).to_dict(), path),
    ],
    ids=["empty", "text", "list", "missing keys", "unequal columns", "other sample"],
)
def test_pending_results_skip_a_damaged_search(damage_file, tmp_path):
    pending = PendingResults(tmp_path)
    pending.save_search_result(0, build_result([3]))
    damage_file(tmp_path / "search-0-7.pt")
    with pytest.warns(match="Sample 7 is searched again"):
        assert list(pending.load_search_results(0, [3, 5, 7])) == [3]


def test_pending_results_skip_a_batch_of_other_samples(tmp_path):
    pending = PendingResults(tmp_path)
    pending.save_batch_result(0, build_result([0, 1, 2]))
    with pytest.warns(match="other samples"):
        assert pending.load_batch_result(0, torch.tensor([0, 5, 9]), attack_names=[]) is None


def test_pending_key_covers_every_input():
    source = nn.Linear(2, 2)
    variants = [
        INPUTS,
        replace(INPUTS, weights_hash="other"),
        replace(INPUTS, data_fingerprint="other"),
        replace(INPUTS, indices=torch.tensor([0, 1, 2, 4])),
        replace(INPUTS, attacked_indices=torch.tensor([0, 2])),
        replace(INPUTS, examples={0: torch.zeros(2)}),
        replace(INPUTS, examples={1: torch.zeros(2)}),
        replace(INPUTS, examples={0: torch.ones(2)}),
        replace(INPUTS, examples={0: torch.full((2,), 2.0).to_sparse()}),
        replace(INPUTS, sources=[source]),
        replace(INPUTS, sources=[nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))]),
    ]
    keys = {inputs.compute_key() for inputs in variants}
    assert len(keys) == len(variants)
    assert replace(INPUTS, sources=[source]).compute_key() in keys
    source.bias.data += 1
    assert replace(INPUTS, sources=[source]).compute_key() not in keys


@pytest.mark.parametrize("key", INPUTS.compute_format1_keys(), ids=["in memory", "streamed"])
def test_format1_results_are_reused_unless_examples_are_imported(key, tmp_path):
    format1_directory = tmp_path / "evaluation-in-progress" / key
    PendingResults(format1_directory).save_search_result(0, build_result([3]))
    with pytest.warns(match="starts from the first sample"):
        pending = open_pending_results(tmp_path, replace(INPUTS, examples={0: torch.zeros(2)}))
    assert pending.load_search_results(0, [3]) == {}
    assert list(open_pending_results(tmp_path, INPUTS).load_search_results(0, [3])) == [3]


def test_non_consecutive_samples_are_evaluated_refined_and_exported(finished_run, tmp_path, monkeypatch):
    selections = {None: torch.arange(1, 101), 50: torch.arange(1, 101, 2), 25: torch.arange(3, 101, 4)}
    command = ["evaluate", finished_run, "--wandb.mode=disabled", "--evaluation.curve=[]", "--threat.eps=0.05"]
    command += ["--evaluation.attacks=[]"]
    expected = read_verdicts(run_cli(*command, "--evaluation.certifiers=[ibp]", out=tmp_path / "all"))
    monkeypatch.setattr(RunContext, "select_indices", lambda self, split, count: selections[count])
    subset_arguments = ["--evaluation.samples=50", "--evaluation.attack_samples=25", "--evaluation.certifiers=[ibp]"]
    subset = run_cli(*command, *subset_arguments, out=tmp_path / "subset")
    assert read_verdicts(subset) == {index: expected[index] for index in selections[50].tolist()}

    undecided_indices = [index for index in selections[25].tolist() if expected[index] == "undecided"]
    export = BenchmarkExport(finished_run, ["--threat.eps=0.05", f"--evaluation.earlier={subset}"], tmp_path / "export")
    export.write_properties(undecided_only=True, timeout=1)
    assert sorted(int(path.stem) for path in (tmp_path / "export").rglob("*.vnnlib")) == undecided_indices

    refined_index = undecided_indices[-1]
    refine_arguments = [f"--evaluation.earlier={subset}", f"--evaluation.refine=[{refined_index}]"]
    refined = run_cli(*command, *refine_arguments, out=tmp_path / "refined")
    assert [entry["samples"] for entry in read_results_file(refined)["threats"]] == [50, 25]
    assert [index for index, verdict in read_verdicts(refined).items() if verdict != expected[index]] == [refined_index]
