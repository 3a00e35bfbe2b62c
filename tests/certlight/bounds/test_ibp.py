"""Interval bounds are sound, and exact where that is possible."""

import itertools

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.helpers.reference_models import resnet2b_cifar10
from certlight import L2, Linf, margin_bounds
from certlight.bounds import propagate, trace
from certlight.classifier import compute_margins
from certlight.networks import ARCHITECTURES
from tests.helpers.networks import (
    ACTIVATIONS,
    FunctionModule,
    load_reference_network,
    problems,
    randomize_weights,
    search_min_margins,
)

ARCHITECTURE_NAMES = [name for name in ARCHITECTURES if not name.startswith("bagnet")]
ACTIVATION_FUNCTIONS = [
    *(torch.abs, torch.atan, torch.exp, F.softsign, F.softshrink, F.tanhshrink, F.logsigmoid, F.hardsigmoid, F.celu),
    *(lambda x: F.softplus(x, 2, 1), lambda x: F.leaky_relu(x, -2.0), lambda x: x.clamp(-1, 0.5)),
]


@given(problems(), st.sampled_from([1e-4, 0.01, 0.3, 2.0]))
def test_ibp_bounds_are_below_sampled_margins(problem, eps):
    network, x, y = problem
    bounds = margin_bounds(network, x, y, Linf(eps))
    assert (bounds <= search_min_margins(network, x, y, Linf(eps)) + 1e-10).all()
    assert (bounds.gather(1, y[:, None]) == 0).all()


@given(problems())
def test_ibp_bounds_equal_clean_margins_at_radius_zero(problem):
    network, x, y = problem
    torch.testing.assert_close(margin_bounds(network, x, y, Linf(0)), compute_margins(network(x), y))


@given(problems())
def test_ibp_bounds_decrease_with_radius(problem):
    assert (margin_bounds(*problem, Linf(0.02)) <= margin_bounds(*problem, Linf(0.01)) + 1e-12).all()


@pytest.mark.parametrize("class_count", [3, 40])
def test_ibp_bounds_are_exact_for_linear_network(class_count):
    network = nn.Linear(6, class_count).double()
    x = torch.rand(5, 6).double()
    y = torch.randint(class_count, (5,))
    lower, upper = Linf(0.2).get_input_bounds(x)
    corners = [torch.where(torch.tensor(mask), lower, upper) for mask in itertools.product([True, False], repeat=6)]
    expected = torch.stack([compute_margins(network(corner), y) for corner in corners]).amin(0)
    torch.testing.assert_close(margin_bounds(network, x, y, Linf(0.2)), expected)
    torch.testing.assert_close(margin_bounds(network, x, y, L2(0.2)), expected)  # IBP bounds a ball by its box.


@pytest.mark.parametrize(
    "build_activation",
    [*ACTIVATIONS[1:], *(lambda function=function: FunctionModule(function) for function in ACTIVATION_FUNCTIONS)],
)
def test_activation_rule_gives_exact_range(build_activation):
    activation = build_activation().double()
    lower, upper = (torch.randn(2, 200, 2).double() * 3).sort(0).values
    fractions = torch.linspace(0, 1, 1500).double()
    values = torch.stack([activation(lower.lerp(upper, fraction)) for fraction in fractions])
    output_lower, output_upper = propagate(trace(activation, lower), lower, upper).ends()
    assert (output_lower <= values.amin(0) + 1e-12).all()
    assert (output_upper >= values.amax(0) - 1e-12).all()
    torch.testing.assert_close((output_lower, output_upper), (values.amin(0), values.amax(0)), atol=0.02, rtol=0)


@pytest.mark.parametrize("class_count", [3, 40])
def test_ibp_gradients_match_finite_differences(class_count):
    network = randomize_weights(ARCHITECTURES["cnn"]((1, 4, 4), class_count, [(2, 3, 1, 1)], [4])).double()
    x = torch.rand(2, 1, 4, 4).double()
    y = torch.tensor([0, 2])
    assert torch.autograd.gradcheck(
        lambda *_: margin_bounds(network, x, y, Linf(0.05)), tuple(network.parameters()), fast_mode=True
    )


def test_ibp_gradients_of_narrow_strided_shortcuts_match_in_float32_and_float64():
    network = randomize_weights(ARCHITECTURES["resnet"]((1, 10, 10), 3, widths=(4, 8), hidden=8))
    x = torch.rand(32, 1, 10, 10)
    y = torch.randint(3, (32,))

    def compute_gradients(dtype):
        bounds = margin_bounds(network.to(dtype), x.to(dtype), y, Linf(0.1))
        return torch.autograd.grad(bounds.mean(), network.parameters())

    actual = compute_gradients(torch.float32)
    expected = compute_gradients(torch.float64)
    torch.testing.assert_close(actual, expected, check_dtype=False, atol=1e-3, rtol=1e-3)


def test_label_folding_saves_no_tensor_larger_than_the_weight():
    network = nn.Linear(64, 1000)
    saved_sizes = []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        margin_bounds(network, torch.rand(50, 64), torch.randint(1000, (50,)), Linf(0.1))
    assert max(saved_sizes) <= network.weight.numel()


@pytest.mark.parametrize(
    "build_network",
    [
        *(lambda name=name: randomize_weights(ARCHITECTURES[name]((3, 32, 32), 10)) for name in ARCHITECTURE_NAMES),
        lambda: timm.create_model("resnet18", num_classes=10).eval(),
        lambda: load_reference_network(resnet2b_cifar10),
    ],
    ids=[*ARCHITECTURE_NAMES, "timm resnet18", "resnet2b"],
)
def test_ibp_bounds_unmodified_architectures(build_network):
    network = build_network()
    x = torch.rand(2, 3, 32, 32)
    y = torch.tensor([3, 7])
    assert (margin_bounds(network, x, y, Linf(1e-3)) <= search_min_margins(network, x, y, Linf(1e-3), 2)).all()
    # Intervals amplify the rounding term at every layer, so only in float64 is it negligible at radius 0.
    expected = compute_margins(network.double()(x.double()), y)
    torch.testing.assert_close(margin_bounds(network, x.double(), y, Linf(0)), expected, atol=1e-6, rtol=1e-6)
