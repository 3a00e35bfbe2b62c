"""The `train` and `evaluate` commands, run through the command line."""

import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from certlight import Linf, evaluate, load_network
from certlight.trainers.cli import main
from certlight.trainers.runtime.run_directory import lock_directory
from certlight.utils.chunking import MemoryLimits, get_memory_limits, use_memory_limits
from tests.helpers.cli import (
    assert_same_run,
    read_csv_rows,
    read_first_result,
    read_results_file,
    read_run_weights,
    run_cli,
    run_cli_expecting_error,
)

# For tests that compare only the trained weights.
MINIMAL_EVALUATION = ["--evaluation.samples=1", "--evaluation.attacks=[]", "--evaluation.certifiers=[]"]


def read_file_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_train_writes_expected_files(finished_run):
    expected_names = {
        "config.yaml",
        "last.ckpt",
        "best.ckpt",
        "metrics.csv",
        "evaluation.pt",
        "results.json",
        "samples.csv",
        "report.html",
    }
    assert {path.name for path in finished_run.glob("[!.]*")} == expected_names


def test_results_describe_split_and_threat(finished_run):
    results = read_results_file(finished_run)
    assert results["format"] == 1
    assert results["split"] == "test"
    assert results["threats"][0]["threat"] == {"kind": "linf", "eps": 0.03}
    assert results["threats"][0]["samples"] == 101


def test_results_match_library_evaluation_of_best_checkpoint(finished_run, small_data):
    result = read_first_result(finished_run)
    assert 0.15 < result["certified"] <= result["attacked"] < result["clean"]
    with np.load(small_data) as arrays:
        x = torch.from_numpy(arrays["x_test"])[:, None] / 255
        y = torch.from_numpy(arrays["y_test"])
    expected = evaluate(load_network(finished_run), [(x, y)], Linf(0.03), attacks=[])
    assert result["clean"] == expected.clean
    assert result["certified"] == expected.certified


def test_results_match_per_sample_verdicts(finished_run):
    result = read_first_result(finished_run)
    certified_count = sum(row["verdict"] == "certified" for row in read_csv_rows(finished_run / "samples.csv"))
    assert result["verdicts"]["certified"] == certified_count
    assert result["intervals"]["certified"] == pytest.approx(binomtest(certified_count, 101).proportion_ci())


def test_best_checkpoint_maximizes_validation_accuracy(finished_run):
    validation_rows = [row for row in read_csv_rows(finished_run / "metrics.csv") if row["val/clean"]]
    assert len(validation_rows) == 3
    _, best_step = max((float(row["val/certified"]), int(row["step"])) for row in validation_rows)
    assert read_results_file(finished_run)["weights"]["step"] == best_step


def test_stored_config_reproduces_run(finished_run, tmp_path, capsys):
    assert_same_run(finished_run, run_cli("--config", finished_run / "config.yaml", out=tmp_path))
    output = capsys.readouterr().out
    assert "radius 0.0300" in output
    assert f"{read_first_result(tmp_path)['certified']:.2%}" in output


