"""The Nesterov look-ahead, stacked runs and warm starts of the gradient loop."""

import pytest
import torch
from torch import nn

from certlight import L2, Linf
from certlight.attacks import APGD, NIFGSM, PGD, Square
from certlight.attacks.base import Criterion
from certlight.errors import InputError


@pytest.fixture
def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(100, 16), nn.Tanh(), nn.Linear(16, 5)).double()


def test_nesterov_look_ahead_is_one_step_long_under_l2(network):
    x = torch.full((3, 1, 10, 10), 0.5, dtype=torch.float64)
    y = network(x).argmax(1)
    points = []
    network.register_forward_pre_hook(lambda _, inputs: points.append(inputs[0].detach()))
    NIFGSM(steps=10)(network, x, y, L2(1.0))
    # One step of 0.1, and a look-ahead of about the same length.
    distances = (points[1] - x).flatten(1).norm(dim=1)
    assert ((distances > 0.19) & (distances < 0.25)).all()


def test_stacked_runs_give_the_margins_of_sequential_runs(network):
    x = torch.rand(130, 1, 10, 10, dtype=torch.float64)
    goal = Criterion(network(x).argmax(1))
    attack = APGD(steps=5, targets=3, restarts=2)
    sequential = goal.shortfall(network(attack(network, x, goal.labels, Linf(0.01), seed=0)))[:20]
    stacked = goal[:20].shortfall(network(attack(network, x[:20], goal.labels[:20], Linf(0.01), seed=0)))
    assert 0 < (sequential > 0).sum() < 20
    torch.testing.assert_close(stacked.clamp(min=0), sequential.clamp(min=0))


@pytest.mark.parametrize(
    "attack", [APGD(steps=2, step_size=1e-6), Square(3, window_fraction=0.01)], ids=["apgd", "square"]
)
def test_warm_start_keeps_the_progress_of_its_points(attack, network):
    x = torch.rand(6, 1, 10, 10, dtype=torch.float64)
    goal = Criterion(network(x).argmax(1))
    threat = Linf(0.001)
    start = PGD(steps=10)(network, x, goal.labels, threat, seed=0)
    start_margins = goal.shortfall(network(start))
    warm_margins = goal.shortfall(network(attack.start_from(start)(network, x, goal.labels, threat, seed=0)))
    cold_margins = goal.shortfall(network(attack(network, x, goal.labels, threat, seed=0)))
    assert (warm_margins <= start_margins + 1e-12).all()
    assert (cold_margins > start_margins).all()


def test_warm_start_rejects_points_of_another_shape(network):
    x = torch.rand(6, 1, 10, 10, dtype=torch.float64)
    with pytest.raises(InputError, match=r"points must have shape \(6, 1, 10, 10\)"):
        PGD().start_from(x[:2])(network, x, network(x).argmax(1), Linf(0.1))
