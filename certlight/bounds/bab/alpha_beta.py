"""alpha-CROWN (Xu et al. 2021, arXiv 2011.13824) and beta-CROWN (Wang et al. 2021, arXiv 2103.06624).

Each specification, which is a signed row of a `ReducedNetwork`, has one parameter for each neuron. For a neuron that is
not split, it is alpha in [0, 1], the slope of the ReLU's lower relaxation. For a neuron with split sign s, it is the
multiplier beta >= 0, which subtracts `beta * s * z` from the specification. All such parameters give a sound bound, so
the best bound of any step is returned. The gradient comes from one forward pass at the minimizer of the linear bound.
"""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from certlight.bounds.bab.reduced_network import ReducedNetwork
from certlight.bounds.linear.relaxations import compute_upper_relaxation
from certlight.utils.chunking import get_chunk_size


@dataclass(frozen=True)
class AdamSchedule:
    """The steps of one optimization. The rate of step t is `lr_scale * lr_decay ** t` times `alpha_lr` or `beta_lr`."""

    steps: int
    alpha_lr: float
    beta_lr: float
    lr_decay: float
    lr_scale: float = 1.0


class BoundResult(NamedTuple):
    """The result of one backward pass.

    Attributes:
        bounds: (specs,) lower bounds.
        output_coefficients: (specs, neurons) the coefficient of each ReLU's output.
        input_coefficients: (specs, neurons) the coefficient of each ReLU's input.
        minimizers: (specs, input size) the normalized inputs at which the linear bounds are smallest.
    """

    bounds: Tensor
    output_coefficients: Tensor
    input_coefficients: Tensor
    minimizers: Tensor


class OptimizedBounds(NamedTuple):
    """The result of an optimization.

    Attributes:
        bounds: (specs,) the best lower bounds.
        parameters: (specs, neurons) the parameters that gave them.
        output_coefficients: (specs, neurons) a weighted mean over the steps, for the branching heuristic.
        minimizers: (specs, input size) those of the last step.
    """

    bounds: Tensor
    parameters: Tensor
    output_coefficients: Tensor
    minimizers: Tensor