def test_train_without_out_creates_new_directory_per_run(quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        main([*quick, *MINIMAL_EVALUATION, f"--seed={seed}", "--trainer.max_epochs=1"])
    first_weights = read_run_weights(tmp_path / "runs" / "ibp-1")
    second_weights = read_run_weights(tmp_path / "runs" / "ibp-2")
    assert not torch.equal(first_weights["0.weight"], second_weights["0.weight"])


def test_train_rejects_different_experiment_in_existing_directory(finished_run, capsys):
    original_contents = read_file_contents(finished_run)
    arguments = ["--config", finished_run / "config.yaml", "--threat.eps=0.2", f"--out={finished_run}"]
    assert "threat.eps was 0.03 and is now 0.2" in run_cli_expecting_error(capsys, *arguments)
    assert read_file_contents(finished_run) == original_contents


def test_train_with_different_runtime_settings_leaves_finished_run_unchanged(finished_run):
    original_contents = read_file_contents(finished_run)
    run_cli("--config", finished_run / "config.yaml", "--data.root=other", "--wandb.project=other", out=finished_run)
    assert read_file_contents(finished_run) == original_contents


def test_train_rejects_locked_directory(quick, tmp_path, capsys):
    with lock_directory(tmp_path):
        assert "Another job" in run_cli_expecting_error(capsys, *quick, f"--out={tmp_path}")


def test_evaluate_uses_threat_override_and_writes_subdirectory(finished_run, tmp_path):
    copied_run = shutil.copytree(finished_run, tmp_path / "copy")
    overrides = ["--threat.eps=0", "--evaluation.threats=[{eps: 0.03}]", "--evaluation.samples=101"]
    main(["evaluate", str(copied_run), *overrides])
    zero_eps_result, training_eps_result = read_results_file(copied_run / "evaluation-1")["threats"]
    assert zero_eps_result["threat"]["eps"] == 0
    assert zero_eps_result["certified"] == zero_eps_result["attacked"] == zero_eps_result["clean"]
    assert training_eps_result["verdicts"] == read_first_result(finished_run)["verdicts"]
    assert read_results_file(copied_run) == read_results_file(finished_run)


@pytest.mark.parametrize(
    "options",
    [
        "--objective.name=standard",
        "--objective.kappa_start=1 --objective.kappa=0.5 --objective.warmup=0.1",
        "--optimizer.name=adamw --optimizer.schedule=cosine --data.crop=1 --data.flip=true",
        "--optimizer.name=radam --optimizer.schedule=step --optimizer.lr=0.1",
        "--trainer.precision=bf16-mixed",
        "--trainer.precision=bf16-mixed --optimizer.name=adam",
        "--trainer.accumulate_grad_batches=4 --trainer.max_epochs=8",
        "--trainer.max_steps=15 --trainer.val_check_interval=4",
        "--network.name=resnet --network.args='{widths: [4, 8], hidden: 16}' --trainer.max_epochs=10 --threat.eps=1e-4",
    ],
)
def test_training_options_reach_minimum_accuracy(options, quick, tmp_path):
    result = read_first_result(run_cli(*quick, *shlex.split(options), out=tmp_path))
    assert result["certified"] <= result["attacked"] <= result["clean"]
    assert result["clean"] > 0.25


def test_gradient_accumulation_equals_large_batch(quick, tmp_path):
    arguments = [*quick, *MINIMAL_EVALUATION, "--trainer.precision=64-true"]
    arguments += ["--network.args.batch_norm=false", "--objective.regulariser=0"]
    large_batch_run = run_cli(*arguments, out=tmp_path / "large_batch")
    accumulation = ["--data.batch_size=16", "--trainer.accumulate_grad_batches=2"]
    accumulated_run = run_cli(*arguments, *accumulation, out=tmp_path / "accumulated")
    torch.testing.assert_close(read_run_weights(accumulated_run), read_run_weights(large_batch_run))


def test_compiled_step_matches_eager_step(quick, tmp_path, monkeypatch):
    original_compile = torch.compile
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_full_graph(function, **options):
        return original_compile(function, backend=record_graph, fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", compile_full_graph)
    arguments = [*quick, *MINIMAL_EVALUATION, "--trainer.precision=64-true"]
    eager_run = run_cli(*arguments, "--trainer.compile=false", out=tmp_path / "eager")
    compiled_run = run_cli(*arguments, "--trainer.compile=true", out=tmp_path / "compiled")
    torch.testing.assert_close(read_run_weights(compiled_run), read_run_weights(eager_run))
    assert sum("conv2d" in graph.code for graph in graphs) == 2  # one graph during the eps ramp and one after it


def test_automatic_compilation_falls_back_to_eager_without_compiler(quick, tmp_path, monkeypatch):
    monkeypatch.setattr("certlight.trainers.runtime.performance._STEPS_TO_REPAY_COMPILING", {"cpu": 0})
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    torch._dynamo.reset()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.warns(match="without torch.compile"):
        assert read_first_result(run_cli(*quick, out=tmp_path / "run"))["certified"] > 0.15


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        (["--network.name=timm/convnext_atto", "--network.resize=32"], "no interval rule for .*layer_norm"),
        (["--threat.eps=-0.1"], "radius"),
        (["--threat.eps=.nan"], "radius"),
        (["--data.source=missing.npz"], "no file or directory 'missing.npz'"),
        (["--network.weights=missing.pt"], "no file .*missing.pt"),
        (["--data.classes=5", "--network.name=cnn8"], "Did you mean|out of range"),
        (["--trainer.precision=bf16-true"], "round perturbations away"),
        (["--trainer.accelerator=tpu"], "trainer settings"),
    ],
)
def test_invalid_settings_fail_before_creating_directory(
    options, expected_pattern, quick, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert re.search(expected_pattern, run_cli_expecting_error(capsys, *quick, *options))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("key", "corrupt_array", "expected_message"),
    [
        ("x_test", lambda x: x.astype("float32"), "must lie in [0, 1]"),
        ("x_train", lambda x: np.where(x == 200, np.nan, x / 255), "must lie in [0, 1]"),
        ("y_train", lambda y: y + 1, "label 10 is out of range"),
        ("y_test", lambda y: y.astype(int) - 1, "label -1 is out of range"),
        ("y_test", lambda y: y[1:], "one label for each"),
    ],
)
def test_invalid_data_fails_without_results(key, corrupt_array, expected_message, quick, small_data, tmp_path, capsys):
    arrays = dict(np.load(small_data))
    arrays[key] = corrupt_array(arrays[key])
    data_path = tmp_path / "invalid.npz"
    np.savez(data_path, **arrays)
    message = run_cli_expecting_error(capsys, *quick, f"--data.source={data_path}", f"--out={tmp_path / 'run'}")
    assert expected_message in message
    assert not (tmp_path / "run" / "results.json").exists()


def test_diverged_training_fails_without_results(quick, tmp_path, capsys):
    options = ["--optimizer.name=sgd", "--optimizer.lr=1e30", "--trainer.gradient_clip_val=null"]
    assert "not finite" in run_cli_expecting_error(capsys, *quick, *options, f"--out={tmp_path}")
    assert not (tmp_path / "results.json").exists()


def test_memory_limits_apply_to_the_job_and_change_no_verdict(finished_run, tmp_path):
    with use_memory_limits(MemoryLimits()):
        out = run_cli(
            "evaluate", finished_run, "--wandb.mode=disabled", "--memory.chunk_elements_cpu=500", out=tmp_path
        )
        assert get_memory_limits().chunk_elements_cpu == 500
    assert read_first_result(out)["verdicts"] == read_first_result(finished_run)["verdicts"]
