"""The scripts in examples/, at small sizes. Its plug-ins are tested in test_packaging.py."""

import runpy

import pytest
import torch

from certlight import Linf, margin_bounds
from certlight.bounds import operators
from tests.helpers.cli import ROOT
from tests.helpers.networks import search_min_margins

EXAMPLE_DIRECTORY = ROOT / "examples"


@pytest.fixture
def load_example(monkeypatch):
    """Return a function that runs a script, except for its `__main__` block, and returns its global variables."""
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    monkeypatch.setattr(operators, "OPERATORS", dict(operators.OPERATORS))
    return lambda file_name: runpy.run_path(str(EXAMPLE_DIRECTORY / file_name))


def test_evaluate_network_certifies_and_breaks_samples(load_example):
    result = load_example("evaluate_network.py")["main"](sample_count=40)
    assert 0.5 < result.certified <= result.attacked < result.clean


def test_lightning_trainer_learns_and_logs(load_example, tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # restores the variables that `seed_everything` sets
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    metrics = load_example("lightning_trainer.py")["main"](epoch_count=1, output_directory=tmp_path)
    assert metrics["val/certified"] > 0.2
    assert "train/loss" in (tmp_path / "lightning_trainer/version_0/metrics.csv").read_text()


def test_plain_loop_trains_certifiable_network(load_example):
    result = load_example("plain_loop.py")["main"](epoch_count=1, sample_count=40)
    assert 0.2 < result.certified <= result.attacked


def test_custom_operator_reports_no_violation(load_example):
    assert load_example("custom_operator.py")["main"]() == 0


def test_custom_operator_bounds_are_below_attacked_margins(load_example):
    network = load_example("custom_operator.py")["QuadraticNet"](width=4)
    problem = (network, torch.rand(4, 1, 28, 28), torch.arange(4), Linf(0.05))
    assert (margin_bounds(*problem) <= search_min_margins(*problem) + 1e-6).all()
