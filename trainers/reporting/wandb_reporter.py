"""Logs a job to Weights & Biases. An error in wandb disables logging, and never stops the job."""

import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from certlight.networks import ModelConfig
from certlight.trainers.callbacks.history import MetricsRow
from certlight.trainers.config.settings import WandbSettings
from certlight.trainers.evaluation.results import Results
from certlight.trainers.evaluation.run_results import RunResults
from certlight.trainers.runtime.run_directory import BEST
from certlight.utils.atomic_io import write_text

_LOGIN_TIMEOUT_SECONDS = 60


class WandbReporter:
    """A context manager that keeps one wandb run for each run directory, however often the job is restarted.

    Args:
        config: The settings that wandb stores with the run.
        is_active: Whether this process logs. Only rank 0 should.
    """

    def __init__(self, settings: WandbSettings, config: dict[str, Any], run_directory: Path, is_active: bool) -> None:
        self._settings = settings
        self._config = config
        self._run_directory = run_directory
        self._is_active = is_active and settings.mode != "disabled"
        self._run: Any = None
        self._first_unlogged_step = 0

    def __enter__(self) -> Self:
        if self._is_active:
            with self._disable_on_error():
                self._start_run()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._run is not None:
            with self._disable_on_error():
                self._run.finish(exit_code=0 if error is None else getattr(error, "status", 1))

    def log_metrics(self, row: MetricsRow) -> None:
        """Log a row of metrics.csv, unless an interrupted job has already logged its step."""
        if self._is_active and row["step"] >= self._first_unlogged_step:
            with self._disable_on_error():
                self._run.log({key: value for key, value in row.items() if key != "step"}, step=int(row["step"]))

    def log_history(self, rows: list[MetricsRow]) -> None:
        """Log the `rows` that wandb lacks. An offline run cannot be reopened, so each restart logs them all."""
        for row in rows:
            self.log_metrics(row)

    def log_results(
        self, results: Results, run_results: RunResults, model_config: ModelConfig, file_names: Sequence[str] | None
    ) -> None:
        """Log the final evaluation, and upload best.ckpt if `wandb.checkpoint` is set."""
        if not self._is_active:
            return
        with self._disable_on_error():
            from certlight.trainers.reporting.wandb_results import build_wandb_results  # slow to import

            self._run.log(build_wandb_results(results, run_results, model_config, file_names))
            checkpoint_path = self._run_directory / BEST
            if self._settings.checkpoint and checkpoint_path.exists():
                self._run.log_artifact(str(checkpoint_path), name=f"model-{self._run.id}", type="model")

    def log_table(
        self, name: str, header: list[str], rows: list[list[Any]], build_media: Callable[[], dict[str, Any]]
    ) -> None:
        """Log a table and its media under the prefix `name`. `build_media` is called only if logging is enabled."""
        if not self._is_active:
            return
        with self._disable_on_error():
            import wandb  # slow to import

            values = {"table": wandb.Table(list(header), rows), **build_media()}
            self._run.log({f"{name}/{key}": value for key, value in values.items()})

    def _start_run(self) -> None:
        settings = self._settings
        is_offline = settings.mode == "offline"
        if is_offline:
            os.environ["WANDB_ERROR_REPORTING"] = "false"  # crash reports would be sent over the network
        import wandb  # slow to import

        id_path = self._run_directory / "wandb" / "run-id"
        if not id_path.exists():
            write_text(id_path, os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
        self._run = wandb.init(
            id=id_path.read_text().strip(),
            resume="allow" if settings.mode == "online" else None,
            mode=settings.mode,
            dir=self._run_directory,
            project=settings.project,
            entity=settings.entity,
            name=settings.name or self._run_directory.resolve().name,
            group=settings.group,
            tags=settings.tags or None,
            config=self._config,
            allow_val_change=True,
            settings=wandb.Settings(silent=is_offline, console="off", login_timeout=_LOGIN_TIMEOUT_SECONDS),
        )
        self._first_unlogged_step = self._run.step

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_active = False
            print(f"certlight: continuing without wandb, which failed: {error}", file=sys.stderr)
