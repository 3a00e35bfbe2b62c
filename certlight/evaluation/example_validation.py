"""Checks that an attack's examples lie inside the threat, and classifies them with the deployed classifier."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from certlight.attacks import Attack
from certlight.attacks.base import Criterion, run_and_validate_attack
from certlight.attacks.joint_pgd import JointAttack, JointExamples, OffsetNetwork, Offsets
from certlight.classifier import Classifier
from certlight.errors import CertlightError
from certlight.stochastic import MajorityVote
from certlight.threats import Joint, Threat


@dataclass
class ValidatedExamples:
    """Inputs inside the threat for the samples at `batch_indices`, with their scores and predictions.

    Attributes:
        joint_examples: Under `Joint`, the object that holds their weight offsets.
    """

    batch_indices: Tensor
    inputs: Tensor
    scores: Tensor
    predictions: Tensor
    joint_examples: JointExamples | None = field(default=None, repr=False)


def classify_examples(classifier: Classifier, x: Tensor, batch_indices: Tensor, x_adv: Tensor) -> ValidatedExamples:
    """Classify `x_adv`, which must lie inside the threat around `x[batch_indices]`."""
    scores, predictions = classifier.bind_clean_inputs(x[batch_indices]).compute_scores_and_labels(x_adv)
    return ValidatedExamples(batch_indices, x_adv, scores, predictions)


def generate_validated_examples(
    attack: Attack,
    classifier: Classifier,
    source: nn.Module,
    x: Tensor,
    y: Tensor,
    batch_indices: Tensor,
    threat: Threat,
    seed: int,
) -> Iterator[ValidatedExamples]:
    """Attack `source` on the samples at `batch_indices`, and yield the examples as `classifier` classifies them."""
    if isinstance(attack, JointAttack) and isinstance(threat, Joint):
        for chunk_indices in batch_indices.split(attack.get_chunk_size(classifier, x[batch_indices], threat)):
            yield _run_joint_attack(attack, classifier, x[chunk_indices], y[chunk_indices], chunk_indices, threat, seed)
    else:
        x_adv = run_and_validate_attack(attack, source, x[batch_indices], y[batch_indices], threat, seed)
        yield classify_examples(classifier, x, batch_indices, x_adv)


def _run_joint_attack(
    attack: JointAttack, classifier: Classifier, x: Tensor, y: Tensor, batch_indices: Tensor, threat: Joint, seed: int
) -> ValidatedExamples:
    """Run `attack`, and recompute from its weight offsets the prediction of each example that it claims."""
    radii = threat.compute_parameter_radii(classifier.network)
    examples = attack(classifier, x, y, threat, seed=seed)
    scores = examples.scores.clone()
    predictions = y.clone()
    is_inside = bool(threat.contains(x, examples.inputs).all())
    # One draw does not predict a majority vote, so every example of a stochastic network is evaluated.
    is_claimed = ~(Criterion(y).shortfall(examples.scores) > 0) | classifier.is_stochastic
    for group, offsets in examples.group_by_offsets(is_claimed):
        is_inside = is_inside and _are_offsets_within_radii(offsets, radii)
        perturbed_classifier = _apply_offsets(classifier, offsets)
        scores[group], predictions[group] = perturbed_classifier.compute_scores_and_labels(examples.inputs[group])
    if not is_inside:
        raise CertlightError(f"The attack {attack} returned inputs or weights outside {threat}.")
    return ValidatedExamples(batch_indices, examples.inputs, scores, predictions, examples)


def _apply_offsets(classifier: Classifier, offsets: Offsets) -> Classifier:
    """Return the prediction rule of `classifier` with `offsets` added to the parameters of its network."""
    network = OffsetNetwork(classifier.network, offsets)
    return MajorityVote(network, classifier.seed) if isinstance(classifier, MajorityVote) else Classifier(network)


def _are_offsets_within_radii(offsets: Offsets, radii: dict[str, Tensor]) -> bool:
    return all(name in radii and bool(torch.le(offset.abs().max(), radii[name])) for name, offset in offsets.items())
