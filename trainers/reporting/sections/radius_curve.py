"""Accuracy as a function of the threat's radius."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from certlight.trainers.reporting import plots
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues


def build_values(inputs: ReportInputs) -> TemplateValues | None:
    curve = inputs.results["threats"][0].get("curve")
    if curve is None:
        return None
    figure = plot_radius_curve(curve, inputs.config.threat.radius)
    return {"plot": plots.to_svg_uri(figure), "sample_count": curve["samples"], "split": inputs.results["split"]}


def plot_radius_curve(curve: Mapping[str, Any], threat_radius: float) -> Figure:
    """Plot the `curve` of results.json, with a vertical line at `threat_radius`."""
    figure, (axes,) = plots.create_panels(1, width=6.5, height=3.3)
    points = curve["points"]
    radii = [0, *(point["eps"] for point in points)]
    accuracies = {}
    for name, color in plots.ACCURACY_COLORS.items():
        if points[0][name] is None:
            continue
        accuracies[name] = [points[0]["clean"], *(point[name] for point in points)]
        line_style = "--" if name == "clean" else "o-"
        axes.plot(radii, accuracies[name], line_style, color=color, label=name, markersize=4, clip_on=False)
    if "attacked" in accuracies and "certified" in accuracies:
        axes.fill_between(
            radii,
            accuracies["certified"],
            accuracies["attacked"],
            color=plots.NEUTRAL_COLOR,
            alpha=0.2,
            label="undecided",
        )
    axes.axvline(threat_radius, color="black", linewidth=0.8, linestyle=":")
    axes.set(xlabel="radius", ylabel="accuracy", ylim=(0, 1), xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return figure
