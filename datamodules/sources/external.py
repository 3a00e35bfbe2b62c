"""A user's own LightningDataModule or Dataset. It is read in certlight's order, to keep sharding and resuming exact."""

import inspect
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from certlight.datamodules.class_labels import format_class_names
from certlight.datamodules.settings import DataSettings
from certlight.datamodules.sources.external_split import ExternalSplit, ExternalStream, index_external_split
from certlight.datamodules.sources.split_names import is_split_name
from certlight.datamodules.splits import Splits
from certlight.errors import InputError, require
from certlight.randomness import seed_generators
from certlight.utils.importing import import_object

_LOADER_HOOKS = {"train": "train_dataloader", "validation": "val_dataloader", "test": "test_dataloader"}
# The constructor arguments by which a Dataset, such as torchvision's, selects its training and its test samples.
_SPLIT_ARGUMENTS = {"train": (True, False), "is_train": (True, False), "split": ("train", "test")}


def build_external(settings: DataSettings) -> pl.LightningDataModule:
    """Return the module that `settings.source` names. A Dataset is wrapped in one, and built when that is set up."""
    factory = import_object(settings.source)
    if isinstance(factory, type) and issubclass(factory, Dataset):
        return _DatasetModule(factory, settings)
    with isolate_rng(include_cuda=False):
        source = _call_factory(factory, settings.source, settings.args)
    return source if isinstance(source, pl.LightningDataModule) else _DatasetModule(factory, settings)


def _call_factory(factory: Any, name: str, arguments: dict[str, Any]) -> Any:
    seed_generators(0)
    try:
        return factory(**arguments)
    except (TypeError, ValueError, OSError, RuntimeError) as error:
        raise InputError(f"Cannot build '{name}' with the arguments {arguments} (data.args): {error}.") from error


class _DatasetModule(pl.LightningDataModule):
    """The Dataset that `factory` builds, as one split, or as two if it has an unset argument `train` or `split`."""

    def __init__(self, factory: Any, settings: DataSettings) -> None:
        super().__init__()
        self.factory = factory
        self.settings = settings
        self.datasets: dict[str, Any] = {}
        self.origins: dict[str, str] = {}

    def prepare_data(self) -> None:
        """Build the data sets, which may download them."""
        if self.datasets:
            return
        parameters = inspect.signature(self.factory).parameters
        defaults = {key: parameter.default for key, parameter in parameters.items() if key not in self.settings.args}
        key = next((key for key in _SPLIT_ARGUMENTS if key in defaults), None)
        if key is None:
            _reject_unset_split_argument(defaults, self.settings.source)
            self._add_dataset("train", {})
        else:
            for split, value in zip(("train", "test"), _SPLIT_ARGUMENTS[key], strict=True):
                self._add_dataset(split, {key: value})

    def _add_dataset(self, split: str, split_arguments: dict[str, Any]) -> None:
        name = self.settings.source
        with isolate_rng(include_cuda=False):
            dataset = _call_factory(self.factory, name, self.settings.args | split_arguments)
        require(
            hasattr(dataset, "__getitem__")
            and hasattr(dataset, "__len__")
            and not isinstance(dataset, IterableDataset),
            f"data.source '{name}' must give a pytorch_lightning.LightningDataModule, or a Dataset with a length "
            f"that can be indexed; got {type(dataset).__name__}.",
        )
        self.datasets[split] = dataset
        arguments = ", ".join(f"{key}={value!r}" for key, value in split_arguments.items())
        self.origins[split] = f"{type(dataset).__name__}({arguments})"


def _reject_unset_split_argument(defaults: dict[str, Any], source: str) -> None:
    """Raise if one of the `defaults` of a Dataset's arguments selects a split, as mode="train" and test=False do."""
    for key, default in defaults.items():
        is_split_flag = isinstance(default, bool) and is_split_name(key)
        require(
            not is_split_flag and not (isinstance(default, str) and is_split_name(default)),
            f"The argument {key} of '{source}' may select a split, and is {default!r} by default. Set data.args.{key} "
            "to read that part alone, or give a LightningDataModule with a loader for each split.",
        )


def load_external(module: pl.LightningDataModule, settings: DataSettings, used_digests: Tensor | None = None) -> Splits:
    """Return the splits of a module from `build_external`. See `ReadOptions` for `used_digests`."""
    # A `random_split` in `setup` must cut the same way on every rank, for every seed and in a later evaluation.
    with isolate_rng(include_cuda=False):
        seed_generators(0)
        loaders, origins = _build_loaders(module)
        require(loaders, f"data.source '{settings.source}' must define a train_dataloader or a test_dataloader.")
        splits = Splits(None, None, None, None, origins=origins, applied_keys={"args"})
        for name, loader in loaders.items():
            setattr(splits, name, _build_split(module, loader, name, origins[name], settings.workers, used_digests))
    if isinstance(module, _DatasetModule) and not settings.allow_overlap:
        _reject_equal_splits(splits)
    splits.classes = _get_class_names(module, settings)
    if settings.split_version != 1 or isinstance(module, _DatasetModule):
        dataset = _find_class_owner(loaders, origins)
        if isinstance(module, _DatasetModule) or _has_dataset_classes(module, dataset, splits):
            splits.classes = _get_class_names(dataset, settings)
    return splits


