"""CROWN-IBP, CROWN and alpha-CROWN."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from certlight import L2, Joint, Linf, evaluate, margin_bounds
from certlight.attacks import PGD
from certlight.bounds import BoundPropagator, trace
from certlight.bounds.linear.backward import BackwardPropagator
from certlight.bounds.linear.coefficients import LinearCoefficients, make_neuron_coefficients
from certlight.bounds.linear.crown import compute_crown_bounds
from certlight.bounds.linear.lowering import lower_to_relus
from certlight.certifiers import CROWN
from certlight.classifier import compute_margins, get_min_margin
from certlight.errors import UnsupportedNetwork
from certlight.networks import ARCHITECTURES, mlp
from tests.certlight.bounds.test_patch_and_sparse import LOCAL_BLOCKS
from tests.helpers.networks import FunctionModule, add_head, problems, randomize_weights, search_min_margins

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

METHODS = ("ibp", "crown-ibp", "crown", "alpha-crown")
EXTRA_BLOCKS = [
    lambda: nn.MaxPool2d(2, 1, 1, 2),
    lambda: FunctionModule(lambda x: x + x),
    lambda: FunctionModule(lambda x: x.chunk(2, 3)[0]),
]
CLAMPS = [
    nn.ReLU6,
    lambda: nn.Hardtanh(0, 0.2),
    lambda: nn.Hardtanh(-0.1, 0.3),
    lambda: FunctionModule(lambda x: x.clamp(max=0.1)),
    lambda: FunctionModule(lambda x: torch.clamp_min(x, -0.2)),
    lambda: FunctionModule(lambda x: x.clip(0.3, 0.1)),
    lambda: FunctionModule(lambda x: x.clamp(0, float("inf"))),
]


@st.composite
def draw_relu_problem(draw, build_activation=nn.ReLU):
    """Return a random piecewise linear network, with inputs and labels."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    layers = []
    for build_block in draw(st.lists(st.sampled_from(LOCAL_BLOCKS + EXTRA_BLOCKS), min_size=1, max_size=3)):
        layers.append(build_block())
        if draw(st.booleans()):
            layers.append(build_activation())
    body = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), build_activation(), *layers)
    network = nn.Sequential(add_head(body, (2, 9, 8), 6), build_activation(), nn.Linear(6, 3))
    return network.double(), torch.rand(2, 2, 9, 8).double(), torch.randint(3, (2,))


def count_clamps(graph):
    operators = [node.operator for node in graph.nodes]
    return sum(operator.is_elementwise and not (operator.is_affine or operator.is_relu) for operator in operators)


@settings(max_examples=50)
@given(
    st.one_of(problems(), draw_relu_problem(), draw_relu_problem()),
    st.sampled_from([Linf(0.003), Linf(0.05), L2(0.2)]),
)
def test_margin_bounds_are_sound_and_tighten_with_each_method(problem, threat):
    network, x, y = problem
    bounds = [margin_bounds(network, x, y, threat, method) for method in METHODS]
    for looser, tighter in itertools.pairwise(bounds):
        assert (looser <= tighter + 1e-12).all()
    x_adv = PGD(5, early_stop=False)(network, x, y, threat, target=(y + 1) % 2)
    assert (bounds[-1] <= compute_margins(network(x_adv), y) + 1e-9).all()
    if isinstance(threat, Linf):
        assert (bounds[-1] <= search_min_margins(network, x, y, threat, 5) + 1e-9).all()


@pytest.mark.parametrize("build_clamp", CLAMPS)
@settings(max_examples=5)
@given(st.data())
def test_lower_to_relus_preserves_values_and_intervals_of_clamps(build_clamp, data):
    network, x, y = data.draw(draw_relu_problem(build_clamp))
    threat = Linf(0.05)
    graph = trace(network, x)
    lowered_graph = lower_to_relus(graph)
    assert count_clamps(lowered_graph) == 0
    torch.testing.assert_close(
        BoundPropagator(lowered_graph, x).compute_activations(x)[lowered_graph.output_id], network(x)
    )
    lower, upper = threat.get_input_bounds(x)
    expected = BoundPropagator(graph, x).propagate_bounds(lower, upper).ends()
    torch.testing.assert_close(BoundPropagator(lowered_graph, x).propagate_bounds(lower, upper).ends(), expected)
    bounds = margin_bounds(network, x, y, threat, "alpha-crown")
    assert (bounds <= search_min_margins(network, x, y, threat, 5) + 1e-9).all()


