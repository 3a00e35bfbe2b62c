"""Kills and resumes jobs at random times, and compares their final weights with those of an uninterrupted job."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from certlight.checkpoints import load_checkpoint

JOB_ARGUMENTS = [
    "--config=ibp.yaml",
    "--network.args={batch_norm: true, hidden: [32]}",
    "--data.crop=1",
    "--data.batch_size=64",
    "--trainer.max_epochs=40",
    "--trainer.limit_train_batches=15",
    "--trainer.checkpoint_seconds=0",  # a checkpoint after every step, so that a signal can coincide with a write
    "--trainer.accelerator=cpu",
    "--evaluation.samples=100",
    "--evaluation.curve=[]",
    "--wandb.mode=disabled",
]
KILLS_PER_RANK_COUNT = 10
PARTIAL_CHECKPOINT = ".last.ckpt.partial"


def start_job(rank_count, run_directory):
    """Start or resume the training job in a new process group."""
    command = [sys.executable, "-m", "certlight", *JOB_ARGUMENTS]
    command += [f"--trainer.devices={rank_count}", f"--out={run_directory}"]
    return subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def run_to_completion(rank_count, run_directory):
    status = start_job(rank_count, run_directory).wait()
    assert status == 0, f"The job in {run_directory} exited with status {status}."


def wait_for_checkpoint_write(job, run_directory):
    """Return while `job` is writing a checkpoint. A partial file that an earlier job left is ignored."""
    start_time = time.time()
    while True:
        assert job.poll() is None, f"The job exited with status {job.returncode} before it was killed."
        try:
            if (run_directory / PARTIAL_CHECKPOINT).stat().st_mtime >= start_time:
                return
        except FileNotFoundError:
            time.sleep(1e-4)


def interrupt_job(rank_count, run_directory, kill_index, rng):
    """Start the job, send it a signal, and check that its checkpoint loads.

    `kill_index` cycles through SIGKILL and SIGTERM, first during a checkpoint write and then at a random time.
    """
    kill_signal = signal.SIGKILL if kill_index % 2 == 0 else signal.SIGTERM
    is_during_write = kill_index % 4 < 2
    job = start_job(rank_count, run_directory)
    wait_for_checkpoint_write(job, run_directory)
    time.sleep(rng.uniform(0.1, 1.2))
    if is_during_write:
        wait_for_checkpoint_write(job, run_directory)
    os.killpg(job.pid, kill_signal)
    status = job.wait()
    assert status != 0, f"The job exited with status 0 after {kill_signal.name}."
    step = load_checkpoint(run_directory / "last.ckpt")["global_step"]
    timing = " during a write" if is_during_write else ""
    partial_file_note = ", partial file left" if (run_directory / PARTIAL_CHECKPOINT).exists() else ""
    print(f"{rank_count} ranks, {kill_signal.name}{timing}: status {status}, step {step}{partial_file_note}")


def assert_same_weights(actual_run, expected_run):
    for name in ("last.ckpt", "best.ckpt"):
        actual = load_checkpoint(actual_run / name)["state_dict"]
        expected = load_checkpoint(expected_run / name)["state_dict"]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def main():
    rng = random.Random(0)
    for rank_count in (1, 2):
        with tempfile.TemporaryDirectory() as temporary_directory:
            uninterrupted_run = Path(temporary_directory, "uninterrupted")
            interrupted_run = Path(temporary_directory, "interrupted")
            run_to_completion(rank_count, uninterrupted_run)
            for kill_index in range(KILLS_PER_RANK_COUNT):
                interrupt_job(rank_count, interrupted_run, kill_index, rng)
            run_to_completion(rank_count, interrupted_run)
            assert_same_weights(interrupted_run, uninterrupted_run)
            print(f"{rank_count} ranks: the weights are bit-identical after {KILLS_PER_RANK_COUNT} kills")


if __name__ == "__main__":
    main()
