"""The gradient loop that all gradient attacks share. The named attacks differ only in their default options."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from certlight.attacks.base import EARLY_STOP_MARGIN, Best, Criterion, LocalSearch, get_true_indices
from certlight.attacks.losses import LOSSES, Loss, build_targeted_loss
from certlight.attacks.step_rules import ConstraintSet, MomentumStepRule, StepRule
from certlight.attacks.step_sizes import covers_distance
from certlight.attacks.surrogate import select_gradients
from certlight.attacks.transforms import apply_input_diversity, smooth_gradient
from certlight.classifier import Classifier
from certlight.errors import InputError, make_unknown_name_error, require
from certlight.randomness import SampleDraws
from certlight.threats import broadcast_per_sample
from certlight.utils.chunking import get_memory_limits
from certlight.utils.validation import (
    validate_finite,
    validate_fraction,
    validate_integer,
    validate_non_negative,
    validate_parameter,
    validate_positive,
)

# The fraction of `surrogate_width` that is left at the end of a run.
_FINAL_WIDTH_FRACTION = 0.03
# Runs on few samples are stacked into one batch of up to this size.
_MAX_STACKED_BATCH_SIZE = 128


def validate_gradient_options(attack: Any) -> None:
    """Validate the options that `GradientAttack` shares with the attacks that pass them on to `PGD`."""
    validate_integer("steps", attack.steps, attack)
    validate_integer("restarts", attack.restarts, attack)
    validate_integer("targets", attack.targets, attack, minimum=0)
    validate_non_negative("surrogate_width", attack.surrogate_width, attack)
    if getattr(attack, "step_size", None) is not None:
        validate_positive("step_size", attack.step_size, attack)
    if attack.loss not in LOSSES:
        raise make_unknown_name_error("attack loss", attack.loss, LOSSES)


@dataclass
class GradientAttack(LocalSearch):
    """Projected gradient ascent with momentum and input transforms.

    For the gradient h of the loss at the point v, each step computes g <- momentum g + h / mean|h|, and then
    v <- project(v + step_size normalize_gradient(g)).

    Args:
        steps: The number of gradient steps in each run.
        step_size: In the units of the input. By default the radius, minus any `noise`, divided by `steps`.
        random_start: Whether to start from a random point inside the threat instead of the clean input.
        restarts: The number of runs. The point with the lowest margin is kept.
        loss: `cross_entropy`, `margin`, `ratio` (DLR) or `divergence` (KL).
        targets: If > 0, each run is repeated with each of this many top other classes as its target.
        noise: The size of an initial random step, as a fraction of the radius.
        least_likely: Whether to target the class with the lowest clean score.
        momentum: The decay factor of the accumulated gradient.
        nesterov: Whether to take the gradient at v + step_size momentum g.
        diversity: The probability of resizing and padding an image before each pass.
        smoothing: The odd kernel size of a Gaussian filter on the gradient; 1 for no filter.
        scales: The number of copies over which the loss is averaged. Copy i is scaled by 2^-i around `fade_to`.
        fade_to: The center of that scaling. 0 is black, as in torchattacks; the authors' code uses 0.5.
        early_stop: Whether to keep the best iterate, and to drop a sample once it is adversarial. This saves time in
            white-box evaluation, but examples that are meant to transfer need every step.
        surrogate_width: If > 0, follow surrogate gradients, which pass through flat and saturated operators. This
            is their initial temperature, as a fraction of the mean absolute activation. It decays during each run.
    """

    steps: int = 10
    step_size: float | None = None
    random_start: bool = False
    restarts: int = 1
    loss: str = "cross_entropy"
    targets: int = 0
    noise: float = 0.0
    least_likely: bool = False
    momentum: float = 0.0
    nesterov: bool = False
    diversity: float = 0.0
    smoothing: int = 1
    scales: int = 1
    fade_to: float = 0.0
    early_stop: bool = False
    surrogate_width: float = 0.0

    def __post_init__(self) -> None:
        validate_gradient_options(self)
        validate_fraction("noise", self.noise, self)
        validate_non_negative("momentum", self.momentum, self)
        validate_fraction("diversity", self.diversity, self)
        validate_integer("smoothing", self.smoothing, self)
        validate_parameter("smoothing", self.smoothing, self.smoothing % 2 == 1, "odd", self)
        validate_integer("scales", self.scales, self)
        validate_finite("fade_to", self.fade_to, self)
        if self.loss == "divergence" and not self.noise:
            constraint = "true with loss divergence and noise 0, because that loss has no gradient at the clean input"
            validate_parameter("random_start", self.random_start, self.random_start, constraint, self)

    def can_reach_radius(self, threat: ConstraintSet) -> bool:
        return self.step_size is None or covers_distance(self.steps, self.step_size, threat.eps * (1 - self.noise))

    def get_step_size(self, step: int, eps: float) -> float:
        """Return the size of the step with index `step`, for the radius `eps`."""
        return self.step_size or eps * (1 - self.noise) / self.steps

    def get_surrogate_width(self, step: int) -> float:
        """Return the width at this step. It decays geometrically, so a run ends near the network's own gradient."""
        return self.surrogate_width * _FINAL_WIDTH_FRACTION ** (step / self.steps)

    def build_step_rule(self, constraint: ConstraintSet, x: Tensor, start: Tensor) -> StepRule:
        """Return the state of a run that begins at `start`."""
        get_step_size = partial(self.get_step_size, eps=constraint.eps)
        return MomentumStepRule(constraint, x, start, get_step_size, self.momentum, self.nesterov)

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: ConstraintSet, seed: int) -> Tensor:
        loop = _GradientLoop(self, classifier, x, goal, threat, seed)
        if loop.stops_early:
            return loop.run_with_early_stop(includes_clean=True).points
        if loop.run_count == 1:
            # This path never synchronizes with the device, which matters in training.
            return loop.run_steps(range(1), loop.all_indices, None)
        return loop.run_to_completion().points

    def search_with_margins(
        self, classifier: Classifier, x: Tensor, goal: Criterion, threat: ConstraintSet, seed: int
    ) -> Best:
        """Run `search` without the clean input as a fallback, and return the points together with their margins."""
        loop = _GradientLoop(self, classifier, x, goal, threat, seed)
        return loop.run_with_early_stop(includes_clean=False) if loop.stops_early else loop.run_to_completion()


