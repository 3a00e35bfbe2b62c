"""Objectives as ordinary LightningModules, in a Trainer and with a DataLoader that the user builds."""

import copy
import csv
import runpy
import sys
from unittest.mock import Mock

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import LearningRateMonitor
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from certlight import Linf, evaluate
from certlight.attacks import PGD
from certlight.errors import InputError
from certlight.modules import IBPTraining, OptimizerSettings, StandardTraining
from certlight.modules.initialization import has_default_initialization, has_updated_parameters
from certlight.networks import cnn, mlp, resnet
from tests.helpers.cli import ROOT

THREAT = Linf(0.1)
# Steps with this optimizer leave the weights as they were initialized, up to rounding.
FROZEN_OPTIMIZER = OptimizerSettings("sgd", lr=1e-20)
pytestmark = pytest.mark.filterwarnings("ignore:.*(smaller than the logging interval|have no `val_dataloader`)")


@pytest.fixture
def loader():
    """Four batches of 8 samples, in each of which the feature of its class is the largest."""
    y = torch.arange(32) % 4
    return DataLoader(TensorDataset(0.7 * F.one_hot(y, 64) + 0.2 * torch.rand(32, 64), y), batch_size=8)


@pytest.fixture
def network():
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))


def build_trainer(logger=False, **options):
    quiet_options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(accelerator="cpu", logger=logger, **quiet_options, **options)


def compute_interval_gain(layer):
    """Return the factor by which `layer` and a ReLU widen intervals. IBP initialization makes it 1."""
    return layer.weight.abs().sum(1).mean().item() / 2


def test_fit_applies_ibp_initialization_to_default_weights(network, loader):
    assert compute_interval_gain(network[0]) == pytest.approx(2, rel=0.1)
    build_trainer(max_steps=1).fit(IBPTraining(network, THREAT, FROZEN_OPTIMIZER), loader)
    assert compute_interval_gain(network[0]) == pytest.approx(1, rel=0.1)


def test_fit_keeps_trained_weights_and_warns(loader):
    network = mlp((64,), 4, [32])
    build_trainer(max_steps=1).fit(StandardTraining(network, THREAT), loader)
    trained_weights = copy.deepcopy(list(network.parameters()))
    with pytest.warns(UserWarning, match="skips IBP initialization.*init=False"):
        build_trainer(max_steps=1).fit(IBPTraining(network, THREAT, FROZEN_OPTIMIZER), loader)
    torch.testing.assert_close(list(network.parameters()), trained_weights)


@pytest.mark.parametrize("update", ["train", "load", "load after the constructor"])
def test_fit_keeps_updated_weights_that_resemble_the_default(update, loader):
    network = mlp((64,), 4, [32])
    state = mlp((64,), 4, [32]).state_dict()
    if update == "train":
        build_trainer(max_steps=1).fit(StandardTraining(network, THREAT, FROZEN_OPTIMIZER), loader)
    elif update == "load":
        network.load_state_dict(state)
    objective = IBPTraining(network, THREAT, FROZEN_OPTIMIZER)
    if update == "load after the constructor":
        network.load_state_dict(state)
    assert has_default_initialization(network)
    expected = copy.deepcopy(list(network.parameters()))
    with pytest.warns(UserWarning, match="skips IBP initialization"):
        build_trainer(max_steps=1).fit(objective, loader)
    torch.testing.assert_close(list(network.parameters()), expected)


def test_fit_traces_again_when_the_input_shape_changes():
    network = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    batches = [(torch.rand(2, 1, size, size), torch.arange(2)) for size in (2, 3)]
    objective = IBPTraining(network, THREAT)
    build_trainer(max_epochs=1).fit(objective, DataLoader(batches, batch_size=None))
    assert objective.get_graph().shapes[0] == (1, 3, 3)


@pytest.mark.filterwarnings("error:.*IBP initialization")
def test_fit_with_init_false_keeps_default_weights(network, loader):
    initial_weights = copy.deepcopy(list(network.parameters()))
    build_trainer(max_steps=1).fit(IBPTraining(network, THREAT, FROZEN_OPTIMIZER, init=False), loader)
    torch.testing.assert_close(list(network.parameters()), initial_weights)


