"""Classes that configs name as user code: a network, a LightningDataModule and callbacks."""

import os
import signal
from functools import partial

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv = nn.Conv2d(1, width, 4, 2, 1)
        self.norm = nn.BatchNorm2d(width)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(25 * width, 10)

    def forward(self, x):
        x = torch.relu(self.norm(self.conv(x)))
        return self.head(self.drop(x.view(x.size(0), -1)))


class Stripes(Dataset):
    """Noisy 10x10 images with one bright row, whose index is the label.

    `jitter` scales a random brightness offset, which simulates a random transform.
    """

    def __init__(self, sample_count, brightness, jitter):
        generator = torch.Generator().manual_seed(sample_count)
        self.x = torch.rand(sample_count, 1, 10, 10, generator=generator) * 0.3
        indices = torch.arange(sample_count)
        self.x[indices, 0, indices % 10] = brightness
        self.jitter = jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.jitter * torch.rand(()), index % 10


class Data(pl.LightningDataModule):
    num_classes = 10

    def __init__(self, brightness=0.9):
        super().__init__()
        self.brightness = brightness

    def train_dataloader(self):
        return DataLoader(Stripes(200, self.brightness, 0.1), 8, shuffle=True)

    def test_dataloader(self):
        return DataLoader(Stripes(31, self.brightness, 0), 8)


class SignalInjector(pl.Callback):
    """Sends one signal at the start of a training step, as set by the environment: INJECTED_SIGNAL="SIGNAL STEP RANK".

    A constructor argument would be stored in the config, and the resumed command would then be another experiment.
    SIGKILL goes to the whole process group, so use it only in a job from `start_job`.
    """

    def on_train_batch_start(self, trainer, *_):
        if "INJECTED_SIGNAL" not in os.environ:
            return
        signal_name, step, rank = os.environ["INJECTED_SIGNAL"].split()
        if trainer.global_step != int(step) or trainer.global_rank != int(rank):
            return
        del os.environ["INJECTED_SIGNAL"]
        if signal_name == "SIGKILL":
            os.killpg(0, signal.SIGKILL)
        os.kill(os.getpid(), getattr(signal, signal_name))


class AOTEagerCompilation(pl.Callback):
    """Makes `torch.compile` use the aot_eager backend in this process, because code generation takes minutes."""

    def __init__(self):
        torch.compile = partial(torch.compile, backend="aot_eager")
