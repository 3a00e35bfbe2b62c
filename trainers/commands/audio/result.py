"""The result of an audio task, and the files and logs to which it is written."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from certlight.checkpoints import FORMAT
from certlight.errors import require
from certlight.trainers.config.settings import WandbSettings
from certlight.trainers.evaluation.results import get_package_versions
from certlight.trainers.reporting.audio import AudioComparison, to_wandb_media
from certlight.trainers.reporting.console import console, print_table
from certlight.trainers.reporting.html_report import render_template
from certlight.trainers.reporting.wandb_reporter import WandbReporter
from certlight.trainers.runtime.run_directory import REPORT, RESULTS, create_run_directory, lock_directory
from certlight.utils.atomic_io import open_atomic, write_text


@dataclass
class AudioTaskResult:
    """What one audio task measured.

    Attributes:
        summary: One or two sentences on how the metrics were measured.
        metrics: The task's entries of results.json.
        header: The column names of the table in the terminal, the report and wandb.
        rows: The rows of that table.
        comparisons: The clips that the report shows.
        files: The contents of further output files, by file name.
    """

    summary: str
    metrics: dict[str, Any]
    header: list[str]
    rows: list[list[Any]]
    comparisons: list[AudioComparison]
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass
class AudioResultWriter:
    """Writes the output of one audio task.

    Attributes:
        task: The name of the task on the command line.
        settings: The task's options, which results.json and wandb record.
        wandb: The wandb settings.
        out: The output directory that the user chose, if any.
        parent_directory: Where a new output directory is created if `out` is None.
    """

    task: str
    settings: dict[str, Any]
    wandb: WandbSettings
    out: Path | None
    parent_directory: Path

    @cached_property
    def output_directory(self) -> Path:
        """The output directory. A new one is created on first use, so that invalid options leave nothing behind."""
        return self.out or create_run_directory(self.parent_directory, self.task)

    def validate_output_directory(self) -> None:
        """Reject an `out` that is in use or not writable. Call it before the task, which cannot be resumed."""
        if self.out is None:
            return
        is_empty = all(path.name == ".lock" for path in self.out.glob("*"))
        require(is_empty, f"{self.out} is not empty. Choose another --out.")
        lock_directory(self.out).release()

    def write_file(self, relative_path: str, contents: bytes) -> None:
        """Write `contents` atomically to a path inside the output directory."""
        with open_atomic(self.output_directory / relative_path) as file:
            file.write(contents)

    def write_result(self, result: AudioTaskResult) -> None:
        """Write the result's files, report.html and results.json, log to wandb, and print the table."""
        directory = self.output_directory
        settings = {"task": self.task, **self.settings}
        for name, contents in result.files.items():
            self.write_file(name, contents)
        page = render_template(
            "audio.html",
            title=directory.resolve().name,
            task=self.task,
            result=result,
            comparisons=[comparison.to_template_values() for comparison in result.comparisons],
            settings=json.dumps(settings, indent=2),
        )
        write_text(directory / REPORT, page)
        results = {
            "format": FORMAT,
            "task": self.task,
            **result.metrics,
            "settings": settings,
            "versions": get_package_versions(),
        }
        write_text(directory / RESULTS, json.dumps(results, indent=2, allow_nan=False) + "\n")
        with WandbReporter(self.wandb, settings, directory, is_active=True) as reporter:
            reporter.log_table(self.task, result.header, result.rows, lambda: to_wandb_media(result.comparisons))
        print_table(result.header, result.rows)
        console.print(f"{result.summary}\nReport: {directory / REPORT}", soft_wrap=True)
