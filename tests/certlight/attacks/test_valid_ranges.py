"""Attacks with infinite or very wide valid ranges, and on inputs that are not images."""

import math
from unittest.mock import patch

import pytest
import torch
from torch import nn

from certlight import L2, Linf, Patch, Sparse, evaluate
from certlight.attacks import PGD, AutoAttack, CarliniWagner, DeepFool, Square
from certlight.errors import InputError

UNBOUNDED = (-math.inf, math.inf)
RANGES = [UNBOUNDED, (0.0, math.inf), (-math.inf, 5.0), (-1e9, 1e9)]
ATTACKS = [
    CarliniWagner(steps=40, rounds=3, constant=10.0, lr=0.02),
    AutoAttack(steps=5, queries=10),
    DeepFool(),
    Square(queries=200),
    PGD(steps=5),
]


@pytest.mark.parametrize("valid_range", RANGES, ids=str)
@pytest.mark.parametrize("attack", ATTACKS, ids=lambda attack: attack.name)
def test_attack_breaks_every_sample_with_a_wide_valid_range(attack, valid_range):
    network = nn.Linear(36, 5)
    x = torch.randn(6, 36).clamp(*valid_range)
    batch = (x, network(x).argmax(1))
    assert evaluate(network, [batch], L2(10.0, valid_range=valid_range), attacks=[attack], certifiers=[]).attacked == 0


def test_carlini_wagner_finds_the_nearest_boundary_with_an_unbounded_range():
    network = nn.Linear(16, 2)
    x = 3 * torch.randn(8, 16)
    logits = network(x).detach()
    expected = (logits[:, 0] - logits[:, 1]).abs() / (network.weight[0] - network.weight[1]).detach().norm()
    attack = CarliniWagner(steps=200, rounds=4, constant=10.0, lr=0.005)
    x_adv = attack(network, x, logits.argmax(1), L2(100.0, valid_range=UNBOUNDED))
    torch.testing.assert_close((x_adv - x).norm(dim=1), expected, rtol=0.1, atol=0.05)


@pytest.mark.parametrize("shape", [(12,), (1, 400), (1, 4, 4), (1, 30, 2), (1, 5, 5)], ids=str)
def test_autoattack_l2_runs_every_stage_on_any_shape(shape):
    network = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 3))
    network[1].bias.data[0] = 50
    x = torch.rand(2, *shape)
    x_adv = AutoAttack(steps=2, queries=10)(network, x, torch.tensor([0, 0]), L2(0.1), seed=0)
    assert L2(0.1).contains(x, x_adv).all()


def test_autoattack_l2_runs_square_on_flat_inputs_that_remain_correct():
    network = nn.Linear(12, 3)
    network.bias.data[0] = 50
    x = torch.rand(3, 12)
    with patch.object(Square, "search", autospec=True, side_effect=Square.search) as search:
        AutoAttack(steps=2, queries=10)(network, x, torch.tensor([0, 1, 0]), L2(0.1), seed=0)
    assert torch.equal(search.call_args.args[2], x[[0, 2]])


@pytest.mark.parametrize("threat_class", [Linf, L2])
def test_ball_contains_its_projection_of_large_inputs(threat_class):
    threat = threat_class(0.1, valid_range=UNBOUNDED)
    x = 1e4 * torch.randn(50, 20)
    assert threat.contains(x, threat.project(x, x + torch.randn_like(x))).all()
    assert not threat.contains(x, x + 0.2).any()


@pytest.mark.parametrize("threat_class", [Patch, Sparse])
def test_pixel_threat_rejects_an_infinite_range(threat_class):
    with pytest.raises(InputError, match="valid_range must be finite"):
        threat_class(1, valid_range=(0, math.inf))


def test_unbounded_threat_rejects_infinite_inputs():
    with pytest.raises(InputError, match="must be finite"):
        Linf(0.1, valid_range=UNBOUNDED).check_inputs(torch.tensor([[0.0, math.inf]]))
