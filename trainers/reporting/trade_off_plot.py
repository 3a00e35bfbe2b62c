"""The plot of robust against clean accuracy over finished runs, with its Pareto front."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from certlight.threats import format_threat_name
from certlight.trainers.reporting import plots
from certlight.trainers.reporting.comparison_rows import ComparisonRow


class TradeOffPanel(NamedTuple):
    """The rows that share one Pareto front. `metric` is attacked or certified, and every row has it."""

    title: str
    metric: str
    rows: Sequence[ComparisonRow]


def build_panels(rows: Sequence[ComparisonRow]) -> list[TradeOffPanel]:
    """Return a panel for each set of samples, threat, and metric that one of the runs was trained for.

    Only runs that were trained for a certificate are ranked by certified accuracy. Attacked accuracy ranks every run
    that has one, and is also the fallback if nothing was certified.
    """
    groups: dict[str, list[ComparisonRow]] = {}
    for row in rows:
        source_name = Path(row.settings["data.source"]).name
        title = f"{source_name}, {format_threat_name(row.threat)}, {row.sample_count} {row.split} samples"
        groups.setdefault(title, []).append(row)
    panels = []
    for title, group in groups.items():
        certified_rows = [row for row in group if row.target_metric == "certified"]
        attacked_rows = [row for row in group if row.compute_mean("attacked") is not None]
        has_certificates = any(row.compute_mean("certified") for row in certified_rows)
        if has_certificates:
            panels.append(TradeOffPanel(title, "certified", certified_rows))
        if not has_certificates or any(row.target_metric == "attacked" for row in attacked_rows):
            panels.append(TradeOffPanel(title, "attacked", attacked_rows))
    return panels


def compute_pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the points that no other point dominates when both coordinates are maximized, from left to right."""
    front: list[tuple[float, float]] = []
    for point in sorted(set(points), reverse=True):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front[::-1]


def plot_trade_off(panels: Sequence[TradeOffPanel]) -> Figure:
    """Plot robust against clean accuracy, with the Pareto front of each panel."""
    figure, all_axes = plots.create_panels(len(panels), width=6.5, height=4.5)
    for axes, panel in zip(all_axes, panels, strict=True):
        if panel.rows:
            _draw_rows(axes, panel.rows, panel.metric)
        else:
            axes.text(0.5, 0.5, f"{panel.metric} accuracy was not measured", ha="center", transform=axes.transAxes)
        axes.set(xlabel="clean accuracy", ylabel=f"{panel.metric} accuracy")
        axes.set_title(panel.title, parse_math=False, fontsize=10)
        axes.margins(0.15)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _draw_rows(axes: Axes, rows: Sequence[ComparisonRow], metric: str) -> None:
    points = [(row.compute_mean("clean") or 0.0, row.compute_mean(metric) or 0.0) for row in rows]
    front = compute_pareto_front(points)
    front_color = plots.ACCURACY_COLORS[metric]
    for row, point in zip(rows, points, strict=True):
        color = front_color if point in front else plots.NEUTRAL_COLOR
        axes.errorbar(
            *point, xerr=row.compute_std("clean"), yerr=row.compute_std(metric), fmt="o", color=color, capsize=2
        )
        axes.annotate(row.name, point, (5, 5), textcoords="offset points", fontsize=8, parse_math=False)
    axes.step(*zip(*front, strict=True), where="pre", color=front_color, linewidth=1, label="Pareto front")
    axes.legend(frameon=False, loc="lower left")
