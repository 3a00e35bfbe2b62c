"""An attack outside the package: random search over the corners of the threat's set, which needs no gradient.

python train.py evaluate runs/a --evaluation.attacks '[{name: examples/custom_attack.py:RandomCorners, tries: 50}]'
"""

from dataclasses import dataclass

import torch

from certlight.attacks import Attack
from certlight.attacks.base import Best
from certlight.randomness import SampleDraws
from certlight.utils.validation import validate_integer


@dataclass
class RandomCorners(Attack):
    """Tries random sign vectors of the full radius, and keeps the one with the smallest margin.

    Args:
        tries: The number of random points for each sample.
    """

    name = "random-corners"

    tries: int = 20

    def __post_init__(self):
        validate_integer("tries", self.tries, self)

    @torch.no_grad()
    def search(self, classifier, x, goal, threat, seed):
        # These random numbers depend on the sample and the seed alone, so results do not change with the batch size.
        rng = SampleDraws(x, seed)
        indices = torch.arange(len(x), device=x.device)
        best = Best(x)
        for index in range(self.tries):
            signs = (rng.uniform(x.shape[1:], "corner", index) - 0.5).sign().to(x)
            candidate = threat.project(x, x + threat.eps * threat.normalize_gradient(signs))
            best.offer(indices, candidate, goal.shortfall(classifier(candidate)))
        return best.points