class _LossTerm(NamedTuple):
    """A loss at one point, for each active sample.

    Attributes:
        gradient: With respect to the point, up to a positive factor.
        log_weights: The logarithm of that factor.
        scores: The classifier's scores at the point itself, if the pass produced them.
    """

    gradient: Tensor
    losses: Tensor
    log_weights: Tensor
    scores: Tensor | None


class _GradientLoop:
    """One call of a gradient attack on one batch."""

    def __init__(
        self,
        attack: GradientAttack,
        classifier: Classifier,
        x: Tensor,
        goal: Criterion,
        constraint: ConstraintSet,
        seed: int,
    ) -> None:
        needs_images = attack.diversity or attack.smoothing > 1
        require(x.dim() == 4 or not needs_images, f"diversity and smoothing need images; got shape {tuple(x.shape)}.")
        needs_clean_scores = attack.targets or attack.least_likely or attack.loss == "divergence"
        if goal.targeted and needs_clean_scores:
            raise InputError(
                "A target cannot be combined with targets > 0, least_likely or loss divergence; got "
                f"targets {attack.targets}, least_likely {attack.least_likely} and loss {attack.loss}."
            )
        self.attack = attack
        self.classifier = classifier
        self.x = x
        self.goal = goal
        self.constraint = constraint
        self.start = attack.get_start(x)
        self.rng = SampleDraws(x, seed)
        self.clean_scores = self.compute_scores(x) if needs_clean_scores else None
        # On noisy scores, early stopping would keep the most favorable noise instead of the best point.
        self.stops_early = attack.early_stop and not classifier.is_stochastic
        self.all_indices = torch.arange(len(x), device=x.device)
        # (batch, runs): the target class of each run.
        self.target_classes = None
        if self.clean_scores is not None and attack.targets:
            top_classes = goal.get_top_other_classes(self.clean_scores, attack.targets)
            self.target_classes = top_classes.repeat(1, attack.restarts)
        self.run_count = attack.restarts if self.target_classes is None else self.target_classes.shape[1]

    def run_to_completion(self) -> Best:
        """Execute every run on every sample, and return the final point with the lowest margin."""
        best = Best(self.x)
        for run_index in range(self.run_count):
            last_point = self.run_steps(range(run_index, run_index + 1), self.all_indices, None)
            best.offer(self.all_indices, last_point, self.goal.shortfall(self.compute_scores(last_point)))
        return best

    def run_with_early_stop(self, includes_clean: bool) -> Best:
        """Execute the runs on samples that are not yet adversarial, and return the point with the lowest margin."""
        best = Best(self.x)
        if includes_clean:
            scores = self.compute_scores(self.x) if self.clean_scores is None else self.clean_scores
            best.offer(self.all_indices, self.x, self.goal.shortfall(scores))
        runs = range(0)
        while runs.stop < self.run_count:
            indices = get_true_indices(best.values > EARLY_STOP_MARGIN)
            if len(indices) == 0:
                break
            runs = range(runs.stop, min(self.run_count, runs.stop + self.count_stacked_runs(len(indices))))
            best_of_runs = Best(self.x[indices.repeat(len(runs))])
            self.run_steps(runs, indices, best_of_runs)
            run_points = best_of_runs.points.chunk(len(runs))
            run_values = best_of_runs.values.chunk(len(runs))
            for points, values in zip(run_points, run_values, strict=True):
                best.offer(indices, points, values)
        return best

    def count_stacked_runs(self, sample_count: int) -> int:
        """Return how many runs to batch together. A pass on a few small inputs is dominated by its overhead."""
        if self.attack.diversity:
            return 1
        max_element_count = get_memory_limits().stacked_restart_elements
        max_batch_size = min(_MAX_STACKED_BATCH_SIZE, max_element_count // self.x[0].numel())
        return max(1, max_batch_size // sample_count)

    def run_steps(self, runs: range, sample_indices: Tensor, best: Best | None) -> Tensor:
        """Execute `runs` on the samples at `sample_indices` as one batch, ordered by run, and return their last points.

        If `best` is given, it records every iterate, and a sample is dropped once any of its runs is adversarial.
        """
        attack = self.attack
        indices = sample_indices.repeat(len(runs))
        active_positions = torch.arange(len(indices), device=indices.device)
        start = torch.cat([self.sample_start(sample_indices, run_index) for run_index in runs])
        rule = attack.build_step_rule(self.constraint.select_samples(indices), self.x.index_select(0, indices), start)
        target_classes = None
        if self.target_classes is not None:
            target_classes = self.target_classes[sample_indices, runs.start : runs.stop].T.flatten()
        for step in range(attack.steps):
            loss = LOSSES[attack.loss]
            if target_classes is not None:
                loss = build_targeted_loss(target_classes[active_positions], use_dlr=attack.loss == "ratio")
            term = self.compute_mean_term(rule.get_gradient_point(step), loss, indices, runs.start, step)
            if best is not None:
                scores = self.compute_scores(rule.point) if term.scores is None or attack.nesterov else term.scores
                best.offer(active_positions, rule.point, self.goal[indices].shortfall(scores))
            gradient = smooth_gradient(term.gradient, attack.smoothing) if attack.smoothing > 1 else term.gradient
            rule.update_point(step, gradient, term.losses)
            if best is None:
                continue
            is_active = best.values.view(len(runs), -1).amin(0) > EARLY_STOP_MARGIN
            kept_positions = get_true_indices(is_active.repeat(len(runs))[active_positions])
            if len(kept_positions) == 0:
                return rule.point
            if len(kept_positions) < len(indices):
                indices = indices[kept_positions]
                active_positions = active_positions[kept_positions]
                rule.select_samples(kept_positions)
        if best is not None:
            best.offer(active_positions, rule.point, self.goal[indices].shortfall(self.compute_scores(rule.point)))
        return rule.point

    def sample_start(self, indices: Tensor, run_index: int) -> Tensor:
        """Return the initial points of one run, for the samples at `indices`."""
        attack = self.attack
        x = self.x.index_select(0, indices)
        if self.start is not None:
            return self.constraint.select_samples(indices).project(x, self.start.index_select(0, indices))
        if not (attack.noise or attack.random_start):
            return x
        constraint = self.constraint.select_samples(indices)
        uniform = self.rng[indices].uniform(x.shape[1:], "start", run_index)
        if attack.noise:
            direction = constraint.normalize_gradient(uniform - 0.5)
            return constraint.project(x, x.add(direction, alpha=attack.noise * constraint.eps))
        return constraint.sample(x, uniform)

    def compute_mean_term(self, point: Tensor, loss: Loss, indices: Tensor, run_index: int, step: int) -> _LossTerm:
        """Average the loss over the scaled copies of `point` and over the classifier's members.

        Terms are differentiated one at a time, so memory does not grow with their number.
        """
        attack = self.attack
        members = self.classifier.get_loss_terms()
        point = point.detach().requires_grad_()
        mean = None
        for copy_index in range(attack.scales):
            for weight, member in members:
                inputs = self.transform_inputs(point, indices, run_index, step, copy_index)
                term = self.compute_term(member, point, inputs, loss, indices, step)
                if attack.scales == len(members) == 1:
                    return term
                term = _LossTerm(term.gradient, weight * term.losses, term.log_weights + math.log(weight), None)
                mean = term if mean is None else _merge_terms(mean, term)
        assert mean is not None
        return mean

    def transform_inputs(self, point: Tensor, indices: Tensor, run_index: int, step: int, copy_index: int) -> Tensor:
        """Return the copy of `point` with index `copy_index`, after scaling and input diversity."""
        attack = self.attack
        inputs = (point - attack.fade_to) / 2**copy_index + attack.fade_to if copy_index else point
        if not attack.diversity:
            return inputs
        uniform = self.rng[indices].uniform((4,), "diversity", run_index, step, copy_index)
        return apply_input_diversity(inputs, uniform, attack.diversity)

    def compute_term(
        self, member: nn.Module, point: Tensor, inputs: Tensor, loss: Loss, indices: Tensor, step: int
    ) -> _LossTerm:
        """Differentiate the loss of `member(inputs)` with respect to `point`, from which `inputs` were computed."""
        clean_scores = None if self.clean_scores is None else self.clean_scores[indices]
        goal = self.goal[indices]
        if self.attack.least_likely and clean_scores is not None:
            goal = Criterion(clean_scores.argmin(1), targeted=True)
        with select_gradients(self.attack.get_surrogate_width(step)) as compute_gradient:
            scores = member(inputs).to(point.dtype)
        losses, log_weights = loss(scores, goal, clean_scores)
        gradient = compute_gradient(losses, point)
        return _LossTerm(gradient, losses.detach(), log_weights, scores.detach() if inputs is point else None)

    @torch.no_grad()
    def compute_scores(self, point: Tensor) -> Tensor:
        return self.classifier(point)


def _merge_terms(mean: _LossTerm, term: _LossTerm) -> _LossTerm:
    """Add `term` to a running weighted mean. Weights stay logarithms, so that none underflows."""
    log_weights = mean.log_weights.logaddexp(term.log_weights)
    fraction = broadcast_per_sample((term.log_weights - log_weights).exp(), term.gradient)
    return _LossTerm(mean.gradient.lerp(term.gradient, fraction), mean.losses + term.losses, log_weights, None)
