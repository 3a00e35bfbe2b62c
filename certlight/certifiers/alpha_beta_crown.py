"""Certifiers that improve with time: alpha-CROWN, and branch-and-bound with beta-CROWN."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from certlight.bounds import RoundedPropagator
from certlight.bounds.bab.alpha_beta import AdamSchedule, MixedPrecisionOptimizer, refine_intermediate_bounds
from certlight.bounds.bab.branching import BranchAndBound, DomainBatch, FindCounterexample, create_domains
from certlight.bounds.bab.reduced_network import build_reduced_network, denormalize_inputs
from certlight.bounds.linear.backward import BackwardPropagator
from certlight.bounds.linear.crown import CrownBounds, compute_crown_bounds
from certlight.certifiers.base import Certifier, CertifierCost, Certify, VerificationResult
from certlight.certifiers.crown import CROWN, LinearBoundCertifier, validate_linear_threat
from certlight.certifiers.precision import get_decision_threshold, subtract_output_error
from certlight.certifiers.traced_classifier import TracedClassifier
from certlight.classifier import Classifier, get_min_margin
from certlight.rounding import to_float64
from certlight.threats import NormBall, Threat
from certlight.utils.chunking import get_memory_limits
from certlight.utils.contexts import use_evaluation_mode
from certlight.utils.validation import validate_fraction, validate_integer, validate_positive

_CPU_BATCH_SIZE = 128
_GPU_BATCH_SIZE = 4096


@dataclass
class RootProblem:
    """One sample after alpha-CROWN and before any split.

    Attributes:
        crown: The intermediate bounds of CROWN.
        margins: (classes,) lower bounds on the margins, with infinity at the label.
        target_classes: The classes against which CROWN did not verify the sample.
        optimizer: That of the reduced network. None if there is no target class, or a memory or time limit was reached.
        domains: One for each target class. None where `optimizer` is.
    """

    crown: CrownBounds
    margins: Tensor
    target_classes: Tensor
    optimizer: MixedPrecisionOptimizer | None = None
    domains: DomainBatch | None = None


@dataclass(frozen=True)
class AlphaBetaCertifier(Certifier):
    """The options and the root problem that `AlphaCROWN` and `BetaCROWN` share.

    Args:
        steps: Adam steps on the parameters of each margin, before any split.
        intermediate_steps: Adam steps on the parameters of each intermediate bound.
        alpha_lr: The initial learning rate of the slopes of the lower relaxations.
        beta_lr: The initial learning rate of the multipliers of split and stable neurons.
        lr_decay: The factor by which both learning rates shrink at each step.
        max_coefficients: A sample keeps its CROWN bounds if its reduced network would have more coefficients than
            this. Each takes 12 bytes. The default is `MemoryLimits.bab_coefficient_elements`, 2**28.
    """

    cost: ClassVar[CertifierCost] = CertifierCost.SEARCH
    steps: int = 30
    intermediate_steps: int = 8
    alpha_lr: float = 0.3
    beta_lr: float = 0.6
    lr_decay: float = 0.9
    max_coefficients: int | None = None

    def __post_init__(self) -> None:
        validate_integer("steps", self.steps, self)
        validate_integer("intermediate_steps", self.intermediate_steps, self)
        validate_positive("alpha_lr", self.alpha_lr, self)
        validate_positive("beta_lr", self.beta_lr, self)
        validate_fraction("lr_decay", self.lr_decay, self, allow_zero=False)
        if self.max_coefficients is not None:
            validate_integer("max_coefficients", self.max_coefficients, self)

    def build_schedule(self, steps: int, lr_scale: float = 1.0) -> AdamSchedule:
        return AdamSchedule(steps, self.alpha_lr, self.beta_lr, self.lr_decay, lr_scale)

    def solve_root_problem(
        self,
        backward: BackwardPropagator,
        x: Tensor,
        y: Tensor,
        threat: NormBall,
        decision_threshold: float,
        deadline: float = math.inf,
    ) -> RootProblem:
        """Run CROWN on a batch of one, and alpha-CROWN on the margins that do not exceed `decision_threshold`.

        `backward` and `x` must be float64.
        """
        crown = compute_crown_bounds(backward, x, threat, refine_neurons=True, deadline=deadline)
        margins = crown.compute_margin_bounds(y).nan_to_num(-math.inf, -math.inf).scatter(1, y[:, None], math.inf)[0]
        target_classes = ((margins <= decision_threshold) & (margins < math.inf)).nonzero()[:, 0]
        if len(target_classes) == 0:
            return RootProblem(crown, margins, target_classes)
        max_coefficients = self.max_coefficients or get_memory_limits().bab_coefficient_elements
        network = build_reduced_network(crown, int(y), target_classes, max_coefficients)
        if network is None:
            return RootProblem(crown, margins, target_classes)
        network = refine_intermediate_bounds(network, self.build_schedule(self.intermediate_steps), deadline)
        optimizer = MixedPrecisionOptimizer(network)
        rows = optimizer.neuron_count + torch.arange(len(target_classes), device=x.device)
        split_signs, parameters = optimizer.initialize_parameters(len(rows))
        schedule = self.build_schedule(self.steps)
        result = optimizer.optimize_bounds(
            rows, x.new_ones(len(rows)), split_signs, parameters, schedule, decision_threshold, deadline
        )
        domains = create_domains(rows, split_signs, result, margins[target_classes])
        margins[target_classes] = domains.bounds
        return RootProblem(crown, margins, target_classes, optimizer, domains)

    def search_domains(
        self, root: RootProblem, find_counterexample: FindCounterexample, decision_threshold: float, deadline: float
    ) -> tuple[float, Tensor | None] | None:
        """Continue from an unverified root. Return a bound and any counterexample, or None if no search was run."""
        return None

    def prepare(self, traced: TracedClassifier, threat: Threat) -> Certify:
        ball = validate_linear_threat(threat)
        graph = traced.relu_graph
        covered_ball = ball.add_rounding_slack(graph.dtype, traced.x[0].numel())
        threshold = get_decision_threshold(graph)
        reference_tensor = to_float64(traced.x[:1])
        # The propagator copies the weights, which `train()` may change.
        with use_evaluation_mode(traced.classifier), torch.no_grad():
            backward = BackwardPropagator(RoundedPropagator(graph, reference_tensor), reference_tensor)

        def verify_sample(x: Tensor, y: Tensor, index: Tensor, deadline: float) -> Iterator[VerificationResult]:
            x_float64 = x.to(reference_tensor.device).to(reference_tensor)
            root = self.solve_root_problem(
                backward, x_float64, y.to(x_float64.device), covered_ball, threshold, deadline
            )
            margins = subtract_output_error(graph, root.margins.min()[None])
            yield VerificationResult(margins, index, stage=AlphaCROWN.name)
            if margins > 0:
                return
            find_counterexample = partial(_find_counterexample, traced.classifier, ball, root.crown, x, y)
            search_result = self.search_domains(root, find_counterexample, threshold, deadline)
            if search_result is not None:
                bound, counterexample = search_result
                margins = subtract_output_error(graph, reference_tensor.new_tensor([bound]))
                yield VerificationResult(margins, index, counterexample)

        def certify(x: Tensor, y: Tensor, deadline: float) -> Iterator[VerificationResult]:
            graph.validate_input_shape(x)
            for position, index in enumerate(torch.arange(len(x), device=x.device).split(1)):
                now = time.monotonic()
                sample_deadline = now + (deadline - now) / (len(x) - position)
                yield from verify_sample(x[index], y[index], index, sample_deadline)

        return certify


def _find_counterexample(
    classifier: Classifier, threat: NormBall, crown: CrownBounds, x: Tensor, y: Tensor, normalized_inputs: Tensor
) -> Tensor | None:
    """Return the first candidate that is misclassified after projection onto `threat`, as a batch of one."""
    candidates = threat.project(x, denormalize_inputs(crown, normalized_inputs).to(x).contiguous())
    misclassified = candidates[classifier.predict(candidates) != y]
    return misclassified[:1] if len(misclassified) else None


@dataclass(frozen=True)
class AlphaCROWN(AlphaBetaCertifier, LinearBoundCertifier):
    """CROWN with optimized lower relaxations: for both bounds of every unstable neuron, and then for each margin."""

    name: ClassVar[str] = "alpha-crown"

    @torch.no_grad()
    def compute_chunk_bounds(
        self, backward: BackwardPropagator, x: Tensor, y: Tensor, threat: NormBall, decision_threshold: float
    ) -> Tensor:
        bounds = CROWN().compute_chunk_bounds(backward, x, y, threat, decision_threshold)
        x = to_float64(x)
        backward = BackwardPropagator(RoundedPropagator(backward.graph, x), x)
        pending_mask = ~(get_min_margin(bounds, y) > decision_threshold)
        for index in pending_mask.nonzero()[:, 0].tolist():
            label = y[index, None].to(x.device)
            root = self.solve_root_problem(backward, x[index, None], label, threat, decision_threshold)
            bounds[index] = bounds[index].fmax(root.margins.to(bounds))
        return bounds


@dataclass(frozen=True)
class BetaCROWN(AlphaBetaCertifier):
    """alpha-CROWN, and then branch-and-bound with beta-CROWN. Under `Linf` it is complete for ReLU networks.

    Args:
        batch_size: The largest number of new domains that are bounded together. The default is 128 on a CPU, and 4096
            on other devices.
        branching_steps: Adam steps on the parameters of each new domain.
        branching_lr_scale: The factor on `alpha_lr` and `beta_lr` in those steps.
        branching_candidates: The number of neurons that are compared for each split.
        max_domain_parameters: The search on a sample stops once its unverified domains have more parameters than this.
            Each takes 12 bytes. The default is `MemoryLimits.bab_domain_elements`, 2**27.
    """

    name: ClassVar[str] = "branch-and-bound"
    batch_size: int | None = None
    branching_steps: int = 4
    branching_lr_scale: float = 0.6
    branching_candidates: int = 3
    max_domain_parameters: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            validate_integer("batch_size", self.batch_size, self, minimum=2)
        validate_integer("branching_steps", self.branching_steps, self)
        validate_positive("branching_lr_scale", self.branching_lr_scale, self)
        validate_integer("branching_candidates", self.branching_candidates, self)
        if self.max_domain_parameters is not None:
            validate_integer("max_domain_parameters", self.max_domain_parameters, self)

    def search_domains(
        self, root: RootProblem, find_counterexample: FindCounterexample, decision_threshold: float, deadline: float
    ) -> tuple[float, Tensor | None] | None:
        if root.optimizer is None or root.domains is None:
            return None
        search = BranchAndBound(
            optimizer=root.optimizer,
            schedule=self.build_schedule(self.branching_steps, self.branching_lr_scale),
            batch_size=self.batch_size or (_CPU_BATCH_SIZE if root.margins.is_cpu else _GPU_BATCH_SIZE),
            candidate_count=self.branching_candidates,
            max_parameters=self.max_domain_parameters or get_memory_limits().bab_domain_elements,
            decision_threshold=decision_threshold,
            deadline=deadline,
            find_counterexample=find_counterexample,
        )
        target_bound = search.compute_lower_bound(root.domains)
        other_bound = float(root.margins.index_fill(0, root.target_classes, math.inf).min())
        return min(target_bound, other_bound), search.counterexample
