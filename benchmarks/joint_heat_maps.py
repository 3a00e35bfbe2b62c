"""Plots the accuracy heat maps of several runs under a joint threat in one figure: `NAME=RUN ... --out FILE`."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from certlight.trainers.runtime.run_directory import read_results


def draw_heat_map(axes, grid, metric, title_prefix):
    """Draw the `metric` of a radius grid from results.json, and return the mesh for the color bar."""
    mesh = axes.pcolormesh(grid["eps"], grid["weight_eps"], grid[metric], cmap="Blues", vmin=0, vmax=1)
    axes.set_title(f"{title_prefix}{metric}: {100 * grid['area'][metric]:.1f}", fontsize=10)
    axes.set(xticks=grid["eps"][::2], yticks=grid["weight_eps"][::2])
    axes.set(xlim=(0, grid["eps"][-1]), ylim=(0, grid["weight_eps"][-1]))
    axes.tick_params(labelsize=7)
    return mesh


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--out", type=Path, default="joint_heat_maps.png")
    options = parser.parse_args()
    figure = Figure((1.9 * len(options.runs) + 1.5, 4.4), layout="constrained")
    axes_grid = figure.subplots(2, len(options.runs), sharex=True, sharey=True, squeeze=False)
    for (attacked_axes, certified_axes), run_argument in zip(axes_grid.T, options.runs, strict=True):
        name, _, run_directory = run_argument.rpartition("=")
        grid = read_results(Path(run_directory))["threats"][0]["grid"]
        draw_heat_map(attacked_axes, grid, "attacked", title_prefix=f"{name}\n")
        mesh = draw_heat_map(certified_axes, grid, "certified", title_prefix="")
    figure.supxlabel("eps")
    figure.supylabel("weight_eps")
    figure.colorbar(mesh, ax=axes_grid, format=PercentFormatter(1), label="accuracy", pad=0.01)
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
