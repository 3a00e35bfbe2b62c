"""The one-pixel attack by differential evolution (Su et al. 2019, arXiv 1710.08864), for any number of pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.attacks.base import EARLY_STOP_MARGIN, Attack, Best, Criterion, get_true_indices
from certlight.attacks.losses import log_odds_loss
from certlight.classifier import Classifier
from certlight.randomness import SampleDraws
from certlight.threats import Sparse
from certlight.utils.validation import validate_integer


@dataclass
class OnePixel(Attack):
    """Differential evolution over pixel positions and colors, which needs no gradient.

    An individual holds a row, a column and a color for each pixel, all scaled to [0, 1]. Its child is a + (b - c) / 2
    for three other individuals, and replaces it if the child is fitter. Fitness is a low probability of the label, or
    a high probability of the target. The search on an image stops at its first success.

    Args:
        population: The number of individuals for each image.
        generations: The maximum number of generations after the first.
        batch_size: The number of candidate images in one forward pass.
    """

    name = "one-pixel"
    threats = Sparse
    population: int = 400
    generations: int = 100
    batch_size: int = 128

    def __post_init__(self) -> None:
        validate_integer("population", self.population, self, minimum=4)
        validate_integer("generations", self.generations, self, minimum=0)
        validate_integer("batch_size", self.batch_size, self)

    @torch.no_grad()
    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Sparse, seed: int) -> Tensor:
        best = Best(x)
        rng = SampleDraws(x, seed)
        indices = torch.arange(len(x), device=x.device)
        best.offer(indices, x, goal.shortfall(classifier(x)))
        parents = self._sample_population(x, threat, rng)
        fitness = parents.new_full(parents.shape[:2], -torch.inf)
        for generation in range(self.generations + 1):
            active = get_true_indices(best.values[indices] > EARLY_STOP_MARGIN)
            indices = indices[active]
            parents = parents[active]
            fitness = fitness[active]
            if len(indices) == 0:
                break
            children = _create_children(parents, rng[indices], generation) if generation else parents
            margins, child_fitness = self._evaluate_population(classifier, x, goal, threat, indices, children)
            min_margins, child_indices = margins.nan_to_num(torch.inf).min(1)
            best_children = children[torch.arange(len(indices)), child_indices]
            best.offer(indices, _write_pixels(x[indices], best_children, threat), min_margins)
            is_fitter = child_fitness > fitness
            parents = children.where(is_fitter[..., None, None], parents)
            fitness = child_fitness.where(is_fitter, fitness)
        return best.points

    def _sample_population(self, x: Tensor, threat: Sparse, rng: SampleDraws) -> Tensor:
        """Return the first generation, of shape (batch, population, pixels, 2 + channels)."""
        pixel_count = min(threat.pixels, x[0, 0].numel())
        individuals = rng.uniform((self.population, pixel_count, 2 + x.shape[1]), "members")
        # Colors are normally distributed around mid-gray, so that a third of their values start at 0 or 1.
        individuals[..., 2:] = (0.5 + 0.5 * 2**0.5 * torch.erfinv(2 * individuals[..., 2:] - 1)).clamp(0, 1)
        return individuals

    def _evaluate_population(
        self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Sparse, indices: Tensor, individuals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the margin and the fitness of each individual, both of shape (len(indices), population)."""
        index_chunks = indices.repeat_interleave(self.population).split(self.batch_size)
        individual_chunks = individuals.flatten(0, 1).split(self.batch_size)
        margins = []
        fitness = []
        for chunk_indices, chunk in zip(index_chunks, individual_chunks, strict=True):
            scores = classifier(_write_pixels(x[chunk_indices], chunk, threat))
            margins.append(goal[chunk_indices].shortfall(scores))
            fitness.append(log_odds_loss(scores, goal[chunk_indices], None)[0])
        return torch.cat(margins).view(len(indices), -1), torch.cat(fitness).view(len(indices), -1)


def _create_children(parents: Tensor, rng: SampleDraws, generation: int) -> Tensor:
    """Return a child for each parent, from its three neighbors in a random cycle, which are distinct."""
    cycle = rng.uniform(parents.shape[1:2], "cycle", generation).argsort(1)
    image_indices = torch.arange(len(parents), device=parents.device)[:, None]
    a, b, c = (parents[image_indices, cycle.roll(shift, 1)] for shift in (1, 2, 3))
    children = torch.empty_like(parents)
    children[image_indices, cycle] = (a + (b - c) / 2).clamp(0, 1)
    return children


def _write_pixels(images: Tensor, individuals: Tensor, threat: Sparse) -> Tensor:
    """Write the (batch, pixels, 2 + channels) `individuals` into `images` in place. Later pixels overwrite earlier."""
    low, high = threat.valid_range
    height, width = images.shape[2:]
    image_indices = torch.arange(len(images), device=images.device)
    for pixel in individuals.unbind(1):
        rows = (pixel[:, 0] * height).long().clamp(max=height - 1)
        columns = (pixel[:, 1] * width).long().clamp(max=width - 1)
        images[image_indices, :, rows, columns] = low + (high - low) * pixel[:, 2:]
    return images
