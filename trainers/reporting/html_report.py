"""Writes report.html: one self-contained file, assembled from the modules of sections/."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from certlight.threats import format_threat_name
from certlight.trainers.callbacks.history import MetricsRow
from certlight.trainers.config.parser import Config
from certlight.trainers.evaluation.results import Results
from certlight.trainers.evaluation.run_results import RunResults
from certlight.trainers.reporting.console import format_percent
from certlight.trainers.reporting.result_tables import format_stage_rows
from certlight.trainers.reporting.result_text import format_methods, format_notes
from certlight.trainers.reporting.sections import SECTIONS
from certlight.trainers.reporting.sections.inputs import ReportInputs
from certlight.trainers.runtime.context import RunContext
from certlight.utils.atomic_io import write_text

_TEMPLATE_DIRECTORIES = (Path(__file__).with_name("templates"), Path(__file__).with_name("sections"))
_FILTERS = {
    "format_count": "{:,}".format,
    "format_methods": format_methods,
    "format_notes": format_notes,
    "format_percent": format_percent,
    "format_stage_rows": format_stage_rows,
    "format_threat_name": format_threat_name,
}


def write_report(
    path: Path,
    config: Config,
    context: RunContext,
    results: Results,
    run_results: RunResults,
    history: Sequence[MetricsRow],
) -> None:
    """Write the report of a finished job to `path`. See `ReportInputs` for the other arguments."""
    inputs = ReportInputs(config, context, results, run_results, history)
    rendered_sections = []
    for template_name, build_values in SECTIONS.items():
        values = build_values(inputs)
        if values is not None:
            rendered_sections.append(render_template(template_name, **values))
    write_text(path, render_template("report.html", title=path.resolve().parent.name, sections=rendered_sections))


def render_template(template_name: str, **values: Any) -> str:
    """Render a template of templates/ or sections/. All `values` are HTML-escaped."""
    return _get_environment().get_template(template_name).render(**values)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORIES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(_FILTERS)
    return environment
