"""Each attack against its published formula, a closed form or brute force."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certlight import L2, Linf, Sparse, attacks
from certlight.attacks.base import Criterion
from certlight.attacks.losses import build_targeted_loss, dlr_loss
from certlight.attacks.transforms import apply_input_diversity
from certlight.classifier import compute_margins
from certlight.randomness import SampleDraws
from tests.helpers.networks import FunctionModule

EPS = 0.05


def build_small_network():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(3 * 6 * 8, 5)).double()


@pytest.fixture
def problem():
    return build_small_network(), torch.rand(4, 2, 8, 10).double(), torch.arange(4)


@pytest.fixture
def linear_problem():
    """Return a linear network, inputs far from the limits of the valid range, and their predicted labels."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(36, 6))
    x = torch.rand(60, 1, 6, 6) * 0.4 + 0.3
    with torch.no_grad():
        network[1].bias.copy_(-0.5 * network[1].weight.sum(1))
    return network, x, network(x).argmax(1)


@torch.no_grad()
def compute_boundary_distances(network, x, y, threat_class):
    """Return the (batch,) exact distances to the decision boundary of the network of `linear_problem`."""
    dual_order = {L2: 2, Linf: 1}[threat_class]
    weight_differences = network[1].weight[y, None] - network[1].weight
    distances = compute_margins(network(x), y) / weight_differences.norm(dual_order, 2)
    return distances.nan_to_num(torch.inf).amin(1)


