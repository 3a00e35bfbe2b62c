"""The adversarial objectives and GCE, against their formulas and through the command line."""

import csv
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from certlight import Linf
from certlight.attacks import FGSM
from certlight.modules import AdversarialTraining, EnsembleTraining, TRADESTraining
from certlight.networks import cnn, mlp
from tests.helpers.cli import (
    assert_same_run,
    read_first_result,
    read_run_weights,
    run_cli,
    run_cli_expecting_error,
    start_job,
    wait_for_job,
)

THREAT = Linf(0.1)
ENSEMBLE = ["--objective.name=ensemble", "--objective.sources=[mlp]", "--objective.source_epochs=2"]


@pytest.fixture
def batch():
    return torch.rand(8, 1, 8, 8), torch.arange(8) % 3


def test_single_step_training_equals_loss_on_fgsm_examples(batch):
    x, y = batch
    network = mlp((1, 8, 8), 3)
    objective = AdversarialTraining(network, THREAT, steps=1, step_size=1, random_start=False, clean_weight=0.25)
    x_adv = FGSM()(network, x, y, THREAT)
    expected = 0.25 * F.cross_entropy(network(x), y) + 0.75 * F.cross_entropy(network(x_adv), y)
    torch.testing.assert_close(objective.compute_step_metrics(0.5, batch)["loss"], expected)


def test_trades_adds_the_divergence_that_its_attack_maximizes(batch):
    x, y = batch
    network = mlp((1, 8, 8), 3)
    objective = TRADESTraining(network, THREAT, beta=3)

    def compute_divergence(examples):
        return F.kl_div(network(examples).log_softmax(1), network(x).softmax(1), reduction="batchmean")

    attack_divergence = compute_divergence(objective.generate_examples(x, y, None, objective.schedule(0.5)))
    assert attack_divergence > 20 * compute_divergence(THREAT.sample(x, torch.rand_like(x)))
    expected = F.cross_entropy(network(x), y) + 3 * attack_divergence
    torch.testing.assert_close(objective.compute_step_metrics(0.5, batch)["loss"], expected)


@pytest.mark.parametrize("objective_class", [AdversarialTraining, TRADESTraining])
def test_training_attack_changes_neither_running_statistics_nor_gradients(objective_class, batch):
    network = cnn((1, 8, 8), 3)
    clean_mean = network[0](batch[0]).mean((0, 2, 3))
    objective_class(network, THREAT).compute_step_metrics(0.5, batch)
    assert network[1].num_batches_tracked == 1
    torch.testing.assert_close(network[1].running_mean, 0.1 * clean_mean)
    assert all(parameter.grad is None for parameter in network.parameters())


def test_ensemble_training_draws_each_source_and_keeps_them_frozen():
    objective = EnsembleTraining(mlp((4,), 3), THREAT)
    sources = [mlp((4,), 3), mlp((4,), 3)]
    objective.set_source_networks(sources)
    objective.train()
    selected = [objective.select_source(objective.schedule(step / 300)["attack_seed"]) for step in range(300)]
    assert all(70 < selected.count(network) < 130 for network in (objective.network, *sources))
    assert not sources[0].training
    assert len(objective.state_dict()) == len(objective.network.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        "adversarial --objective.ramp=0.3",
        "adversarial --objective.steps=1 --objective.loss=gce --trainer.precision=bf16-mixed",
        "adversarial --threat.kind=l2 --threat.eps=0.2 --objective.predicted_labels=true",
        "trades --objective.beta=1",
        "gce",
        "gce --objective.form=complement",
    ],
)
def test_objective_reaches_robust_accuracy(options, quick, tmp_path):
    name, *arguments = options.split()
    run_cli(*quick, f"--objective.name={name}", *arguments, "--trainer.max_epochs=5", out=tmp_path)
    result = read_first_result(tmp_path)
    assert result["clean"] > result["attacked"] > 0.35


