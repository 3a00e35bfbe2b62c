"""The search under a budget, refining a finished evaluation, and exchanging files with other verifiers."""

import csv
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from vnnlib.compat import read_vnnlib_simple

from certlight import Linf, load_network
from certlight.attacks import PGD
from certlight.errors import InputError
from certlight.evaluation import Evaluator
from certlight.vnnlib import read_examples
from tests.helpers.cli import (
    read_first_result,
    read_results_file,
    run_cli,
    run_cli_expecting_error,
    start_job,
    wait_for_job,
)
from tests.helpers.stored_run_data import write_stored_run_data

EPS = 0.06
SEARCH_ARGUMENTS = ["--evaluation.certifiers=[branch-and-bound]", "--wandb.mode=disabled"]
REFINE_ARGUMENTS = [*SEARCH_ARGUMENTS, "--evaluation.refine=undecided"]


def read_verdicts(directory):
    with (directory / "samples.csv").open() as file:
        return [row["verdict"] for row in csv.DictReader(file)]


def read_undecided_indices(directory):
    return [index for index, verdict in enumerate(read_verdicts(directory)) if verdict == "undecided"]


def read_stored_result(directory):
    return torch.load(directory / "evaluation.pt", weights_only=True)["results"][0]


@pytest.fixture(scope="module")
def ibp_run(quick, tmp_path_factory):
    """A run that was evaluated with IBP and no attack, so that many samples are undecided."""
    settings = ["--objective.name=mtl_ibp", f"--threat.eps={EPS}", "--evaluation.attacks=[]", "--evaluation.samples=30"]
    return run_cli(*quick, *settings, "--evaluation.certifiers=[ibp]", out=tmp_path_factory.mktemp("runs") / "ibp")


@pytest.fixture(scope="module")
def refined_run(ibp_run):
    return run_cli("evaluate", ibp_run, *REFINE_ARGUMENTS, out=ibp_run.parent / "refined")


@pytest.fixture(scope="module")
def samples(small_data):
    data = np.load(small_data)
    return torch.from_numpy(data["x_test"][:30, None]) / 255, torch.from_numpy(data["y_test"][:30]).long()


def test_refine_searches_only_undecided_samples(ibp_run, refined_run):
    undecided_indices = read_undecided_indices(ibp_run)
    assert len(undecided_indices) >= 4
    assert read_undecided_indices(refined_run) == []
    for previous_verdict, verdict in zip(read_verdicts(ibp_run), read_verdicts(refined_run), strict=True):
        assert previous_verdict in (verdict, "undecided")
    result = read_first_result(refined_run)
    assert result["stages"]["alpha-crown"]["samples"] == len(undecided_indices)
    assert result["stages"]["ibp"] == read_first_result(ibp_run)["stages"]["ibp"]
    assert result["certifiers"] == ["ibp", "branch-and-bound"]


def test_refine_keeps_margins_at_full_precision(ibp_run, tmp_path):
    first_index, *other_indices = read_undecided_indices(ibp_run)
    run_cli("evaluate", ibp_run, *SEARCH_ARGUMENTS, f"--evaluation.refine=[{first_index}]", out=tmp_path)
    expected = read_stored_result(ibp_run)["margins"][other_indices]
    assert any(float(np.float32(f"{margin:.6g}")) != margin for margin in expected.tolist())
    assert torch.equal(read_stored_result(tmp_path)["margins"][other_indices], expected)


def test_refine_accepts_a_list_of_indices_and_a_refined_evaluation(ibp_run, tmp_path):
    first_index, second_index, *other_indices = read_undecided_indices(ibp_run)
    command = ["evaluate", ibp_run, *SEARCH_ARGUMENTS]
    first_output = run_cli(*command, f"--evaluation.refine=[{first_index}]", out=tmp_path / "first")
    command += [f"--evaluation.refine=[{second_index}]", f"--evaluation.earlier={first_output}"]
    assert read_undecided_indices(run_cli(*command, out=tmp_path / "second")) == other_indices


def test_config_passes_options_to_a_certifier(ibp_run, tmp_path):
    certifiers = "--evaluation.certifiers=[ibp, {name: branch-and-bound, batch_size: 256, max_coefficients: 1}]"
    run_cli("evaluate", ibp_run, certifiers, "--wandb.mode=disabled", out=tmp_path)
    assert read_first_result(tmp_path)["certifiers"] == ["ibp", "branch-and-bound"]
    assert "branch-and-bound" not in read_first_result(tmp_path)["stages"]
    expected = [{"name": "branch-and-bound", "batch_size": 256, "max_coefficients": 1}]
    assert read_stored_result(tmp_path)["certifier_options"] == expected


