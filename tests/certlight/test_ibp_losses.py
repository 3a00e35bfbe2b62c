"""The IBP training loss, its regularizers, radius ramp and initialization, against their published formulas."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certlight import Linf, Patch, margin_bounds
from certlight.bounds import trace
from certlight.bounds.interval import CenterRadiusInterval
from certlight.bounds.training_graph import trace_for_training
from certlight.errors import InputError
from certlight.losses.certified_training import compute_ibp_loss
from certlight.losses.ibp import (
    compute_smooth_ramp,
    robust_cross_entropy,
    to_generalized_cross_entropy,
    warmup_regularizer,
)
from certlight.networks import cnn, ibp_init, mlp


def compute_gradients(output, inputs):
    return torch.autograd.grad(output.sin().sum(), list(inputs))


def test_compute_ibp_loss_at_radius_zero_equals_standard_training_with_batch_norm():
    network = cnn((1, 6, 6), 3, [(3, 3, 1, 1)], [8]).double()
    reference_network = copy.deepcopy(network)
    x = torch.rand(6, 1, 6, 6).double()
    y = torch.arange(6) % 3
    loss = compute_ibp_loss(network, x, y, Linf(0))["loss"]
    expected = F.cross_entropy(reference_network(x), y)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())
    expected_gradients = compute_gradients(expected, reference_network.parameters())
    torch.testing.assert_close(compute_gradients(loss, network.parameters()), expected_gradients)


def test_compute_ibp_loss_mixes_clean_and_robust_losses_at_the_scaled_radius():
    network = mlp((5,), 3, [8]).double().eval()
    x = torch.rand(6, 5).double()
    y = torch.arange(6) % 3
    robust_loss = robust_cross_entropy(margin_bounds(network, x, y, Linf(0.05)), y).mean()
    expected = 0.25 * F.cross_entropy(network(x), y) + 0.75 * robust_loss
    loss = compute_ibp_loss(network, x, y, Linf(0.1), radius_factor=0.5, kappa=0.25)["loss"]
    torch.testing.assert_close(loss, expected)


def test_compute_ibp_loss_trains_a_batch_norm_network_in_a_plain_loop():
    network = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
    y = torch.arange(32) % 4
    x = 0.7 * F.one_hot(y) + 0.2 * torch.rand(32, 4)
    threat = Linf(0.1)
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    graph = trace_for_training(network, x)
    for _ in range(50):
        optimizer.zero_grad()
        compute_ibp_loss(network, x, y, threat, graph=graph)["loss"].backward()
        optimizer.step()
    other_class_margins = margin_bounds(network.eval(), x, y, threat).scatter(1, y[:, None], torch.inf)
    assert (other_class_margins > 0).all()


@pytest.mark.parametrize(
    ("threat", "options", "expected"),
    [
        (Patch(2), {}, "needs a Linf or L2 threat"),
        (Linf(0.1, valid_range=(2, 3)), {}, "Inputs must lie in"),
        (Linf(0.1), {"kappa": 2}, "kappa must be in"),
        (Linf(0.1), {"radius_factor": -1}, "radius_factor must be"),
    ],
)
def test_compute_ibp_loss_rejects_invalid_arguments(threat, options, expected):
    with pytest.raises(InputError, match=expected):
        compute_ibp_loss(nn.Linear(4, 2), torch.rand(2, 4), torch.arange(2), threat, **options)


def test_warmup_regularizer_equals_published_formula():
    def compute_hinge(ratio):
        return (0.5 - ratio).relu() / 0.5

    center = (torch.randn(8, 30).double() + 1).requires_grad_()
    radius = torch.rand(8, 30).double().requires_grad_()
    is_active = center > radius
    is_inactive = center < -radius
    squared_deviations = (center - center.mean()).square()
    mean_ratio = center[is_active].sum() / -center[is_inactive].sum()
    variance_ratio = squared_deviations[is_active].sum() / squared_deviations[is_inactive].sum()
    balance = sum(compute_hinge(ratio.minimum(1 / ratio)) for ratio in (mean_ratio, variance_ratio))
    expected = compute_hinge(0.1 / radius.mean()) + balance
    input_box = CenterRadiusInterval(center.detach(), torch.full_like(radius, 0.1))
    actual = warmup_regularizer(input_box, [CenterRadiusInterval(center, radius)])
    assert expected > 1
    torch.testing.assert_close(actual, expected)
    inputs = (center, radius)
    torch.testing.assert_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs))


def test_smooth_ramp_rises_from_zero_to_one():
    assert [compute_smooth_ramp(progress) for progress in (-1, 0, 0.25, 1, 2)] == pytest.approx([0, 0, 1 / 13, 1, 1])


def test_smooth_ramp_has_a_continuous_slope():
    slope_before = (compute_smooth_ramp(0.25) - compute_smooth_ramp(0.25 - 1e-6)) / 1e-6
    slope_after = (compute_smooth_ramp(0.25 + 1e-6) - compute_smooth_ramp(0.25)) / 1e-6
    assert slope_before == pytest.approx(slope_after, rel=1e-4)


def test_ibp_init_gives_hidden_layers_unit_gain_and_keeps_the_last_layer():
    network = mlp((400,), 3, [300, 200])
    last_weight = network[-1].weight.clone()
    ibp_init(trace(network, torch.rand(2, 400)))
    gains = [layer.weight.abs().sum(1).mean().item() / 2 for layer in network[:-1] if isinstance(layer, nn.Linear)]
    assert gains == pytest.approx([1, 1], rel=0.02)
    assert torch.equal(network[-1].weight, last_weight)


@pytest.mark.parametrize("power", [0.0, 0.3, 1.0])
def test_saturation_weights_each_sample_by_a_power_of_its_probability(power):
    losses = torch.tensor([0.0, 1e-4, 0.7, 30, 1e4], requires_grad=True)
    actual = to_generalized_cross_entropy(losses, torch.tensor(power))
    probabilities = (-losses.detach().double()).exp()
    torch.testing.assert_close(actual, ((1 - probabilities**power) / power).float() if power else losses)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), losses)[0], (probabilities**power).float())


def test_compute_ibp_loss_with_a_graph_rejects_inputs_outside_the_valid_range():
    network = nn.Linear(4, 2)
    x = torch.full((2, 4), -1.0)
    with pytest.raises(InputError, match="Inputs must lie in"):
        compute_ibp_loss(network, x, torch.arange(2), Linf(0.1), graph=trace_for_training(network, x))


def test_compute_ibp_loss_rejects_the_graph_of_another_network_or_shape():
    network = nn.Sequential(nn.Conv1d(1, 2, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    x = torch.rand(2, 1, 4)
    graph = trace_for_training(network, x)
    with pytest.raises(InputError, match="graph must be a trace of network"):
        compute_ibp_loss(copy.deepcopy(network), x, torch.arange(2), Linf(0.1), graph=graph)
    with pytest.raises(InputError, match=r"must have the shape \(1, 4\)"):
        compute_ibp_loss(network, x[..., :3], torch.arange(2), Linf(0.1), graph=graph)
