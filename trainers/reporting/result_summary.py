"""The summary that a finished run prints: its accuracies, and what each stage of the evaluation contributed."""

from pathlib import Path

from certlight.threats import format_threat_name
from certlight.trainers.evaluation.results import ACCURACY_NAMES, ResultEntry, Results
from certlight.trainers.reporting.console import console, format_percent, print_paragraph, print_table
from certlight.trainers.reporting.result_tables import STAGE_CAPTION, STAGE_COLUMNS, format_stage_rows
from certlight.trainers.reporting.result_text import ACCURACY_DEFINITIONS, format_methods, format_notes
from certlight.trainers.runtime.run_directory import REPORT, read_results


def print_results(run_directory: Path) -> None:
    """Print the results.json of `run_directory`. The accuracies come last, so that they stay on the screen."""
    results = read_results(run_directory)
    for entry in results["threats"]:
        _print_entry(entry, results["split"])
    _print_accuracies(results)
    console.print(f"\nReport: {run_directory / REPORT}", soft_wrap=True)


def _print_entry(entry: ResultEntry, split: str) -> None:
    _print_heading(f"Evaluation under {format_threat_name(entry['threat'])}, on {entry['samples']:,} {split} samples")
    stage_rows = format_stage_rows(entry)
    if stage_rows:
        print_table(STAGE_COLUMNS, stage_rows)
        console.print()
        print_paragraph(STAGE_CAPTION)
    verdict_counts = ", ".join(f"{count:,} {verdict}" for verdict, count in entry["verdicts"].items())
    for sentence in (f"Verdicts: {verdict_counts}.", *format_methods(entry), *format_notes(entry)):
        print_paragraph(sentence)


def _print_accuracies(results: Results) -> None:
    rows = []
    for entry in results["threats"]:
        accuracies = [format_percent(entry[name], 2) for name in ACCURACY_NAMES]
        rows.append([format_threat_name(entry["threat"]), f"{entry['samples']:,}", *accuracies])
    _print_heading(f"Accuracy on the {results['split']} split")
    print_table(["threat", "samples", *ACCURACY_NAMES], rows)
    console.print()
    print_paragraph(ACCURACY_DEFINITIONS)


def _print_heading(text: str) -> None:
    console.print(f"\n{text}\n", style="bold", soft_wrap=True)
