"""The loss, the schedule and the validation accuracies over the course of training."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from certlight.trainers.callbacks.history import MetricsRow
from certlight.trainers.reporting import plots
from certlight.trainers.reporting.sections.inputs import ReportInputs, TemplateValues

# A curve with fewer points than this has a marker on each.
_MARKER_POINT_LIMIT = 40


def build_values(inputs: ReportInputs) -> TemplateValues | None:
    if not inputs.history:
        return None
    return {"plot": plots.to_svg_uri(plot_training_curves(inputs.history))}


def plot_training_curves(history: Sequence[MetricsRow]) -> Figure:
    """Plot the loss, the training radius or else the learning rate, and the validation accuracies if there are any."""
    has_radius = any("train/radius" in row for row in history)
    has_validation = any("val/clean" in row for row in history)
    figure, panels = plots.create_panels(3 if has_validation else 2, width=3.6, height=3)
    _draw_metric(panels[0], history, "train/loss", color="black", linewidth=1)
    panels[0].set(title="Training loss", xlabel="step")
    _draw_metric(panels[1], history, "train/radius" if has_radius else "train/lr", color="black", linewidth=1)
    panels[1].set(title="Training radius" if has_radius else "Learning rate", xlabel="step")
    if has_validation:
        for name, color in plots.ACCURACY_COLORS.items():
            _draw_metric(panels[2], history, f"val/{name}", color=color, label=name)
        panels[2].set(title="Validation accuracy at the full radius", xlabel="step", ylim=(0, 1))
        panels[2].yaxis.set_major_formatter(PercentFormatter(1))
        panels[2].legend(frameon=False)
    return figure


def _draw_metric(axes: Axes, history: Sequence[MetricsRow], key: str, **style: Any) -> None:
    rows = [row for row in history if key in row]
    if rows:
        marker = "." if len(rows) < _MARKER_POINT_LIMIT else ""
        axes.plot([row["step"] for row in rows], [row[key] for row in rows], marker=marker, **style)
