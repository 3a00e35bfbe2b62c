"""Bound methods use only the properties that an operator declares, whichever interval rule it shares."""

import itertools
import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certlight import Joint, Linf, Patch, Sparse, margin_bounds
from certlight.bounds import BoundPropagator, operators, trace
from certlight.bounds.interval import Ends
from certlight.bounds.linear.backward import BackwardPropagator
from certlight.bounds.linear.crown import compute_crown_bounds
from certlight.bounds.linear.relaxations import relax_relu
from certlight.bounds.receptive_field import compute_spans, get_covered_mask
from certlight.bounds.rules import rule
from certlight.bounds.rules.activations import bound_monotone, bound_relu
from certlight.bounds.rules.pooling import bound_non_negative_map
from certlight.classifier import compute_margins
from certlight.defenses.affected_region import trace_affected_region
from certlight.errors import InputError, UnsupportedNetwork
from tests.certlight.bounds.test_patch_and_sparse import iterate_corners
from tests.helpers.networks import FunctionModule

LABEL = torch.tensor([0])


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(operators, "OPERATORS", dict(operators.OPERATORS))


@pytest.fixture(params=[bound_monotone, bound_non_negative_map])
def cumsum(request):
    """Return a cumulative sum along the last axis. Its shared rule is correct, but it is not element-wise."""
    rule("cumsum")(request.param)
    return FunctionModule(lambda x: x.cumsum(-1))


def build_head(weight, bias):
    """Return a layer with the logits (weight . x + bias, 0)."""
    layer = nn.Linear(len(weight), 2).double()
    layer.load_state_dict({"weight": torch.tensor([weight, [0.0] * len(weight)]), "bias": torch.tensor([bias, 0.0])})
    return layer


def compute_exact_margins(network, inputs):
    return torch.stack([compute_margins(network(x), LABEL) for x in inputs]).amin(0)


def iterate_box_corners(x, threat):
    lower, upper = threat.get_input_bounds(x)
    for mask in itertools.product([True, False], repeat=x.numel()):
        yield torch.where(torch.tensor(mask).view_as(x), lower, upper)


@pytest.fixture
def problem(cumsum):
    """Return a network and an image whose margin is 2, and becomes -2 if the first of the four pixels is set to 1."""
    network = nn.Sequential(cumsum, nn.Flatten(), build_head([-1.0] * 4, 2.0), build_head([1.0, 0.0], 0.0))
    return network, torch.zeros(1, 1, 1, 4).double()


def test_patch_bound_of_cumsum_equals_brute_force(problem):
    network, x = problem
    expected = compute_exact_margins(network, iterate_corners(x, [[0], [1], [2], [3]]))
    with torch.no_grad():
        bounds = margin_bounds(network, x, LABEL, Patch(1))
    assert expected[0, 1] == -2
    torch.testing.assert_close(bounds, expected)


def test_patch_bound_of_cumsum_is_unsound_if_it_is_falsely_declared_elementwise(problem):
    """This shows that the brute-force comparison detects a wrong locality."""
    network, x = problem
    rule("cumsum", is_elementwise=True)(bound_monotone)
    with torch.no_grad():
        assert margin_bounds(network, x, LABEL, Patch(1))[0, 1] > 0


def test_sparse_bound_rejects_cumsum_before_first_layer(problem):
    with pytest.raises(UnsupportedNetwork, match="first to combine pixels"):
        margin_bounds(*problem, LABEL, Sparse(1))


def test_sparse_bound_of_cumsum_after_first_layer_is_below_brute_force(problem):
    network, x = problem
    network = nn.Sequential(nn.Conv2d(1, 1, 1).double(), network)
    expected = compute_exact_margins(network, iterate_corners(x, [[0], [1], [2], [3]]))
    assert (margin_bounds(network, x, LABEL, Sparse(1)) <= expected).all()


@pytest.mark.parametrize("method", ["crown-ibp", "crown", "alpha-crown"])
@pytest.mark.parametrize("is_affine", [False, True])
def test_crown_bound_of_cumsum_is_sound_and_exact_only_if_declared_affine(method, is_affine):
    rule("cumsum", is_affine=is_affine)(bound_non_negative_map)
    network = nn.Sequential(FunctionModule(lambda x: x.cumsum(-1)), build_head([1.0, -1.0, 1.0, -1.0], 2.0))
    x = torch.full((1, 4), 0.5).double()
    expected = compute_exact_margins(network, iterate_box_corners(x, Linf(0.25)))
    bounds = margin_bounds(network, x, LABEL, Linf(0.25), method)
    assert (bounds <= expected).all()
    assert torch.allclose(bounds, expected) == is_affine


def test_crown_does_not_relax_operator_that_shares_relu_rule():
    rule("relu6")(bound_relu)
    x = torch.rand(1, 2)
    graph = trace(FunctionModule(F.relu6), x)
    crown = compute_crown_bounds(BackwardPropagator(BoundPropagator(graph, x), x), x, Linf(0.1))
    assert not crown.relu_input_bounds