@pytest.mark.parametrize("network", [mlp((64,), 4), cnn((1, 8, 8), 4), resnet((1, 6, 6), 4, [2], 4)], ids=type)
def test_has_default_initialization_accepts_only_unscaled_default_weights(network):
    assert has_default_initialization(network)
    assert not has_updated_parameters(network.double())
    with torch.no_grad():
        max(network.parameters(), key=torch.numel).mul_(0.5)  # as weight decay would
    assert not has_default_initialization(network)


def test_fit_logs_metrics_and_scheduled_learning_rates(network, loader, tmp_path):
    logger = CSVLogger(tmp_path)
    trainer = build_trainer(logger, max_epochs=2, log_every_n_steps=2, callbacks=[LearningRateMonitor("step")])
    trainer.fit(IBPTraining(network, THREAT, OptimizerSettings(lr=0.08, decay_start=0), ramp=0.5), loader)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    radii = {int(row["step"]): float(row["train/radius"]) for row in rows if row["train/loss"]}
    assert radii == pytest.approx({1: 0.1 / 13, 3: 0.9 / 13, 5: 0.1, 7: 0.1})
    learning_rates = {int(row["step"]): float(row["lr-Adam"]) for row in rows if row["lr-Adam"]}
    assert learning_rates == pytest.approx({1: 0.07, 3: 0.05, 5: 0.03, 7: 0.01})


def test_fit_exposes_training_metrics_to_callbacks_between_logged_steps(network, loader):
    trainer = build_trainer(max_epochs=1, log_every_n_steps=50)
    trainer.fit(IBPTraining(network, THREAT, ramp=0.5), loader)
    assert trainer.callback_metrics["train/radius"] == pytest.approx(0.1)


def test_fit_resumes_the_schedule_without_initializing_again(network, loader, tmp_path):
    class SaveFirstEpoch(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint(tmp_path / "first.ckpt", weights_only=False)

    resumed_network = copy.deepcopy(network)
    build_trainer(max_epochs=2, callbacks=[SaveFirstEpoch()]).fit(IBPTraining(network, THREAT), loader)
    build_trainer(max_epochs=2).fit(IBPTraining(resumed_network, THREAT), loader, ckpt_path=tmp_path / "first.ckpt")
    torch.testing.assert_close(resumed_network.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_fit_rejects_a_run_of_unknown_length(network, loader):
    with pytest.raises(InputError, match="Set max_steps"):
        build_trainer(max_epochs=-1).fit(StandardTraining(network, THREAT), loader)


def test_fit_rejects_inputs_outside_the_valid_range(network):
    loader = DataLoader(TensorDataset(torch.randn(8, 64), torch.arange(8) % 4), batch_size=8)
    with pytest.raises(InputError, match="Inputs must lie in"):
        build_trainer(max_steps=1).fit(IBPTraining(network, THREAT), loader)


def test_objective_warns_when_the_lightning_package_is_imported(network, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", Mock())
    with pytest.warns(UserWarning, match="Import Trainer, callbacks and loggers from `pytorch_lightning`"):
        IBPTraining(network, THREAT)


def test_weight_perturbation_applies_the_perturbed_gradient_to_the_original_weights(loader):
    class ConstantOffset:
        def compute_offsets(self, objective, batch, progress):
            return {objective.network.weight: offset}

    network = nn.Linear(64, 4)
    offset = torch.randn_like(network.weight)
    x, y = next(iter(loader))
    perturbed_loss = F.cross_entropy(F.linear(x, network.weight + offset, network.bias), y)
    expected = network.weight.detach() - 0.1 * torch.autograd.grad(perturbed_loss, network.weight)[0]
    objective = StandardTraining(network, THREAT, OptimizerSettings("sgd", lr=0.1))
    objective.weight_perturbation = ConstantOffset()
    build_trainer(max_steps=1).fit(objective, loader)
    torch.testing.assert_close(network.weight.detach(), expected)


def test_mart_example_trains_a_robust_network(loader):
    mart_class = runpy.run_path(str(ROOT / "examples" / "mart.py"))["MARTTraining"]
    network = mlp((64,), 4, [32])
    build_trainer(max_epochs=20).fit(mart_class(network, THREAT, OptimizerSettings(lr=0.03), steps=3), loader)
    assert evaluate(network, loader, THREAT, attacks=[PGD(steps=10)], certifiers=[]).attacked > 0.8