@pytest.mark.parametrize("limit", [1e4, 1e7, 1e30])
def test_crown_loses_no_precision_to_an_unreached_clamp(limit):
    first_layer = nn.Linear(4, 8)
    last_layer = nn.Linear(8, 3)
    x = torch.rand(16, 4)
    y = torch.arange(16) % 3
    clamped_network = nn.Sequential(first_layer, nn.Hardtanh(-limit, limit), last_layer)
    bounds = margin_bounds(clamped_network, x, y, Linf(0.05), "crown")
    expected = margin_bounds(nn.Sequential(first_layer, last_layer), x, y, Linf(0.05), "crown")
    torch.testing.assert_close(bounds, expected, atol=5e-5, rtol=0)  # the clamp's extra nodes add to the rounding term


def test_lower_to_relus_keeps_a_clamp_with_tensor_limits():
    network = nn.Sequential(
        nn.Linear(2, 2), FunctionModule(lambda x: x.clamp(max=torch.tensor([0.1, 0.2]))), nn.Linear(2, 2)
    )
    assert count_clamps(lower_to_relus(trace(network, torch.rand(2, 2)))) == 1


@given(draw_relu_problem())
def test_crown_equals_the_tangent_if_all_neurons_are_stable(problem):
    network, x, y = problem
    x = (0.1 + 0.8 * x).requires_grad_()
    if any(node.function.__name__ == "chunk" for node in trace(network, x).nodes):
        return  # linear bounds relax `chunk` to its interval
    eps = 1e-8
    clean_margins = compute_margins(network(x), y)
    gradients = [torch.autograd.grad(margins.sum(), x, retain_graph=True)[0].flatten(1) for margins in clean_margins.T]
    for threat, dual_norm in ((Linf(eps), 1), (L2(eps), 2)):
        slopes = (clean_margins - margin_bounds(network, x.detach(), y, threat, "crown")) / eps
        torch.testing.assert_close(slopes, torch.stack(gradients, 1).norm(dual_norm, 2), atol=1e-4, rtol=1e-4)


