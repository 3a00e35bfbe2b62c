"""Branch-and-bound, and the time and memory limits of the search."""

import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

from certlight import Linf, evaluate
from certlight.bounds.bab.alpha_beta import MixedPrecisionOptimizer
from certlight.bounds.bab.branching import BranchAndBound
from certlight.certifiers import CROWN, IBP, BetaCROWN
from certlight.classifier import compute_margins, get_min_margin
from certlight.evaluation import EvaluationResult
from certlight.evaluation.budget import TimeBudget
from certlight.networks import ARCHITECTURES, mlp
from certlight.utils.chunking import MemoryLimits, use_memory_limits
from tests.helpers.networks import FunctionModule, add_head

BIG_M = 100


def solve_min_margin(layers, x, label, eps):
    """Return the exact smallest margin of a dense ReLU network, from a big-M mixed-integer program for each class.

    The variables are the input, the activations of each hidden layer, and then a binary variable for each activation.
    """
    weights = [layer.weight.detach().double().numpy() for layer in layers]
    biases = [layer.bias.detach().double().numpy() for layer in layers]
    sizes = [len(x), *(len(bias) for bias in biases[:-1])]
    starts = np.cumsum([0, *sizes])
    variable_count = 2 * sum(sizes) - len(x)
    identity = np.eye(variable_count)
    activations = [identity[start:stop] for start, stop in itertools.pairwise(starts)]
    constraints = []
    for index, (weight, bias) in enumerate(zip(weights[:-1], biases[:-1], strict=True)):
        is_active = identity[starts[index + 1] + starts[-1] - len(x) :][: len(bias)]
        difference = activations[index + 1] - weight @ activations[index]
        constraints.append(LinearConstraint(difference, lb=bias))
        constraints.append(LinearConstraint(difference + BIG_M * is_active, ub=bias + BIG_M))
        constraints.append(LinearConstraint(activations[index + 1] - BIG_M * is_active, ub=0))
    is_binary = np.arange(variable_count) >= starts[-1]
    lower = np.zeros(variable_count)
    upper = np.where(is_binary, 1.0, BIG_M)
    lower[: len(x)] = (x - eps).clamp(min=0)
    upper[: len(x)] = (x + eps).clamp(max=1)
    margins = []
    for other_class in set(range(len(biases[-1]))) - {label}:
        costs = (weights[-1][label] - weights[-1][other_class]) @ activations[-1]
        solution = milp(costs, constraints=constraints, integrality=is_binary, bounds=Bounds(lower, upper))
        margins.append(solution.fun + biases[-1][label] - biases[-1][other_class])
    return min(margins)


