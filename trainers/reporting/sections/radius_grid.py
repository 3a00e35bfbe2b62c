"""Accuracy under a joint threat, as a function of the input radius and the weight radius."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from certlight.trainers.reporting import plots
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues


def build_values(inputs: ReportInputs) -> TemplateValues | None:
    grid = inputs.run_results.grid
    if grid is None or not _get_measured_metrics(grid):
        return None
    figure = plot_radius_grid(grid)
    return {"plot": plots.to_svg_uri(figure), "sample_count": grid["samples"], "split": inputs.results["split"]}


def _get_measured_metrics(grid: Mapping[str, Any]) -> list[str]:
    return [name for name in ("attacked", "certified") if grid[name] is not None]


def plot_radius_grid(grid: Mapping[str, Any]) -> Figure:
    """Plot a heat map of each robust accuracy in the `grid` of results.json, which must have at least one."""
    metrics = _get_measured_metrics(grid)
    input_labels = [f"{radius:.3g}" for radius in grid["eps"]]
    weight_labels = [f"{radius:.3g}" for radius in grid["weight_eps"]]
    figure = Figure((4.6 * len(metrics) + 0.8, 4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        image = plots.draw_heat_map(axes, grid[metric], origin="lower", digits=0)
        axes.set_xticks(range(len(input_labels)), input_labels, fontsize=8)
        axes.set_yticks(range(len(weight_labels)), weight_labels, fontsize=8)
        axes.set(xlabel="eps", ylabel="weight_eps", title=f"{metric}: area {100 * grid['area'][metric]:.1f}%")
    figure.colorbar(image, format=PercentFormatter(1), label="accuracy")
    return figure
