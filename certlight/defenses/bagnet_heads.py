"""Robust aggregation heads for networks with a small receptive field, such as BagNets.

Such a network outputs local logits: one logit for each class at each position of a feature map. A patch can change only
the positions whose receptive field it overlaps, and each head limits their effect on the sum over positions.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.classifier import compute_margins, get_min_margin, predict_labels
from certlight.defenses.affected_region import AffectedRegion, AffectedRegionCache, extract_local_logits
from certlight.defenses.base import Defense, MarginFunction
from certlight.defenses.batched_views import get_forward_chunk_size
from certlight.defenses.tolerance import OutputTolerance
from certlight.defenses.voting import align_scores_with_labels, compute_min_margin, predict_majority_labels
from certlight.defenses.windows import compute_window_sums
from certlight.errors import InputError, UnsupportedNetwork
from certlight.rounding import compute_relative_error
from certlight.threats import Patch, Threat, broadcast_per_sample
from certlight.utils.chunking import map_in_chunks
from certlight.utils.validation import validate_finite, validate_fraction, validate_positive


class EvidenceDefense(Defense):
    """A head that converts local logits to evidence and sums it over positions.

    The network must return (batch, classes, height, width) local logits, or end in a `SpatialMean` of them.
    """

    prediction_methods = ("compute_local_logits", "compute_evidence", "compute_evidence_maps", "get_affected_region")
    has_evidence_maps = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.region_cache = AffectedRegionCache(network)

    def compute_local_logits(self, x: Tensor) -> Tensor:
        """Return the (batch, classes, height, width) local logits."""
        run_network = partial(extract_local_logits, self.network)
        if torch.is_grad_enabled():
            return run_network(x)
        chunk_size = get_forward_chunk_size(self.network, run_network, x)
        return torch.cat([run_network(chunk) for chunk in x.split(chunk_size)])

    @abstractmethod
    def compute_evidence(self, local_logits: Tensor) -> Tensor:
        """Return the contribution of each local logit to its class's score."""

    @abstractmethod
    def compute_region_margins(
        self, local_logits: Tensor, y: Tensor, region: AffectedRegion, tolerance: Tensor
    ) -> Tensor:
        """Return the (batch, row spans, column spans) certified margins, one for each rectangle of `region`.

        `tolerance` is the (batch,) rounding error of one local logit.
        """

    def compute_evidence_maps(self, x: Tensor) -> Tensor:
        return self.compute_evidence(self.compute_local_logits(x))

    def get_affected_region(self, x: Tensor, patch: Patch) -> AffectedRegion:
        """Return the rectangles of local logits that the certificate treats as controlled by `patch`."""
        return self.region_cache.get_region(x, patch)

    def build_margin_function(self, threat: Patch, x: Tensor) -> MarginFunction:
        self.get_affected_region(x, threat)  # raises for a network that is not local
        return lambda x, y: self.compute_location_margins(x, y, threat).amin(1)

    @torch.no_grad()
    def compute_location_margins(self, x: Tensor, y: Tensor, patch: Patch) -> Tensor:
        run_network = partial(extract_local_logits, self.network)
        calibration = OutputTolerance.from_network(self.network, run_network, x)
        chunk_size = get_forward_chunk_size(self.network, run_network, x)
        chunk_outputs = [calibration.run_with_tolerance(chunk) for chunk in x.split(chunk_size)]
        local_logits = torch.cat([logits for logits, _ in chunk_outputs])
        tolerance = torch.cat([tolerance for _, tolerance in chunk_outputs])
        del chunk_outputs
        return self.compute_margins_from_logits(local_logits, y, self.get_affected_region(x, patch), tolerance)

    def compute_margins_from_logits(
        self, local_logits: Tensor, y: Tensor, region: AffectedRegion, tolerance: Tensor | None = None
    ) -> Tensor:
        """Return the (batch, locations) certified margins. Without a (batch,) `tolerance`, the logits are exact."""
        if tolerance is None:
            tolerance = local_logits.new_zeros(len(local_logits))

        def compute_chunk_margins(local_logits: Tensor, y: Tensor, tolerance: Tensor) -> Tensor:
            return self.compute_region_margins(local_logits, y, region, tolerance)

        element_count = self._count_margin_elements(local_logits, region)
        margins = map_in_chunks(compute_chunk_margins, element_count, local_logits, y, tolerance)
        is_finite = local_logits.flatten(1).isfinite().all(1) & tolerance.isfinite()
        return region.gather_locations(margins.masked_fill(~is_finite[:, None, None], -math.inf))

    def _count_margin_elements(self, local_logits: Tensor, region: AffectedRegion) -> int:
        """Return the size per sample of the largest intermediate tensor of `compute_region_margins`."""
        return local_logits[0].numel()


def _select_label_maps(values: Tensor, y: Tensor) -> Tensor:
    """Return the (batch, 1, height, width) maps of class `y` from (batch, classes, height, width) `values`."""
    return values[torch.arange(len(y), device=y.device), y, None]