def run_branch_and_bound(network, x, y):
    return evaluate(network, [(x, y)], Linf(0.4), attacks=[], certifiers=[BetaCROWN()], audit=0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_branch_and_bound_agrees_with_exact_milp(seed, dtype):
    """The label's logit is shifted so that the true margin is 0.01, and then -0.01."""
    torch.manual_seed(seed)
    network = mlp((4,), 3, [7, 6]).to(dtype)
    x = torch.rand(1, 4).to(dtype)
    for layer in network[1::2]:
        nn.init.normal_(layer.weight, std=0.8)
    y = network(x).argmax(1)
    network[-1].bias.data[y] += 0.01 - solve_min_margin(network[1::2], x[0], int(y), 0.4)
    result = run_branch_and_bound(network, x, y)
    assert result.verdicts == ["certified"]
    assert result.margins[0] <= 0.01 + 1e-4
    network[-1].bias.data[y] -= 0.02
    result = run_branch_and_bound(network, x, y)
    assert result.verdicts == ["broken"]
    assert result.margins[0] <= -0.01 + 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_branch_and_bound_is_exact_for_clamped_relus(seed):
    """With two inputs, a fine grid gives the true margin."""
    torch.manual_seed(seed)
    network = ARCHITECTURES["cnn"]((2,), 3, [], [6, 5], False, ceiling=0.5).double()
    x = torch.full((1, 2), 0.5).double()
    for layer in network[1::2]:
        nn.init.normal_(layer.weight, std=0.8)
    y = network(x).argmax(1)
    axis = torch.linspace(0.1, 0.9, 600).double()
    grid = torch.cartesian_prod(axis, axis)
    grid_labels = y.expand(len(grid))
    min_margin = get_min_margin(compute_margins(network(grid), grid_labels), grid_labels).min().item()
    for shift, verdict in ((0.02 - min_margin, "certified"), (-0.021, "broken")):
        network[-1].bias.data[y] += shift
        expected = verdict if network(x).argmax(1) == y else "misclassified"
        assert run_branch_and_bound(network, x, y).verdicts == [expected]


@pytest.fixture
def problem():
    """The first arguments of `evaluate` for a residual network with max-pooling, on which CROWN is incomplete."""
    body = nn.Sequential(
        nn.Conv2d(1, 2, 2),
        nn.ReLU(),
        FunctionModule(lambda x, layer: x + layer(x), nn.Conv2d(2, 2, 1)),
        nn.MaxPool2d(2),
    )
    network = nn.Sequential(add_head(body, (1, 3, 3), 5), nn.ReLU(), nn.Linear(5, 3))
    x = torch.rand(40, 1, 3, 3)
    network[-1].bias.data -= network(x).mean(0)
    return network, [(x, network(x).argmax(1))], Linf(0.1)


@pytest.mark.filterwarnings("ignore:Signs of gradient masking")
def test_search_decides_every_sample(problem):
    result_without_search = evaluate(*problem, attacks=[])
    result = evaluate(*problem, attacks=[], budget=60)
    assert "undecided" in result_without_search.verdicts
    assert "undecided" not in result.verdicts
    assert result_without_search.certified < result.certified <= evaluate(*problem).attacked
    assert sum(stage["certified"] for stage in result.stages.values()) == result.verdicts.count("certified")
    assert list(result.stages) == ["ibp", "crown", "alpha-crown", "branch-and-bound"]


def test_branch_and_bound_certifies_a_batch_as_evaluate_does(problem):
    network, [(x, y)], threat = problem
    result = evaluate(network, [(x[:12], y[:12])], threat, attacks=[], budget=60)
    is_certified = BetaCROWN()(network, x[:12], y[:12], threat) > 0
    assert is_certified.tolist() == [verdict == "certified" for verdict in result.verdicts]


def test_search_leaves_samples_undecided_at_timeout(problem):
    assert evaluate(*problem, attacks=[], budget_per_sample=1e-9).verdicts == evaluate(*problem, attacks=[]).verdicts


def test_search_leaves_samples_undecided_above_coefficient_limit(problem):
    expected = evaluate(*problem, attacks=[]).verdicts
    certifiers = [IBP(), CROWN(), BetaCROWN(max_coefficients=1)]
    assert evaluate(*problem, attacks=[], certifiers=certifiers).verdicts == expected
    with use_memory_limits(MemoryLimits(bab_coefficient_elements=1)):
        assert evaluate(*problem, attacks=[], budget=60).verdicts == expected


def test_search_stops_branching_above_domain_limit(problem):
    result = evaluate(*problem, attacks=[], certifiers=[IBP(), BetaCROWN(max_domain_parameters=1)])
    assert "undecided" in result.verdicts
    assert result.stages["branch-and-bound"]["certified"] == 0


def test_branch_and_bound_uses_its_batch_size_and_steps(problem, monkeypatch):
    optimize_bounds = MixedPrecisionOptimizer.optimize_bounds
    domain_counts = []

    def record_domain_count(self, rows, signs, split_signs, parameters, schedule, *arguments):
        if schedule.steps == 5:
            domain_counts.append(len(rows))
        return optimize_bounds(self, rows, signs, split_signs, parameters, schedule, *arguments)

    monkeypatch.setattr(MixedPrecisionOptimizer, "optimize_bounds", record_domain_count)
    network, [(x, y)], threat = problem
    BetaCROWN(batch_size=2, branching_steps=5)(network, x[:4], y[:4], threat)
    assert set(domain_counts) == {2}


def make_search_raise(monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(BranchAndBound, "compute_lower_bound", raise_error)


def test_search_leaves_samples_undecided_if_memory_runs_out(problem, monkeypatch):
    make_search_raise(monkeypatch, torch.OutOfMemoryError())
    assert "undecided" in evaluate(*problem, attacks=[], budget=60).verdicts


def test_search_propagates_other_errors(problem, monkeypatch):
    make_search_raise(monkeypatch, IndexError())
    with pytest.raises(IndexError):
        evaluate(*problem, attacks=[], budget=60)


@pytest.mark.filterwarnings("ignore:Signs of gradient masking")
def test_search_never_certifies_a_margin_of_zero():
    network = mlp((2,), 2, [3])
    network[-1].weight.data[1] = network[-1].weight[0].detach()
    network[-1].bias.data[1] = network[-1].bias[0].detach()
    assert evaluate(network, [(torch.rand(1, 2), torch.tensor([0]))], Linf(0.5), budget=5).verdicts == ["undecided"]


@pytest.mark.parametrize(
    ("budget", "options", "expected_rounds"),
    [
        (TimeBudget(12), {}, [([0], 6), ([1], 3.6), ([2], 1.8), ([3], 0.6)]),
        (TimeBudget(12), {"elapsed_seconds": 24, "device_count": 2}, []),
        (TimeBudget(12, 5), {"device_count": 2}, [([0, 1], 5), ([2, 3], 5), ([4, 5], 2)]),
        (TimeBudget(), {"device_count": 4}, [([0, 1, 2, 3], 60), ([4, 5], 60)]),
    ],
)
def test_schedule_searches_divides_the_budget(budget, options, expected_rounds):
    rounds = []

    def use_whole_timeout(indices, timeout):
        rounds.append((indices, round(timeout, 6)))
        columns = [torch.zeros(1)] * 5
        return [EvaluationResult(*columns, stages={"search": {"seconds": timeout}})]

    budget.schedule_searches(list(range(6)), use_whole_timeout, **options)
    assert rounds == expected_rounds
