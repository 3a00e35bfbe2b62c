"""The certificates of de-randomized smoothing, computed from the votes of its ablations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.defenses.voting import compute_min_margin
from certlight.errors import UnsupportedNetwork
from certlight.threats import Patch, Sparse, Threat
from certlight.utils.chunking import map_in_chunks


@dataclass
class Ablations:
    """A grid of ablations in row-major order. Each retains the pixels under one row mask and one column mask.

    Attributes:
        row_masks: The (row positions, height) boolean masks.
        column_masks: The (column positions, width) boolean masks.
    """

    row_masks: Tensor
    column_masks: Tensor

    def __len__(self) -> int:
        return len(self.row_masks) * len(self.column_masks)

    def get_masks(self, indices: Tensor) -> Tensor:
        """Return the (len(indices), height, width) masks of the pixels that the ablations at `indices` retain."""
        column_count = len(self.column_masks)
        return self.row_masks[indices // column_count, :, None] & self.column_masks[indices % column_count, None]

    def compute_overlaps(self, patch: Patch) -> tuple[Tensor, Tensor]:
        """Return, for rows and for columns, the (patch locations, ablation positions) mask of the pairs that overlap.

        The paper's closed form undercounts with a stride, because ablations can be closer together at the wraparound.
        """
        patch.validate_certifiable()
        height, width = patch.dimensions
        return self.row_masks.unfold(1, height, 1).any(2).T, self.column_masks.unfold(1, width, 1).any(2).T

    def count_max_affected(self, threat: Threat) -> int:
        """Return an upper bound on the number of ablations that one perturbation in `threat` can affect."""
        threat.validate_certifiable()
        if isinstance(threat, Sparse):
            return min(len(self), threat.pixels * self.count_max_affected(Patch(1)))
        if isinstance(threat, Patch):
            row_overlaps, column_overlaps = self.compute_overlaps(threat)
            return int(row_overlaps.sum(1).max()) * int(column_overlaps.sum(1).max())
        raise UnsupportedNetwork(f"Votes of ablations certify only Patch and Sparse threats; got {threat}.")


@dataclass
class VoteTable:
    """The votes of each ablation of a batch.

    Attributes:
        certain_votes: The (batch, ablations, classes) mask of the votes that hold despite rounding errors.
        possible_votes: The same mask, plus the votes that a rounding error could add or remove.
        ablations: The ablations that cast the votes.
    """

    certain_votes: Tensor
    possible_votes: Tensor
    ablations: Ablations

    def _compute_vote_margins(self, y: Tensor) -> Tensor:
        """Return the (batch, ablations, classes) worst-case vote for `y` minus the vote for each class."""
        label_indices = y.view(-1, 1, 1).expand(-1, self.certain_votes.shape[1], 1)
        return self.certain_votes.gather(2, label_indices).float() - self.possible_votes.float()

    def compute_margins(self, y: Tensor, threat: Patch | Sparse) -> Tensor:
        """Return the (batch,) margins of the paper's rule, which subtracts 2 votes for each affected ablation."""
        vote_margins = self._compute_vote_margins(y).sum(1)
        return compute_min_margin(vote_margins - 2 * self.ablations.count_max_affected(threat), y)

    def compute_location_margins(self, y: Tensor, patch: Patch) -> Tensor:
        """Return the exact (batch, locations) margins: the ablations that a location affects vote against `y`."""
        row_overlaps, column_overlaps = self.ablations.compute_overlaps(patch)
        row_overlaps, row_indices = row_overlaps.unique(dim=0, return_inverse=True)
        column_overlaps, column_indices = column_overlaps.unique(dim=0, return_inverse=True)

        def compute_chunk_margins(vote_margins: Tensor, y: Tensor) -> Tensor:
            # The vote margin of an affected ablation falls to -1.
            decreases = (vote_margins + 1).unflatten(1, (row_overlaps.shape[1], column_overlaps.shape[1]))
            total_decreases = torch.einsum("rp,bpqk,cq->brck", row_overlaps.float(), decreases, column_overlaps.float())
            return compute_min_margin(vote_margins.sum(1)[:, None, None] - total_decreases, y)

        element_count = len(row_overlaps) * len(column_overlaps) * self.certain_votes.shape[2]
        margins = map_in_chunks(compute_chunk_margins, element_count, self._compute_vote_margins(y), y)
        return margins[:, row_indices][:, :, column_indices].flatten(1)
