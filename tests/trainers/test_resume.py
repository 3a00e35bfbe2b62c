"""An interrupted and resumed job gives bit-identical results to an uninterrupted job."""

import os
import resource
import signal
import subprocess

import pytest

from certlight import checkpoints
from certlight.evaluation import Evaluator
from certlight.trainers.config.parser import parse_config
from tests.helpers.cli import (
    ROOT,
    assert_same_run,
    read_first_result,
    run_cli,
    run_cli_expecting_error,
    start_job,
    wait_for_job,
)

SIGNAL_CALLBACK = "--trainer.callbacks=[{class_path: tests.helpers.user_code.SignalInjector}]"
TRAINING_VARIANTS = {
    "augmentation": ["--data.crop=1", "--data.flip=true"],
    "accumulation": ["--trainer.accumulate_grad_batches=4", "--optimizer.name=adam", "--trainer.max_epochs=9"],
    "val_check_interval": ["--trainer.val_check_interval=2", "--optimizer.name=sgd"],
    "limit_train_batches": ["--trainer.limit_train_batches=4", "--trainer.max_steps=18", "--trainer.max_epochs=9"],
    "user_code": [
        "--network.name=tests.helpers.user_code.Net",
        "--data.source=tests.helpers.user_code.Data",
        "--trainer.max_epochs=4",
    ],
    "check_val_every_n_epoch": ["--trainer.check_val_every_n_epoch=2", "--trainer.max_epochs=5"],
    "max_steps": ["--trainer.check_val_every_n_epoch=2", "--trainer.max_epochs=-1", "--trainer.max_steps=21"],
}
# With three epochs of six steps, these interrupt within an epoch, at the end of an epoch and at the last step.
INTERRUPTIONS = [("SIGTERM", 2), ("SIGINT", 5), ("SIGUSR1", 8), ("SIGTERM", 11), ("SIGTERM", 17)]


class SimulatedKill(BaseException):
    """Bypasses `except Exception` handlers, as SIGKILL does."""


def read_checkpoint_step(run_directory):
    return checkpoints.load_checkpoint(run_directory / "last.ckpt")["global_step"]


@pytest.fixture
def evaluate_arguments(finished_run):
    return ["evaluate", finished_run, "--evaluation.curve=[]", "--wandb.mode=disabled"]


@pytest.mark.parametrize("variant", TRAINING_VARIANTS)
def test_training_resumes_exactly_after_signals(variant, quick, tmp_path, monkeypatch, capsys):
    arguments = [*quick, SIGNAL_CALLBACK, *TRAINING_VARIANTS[variant]]
    expected_run = run_cli(*arguments, out=tmp_path / "uninterrupted")
    run_directory = tmp_path / "interrupted"
    for signal_name, step in INTERRUPTIONS:
        monkeypatch.setenv("INJECTED_SIGNAL", f"{signal_name} {step} 0")
        assert f"Stopped by {signal_name}" in run_cli_expecting_error(capsys, *arguments, f"--out={run_directory}")
        assert step < read_checkpoint_step(run_directory) <= step + 2
    assert_same_run(expected_run, run_cli(*arguments, out=run_directory))


def test_training_resumes_exactly_after_kill_during_checkpoint_write(quick, finished_run, tmp_path, monkeypatch):
    original_fsync = os.fsync
    checkpoint_write_count = 0

    def kill_during_second_write(descriptor):
        nonlocal checkpoint_write_count
        if (tmp_path / ".last.ckpt.partial").exists():
            checkpoint_write_count += 1
        if checkpoint_write_count == 2:
            os.ftruncate(descriptor, 100)
            raise SimulatedKill
        original_fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(os, "fsync", kill_during_second_write)
        run_cli(*quick, out=tmp_path)
    assert read_checkpoint_step(tmp_path) == 6
    assert_same_run(finished_run, run_cli(*quick, out=tmp_path))


