"""APGD against its reference implementation and against the optimum of a linear network."""

import math

import pytest
import torch
from torch import nn

from certlight import L2, Linf, Waveform
from certlight.attacks import APGD
from certlight.classifier import compute_margins
from certlight.errors import InputError


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.5)], ids=str)
@pytest.mark.parametrize("is_targeted", [False, True], ids=["cross-entropy", "targeted dlr"])
def test_apgd_visits_the_points_of_pyautoattack(threat, is_targeted):
    reference_module = pytest.importorskip("pyautoattack.autopgd_base")
    network = nn.Sequential(nn.Linear(20, 30), Sine(), nn.Linear(30, 5)).double()
    x = torch.rand(16, 20, dtype=torch.float64)
    top_classes = network(x).topk(2).indices
    y = top_classes[:, 0]
    start = threat.sample(x, torch.rand_like(x))
    points = []
    network.register_forward_pre_hook(lambda _, inputs: points.append(inputs[0].detach().clone()))

    reference_class = reference_module.APGDAttack_targeted if is_targeted else reference_module.APGDAttack
    reference = reference_class(network, n_iter=30, norm=type(threat).__name__, eps=threat.eps)
    reference.init_hyperparam(x)
    reference.y_target = top_classes[:, 1] if is_targeted else None
    reference.attack_single_run(x, y, x_init=start)
    expected = torch.stack(points[:30])

    points.clear()
    options = {"loss": "ratio", "targets": 1} if is_targeted else {}
    APGD(steps=30, early_stop=False, **options).start_from(start)(network, x, y, threat)
    # The reference keeps its step sizes and its loss history in float32, which can flip a comparison.
    errors = (torch.stack(points[-30:]) - expected).abs().amax((0, 2))
    assert (errors < 1e-4).sum() >= 15


class Sine(nn.Module):
    """An activation that makes the loss oscillate, so that step sizes are halved at different times."""

    def forward(self, z):
        return torch.sin(8 * z)


@pytest.mark.parametrize("class_count", [2, 3, 6])
@pytest.mark.parametrize(("threat_class", "dual_order"), [(Linf, 1), (L2, 2)])
def test_targeted_apgd_reaches_the_optimum_of_a_linear_network(threat_class, dual_order, class_count):
    network = nn.Linear(12, class_count).double()
    x = 10 * torch.randn(60, 12, dtype=torch.float64)
    with torch.no_grad():
        y = network(x).argmax(1)
        dual_norms = (network.weight[y, None] - network.weight).norm(dual_order, 2)
        distances = (compute_margins(network(x), y) / dual_norms).nan_to_num(torch.inf).amin(1)
    eps = distances.sort().values[29:31].mean().item()
    threat = threat_class(eps, valid_range=(-math.inf, math.inf))
    x_adv = APGD(steps=30, loss="ratio", targets=9)(network, x, y, threat, seed=0)
    assert threat.contains(x, x_adv).all()
    assert torch.equal(network(x_adv).argmax(1) == y, distances > eps)


def test_apgd_preserves_the_padding_of_a_clip():
    network = nn.Sequential(nn.Flatten(), nn.Linear(40, 3))
    x = torch.rand(4, 1, 40) - 0.5
    x[..., 30:] = 0
    y = network(x).argmax(1)
    x_adv = APGD(steps=5, surrogate_width=1)(network, x, y, Waveform(0.4), seed=0)
    assert not x_adv[..., 30:].any()
    assert (network(x_adv).argmax(1) != y).all()


def test_apgd_drops_a_sample_once_it_is_adversarial():
    network = nn.Linear(1, 2)
    network.weight.data = torch.tensor([[1.0], [-1.0]])
    network.bias.data.zero_()
    batch_sizes = []
    network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    x = torch.tensor([[0.05], [0.05], [0.8], [0.9]])
    APGD(steps=10)(network, x, torch.zeros(4, dtype=torch.long), Linf(0.1, valid_range=(-1, 1)), seed=0)
    assert batch_sizes[3:] == [2] * 9


@pytest.mark.parametrize(
    ("options", "message"),
    [({"momentum": 0.5}, "momentum must be 0.*; got 0.5"), ({"surrogate_width": -1}, "surrogate_width .* got -1")],
)
def test_apgd_rejects_an_invalid_option(options, message):
    with pytest.raises(InputError, match=message):
        APGD(**options)
