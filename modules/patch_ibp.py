"""Training on interval bounds under a patch or sparse threat (Chiang et al. 2020, arXiv 2003.06693)."""

import math
from typing import Any, Literal, TypedDict, Unpack, get_args

import torch
from torch import Tensor, nn

from certlight.bounds import BoundPropagator, Graph, compute_interval_margins
from certlight.bounds.patch.propagation import PatchPropagator, compute_patch_margins
from certlight.bounds.sparse_ibp import SparsePropagator
from certlight.classifier import get_min_margin
from certlight.datamodules.splits import Batch
from certlight.errors import InputError
from certlight.losses.clean_pass import mix_clean_loss, run_optional_clean_pass
from certlight.losses.ibp import robust_cross_entropy
from certlight.modules.base import Metrics, global_means
from certlight.modules.certified_base import CertifiedObjective
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import RadiusRamp
from certlight.randomness import SampleDraws, derive_seed, make_generator
from certlight.threats import Patch, Sparse, Threat
from certlight.utils.batch_norm import BatchStatistics
from certlight.utils.validation import validate_choice, validate_fraction, validate_integer

LocationSelection = Literal["all", "guided", "random"]


class PatchIBPSchedule(TypedDict):
    """The fraction of the valid range that a perturbed pixel covers, and the seed of this step's patch locations."""

    range_fraction: Any
    location_seed: int


class PatchIBPTraining(CertifiedObjective):
    """Minimizes cross-entropy on the worst-case logits, while the perturbed pixels' range widens to the valid range.

    Args:
        places: The patch locations that are bounded. all: an exact search without gradients finds each class's worst
            location, and those are bounded again with gradients, which gives the gradient over all locations. guided:
            that search over `candidates` random locations, keeping the worst locations of `count` classes. random:
            `count` locations for each image.
        count: The number of locations for each image, for guided and random.
        candidates: The number of locations that guided searches.
        kappa: The weight of the clean loss.
        warmup: The fraction of the run without a perturbation.
        ramp: The fraction of the run over which the range then widens.
        init: Apply IBP initialization to random weights. Loaded weights are kept.
    """

    name = "patch_ibp"
    compiles = False
    threat: Patch | Sparse
    pixel_bounds: PatchPropagator | SparsePropagator

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        places: LocationSelection = "guided",
        count: int = 2,
        candidates: int = 100,
        kappa: float = 0.0,
        warmup: float = 0.0,
        ramp: float = 0.5,
        init: bool = False,
    ) -> None:
        if not isinstance(threat, Patch | Sparse):
            raise InputError(f"The objective {self.name} needs a patch or sparse threat; got {threat}.")
        super().__init__(network, threat, optimizer, seed, RadiusRamp(warmup, ramp), init)
        validate_choice("objective.places", places, get_args(LocationSelection))
        validate_integer("objective.count", count)
        validate_integer("objective.candidates", candidates)
        validate_fraction("objective.kappa", kappa)
        self.location_selection = places
        self.location_count = count
        self.candidate_count = candidates
        self.kappa = kappa

    def prepare_graph(self, graph: Graph) -> Graph:
        if isinstance(self.threat, Patch):
            self.pixel_bounds = PatchPropagator(graph, self.threat)
        else:
            self.pixel_bounds = SparsePropagator(graph, self.threat)
        return graph

    def schedule(self, progress: float) -> PatchIBPSchedule:
        return PatchIBPSchedule(
            range_fraction=self.radius_ramp.get_eps_fraction(progress),
            location_seed=derive_seed(self.seed, "places", repr(progress)),
        )

    def loss(self, batch: Batch, **schedule: Unpack[PatchIBPSchedule]) -> Metrics:  # type: ignore[override]
        x, y = batch
        graph = self.get_graph()
        range_fraction = schedule["range_fraction"]
        clean_logits, statistics = run_optional_clean_pass(self.network, x, self.kappa, graph.has_batch_norm)
        propagator = BoundPropagator(graph, x, statistics)
        if isinstance(self.pixel_bounds, PatchPropagator):
            locations = self._select_locations(self.pixel_bounds, batch, statistics, schedule)
            margins = compute_patch_margins(propagator, x, y, self.pixel_bounds.patch, locations, range_fraction)
        else:
            sparse_propagator = self.pixel_bounds
            logit_bounds = sparse_propagator.propagate_bounds(propagator, x, range_fraction, per_pixel=False)
            margins = compute_interval_margins(logit_bounds, y)
        losses = mix_clean_loss(robust_cross_entropy(margins, y), clean_logits, y, self.kappa, self.criterion)
        metrics = global_means(loss=losses, bounded_accuracy=get_min_margin(margins.detach(), y) > 0)
        return {**metrics, "radius": range_fraction}

    def _select_locations(
        self,
        patch_propagator: PatchPropagator,
        batch: Batch,
        statistics: BatchStatistics | None,
        schedule: PatchIBPSchedule,
    ) -> Tensor:
        """Return the (batch, locations) flat indices of the patch locations to bound with gradients."""
        x, y = batch
        seed = schedule["location_seed"]
        total_count = math.prod(patch_propagator.patch.count_locations(x))
        if self.location_selection == "random":
            return (SampleDraws(x, seed).uniform((self.location_count,), "places") * total_count).long()
        candidates = None
        if self.location_selection == "guided":
            candidates = torch.randperm(total_count, generator=make_generator(seed))[: self.candidate_count]
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            propagator = BoundPropagator(patch_propagator.graph, x, statistics)
            range_fraction = schedule["range_fraction"]
            min_margins, worst_locations = patch_propagator.find_worst_locations(
                propagator, x, y, candidates, range_fraction
            )
        class_count = min_margins.shape[1] - 1
        if self.location_selection == "guided":
            class_count = min(self.location_count, class_count)
        worst_classes = min_margins.scatter(1, y[:, None], torch.inf).topk(class_count, largest=False).indices
        return worst_locations.gather(1, worst_classes)
