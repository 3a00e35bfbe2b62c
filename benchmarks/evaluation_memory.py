"""The peak memory of `evaluate` on 10,000 and on 100,000 samples that are generated on demand."""

import contextlib
import io
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from benchmarks.helpers.timing import create_process_executor, get_peak_memory_mib, measure_seconds
from certlight.networks import cnn
from certlight.trainers.cli import main


class NoiseData(pl.LightningDataModule):
    num_classes = 10

    def __init__(self, sample_count):
        super().__init__()
        self.sample_count = sample_count

    def __len__(self):
        return self.sample_count

    def __getitem__(self, index):
        return torch.rand(1, 28, 28), index % 10

    def test_dataloader(self):
        return DataLoader(self)


def measure_evaluation(sample_count):
    """Return the duration in seconds and the peak memory in MiB."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        torch.manual_seed(0)
        torch.save(cnn((1, 28, 28), 10).state_dict(), Path(directory, "weights.pt"))
        arguments = ["evaluate", "--network.name=cnn", f"--network.weights={directory}/weights.pt", "--threat.eps=0.1"]
        arguments += [
            "--data.source=benchmarks.evaluation_memory.NoiseData",
            f"--data.args.sample_count={sample_count}",
        ]
        arguments += ["--data.workers=0", "--evaluation.attacks=[{name: pgd, steps: 10}]", f"--out={directory}/out"]
        arguments += ["--evaluation.certifiers=[ibp]"]
        return measure_seconds(lambda: main(arguments)), get_peak_memory_mib()


if __name__ == "__main__":
    for sample_count in (10_000, 100_000):
        with create_process_executor() as process:
            duration, peak_memory = process.submit(measure_evaluation, sample_count).result()
        print(f"{sample_count:7,} samples: {peak_memory:.0f} MiB, {duration:.0f} s")
