"""Restoring module modes, on networks that override `train()`."""

import copy

import pytest
import torch
from torch import nn

from certlight import Linf, evaluate, load_network, margin_bounds
from certlight.attacks import PGD
from certlight.errors import UnsupportedNetwork
from certlight.modules import IBPTraining
from certlight.utils.contexts import get_modes, use_evaluation_mode
from tests.helpers.adapters import AdapterNetwork, MergingAdapter
from tests.helpers.cli import read_first_result, read_run_weights, run_cli


@pytest.fixture
def adapter():
    layer = MergingAdapter(8, 3)
    nn.init.normal_(layer.up)
    return layer


@pytest.fixture
def batch():
    return torch.rand(6, 8), torch.arange(6) % 3


@pytest.mark.parametrize(
    "operation",
    [PGD(steps=2), margin_bounds, lambda network, x, y, threat: evaluate(network, [(x, y)], threat, attacks=[])],
    ids=["attack", "margin_bounds", "evaluate"],
)
def test_operation_restores_mixed_modes_through_train(operation, adapter, batch):
    network = nn.Sequential(nn.BatchNorm1d(8).eval(), nn.Dropout(), adapter)
    expected_modes = get_modes(network)
    operation(network, *batch, Linf(0.1))
    assert not adapter.is_merged
    assert get_modes(network) == expected_modes


def test_attack_does_not_switch_an_adapter_that_is_in_evaluation_mode(adapter, batch):
    PGD(steps=2)(nn.Sequential(adapter.eval()), *batch, Linf(0.1))
    assert adapter.switch_count == 1


def test_evaluation_mode_restores_a_frozen_adapter_below_a_custom_train():
    network = AdapterNetwork().train()
    network[2].eval()
    with use_evaluation_mode(network):
        assert not network.training
    assert network.training
    assert network[2].is_merged


def test_margin_bounds_include_the_adapter_of_a_network_in_training_mode(adapter, batch):
    expected = margin_bounds(copy.deepcopy(adapter).eval(), *batch, Linf(0.1))
    torch.testing.assert_close(margin_bounds(adapter, *batch, Linf(0.1)), expected)


def test_ibp_training_rejects_a_merging_adapter(batch):
    with pytest.raises(UnsupportedNetwork, match=r"'2\.down' is used in training mode"):
        IBPTraining(AdapterNetwork(8, 3), Linf(0.1)).prepare(batch[0], is_randomly_initialized=False)


def test_ibp_training_accepts_a_custom_train_with_an_unused_parameter(batch):
    network = AdapterNetwork(8, 3)
    network[2] = nn.Linear(8, 3)
    network.unused = nn.Parameter(torch.ones(1))
    objective = IBPTraining(network, Linf(0.1))
    objective.prepare(batch[0], is_randomly_initialized=False)
    assert objective.graph.class_count == 3


def test_adversarial_training_fits_and_stores_an_adapter(quick, tmp_path):
    name = "tests.helpers.adapters.AdapterNetwork"
    arguments = [f"--network.name={name}", "--objective.name=adversarial", "--objective.steps=1"]
    arguments += ["--optimizer.name=adam", "--optimizer.lr=0.05", "--optimizer.population_statistics=true"]
    run_directory = run_cli(*quick, *arguments, "--trainer.max_epochs=5", out=tmp_path)
    assert read_first_result(run_directory)["clean"] > 0.5
    for checkpoint in ("best.ckpt", "last.ckpt"):
        state = read_run_weights(run_directory, checkpoint)
        assert state["2.weight"].abs().max() < 0.1001  # the frozen initialization, without the adapter
        assert (state["1.running_mean"] == 0).all()
    assert load_network(run_directory, name).backbone[2].is_merged