def _reject_equal_splits(splits: Splits) -> None:
    """Raise if a Dataset's split argument seems to switch only its augmentation, which hides that the samples match."""
    train = splits.train
    if isinstance(train, ExternalSplit) and train.is_positional and splits.test is not None:
        require(
            not torch.equal(train.y, splits.test.y),
            f"{splits.origins['train']} and {splits.origins['test']} have the same {len(train):,} labels, and may be "
            "the same samples. If so, set that argument in data.args, and the samples are split; if not, set "
            "data.allow_overlap to true.",
        )


def _find_class_owner(loaders: dict[str, Any], origins: dict[str, str]) -> Any:
    """Return the data set behind the first loader, after checking that the others number their classes as it does."""
    datasets = {}
    for name, loader in loaders.items():
        dataset = loader.dataset
        while isinstance(dataset, Subset) and not hasattr(dataset, "classes"):
            dataset = dataset.dataset
        datasets[origins[name]] = dataset
    classes = {origin: list(dataset.classes) for origin, dataset in datasets.items() if _has_class_indices(dataset)}
    longest_names = max(classes.values(), key=len, default=[])
    for origin, names in classes.items():
        require(
            names == longest_names[: len(names)],
            f"{origin} numbers the classes {format_class_names(names)}, but another split numbers "
            f"{format_class_names(longest_names)}, so their labels differ in meaning. Give both the same classes, or "
            "give their directory as data.source.",
        )
    return next(iter(datasets.values()))


def _has_dataset_classes(module: pl.LightningDataModule, dataset: Any, splits: Splits) -> bool:
    """Return whether `module` names no classes, and neither drops nor merges any of those of `dataset`."""
    if hasattr(module, "classes") or not _has_class_indices(dataset):
        return False
    class_count = len(dataset.classes)
    labels = torch.cat([split.y for split in splits.get_present_splits().values()]).unique().tolist()
    has_same_count = getattr(module, "num_classes", None) in (None, class_count)
    return has_same_count and labels == list(range(class_count))


def _has_class_indices(dataset: Any) -> bool:
    """Return whether the labels of `dataset` index the names in its `classes`, as in torchvision's data sets."""
    if not hasattr(dataset, "class_to_idx") or getattr(dataset, "target_transform", None) is not None:
        return False
    return all(isinstance(name, str) for name in getattr(dataset, "classes", [None]))


def _build_loaders(module: pl.LightningDataModule) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the loader of each split that `module` defines, and a description of it."""
    if isinstance(module, _DatasetModule):
        module.prepare_data()
        datasets = module.datasets.items()
        return {name: DataLoader(dataset, collate_fn=_collate_samples) for name, dataset in datasets}, module.origins
    loaders = {}
    module.setup("fit")
    for name, hook in _LOADER_HOOKS.items():
        if name == "test":
            module.setup("test")
        if is_overridden(hook, module, pl.LightningDataModule):
            loaders[name] = getattr(module, hook)()
    return loaders, {name: f"{type(module).__name__}.{_LOADER_HOOKS[name]}" for name in loaders}


def _collate_samples(samples: list[Any]) -> Any:
    """Collate samples whose input may be a PIL image, as that of a torchvision data set with no transform is."""
    try:
        return default_collate([_convert_image(sample) for sample in samples])
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The samples of data.source must be (input, label) pairs of one shape: {error}") from error


def _convert_image(sample: Any) -> Any:
    if not (isinstance(sample, (tuple, list)) and isinstance(sample[0], Image.Image)):
        return sample
    require(sample[0].mode in ("L", "RGB"), f"data.source must give images of mode L or RGB; got {sample[0].mode}.")
    return torch.from_numpy(np.atleast_3d(np.array(sample[0]))).permute(2, 0, 1), sample[1]


def _get_class_names(owner: Any, settings: DataSettings) -> list[str] | None:
    """Return the class names that a module or data set declares, unless `data.classes` gives it other names."""
    declared_names = getattr(owner, "classes", None)
    if declared_names is None:
        class_count = getattr(owner, "num_classes", None)
        if not isinstance(class_count, int) or settings.classes is not None:
            return None
        declared_names = DataSettings(classes=class_count).class_names or []
    names = [str(name) for name in declared_names]
    is_renamed = isinstance(settings.classes, list) and set(names).isdisjoint(settings.classes)
    return None if is_renamed else names


def _build_split(
    module: pl.LightningDataModule, loader: Any, name: str, origin: str, worker_count: int, used_digests: Tensor | None
) -> ExternalSplit:
    is_indexable = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    require(
        is_indexable,
        f"{origin} must return one DataLoader over a dataset that can be indexed; got "
        f"{type(getattr(loader, 'dataset', loader)).__name__}.",
    )
    require(loader.batch_size is not None, f"{origin} must return a DataLoader with a batch_size; got None.")
    sampler = loader.sampler
    indices = torch.arange(len(loader.dataset))
    weights = None
    if isinstance(sampler, WeightedRandomSampler) and sampler.replacement and name == "train":
        weights = sampler.weights
    elif isinstance(sampler, (SubsetRandomSampler, list, range)):
        indices = torch.as_tensor(getattr(sampler, "indices", sampler))
    else:
        require(
            isinstance(sampler, (SequentialSampler, RandomSampler, DistributedSampler)),
            f"{origin} uses a {type(sampler).__name__}, whose order cannot be resumed or sharded exactly.",
        )
    require(len(indices), f"{origin} has no samples.")
    split = index_external_split(
        ExternalStream(module, loader.dataset, worker_count, loader.collate_fn), indices, origin, used_digests
    )
    split.sampling_weights = weights
    return split
