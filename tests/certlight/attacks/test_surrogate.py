"""Surrogate gradients change the backward pass only, for every way of writing an operator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from certlight import Linf
from certlight.attacks import PGD
from certlight.attacks.surrogate import select_gradients
from certlight.defenses import DerandomizedSmoothing
from tests.helpers.networks import FunctionModule


def clamp_in_place_without_result(z):
    z.clamp_(0, 1)
    return z


# Each is flat around -5, and does not decrease anywhere.
FLAT_OPERATORS = {
    "ReLU": nn.ReLU(),
    "ReLU in place": nn.ReLU(inplace=True),
    "torch.relu": torch.relu,
    "torch.relu by keyword": lambda z: torch.relu(input=z),
    "Tensor.relu_": torch.Tensor.relu_,
    "aten.relu": torch.ops.aten.relu.default,
    "ReLU6": nn.ReLU6(inplace=True),
    "F.relu6": F.relu6,
    "Hardtanh": nn.Hardtanh(0, 1),
    "Hardsigmoid": nn.Hardsigmoid(),
    "Hardswish": nn.Hardswish(),
    "LeakyReLU": nn.LeakyReLU(0.0),
    "Threshold": nn.Threshold(1, 0),
    "clamp": lambda z: z.clamp(0, 1),
    "clamp_": clamp_in_place_without_result,
    "clip to tensors": lambda z: torch.clip(z, min=torch.tensor(0.0), max=torch.tensor(1.0)),
    "clamp_max": lambda z: z.clamp_max(-7),
    "maximum": lambda z: torch.maximum(z, other=torch.zeros(())),
    "min": lambda z: torch.min(z, torch.tensor(-7.0)),
    "sigmoid": lambda z: torch.sigmoid(1e3 * z),
    "Tanh": lambda z: nn.Tanh()(1e3 * z),
    "softmax": lambda z: torch.stack([1e3 * z, 0 * z], -1).softmax(-1)[..., 0],
    "round": lambda z: z.round(decimals=1),
    "floor_": torch.Tensor.floor_,
    "ceil": torch.ceil,
    "sign": torch.sign,
    "floor division": lambda z: z // 0.5,
    "heaviside": lambda z: torch.heaviside(z, torch.tensor(0.0)),
    "rounded division": lambda z: torch.div(z, 0.5, rounding_mode="floor"),
    "comparison": lambda z: (z > 0).float(),
    "reversed comparison": lambda z: 1 - (z <= 0).to(z.dtype),
    "where": lambda z: torch.where(z > 0, 1.0, 0.0),
    "integer cast": lambda z: (z * 255).long().float(),
    "integer arithmetic": lambda z: (z * 255).to(torch.int32) // 4 * 4 / 255,
}


def compute_output_and_gradient(function, x, width):
    point = x.clone().requires_grad_()
    with select_gradients(width) as compute_gradient:
        output = function(point.clone())
    return output.detach(), compute_gradient(output.flatten(1).sum(1), point)


@pytest.mark.parametrize("operator", FLAT_OPERATORS.values(), ids=FLAT_OPERATORS)
def test_surrogate_keeps_the_output_and_restores_the_gradient(operator):
    x = -5 - torch.rand(3, 2, 4)
    output, gradient = compute_output_and_gradient(operator, x, width=1.0)
    assert torch.equal(output, operator(x.clone()))
    assert (gradient > 0).all()


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_surrogate_gradient_is_independent_of_the_activation_scale(scale):
    x = 3 * torch.randn(3, 2, 5)
    expected = compute_output_and_gradient(lambda z: z.relu() + z.clamp(0, 1), x, width=0.5)[1]
    gradient = compute_output_and_gradient(lambda z: (z * scale).relu() + (z * scale).clamp(0, scale), x, width=0.5)[1]
    torch.testing.assert_close(gradient / scale, expected)


def test_surrogate_gradient_approaches_the_true_gradient_as_the_width_shrinks():
    network = nn.Sequential(nn.Linear(6, 9), nn.Hardtanh(0, 1), nn.Linear(9, 9), nn.LeakyReLU(0.2), nn.Tanh())
    x = torch.randn(4, 6)
    torch.testing.assert_close(
        compute_output_and_gradient(network, x, width=1e-6)[1], compute_output_and_gradient(network, x, width=0)[1]
    )


def test_surrogate_applies_to_a_checkpointed_forward_pass():
    x = -torch.rand(2, 5)
    gradient = compute_output_and_gradient(lambda z: checkpoint(torch.relu, z, use_reentrant=False), x, width=1.0)[1]
    assert torch.equal(gradient, compute_output_and_gradient(torch.relu, x, width=1.0)[1])


def test_surrogate_applies_to_the_views_of_a_defense():
    network = nn.Sequential(FunctionModule(torch.round), nn.Flatten(), nn.Linear(2 * 36, 3))
    defense = DerandomizedSmoothing(network)
    x = torch.rand(2, 1, 6, 6)
    assert not compute_output_and_gradient(defense, x, width=0)[1].any()
    assert compute_output_and_gradient(defense, x, width=1.0)[1].all()


def test_surrogate_keeps_gradients_that_the_network_computes_itself():
    def add_saliency(z):
        saliency = torch.autograd.grad(z.relu().sum(), z)[0]
        return z + saliency

    x = torch.randn(2, 8)
    assert torch.equal(compute_output_and_gradient(add_saliency, x, width=1.0)[0], x + (x > 0))


def test_pgd_with_surrogates_crosses_a_plateau():
    network = FunctionModule(lambda x: torch.stack([0.5 + 0 * x[:, 0], (1e3 * (x.mean(1) - 0.59)).clamp(0, 1)], 1))
    x = torch.full((1, 50), 0.5)
    y = torch.tensor([0])
    assert network(PGD()(network, x, y, Linf(0.1), seed=0)).argmax() == 0
    assert network(PGD(surrogate_width=1)(network, x, y, Linf(0.1), seed=0)).argmax() == 1