class AlphaBetaOptimizer:
    """Computes and optimizes lower bounds on signed rows of `network` that depend on its first `neuron_count` neurons.

    The methods share these arguments:

    - `rows`: (specs,) indices of rows of `network`.
    - `signs`: (specs,) 1 to bound a row from below, or -1 to bound its negation.
    - `split_signs`: (specs, neurons) 1 for an active neuron, -1 for an inactive one, and 0 for one that is not split.
    - `parameters`: (specs, neurons) alpha where `split_signs` is 0, and beta elsewhere.
    """

    def __init__(self, network: ReducedNetwork, neuron_count: int | None = None) -> None:
        self.network = network
        self.neuron_count = network.neuron_count if neuron_count is None else neuron_count
        self.layers = [layer for layer in network.layers if layer.stop <= self.neuron_count]
        self.lower = network.lower[: self.neuron_count]
        self.upper = network.upper[: self.neuron_count]
        self.upper_slope, self.upper_intercept = compute_upper_relaxation(self.lower, self.upper)
        self.input_weights = network.input_weights[: self.neuron_count]
        self.offset = network.offset[: self.neuron_count]
        self.slack = network.slack[: self.neuron_count]
        self.beta_scale = torch.ones_like(self.lower)

    def initialize_parameters(self, spec_count: int) -> tuple[Tensor, Tensor]:
        """Return the split signs and parameters of plain CROWN. A stable neuron counts as split."""
        is_active = self.lower >= 0
        is_inactive = (self.upper <= 0) & (self.lower < 0)
        split_signs = is_active.to(self.lower) - is_inactive.to(self.lower)
        alpha = (self.upper > -self.lower).to(self.lower) * (split_signs == 0)
        return split_signs.expand(spec_count, -1), alpha.repeat(spec_count, 1)

    def _select_relaxations(
        self, output_coefficients: Tensor, split_signs: Tensor, parameters: Tensor, layer: slice
    ) -> tuple[Tensor, Tensor]:
        """Return the slope and the intercept of the line that replaces each ReLU of `layer`."""
        uses_upper_relaxation = (output_coefficients < 0) & (split_signs == 0)
        unsplit_slope = torch.where(uses_upper_relaxation, self.upper_slope[layer], parameters)
        slope = unsplit_slope.where(split_signs == 0, split_signs.clamp(min=0))
        return slope, self.upper_intercept[layer] * uses_upper_relaxation

    def compute_bounds(self, rows: Tensor, signs: Tensor, split_signs: Tensor, parameters: Tensor) -> BoundResult:
        """Run one backward pass, and concretize its linear bounds over the input region."""
        network = self.network
        output_coefficients = network.neuron_weights[rows, : self.neuron_count] * signs[:, None]
        input_coefficients = torch.empty_like(parameters)
        bounds = signs * network.offset[rows] - network.slack[rows]
        for layer in reversed(self.layers):
            layer_coefficients = output_coefficients[:, layer]
            layer_signs = split_signs[:, layer]
            layer_parameters = parameters[:, layer]
            slope, intercept = self._select_relaxations(layer_coefficients, layer_signs, layer_parameters, layer)
            split_terms = layer_signs * layer_parameters * self.beta_scale[layer]
            input_coefficients[:, layer] = layer_coefficients * slope - split_terms
            bounds += (layer_coefficients * intercept).sum(1)
            weights = network.neuron_weights[layer, : layer.start]
            output_coefficients[:, : layer.start] += input_coefficients[:, layer] @ weights
        slopes = network.input_weights[rows].mul_(signs[:, None]).addmm_(input_coefficients, self.input_weights)
        if network.is_l2_ball:
            dual_norms = torch.linalg.vector_norm(slopes, dim=1)
            minimizers = slopes.div_(-dual_norms[:, None].clamp(min=1e-30))
        else:
            dual_norms = slopes.abs().sum(1)
            minimizers = slopes.sign_().neg_()
        bounds += input_coefficients @ self.offset - input_coefficients.abs() @ self.slack - dual_norms
        bounds.nan_to_num_(-math.inf, -math.inf)
        return BoundResult(bounds, output_coefficients, input_coefficients, minimizers)

    def _compute_preactivations(self, result: BoundResult, split_signs: Tensor, parameters: Tensor) -> Tensor:
        """Return the (specs, neurons) values of z at `result.minimizers`, with each ReLU replaced by its relaxation."""
        preactivations = torch.addmm(self.offset, result.minimizers, self.input_weights.T)
        preactivations.sub_(result.input_coefficients.sign() * self.slack)
        for layer in self.layers[:-1]:
            slope, intercept = self._select_relaxations(
                result.output_coefficients[:, layer], split_signs[:, layer], parameters[:, layer], layer
            )
            activations = intercept.addcmul_(slope, preactivations[:, layer])
            weights = self.network.neuron_weights[layer.stop : self.neuron_count, layer]
            preactivations[:, layer.stop :] += activations @ weights.T
        return preactivations

    def optimize_bounds(
        self,
        rows: Tensor,
        signs: Tensor,
        split_signs: Tensor,
        parameters: Tensor,
        schedule: AdamSchedule,
        decision_threshold: float,
        deadline: float,
    ) -> OptimizedBounds:
        """Maximize the bounds with projected Adam, until `time.monotonic()` passes `deadline`.

        A specification is no longer optimized once its bound exceeds `decision_threshold`.
        """
        best = OptimizedBounds(
            bounds=signs.new_full(signs.shape, -math.inf),
            parameters=parameters.clone(),
            output_coefficients=torch.zeros_like(parameters),
            minimizers=signs.new_zeros(len(rows), self.network.input_size),
        )
        active_indices = torch.arange(len(rows), device=rows.device)
        first_moment = torch.zeros_like(parameters)
        second_moment = torch.zeros_like(parameters)
        for step in range(schedule.steps):
            result = self.compute_bounds(rows, signs, split_signs, parameters)
            is_better = result.bounds > best.bounds[active_indices]
            best.bounds[active_indices[is_better]] = result.bounds[is_better]
            best.parameters[active_indices[is_better]] = parameters[is_better]

            keep_mask = result.bounds <= decision_threshold
            if not keep_mask.all():
                active_indices = active_indices[keep_mask]
                rows = rows[keep_mask]
                signs = signs[keep_mask]
                split_signs = split_signs[keep_mask]
                parameters = parameters[keep_mask]
                first_moment = first_moment[keep_mask]
                second_moment = second_moment[keep_mask]
                result = BoundResult(*(tensor[keep_mask] for tensor in result))
            if len(active_indices) == 0:
                break
            mean_coefficients = best.output_coefficients[active_indices]
            best.output_coefficients[active_indices] = mean_coefficients.lerp_(
                result.output_coefficients, 2 / (step + 2)
            )
            if step == schedule.steps - 1 or time.monotonic() > deadline:
                best.minimizers[active_indices] = result.minimizers
                break

            is_alpha = split_signs == 0
            gradient = self._compute_preactivations(result, split_signs, parameters)
            gradient.mul_(result.output_coefficients.clamp(min=0).where(is_alpha, -split_signs))
            first_moment.lerp_(gradient, 0.3)
            second_moment.lerp_(gradient.square_(), 1 / (step + 1))
            bias_correction = 1 - 0.7 ** (step + 1)
            lr_factor = schedule.lr_scale * schedule.lr_decay**step / bias_correction
            lr = torch.where(is_alpha, lr_factor * schedule.alpha_lr, lr_factor * schedule.beta_lr)
            parameters = parameters + lr * first_moment / (second_moment.sqrt() + 1e-20)
            parameters = parameters.clamp_(min=0).minimum(torch.where(is_alpha, 1.0, math.inf))
        return best


