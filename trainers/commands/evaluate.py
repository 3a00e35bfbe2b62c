"""The `evaluate` command: evaluate a run again, or a network that was trained elsewhere."""

from collections.abc import Sequence

from certlight.trainers.runtime.jobs import parse_evaluation_job
from certlight.trainers.runtime.pipeline import run_job


def evaluate(arguments: Sequence[str]) -> None:
    run_job(parse_evaluation_job(arguments), directory_prefix="evaluation")
