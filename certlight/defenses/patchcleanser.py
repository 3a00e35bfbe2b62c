"""PatchCleanser's double masking (Xiang et al. 2022, arXiv 2108.09135)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.classifier import compute_margins, get_min_margin, predict_labels
from certlight.defenses.base import Defense, MarginFunction
from certlight.defenses.batched_views import get_forward_chunk_size, map_over_views
from certlight.defenses.tolerance import OutputTolerance, RunNetwork
from certlight.defenses.voting import align_scores_with_labels, predict_majority_labels
from certlight.defenses.windows import make_window_masks
from certlight.errors import UnsupportedNetwork
from certlight.randomness import SampleDraws
from certlight.threats import Patch, Threat
from certlight.utils.contexts import use_evaluation_mode
from certlight.utils.validation import validate_finite, validate_integer


class PatchCleanser(Defense):
    """Classifies the image under each mask of a set in which some mask covers any patch.

    A first-round mask that disagrees with the majority label decides the prediction if it keeps its label under every
    second-round mask. Otherwise the majority label does. An image is certified if every pair of masks gives its label.

    Args:
        patch: The largest patch size that the masks cover. In a run it defaults to the threat's size.
        masks: The maximum number of masks along each axis. More masks are smaller, and the number of pairs grows with
            the fourth power of this value.
        fill: The value of masked pixels, in the units of the input.
        candidates: Training applies two masks in turn, each the one with the highest loss among this many random
            candidates. 1 gives plain cutout.
    """

    name = "patchcleanser"
    certified_threats = (Patch,)
    prediction_methods = ("build_mask_set",)
    takes_patch_size = True

    def __init__(
        self, network: nn.Module, patch: int | Sequence[int], masks: int = 6, fill: float = 0.5, candidates: int = 1
    ) -> None:
        super().__init__(network)
        validate_integer("masks", masks, self)
        validate_finite("fill", fill, self)
        validate_integer("candidates", candidates, self)
        self.patch = Patch(patch)
        self.masks = masks
        self.fill = fill
        self.candidates = candidates

    def _build_axis_masks(self, x: Tensor) -> list[Tensor]:
        """Return, for rows and for columns, the (masks, pixels) boolean masks along that axis."""
        self.patch.check_fits(x)
        axis_masks = []
        for axis_size, patch_size in zip(x.shape[2:], self.patch.dimensions, strict=True):
            stride = math.ceil((axis_size - patch_size + 1) / self.masks)
            mask_size = min(patch_size + stride - 1, axis_size)
            axis_masks.append(make_window_masks(axis_size, mask_size, stride, x.device))
        return axis_masks

    def build_mask_set(self, x: Tensor) -> Tensor:
        """Return the (masks, 1, height, width) mask set for the image size of `x`. True marks a masked pixel."""
        row_masks, column_masks = self._build_axis_masks(x)
        return (row_masks[:, None, :, None] & column_masks[:, None]).flatten(0, 1)[:, None]

    def _run_under_masks(self, x: Tensor, masks: Tensor, run_network: RunNetwork) -> Tensor:
        """Return the (batch, masks, outputs) result of `run_network` on each image under each of `masks`."""

        def compute_logits(images: Tensor, view_slice: slice) -> Tensor:
            views = torch.where(masks[view_slice], self.fill, images[:, None])
            return run_network(views.flatten(0, 1)).unflatten(0, views.shape[:2])

        return map_over_views(compute_logits, self.network, x, len(masks))

    def forward(self, x: Tensor) -> Tensor:
        """Return surrogate scores: the mean of the logits under the first-round masks."""
        masks = self.build_mask_set(x)
        logits = self._run_under_masks(x, masks, self.forward_base_model)
        labels = self._predict_by_double_masking(x.detach(), masks, logits.detach())
        return align_scores_with_labels(logits.mean(1), labels)

    @torch.no_grad()
    def _predict_by_double_masking(self, x: Tensor, masks: Tensor, first_round_logits: Tensor) -> Tensor:
        first_round_labels = first_round_logits.argmax(2)
        vote_counts = F.one_hot(first_round_labels, first_round_logits.shape[2]).sum(1)
        majority_labels = predict_majority_labels(vote_counts, first_round_logits)
        # The disagreeing (image, first mask) pairs. Each is dropped as soon as a second mask changes its label.
        image_indices, mask_indices = (first_round_labels != majority_labels[:, None]).nonzero().unbind(1)
        for second_mask in masks:
            if len(image_indices) == 0:
                return majority_labels
            chunk_size = get_forward_chunk_size(self.network, self.forward_base_model, x)
            second_round_labels = []
            for image_chunk, mask_chunk in zip(
                image_indices.split(chunk_size), mask_indices.split(chunk_size), strict=True
            ):
                views = x[image_chunk].masked_fill(masks[mask_chunk] | second_mask, self.fill)
                second_round_labels.append(predict_labels(self.forward_base_model(views)))
            keep_mask = torch.cat(second_round_labels) == first_round_labels[image_indices, mask_indices]
            image_indices = image_indices[keep_mask]
            mask_indices = mask_indices[keep_mask]
        # Each image takes the label of its first remaining mask. The index len(masks) selects the majority label.
        candidate_labels = torch.cat([first_round_labels, majority_labels[:, None]], 1)
        default_indices = torch.full_like(majority_labels, len(masks))
        selected_indices = default_indices.scatter_reduce(0, image_indices, mask_indices, "amin")
        return candidate_labels.gather(1, selected_indices[:, None])[:, 0]

    def _compute_masked_margins(self, x: Tensor, y: Tensor, masks: Tensor, tolerance: OutputTolerance) -> Tensor:
        """Return the (batch, masks) smallest margin of `y` under each mask, minus its rounding tolerance."""
        outputs = self._run_under_masks(x, masks, tolerance.run_with_margin_tolerance).flatten(0, 1)
        labels = y.repeat_interleave(len(masks))
        margins = get_min_margin(compute_margins(outputs[:, :-1], labels), labels) - outputs[:, -1]
        return margins.nan_to_num(-math.inf).view(len(x), -1)

    def _compute_coverage(self, x: Tensor, patch: Patch) -> Tensor:
        """Return the (locations, masks) table of whether a mask covers the whole patch at a location."""
        row_masks, column_masks = self._build_axis_masks(x)
        height, width = patch.dimensions
        covers_rows = row_masks.unfold(1, height, 1).all(2).T
        covers_columns = column_masks.unfold(1, width, 1).all(2).T
        return (covers_rows[:, None, :, None] & covers_columns[:, None]).flatten(2).flatten(0, 1)

    def build_margin_function(self, threat: Patch, x: Tensor) -> MarginFunction:
        if not self._compute_coverage(x, threat).any(1).all():
            raise UnsupportedNetwork(f"The masks for {self.patch} do not cover {threat} at every location.")
        self.validate_view_independence(x)
        return self._compute_two_mask_margins

    @torch.no_grad()
    def _compute_two_mask_margins(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the smallest margin under any pair of masks. An image stops with -inf once a margin is <= 0."""
        masks = self.build_mask_set(x)
        tolerance = self.build_tolerance(x)
        one_mask_margins = self._compute_masked_margins(x, y, masks, tolerance)
        # The masks with the lowest mean margin go first, so that failing images stop early.
        masks = masks[one_mask_margins.nan_to_num().mean(0).argsort()]
        min_margins = one_mask_margins.amin(1)
        for index in range(len(masks) - 1):
            min_margins = min_margins.masked_fill(min_margins <= 0, -math.inf)
            is_active = min_margins > 0
            if is_active.any():
                mask_pairs = masks[index] | masks[index + 1 :]
                pair_margins = self._compute_masked_margins(x[is_active], y[is_active], mask_pairs, tolerance)
                min_margins[is_active] = min_margins[is_active].minimum(pair_margins.amin(1))
        return min_margins

    @torch.no_grad()
    def compute_location_margins(self, x: Tensor, y: Tensor, patch: Patch) -> Tensor:
        """Return margins that certify a location if a mask that covers it gives `y` with every second mask."""
        masks = self.build_mask_set(x)
        tolerance = self.build_tolerance(x)
        # The table is symmetric, so only its upper triangle is computed.
        pair_margins = x.new_full((len(x), len(masks), len(masks)), math.inf)
        for index, mask in enumerate(masks):
            pair_margins[:, index, index:] = self._compute_masked_margins(x, y, mask | masks[index:], tolerance)
        mask_margins = pair_margins.minimum(pair_margins.mT).amin(2)
        return mask_margins[:, None].masked_fill(~self._compute_coverage(x, patch), -math.inf).amax(2)

    def compute_training_loss(self, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Tensor:
        """Return the cross-entropy with two masks applied, each chosen greedily among random candidates."""
        masks = self.build_mask_set(x)
        candidate_indices = (SampleDraws(x, seed).uniform((2, self.candidates), "masks") * len(masks)).long()
        for round_candidates in candidate_indices.unbind(1):
            mask_indices = self._select_worst_masks(x, y, masks, round_candidates)
            x = x.masked_fill(masks[mask_indices], self.fill)
        return super().compute_training_loss(x, y, threat, seed)

    @torch.no_grad()
    def _select_worst_masks(self, x: Tensor, y: Tensor, masks: Tensor, candidate_indices: Tensor) -> Tensor:
        """Return the (batch,) index of the mask with the highest loss among (batch, candidates) `candidate_indices`."""
        if self.candidates == 1:
            return candidate_indices[:, 0]
        losses = []
        with use_evaluation_mode(self.network):
            for mask_indices in candidate_indices.unbind(1):
                logits = self.forward_base_model(x.masked_fill(masks[mask_indices], self.fill))
                losses.append(F.cross_entropy(logits, y, reduction="none"))
        return candidate_indices.gather(1, torch.stack(losses, 1).argmax(1, keepdim=True))[:, 0]
