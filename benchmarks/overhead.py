"""The time that Lightning, data loading, logging to wandb and checkpoints add to a plain loop of the same step."""

import statistics
import sys
import tempfile
import time

import pytorch_lightning as pl

from benchmarks.helpers.baseline_loop import PlainLoopRun
from benchmarks.helpers.timing import measure_seconds
from certlight.trainers import cli

ARGUMENTS = [
    "--config=ibp.yaml",
    "--trainer.max_epochs=3",
    "--trainer.accelerator=cpu",
    "--trainer.limit_val_batches=0",
    "--evaluation.samples=1",
    "--evaluation.curve=[]",
    *sys.argv[1:],
]
REPEAT_COUNT = 5


class TrainingTimer(pl.Callback):
    """Stores the duration of the latest training loop on the class, because the command line builds the instance."""

    duration = None

    def on_train_start(self, *_):
        self.start_time = time.perf_counter()

    def on_train_end(self, *_):
        TrainingTimer.duration = time.perf_counter() - self.start_time


def time_plain_loop():
    run = PlainLoopRun(ARGUMENTS)
    epochs = list(run.iterate_epochs())

    def compute_loss(batch, **schedule):
        return run.objective.loss(batch, **schedule)["loss"]

    return measure_seconds(lambda: run.train_network(compute_loss, epochs))


def time_command_line():
    with tempfile.TemporaryDirectory() as run_directory:
        cli.main([*ARGUMENTS, "--trainer.callbacks=[{class_path: __main__.TrainingTimer}]", "--out", run_directory])
    return TrainingTimer.duration


def main():
    command_durations = []
    loop_durations = []
    for _ in range(REPEAT_COUNT):
        command_durations.append(time_command_line())
        loop_durations.append(time_plain_loop())
    command_median = statistics.median(command_durations)
    loop_median = statistics.median(loop_durations)
    print(f"plain loop {loop_median:.2f} s, certlight {command_median:.2f} s: {command_median / loop_median - 1:+.1%}")


if __name__ == "__main__":
    main()
