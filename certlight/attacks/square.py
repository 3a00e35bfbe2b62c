"""The Square attack (Andriushchenko et al. 2020, arXiv 1912.00049): a random search that needs no gradient."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.attacks.base import EARLY_STOP_MARGIN, Best, Criterion, LocalSearch, get_true_indices
from certlight.classifier import Classifier
from certlight.randomness import SampleDraws
from certlight.threats import NormBall
from certlight.utils.validation import validate_fraction, validate_integer, validate_parameter

# The area of the window is halved after each of these queries.
_HALVING_QUERIES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
# The query count of the first progress check, and the interval at which the number of parallel candidates grows.
_CHECK_INTERVAL = 64
# Progress from another attack's best point is slow, so it takes more queries to measure.
_FIRST_WARM_START_CHECK = 512
_MAX_CANDIDATE_COUNT = 8
# A forward pass may hold this many candidates even if the attacked batch is smaller.
_MIN_BATCH_LIMIT = 128

# Projects candidates onto the sets around the clean inputs at the given indices.
_Projection = Callable[[Tensor, Tensor | slice], Tensor]


@dataclass
class Square(LocalSearch):
    """From vertical stripes, moves one random window to an extreme in each channel, and keeps it if the margin drops.

    Unless the threat is a box, a window gets a step that is then projected, which is simpler than the paper's
    redistribution of mass under L2. After 128 queries, a growing number of candidate windows, up to 8, is evaluated in
    parallel, and the best is kept.

    Args:
        queries: The maximum number of forward passes for each sample.
        patience: If set, progress is checked each time the query count doubles. The search on a sample stops if its
            margin exceeds this multiple of the decrease since the previous check.
        window_fraction: The fraction of the image that the first windows cover.
    """

    name = "square"
    queries: int = 5000
    patience: float | None = None
    window_fraction: float = 0.8

    def __post_init__(self) -> None:
        validate_integer("queries", self.queries, self)
        validate_parameter("patience", self.patience, self.patience is None or self.patience > 0, "> 0", self)
        validate_fraction("window_fraction", self.window_fraction, self, allow_zero=False)

    @torch.no_grad()
    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: NormBall, seed: int) -> Tensor:
        images = _view_as_images(x)
        best = Best(images)
        clean_margins = goal.shortfall(classifier(x))
        indices = get_true_indices(clean_margins > EARLY_STOP_MARGIN)
        checked_margins = clean_margins
        next_check = _CHECK_INTERVAL
        start = self.get_start(x)
        if start is not None:
            start = threat.project(x, start)
            checked_margins = goal.shortfall(classifier(start))
            next_check = _FIRST_WARM_START_CHECK
            best.offer(indices, start.view_as(images)[indices], checked_margins[indices])
        search = _SquareSearch(
            classifier=classifier,
            input_shape=x.shape[1:],
            images=images,
            goal=goal,
            threat=threat,
            rng=SampleDraws(x, seed),
            best=best,
            window_fraction=self.window_fraction,
            starts_with_stripes=start is None,
        )
        batch_limit = max(len(x), _MIN_BATCH_LIMIT)
        # With this maximum length, the windows of a block take about as much memory as the images.
        for block in _split_queries(self.queries, max_block_length=min(images.shape[2:])):
            if len(indices) == 0:
                break
            for chunk_indices in indices.split(max(1, batch_limit // block.step)):
                search.run_block(chunk_indices, block)
            indices = indices[best.values[indices] > EARLY_STOP_MARGIN]
            if self.patience is not None and block[-1] + block.step >= next_check:
                margins = best.values[indices]
                is_converging = margins <= self.patience * (checked_margins[indices] - margins)
                # A sample with no progress at all may be on a plateau, where there is no trend to extrapolate.
                is_on_plateau = margins >= clean_margins[indices]
                indices = indices[is_converging | is_on_plateau]
                checked_margins = best.values.clone()
                next_check *= 2
        return best.points.view(x.shape)


def _view_as_images(x: Tensor) -> Tensor:
    """Return `x` with the shape (batch, channels, height, width), by adding or merging leading dimensions."""
    if x.dim() >= 4:
        return x.flatten(1, -3)
    singleton_dimensions = (1,) * (4 - x.dim())
    return x.view(len(x), *singleton_dimensions, *x.shape[1:])


def _split_queries(query_count: int, max_block_length: int) -> Iterator[range]:
    """Yield blocks of query indices, within which the window size is constant and progress is not checked.

    A block's `step` is the number of candidates that are evaluated in parallel.
    """
    query = 0
    while query < query_count:
        # Late candidates are rarely accepted, so evaluating several from the same point wastes few queries.
        candidate_count = min(max(1, query // _CHECK_INTERVAL), _MAX_CANDIDATE_COUNT, query_count - query)
        window_changes = [last_query + 1 for last_query in (0, *_HALVING_QUERIES) if last_query >= query]
        next_interval = (query // _CHECK_INTERVAL + 1) * _CHECK_INTERVAL
        end = min(query_count - candidate_count + 1, next_interval, *window_changes)
        block = range(query, end, candidate_count)[:max_block_length]
        yield block
        query += len(block) * candidate_count


@dataclass
class _SquareSearch:
    """The state of one call of `Square`, on inputs of `input_shape` viewed as four-dimensional `images`."""

    classifier: Classifier
    input_shape: torch.Size
    images: Tensor
    goal: Criterion
    threat: NormBall
    rng: SampleDraws
    best: Best
    window_fraction: float
    starts_with_stripes: bool

    def run_block(self, indices: Tensor, block: range) -> None:
        """Run the queries of `block` on the samples at `indices`, and drop each sample once it is adversarial."""
        threat = self.threat
        candidate_count = block.step
        row_factors, column_factors, step_size = self.sample_windows(self.rng[indices], block)
        # The positions of the active samples in the factors, and the sample index of each candidate.
        positions = torch.arange(len(indices), device=indices.device)
        candidate_indices = indices[:0]
        for row_factor, column_factor in zip(row_factors, column_factors, strict=True):
            # This holds at the first query, and whenever samples were dropped.
            if len(candidate_indices) != len(indices) * candidate_count:
                candidate_indices = indices.repeat_interleave(candidate_count)
                project = _build_projection(threat, self.images.index_select(0, candidate_indices))
                goal = self.goal[candidate_indices]
            step = (row_factor.index_select(0, positions) * column_factor.index_select(0, positions)).flatten(0, 1)
            if not threat.is_box:
                step = threat.normalize_gradient(step)
            points = _apply_step(self.best.points.index_select(0, candidate_indices), step, step_size, project)
            margins = goal.shortfall(self.classifier(points.view(-1, *self.input_shape))).nan_to_num(torch.inf)
            if candidate_count > 1:
                margins, best_candidates = margins.view(-1, candidate_count).min(1)
                first_candidates = torch.arange(len(indices), device=indices.device) * candidate_count
                points = points.index_select(0, first_candidates + best_candidates)
            self.best.offer(indices, points, margins)
            active = get_true_indices(margins > EARLY_STOP_MARGIN)
            if len(active) == 0:
                return
            if len(active) < len(indices):
                indices = indices[active]
                positions = positions[active]

    def sample_windows(self, rng: SampleDraws, block: range) -> tuple[Tensor, Tensor, float]:
        """Return the row factors and the column factors of the block's step directions, and their step size.

        The product of the factors has the shape (queries, batch, candidates, channels, height, width).
        """
        channel_count, height, width = self.images.shape[1:]
        if block[0] == 0 and self.starts_with_stripes:
            stripes = (rng.uniform((1, channel_count, 1, width), "stripes") - 0.5).sign()[None]
            return stripes.new_ones(*stripes.shape[:4], height, 1), stripes, self.threat.eps
        area_fraction = self.window_fraction / 2 ** bisect_left(_HALVING_QUERIES, block[0])
        window_height = min(height, max(1, round(math.sqrt(area_fraction * height * width))))
        window_width = min(width, max(1, round(area_fraction * height * width / window_height)))
        keys = [("window", query) for query in block]
        uniform = rng.draw_uniform_for_keys((block.step, 2 + channel_count, 1, 1), keys)
        top_uniform, left_uniform, sign_uniform = uniform.split([1, 1, channel_count], 3)
        row_factors = _build_window_mask(height, window_height, top_uniform).mT * (sign_uniform - 0.5).sign()
        column_factors = _build_window_mask(width, window_width, left_uniform)
        radius_multiple = 2 if self.threat.is_box else max(0.25, math.sqrt(area_fraction))
        return row_factors, column_factors, self.threat.eps * radius_multiple


def _build_window_mask(size: int, window_size: int, uniform: Tensor) -> Tensor:
    """Return a mask along an axis of `size` that is 1 inside a window, whose start is set by `uniform` in [0, 1)."""
    offsets = torch.arange(size, device=uniform.device) - (uniform * (size - window_size + 1)).long()
    return ((offsets >= 0) & (offsets < window_size)).to(uniform.dtype)


def _build_projection(threat: NormBall, x: Tensor) -> _Projection:
    """Return the projection onto `threat` around `x`. For a box it works in place, on precomputed bounds."""
    if threat.is_box:
        lower, upper = threat.get_input_bounds(x)
        return lambda candidate, indices: candidate.clamp_(lower[indices], upper[indices])
    return lambda candidate, indices: threat.project(x[indices], candidate)


def _apply_step(points: Tensor, step: Tensor, step_size: float, project: _Projection) -> Tensor:
    """Return the projected candidates. A step that would change nothing is reversed, so that no query is wasted."""
    candidates = project(points.add(step, alpha=step_size), slice(None))
    unchanged = get_true_indices((candidates - points).abs_().flatten(1).amax(1) == 0)
    if len(unchanged):
        candidates[unchanged] = project(points[unchanged].sub_(step[unchanged], alpha=step_size), unchanged)
    return candidates
