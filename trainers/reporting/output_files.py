"""Writes a table and its plot in the formats that spreadsheets, documents and papers need."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from certlight.trainers.reporting import plots
from certlight.trainers.reporting.console import console
from certlight.trainers.reporting.tables import format_latex, format_markdown, write_csv
from certlight.utils.atomic_io import open_atomic, write_text


class OutputTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


def write_table_and_plot(stem: Path, csv_table: OutputTable, display_table: OutputTable, figure: Figure) -> None:
    """Write the unrounded `csv_table` as `stem`.csv, `display_table` as .md and .tex, and `figure` as .png and .pdf."""
    write_csv(stem.with_suffix(".csv"), *csv_table)
    write_text(stem.with_suffix(".md"), format_markdown(*display_table))
    write_text(stem.with_suffix(".tex"), format_latex(*display_table))
    for file_format in ("png", "pdf"):
        with open_atomic(stem.with_suffix(f".{file_format}")) as file:
            file.write(plots.encode_figure(figure, file_format))
    console.print(f"\nWrote {stem.name}.csv, .md, .tex, .png and .pdf in {stem.parent}", soft_wrap=True)
