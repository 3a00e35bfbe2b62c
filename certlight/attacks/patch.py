"""Attacks that search for the location and the content of a separate patch for each image."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.attacks.base import EARLY_STOP_MARGIN, Attack, Best, Criterion, get_true_indices
from certlight.attacks.gradient import validate_gradient_options
from certlight.attacks.gradient_variants import PGD
from certlight.attacks.losses import log_odds_loss
from certlight.attacks.step_sizes import covers_distance
from certlight.attacks.surrogate import select_gradients
from certlight.classifier import Classifier
from certlight.errors import UnsupportedNetwork
from certlight.randomness import SampleDraws, derive_seed
from certlight.threats import Patch
from certlight.utils.validation import validate_integer, validate_non_negative


@runtime_checkable
class _HasLocationMargins(Protocol):
    """The part of `Defense` that patch attacks use. Defenses import attacks, so that class is not imported here."""

    def compute_location_margins(self, x: Tensor, y: Tensor, patch: Patch) -> Tensor | None: ...


@dataclass(frozen=True)
class _MaskConstraint:
    """The `ConstraintSet` of images that differ from the clean ones only under a (batch, 1, height, width) `mask`."""

    mask: Tensor
    low: float
    high: float

    @property
    def eps(self) -> float:
        return (self.high - self.low) / 2

    def select_samples(self, indices: Tensor) -> "_MaskConstraint":
        return _MaskConstraint(self.mask[indices], self.low, self.high)

    def sample(self, x: Tensor, uniform: Tensor) -> Tensor:
        return self.project(x, self.low + (self.high - self.low) * uniform)

    def normalize_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        return candidate.clamp(self.low, self.high).where(self.mask, x)


@dataclass
class PatchPGD(Attack):
    """PGD on the content of the patch, with a search for its location (LaVAN: Karmon et al. 2018, arXiv 1801.02608).

    Half of the candidate locations are those with the largest first-order gain, or with the lowest certified margin of
    a defense. The others are random. Each candidate gets a short trial run, and the best ones get a full run.

    Args:
        steps: The number of steps in a full run.
        step_size: In the units of the input. By default it decays from half of the valid range to 0.
        places: The number of candidate locations.
        trial_steps: The number of steps in a trial run.
        restarts: The number of full runs. Each starts from random content at the next best location.
        loss: The loss that is maximized, as for `PGD`.
        targets: The number of other classes that are each tried as a target. 0 is an untargeted attack.
        momentum: The decay of the accumulated gradient, as for `PGD`.
        surrogate_width: The width of the surrogate gradients, as for `PGD`. 0 uses the true gradients.
    """

    name = "patch-pgd"
    threats = Patch
    steps: int = 60
    step_size: float | None = None
    places: int = 24
    trial_steps: int = 4
    restarts: int = 3
    loss: str = "cross_entropy"
    targets: int = 0
    momentum: float = 0.5
    surrogate_width: float = 0.0

    def __post_init__(self) -> None:
        validate_gradient_options(self)
        validate_non_negative("momentum", self.momentum, self)
        validate_integer("places", self.places, self)
        validate_integer("trial_steps", self.trial_steps, self)

    def can_reach_radius(self, threat: Patch) -> bool:
        low, high = threat.valid_range
        return self.step_size is None or covers_distance(self.steps, self.step_size, high - low)

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Patch, seed: int) -> Tensor:
        best = Best(x)
        all_indices = torch.arange(len(x), device=x.device)
        with torch.no_grad():
            best.offer(all_indices, x, goal.shortfall(classifier(x)))

        def run_at_locations(attack: PGD, locations: Tensor, run_seed: int) -> Tensor:
            """Attack the active samples at their (batch,) `locations`, update `best`, and return (batch,) margins."""
            # A stochastic classifier's sample may have been misclassified by chance, so it stays active.
            indices = all_indices if classifier.is_stochastic else get_true_indices(best.values > EARLY_STOP_MARGIN)
            if len(indices) == 0:
                return best.values
            constraint = _MaskConstraint(threat.build_mask(x, locations[indices]), *threat.valid_range)
            result = attack.search_with_margins(classifier, x[indices], goal[indices], constraint, run_seed)
            best.offer(indices, result.points, result.values)
            return best.values.index_put((indices,), result.values)

        candidates = self._select_locations(classifier, x, goal, threat, seed)
        trial_attack = PGD(self.trial_steps, surrogate_width=self.surrogate_width)
        trial_margins = [
            run_at_locations(trial_attack, locations, derive_seed(seed, "trial", trial_index))
            for trial_index, locations in enumerate(candidates.unbind(1))
        ]
        sorted_candidates = candidates.gather(1, torch.stack(trial_margins, 1).argsort(dim=1, stable=True))
        full_attack = self._build_full_attack()
        for run_index in range(self.restarts):
            locations = sorted_candidates[:, run_index % sorted_candidates.shape[1]]
            run_at_locations(full_attack, locations, derive_seed(seed, "full", run_index))
        return best.points

    def _build_full_attack(self) -> PGD:
        return PGD(
            self.steps,
            self.step_size,
            loss=self.loss,
            targets=self.targets,
            momentum=self.momentum,
            surrogate_width=self.surrogate_width,
        )

    def _select_locations(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Patch, seed: int) -> Tensor:
        """Return (batch, up to `places`) distinct locations, alternately top-ranked and random.

        A location within half a patch of an earlier candidate is penalized, which spreads the candidates out.
        """
        ranks = _rank_locations(classifier, x, goal, threat, self.surrogate_width)
        random_ranks = SampleDraws(x, seed).uniform(ranks.shape[1:], "places")
        penalties = torch.zeros_like(ranks)
        height, width = threat.dimensions
        column_count = threat.count_locations(x)[1]
        all_locations = torch.arange(ranks.shape[1], device=x.device)
        candidates = []
        for candidate_index in range(min(self.places, len(all_locations))):
            priorities = random_ranks if candidate_index % 2 else ranks
            location = (priorities - penalties).argmax(1, keepdim=True)
            candidates.append(location)
            row_distances = (all_locations // column_count - location // column_count).abs()
            column_distances = (all_locations % column_count - location % column_count).abs()
            penalties += (2 * row_distances <= height) & (2 * column_distances <= width)
            penalties.scatter_(1, location, torch.inf)
        return torch.cat(candidates, 1)


def _rank_locations(
    classifier: Classifier, x: Tensor, goal: Criterion, threat: Patch, surrogate_width: float
) -> Tensor:
    """Return the (batch, locations) rank of each location, scaled to [0, 1). Higher ranks are more vulnerable."""
    point = x.detach().requires_grad_()
    with select_gradients(surrogate_width) as compute_gradient:
        scores = classifier(point)
    gradient = compute_gradient(log_odds_loss(scores, goal, None)[0], point)
    lower, upper = threat.get_pixel_bounds(x)
    pixel_gains = (gradient * (torch.where(gradient > 0, upper, lower) - x)).sum(1, keepdim=True)
    height, width = threat.dimensions
    location_gains = F.avg_pool2d(F.avg_pool2d(pixel_gains, (height, 1), 1), (1, width), 1)
    order = location_gains.flatten(1).argsort(stable=True)
    margins = _compute_certified_margins(classifier, x, goal, threat)
    if margins is not None:
        order = order.gather(1, margins.gather(1, order).argsort(descending=True, stable=True))
    return order.argsort().to(x.dtype) / order.shape[1]


def _compute_certified_margins(classifier: Classifier, x: Tensor, goal: Criterion, threat: Patch) -> Tensor | None:
    """Return a defense's (batch, locations) certified margins, or None if it has none that apply."""
    if goal.targeted or not isinstance(classifier, _HasLocationMargins):
        return None
    try:
        return classifier.compute_location_margins(x, goal.labels, threat)
    except UnsupportedNetwork:
        return None