def test_failed_checkpoint_write_preserves_previous_checkpoint(quick, tmp_path, monkeypatch, capsys):
    """A file size limit simulates a full disk."""
    arguments = [*quick, SIGNAL_CALLBACK, f"--out={tmp_path}"]
    monkeypatch.setenv("INJECTED_SIGNAL", "SIGTERM 2 0")
    run_cli_expecting_error(capsys, *arguments)
    previous_checkpoint = (tmp_path / "last.ckpt").read_bytes()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(previous_checkpoint) * 3 // 4, hard_limit))
    try:
        message = run_cli_expecting_error(capsys, *arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert "Cannot write" in message
    assert "last.ckpt" in message
    assert (tmp_path / "last.ckpt").read_bytes() == previous_checkpoint
    assert not list(tmp_path.glob("*.partial"))


def test_resumed_evaluation_skips_completed_batches(evaluate_arguments, finished_run, tmp_path, monkeypatch, capsys):
    original_evaluate_batch = Evaluator.evaluate_batch
    evaluated_indices = []

    def signal_during_second_batch(self, x, y, indices, **options):
        evaluated_indices.extend(indices.tolist())
        if indices[0] == 40:
            signal.raise_signal(signal.SIGTERM)
        return original_evaluate_batch(self, x, y, indices, **options)

    monkeypatch.setattr(Evaluator, "evaluate_batch", signal_during_second_batch)
    assert "Stopped" in run_cli_expecting_error(capsys, *evaluate_arguments, f"--out={tmp_path}")
    assert not (tmp_path / "results.json").exists()
    run_cli(*evaluate_arguments, out=tmp_path)
    assert evaluated_indices == list(range(101))
    assert read_first_result(tmp_path)["verdicts"] == read_first_result(finished_run)["verdicts"]


def test_resumed_evaluation_repeats_batch_with_different_attacks(
    evaluate_arguments, finished_run, tmp_path, monkeypatch, capsys
):
    original_evaluate_batch = Evaluator.evaluate_batch

    def signal_during_batch(self, x, y, indices, **options):
        signal.raise_signal(signal.SIGTERM)
        return original_evaluate_batch(self, x, y, indices, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "evaluate_batch", signal_during_batch)
        assert "Stopped" in run_cli_expecting_error(capsys, *evaluate_arguments, f"--out={tmp_path}")
    (pending_path,) = tmp_path.glob("evaluation-in-progress/*/*.pt")
    pending_result = checkpoints.load_checkpoint(pending_path)
    pending_result["attacks"] = [{"name": "fgsm"}]
    checkpoints.save_checkpoint(pending_result, pending_path)
    run_cli(*evaluate_arguments, out=tmp_path)
    assert read_first_result(tmp_path)["attacks"] == read_first_result(finished_run)["attacks"]


def test_two_ranks_resume_exactly_after_sigterm_to_one_and_sigkill_to_both(quick, tmp_path):
    arguments = [*quick, SIGNAL_CALLBACK, "--trainer.devices=2", "--data.crop=1"]
    wait_for_job(start_job(*arguments, f"--out={tmp_path / 'uninterrupted'}"))
    arguments.append(f"--out={tmp_path / 'interrupted'}")

    terminated_job = start_job(*arguments, environment={"INJECTED_SIGNAL": "SIGTERM 3 1"})
    output = wait_for_job(terminated_job, status=128 + signal.SIGTERM)
    assert output.count("Stopped by SIGTERM") == 1
    assert "Traceback" not in output

    killed_job = start_job(*arguments, environment={"INJECTED_SIGNAL": "SIGKILL 14 0"})
    wait_for_job(killed_job, status=-signal.SIGKILL)

    assert "Resuming" in wait_for_job(start_job(*arguments))
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "interrupted")


@pytest.mark.parametrize(("srun_status", "expects_requeue"), [(0, False), (2, False), (128 + signal.SIGUSR1, True)])
def test_sbatch_script_requeues_only_at_time_limit(srun_status, expects_requeue, tmp_path):
    for program, exit_status in (("srun", srun_status), ("scontrol", 0)):
        mock_path = tmp_path / program
        mock_path.write_text(f'#!/bin/sh\necho {program} "$@"\nexit {exit_status}\n')
        mock_path.chmod(0o755)
    environment = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_NTASKS_PER_NODE": "4",
        "PATH": f"{tmp_path}:{os.defpath}",
    }
    command = ["bash", ROOT / "examples" / "train.sbatch", "--config", "ibp.yaml"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    train_arguments = process.stdout.splitlines()[0].removeprefix("srun python train.py").split()
    config = parse_config(train_arguments)
    assert str(config.out) == "runs/slurm-7"
    assert int(config.config_dict["trainer"]["devices"]) == 4
    assert process.returncode == srun_status
    assert ("scontrol requeue 7" in process.stdout) == expects_requeue
