"""Settings that would give a misleading model or result, in new jobs and in stored runs."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from certlight import L2, Joint, Linf, Patch, evaluate
from certlight.attacks import IFGSM, PGD, JointPGD, PatchPGD
from certlight.defenses import GaussianSmoothing
from certlight.errors import InputError, TrainingDivergedError
from certlight.modules import OBJECTIVES, AdversarialTraining, IBPTraining, Objective, OptimizerSettings
from certlight.trainers.config.yaml_io import read_yaml
from certlight.trainers.runtime import pipeline
from tests.helpers.cli import ROOT, read_first_result, run_cli, run_cli_expecting_error

GAUSSIAN = ["--network.defense=gaussian", "--network.defense_args={sigma: 0.12, draws: 100, prediction_draws: 20}"]
SHORT_RUN = ["--threat.kind=l2", "--trainer.max_epochs=1", "--evaluation.samples=4", "--trainer.limit_val_batches=0"]


def fit_objective(objective, step_count=1):
    samples = [(torch.rand(8), index % 2) for index in range(4)]
    trainer = pl.Trainer(
        accelerator="cpu", max_steps=step_count, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(objective, DataLoader(samples, batch_size=4))


@contextmanager
def skip_validation():
    """Disable the checks, to write a run like one from a release that did not have them."""
    with patch.object(pipeline, "validate_job"), patch.object(Objective, "on_fit_start"):
        yield


@pytest.mark.parametrize("name", ["adversarial", "trades", "sabr", "mtl_ibp", "taps"])
def test_objective_rejects_a_step_size_in_input_units(name):
    objective = OBJECTIVES[name](nn.Linear(8, 2), Linf(8 / 255), steps=10, step_size=2 / 255)
    with pytest.raises(InputError, match=r"set objective.step_size to 0\.25\."):
        objective.validate_settings()


def test_recipes_with_a_step_size_reach_their_radius():
    sections = [read_yaml(path)["objective"] for path in (ROOT / "configs").rglob("*.yaml")]
    covered_fractions = [section["steps"] * section["step_size"] for section in sections if "step_size" in section]
    assert min(covered_fractions) >= 1


def test_fit_rejects_an_attack_that_cannot_reach_the_radius():
    with pytest.raises(InputError, match="1/2 or more"):
        fit_objective(AdversarialTraining(nn.Linear(8, 2), Linf(0.1), steps=2, step_size=0.01))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--objective.name=adversarial", "--objective.step_size=2/255"], "fraction of the radius"),
        (["--objective.name=adversarial", *GAUSSIAN], "Gaussian noise"),
        (["--network.defense=smoothing", "--network.defense_args.encoding=zeros"], "ablated images"),
        (["--objective.name=defense", *GAUSSIAN, "--threat.kind=l2", "--threat.eps=0.5"], "at most 0.18"),
        (["--objective.name=defense", *GAUSSIAN, "--threat.eps=0.05"], "needs 0.5"),
    ],
    ids=["step-size", "gaussian", "ablation", "l2-radius", "linf-radius"],
)
def test_train_rejects_a_misleading_setting_before_it_starts(arguments, expected, quick, tmp_path, capsys):
    assert expected in run_cli_expecting_error(capsys, *quick, *arguments, f"--out={tmp_path}")
    assert not (tmp_path / "config.yaml").exists()


def test_stored_run_with_misleading_settings_resumes_and_evaluates(quick, tmp_path, capsys):
    arguments = [*quick, *SHORT_RUN, *GAUSSIAN, "--threat.eps=0.5", "--objective.name=adversarial"]
    arguments += ["--objective.steps=2", "--objective.step_size=2/255"]
    with skip_validation():
        stored = run_cli(*arguments, out=tmp_path / "stored")
    (stored / "results.json").unlink()
    with pytest.warns(UserWarning, match="step_size"):
        run_cli(*arguments, out=stored)
    with pytest.warns(UserWarning, match="at most"):
        evaluation = run_cli("evaluate", stored, "--wandb.mode=disabled", out=tmp_path / "again")
    assert read_first_result(evaluation)["certified"] == 0
    assert "at most" in run_cli_expecting_error(
        capsys, "evaluate", stored, "--threat.eps=0.6", f"--out={tmp_path / 'wider'}"
    )


def test_radius_curve_extends_beyond_the_smoothing_limit(quick, tmp_path):
    arguments = [*SHORT_RUN, *GAUSSIAN, "--objective.name=defense", "--threat.eps=0.1", "--evaluation.curve=[4]"]
    assert read_first_result(run_cli(*quick, *arguments, out=tmp_path))["curve"]["points"][0]["certified"] == 0


def test_evaluate_rejects_exactly_the_radii_that_smoothing_cannot_certify():
    network = nn.Linear(4, 2)
    network.bias.data[0] = 50
    defense = GaussianSmoothing(network, sigma=0.12, draws=1000)
    batches = [(torch.rand(2, 4), torch.tensor([0, 0]))]
    assert evaluate(defense, batches, L2(0.295), attacks=[]).certified == 1
    with pytest.raises(InputError, match=r"at most 0\.2956"):
        evaluate(defense, batches, L2(0.296), attacks=[])


def test_evaluate_repeats_an_attack_that_cannot_reach_the_radius():
    network = nn.Linear(8, 3)
    x = torch.rand(20, 8)
    batches = [(x, network(x).argmax(1))]
    expected = evaluate(network, batches, Linf(0.3), attacks=[IFGSM()]).attacked
    result = evaluate(network, batches, Linf(0.3), attacks=[IFGSM(step_size=1e-4)])
    assert result.attacked == expected
    assert [attack["step_size"] for attack in result.attacks] == [1e-4, None]
    assert "cannot reach the radius" in result.notes[0]


@pytest.mark.parametrize(
    ("attack_class", "threat", "min_step_size"),
    [(PGD, Linf(8 / 255), 2 / 255), (JointPGD, Joint(0.1, 0.01), 0.25), (PatchPGD, Patch(2), 0.25)],
)
def test_can_reach_radius_uses_the_units_of_each_attack(attack_class, threat, min_step_size):
    assert attack_class(steps=4, step_size=min_step_size).can_reach_radius(threat)
    assert not attack_class(steps=3, step_size=min_step_size).can_reach_radius(threat)


def test_divergence_error_names_overflowing_bounds():
    layers = [layer for _ in range(60) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    objective = IBPTraining(nn.Sequential(nn.Linear(8, 32), *layers, nn.Linear(32, 2)), Linf(0.1), ramp=0)
    with pytest.raises(TrainingDivergedError, match=r"interval bounds overflowed.*62 dense"):
        fit_objective(objective, step_count=2)


def test_divergence_error_names_the_learning_rate_if_weights_diverge():
    network = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(TrainingDivergedError, match=r"Lower optimizer\.lr"):
        fit_objective(IBPTraining(network, Linf(0.1), OptimizerSettings("sgd", lr=1e30)), step_count=4)
