"""The linear program of a leaf, which is a domain in which every ReLU is split."""

import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.bab.alpha_beta import AlphaBetaOptimizer
from certlight.bounds.bab.reduced_network import ReducedNetwork
from certlight.errors import CertlightError

# Status codes of `scipy.optimize.linprog`.
_STATUS_OPTIMAL = 0
_STATUS_TIMEOUT = 1
_STATUS_ILL_CONDITIONED = 4
# The cost of violating the split constraints by 1, with every row scaled to a largest coefficient of 1.
_VIOLATION_COST = 1e6


def solve_leaf(network: ReducedNetwork, row: int, split_signs: Tensor, deadline: float) -> tuple[float, Tensor | None]:
    """Return a lower bound on one row of a float64 `network` under the (neurons,) `split_signs`, and the minimizer.

    The solver works to a tolerance, so only its multipliers are used, and the bound is computed from them. The
    constraints may be violated at a cost, which gives an infeasible leaf multipliers too, and a large bound. For the
    solver, an L2 ball is relaxed to its enclosing box.
    """
    from scipy.optimize import linprog  # slow to import

    timeout = deadline - time.monotonic()
    if timeout <= 0:
        return -math.inf, None
    split_signs = split_signs.to(network.input_weights)
    matrix = _build_leaf_matrix(network, row, split_signs).cpu()
    if not matrix.isfinite().all():
        return -math.inf, None
    scales = matrix.abs().amax(1).clamp(min=torch.finfo(matrix.dtype).tiny)
    matrix = matrix / scales[:, None]
    costs = F.pad(matrix[-1, :-1], (0, 1), value=_VIOLATION_COST)
    constraint_matrix = F.pad(-matrix[:-1, :-1], (0, 1), value=-1.0)
    constraints = (constraint_matrix.numpy(), matrix[:-1, -1].numpy()) if network.neuron_count else ()
    variable_bounds = [(-1, 1)] * network.input_size + [(0, None)]
    solution = linprog(costs.numpy(), *constraints, bounds=variable_bounds, options={"time_limit": timeout})
    if solution.status in (_STATUS_TIMEOUT, _STATUS_ILL_CONDITIONED):
        return -math.inf, None
    if solution.status != _STATUS_OPTIMAL:
        raise CertlightError(f"The linear program of a leaf failed with status {solution.status}: {solution.message}")
    multipliers = torch.from_numpy(-solution.ineqlin.marginals).clamp(min=0) * scales[-1] / scales[:-1]
    rows = torch.tensor([row], device=split_signs.device)
    result = AlphaBetaOptimizer(network).compute_bounds(
        rows, split_signs.new_ones(1), split_signs[None], multipliers.to(split_signs)[None]
    )
    return float(result.bounds), torch.from_numpy(solution.x[:-1]).to(network.input_weights)


def _build_leaf_matrix(network: ReducedNetwork, row: int, split_signs: Tensor) -> Tensor:
    """Return (neurons + 1, input size + 1) affine functions of the input, each with its constant last.

    The first are the split constraints, which are >= 0 inside the leaf. The last is the objective.
    """
    rows = [*range(network.neuron_count), row]
    matrix = torch.cat([network.input_weights[rows], network.offset[rows, None]], 1)
    active_weights = network.neuron_weights[rows] * (split_signs > 0)
    slack = network.slack[rows]
    for layer in network.layers:
        matrix[layer.stop :] += active_weights[layer.stop :, layer] @ matrix[layer]
        slack[layer.stop :] += active_weights[layer.stop :, layer].abs() @ slack[layer]
    matrix[:-1] *= split_signs[:, None]
    matrix[:-1, -1] += slack[:-1]
    return matrix
