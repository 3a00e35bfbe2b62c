"""Speaker verification by cosine scoring, and attacks on it (after Kreuk et al. 2018, arXiv 1801.03339)."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.attacks import PGD
from certlight.attacks.base import run_and_validate_attack
from certlight.classifier import run_network
from certlight.errors import InputError, require
from certlight.threats import NormBall
from certlight.utils.contexts import use_evaluation_mode, use_full_precision

Batches = Iterable[Sequence[Tensor]]


class EmbeddingExtractor(nn.Module):
    """Returns the input of a classifier's last `nn.Linear` layer."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        linear_layers = [layer for layer in self.classifier.modules() if isinstance(layer, nn.Linear)]
        require(linear_layers, "A speaker embedding is the input of the last nn.Linear layer; this network has none.")
        embeddings = []
        with linear_layers[-1].register_forward_pre_hook(lambda _, inputs: embeddings.append(inputs[0])):
            self.classifier(x)
        return embeddings[-1]


class Trials(NamedTuple):
    """The verification trials of each clip against each enrolled speaker.

    Attributes:
        scores: The (clips, speakers) cosine similarities. A trial is accepted if its score exceeds the threshold.
        is_genuine: Whether the clip belongs to the speaker, with the same shape. The other trials are impostor trials.
    """

    scores: Tensor
    is_genuine: Tensor

    def compute_error_rates(self, threshold: float) -> dict[str, float]:
        """Return the false accept rate and the false reject rate at `threshold`, and the equal error rate."""
        is_accepted = (self.scores > threshold).double()
        equal_error_rate, _ = self.compute_equal_error_point()
        return {
            "false_accepts": float(is_accepted[~self.is_genuine].mean()),
            "false_rejects": float(1 - is_accepted[self.is_genuine].mean()),
            "equal_error_rate": equal_error_rate,
        }

    def compute_equal_error_point(self) -> tuple[float, float]:
        """Return the equal error rate and its threshold, which lies midway between two adjacent scores.

        The rate is the mean of the false accept rate and the false reject rate where they are closest.
        """
        genuine_scores = self.scores[self.is_genuine].sort().values
        impostor_scores = self.scores[~self.is_genuine].sort().values
        require(len(genuine_scores) > 0, "An equal error rate needs >= 1 genuine trial; got 0.")
        require(len(impostor_scores) > 0, "An equal error rate needs >= 1 impostor trial; got 0.")
        unique_scores = self.scores.unique()
        midpoints = (unique_scores[1:] + unique_scores[:-1]) / 2
        thresholds = torch.cat([unique_scores[:1] - 1, midpoints, unique_scores[-1:] + 1])
        false_reject_rates = _compute_rejection_rates(genuine_scores, thresholds)
        false_accept_rates = 1 - _compute_rejection_rates(impostor_scores, thresholds)
        index = (false_reject_rates - false_accept_rates).abs().argmin()
        equal_error_rate = float(false_reject_rates[index] + false_accept_rates[index]) / 2
        return equal_error_rate, float(thresholds[index])


def _compute_rejection_rates(sorted_scores: Tensor, thresholds: Tensor) -> Tensor:
    return torch.searchsorted(sorted_scores, thresholds, right=True).double() / len(sorted_scores)


def concatenate_trials(batches: Sequence[Trials]) -> Trials:
    """Concatenate the trials of several batches of clips."""
    scores = torch.cat([trials.scores for trials in batches])
    is_genuine = torch.cat([trials.is_genuine for trials in batches])
    return Trials(scores, is_genuine)


class _ClaimClassifier(nn.Module):
    """A binary classifier for the claim that a clip belongs to `speaker`. Class 0 rejects it, and class 1 accepts."""

    def __init__(self, verifier: "SpeakerVerifier", speaker: int) -> None:
        super().__init__()
        self.verifier = verifier
        self.speaker = speaker

    def forward(self, x: Tensor) -> Tensor:
        scores = self.verifier(x)[:, self.speaker]
        return torch.stack([torch.zeros_like(scores), scores - self.verifier.threshold], 1)


@torch.no_grad()
def _compute_centroids(encoder: nn.Module, speaker_count: int, enrollment: Batches) -> Tensor:
    """Return the (speakers, features) mean direction of each speaker's embeddings, with unit length."""
    batch_sums = []
    with use_evaluation_mode(encoder):
        for x, y in enrollment:
            embeddings = F.normalize(run_network(encoder, x))
            batch_sums.append(F.one_hot(y, speaker_count).to(x).T @ embeddings)
    sums = torch.stack(batch_sums).sum(0)
    missing_speakers = (sums == 0).all(1).nonzero()[:, 0].tolist()
    if missing_speakers:
        raise InputError(f"Speaker {missing_speakers[0]} has no enrollment clip.")
    return F.normalize(sums)


class SpeakerVerifier(nn.Module):
    """Scores a clip by the cosine between its embedding and the mean embedding of each speaker's enrollment clips.

    Args:
        embed: Maps clips to (batch, features) embeddings.
        speakers: The number of speakers to enroll. They need not be those on which `embed` was trained.
        enrolment: Batches of (clips, speaker indices) from which the mean embeddings are computed.
        validation: Batches of the same form. The threshold is set at the equal error point of their clean trials.
    """

    centroids: Tensor

    def __init__(self, embed: nn.Module, speakers: int, enrolment: Batches, validation: Batches) -> None:
        super().__init__()
        self.embed = embed
        self.register_buffer("centroids", _compute_centroids(embed, speakers, enrolment))
        _, self.threshold = self.score_trials(validation).compute_equal_error_point()

    def forward(self, x: Tensor) -> Tensor:
        """Return the (batch, speakers) cosine similarities."""
        return F.normalize(run_network(self.embed, x)) @ self.centroids.T

    @torch.no_grad()
    def score_trials(self, batches: Batches) -> Trials:
        """Score each clip in `batches` of (clips, speaker indices) against every enrolled speaker."""
        batch_trials = []
        for x, y in batches:
            with use_evaluation_mode(self), use_full_precision(x.device):
                batch_trials.append(Trials(self(x), F.one_hot(y, len(self.centroids)).bool()))
        return concatenate_trials(batch_trials)

    def attack_trials(
        self, x: Tensor, y: Tensor, threat: NormBall, steps: int = 20, seed: int = 0
    ) -> tuple[Trials, Tensor]:
        """Attack each trial with its own PGD: impersonation raises an impostor score, and evasion lowers a genuine one.

        Returns:
            The attacked trials, and for each clip the adversarial clip that impersonates speaker `y + 1`.
        """
        attack = PGD(steps, early_stop=False)
        clean_trials = self.score_trials([(x, y)])
        scores = clean_trials.scores.clone()
        impersonations = x.clone()
        next_speakers = (y + 1) % len(self.centroids)
        for speaker, is_genuine in enumerate(clean_trials.is_genuine.T):
            claim_classifier = _ClaimClassifier(self, speaker)
            x_adv = run_and_validate_attack(attack, claim_classifier, x, is_genuine.long(), threat, seed)
            adversarial_scores = self.score_trials([(x_adv, y)]).scores[:, speaker]
            candidate_scores = torch.stack([adversarial_scores, scores[:, speaker]])
            scores[:, speaker] = torch.where(is_genuine, candidate_scores.amin(0), candidate_scores.amax(0))
            impersonations = torch.where((next_speakers == speaker).view(-1, 1, 1), x_adv, impersonations)
        return Trials(scores, clean_trials.is_genuine), impersonations
