"""The private parts of Lightning that certlight replaces or edits. Check these before raising the version limit.

Assigning to an attribute that Lightning had renamed would silently restore its own signal handling.
"""

import pytest
import pytorch_lightning as pl
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.trainer.connectors.signal_connector import _SignalConnector


@pytest.fixture
def trainer():
    return pl.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)


def test_trainer_registers_signal_handlers_through_its_signal_connector(trainer):
    assert isinstance(trainer._signal_connector, _SignalConnector)
    assert callable(_SignalConnector.register_signal_handlers)
    assert "register_signal_handlers" in pl.Trainer._run.__code__.co_names


def test_epoch_loop_broadcasts_sigterm_through_a_replaceable_method(trainer):
    assert callable(trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor)
    assert "_broadcast_sigterm_tensor" in _TrainingEpochLoop.advance.__code__.co_names


def test_fit_loop_state_has_the_progress_keys_that_checkpoints_edit(trainer):
    state = trainer.fit_loop.state_dict()
    assert all({"processed", "completed"} <= counts.keys() for counts in state["epoch_progress"].values())
    assert {"current", "is_last_batch"} <= state["epoch_loop.batch_progress"].keys()
