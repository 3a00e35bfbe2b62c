"""The table that compares finished runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from certlight.threats import format_threat_name
from certlight.trainers.config.identity import diff_configs
from certlight.trainers.evaluation.results import ACCURACY_NAMES
from certlight.trainers.reporting.comparison_rows import ComparisonRow
from certlight.trainers.reporting.console import print_table
from certlight.trainers.reporting.output_files import OutputTable, write_table_and_plot
from certlight.trainers.reporting.result_text import format_attacks, format_certifiers
from certlight.trainers.reporting.trade_off_plot import build_panels, plot_trade_off

# With more differing settings than this, the displayed table has only the main ones. The CSV file has them all.
_MAX_SETTING_COLUMNS = 4
_MAIN_SETTING_SUFFIXES = (".name", ".defense", ".source", "eps", ".size", ".pixels")
_EVALUATION_COLUMNS = ("threat", "split", "samples", "seeds")


def write_comparison(rows: Sequence[ComparisonRow], output_directory: Path) -> None:
    """Print the table of `rows`, and write it and the trade-off plot as comparison.* in `output_directory`."""
    varied_keys = list(dict.fromkeys(key for row in rows for key in diff_configs(rows[0].settings, row.settings)))
    display_table = _build_display_table(rows, varied_keys)
    print_table(*display_table)
    figure = plot_trade_off(build_panels(rows))
    write_table_and_plot(output_directory / "comparison", _build_csv_table(rows, varied_keys), display_table, figure)


def _build_display_table(rows: Sequence[ComparisonRow], keys: Sequence[str]) -> OutputTable:
    if len(keys) > _MAX_SETTING_COLUMNS:
        keys = [key for key in keys if key.endswith(_MAIN_SETTING_SUFFIXES)]
    header = ["run", *keys, *_EVALUATION_COLUMNS, *(f"{name} %" for name in ACCURACY_NAMES), "certifiers"]
    cells = [
        [
            row.name,
            *(_format_setting(row.settings.get(key, ""), is_rounded=True) for key in keys),
            *_get_evaluation_cells(row),
            *map(row.format_accuracy, ACCURACY_NAMES),
            format_certifiers(row.entries[0]),
        ]
        for row in rows
    ]
    return OutputTable(header, cells)


def _build_csv_table(rows: Sequence[ComparisonRow], keys: Sequence[str]) -> OutputTable:
    std_columns = [f"{name}_std" for name in ACCURACY_NAMES]
    header = ["runs", *keys, *_EVALUATION_COLUMNS, *ACCURACY_NAMES, *std_columns, "attacks", "certifiers"]
    cells = [
        [
            " ".join(row.run_names),
            *(_format_setting(row.settings.get(key, ""), is_rounded=False) for key in keys),
            *_get_evaluation_cells(row),
            *map(row.compute_mean, ACCURACY_NAMES),
            *map(row.compute_std, ACCURACY_NAMES),
            format_attacks(row.entries[0]),
            format_certifiers(row.entries[0]),
        ]
        for row in rows
    ]
    return OutputTable(header, cells)


def _format_setting(value: Any, is_rounded: bool) -> str:
    if isinstance(value, str):
        return value
    if is_rounded and isinstance(value, float):
        return f"{value:.4g}"
    return json.dumps(value)


def _get_evaluation_cells(row: ComparisonRow) -> list[Any]:
    return [format_threat_name(row.threat), row.split, row.sample_count, len(row.seeds)]