@dataclass
class Occlusion(Attack):
    """Tries black, white and binary noise patches, first at random locations and then near the best one.

    It needs no gradient. It is the adaptive attack on a defense that is given the location of the patch, against which
    the content has no effect.

    Args:
        queries: The number of patches to try on each image.
    """

    name = "occlusion"
    threats = Patch
    queries: int = 100

    def __post_init__(self) -> None:
        validate_integer("queries", self.queries, self)

    @torch.no_grad()
    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Patch, seed: int) -> Tensor:
        best = Best(x)
        rng = SampleDraws(x, seed)
        location_counts = goal.labels.new_tensor(threat.count_locations(x))
        neighborhood_size = goal.labels.new_tensor(threat.dimensions) + 2
        # The (row, column) of the top left corner of each sample's best patch.
        best_corners = goal.labels.new_zeros(len(x), 2)
        for query in range(self.queries):
            indices = get_true_indices(best.values > EARLY_STOP_MARGIN)
            if len(indices) == 0:
                break
            uniform = rng[indices].uniform((2,), "place", query)
            if 2 * query < self.queries:
                corners = (uniform * location_counts).long()
            else:
                corners = best_corners[indices] + ((uniform - 0.5) * neighborhood_size).round().long()
                corners = corners.clamp(min=0).minimum(location_counts - 1)
            if query % 4 < 2:
                content = rng[indices].uniform(x.shape[1:], "content", query).round()
            else:
                content = x.new_tensor(query % 2)
            mask = threat.build_mask(x, corners[:, 0] * location_counts[1] + corners[:, 1])
            x_adv = _MaskConstraint(mask, *threat.valid_range).sample(x[indices], content)
            margins = goal[indices].shortfall(classifier.bind_clean_inputs(x[indices])(x_adv))
            is_improved = margins <= best.values[indices]
            best_corners[indices] = corners.where(is_improved[:, None], best_corners[indices])
            best.offer(indices, x_adv, margins)
        return best.points
