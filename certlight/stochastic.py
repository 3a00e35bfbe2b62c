"""Networks whose output is random in evaluation mode: detecting them, attacking them and predicting with them."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.classifier import Classifier, compute_rounding_tolerance, predict_labels
from certlight.randomness import derive_seed
from certlight.utils.global_generators import fork_generators

# How many draws an attack averages at each step.
GRADIENT_DRAW_COUNT = 8
# A vote takes several calls, because a network may draw only once for its whole batch.
_VOTE_CALL_COUNT = 16
_VOTE_COPY_COUNT = 8
VOTE_COUNT = _VOTE_CALL_COUNT * _VOTE_COPY_COUNT

_DETECTION_CALL_COUNT = 16
_DETECTION_SAMPLE_COUNT = 4


class MajorityVote(Classifier):
    """Predicts the class that a stochastic classifier returns most often in `VOTE_COUNT` draws.

    Every sample is evaluated alone and from the same seed, so its prediction is a function of its values and `seed`:
    repeating it never gives another result. Attacks never see those draws. They average over new ones at each call
    (expectation over transformation: Athalye et al. 2018, arXiv 1802.00420).

    Args:
        network: A network that returns logits, or a `Classifier`.
        seed: The seed of the draws of a vote.
    """

    is_stochastic = True

    def __init__(self, network: nn.Module, seed: int = 0) -> None:
        super().__init__(network.network if type(network) is Classifier else network)
        self.seed = seed
        self._x_clean: Tensor | None = None

    def bind_clean_inputs(self, clean: Tensor) -> Classifier:
        bound = copy.copy(self)
        bound._x_clean = clean
        return bound

    def _get_voter(self, x_clean: Tensor | None) -> Classifier:
        """Return the classifier of a single draw."""
        if not isinstance(self.network, Classifier):
            return Classifier(self.network)
        return self.network if x_clean is None else self.network.bind_clean_inputs(x_clean)

    def forward(self, x: Tensor) -> Tensor:
        """Return the (batch, classes) logarithm of the mean probabilities in `GRADIENT_DRAW_COUNT` new draws."""
        voter = self._get_voter(self._x_clean)
        return _average_probabilities(torch.stack([voter(x) for _ in range(GRADIENT_DRAW_COUNT)]))

    def get_loss_terms(self) -> list[tuple[float, nn.Module]]:
        terms = self._get_voter(self._x_clean).get_loss_terms()
        return [(weight / GRADIENT_DRAW_COUNT, module) for weight, module in terms] * GRADIENT_DRAW_COUNT

    def predict(self, x: Tensor) -> Tensor:
        return self.compute_scores_and_labels(x)[1]

    @torch.no_grad()
    def compute_scores_and_labels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logarithm of the mean probabilities in the draws of the vote, and the most frequent labels."""
        votes = [self._vote_on_sample(x, index) for index in range(len(x))]
        scores, labels = zip(*votes, strict=True)
        return torch.stack(scores), torch.stack(labels)

    def _vote_on_sample(self, x: Tensor, index: int) -> tuple[Tensor, Tensor]:
        copy_indices = [index] * _VOTE_COPY_COUNT
        copies = x[copy_indices]
        voter = self._get_voter(None if self._x_clean is None else self._x_clean[copy_indices])
        with fork_generators(derive_seed(self.seed, "vote"), x.device):
            draws = [voter.compute_scores_and_labels(copies) for _ in range(_VOTE_CALL_COUNT)]
        scores = torch.cat([draw_scores for draw_scores, _ in draws])
        labels = torch.cat([draw_labels for _, draw_labels in draws])
        # Column 0 counts the abstentions, whose label is -1.
        counts = F.one_hot(labels + 1, scores.shape[1] + 1).sum(0, keepdim=True)
        return _average_probabilities(scores), predict_labels(counts.float())[0] - 1


def _average_probabilities(scores: Tensor) -> Tensor:
    """Reduce (draws, ..., classes) logits to the logarithm of their mean probabilities."""
    return scores.log_softmax(-1).logsumexp(0) - math.log(len(scores))


@torch.no_grad()
def has_random_scores(classifier: Classifier, x: Tensor) -> bool:
    """Return whether repeated calls on the first samples of `x` differ by more than rounding."""
    x = x[:_DETECTION_SAMPLE_COUNT]
    with fork_generators(derive_seed("detection"), x.device):
        scores = torch.stack([classifier(x) for _ in range(_DETECTION_CALL_COUNT)])
    return bool(((scores - scores[0]).abs() > compute_rounding_tolerance(scores[0])).any())


def wrap_if_stochastic(classifier: Classifier, x: Tensor, seed: int) -> Classifier:
    """Return a `MajorityVote` if `classifier`, which must be in evaluation mode, is random on `x`; otherwise itself.

    A classifier with an `error_rate` already predicts by a vote of its own.
    """
    if classifier.is_stochastic or classifier.error_rate or not has_random_scores(classifier, x):
        return classifier
    return MajorityVote(classifier, seed)
