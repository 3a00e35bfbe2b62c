"""The ranks of one job: launching them, and synchronizing their results, errors and stop signals."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist

from certlight.errors import CertlightError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class JobInterruptedError(CertlightError):
    """A signal ended the job, after it had saved its state."""

    def __init__(self, signal_number: int, output_directory: object) -> None:
        signal_name = signal.Signals(signal_number).name
        super().__init__(f"Stopped by {signal_name}. To resume, repeat the command with --out {output_directory}")
        self.status = 128 + signal_number


class DistributedContext:
    """Launches the ranks before Lightning would, so that they share a run directory and errors from the start."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.attach_trainer(trainer)
        self.rank = trainer.global_rank
        self.world_size = trainer.world_size
        self.device = trainer.strategy.root_device
        self.is_first_on_node = trainer.local_rank == 0
        # The group is on the CPU, so that polling never waits for a GPU. Its timeout is long, because one rank may
        # download or verify for hours.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=2)) if self.world_size > 1 else None
        self._signal = 0

    def attach_trainer(self, trainer: pl.Trainer) -> None:
        """Make `trainer` run on this job's ranks, which the first call launches."""
        strategy = trainer.strategy
        if strategy.launcher is None:
            strategy.setup_environment()
        else:
            strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
        # Lightning's own handling communicates from inside the signal handler, which can hang, and exits with status 0.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def gather_results[T](self, function: Callable[[], T]) -> list[T]:
        """Return every rank's result of `function`. If it raises a `CertlightError` on any rank, all raise it."""
        if self._group is None:
            return [function()]
        result: T | CertlightError
        try:
            result = function()
        except CertlightError as error:
            result = error
        results: list[Any] = [None] * self.world_size
        dist.all_gather_object(results, result, self._group)
        for rank_result in results:
            if isinstance(rank_result, CertlightError):
                raise self.mark_shared_error(rank_result)
        return results

    def run_on_all_ranks[T](self, function: Callable[[], T]) -> T:
        """Return this rank's result of `function`, with errors shared as in `gather_results`."""
        results: list[T] = []
        self.gather_results(lambda: results.append(function()))
        return results[0]

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone, and return its result on every rank."""
        return self.gather_results(function if self.rank == 0 else lambda: None)[0]  # type: ignore[arg-type, return-value]

    def mark_shared_error(self, error: CertlightError) -> CertlightError:
        """Mark an error that every rank is raising."""
        error.on_every_rank = True
        return error

    def poll_stop_signal(self, flag: bool = False) -> tuple[int, bool]:
        """Return the stop signal that any rank has received, or 0, and whether `flag` is set on any rank."""
        if self._group is None:
            return self._signal, flag
        flags = torch.tensor([self._signal, flag])
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        return int(flags[0]), bool(flags[1])

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Record stop signals for the next poll instead of stopping. A second Ctrl-C stops at once."""

        def record_signal(number: int, frame: object) -> None:
            if number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        in_main_thread = threading.current_thread() is threading.main_thread()
        previous_handlers = {number: signal.signal(number, record_signal) for number in STOP_SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    @contextmanager
    def synchronize_exit(self) -> Iterator[None]:
        """Keep each rank alive until rank 0 has reported an error: launchers kill the job once one rank exits."""
        try:
            yield
        except CertlightError as error:
            if self._group is not None and error.on_every_rank:
                if self.rank == 0:
                    error.report()
                error.reported = True
                self._destroy_process_group()
            raise
        if self._group is not None:
            self._destroy_process_group()

    def _destroy_process_group(self) -> None:
        dist.barrier(self._group)
        dist.destroy_process_group()
