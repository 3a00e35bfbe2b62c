"""De-randomized smoothing (Levine and Feizi 2020, arXiv 2002.10733; Salman et al. 2022, arXiv 2110.07719)."""

import math
from contextlib import nullcontext
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.defenses.base import Defense, MarginFunction
from certlight.defenses.batched_views import map_over_views
from certlight.defenses.token_dropping import drop_masked_tokens, find_vision_transformer
from certlight.defenses.tolerance import RunNetwork
from certlight.defenses.vote_table import Ablations, VoteTable
from certlight.defenses.voting import align_scores_with_labels, predict_majority_labels
from certlight.randomness import SampleDraws
from certlight.threats import Patch, Sparse, Threat
from certlight.utils.validation import validate_choice, validate_fraction, validate_integer, validate_parameter


class DerandomizedSmoothing(Defense):
    """Classifies every ablation of the image, each of which retains one band or block, and takes a majority vote.

    The lowest class index wins a tie. Bands and blocks wrap around the border.

    Args:
        ablation: The shape of the retained region: columns, rows or blocks.
        width: The width of a band or the side length of a block, in pixels of the image before any resizing.
        stride: The distance between the positions of consecutive ablations. It changes the classifier.
        threshold: An ablation votes for every class with at least this probability. If null, it votes for its top
            class.
        encoding: With complement, the network receives x and 1 - x in twice the channels, both 0 at ablated pixels.
            With zeros it receives x alone, as a pretrained network expects.
        drop_tokens: Whether a timm VisionTransformer skips fully ablated tokens. It changes the classifier.
    """

    name = "smoothing"
    certified_threats = (Patch, Sparse)
    prediction_methods = ("compute_ablation_logits",)
    training_inputs = "ablated images"

    def __init__(
        self,
        network: nn.Module,
        ablation: Literal["columns", "rows", "blocks"] = "columns",
        width: int = 2,
        stride: int = 1,
        threshold: float | None = 0.3,
        encoding: Literal["complement", "zeros"] = "complement",
        drop_tokens: bool = False,
    ) -> None:
        super().__init__(network)
        validate_choice("ablation", ablation, ("columns", "rows", "blocks"), self)
        validate_integer("width", width, self)
        validate_integer("stride", stride, self)
        if threshold is not None:
            validate_fraction("threshold", threshold, self, allow_zero=False, allow_one=False)
        validate_choice("encoding", encoding, ("complement", "zeros"), self)
        self.ablation = ablation
        self.width = width
        self.stride = stride
        self.threshold = threshold
        self.encoding = encoding
        self.drop_tokens = drop_tokens

    def get_network_channels(self, channels: int) -> int:
        return 2 * channels if self.encoding == "complement" else channels

    def build_ablations(self, x: Tensor) -> Ablations:
        """Return the ablations of images shaped like those of the batch `x`."""
        self.validate_images(x)
        row_masks = self._build_axis_masks(x.shape[2], x.device, is_ablated=self.ablation != "columns")
        column_masks = self._build_axis_masks(x.shape[3], x.device, is_ablated=self.ablation != "rows")
        return Ablations(row_masks, column_masks)

    def _build_axis_masks(self, axis_size: int, device: torch.device, is_ablated: bool) -> Tensor:
        """Return the (positions, axis_size) masks of the pixels that are retained along one axis."""
        if not is_ablated:
            return torch.ones(1, axis_size, dtype=torch.bool, device=device)
        validate_parameter("width", self.width, self.width <= axis_size, f"<= the image size, {axis_size}", self)
        pixel_indices = torch.arange(axis_size, device=device)
        starts = pixel_indices[:: self.stride, None]
        return (pixel_indices - starts) % axis_size < self.width

    def _run_on_ablations(self, x: Tensor, masks: Tensor, run_network: RunNetwork) -> Tensor:
        """Return the (batch, views, outputs) result of `run_network`, for (batch or 1, views, height, width) masks."""
        encoded = torch.cat([x, 1 - x], 1) if self.encoding == "complement" else x
        views = encoded[:, None] * masks[:, :, None].to(x.dtype)
        token_context = (
            drop_masked_tokens(find_vision_transformer(self.network), masks[0, 0])
            if self.drop_tokens
            else nullcontext()
        )
        with token_context:
            return run_network(views.flatten(0, 1)).unflatten(0, views.shape[:2])

    def compute_ablation_logits(self, x: Tensor, run_network: RunNetwork | None = None) -> Tensor:
        """Return the (batch, ablations, classes) logits. `run_network` replaces the call of the network."""
        ablations = self.build_ablations(x)
        ablation_indices = torch.arange(len(ablations), device=x.device)

        def compute_logits(images: Tensor, view_slice: slice) -> Tensor:
            masks = ablations.get_masks(ablation_indices[view_slice])[None]
            return self._run_on_ablations(images, masks, run_network or self.forward_base_model)

        # Each ablation drops different tokens, so ablations cannot share a batch.
        return map_over_views(compute_logits, self.network, x, len(ablations), can_batch_views=not self.drop_tokens)

    def _compute_vote_scores(self, logits: Tensor) -> Tensor:
        """Return the signed distance of each logit from earning its ablation's vote. It is > 0 for a vote."""
        if self.threshold is not None:
            return logits.log_softmax(2) - math.log(self.threshold)
        top_logits, runner_up_logits = logits.topk(2).values.split(1, -1)
        return logits - torch.where(logits == top_logits, runner_up_logits, top_logits)

    def forward(self, x: Tensor) -> Tensor:
        """Return surrogate scores: the logarithm of the probabilities summed over ablations."""
        logits = self.compute_ablation_logits(x)
        detached_logits = logits.detach()
        if self.threshold is None:
            votes = F.one_hot(detached_logits.argmax(2), logits.shape[2])
        else:
            votes = self._compute_vote_scores(detached_logits) >= 0
        labels = predict_majority_labels(votes.sum(1), detached_logits)
        return align_scores_with_labels(logits.log_softmax(2).logsumexp(1), labels)

    @torch.no_grad()
    def votes(self, x: Tensor) -> VoteTable:
        """Return the votes of every ablation of `x`, from which any patch size can be certified."""
        outputs = self.compute_ablation_logits(x, self.build_tolerance(x).run_with_margin_tolerance)
        vote_scores = self._compute_vote_scores(outputs[..., :-1])
        tolerance = outputs[..., -1:]
        return VoteTable(
            certain_votes=vote_scores > tolerance,
            possible_votes=~(vote_scores < -tolerance),  # true for NaN
            ablations=self.build_ablations(x),
        )

    def compute_training_loss(self, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Tensor:
        """Return the cross-entropy on one random ablation of each image. With `drop_tokens`, the batch shares one."""
        ablations = self.build_ablations(x)
        if self.drop_tokens:
            ablation_indices = torch.full((1,), seed % len(ablations), device=x.device)
        else:
            ablation_indices = (SampleDraws(x, seed).uniform((1,), "ablation")[:, 0] * len(ablations)).long()
        masks = ablations.get_masks(ablation_indices)
        logits = self._run_on_ablations(x, masks[:, None], self.forward_base_model)[:, 0]
        return F.cross_entropy(logits, y, reduction="none")

    def build_margin_function(self, threat: Patch | Sparse, x: Tensor) -> MarginFunction:
        self.validate_view_independence(x)
        return lambda x, y: self.votes(x).compute_margins(y, threat)

    def compute_location_margins(self, x: Tensor, y: Tensor, patch: Patch) -> Tensor:
        return self.votes(x).compute_location_margins(y, patch)
