"""Bounds hold both in exact arithmetic and for the floating-point network, at any scale of the weights."""

import copy
import math
import random
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certlight import L2, Joint, Linf, Patch, Sparse, evaluate, margin_bounds, rounding
from certlight.attacks import PGD
from certlight.bounds import BoundPropagator, operators, tracing
from certlight.certifiers import BetaCROWN
from certlight.classifier import compute_margins, get_min_margin
from certlight.errors import UnsupportedNetwork
from certlight.threats import base as threat_base
from tests.helpers.networks import ACTIVATIONS, BLOCKS, FunctionModule, randomize_weights

FUNCTIONS = [
    *(torch.abs, torch.atan, torch.exp, F.softsign, F.softshrink, F.tanhshrink, F.logsigmoid, F.hardsigmoid, F.celu),
    *(lambda x: x.clamp(-0.1, 0.3), lambda x: x.clamp_min(0.1), lambda x: x.clamp_max(0.7)),
]
ALL_ACTIVATIONS = [*ACTIVATIONS[1:], *(lambda function=function: FunctionModule(function) for function in FUNCTIONS)]
NORM_ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, nn.Hardtanh, nn.Softsign, lambda: FunctionModule(torch.abs)]
EXTRA_BLOCKS = [
    lambda: nn.Upsample(5, mode="bilinear"),
    lambda: nn.Upsample(7),
    lambda: FunctionModule(lambda x: x + 1e3 - 1e3),
]
INPUT_SHAPE = (1, 3, 3)
CLASS_COUNT = 3
CERTIFIERS = [
    "ibp",
    "crown-ibp",
    "crown",
    "alpha-crown",
    "branch-and-bound",
    "patch",
    "sparse",
    "joint",
    "norm-product",
]


def scale_weights(network, rng):
    """Give each layer a scale between 1e-12 and 1e20. Most networks keep their activations within float32."""
    log_magnitude = 0.0
    for layer in network.modules():
        if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d)):
            log_scale = rng.choice([0, rng.uniform(-3, 3), rng.uniform(-12, 20), -log_magnitude])
            log_scale = min(max(log_scale, -12), 20, 36 - log_magnitude)
            log_magnitude += log_scale
            layer.weight.data *= 10**log_scale
            if layer.bias is not None:
                layer.bias.data *= 10 ** rng.choice([0, log_magnitude, log_magnitude + 2])


def build_network(seed, is_dense):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    activations = NORM_ACTIVATIONS if is_dense else ALL_ACTIVATIONS
    activation = activations[seed % len(activations)]
    if is_dense:
        body = nn.Sequential(nn.Flatten(), nn.Linear(9, 4), activation())
    else:
        block = rng.choice(BLOCKS + EXTRA_BLOCKS)
        body = nn.Sequential(nn.Conv2d(1, 4, 2, padding=1), activation(), block(), nn.Flatten())
    feature_count = body.eval()(torch.rand(2, *INPUT_SHAPE)).shape[1]
    layers = [
        body,
        nn.Linear(feature_count, 4),
        rng.choice([activation, nn.ReLU, nn.ReLU6])(),
        nn.Linear(4, CLASS_COUNT),
    ]
    if not is_dense:
        layers.append(rng.choice([nn.Identity, nn.Identity, activation, lambda: nn.LogSoftmax(1)])())
    network = randomize_weights(nn.Sequential(*layers))
    scale_weights(network, rng)
    return network.requires_grad_(False)


def build_threat(certifier, seed):
    eps = random.Random(seed).choice([0.0, 1e-7, 1e-4, 0.1])
    if certifier in ("patch", "sparse"):
        # A narrow range makes the bound tight enough for rounding to matter.
        valid_range = (0.5, 0.5 + max(eps, 1e-7))
        return Patch(2, valid_range=valid_range) if certifier == "patch" else Sparse(2, valid_range=valid_range)
    if certifier in ("joint", "norm-product"):
        return Joint(eps, eps / 100, relative=True)
    return L2(eps) if seed % 3 == 0 else Linf(eps)


