"""Bounds and attacks under joint input and weight perturbations."""

import copy
import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from certlight import Joint, Linf, evaluate, margin_bounds
from certlight.attacks import PGD, JointPGD, SharedJointPGD
from certlight.attacks.joint_pgd import JointExamples, run_with_offsets
from certlight.bounds import BoundPropagator, trace
from certlight.bounds.joint.perturbed_weights import PerturbedWeights
from certlight.certifiers import NormProduct
from certlight.classifier import compute_margins, get_min_margin
from certlight.errors import CertlightError, InputError, UnsupportedNetwork
from certlight.evaluation import UnsoundCertificate, evaluate_grid
from certlight.networks import ARCHITECTURES, Normalize
from tests.helpers.certifiers import UnsoundCertifier
from tests.helpers.networks import FunctionModule, problems, randomize_weights

METHODS = ("ibp", "norm-product")
joint_threats = st.builds(
    Joint, st.sampled_from([0, 0.01, 0.2]), st.sampled_from([0, 0.002, 0.1]), st.booleans(), st.booleans()
)


@st.composite
def dense_problems(draw):
    """Generate a random dense network, inputs, labels and a joint threat."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    widths = [*draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)), 3]
    layers = [Normalize([0.3], [-0.5])]
    for input_count, output_count in itertools.pairwise(widths):
        layers.append(nn.Linear(input_count, output_count, bias=draw(st.booleans())))
        layers.append(draw(st.sampled_from([nn.ReLU(), nn.Tanh(), nn.BatchNorm1d(output_count)])))
    threat = draw(joint_threats)
    has_layer_radii = draw(st.booleans())
    if has_layer_radii:
        radii = [draw(st.sampled_from([0, 0, 0.05, 0.3])) for _ in widths[1:]]
        threat = Joint(threat.eps, radii, threat.relative, threat.biases)
    network = randomize_weights(nn.Sequential(*layers[:-1])).double()
    return network, torch.rand(3, widths[0]).double(), torch.randint(3, (3,)), threat


@pytest.fixture
def linear_problem():
    """Return a linear network, and one batch (x, y) that it classifies correctly."""
    network = nn.Linear(20, 5)
    x = torch.rand(100, 20)
    return network, (x, network(x).argmax(1))


def assert_examples_are_valid(examples, network, x, threat):
    """Check that inputs and offsets lie inside `threat`, and that they produce the reported scores."""
    assert threat.contains(x, examples.inputs).all()
    radii = threat.compute_parameter_radii(network)
    expected_scores = []
    for index in range(len(x)):
        offsets = examples.offsets(index)
        assert all(offset.abs().max() <= radii[name] for name, offset in offsets.items())
        expected_scores.append(run_with_offsets(network, offsets, examples.inputs[index, None]))
    torch.testing.assert_close(examples.scores, torch.cat(expected_scores))


def search_min_margins(network, x, y, threat):
    """Return the (batch, classes) minimum margins over random corners of the set and the results of joint attacks."""
    lower, upper = threat.input_threat.get_input_bounds(x)
    radii = threat.compute_parameter_radii(network)
    all_scores = []
    for _ in range(10):
        offsets = {name: radii[name] * torch.randn_like(network.get_parameter(name)).sign() for name in radii}
        all_scores.append(run_with_offsets(network, offsets, lower.lerp(upper, torch.rand_like(x).round())))
    for attack in (JointPGD(5), JointPGD(3, targets=2), SharedJointPGD(3)):
        examples = attack(network, x, y, threat)
        assert_examples_are_valid(examples, network, x, threat)
        all_scores.append(examples.scores)
    return torch.stack([compute_margins(scores, y) for scores in all_scores]).amin(0)


@given(dense_problems())
def test_ibp_and_norm_product_are_sound_on_a_dense_network(problem):
    ibp_margins = margin_bounds(*problem, "ibp")
    assert (ibp_margins <= search_min_margins(*problem) + 1e-10).all()
    assert (margin_bounds(*problem, "norm-product") <= ibp_margins + 1e-10).all()


@settings(max_examples=25)
@given(problems(), joint_threats)
def test_ibp_is_sound_on_any_network_and_attacks_leave_its_weights_unchanged(problem, threat):
    network, x, y = problem
    expected_state = copy.deepcopy(network.state_dict())
    assert (margin_bounds(network, x, y, threat) <= search_min_margins(network, x, y, threat) + 1e-10).all()
    torch.testing.assert_close(network.state_dict(), expected_state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in network.parameters())


def test_bounds_and_joint_pgd_agree_with_an_enumeration_of_corners():
    network = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 2, bias=False)).double()
    nn.init.constant_(network[0].bias, 2)
    x = torch.tensor([[0.5]]).double()
    y = torch.tensor([0])
    threat = Joint(0.1, [0.05, 0.02])
    corner_margins = []
    for signs in itertools.product([-1.0, 1.0], repeat=9):
        input_sign, first_signs, bias_signs, second_signs = torch.tensor(signs).double().split([1, 2, 2, 4])
        offsets = {
            "0.weight": 0.05 * first_signs.view(2, 1),
            "0.bias": 0.05 * bias_signs,
            "2.weight": 0.02 * second_signs.view(2, 2),
        }
        scores = run_with_offsets(network, offsets, x + 0.1 * input_sign)
        corner_margins.append(compute_margins(scores, y)[0, 1].item())
    for method in METHODS:
        assert margin_bounds(network, x, y, threat, method)[0, 1] <= min(corner_margins)
    # The shift keeps the sample correct, so that the attack does not stop early.
    shifted_network = FunctionModule(lambda x, module: module(x) + x.new_tensor([100, 0]), network)
    attacked_margin = compute_margins(JointPGD()(shifted_network, x, y, threat).scores, y)[0, 1].item() - 100
    assert attacked_margin == pytest.approx(min(corner_margins))


def test_bounds_hold_when_increasing_all_weights_does_not_maximize_an_activation():
    """A bound that takes the forward pass with all weights increased as the maximum gives an unsound -0.464."""
    network = nn.Sequential(
        nn.Linear(1, 2, bias=False), nn.ReLU(), nn.Linear(2, 1, bias=False), nn.ReLU(), nn.Linear(1, 2, bias=False)
    )
    for layer, weight in zip(network[::2], ([[1], [1]], [[1, -1]], [[0], [1]]), strict=True):
        layer.weight.data = torch.tensor(weight).double()
    x = torch.ones(1, 1).double()
    y = torch.tensor([0])
    worst_offsets = {
        "0.weight": x.new_tensor([[0.1], [-0.1]]),
        "2.weight": x.new_tensor([[0.1, 0.1]]),
        "4.weight": x.new_tensor([[-0.1], [0.1]]),
    }
    assert compute_margins(run_with_offsets(network, worst_offsets, x), y)[0, 1].item() == pytest.approx(-0.48)
    assert margin_bounds(network, x, y, Joint(0, 0.1), "norm-product")[0, 1].item() == pytest.approx(-0.504)
    assert margin_bounds(network, x, y, Joint(0, 0.1))[0, 1] <= -0.48


@pytest.mark.parametrize("layer_index", range(3))
@torch.no_grad()
def test_norm_product_matches_the_closed_form_for_one_perturbed_layer(layer_index):
    network = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)).double()
    x = torch.rand(1, 5).double()
    y = torch.tensor([0])
    eps = 0.02
    weight_radius = 0.03
    *hidden_weights, last_weight = [layer.weight for layer in network[::2]]
    norms = [weight.abs().sum(1).max() for weight in hidden_weights]
    norms.append((last_weight[0] - last_weight[1]).abs().sum())
    # A margin is the difference of two rows of the last layer, and both are perturbed.
    row_radius = 2 * weight_radius if layer_index == 2 else weight_radius
    input_radius = eps * torch.tensor(norms[:layer_index]).prod()
    layer_input = network[: 2 * layer_index](x)
    perturbed_norm = norms[layer_index] + row_radius * layer_input.shape[1]
    output_radius = row_radius * layer_input.abs().sum() + input_radius * perturbed_norm
    expected = compute_margins(network(x), y)[0, 1] - output_radius * torch.tensor(norms[layer_index + 1 :]).prod()
    threat = Joint(eps, [weight_radius if index == layer_index else 0 for index in range(3)], biases=False)
    torch.testing.assert_close(margin_bounds(network, x, y, threat, "norm-product")[0, 1], expected)


@given(problems())
def test_joint_ibp_equals_linf_ibp_at_weight_radius_zero(problem):
    assert torch.equal(margin_bounds(*problem, Joint(0.02, 0)), margin_bounds(*problem, Linf(0.02)))


@pytest.mark.parametrize(
    ("name", "options"), [("mlp", {"hidden": [6]}), ("cnn", {"convolutions": [(2, 2, 2, 0)], "hidden": []})]
)
def test_certified_predictions_are_unchanged_by_8_bit_quantization(name, options):
    network = randomize_weights(ARCHITECTURES[name]((1, 4, 4), 3, **options))
    x = torch.rand(3000, 1, 4, 4)
    network[-1].bias.data -= network(x).mean(0)
    y = network(x).argmax(1)
    threat = Joint(0, 1 / 254, relative=True)
    quantized_network = copy.deepcopy(network)
    for layer in threat.get_layers(quantized_network).values():
        quantization_step = layer.weight.abs().max().item() / 127
        for parameter in layer.parameters():
            parameter.data = (parameter / quantization_step).round() * quantization_step
    is_certified = get_min_margin(margin_bounds(network, x, y, threat), y) > 0
    is_changed = quantized_network(x).argmax(1) != y
    assert is_certified.sum() > 1000
    assert is_changed.any()
    assert not (is_certified & is_changed).any()


def test_joint_ibp_gradients_match_finite_differences():
    network = randomize_weights(ARCHITECTURES["cnn"]((1, 4, 4), 3, [(2, 3, 1, 1)], [4])).double()
    x = torch.rand(2, 1, 4, 4).double()
    y = torch.tensor([0, 2])
    threat = Joint(0.05, 0.02, relative=True)
    parameters = tuple(network.parameters())
    assert torch.autograd.gradcheck(lambda *_: margin_bounds(network, x, y, threat), parameters, fast_mode=True)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(2, 2)), r"'0' \(Conv2d\)"),
        (nn.Sequential(nn.Flatten(), nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 2)), r"'2' \(GELU\)"),
        (
            nn.Sequential(
                nn.Flatten(), FunctionModule(lambda x, layer: x + layer(x), nn.Linear(4, 4)), nn.Linear(4, 2)
            ),
            "'1'.*branches",
        ),
    ],
)
def test_norm_product_rejects_an_unsupported_layer_by_name(network, message):
    batch = torch.rand(2, 1, 2, 2), torch.tensor([0, 1])
    with pytest.raises(UnsupportedNetwork, match=message):
        evaluate(network, [batch], Joint(0.1, 0.1), certifiers=[NormProduct()])
    assert evaluate(network, [batch], Joint(0.1, 0.1)).certifiers == ["ibp"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, layer: x @ layer.weight.T,
        lambda x, layer: layer(x) * layer.weight.abs().max().item(),
        lambda x, layer: F.linear(x, 2 * layer.weight, layer.bias),
    ],
)
def test_bounds_and_joint_pgd_reject_a_weight_used_outside_its_layer(forward):
    network = FunctionModule(forward, nn.Linear(4, 2))
    x = torch.rand(2, 4)
    y = torch.tensor([0, 1])
    with pytest.raises(UnsupportedNetwork, match=r"layers\.0"):
        margin_bounds(network, x, y, Joint(0.1, 0.1))
    with pytest.raises(InputError, match=r"layers\.0"):
        JointPGD()(network, x, y, Joint(0.1, 0.1))


def test_ibp_is_sound_for_a_layer_that_is_called_twice():
    network = FunctionModule(lambda x, layer: layer(layer(x).relu()), nn.Linear(3, 3)).double()
    x = torch.rand(4, 3).double()
    y = torch.arange(4) % 3
    threat = Joint(0.05, 0.1)
    assert (margin_bounds(network, x, y, threat) <= search_min_margins(network, x, y, threat)).all()


@pytest.mark.parametrize("weight_eps", [-1, float("nan"), [], [0.1, "a"], "0.1"])
def test_joint_threat_rejects_an_invalid_weight_radius(weight_eps):
    with pytest.raises(InputError, match="weight_eps"):
        Joint(0.1, weight_eps)


@pytest.fixture
def two_layer_problem():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.rand(1, 2), torch.tensor([0])


def test_joint_threat_rejects_a_wrong_number_of_radii(two_layer_problem):
    with pytest.raises(InputError, match="3 radii for 2 layers"):
        margin_bounds(*two_layer_problem, Joint(0, [0, 0, 1]))


def test_joint_threat_rejects_shared_weights(two_layer_problem):
    network, x, y = two_layer_problem
    network[1].weight = network[0].weight
    with pytest.raises(InputError, match="share"):
        margin_bounds(network, x, y, Joint(0, 0.1))


def test_joint_threat_rejects_a_parametrized_weight(two_layer_problem):
    network, x, y = two_layer_problem
    nn.utils.parametrizations.weight_norm(network[0])
    with pytest.raises(InputError, match="computes its own"):
        margin_bounds(network, x, y, Joint(0, 0.1))


def test_pgd_rejects_a_joint_threat(two_layer_problem):
    with pytest.raises(InputError, match="needs a Linf"):
        PGD()(*two_layer_problem, Joint(0.1, 0.1))


def test_evaluation_is_exact_on_a_linear_network_and_shared_weights_are_weaker(linear_problem):
    network, batch = linear_problem
    result = evaluate(network, [batch], Joint(0, 0.005))
    assert result.certified > 0
    assert result.certified == result.attacked
    assert result.attacked < result.baseline_accuracies["shared weights"] < 1


def test_audit_saves_the_weight_offsets_of_a_counterexample(linear_problem, tmp_path):
    network, batch = linear_problem
    with pytest.raises(UnsoundCertificate) as error_info:
        evaluate(
            network,
            [batch],
            Joint(0, 0.01),
            attacks=[JointPGD()],
            certifiers=[UnsoundCertifier()],
            output_directory=tmp_path,
        )
    counterexample = torch.load(error_info.value.path, weights_only=True)
    scores = run_with_offsets(network, counterexample["offsets"], counterexample["adversarial"][None])
    assert scores.argmax() != counterexample["label"]


@dataclass
class FalseSuccessAttack(JointPGD):
    """Reports negated scores for the clean inputs, with an offset that is equal for all logits."""

    bias_offset: float = 0.0

    def search(self, classifier, x, *_):
        return JointExamples(x, -classifier(x).detach(), lambda index: {"bias": torch.full((5,), self.bias_offset)})


def test_evaluator_recomputes_predictions_from_weight_offsets(linear_problem):
    network, batch = linear_problem
    assert evaluate(network, [batch], Joint(0, 0.01), attacks=[FalseSuccessAttack()]).attacked == 1


def test_evaluator_rejects_offsets_outside_radius(linear_problem):
    network, batch = linear_problem
    with pytest.raises(CertlightError, match="outside"):
        evaluate(network, [batch], Joint(0, 0.01), attacks=[FalseSuccessAttack(bias_offset=0.02)])


# The weights of the trapezoid rule at the radius factors 0, 1 and 3, divided by their extent.
TRAPEZOID_WEIGHTS = torch.tensor([0.5, 1.5, 1]) / 3


def test_radius_grid_is_monotone_and_has_the_trapezoid_area(linear_problem):
    network, batch = linear_problem
    grid = evaluate_grid(network, [batch], Joint(0.01, 0.002), [1, 3], attacks=[JointPGD(5)])
    assert grid["eps"] == [0, 0.01, 0.03]
    assert grid["weight_eps"] == [0, 0.002, 0.006]
    attacked = torch.tensor(grid["attacked"])
    certified = torch.tensor(grid["certified"])
    assert attacked[0, 0] == 1
    assert (attacked.diff(dim=0) <= 0).all()
    assert (attacked.diff(dim=1) <= 0).all()
    assert (certified <= attacked).all()
    assert grid["area"]["certified"] == pytest.approx(TRAPEZOID_WEIGHTS @ certified @ TRAPEZOID_WEIGHTS)
    input_only_grid = evaluate_grid(network, [batch], Joint(0.01, 0), [1, 3], attacks=[])
    assert input_only_grid["area"] == {"attacked": None, "certified": pytest.approx(TRAPEZOID_WEIGHTS @ certified[0])}


@pytest.mark.parametrize("build_layer", [lambda: nn.Linear(3, 2), lambda: nn.Conv2d(2, 4, 2, 2, 1, groups=2)])
def test_interval_weights_of_one_layer_give_exact_bounds(build_layer):
    """On a positive input, each output is maximal with all weights increased, and minimal with all decreased."""
    network = nn.Sequential(build_layer(), nn.Flatten()).double()
    threat = Joint(0, 0.1)
    x = torch.rand(2, 2, 3, 3).double()
    graph = trace(network, x)
    radii = threat.compute_parameter_radii(network)
    perturbed_weights = PerturbedWeights(graph, network, threat)
    propagator = BoundPropagator(graph, x, weight_radii=perturbed_weights.compute_weight_radii(x))
    expected = tuple(run_with_offsets(network, {name: sign * radii[name] for name in radii}, x) for sign in (-1, 1))
    torch.testing.assert_close(propagator.propagate_bounds(x, x).ends(), expected)