def _get_min_over_other_classes(margins: Tensor, y: Tensor) -> Tensor:
    is_label = F.one_hot(y, margins.shape[1]).bool()[..., None, None]
    return margins.masked_fill(is_label, math.inf).amin(1)


def _sum_outside_region(values: Tensor, region: AffectedRegion) -> Tensor:
    """Return the (batch, classes, row spans, column spans) sums of `values` outside each rectangle of `region`."""
    # Subtracting the inside from the total would let very large evidence under a patch round the remainder away.
    other_row_sums = (1 - region.rows.masks) @ values.sum(3, keepdim=True)
    return other_row_sums + compute_window_sums(values, region.rows.masks, 1 - region.columns.masks)


def _bound_margin_error(evidence: Tensor, tolerance: Tensor) -> Tensor:
    """Bound the (batch, 1, 1) error of a difference of two sums of `evidence`, given the (batch,) error of a term."""
    row_count, column_count = evidence.shape[2:]
    position_count = row_count * column_count
    # The prediction may sum all positions at once. The certificate takes up to four sums along each axis.
    relative_error = compute_relative_error(position_count + 4 * (row_count + column_count), evidence.dtype)
    magnitude = (evidence.detach().abs() + 1).sum((2, 3)).amax(1)
    return 2 * (relative_error * magnitude + position_count * tolerance)[:, None, None]