def sample_inputs(threat, x):
    """Return one random extreme point of `threat` for each sample."""
    signs = torch.randn_like(x).sign()
    if isinstance(threat, (Patch, Sparse)):
        extremes = torch.where(signs > 0, threat.valid_range[1], threat.valid_range[0])
        mask = Patch((1, 2)).build_mask(x, torch.randint(6, (len(x),)))
        return extremes.where(mask, x)
    input_threat = threat.input_threat if isinstance(threat, Joint) else threat
    return input_threat.project(x, x + signs)


def sample_weights(threat, network):
    network = copy.deepcopy(network)
    if isinstance(threat, Joint):
        for name, radius in threat.compute_parameter_radii(network).items():
            parameter = network.get_parameter(name)
            parameter += radius * torch.randn_like(parameter).sign()
    return network


def compute_min_margins(network, x, y, threat):
    """Return the smallest margins at points of `threat`, in float32 and in float64. NaN counts as minus infinity."""
    margins = []
    for _ in range(3):
        perturbed = sample_weights(threat, network)
        inputs = torch.cat([x, *(sample_inputs(threat, x) for _ in range(8))])
        for dtype in (torch.float32, torch.float64):
            logits = perturbed.to(dtype)(inputs.to(dtype)).double()
            margins.append(compute_margins(logits, y.repeat(9)).unflatten(0, (9, -1)))
    return torch.cat(margins).nan_to_num(-math.inf, math.inf, -math.inf).amin(0).scatter(1, y[:, None], 0.0)


def compute_bounds(certifier, network, x, y, threat):
    if certifier != "branch-and-bound":
        method = "ibp" if certifier in ("patch", "sparse", "joint") else certifier
        return margin_bounds(network, x, y, threat, method)
    bounds = BetaCROWN()(network, x, y, threat, timeout=0.2 * len(x)).double()
    return bounds[:, None].expand(-1, CLASS_COUNT).scatter(1, y[:, None], 0.0)


@torch.no_grad()
def iterate_cases(certifier, seeds):
    """Yield the seed, the bounds and the smallest margins found, for each network that runs without overflow."""
    for seed in seeds:
        network = build_network(seed, is_dense=certifier == "norm-product")
        threat = build_threat(certifier, seed)
        low, high = threat.valid_range
        x = low + (high - low) * torch.rand(2, *INPUT_SHAPE)
        y = network(x).argmax(1)
        try:
            bounds = compute_bounds(certifier, network, x, y, threat)
        except UnsupportedNetwork:
            continue
        yield seed, bounds, compute_min_margins(network, x, y, threat)


@pytest.mark.parametrize("certifier", CERTIFIERS)
def test_bounds_are_below_the_float32_and_float64_margins_at_any_scale(certifier):
    certified_count = 0
    for seed, bounds, margins in iterate_cases(certifier, range(2 * len(ALL_ACTIVATIONS))):
        assert (bounds <= margins).all(), f"seed {seed}"
        certified_count += int(((bounds > 0).sum(1) == CLASS_COUNT - 1).sum())
    assert certified_count >= 20


@pytest.mark.parametrize("certifier", CERTIFIERS)
def test_bounds_exceed_margins_without_the_rounding_term(certifier, monkeypatch):
    monkeypatch.setattr(rounding, "get_unit_roundoff", lambda dtype: 1e-30)
    cases = iterate_cases(certifier, range(2 * len(ALL_ACTIVATIONS)))
    assert any((bounds > margins).any() for _, bounds, margins in cases)


def test_activation_list_covers_every_nonlinear_elementwise_operator():
    x = torch.rand(2, 3)
    functions = {tracing.trace(build(), x).nodes[-1].function.__name__ for build in ALL_ACTIVATIONS}
    expected = {
        function.__name__
        for function, operator in operators.OPERATORS.items()
        if operator.is_elementwise and not operator.is_affine
    }
    # `clip` is another name for `clamp`, nn.ReLU6 calls `hardtanh`, and a product is not an activation.
    assert expected - functions <= {"clip", "relu6", "mul", "multiply"}


def compute_exact_margin(layers, x):
    values = [Fraction(value) for value in x.tolist()]
    for index, layer in enumerate(layers):
        if index:
            values = [min(max(value, 0), 6) for value in values]
        rows = zip(layer.weight.tolist(), layer.bias.tolist(), strict=True)
        values = [sum(map(lambda w, v: Fraction(w) * v, row, values), Fraction(bias)) for row, bias in rows]
    return values[0] - values[1]


