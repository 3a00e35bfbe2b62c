"""The accuracy callbacks in a user's Trainer, around a user's LightningModule."""

import json
import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from certlight import Linf, evaluate
from certlight.certifiers import IBP
from certlight.trainers.callbacks import AttackedAccuracy, CertifiedAccuracy
from tests.helpers.cli import ROOT
from tests.helpers.user_code import Stripes

THREAT = Linf(0.06)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class UserModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(100, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, _):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, *_):
        pass

    def test_step(self, *_):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def run_fit_and_test(**trainer_options):
    """Return the metrics that the callbacks log, and the same metrics from `evaluate`."""
    torch.manual_seed(0)
    module = UserModule()
    train_loader = DataLoader(Stripes(200, 0.9, 0), 20)
    test_loader = DataLoader(Stripes(31, 0.9, 0), 8)
    callbacks = [AttackedAccuracy(THREAT), CertifiedAccuracy(THREAT)]
    trainer = pl.Trainer(max_epochs=2, callbacks=callbacks, **trainer_options)
    trainer.fit(module, train_loader, test_loader)
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    metrics |= trainer.test(module, test_loader)[0]
    accuracies = evaluate(module, test_loader, THREAT, certifiers=[IBP()]).accuracies
    expected = {f"{stage}/{name}": value for stage in ("val", "test") for name, value in accuracies.items()}
    return metrics, expected


@pytest.mark.parametrize("trainer_options", [{}, {"precision": "bf16-mixed"}])
def test_callbacks_log_the_accuracies_of_evaluate(trainer_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrics, expected = run_fit_and_test(**trainer_options)
    assert metrics == pytest.approx(expected)
    assert 0 < expected["test/certified"] < expected["test/attacked"] <= expected["test/clean"]


def test_callbacks_ignore_the_padding_of_a_distributed_sampler(tmp_path):
    script_path = tmp_path / "user_script.py"
    script_path.write_text(
        "import json, os, pathlib, sys\n"
        f"sys.path.insert(0, {str(ROOT)!r})\n"
        "from tests.trainers.test_callbacks import run_fit_and_test\n"
        "results = run_fit_and_test(devices=2, accelerator='cpu')\n"
        "if os.environ.get('LOCAL_RANK', '0') == '0':\n"
        "    pathlib.Path('metrics.json').write_text(json.dumps(results))\n"
    )
    subprocess.run([sys.executable, script_path.name], cwd=tmp_path, check=True, capture_output=True, timeout=240)
    metrics, expected = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics == pytest.approx(expected)
