"""Branch-and-bound over the ReLUs of a `ReducedNetwork`, on batches of domains."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.bounds.bab.alpha_beta import AdamSchedule, MixedPrecisionOptimizer, OptimizedBounds
from certlight.bounds.bab.lp_solver import solve_leaf

# After each split, the minimizers of this many domains, those with the lowest bounds, are tried as counterexamples.
_TESTED_MINIMIZER_COUNT = 4

FindCounterexample = Callable[[Tensor], Tensor | None]
"""Maps (count, input size) normalized inputs to an input that the real network misclassifies, or to None."""


@dataclass(frozen=True)
class DomainBatch:
    """Subproblems, each of which bounds one margin under a set of split constraints.

    Attributes:
        rows: (domains,) the margin's row in the `ReducedNetwork`.
        split_signs: (domains, neurons) as for `AlphaBetaOptimizer`.
        parameters: (domains, neurons) the alphas and betas.
        bounds: (domains,) lower bounds on the margins.
        output_coefficients: (domains, neurons) as in `OptimizedBounds`.
    """

    rows: Tensor
    split_signs: Tensor
    parameters: Tensor
    bounds: Tensor
    output_coefficients: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: Tensor | slice) -> "DomainBatch":
        return DomainBatch(*(tensor[selection] for tensor in vars(self).values()))


def create_domains(rows: Tensor, split_signs: Tensor, result: OptimizedBounds, parent_bounds: Tensor) -> DomainBatch:
    """Return the domains that `result` bounds. None gets a lower bound below that of its parent."""
    bounds = result.bounds.maximum(parent_bounds)
    return DomainBatch(rows, split_signs, result.parameters, bounds, result.output_coefficients)


def _concatenate_domains(batches: Sequence[DomainBatch]) -> DomainBatch:
    columns = zip(*(vars(batch).values() for batch in batches), strict=True)
    return DomainBatch(*map(torch.cat, columns))


def _count_domains(batches: Sequence[DomainBatch]) -> int:
    return sum(map(len, batches))


@dataclass
class BranchAndBound:
    """Splits domains until all are verified, a counterexample is found, or a time or memory limit is reached.

    Args:
        optimizer: Bounds the domains.
        schedule: The optimization of each new domain.
        batch_size: The largest number of new domains that are bounded together.
        candidate_count: The number of neurons that are compared for each split.
        max_parameters: The largest number of parameters in all unverified domains together.
        decision_threshold: A domain is verified once its bound exceeds this.
        deadline: The value of `time.monotonic()` at which to stop.
        find_counterexample: Tests the minimizers of the bounds on the real network.

    Attributes:
        counterexample: The result of `find_counterexample`, once it is not None.
    """

    optimizer: MixedPrecisionOptimizer
    schedule: AdamSchedule
    batch_size: int
    candidate_count: int
    max_parameters: int
    decision_threshold: float
    deadline: float
    find_counterexample: FindCounterexample

    def __post_init__(self) -> None:
        self.counterexample: Tensor | None = None
        self._min_finished_bound = math.inf

    def compute_lower_bound(self, roots: DomainBatch) -> float:
        """Run the search, and return a lower bound on the smallest margin of `roots`."""
        self._scale_betas(roots)
        parent_count = self.batch_size // 2
        # Depth-first order keeps few domains in memory. The lowest bound is on top, to find a counterexample soonest.
        stack = [self._prune_verified_domains(roots)]
        while self._can_continue(stack):
            batches = [stack.pop()]
            while stack and _count_domains(batches) < parent_count:
                batches.insert(0, stack.pop())
            domains = _concatenate_domains(batches)
            stack.append(domains[:-parent_count])
            stack.append(self._branch_domains(domains[-parent_count:]))
            stack = [batch for batch in stack if len(batch)]
        unverified_bounds = [float(batch.bounds.min()) for batch in stack if len(batch)]
        return min([self._min_finished_bound, *unverified_bounds])

    def _scale_betas(self, roots: DomainBatch) -> None:
        """Express each beta in units of its neuron's coefficient, against which it works."""
        scale = roots.output_coefficients.abs().mean(0)
        for layer in self.optimizer.layers:
            self.optimizer.beta_scale[layer] = scale[layer] + scale[layer].mean() + 1e-12

    def _can_continue(self, stack: Sequence[DomainBatch]) -> bool:
        domain_count = _count_domains(stack)
        if domain_count == 0 or self.counterexample is not None:
            return False
        fits_in_memory = domain_count * self.optimizer.neuron_count <= self.max_parameters
        return fits_in_memory and time.monotonic() <= self.deadline

    def _prune_verified_domains(self, domains: DomainBatch) -> DomainBatch:
        """Return the unverified domains, in descending order of their bounds."""
        is_verified = domains.bounds > self.decision_threshold
        if is_verified.any():
            self._min_finished_bound = min(self._min_finished_bound, float(domains.bounds[is_verified].min()))
        indices = (~is_verified).nonzero()[:, 0]
        return domains[indices[domains.bounds[indices].argsort(descending=True)]]

    def _branch_domains(self, parents: DomainBatch) -> DomainBatch:
        """Solve the leaves among `parents`, split the others, and return the unverified children."""
        is_leaf = (parents.split_signs != 0).all(1)
        self._solve_leaves(parents[is_leaf])
        parents = parents[~is_leaf]
        if len(parents) == 0:
            return parents
        neurons = self._select_branching_neurons(parents)
        rows, split_signs, parameters = _split_domains(parents, neurons[:, None])
        signs = torch.ones_like(rows).to(split_signs)
        result = self.optimizer.optimize_bounds(
            rows, signs, split_signs, parameters, self.schedule, self.decision_threshold, self.deadline
        )
        if self.counterexample is None:
            lowest_indices = result.bounds.argsort()[:_TESTED_MINIMIZER_COUNT]
            self.counterexample = self.find_counterexample(result.minimizers[lowest_indices])
        children = create_domains(rows, split_signs, result, parents.bounds.repeat_interleave(2))
        return self._prune_verified_domains(children)

    def _solve_leaves(self, leaves: DomainBatch) -> None:
        network = self.optimizer.float64_optimizer.network
        for row, split_signs, inherited_bound in zip(leaves.rows, leaves.split_signs, leaves.bounds, strict=True):
            bound = -math.inf
            if self.counterexample is None:
                bound, minimizer = solve_leaf(network, int(row), split_signs, self.deadline)
                if minimizer is not None and bound <= self.decision_threshold:
                    self.counterexample = self.find_counterexample(minimizer[None])
            self._min_finished_bound = min(self._min_finished_bound, max(bound, float(inherited_bound)))

    def _select_branching_neurons(self, parents: DomainBatch) -> Tensor:
        """Return the (parents,) neurons to split.

        The candidates are the neurons whose upper relaxation costs most. One backward pass for each child decides.
        """
        coefficients = parents.output_coefficients
        weights = (-coefficients).clamp(min=0) + 1e-3 * coefficients.abs()
        scores = (weights * self.optimizer.upper_intercept).nan_to_num(0.0).masked_fill(parents.split_signs != 0, -1)
        candidate_scores, candidates = scores.topk(min(self.candidate_count, self.optimizer.neuron_count))
        rows, split_signs, parameters = _split_domains(parents, candidates)
        signs = torch.ones_like(rows).to(split_signs)
        child_bounds = self.optimizer.compute_bounds(rows, signs, split_signs, parameters).bounds
        bound_sums = child_bounds.view(*candidates.shape, 2).sum(2).nan_to_num()
        best_positions = bound_sums.masked_fill(candidate_scores < 0, -math.inf).argmax(1, keepdim=True)
        return candidates.gather(1, best_positions)[:, 0]


def _split_domains(parents: DomainBatch, neurons: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows, split signs and parameters of both children for each of the (parents, count) `neurons`.

    The beta of a new split starts at 0.
    """
    child_count = 2 * neurons.shape[1]
    rows = parents.rows.repeat_interleave(child_count, 0)
    split_signs = parents.split_signs.repeat_interleave(child_count, 0)
    parameters = parents.parameters.repeat_interleave(child_count, 0)
    columns = neurons.repeat_interleave(2).view(-1, 1)
    new_signs = split_signs.new_tensor([[1.0], [-1.0]]).repeat(neurons.numel(), 1)
    return rows, split_signs.scatter_(1, columns, new_signs), parameters.scatter_(1, columns, 0.0)
