"""Measures accuracy on adversarial examples that were generated on other networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from certlight.attacks import Attack
from certlight.attacks.base import run_and_validate_attack
from certlight.classifier import to_classifier
from certlight.stochastic import wrap_if_stochastic
from certlight.threats import Threat
from certlight.utils.contexts import use_evaluation_mode, use_full_precision


def count_transferred_examples(
    sources: Sequence[nn.Module],
    attacks: Sequence[Attack],
    targets: Sequence[nn.Module],
    x: Tensor,
    y: Tensor,
    threat: Threat,
    seed: int = 0,
) -> Tensor:
    """Count the samples of a batch that each target classifies correctly, under each attack on each source.

    Returns:
        (1 + sources * attacks, targets). The first row is for the clean inputs. In the other rows, a sample counts if
        both its clean input and its adversarial example are classified correctly.
    """
    classifiers = []
    for network in targets:
        with use_evaluation_mode(network), use_full_precision(x.device):
            classifiers.append(wrap_if_stochastic(to_classifier(network), x, seed))

    def find_correct_predictions(inputs: Tensor) -> Tensor:
        masks = []
        for classifier in classifiers:
            with use_evaluation_mode(classifier), use_full_precision(x.device):
                masks.append(classifier.predict(inputs) == y)
        return torch.stack(masks)

    is_clean_correct = find_correct_predictions(x)
    correct_masks = [is_clean_correct]
    for source in sources:
        for attack in attacks:
            x_adv = run_and_validate_attack(attack, source, x, y, threat, seed)
            correct_masks.append(is_clean_correct & find_correct_predictions(x_adv))
    return torch.stack(correct_masks).sum(2).cpu()