def test_norm_product_rejects_cumsum_without_lipschitz_constant(problem):
    with pytest.raises(UnsupportedNetwork, match="Lipschitz"):
        margin_bounds(*problem, LABEL, Joint(0.25, 0), "norm-product")


def test_norm_product_applies_declared_lipschitz_constant():
    rule("cumsum", lipschitz_constant=4)(bound_monotone)
    network = nn.Sequential(FunctionModule(lambda x: x.cumsum(-1)), build_head([0.0, 0.0, 0.0, -1.0], 2.0))
    x = torch.full((1, 4), 0.5).double()
    expected = compute_exact_margins(network, iterate_box_corners(x, Linf(0.25)))
    bounds = margin_bounds(network, x, LABEL, Joint(0.25, 0), "norm-product")
    assert (bounds <= expected).all()
    torch.testing.assert_close(bounds, expected)


def test_affected_region_rejects_cumsum(cumsum):
    network = nn.Sequential(nn.Conv2d(1, 2, 1), cumsum)
    with pytest.raises(UnsupportedNetwork, match="cumsum"):
        trace_affected_region(network, torch.rand(1, 1, 4, 4), Patch(1))


def test_spans_of_declared_elementwise_operator_equal_brute_force():
    rule("sinh", is_elementwise=True)(bound_monotone)
    body = nn.Sequential(nn.Conv2d(1, 2, (1, 3)), FunctionModule(torch.sinh))
    x = torch.rand(1, 1, 1, 6)
    graph = trace(nn.Sequential(body, nn.Flatten()), x)
    (map_id,) = graph.get_source_ids(graph.nodes[-1])
    perturbed = x + torch.eye(6).view(6, 1, 1, 6)
    expected = (body(perturbed) - body(x)).abs().amax((1, 2)) > 1e-5
    assert torch.equal(get_covered_mask(compute_spans(graph, 1, 1)[map_id], 4), expected)


@pytest.mark.parametrize("properties", [{}, {"is_elementwise": True}], ids=str)
def test_patch_bound_of_user_rule_is_exact_with_or_without_declared_locality(properties):
    @rule("square", **properties)
    def bound_square(call, input):
        lower, upper = input.ends()
        return Ends(lower.clamp(min=0).minimum(upper).square(), lower.square().maximum(upper.square()))

    network = nn.Sequential(FunctionModule(torch.square), nn.Flatten(), build_head([1.0, -2.0, 3.0, -4.0], 2.0))
    x = torch.rand(1, 1, 2, 2).double()
    expected = compute_exact_margins(network, iterate_corners(x, [[0], [1], [2], [3]]))
    with torch.no_grad():
        torch.testing.assert_close(margin_bounds(network, x, LABEL, Patch(1)), expected)


def test_operator_without_rounding_model_gets_normwise_error(cumsum):
    """Summed from left to right, float32 drops every 1 after the first term, and the margin is -500 instead of 500."""
    scales = torch.tensor([2.0**24, *[1.0] * 1000, -(2.0**24)])
    network = nn.Sequential(
        FunctionModule(lambda x: x * scales), cumsum, FunctionModule(lambda x: x[:, -1:]), build_head([1.0], -500.0)
    )
    assert margin_bounds(network.float(), torch.ones(1, 1002), LABEL, Linf(0))[0, 1] <= -500


@pytest.mark.parametrize(
    "convolve",
    [
        lambda x, weight: F.conv2d(x, weight, None, 2, 1),
        lambda x, weight: F.conv2d(padding=1, input=x, stride=2, weight=weight),
    ],
    ids=["positional", "keyword"],
)
def test_trace_binds_arguments_and_defaults_to_names(convolve):
    weight = torch.rand(2, 1, 3, 3)
    graph = trace(FunctionModule(lambda x: convolve(x, weight).flatten(1)), torch.rand(1, 1, 4, 4))
    arguments = graph.nodes[0].arguments
    assert torch.equal(arguments["weight"], weight)
    assert [arguments[name] for name in ("bias", "stride", "padding", "dilation", "groups")] == [None, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "properties", "message"),
    [
        ("cumsumm", {}, "got 'cumsumm'"),
        ("cumsum", {"is_linear": True}, "is_linear requires is_affine"),
        ("cumsum", {"lipschitz_constant": math.nan}, "lipschitz_constant must be"),
        ("cumsum", {"relaxation": relax_relu}, "relaxation must be"),
    ],
)
def test_rule_rejects_invalid_declaration(name, properties, message):
    with pytest.raises(InputError, match=message):
        rule(name, **properties)(bound_monotone)


def test_crown_rejects_threat_without_declared_norm():
    @dataclass(frozen=True)
    class UndeclaredThreat(Linf):
        def contains(self, x, candidate):
            return torch.ones(len(x), dtype=torch.bool)

    x = torch.rand(1, 2)
    backward = BackwardPropagator(BoundPropagator(trace(nn.Linear(2, 2), x), x), x)
    with pytest.raises(UnsupportedNetwork, match="does not declare"):
        compute_crown_bounds(backward, x, UndeclaredThreat(0.1))