def test_gce_rejects_two_classes_before_training(quick, small_data, tmp_path, capsys):
    arrays = {key: value for key, value in np.load(small_data).items() if key != "classes"}
    binary_arrays = {key: value % 2 if key.startswith("y") else value for key, value in arrays.items()}
    np.savez(tmp_path / "binary.npz", **binary_arrays)
    options = ["--objective.name=gce", f"--data.source={tmp_path / 'binary.npz'}", f"--out={tmp_path / 'run'}"]
    assert "3 or more classes" in run_cli_expecting_error(capsys, *quick, *options)
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_ensemble_training_resumes_exactly_and_only_with_the_same_sources(
    quick, finished_run, tmp_path, monkeypatch, capsys
):
    source = shutil.copytree(finished_run, tmp_path / "source")
    arguments = [*quick, *ENSEMBLE, f"--objective.sources=[mlp, {source}]"]
    arguments.append("--trainer.callbacks=[{class_path: tests.helpers.user_code.SignalInjector}]")
    uninterrupted_run = run_cli(*arguments, out=tmp_path / "uninterrupted")
    resumed_run = tmp_path / "resumed"
    monkeypatch.setenv("INJECTED_SIGNAL", "SIGTERM 8 0")
    assert "Stopped" in run_cli_expecting_error(capsys, *arguments, f"--out={resumed_run}")
    shutil.copy(uninterrupted_run / "best.ckpt", source)
    assert "objective.sources" in run_cli_expecting_error(capsys, *arguments, f"--out={resumed_run}")
    shutil.copy(finished_run / "best.ckpt", source)
    assert_same_run(uninterrupted_run, run_cli(*arguments, out=resumed_run))


def test_ensemble_training_on_two_ranks_equals_one_rank(quick, tmp_path):
    arguments = [*quick, *ENSEMBLE, "--objective.steps=2", "--optimizer.name=sgd", "--trainer.precision=64-true"]
    wait_for_job(start_job(*arguments, "--trainer.devices=2", f"--out={tmp_path / 'two'}"))
    expected = read_run_weights(run_cli(*arguments, out=tmp_path / "one"))
    torch.testing.assert_close(read_run_weights(tmp_path / "two"), expected, rtol=0, atol=1e-8)


def test_compiled_adversarial_loss_equals_eager_loss_without_recompiling(batch, monkeypatch):
    objective = AdversarialTraining(cnn((1, 8, 8), 3), THREAT, steps=2, ramp=1)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))

    def compute_losses():
        return [objective.compute_step_metrics(step / 12, batch)["loss"] for step in range(1, 12)]

    expected = compute_losses()
    objective.compile_loss()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        torch.testing.assert_close(compute_losses(), expected)


def test_transfer_matrix_matches_the_results_of_each_run(quick, finished_run, tmp_path):
    standard = run_cli(*quick, "--objective.name=standard", "--evaluation.attacks=[fgsm]", out=tmp_path / "standard")
    robust = shutil.copytree(finished_run, tmp_path / "robust")
    attacks = ["--attacks", "fgsm", "{name: dim, steps: 3}"]
    sources = ["--sources", standard, f"{standard}+{robust}"]
    run_cli("compare", standard, robust, "--transfer", *attacks, *sources, out=tmp_path)
    with (tmp_path / "transfer.csv").open() as file:
        rows = {(row["source"], row["attack"], row["target"]): row for row in csv.DictReader(file)}
    assert len(rows) == 10
    assert float(rows["none", "clean", "robust"]["accuracy"]) == read_first_result(robust)["clean"]
    assert float(rows["standard", "fgsm", "standard"]["accuracy"]) == read_first_result(standard)["attacked"]
    assert rows["standard", "dim-3", "robust"]["white_box"] == "False"
    assert rows["standard+robust", "dim-3", "robust"]["white_box"] == "True"
    assert (tmp_path / "transfer.png").read_bytes().startswith(b"\x89PNG")