@pytest.mark.parametrize(
    ("entry", "message"),
    [("{name: crown, steps: 3}", "steps"), ("{name: branch-and-bound, batch_size: 1}", "batch_size must be")],
)
def test_config_rejects_an_invalid_certifier_option(entry, message, quick, capsys):
    assert message in run_cli_expecting_error(capsys, *quick, f"--evaluation.certifiers=[{entry}]")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--threat.eps=0.01", "no results under"),
        ("--evaluation.split=validation", "evaluation.split"),
        ("--evaluation.earlier={finished_run}", "other weights"),
        ("--evaluation.refine=[30]", "no sample 30"),
    ],
)
def test_refine_rejects_another_evaluation(argument, message, ibp_run, finished_run, capsys, tmp_path):
    command = ["evaluate", ibp_run, *REFINE_ARGUMENTS, argument.format(finished_run=finished_run), f"--out={tmp_path}"]
    assert message in run_cli_expecting_error(capsys, *command)


def truncate_stored_result(directory, refined_run):
    path = directory / "evaluation.pt"
    path.write_bytes(path.read_bytes()[:100])


def replace_stored_result(directory, refined_run):
    shutil.copy(refined_run / "evaluation.pt", directory)


def edit_format1_samples(directory, refined_run):
    (directory / "evaluation.pt").unlink()
    path = directory / "samples.csv"
    path.write_text(path.read_text().replace("undecided", "certified", 1))


@pytest.mark.parametrize(
    ("damage_results", "message"),
    [(truncate_stored_result, "truncated"), (replace_stored_result, "replaced"), (edit_format1_samples, "edited")],
)
def test_refine_rejects_damaged_results(damage_results, message, ibp_run, refined_run, capsys, tmp_path):
    directory = shutil.copytree(ibp_run, tmp_path / "damaged")
    damage_results(directory, refined_run)
    assert message in run_cli_expecting_error(capsys, "evaluate", directory, *REFINE_ARGUMENTS)


def test_refine_migrates_the_results_of_a_format1_run(tmp_path):
    stored_directory = Path(__file__).with_name("stored") / "format-1-release-0.3.0"
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    write_stored_run_data(data_directory)
    run = shutil.copytree(stored_directory / "muon" / "finished", tmp_path / "run")
    config_path = run / "config.yaml"
    config_path.write_text(config_path.read_text().replace("STORED_DIRECTORY", data_directory.as_posix()))
    output_directory = run_cli("evaluate", run, *REFINE_ARGUMENTS, out=tmp_path / "refined")
    assert read_undecided_indices(output_directory) == []
    for previous_verdict, verdict in zip(read_verdicts(run), read_verdicts(output_directory), strict=True):
        assert previous_verdict in (verdict, "undecided")


def test_stopped_search_resumes_without_repeating_a_sample(ibp_run, refined_run, tmp_path, monkeypatch, capsys):
    verify_sample = Evaluator.verify_sample
    searched_indices = []

    def signal_during_second_search(self, x, y, index, timeout):
        searched_indices.append(int(index))
        if len(searched_indices) == 2:
            signal.raise_signal(signal.SIGTERM)
        return verify_sample(self, x, y, index, timeout)

    monkeypatch.setattr(Evaluator, "verify_sample", signal_during_second_search)
    command = ["evaluate", ibp_run, *REFINE_ARGUMENTS, "--evaluation.budget=200"]
    assert "Stopped" in run_cli_expecting_error(capsys, *command, f"--out={tmp_path}")
    assert read_verdicts(run_cli(*command, out=tmp_path)) == read_verdicts(refined_run)
    assert sorted(searched_indices) == read_undecided_indices(ibp_run)


def test_search_gives_equal_verdicts_on_two_ranks(ibp_run, refined_run, tmp_path):
    command = ["evaluate", ibp_run, *REFINE_ARGUMENTS, "--evaluation.budget=200", f"--out={tmp_path}"]
    wait_for_job(start_job(*command, "--trainer.devices=2", "--trainer.accelerator=cpu"))
    assert read_verdicts(tmp_path) == read_verdicts(refined_run)


