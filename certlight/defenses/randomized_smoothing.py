"""Gaussian randomized smoothing (Cohen et al. 2019, arXiv 1902.02918). Its certificates are probabilistic."""

import math
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.attacks import PGD, AttackPlan, PlannedAttack
from certlight.attacks.default_plans import NARROW_SURROGATE
from certlight.classifier import predict_labels
from certlight.defenses.base import Defense, MarginFunction
from certlight.defenses.batched_views import get_forward_chunk_size, map_over_views
from certlight.defenses.tolerance import OutputTolerance
from certlight.errors import require
from certlight.randomness import SampleDraws
from certlight.threats import NormBall, Threat
from certlight.utils.statistics import compute_clopper_pearson_bound
from certlight.utils.validation import validate_integer, validate_parameter, validate_positive

# The number of noise samples that select the class to certify: n0 in the paper.
_SELECTION_DRAWS = 100
# The number of noise samples over which an attack's gradient is averaged.
_SURROGATE_DRAWS = 16


class GaussianSmoothing(Defense):
    """Predicts the network's most frequent class under Gaussian noise, estimated by sampling, or abstains.

    If that class has probability p > 1/2, the prediction is constant within the L2 radius sigma * PhiInv(p). The noise
    depends only on the seed and the input, so a deployment must keep its seed secret from the attacker.

    Args:
        sigma: The standard deviation of the noise, in the units of the input. Noisy inputs are not clipped.
        draws: The number of noise samples for a certificate. The radius is at most sigma * PhiInv(alpha^(1 / draws)).
        prediction_draws: The number of noise samples for a prediction.
        alpha: The probability that a certificate or a prediction is wrong.
        seed: The seed of the noise.
    """

    name = "gaussian"
    certified_threats = (NormBall,)
    prediction_methods = ("sample_vote_counts",)
    training_inputs = "inputs with Gaussian noise"

    def __init__(
        self,
        network: nn.Module,
        sigma: float = 0.25,
        draws: int = 100_000,
        prediction_draws: int = 1000,
        alpha: float = 0.001,
        seed: int = 0,
    ) -> None:
        super().__init__(network)
        validate_positive("sigma", sigma, self)
        validate_parameter("alpha", alpha, 0 < alpha < 0.5, "in (0, 0.5)", self)
        min_draws = math.ceil(math.log2(2 / alpha))
        constraint = f">= {min_draws} at alpha {alpha:g}, because fewer draws always abstain"
        for name, draw_count in (("draws", draws), ("prediction_draws", prediction_draws)):
            validate_integer(name, draw_count, self)
            validate_parameter(name, draw_count, draw_count >= min_draws, constraint, self)
        self.sigma = sigma
        self.draws = draws
        self.prediction_draws = prediction_draws
        self.error_rate = alpha
        self.seed = seed

    @property
    def max_radius(self) -> float:
        """The L2 radius that is certified when every draw agrees."""
        return self.sigma * NormalDist().inv_cdf(self.error_rate ** (1 / self.draws))

    @torch.no_grad()
    def sample_vote_counts(
        self, x: Tensor, draw_count: int, seed_key: str, tolerance: OutputTolerance | None = None
    ) -> Tensor:
        """Return the (batch, classes) vote counts of `draw_count` noisy copies. Each `seed_key` has independent noise.

        A copy casts no vote if it has a NaN logit, or if its top two logits are within `tolerance` of each other.
        """
        chunk_size = get_forward_chunk_size(self.network, self.forward_base_model, x)
        vote_counts = []
        for image, generator in zip(x, SampleDraws(x, self.seed).make_generators(seed_key), strict=True):
            image_counts: Tensor | int = 0
            for start in range(0, draw_count, chunk_size):
                noise = x.new_empty(min(chunk_size, draw_count - start), *image.shape)
                noise.normal_(0, self.sigma, generator=generator)
                image_counts = image_counts + self._count_votes(noise.add_(image), tolerance)
            vote_counts.append(torch.as_tensor(image_counts))
        return torch.stack(vote_counts)

    def _count_votes(self, views: Tensor, tolerance: OutputTolerance | None) -> Tensor:
        if tolerance is None:
            logits = self.forward_base_model(views)
            labels = predict_labels(logits)
        else:
            outputs = tolerance.run_with_margin_tolerance(views)
            logits = outputs[:, :-1]
            top_logits, runner_up_logits = logits.topk(2).values.unbind(1)
            labels = predict_labels(logits).where(top_logits - runner_up_logits > outputs[:, -1], -1)
        return F.one_hot(labels + 1, logits.shape[1] + 1).sum(0)[1:]

    def predict(self, x: Tensor) -> Tensor:
        """Return the top class if a two-sided binomial test separates it from the runner-up, and otherwise -1."""
        from scipy.special import bdtr  # slow to import

        vote_counts, labels = self.sample_vote_counts(x, self.prediction_draws, "predict").topk(2)
        top_counts, runner_up_counts = vote_counts.cpu().numpy().T
        p_values = 2 * bdtr(runner_up_counts, top_counts + runner_up_counts, 0.5)
        is_significant = torch.from_numpy(p_values <= self.error_rate)
        return labels[:, 0].where(is_significant.to(x.device), -1)

    def certify(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (batch,) predicted classes and their certified L2 radii. An abstention gives -1 and 0."""
        labels = self.sample_vote_counts(x, _SELECTION_DRAWS, "select").argmax(1)
        vote_counts = self.sample_vote_counts(x, self.draws, "certify", self.build_tolerance(x))
        label_counts = vote_counts.gather(1, labels[:, None])[:, 0]
        min_probabilities = compute_clopper_pearson_bound(label_counts.cpu().numpy(), self.draws, self.error_rate)
        radii = (self.sigma * torch.special.ndtri(torch.from_numpy(min_probabilities))).clamp(min=0).to(x)
        return labels.where(radii > 0, -1), radii

    def forward(self, x: Tensor) -> Tensor:
        """Return surrogate scores, not the prediction: the logarithm of the probabilities summed over a few draws."""

        def compute_logits(images: Tensor, view_slice: slice) -> Tensor:
            draw_indices = range(_SURROGATE_DRAWS)[view_slice]
            views = torch.stack([self._add_noise(images, self.seed, index) for index in draw_indices], 1)
            return self.forward_base_model(views.flatten(0, 1)).unflatten(0, views.shape[:2])

        return map_over_views(compute_logits, self.network, x, _SURROGATE_DRAWS).log_softmax(2).logsumexp(1)

    def _add_noise(self, x: Tensor, seed: int, draw_index: int) -> Tensor:
        uniform = SampleDraws(x, seed).uniform(x.shape[1:], "noise", draw_index)
        return x + self.sigma * torch.special.ndtri(uniform.clamp(min=2.0**-25))

    def compute_training_loss(self, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Tensor:
        """Return the cross-entropy under one draw of noise."""
        return super().compute_training_loss(self._add_noise(x, seed, 0), y, threat, seed)

    def build_attack_plan(self, threat: Threat) -> AttackPlan | None:
        """Return PGD on the average over noise, on which early stopping and gradient masking checks would mislead."""
        if not isinstance(threat, NormBall):
            return None
        plain_attack = PGD(steps=20, early_stop=False, random_start=False)
        surrogate_attack = PGD(steps=20, early_stop=False, random_start=False, surrogate_width=NARROW_SURROGATE)
        return AttackPlan([PlannedAttack(plain_attack), PlannedAttack(surrogate_attack)])

    def validate_radius(self, threat: Threat, x: Tensor) -> None:
        if threat.norm is None:  # no radius of such a threat is certified
            return
        l2_radius = threat.get_enclosing_l2_radius(x[0].numel())
        min_sigma = self.sigma * l2_radius / self.max_radius
        require(
            l2_radius < self.max_radius,
            f"Gaussian smoothing with sigma {self.sigma:g}, draws {self.draws} and alpha {self.error_rate:g} certifies "
            f"an L2 radius of at most {self.max_radius:.4g}; {threat} needs {l2_radius:.4g}. Raise sigma above "
            f"{min_sigma:.4g}, raise draws, or lower eps.",
        )

    def build_margin_function(self, threat: NormBall, x: Tensor) -> MarginFunction:
        """Build the margin: the certified L2 radius minus the radius of the L2 ball that encloses `threat`."""
        self.validate_view_independence(x)
        input_size = x[0].numel()
        l2_radius = threat.add_rounding_slack(x.dtype, input_size).get_enclosing_l2_radius(input_size)

        def compute_radius_margins(x: Tensor, y: Tensor) -> Tensor:
            labels, radii = self.certify(x)
            return (radii - l2_radius).where(labels == y, -math.inf)

        return compute_radius_margins
