"""The embedded data, and the data sets that torchvision downloads."""

from pathlib import Path
from typing import Any

import torch

from certlight.datamodules.settings import DataSettings
from certlight.datamodules.splits import Splits, TensorSplit
from certlight.errors import CertlightError

EMBEDDED = Path(__file__).parents[1] / "embedded" / "fashion_mnist.npz"
TORCHVISION = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}


def load_torchvision(settings: DataSettings) -> Splits:
    """Return the published splits of `settings.source`, which is downloaded to `settings.root` if it is not there."""
    from torchvision import datasets  # slow to import

    dataset_class = getattr(datasets, TORCHVISION[settings.source])
    root = Path(settings.root).expanduser()
    try:
        train = dataset_class(str(root), train=True, download=True)
        test = dataset_class(str(root), train=False, download=True)
    except (RuntimeError, OSError, EOFError, AssertionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise CertlightError(
            f"Cannot download or read {settings.source}: {reason}. {_describe_download(dataset_class, root)}"
        ) from error
    origins = {"train": "the published training set", "test": "the published test set"}
    return Splits(_to_split(train), None, _to_split(test), list(train.classes), origins=origins)


def _describe_download(dataset_class: Any, root: Path) -> str:
    if not hasattr(dataset_class, "resources"):
        return f"Get {dataset_class.url}, and put it in {root}."
    file_names = ", ".join(name for name, _ in dataset_class.resources)
    directory = root / dataset_class.__name__ / "raw"
    return f"Get {file_names} from {dataset_class.mirrors[0]}, and unpack them into {directory}."


def _to_split(dataset: Any) -> TensorSplit:
    x = torch.as_tensor(dataset.data)
    return TensorSplit(x[:, None] if x.dim() == 3 else x.permute(0, 3, 1, 2), torch.as_tensor(dataset.targets))