class ClippedBagNet(EvidenceDefense):
    """Sums tanh(scale * logit + shift) over positions (Zhang et al. 2020).

    A sample is certified if, at every patch location, the margin of `y` outside the affected region exceeds 2 for each
    position inside it.

    Args:
        scale: The factor on each local logit. The paper uses 0.05, with a shift of -1, for its ImageNet weights.
        shift: The offset that is added after scaling.
    """

    name = "clipped"
    certified_threats = (Patch,)
    # Worst-case margins per position lie in [-2, 2], which is too narrow a range of logits for cross-entropy.
    _INVERSE_TEMPERATURE = 8.0

    def __init__(self, network: nn.Module, scale: float = 1.0, shift: float = -1.0) -> None:
        super().__init__(network)
        validate_positive("scale", scale, self)
        validate_finite("shift", shift, self)
        self.scale = scale
        self.shift = shift

    def compute_evidence(self, local_logits: Tensor) -> Tensor:
        return torch.tanh(self.scale * local_logits + self.shift)

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_evidence_maps(x).sum((2, 3))

    def _compute_worst_case_margins(self, evidence: Tensor, y: Tensor, region: AffectedRegion) -> Tensor:
        outside_sums = _sum_outside_region(evidence, region)
        return _select_label_maps(outside_sums, y) - outside_sums - 2 * region.areas

    def compute_region_margins(
        self, local_logits: Tensor, y: Tensor, region: AffectedRegion, tolerance: Tensor
    ) -> Tensor:
        evidence = self.compute_evidence(local_logits)
        margins = _get_min_over_other_classes(self._compute_worst_case_margins(evidence, y, region), y)
        return margins - _bound_margin_error(evidence, self.scale * tolerance)

    def compute_training_loss(self, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Tensor:
        """Return the cross-entropy of the certified margins."""
        if not isinstance(threat, Patch):
            raise InputError(f"Training a clipped BagNet needs a patch threat; got {threat}.")
        evidence = self.compute_evidence(self.compute_local_logits(x).float())
        margins = self._compute_worst_case_margins(evidence, y, self.get_affected_region(x, threat))
        min_margins = margins.amin((2, 3)).scatter(1, y[:, None], 0.0)
        position_count = evidence[0, 0].numel()
        return F.cross_entropy(-self._INVERSE_TEMPERATURE * min_margins / position_count, y, reduction="none")


class BagCert(EvidenceDefense):
    """Each position votes for every class whose logit is >= 0 (Metzen and Yatsura 2021, arXiv 2102.04154).

    A sample is certified if, at every patch location, `y` still wins when the whole affected region votes against it.

    Args:
        margin: Training raises the smallest vote margin of `y`, as a fraction of the positions, up to this value.
    """

    name = "bagcert"
    certified_threats = (Patch,)

    def __init__(self, network: nn.Module, margin: float = 0.75) -> None:
        super().__init__(network)
        validate_fraction("margin", margin, self, allow_zero=False)
        self.margin = margin

    def compute_evidence(self, local_logits: Tensor) -> Tensor:
        """Apply the Heaviside step function, with the sigmoid's gradient as a straight-through estimator."""
        soft_votes = local_logits.sigmoid()
        return (local_logits >= 0).to(soft_votes.dtype) + (soft_votes - soft_votes.detach())

    def forward(self, x: Tensor) -> Tensor:
        local_logits = self.compute_local_logits(x)
        labels = predict_majority_labels((local_logits >= 0).sum((2, 3)), local_logits)
        return align_scores_with_labels(local_logits.sigmoid().sum((2, 3)), labels)

    def compute_region_margins(
        self, local_logits: Tensor, y: Tensor, region: AffectedRegion, tolerance: Tensor
    ) -> Tensor:
        tolerance = broadcast_per_sample(tolerance, local_logits)
        certain_label_votes = (_select_label_maps(local_logits, y) > tolerance).to(local_logits.dtype)
        possible_votes = (local_logits >= -tolerance).to(local_logits.dtype)
        vote_margins = _sum_outside_region(certain_label_votes - possible_votes, region) - region.areas
        return compute_min_margin(vote_margins.permute(0, 2, 3, 1), y)

    def compute_training_loss(self, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Tensor:
        """Return the negative of the smallest vote margin, clipped at `margin`."""
        vote_fractions = self.compute_evidence(self.compute_local_logits(x).float()).mean((2, 3))
        return -get_min_margin(compute_margins(vote_fractions, y), y).clamp(max=self.margin)


class PatchGuard(EvidenceDefense):
    """Sums each class's positive logits, excluding its highest-scoring window (Xiang et al. 2021, arXiv 2005.10884).

    If a window contains the affected region, no other class scores more than its evidence outside that window, and `y`
    scores at least what it would with that window set to zero. The detection threshold is 0, as in the paper.

    Args:
        patch: The patch size whose affected region gives the window size. In a run it defaults to the threat's size.
    """

    name = "patchguard"
    certified_threats = (Patch,)
    takes_patch_size = True

    def __init__(self, network: nn.Module, patch: int | Sequence[int]) -> None:
        super().__init__(network)
        self.patch = Patch(patch)

    def compute_evidence(self, local_logits: Tensor) -> Tensor:
        return local_logits.relu()

    def get_affected_region(self, x: Tensor, patch: Patch) -> AffectedRegion:
        """Return every window, and assign each location of `patch` a window that contains its affected region."""
        window_height, window_width = self.region_cache.get_region(x, self.patch).max_size
        region = self.region_cache.get_region(x, patch)
        height, width = region.max_size
        if height > window_height or width > window_width:
            raise UnsupportedNetwork(
                f"PatchGuard's window for {self.patch} covers {window_height}x{window_width} positions, but {patch} "
                f"affects {height}x{width}."
            )
        return region.expand_to_windows(window_height, window_width)

    def forward(self, x: Tensor) -> Tensor:
        """Return surrogate scores with a leaky ReLU, so that an attack can raise a class that has no evidence."""
        local_logits = self.compute_local_logits(x)
        windows = self.get_affected_region(x, self.patch)
        scores = _sum_outside_region(self.compute_evidence(local_logits.detach()), windows).amin((2, 3))
        surrogate = _sum_outside_region(F.leaky_relu(local_logits, 0.1), windows).amin((2, 3))
        return align_scores_with_labels(surrogate, predict_labels(scores))

    def compute_region_margins(
        self, local_logits: Tensor, y: Tensor, region: AffectedRegion, tolerance: Tensor
    ) -> Tensor:
        evidence = self.compute_evidence(local_logits)
        outside_sums = _sum_outside_region(evidence, region)
        masked_evidence = _compute_max_remaining_window_sums(_select_label_maps(evidence, y), region)
        min_label_scores = _select_label_maps(outside_sums, y) - masked_evidence
        margins = _get_min_over_other_classes(min_label_scores - outside_sums, y)
        return margins - _bound_margin_error(evidence, tolerance)

    def _count_margin_elements(self, local_logits: Tensor, region: AffectedRegion) -> int:
        window_count = len(region.rows.masks) * len(region.columns.masks)
        return max(super()._count_margin_elements(local_logits, region), window_count**2)

    def compute_training_loss(self, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Tensor:
        """Return the cross-entropy of the mean evidence, with only the label's highest-scoring window masked."""
        # With ReLU, a class whose logits are all negative would receive no gradient.
        evidence = F.softplus(self.compute_local_logits(x).float())
        windows = self.get_affected_region(x, self.patch)
        label_scores = _sum_outside_region(_select_label_maps(evidence, y), windows).amin((2, 3))
        scores = evidence.sum((2, 3)).scatter(1, y[:, None], label_scores)
        position_count = evidence[0, 0].numel()
        return F.cross_entropy(scores / position_count, y, reduction="none")


def _compute_max_remaining_window_sums(evidence: Tensor, windows: AffectedRegion) -> Tensor:
    """For each window A, return the largest sum of (batch, 1, height, width) `evidence` in a window once A is zeroed.

    The result has shape (batch, 1, row spans, column spans).
    """
    row_masks = windows.rows.masks
    column_masks = windows.columns.masks
    # The sum that remains in window B is sum(B) - sum(A & B), and the intersection A & B is a rectangle too.
    row_intersections = (row_masks[:, None] * row_masks).flatten(0, 1)
    column_intersections = (column_masks[:, None] * column_masks).flatten(0, 1)
    intersection_sums = compute_window_sums(evidence, row_intersections, column_intersections).view(
        len(evidence), len(row_masks), len(row_masks), len(column_masks), len(column_masks)
    )
    window_sums = compute_window_sums(evidence, row_masks, column_masks)
    remaining_sums = intersection_sums.neg_().add_(window_sums[:, :, :, None])
    return remaining_sums.amax(2).amax(3)[:, None]