@pytest.mark.parametrize("method", ["ibp", "crown-ibp", "crown", "alpha-crown"])
@torch.no_grad()
def test_float64_bounds_are_below_the_exact_rational_margin(method, monkeypatch):
    monkeypatch.setattr(threat_base, "ROUNDING_SLACK", 0)
    for seed in range(10):
        network = nn.Sequential(nn.Linear(6, 5), nn.ReLU6(), nn.Linear(5, 5), nn.ReLU6(), nn.Linear(5, 2)).double()
        scale_weights(network, random.Random(seed))
        x = torch.rand(1, 6).double()
        bound = margin_bounds(network, x, torch.tensor([0]), Linf(0), method)[0, 1]
        assert Fraction(float(bound)) <= compute_exact_margin(network[::2], x[0])


def build_linear(weight, bias):
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer.requires_grad_(False)


@pytest.mark.parametrize("method", ["ibp", "crown-ibp", "crown"])
def test_bounds_cover_the_worst_order_of_summation(method):
    """Summed from left to right, float32 drops every 1 after the first term, and the margin is -500 instead of 500."""
    network = build_linear([[2.0**24, *[1.0] * 1000, -(2.0**24)], [0.0] * 1002], [-500.0, 0.0])
    assert margin_bounds(network, torch.ones(1, 1002), torch.tensor([0]), Linf(0), method)[0, 1] <= -500


@pytest.mark.parametrize("head", [nn.Sigmoid(), nn.Tanh(), nn.Softsign()], ids=str)
def test_saturated_head_that_ties_in_float32_is_not_certified(head):
    network = nn.Sequential(build_linear([[0.0], [0.0]], [1e8, 2e8]), head)
    assert network(torch.zeros(1, 1)).argmax() == 0
    assert margin_bounds(network, torch.zeros(1, 1), torch.tensor([1]), Linf(0.1))[0, 0] <= 0


@pytest.mark.parametrize("method", ["ibp", "crown", "alpha-crown"])
def test_log_softmax_that_ties_in_float32_is_not_certified(method):
    network = nn.Sequential(build_linear([[0.0], [0.0]], [0.0, 1e-9]), nn.LogSoftmax(1))
    assert network(torch.zeros(1, 1)).argmax() == 0
    assert margin_bounds(network, torch.zeros(1, 1), torch.tensor([1]), Linf(0.1), method)[0, 0] <= 0


@pytest.mark.parametrize("method", ["ibp", "crown", "alpha-crown"])
def test_overflow_before_a_saturating_activation_is_not_certified(method):
    """At x = 1 the second layer computes infinity minus infinity, where exact arithmetic gives 0."""
    layers = [build_linear([[1e20], [1e20]], [0.0, 0.0]), build_linear([[1e20, -1e20]], [0.0]), nn.Hardtanh()]
    network = nn.Sequential(*layers, build_linear([[1.0], [0.0]], [5.0, 0.0]))
    assert margin_bounds(network, torch.zeros(1, 1), torch.tensor([0]), Linf(1.0), method)[0, 1] <= 0


def test_margin_between_the_float32_and_float64_tolerances_is_certified_in_float64():
    """The sum has 1,000 terms of 1, so each precision of 2^-24 contributes about 0.06."""
    x = torch.ones(1, 1000)
    for margin, expected in ((0.09, True), (0.03, False)):
        network = build_linear([[1.0] * 500 + [-1.0] * 500, [0.0] * 1000], [margin, 0.0])
        assert bool(margin_bounds(network, x, torch.tensor([0]), Linf(0))[0, 1] > 0) == expected


