"""DeepFool (Moosavi-Dezfooli et al. 2016, arXiv 1511.04599)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.attacks.base import Attack, Criterion, compute_input_gradient, get_true_indices
from certlight.classifier import Classifier, compute_margins
from certlight.threats import NormBall, broadcast_per_sample
from certlight.utils.validation import validate_integer, validate_non_negative

# Added to each distance, so that a point exactly on a decision boundary still crosses it.
_MIN_STEP_SIZE = 1e-4


@dataclass
class DeepFool(Attack):
    """Steps to the nearest decision boundary of the linearized network until the prediction changes.

    It minimizes the threat's norm of the perturbation, and then projects the result onto the threat. Pass a large
    radius to get the minimal perturbation itself.

    Args:
        steps: The maximum number of steps.
        classes: How many of the top clean classes are considered, including the label.
        overshoot: The fraction by which the accumulated perturbation is lengthened.
    """

    name = "deepfool"
    takes_target = False
    steps: int = 50
    classes: int = 10
    overshoot: float = 0.02

    def __post_init__(self) -> None:
        validate_integer("steps", self.steps, self)
        validate_integer("classes", self.classes, self, minimum=2)
        validate_non_negative("overshoot", self.overshoot, self)

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: NormBall, seed: int) -> Tensor:
        x_adv = x.clone()
        perturbation = torch.zeros_like(x)
        indices = torch.arange(len(x), device=x.device)
        with torch.no_grad():
            scores = classifier(x)
        other_classes = goal.get_top_other_classes(scores, self.classes - 1)
        for _ in range(self.steps):
            # The extra forward pass costs less than a backward pass per class for a sample that is already adversarial.
            indices = indices[scores.argmax(1) == goal.labels[indices]]
            if len(indices) == 0:
                break
            perturbation[indices] += _compute_boundary_step(
                classifier, x_adv[indices], goal.labels[indices], other_classes[indices], threat
            )
            x_adv[indices] = (x[indices] + (1 + self.overshoot) * perturbation[indices]).clamp(*threat.valid_range)
            with torch.no_grad():
                scores = classifier(x_adv[indices])
        return threat.project(x, x_adv)


def _compute_boundary_step(
    classifier: Classifier, point: Tensor, y: Tensor, other_classes: Tensor, threat: NormBall
) -> Tensor:
    """Return the step from `point` to the nearest linearized boundary with any of the (batch, count) `other_classes`.

    The distance to a boundary is the margin divided by the dual norm of its gradient. Zero gradients give no step.
    """
    min_distances = point.new_full((len(point),), torch.inf)
    nearest_gradient = torch.zeros_like(point)
    margins = compute_margins(classifier(point.requires_grad_()), y).gather(1, other_classes)
    for margin in margins.unbind(1):
        gradient = compute_input_gradient(-margin, point, retain_graph=True)
        distances = margin.detach().abs() / threat.compute_dual_norm(gradient)
        nearer_indices = get_true_indices(distances < min_distances)
        min_distances[nearer_indices] = distances[nearer_indices]
        nearest_gradient[nearer_indices] = gradient[nearer_indices]
    step_sizes = min_distances.nan_to_num(posinf=0.0) + _MIN_STEP_SIZE
    return threat.normalize_gradient(nearest_gradient) * broadcast_per_sample(step_sizes, point)