def test_export_is_readable_by_onnxruntime_and_vnnlib(ibp_run, samples, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x, y = samples
    run_cli("export", ibp_run, out=tmp_path)
    logits = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"input": x.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(logits), load_network(ibp_run)(x), atol=1e-5, rtol=1e-5)
    undecided_indices = read_undecided_indices(ibp_run)
    instances = [line.split(",") for line in (tmp_path / "instances.csv").read_text().splitlines()]
    assert instances == [["model.onnx", f"properties/{index}.vnnlib", "300"] for index in undecided_indices]
    index = undecided_indices[0]
    ((input_bounds, specs),) = read_vnnlib_simple(tmp_path / instances[0][1], x[0].numel(), 10)
    assert input_bounds == torch.stack(Linf(EPS).get_input_bounds(x[index].flatten().double()), 1).tolist()
    constraints = sorted((matrix.argmax(), matrix.argmin(), limit.item()) for matrix, limit in specs)
    assert constraints == [(y[index], other_class, 0) for other_class in range(10) if other_class != y[index]]


@pytest.fixture(scope="module")
def adversarial_examples(ibp_run, samples):
    """An example for each sample, and the indices of the undecided samples whose example is misclassified."""
    x, y = samples
    network = load_network(ibp_run)
    x_adv = PGD(restarts=3)(network, x, y, Linf(EPS), seed=0)
    is_misclassified = network(x_adv).argmax(1) != y
    return x_adv, [index for index in read_undecided_indices(ibp_run) if is_misclassified[index]]


def test_refine_checks_imported_vnncomp_examples(ibp_run, refined_run, samples, adversarial_examples, tmp_path):
    x, _ = samples
    x_adv, (broken_index, *_) = adversarial_examples
    robust_index = read_verdicts(refined_run).index("certified")
    examples_directory = tmp_path / "examples"
    examples_directory.mkdir()
    for index, example in {broken_index: x_adv[broken_index], robust_index: 1 - x[robust_index]}.items():
        values = "\n".join(f" (X_{position} {value})" for position, value in enumerate(example.flatten().tolist()))
        (examples_directory / f"model_{index}.txt").write_text(f"sat\n({values}\n (Y_0 1.5))")
    (examples_directory / "model_29.counterexample").write_text("unsat\n")
    arguments = [
        "--wandb.mode=disabled",
        "--evaluation.refine=undecided",
        f"--evaluation.examples={examples_directory}",
    ]
    output_directory = run_cli("evaluate", ibp_run, *arguments, out=tmp_path / "merged")
    expected = read_verdicts(ibp_run)
    expected[broken_index] = "broken"
    assert read_verdicts(output_directory) == expected
    assert read_first_result(output_directory)["imported"] == {"examples": 2, "outside": 1}
    assert read_first_result(output_directory)["attacked"] is not None


def test_evaluation_counts_imported_npz_examples(ibp_run, adversarial_examples, tmp_path):
    x_adv, broken_indices = adversarial_examples
    path = tmp_path / "examples.npz"
    np.savez(path, indices=np.arange(30), x=x_adv.numpy())
    run_cli("evaluate", ibp_run, "--wandb.mode=disabled", f"--evaluation.examples={path}", out=tmp_path / "evaluation")
    assert read_first_result(tmp_path / "evaluation")["verdicts"]["broken"] == len(broken_indices)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((1, 4))}, "needs the arrays"),
        ({"indices": [0, 1], "x": np.zeros((1, 4))}, "for each row"),
        ({"indices": [0], "x": np.zeros((1, 4), np.uint8)}, "floating point"),
        ({"indices": [0, 0], "x": np.zeros((2, 4))}, "two examples"),
        ({"indices": [0], "x": np.full((1, 4), np.nan)}, "not finite"),
    ],
)
def test_read_examples_rejects_invalid_arrays(arrays, message, tmp_path):
    np.savez(tmp_path / "examples.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_examples(tmp_path / "examples.npz")


def read_certified_accuracies(directory):
    return [(entry["samples"], entry["certified"]) for entry in read_results_file(directory)["threats"]]


def test_refine_keeps_every_entry_and_rejects_changed_data(finished_run, small_data, tmp_path, capsys):
    data_path = shutil.copy(small_data, tmp_path / "data.npz")
    command = ["evaluate", finished_run, f"--data.source={data_path}", "--wandb.mode=disabled"]
    command += ["--evaluation.curve=[]", "--threat.eps=1e-6"]
    first_output = run_cli(*command, "--evaluation.attack_samples=5", out=tmp_path / "first")
    command += ["--evaluation.refine=undecided", f"--evaluation.earlier={first_output}"]
    refined_output = run_cli(*command, out=tmp_path / "refined")
    assert read_certified_accuracies(refined_output) == read_certified_accuracies(first_output)
    arrays = dict(np.load(data_path))
    np.savez(data_path, **arrays | {"x_test": 255 - arrays["x_test"]})
    assert "data has changed" in run_cli_expecting_error(capsys, *command, f"--out={tmp_path / 'changed'}")