class MixedPrecisionOptimizer(AlphaBetaOptimizer):
    """Optimizes the parameters in float32, and computes the bounds that `optimize_bounds` returns in float64.

    Any parameters in range give a sound bound, so only that last pass has to be accurate.
    """

    def __init__(self, network: ReducedNetwork, neuron_count: int | None = None) -> None:
        super().__init__(network.to_float32(), neuron_count)
        self.float64_optimizer = AlphaBetaOptimizer(network, neuron_count)

    def initialize_parameters(self, spec_count: int) -> tuple[Tensor, Tensor]:
        split_signs, parameters = self.float64_optimizer.initialize_parameters(spec_count)
        return split_signs.float(), parameters.float()

    def optimize_bounds(
        self,
        rows: Tensor,
        signs: Tensor,
        split_signs: Tensor,
        parameters: Tensor,
        schedule: AdamSchedule,
        decision_threshold: float,
        deadline: float,
    ) -> OptimizedBounds:
        result = super().optimize_bounds(
            rows, signs.float(), split_signs, parameters, schedule, decision_threshold, deadline
        )
        self.float64_optimizer.beta_scale = self.beta_scale.double()
        float64_result = self.float64_optimizer.compute_bounds(
            rows, signs.double(), split_signs.double(), result.parameters.double()
        )
        return result._replace(bounds=float64_result.bounds)


def refine_intermediate_bounds(network: ReducedNetwork, schedule: AdamSchedule, deadline: float) -> ReducedNetwork:
    """Tighten `network.lower` and `network.upper` in place, layer by layer, each bound with its own alphas.

    Returns:
        The network without the neurons that have become stable.
    """
    for layer in network.layers[1:]:
        optimizer = MixedPrecisionOptimizer(network, layer.start)
        chunk_size = 4 * get_chunk_size(network.input_size + 4 * layer.start, network.lower)
        neurons = torch.arange(layer.start, layer.stop, device=network.lower.device)
        for sign, bounds in ((1.0, network.lower), (-1.0, network.upper)):
            is_unstable = (network.lower[layer] < 0) & (network.upper[layer] > 0)
            for rows in neurons[is_unstable].split(chunk_size):
                if len(rows) == 0 or time.monotonic() > deadline:
                    break
                signs = bounds.new_full(rows.shape, sign)
                split_signs, parameters = optimizer.initialize_parameters(len(rows))
                result = optimizer.optimize_bounds(rows, signs, split_signs, parameters, schedule, 0.0, deadline)
                bounds[rows] = sign * result.bounds.maximum(sign * bounds[rows])
    return network.remove_stable_neurons()
