"""Each certified objective against the simpler one that it must equal at the limit of its parameters."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from certlight import Joint, Linf, Patch, Sparse, margin_bounds
from certlight.acceleration.cuda_graphs import FusedForwardBackward
from certlight.bounds import BoundPropagator, trace
from certlight.errors import InputError
from certlight.losses.ibp import robust_cross_entropy
from certlight.losses.taps import GraphPartition, estimate_latent_margins
from certlight.modules import OBJECTIVES, IBPTraining, OptimizerSettings
from certlight.networks import cnn, resnet
from certlight.randomness import SampleDraws
from tests.helpers.networks import search_min_margins

THREAT = Linf(0.05)


def build_problem(batch_norm):
    network = cnn((1, 6, 6), 4, [(3, 3, 1, 1)], [8], batch_norm=batch_norm).double()
    return network, torch.rand(12, 1, 6, 6).double(), torch.arange(12) % 4


@pytest.fixture(params=[False, True], ids=["no batch norm", "batch norm"])
def problem(request):
    return build_problem(batch_norm=request.param)


def compute_loss(name, problem, /, threat=THREAT, progress=1.0, **options):
    network, x, y = problem
    objective = OBJECTIVES[name](network, threat, **options)
    objective.prepare(x, is_randomly_initialized=False)
    return objective.compute_step_metrics(progress, (x, y))["loss"]


def add_gradients(loss, network):
    """Return `loss` with its gradients with respect to the parameters of `network`."""
    return loss, torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("crown_ibp", {}),
        ("sabr", {"box": 1}),
        *(("mtl_ibp", {"alpha": 1, "mix": mix}) for mix in ("mtl", "cc", "exp")),
        ("nonsingular", {"threat": Joint(0.05, 0)}),
    ],
)
def test_certified_objective_equals_ibp_at_limit_parameters(name, options, problem):
    network = problem[0]
    loss = compute_loss(name, problem, **options)
    ibp_loss = compute_loss("ibp", problem)
    torch.testing.assert_close(add_gradients(loss, network), add_gradients(ibp_loss, network))


def test_mtl_ibp_lies_between_adversarial_training_and_ibp(problem):
    network, x, y = problem
    adversarial_loss = compute_loss("mtl_ibp", problem, alpha=0)
    losses = {mix: compute_loss("mtl_ibp", problem, alpha=0.3, mix=mix) for mix in ("mtl", "cc", "exp")}
    torch.testing.assert_close(losses["mtl"], 0.7 * adversarial_loss + 0.3 * compute_loss("ibp", problem))
    assert F.cross_entropy(network(x), y) < adversarial_loss
    assert adversarial_loss < losses["cc"] < losses["mtl"]
    assert adversarial_loss < losses["exp"] < losses["mtl"]


def test_sabr_lies_between_adversarial_training_and_ibp(problem):
    adversarial_loss = compute_loss("mtl_ibp", problem, alpha=0)
    sabr_loss = compute_loss("sabr", problem)
    torch.testing.assert_close(compute_loss("sabr", problem, box=1e-9), adversarial_loss)
    assert adversarial_loss < compute_loss("sabr", problem, shrink=0.8) < sabr_loss
    assert sabr_loss < compute_loss("ibp", problem)


def test_crown_ibp_loss_is_an_upper_bound_that_is_tight_at_radius_zero(problem):
    network, x, y = problem
    network.eval()
    unfused_loss = compute_loss("crown_ibp", problem, crown=1, fusion=False)
    assert robust_cross_entropy(search_min_margins(network, x, y, THREAT), y).mean() < unfused_loss
    fused_loss = compute_loss("crown_ibp", problem, crown=1, fusion=True)
    lower, upper = THREAT.get_input_bounds(x)
    corners = [lower.lerp(upper, torch.rand_like(x).round()) for _ in range(20)]
    assert all(F.cross_entropy(network(corner), y) < fused_loss for corner in corners)
    point_loss = compute_loss("crown_ibp", problem, Linf(1e-9), crown=1)
    torch.testing.assert_close(point_loss, F.cross_entropy(network(x), y), atol=1e-5, rtol=0)


def test_latent_attack_through_the_last_layer_equals_ibp():
    network, x, y = build_problem(batch_norm=False)
    graph = trace(network, x)
    propagator = BoundPropagator(graph, x)
    latent_box = propagator.propagate_bounds(*THREAT.get_input_bounds(x)).source.ends()
    margins = estimate_latent_margins(propagator, GraphPartition(graph, 1), *latent_box, y, 3, SampleDraws(x, 0))
    torch.testing.assert_close(margins, margin_bounds(network, x, y, THREAT))


def test_taps_loss_is_the_product_of_ibp_and_the_estimate(problem):
    network = problem[0]
    squared_ibp_loss = compute_loss("ibp", problem) ** 2
    taps_loss = compute_loss("taps", problem, back=1)
    torch.testing.assert_close(add_gradients(taps_loss, network), add_gradients(squared_ibp_loss, network))
    assert compute_loss("taps", problem, back=2) < squared_ibp_loss


def test_taps_equals_ibp_during_the_ramp(problem):
    torch.testing.assert_close(compute_loss("taps", problem, progress=0.2), compute_loss("ibp", problem, progress=0.2))


def test_taps_rejects_a_split_inside_a_residual_block():
    problem = (resnet((1, 6, 6), 4, [2], 4), torch.rand(2, 1, 6, 6), torch.arange(2))
    with pytest.raises(InputError, match="residual"):
        compute_loss("taps", problem, back=3)


def test_patch_ibp_selects_the_worst_locations(problem):
    network, x, y = problem
    network.eval()
    exact_loss = robust_cross_entropy(margin_bounds(network, x, y, Patch(2)), y).mean()
    torch.testing.assert_close(compute_loss("patch_ibp", problem, Patch(2), places="all"), exact_loss)
    guided_loss = compute_loss("patch_ibp", problem, Patch(2), places="guided", count=1)
    random_loss = compute_loss("patch_ibp", problem, Patch(2), places="random", count=1)
    assert random_loss < guided_loss <= exact_loss


def test_patch_ibp_bounds_the_loss_under_a_sparse_threat(problem):
    network, x, y = problem
    network.eval()
    certified_loss = robust_cross_entropy(margin_bounds(network, x, y, Sparse(2)), y).mean()
    assert compute_loss("patch_ibp", problem, Sparse(2)) >= certified_loss


def test_nonsingular_norm_product_loss_equals_published_formula():
    network = nn.Linear(5, 2).double()
    x = torch.rand(6, 5).double()
    y = torch.arange(6) % 2
    tau = 0.1 * ((network.weight[0] - network.weight[1]).abs().sum() + 2 * 5 * 0.01)
    zeta = 2 * (0.01 * x.sum(1) + 0.01).mean()
    loss = compute_loss("nonsingular", (network, x, y), Joint(0.1, 0.01), loss="norm_product", alpha=0.3, beta=0.7)
    torch.testing.assert_close(loss, F.cross_entropy(network(x), y) + 0.3 * tau + 0.7 * zeta)


def test_ibp_saturation_increases_over_the_run(problem):
    network, x, y = problem
    network.eval()
    probabilities = (-robust_cross_entropy(margin_bounds(network, x, y, THREAT), y)).exp()
    for progress in (0.5, 1.0):
        expected = ((1 - probabilities ** (0.6 * progress)) / (0.6 * progress)).mean()
        torch.testing.assert_close(compute_loss("ibp", problem, progress=progress, saturation=0.6), expected)
    initial_loss = compute_loss("ibp", problem, progress=0.0, saturation=0.6)
    torch.testing.assert_close(initial_loss, compute_loss("ibp", problem, progress=0.0))


def test_ibp_subclass_trains_on_its_own_robust_losses(problem):
    class DoubledTraining(IBPTraining):
        def robust_losses(self, propagator, step):
            losses, margins = super().robust_losses(propagator, step)
            return 2 * losses, margins

    network, x, y = problem
    objective = DoubledTraining(network, THREAT)
    objective.prepare(x, is_randomly_initialized=False)
    torch.testing.assert_close(objective.compute_step_metrics(1.0, (x, y))["loss"], 2 * compute_loss("ibp", problem))


def test_compiled_loss_equals_eager_loss_without_graph_breaks_or_recompiling(monkeypatch):
    x = torch.rand(6, 1, 6, 6).double()
    y = torch.arange(6) % 4

    def train_weights(is_compiled):
        torch.manual_seed(0)
        network = cnn((1, 6, 6), 4, [(3, 3, 1, 1)], [8], ceiling=1).double()
        settings = OptimizerSettings("muon", 0.02, adaptive=True, sparsity=0.1)
        objective = OBJECTIVES["centred_ibp"](network, THREAT, settings, regulariser=0, saturation=0.5)
        objective.prepare(x, is_randomly_initialized=True)
        if is_compiled:
            objective.compile_loss()
        optimizer = objective.build_optimizer()
        for progress in (0.0, 0.2, 0.9):
            optimizer.zero_grad()
            objective.compute_step_metrics(progress, (x, y))["loss"].backward()
            optimizer.step()
        return network.state_dict()

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        torch.testing.assert_close(train_weights(is_compiled=True), train_weights(is_compiled=False))


def test_fused_forward_backward_supports_scaled_summed_and_accumulated_losses(problem):
    network, x, y = problem
    objective = IBPTraining(network, THREAT)
    objective.prepare(x, is_randomly_initialized=False)
    schedule = objective.get_schedule_tensors(0.1, x)

    def accumulate_gradients(compute_metrics):
        network.zero_grad()
        for factor in (0.5, 3):
            (factor * compute_metrics()["loss"] + next(network.parameters()).square().sum()).backward()
        return [parameter.grad for parameter in network.parameters()]

    fused_loss = FusedForwardBackward(objective.loss, network.parameters(), lambda passes: passes)
    expected = accumulate_gradients(lambda: objective.loss((x, y), **schedule))
    torch.testing.assert_close(accumulate_gradients(lambda: fused_loss(x, y, **schedule)), expected)


def test_centered_ibp_at_radius_zero_equals_standard_training(problem):
    network, x, y = problem
    reference_network = copy.deepcopy(network)
    loss = compute_loss("centred_ibp", problem, Linf(0), regulariser=0)
    expected = F.cross_entropy(reference_network(x), y)
    torch.testing.assert_close(add_gradients(loss, network), add_gradients(expected, reference_network))
    statistics = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
    expected_statistics = [buffer for buffer in reference_network.buffers() if buffer.is_floating_point()]
    torch.testing.assert_close(statistics, expected_statistics)


def test_centered_ibp_trains_the_bound_of_the_deployed_network(problem):
    network, x, y = problem
    batch_norms = [layer for layer in network if isinstance(layer, _BatchNorm)]
    for layer in batch_norms:
        layer.momentum = 1.0
    training_loss = compute_loss("centred_ibp", problem)
    for layer, count in zip(batch_norms, (12 * 36, 12), strict=False):
        layer.running_var = layer.running_var * (count - 1) / count  # the stored variance is the unbiased one
    torch.testing.assert_close(training_loss, robust_cross_entropy(margin_bounds(network, x, y, THREAT), y).mean())


def test_centered_ibp_equals_ibp_with_frozen_batch_norm(problem):
    network = problem[0]
    frozen_state = copy.deepcopy(network.eval().state_dict())
    torch.testing.assert_close(compute_loss("centred_ibp", problem), compute_loss("ibp", problem))
    torch.testing.assert_close(network.state_dict(), frozen_state)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("centred_ibp", {"kappa": 0.5}, "objective.kappa must be 0 for centred_ibp, which runs no clean pass; got 0.5"),
        ("ibp", {"kappa_start": 2}, r"objective.kappa_start must be in \[0, 1\]; got 2"),
        ("ibp", {"warmup": 0.5, "ramp": 0.75}, r"objective.warmup \+ objective.ramp must be <= 1; got 1.25"),
        ("sabr", {"box": 0}, r"objective.box must be in \(0, 1\]; got 0"),
        ("mtl_ibp", {"mix": "sum"}, "objective.mix must be one of .*; got 'sum'"),
        ("taps", {"attack_factor": 0}, "objective.attack_factor must be finite and > 0; got 0"),
    ],
)
def test_objective_error_names_parameter_constraint_and_value(name, options, expected):
    with pytest.raises(InputError, match=expected):
        OBJECTIVES[name](nn.Linear(4, 2), THREAT, **options)
