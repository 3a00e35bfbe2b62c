"""Data for training and evaluation: one LightningDataModule over the sources that `data.source` can name."""

from certlight.datamodules.datamodule import DataModule
from certlight.datamodules.settings import DataSettings

__all__ = ["DataModule", "DataSettings"]
