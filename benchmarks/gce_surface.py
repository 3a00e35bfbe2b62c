"""Draw docs/gce_surface.png: the normalized GCE loss over the probabilities of three classes."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from certlight.losses.complement_entropy import ComplementEntropy

ALPHAS = {"1": 1, "1/2": 1 / 2, "1/3": 1 / 3, "1/10": 1 / 10}


def main():
    axis_points = torch.linspace(1e-4, 1, 201, dtype=torch.float64)
    wrong_probabilities = torch.cartesian_prod(axis_points, axis_points)
    wrong_probabilities = wrong_probabilities[wrong_probabilities.sum(1) < 1 - 1e-6]
    label_probabilities = 1 - wrong_probabilities.sum(1, keepdim=True)
    logits = torch.cat([label_probabilities, wrong_probabilities], 1).log()
    labels = torch.zeros(len(logits), dtype=torch.long)
    figure = Figure((11, 2.9), layout="constrained")
    panels = figure.subplots(1, len(ALPHAS), sharey=True)
    for axes, (name, alpha) in zip(panels, ALPHAS.items(), strict=True):
        losses = ComplementEntropy(alpha=alpha)(logits, labels)
        contours = axes.tricontourf(*wrong_probabilities.T, losses, torch.linspace(-1, 0, 21))
        axes.set(title=f"alpha = {name}", xlabel="probability of one wrong class", aspect="equal")
    panels[0].set_ylabel("probability of the other")
    figure.colorbar(contours, ax=panels, label="loss", ticks=[-1, -0.5, 0])
    figure.savefig(Path(__file__).parents[1] / "docs" / "gce_surface.png", dpi=100)


if __name__ == "__main__":
    main()
