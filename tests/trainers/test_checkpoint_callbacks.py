"""The callback state in last.ckpt, and best.ckpt after a resume."""

import pytest
import torch

from certlight import checkpoints
from tests.helpers.cli import read_run_weights, run_cli, run_cli_expecting_error

SIGNAL_CALLBACK = "--trainer.callbacks=[{class_path: tests.helpers.user_code.SignalInjector}]"
SHORT_RUN = ["--trainer.max_epochs=2", "--evaluation.samples=2", "--evaluation.attacks=[]"]


def test_callback_state_keys_match_format_1(quick, tmp_path):
    run_cli(*quick, *SHORT_RUN, "--optimizer.average=0.5", out=tmp_path)
    states = checkpoints.load_checkpoint(tmp_path / "last.ckpt")["callbacks"]
    assert {key: set(state) for key, state in states.items()} == {
        "Checkpointing": {"best", "validated_step"},
        "History": {"rows"},
        "WeightAveraging": {"count", "step", "means"},
    }


@pytest.mark.parametrize("has_finished_training", [False, True])
def test_resume_rewrites_missing_best_checkpoint(has_finished_training, quick, tmp_path, monkeypatch, capsys):
    arguments = [*quick, *SHORT_RUN, SIGNAL_CALLBACK]
    if has_finished_training:
        run_cli(*arguments, out=tmp_path)
        (tmp_path / "results.json").unlink()
    else:
        monkeypatch.setenv("INJECTED_SIGNAL", "SIGTERM 8 0")
        run_cli_expecting_error(capsys, *arguments, f"--out={tmp_path}")
    checkpoint = checkpoints.load_checkpoint(tmp_path / "last.ckpt")
    checkpoint["callbacks"]["Checkpointing"]["best"] = 2.0  # no later validation reaches this accuracy
    checkpoints.save_checkpoint(checkpoint, tmp_path / "last.ckpt")
    (tmp_path / "best.ckpt").unlink()
    run_cli(*arguments, out=tmp_path)
    torch.testing.assert_close(read_run_weights(tmp_path, "best.ckpt"), read_run_weights(tmp_path), rtol=0, atol=0)