@given(draw_relu_problem())
@torch.no_grad()
def test_crown_gives_equal_bounds_for_windowed_and_dense_coefficients(problem):
    network, x, _ = problem
    graph = lower_to_relus(trace(network, x))
    crown = compute_crown_bounds(BackwardPropagator(BoundPropagator(graph, x), x), x, Linf(0.05))
    for node_id, shape in graph.shapes.items():
        if len(shape) != 3 or node_id == 0:
            continue
        neurons = torch.tensor([0, math.prod(shape) // 2, math.prod(shape) - 1])
        coefficients = make_neuron_coefficients(shape, torch.tensor([1, 0, 1]), neurons, x.new_tensor([1, -1]))
        dense_coefficients = coefficients.to_dense()
        assert isinstance(dense_coefficients, LinearCoefficients)
        assert dense_coefficients.coefficients.abs().sum() == 6
        expected = crown.compute_lower_bounds(node_id, dense_coefficients)
        torch.testing.assert_close(crown.compute_lower_bounds(node_id, coefficients), expected)


def test_margin_bounds_match_a_manual_calculation():
    """The margin is 1 - relu(x) - relu(-x) on [-1, 2], where the upper relaxations add up to (x + 4) / 3."""
    network = nn.Sequential(nn.Linear(1, 2, bias=False), nn.ReLU(), nn.Linear(2, 2))
    network[0].weight.data = torch.tensor([[1.0], [-1]])
    network[2].weight.data = torch.tensor([[0.0, 0], [1, 1]])
    network[2].bias.data = torch.tensor([1.0, 0])
    x = torch.tensor([[0.5]]).double()
    y = torch.tensor([0])
    threat = Linf(1.5, valid_range=(-9, 9))
    bounds = [margin_bounds(network.double(), x, y, threat, method)[0, 1].item() for method in METHODS]
    assert bounds == pytest.approx([-2, -1, -1, -1])


def test_crown_ibp_passes_gradcheck():
    network = randomize_weights(ARCHITECTURES["cnn"]((1, 4, 4), 3, [(2, 3, 1, 1), (2, 2, 2, 0)], [4])).double()
    x = torch.rand(2, 1, 4, 4).double()
    y = torch.tensor([0, 2])

    def compute_bounds(*_):
        return margin_bounds(network, x, y, Linf(0.05), "crown-ibp")

    assert torch.autograd.gradcheck(compute_bounds, tuple(network.parameters()), fast_mode=True)


def test_crown_keeps_ibp_bounds_above_max_multiplications():
    network = mlp((4,), 3, [7, 6])
    x = torch.rand(20, 4)
    network[-1].bias.data -= network(x).mean(0)
    y = network(x).argmax(1)
    result = evaluate(network, [(x, y)], Linf(0.3), attacks=[], certifiers=[CROWN(max_multiplications=1)])
    ibp_margins = get_min_margin(margin_bounds(network, x, y, Linf(0.3)), y)
    torch.testing.assert_close(result.margins, ibp_margins)
    assert (CROWN()(network, x, y, Linf(0.3)) > ibp_margins + 1e-3).any()


def test_crown_rejects_a_joint_threat():
    with pytest.raises(UnsupportedNetwork, match="Linf or L2"):
        margin_bounds(nn.Linear(2, 2), torch.rand(1, 2), torch.tensor([0]), Joint(0.1, 0.1), "crown")


@pytest.mark.parametrize(
    "pool", [lambda x: F.max_pool2d(x[:, 0], 3, 1, 1), lambda x: F.max_pool1d(torch.flatten(input=x, start_dim=1), 2)]
)
def test_alpha_crown_is_sound_for_pooling_without_a_channel_axis(pool):
    network = add_head(FunctionModule(pool), (1, 4, 4)).double()
    x = torch.rand(20, 1, 4, 4).double()
    y = torch.arange(20) % 3
    min_margins = search_min_margins(network, x, y, Linf(0.02))
    assert (margin_bounds(network, x, y, Linf(0.02), "alpha-crown") <= min_margins + 1e-9).all()


@pytest.mark.parametrize("magnitude", [1e4, 1e5])
@torch.no_grad()
def test_crown_gives_no_false_certificate_where_large_activations_cancel(magnitude):
    """Both neurons stay active, so the true margin is known. It is set to just below 0."""
    for _ in range(12):
        network = mlp((8,), 2, [2])
        x = 0.2 + 0.6 * torch.rand(1, 8)
        y = torch.tensor([0])
        first_layer, last_layer = network[1::2]
        weights = magnitude * torch.rand(8)
        first_layer.weight.data = torch.stack([weights / 0.37, (weights + torch.rand(8)) / 0.41])
        first_layer.bias.data = magnitude / torch.tensor([0.37, 0.41])
        last_layer.weight.data = torch.tensor([[0.37, -0.41], [0, 0]])
        output_weights = last_layer.weight[0].double()
        slope = output_weights @ first_layer.weight.double()
        min_margin = (x[0].double() - 0.1 * slope.sign()) @ slope + output_weights @ first_layer.bias.double()
        last_layer.bias.data = torch.tensor([-min_margin - 2e-8 * magnitude, 0]).float()
        assert margin_bounds(network, x, y, Linf(0.1), "crown")[0, 1] < 0
        assert evaluate(network, [(x, y)], Linf(0.1), attacks=[], budget=5, audit=0).certified == 0
