"""Converts the results of an evaluation to wandb metrics, tables and media. Import it only if wandb is enabled."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import wandb

from certlight.networks import ModelConfig
from certlight.threats import format_threat_name
from certlight.trainers.evaluation.results import ACCURACY_NAMES, ResultEntry, Results
from certlight.trainers.evaluation.run_results import RunResults
from certlight.trainers.reporting import plots
from certlight.trainers.reporting.images import render_examples
from certlight.trainers.reporting.result_tables import (
    CLASS_COLUMNS,
    SAMPLE_COLUMNS,
    build_class_rows,
    generate_sample_rows,
)
from certlight.trainers.reporting.sections.radius_grid import plot_radius_grid
from certlight.trainers.reporting.tables import TableRows

_MAX_TABLE_ROWS = 10_000  # wandb's limit
_STAGE_KEYS = ("samples", "certified", "broken", "seconds")


def build_wandb_results(
    results: Results, run_results: RunResults, model_config: ModelConfig, file_names: Sequence[str] | None
) -> dict[str, Any]:
    """Return the values to log, by their key. All but the `bracket` and `per_sample` tables are of the first threat."""
    split = results["split"]
    entry = results["threats"][0]
    values = {
        **_build_metrics(entry),
        **_build_tables(results, run_results, model_config.classes, file_names),
        **_build_plots(entry, split),
        **_build_example_media(run_results, model_config),
    }
    return {f"{split}/{name}": value for name, value in values.items()}


def _get_measured_areas(entry: ResultEntry) -> dict[str, float]:
    areas = entry["grid"]["area"] if "grid" in entry else {}
    return {name: area for name, area in areas.items() if area is not None}


def _build_metrics(entry: ResultEntry) -> dict[str, float]:
    metrics = {name: entry[name] for name in (*ACCURACY_NAMES, "samples") if entry[name] is not None}
    metrics |= {f"baseline/{name}": accuracy for name, accuracy in entry["baselines"].items()}
    metrics |= {f"area/{name}": area for name, area in _get_measured_areas(entry).items()}
    return metrics


def _build_tables(
    results: Results, run_results: RunResults, classes: Sequence[str], file_names: Sequence[str] | None
) -> dict[str, wandb.Table]:
    entries = results["threats"]
    accuracy_rows = [
        [format_threat_name(entry["threat"]), entry["samples"], *(entry[name] for name in ACCURACY_NAMES)]
        for entry in entries
    ]
    stage_rows = [[name, *(stage[key] for key in _STAGE_KEYS)] for name, stage in entries[0]["stages"].items()]
    _, first_result = run_results.threats[0]
    return {
        "bracket": _build_table(["threat", "samples", *ACCURACY_NAMES], accuracy_rows),
        "per_class": _build_table(CLASS_COLUMNS, build_class_rows(first_result, classes)),
        "per_sample": _build_table(SAMPLE_COLUMNS, generate_sample_rows(run_results, file_names)),
        "stages": _build_table(["stage", *_STAGE_KEYS], stage_rows),
    }


def _build_table(header: Sequence[str], rows: TableRows) -> wandb.Table:
    return wandb.Table(list(header), [list(row) for row in islice(rows, _MAX_TABLE_ROWS)])


def _build_plots(entry: ResultEntry, split: str) -> dict[str, Any]:
    charts: dict[str, Any] = {}
    if "curve" in entry:
        points = entry["curve"]["points"]
        metrics = [name for name in ACCURACY_NAMES if points[0][name] is not None]
        charts["against_radius"] = wandb.plot.line_series(
            xs=[point["eps"] for point in points],
            ys=[[point[metric] for point in points] for metric in metrics],
            keys=metrics,
            title=f"Accuracy against radius ({entry['curve']['samples']} {split} samples)",
            xname="radius",
        )
    if _get_measured_areas(entry):
        charts["against_both_radii"] = wandb.Image(plots.to_image(plot_radius_grid(entry["grid"])))
    return charts


def _build_example_media(run_results: RunResults, model_config: ModelConfig) -> dict[str, Any]:
    media: dict[str, Any] = {}
    images = render_examples(run_results.examples, model_config.classes)
    if images:
        media["adversarial_examples"] = [wandb.Image(image, caption=caption) for image, caption in images]
    if model_config.sample_rate:
        # Imported here because only audio needs its dependencies.
        from certlight.trainers.reporting.audio import build_audio_comparisons, to_wandb_media

        media |= to_wandb_media(
            build_audio_comparisons(run_results.examples, model_config.classes, model_config.sample_rate)
        )
    return media