@pytest.mark.parametrize("threat", [Linf(2**-7), L2(2**-7), Joint(2**-7, 0)], ids=str)
def test_margin_within_rounding_of_zero_is_undecided_or_broken_without_an_error(threat):
    for _ in range(5):
        network = nn.Linear(50, 2, bias=False).requires_grad_(False)
        x = 0.25 + torch.rand(1, 50) / 2
        slopes = network.weight[0].double() - network.weight[1].double()
        min_margin = slopes @ x[0].double() - threat.eps * slopes.norm(2 if isinstance(threat, L2) else 1)
        network.bias = nn.Parameter(torch.tensor([-min_margin, 0.0]).float())
        attacks = None if isinstance(threat, Joint) else [PGD(steps=5)]
        assert evaluate(network, [(x, torch.tensor([0]))], threat, attacks=attacks, budget=1).certified == 0


def test_linear_bounds_are_sound_when_intervals_far_exceed_a_relu6_limit():
    layers = [nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU6(), nn.Linear(8, CLASS_COUNT)]
    network = nn.Sequential(*layers).requires_grad_(False)
    network[2].weight *= 1e10
    x = torch.rand(200, 8)
    y = network(x).argmax(1)
    bounds = margin_bounds(network, x, y, Linf(0.1), "crown-ibp")
    assert (bounds <= compute_min_margins(network, x, y, Linf(0.1))).all()


def test_crown_is_not_vacuous_on_a_deep_network_with_large_interval_errors():
    layers = [layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.ReLU())]
    network = nn.Sequential(*layers, nn.Linear(64, CLASS_COUNT)).requires_grad_(False)
    for layer in network[::2]:
        nn.init.kaiming_normal_(layer.weight)
    x = torch.rand(8, 64)
    y = network(x).argmax(1)
    bounds = margin_bounds(network, x, y, Linf(1e-6), "crown")
    torch.testing.assert_close(
        get_min_margin(bounds, y), get_min_margin(compute_margins(network(x), y), y), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("method", ["ibp", "crown-ibp", "crown", "alpha-crown"])
@pytest.mark.parametrize(
    ("resize", "shape"),
    [(nn.Upsample(22), (1, 26)), (nn.Upsample(88), (2, 26, 26)), (nn.Upsample(scale_factor=2.2), (1, 4))],
    ids=str,
)
def test_nearest_resizing_selects_the_pixels_that_the_float32_network_does(resize, shape, method):
    x = torch.rand(1, *shape)
    network = nn.Sequential(resize, nn.Flatten(), nn.Linear(resize(x).numel(), 2), nn.ReLU(), nn.Linear(2, 2))
    network[2].bias.data += 3
    y = torch.tensor([0])
    # The network is linear here, so its smallest margin is at the corner that the sign of its Jacobian selects.
    jacobian = torch.func.jacfwd(lambda x: compute_margins(network(x), y)[0, 1])(x)
    threat = Linf(1e-3)
    expected = compute_margins(network(threat.project(x, x - jacobian.sign())), y)
    bounds = margin_bounds(network, x, y, threat, method)
    assert bounds[0, 1] <= expected[0, 1]
    graph = tracing.trace(network, x)
    resized = BoundPropagator(graph, x.double()).compute_activations(x.double())[graph.nodes[0].node_id]
    assert torch.equal(resized.float(), resize(x))


def test_linear_bounds_transpose_nearest_resizing_exactly():
    resize = nn.Upsample(scale_factor=2.2)
    x = torch.tensor([[[0.1, 0.3, 0.6, 0.9]]])
    for index in range(8):
        head = build_linear([torch.eye(8)[index].tolist(), [0.0] * 8], [0.0, 0.0])
        network = nn.Sequential(resize, nn.Flatten(), head)
        bound = margin_bounds(network, x, torch.tensor([0]), Linf(0.05), "crown")[0, 1]
        assert bound <= network(x - 0.05)[0, 0]


@pytest.mark.parametrize("method", ["ibp", "crown", "alpha-crown"])
def test_softplus_that_overflows_in_float32_is_not_certified(method):
    layers = [build_linear([[100.0]], [0.0]), nn.Softplus(threshold=200), build_linear([[1.0], [1.0]], [1.0, 0.0])]
    assert margin_bounds(nn.Sequential(*layers), torch.zeros(1, 1), torch.tensor([0]), Linf(1.0), method)[0, 1] <= 0


@pytest.mark.parametrize("method", ["ibp", "crown", "alpha-crown"])
def test_clamp_limits_that_are_equal_in_float32_are_not_certified(method):
    network = nn.Sequential(build_linear([[0.0], [0.0]], [0.0, 2000.0]), nn.Hardtanh(1000, 1000.00002))
    assert network(torch.zeros(1, 1)).argmax() == 0
    assert margin_bounds(network, torch.zeros(1, 1), torch.tensor([1]), Linf(0.1), method)[0, 0] <= 0


def test_crown_bounds_are_unchanged_by_clamp_at_largest_float():
    first = nn.Linear(4, 8)
    last = nn.Linear(8, CLASS_COUNT)
    clamp = FunctionModule(lambda x: x.clamp(max=torch.finfo().max))
    problem = (torch.rand(4, 4), torch.zeros(4, dtype=torch.long), Linf(0.1), "crown")
    expected = margin_bounds(nn.Sequential(first, last), *problem)
    torch.testing.assert_close(margin_bounds(nn.Sequential(first, clamp, last), *problem), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["ibp", "crown-ibp", "crown", "alpha-crown"])
@pytest.mark.parametrize(
    "identity",
    [
        lambda x: torch.cat([x[:, :0], x], 1),
        lambda x: torch.cat([x[:, :, :0], x], 2),
        lambda x: torch.cat([(2 * x[:, :0]).relu(), x], 1),
        lambda x: torch.cat([x[:, :, :0].tanh(), x], 2),
        lambda x: torch.cat([x.flatten(1)[:, :0], x.flatten(1)], 1),
        lambda x: x + x[:, :0].sum(1, keepdim=True),
    ],
    ids=["channels", "rows", "relu", "tanh", "flat", "sum"],
)
def test_bounds_are_unchanged_by_empty_slice(identity, method):
    body = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Conv2d(2, 2, 1))
    head = nn.Sequential(nn.Flatten(), nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, CLASS_COUNT))
    problem = (torch.rand(2, *INPUT_SHAPE), torch.zeros(2, dtype=torch.long), Linf(0.1), method)
    expected = margin_bounds(nn.Sequential(body, head), *problem)
    actual = margin_bounds(nn.Sequential(body, FunctionModule(identity), head), *problem)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_branch_and_bound_verifies_infeasible_leaves_whose_margin_is_constant():
    x = torch.full((1, 2), 0.5)
    grid = torch.cartesian_prod(*[torch.linspace(0.1, 0.9, 301)] * 2)
    y = torch.tensor([0])
    for seed in range(15):
        torch.manual_seed(seed)
        network = nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 2))
        for parameter in network.parameters():
            nn.init.normal_(parameter)
        logits = network(grid).detach()
        network[-1].bias.data[0] += 0.02 - (logits[:, 0] - logits[:, 1]).min()
        assert evaluate(network, [(x, y)], Linf(0.4), attacks=[], certifiers=[BetaCROWN()], audit=0).certified == 1


