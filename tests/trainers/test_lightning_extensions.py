"""Lightning's loggers and callbacks in certlight's Trainer, and the lines that training prints."""

import csv
import json
import re

import pytest

from certlight import checkpoints
from certlight.errors import InputError
from certlight.trainers.callbacks import progress
from certlight.trainers.config.parser import parse_config
from certlight.trainers.runtime.trainer_factory import build_trainer, set_output_directory
from tests.helpers.cli import assert_same_run, run_cli, run_cli_expecting_error

SHORT_EVALUATION = ["--evaluation.samples=2", "--evaluation.attacks=[]"]
CSV_LOGGER = "pytorch_lightning.loggers.CSVLogger"
SIGNAL_CALLBACK = "{class_path: tests.helpers.user_code.SignalInjector}"


def read_rows(path, column):
    """Return the rows of the CSV file `path` that have a value in `column`."""
    with path.open() as file:
        return [row for row in csv.DictReader(file) if row.get(column)]


def parse_config_with_logger(arguments, entry):
    return parse_config([*arguments, f"--trainer.logger={json.dumps([entry])}"])


def test_stored_logger_is_not_imported_unless_the_user_names_it(quick, tmp_path, capsys):
    run_cli(*quick, *SHORT_EVALUATION, f"--trainer.logger=[{{class_path: {CSV_LOGGER}}}]", out=tmp_path)
    assert read_rows(tmp_path / "lightning_logs" / "version_0" / "metrics.csv", "train/loss")
    assert "--trainer.logger" in run_cli_expecting_error(capsys, "--config", tmp_path / "config.yaml")


def test_logger_writes_inside_the_run_directory_by_default(quick, tmp_path):
    config = parse_config_with_logger(quick, {"class_path": CSV_LOGGER, "init_args": {"name": "csv"}})
    trainer = build_trainer(config)
    set_output_directory(trainer, config, tmp_path)
    assert trainer.logger.log_dir == str(tmp_path / "csv" / "version_0")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"class": CSV_LOGGER}, "must be {class_path"),
        ({"class_path": CSV_LOGGER, "init_args": {"directory": "logs"}}, "unexpected keyword argument 'directory'"),
        ({"class_path": "pytorch_lightning.callbacks.Timer"}, "subclass of pytorch_lightning's Logger"),
        ({"class_path": "lightning.pytorch.loggers.CSVLogger"}, "pytorch_lightning in place of lightning.pytorch"),
    ],
)
def test_build_trainer_rejects_an_invalid_logger(entry, expected, quick):
    with pytest.raises(InputError, match=re.escape(expected)):
        build_trainer(parse_config_with_logger(quick, entry))


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_lightning_callbacks_log_and_save_across_resumes(quick, tmp_path, monkeypatch, capsys):
    lr_monitor = "{class_path: pytorch_lightning.callbacks.LearningRateMonitor}"
    model_checkpoint = "{class_path: pytorch_lightning.callbacks.ModelCheckpoint, init_args: {monitor: val/clean}}"
    callbacks = f"--trainer.callbacks=[{lr_monitor}, {model_checkpoint}, {SIGNAL_CALLBACK}]"
    arguments = [*quick, *SHORT_EVALUATION, callbacks]
    for step in (5, 8):  # the last step of an epoch, and a step within one
        monkeypatch.setenv("INJECTED_SIGNAL", f"SIGTERM {step} 0")
        run_cli_expecting_error(capsys, *arguments, f"--out={tmp_path}")
    run_cli(*arguments, out=tmp_path)

    def read_logged_values(column):
        paths = tmp_path.glob("lightning_logs/*/metrics.csv")
        return {int(row["step"]) + 1: float(row[column]) for path in paths for row in read_rows(path, column)}

    rows = read_rows(tmp_path / "metrics.csv", "train/loss")[1:]
    assert read_logged_values("train/loss") == pytest.approx(
        {int(row["step"]): float(row["train/loss"]) for row in rows}
    )
    assert read_logged_values("lr-Muon/pg1") == pytest.approx(
        {int(row["step"]): float(row["train/lr"]) for row in rows}
    )
    assert read_logged_values("val/certified").keys() == {6, 12, 18}
    assert len(list((tmp_path / "checkpoints").glob("*.ckpt"))) == 1


def test_early_stopping_is_exact_across_resumes(quick, tmp_path, monkeypatch, capsys):
    # No validation improves on the first by `min_delta`, so training stops after the third epoch.
    init_args = "{monitor: val/certified, mode: max, min_delta: 2, patience: 2}"
    early_stopping = f"{{class_path: pytorch_lightning.callbacks.EarlyStopping, init_args: {init_args}}}"
    callbacks = f"--trainer.callbacks=[{early_stopping}, {SIGNAL_CALLBACK}]"
    arguments = [*quick, *SHORT_EVALUATION, "--trainer.max_epochs=9", callbacks]
    uninterrupted_run = run_cli(*arguments, out=tmp_path / "uninterrupted")
    assert checkpoints.load_checkpoint(uninterrupted_run / "last.ckpt")["global_step"] == 18
    resumed_run = tmp_path / "resumed"
    for step in (11, 17):  # the end of the second epoch, and of the one that stops the run
        monkeypatch.setenv("INJECTED_SIGNAL", f"SIGTERM {step} 0")
        run_cli_expecting_error(capsys, *arguments, f"--out={resumed_run}")
    assert_same_run(uninterrupted_run, run_cli(*arguments, out=resumed_run))


def test_training_prints_epoch_lines_and_progress_lines(quick, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PROGRESS_LINE_SECONDS", 0)
    options = ["--trainer.log_every_n_steps=1", "--trainer.check_val_every_n_epoch=2"]
    run_cli(*quick, *SHORT_EVALUATION, *options, out=tmp_path)
    output = capsys.readouterr().out
    epoch_lines = re.findall(r"^epoch (\d)/3  loss (\S+)  radius \S+  [\d.]+ s(.*)$", output, re.MULTILINE)
    losses = [float(row["train/loss"]) for row in read_rows(tmp_path / "metrics.csv", "train/loss")]
    expected = {epoch + 1: sum(losses[6 * epoch : 6 * epoch + 6]) / 6 for epoch in range(3)}
    assert {int(epoch): float(loss) for epoch, loss, _ in epoch_lines} == pytest.approx(expected, abs=1e-3)
    assert ["certified" in validation for _, _, validation in epoch_lines] == [False, True, False]
    assert "\nepoch 2/3  batch 4/6  loss " in output
    assert "\nfinal weights  | validation:  clean " in output