def run_reference_attack(loss, x, steps=10, momentum=0.0, nesterov=False, scales=1, kernel_size=1):
    """Maximize `loss` under Linf with the published update of SI-NI-TI-FGSM, of which the others are special cases."""
    gaussian = torch.linspace(-3, 3, kernel_size).double().square().mul(-0.5).exp()
    kernel = torch.outer(gaussian, gaussian).expand(2, 1, -1, -1)
    step_size = EPS / steps
    look_ahead = step_size * momentum if nesterov else 0.0
    point = x
    velocity = torch.zeros_like(x)
    for _ in range(steps):
        gradient_point = (point + look_ahead * velocity).requires_grad_()
        total_loss = sum(loss(gradient_point / 2**copy_index) for copy_index in range(scales))
        gradient = torch.autograd.grad(total_loss, gradient_point)[0]
        gradient = F.conv2d(gradient, kernel, padding="same", groups=2)
        velocity = momentum * velocity + gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
        point = (point + step_size * velocity.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
    return point


@pytest.mark.parametrize(
    ("attack", "reference_options"),
    [
        (attacks.FGSM(), {"steps": 1}),
        (attacks.IFGSM(), {}),
        (attacks.PGD(10, EPS / 10, random_start=False, early_stop=False), {}),
        (attacks.MIFGSM(), {"momentum": 1}),
        (attacks.DIM(diversity=0), {"momentum": 1}),
        (attacks.NIFGSM(momentum=0.8), {"momentum": 0.8, "nesterov": True}),
        (attacks.TIM(), {"momentum": 1, "kernel_size": 7}),
        (attacks.SIM(), {"momentum": 1, "scales": 5}),
        (attacks.SINITIDIM(diversity=1e-12), {"momentum": 1, "nesterov": True, "scales": 5, "kernel_size": 7}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
@pytest.mark.parametrize("is_targeted", [False, True])
def test_gradient_attack_matches_its_published_update(attack, reference_options, is_targeted, problem):
    network, x, y = problem
    target = y + 1 if is_targeted else None

    def compute_loss(point):
        return -F.cross_entropy(network(point), target) if is_targeted else F.cross_entropy(network(point), y)

    expected = run_reference_attack(compute_loss, x, **reference_options)
    torch.testing.assert_close(attack(network, x, y, Linf(EPS), target=target), expected)


def test_step_ll_targets_the_lowest_logit(problem):
    network, x, y = problem
    target = network(x).argmin(1)
    expected = run_reference_attack(lambda point: -F.cross_entropy(network(point), target), x, steps=1)
    torch.testing.assert_close(attacks.StepLL()(network, x, y, Linf(EPS)), expected)


def test_r_fgsm_splits_the_radius_between_a_random_step_and_a_gradient_step(problem):
    network, x, y = problem
    x = x * 0.8 + 0.1
    radius_fractions = (attacks.RFGSM(noise=0.2)(network, x, y, Linf(EPS)) - x).abs() / EPS
    assert radius_fractions.round(decimals=6).unique().tolist() == [0.6, 1.0]
    assert 0.75 < radius_fractions.mean() < 0.85


@pytest.mark.parametrize(
    ("fusion", "fused_loss"),
    [
        ("logits", lambda a, b, y: F.cross_entropy(0.25 * a + 0.75 * b, y)),
        ("predictions", lambda a, b, y: F.nll_loss((0.25 * a.softmax(1) + 0.75 * b.softmax(1)).log(), y)),
        ("loss", lambda a, b, y: 0.25 * F.cross_entropy(a, y) + 0.75 * F.cross_entropy(b, y)),
    ],
)
def test_ensemble_attack_maximizes_the_fused_loss(fusion, fused_loss, problem):
    first_network, x, y = problem
    second_network = FunctionModule(lambda x, module: 9 * module(x), build_small_network())
    ensemble = attacks.Ensemble([first_network, second_network], fusion, [1, 3])
    expected = run_reference_attack(
        lambda point: fused_loss(first_network(point), second_network(point), y), x, momentum=1
    )
    torch.testing.assert_close(attacks.MIFGSM()(ensemble, x, y, Linf(EPS)), expected)


def test_input_diversity_equals_resizing_padding_and_resizing_back():
    x = torch.rand(2, 3, 40, 60)
    uniform = torch.tensor([[0.1, 0.5, 0.99, 0.3], [0.9, 0.5, 0.5, 0.5]])
    transformed = F.interpolate(F.pad(F.interpolate(x[:1], (42, 63)), (1, 2, 2, 0)), (40, 60))
    torch.testing.assert_close(apply_input_diversity(x, uniform, 0.5), torch.cat([transformed, x[1:]]))


@pytest.mark.parametrize("threat_class", [Linf, L2])
def test_multi_targeted_pgd_reaches_the_optimum_of_a_linear_network(threat_class, linear_problem):
    network, x, y = linear_problem
    distances = compute_boundary_distances(network, x, y, threat_class)
    eps = distances.sort().values[29:31].mean().item()
    x_adv = attacks.PGD(30, loss="margin", targets=9)(network, x, y, threat_class(eps))
    assert torch.equal(network(x_adv).argmax(1) == y, distances > eps)


def test_dlr_loss_matches_its_formula():
    scores = torch.tensor([[9.0, 1.0, 5.0, 3.0, 0.0]])
    goal = Criterion(torch.tensor([0]))
    targeted_loss = build_targeted_loss(torch.tensor([3]), use_dlr=True)
    assert targeted_loss(scores, goal, None)[0].item() == pytest.approx(-6 / 7)
    assert dlr_loss(100 * scores + 5, goal, None)[0].item() == pytest.approx(-4 / 7)


@pytest.mark.parametrize("threat", [Linf(0.2), L2(1)], ids=str)
def test_pgd_succeeds_on_very_large_logits(threat, linear_problem):
    network, x, y = linear_problem
    x_adv = attacks.PGD(10)(FunctionModule(lambda x, module: 1e6 * module(x), network), x, y, threat)
    assert (network(x_adv).argmax(1) != y).all()


@pytest.mark.parametrize("threat_class", [L2, Linf])
def test_deepfool_overshoots_the_nearest_boundary_by_two_percent(threat_class, linear_problem):
    network, x, y = linear_problem
    expected = 1.02 * (compute_boundary_distances(network, x, y, threat_class) + 1e-4)
    x_adv = attacks.DeepFool()(network, x, y, threat_class(10))
    torch.testing.assert_close((x_adv - x).flatten(1).norm(threat_class.norm, 1), expected)
    assert (network(x_adv).argmax(1) != y).all()


def test_carlini_wagner_finds_the_minimal_perturbation(linear_problem):
    network, x, y = linear_problem
    expected = compute_boundary_distances(network, x, y, L2)
    x_adv = attacks.CarliniWagner(steps=300, rounds=8, lr=0.002, constant=0.01)(network, x, y, L2(10))
    assert (network(x_adv).argmax(1) != y).all()
    # The attack follows the top other logit, whose boundary is occasionally not the nearest.
    assert (x_adv - x).flatten(1).norm(dim=1).isclose(expected, rtol=0.1, atol=0.005).sum() >= 57


def test_carlini_wagner_reaches_a_target_with_confidence_from_saturated_pixels(linear_problem):
    network, x, _ = linear_problem
    x = x.round()
    y = network(x).argmax(1)
    target = (y + 1) % 6
    x_adv = attacks.CarliniWagner(200, 3, 0.2, 10, confidence=0.2)(network, x, y, L2(10), target=target)
    margins = compute_margins(network(x_adv), target)
    assert (margins.sort(1).values[:, 1] >= 0.2).all()


def test_one_pixel_matches_brute_force(linear_problem):
    network, x, _ = linear_problem
    x = x.round()
    y = network(x).argmax(1)
    candidates = [x.flatten(1).index_fill(1, torch.tensor(index), value) for index in range(36) for value in (0, 1)]
    is_robust = torch.stack([network(candidate).argmax(1) == y for candidate in candidates]).all(0)
    assert 5 < is_robust.sum() < 55
    x_adv = attacks.OnePixel(100, 30)(network, x, y, Sparse(1))
    assert torch.equal(network(x_adv).argmax(1) == y, is_robust)


@pytest.mark.parametrize("threat_class", [Linf, L2])
def test_square_approaches_the_optimum_without_gradients(threat_class, linear_problem):
    network, x, y = linear_problem
    distances = compute_boundary_distances(network, x, y, threat_class)
    eps = distances.median().item()
    x_adv = attacks.Square(600)(FunctionModule(lambda x, module: module(x.detach()), network), x, y, threat_class(eps))
    is_correct = network(x_adv).argmax(1) == y
    assert is_correct[distances > eps].all()
    assert is_correct[distances < 0.8 * eps].sum() <= 2


@pytest.mark.parametrize("query_count", [1, 2, 64, 131, 701])
def test_square_uses_exactly_its_queries_on_a_robust_sample(query_count):
    batch_sizes = []

    def compute_constant_scores(x):
        batch_sizes.append(len(x))
        return x.new_tensor([1.0, -1.0]).expand(len(x), 2)

    goal = Criterion(torch.zeros(3, dtype=torch.long))
    attacks.Square(query_count).search(compute_constant_scores, torch.rand(3, 1, 4, 4), goal, Linf(0.1), seed=0)
    assert sum(batch_sizes) == 3 * (1 + query_count)


def test_sample_draws_for_several_keys_equal_those_of_each_key():
    rng = SampleDraws(torch.rand(5, 7), seed=3)
    keys = [("window", query) for query in range(4)]
    expected = torch.stack([rng.uniform((2, 3), *key) for key in keys])
    assert torch.equal(rng.draw_uniform_for_keys((2, 3), keys), expected)