def test_repeated_margin_bounds_rejects_a_batch_dependence_that_zero_weights_masked():
    head = build_linear([[0.0], [0.0]], [1.0, 0.0])
    network = FunctionModule(lambda x, head: head(x * len(x)), head)
    problem = (network, torch.ones(1, 1), torch.tensor([0]), Linf(0.1))
    margin_bounds(*problem)
    head.weight.data[0] = 1
    with pytest.raises(UnsupportedNetwork, match="radius 0"):
        margin_bounds(*problem)


def test_repeated_margin_bounds_checks_the_graph_again_only_if_it_changed(monkeypatch):
    checks = []
    monkeypatch.setattr(tracing, "_check_at_radius_zero", lambda *arguments: checks.append(arguments))
    network = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1), nn.Linear(3, 2))
    x = torch.rand(4, 3)
    y = torch.zeros(4, dtype=torch.long)
    margin_bounds(network, x, y, Linf(0))
    network[0].weight.data *= -2
    torch.testing.assert_close(margin_bounds(network, x, y, Linf(0)), compute_margins(network(x), y), atol=1e-4, rtol=0)
    assert len(checks) == 1
    network[1].negative_slope = -3.0
    torch.testing.assert_close(margin_bounds(network, x, y, Linf(0)), compute_margins(network(x), y), atol=1e-4, rtol=0)
    assert len(checks) == 2
