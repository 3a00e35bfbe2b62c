"""Splits that are read from a Dataset one batch at a time, in worker processes."""

import copy
import hashlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from certlight.datamodules.splits import Batch, LabelConverter, Split
from certlight.errors import CertlightError, InputError
from certlight.randomness import derive_seed, seed_generators

Collate = Callable[[list[Any]], Any]
# Python's default, a fork server, would import torch and unpickle the data set in every worker of every epoch.
_START_METHOD = "fork" if sys.platform == "linux" else None


class BatchStream:
    """Reads batches of `dataset` in `worker_count` processes."""

    def __init__(self, dataset: Dataset[Any], worker_count: int, collate: Collate = default_collate) -> None:
        self.dataset = dataset
        self.worker_count = worker_count
        self.collate = collate

    def read_batches(self, batches: Sequence[Tensor], device: torch.device, seed: int) -> Iterator[Batch]:
        """Yield (x, y) on `device` for each tensor of indices into the data set."""
        worker_count = self.worker_count if len(batches) > 1 else 0
        loader = DataLoader(
            _BatchReader(self.dataset, self.collate, seed),
            sampler=[indices.tolist() for indices in batches],
            batch_size=None,
            num_workers=worker_count,
            multiprocessing_context=_START_METHOD if worker_count else None,
            worker_init_fn=_ignore_stop_signals,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, CertlightError):
                raise batch
            yield batch[0].to(device, non_blocking=True), batch[1].to(device, non_blocking=True)


class StreamedSplit(Split):
    """The samples of a stream at `dataset_indices`, whose labels `y` and (samples, kinds) `digests` are known.

    Attributes:
        validate_batch: If set, it is called with the inputs and labels of every batch.
        needs_validation: Whether the values of a batch are unknown until it is read.
    """

    validate_batch: Callable[[Tensor, Tensor], None] | None = None
    needs_validation = False

    def __init__(
        self,
        stream: BatchStream,
        dataset_indices: Tensor,
        y: Tensor,
        digests: Tensor,
        names: Sequence[str] | None = None,
    ) -> None:
        self.stream = stream
        self.dataset_indices = dataset_indices
        self.y = y
        self.names = names
        self._digests = digests
        self._label_converters: tuple[LabelConverter, ...] = ()

    @property
    def digests(self) -> Tensor:
        return self._digests

    def select_samples(self, indices: Tensor) -> Split:
        selection = copy.copy(self)
        selection.dataset_indices = self.dataset_indices[indices]
        selection.y = self.y[indices]
        selection.names = self._select_names(indices)
        selection._digests = self._digests[indices]
        return selection

    def convert_labels(self, convert: LabelConverter) -> None:
        self.y = convert(self.y)
        self._label_converters += (convert,)

    def fetch_batches(self, batches: Sequence[Tensor], device: torch.device, seed: int = 0) -> Iterator[Batch]:
        for x, y in self.stream.read_batches([self.dataset_indices[indices] for indices in batches], device, seed):
            for convert in self._label_converters:
                y = convert(y)
            if self.validate_batch is not None and len(y):
                self.validate_batch(x, y)
            yield x, y

    def compute_fingerprint(self) -> str:
        return hashlib.sha256(self._digests.numpy().tobytes() + self.y.numpy().tobytes()).hexdigest()

    def matches_fingerprint(self, stored_fingerprint: str) -> bool:
        return stored_fingerprint in (self.compute_fingerprint(), compute_format1_fingerprint(len(self), self.names))


def compute_format1_fingerprint(sample_count: int, names: Sequence[str] | None) -> str:
    """Return the fingerprint that format 1 runs stored for streamed data, which covers neither content nor labels."""
    return hashlib.sha256(repr((sample_count, names)).encode()).hexdigest()


class _BatchReader(Dataset[Any]):
    def __init__(self, dataset: Dataset[Any], collate: Collate, seed: int) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seed = seed

    def __getitem__(self, indices: list[int]) -> Batch | CertlightError:
        """Return a batch. An error is returned too, because the loader would wrap it in a worker's traceback."""
        if not indices:
            return torch.empty(0), torch.empty(0, dtype=torch.long)
        try:
            with torch.random.fork_rng(devices=[]):
                batch = self.collate([self._read_sample(index) for index in indices])
        except CertlightError as error:
            return error
        is_pair = isinstance(batch, (tuple, list)) and len(batch) >= 2
        if not (is_pair and isinstance(batch[0], Tensor) and isinstance(batch[1], Tensor)):
            received = [type(part).__name__ for part in batch[:2]] if is_pair else type(batch).__name__
            return InputError(f"A batch must be (inputs, labels), both tensors; got {received}.")
        return batch[0], batch[1]

    def _read_sample(self, index: int) -> Any:
        seed_generators(derive_seed(self.seed, index))  # for a user's random transforms
        return self.dataset[index]


def _ignore_stop_signals(worker_id: int) -> None:
    """Keep a worker serving until its parent has saved, although Ctrl-C and schedulers signal every process."""
    if not hasattr(signal, "sigwaitinfo"):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return
    parent_pid = os.getppid()
    stop_signals = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)

    def exit_on_parent_signal() -> None:
        while signal.sigwaitinfo(stop_signals).si_pid != parent_pid:
            pass
        os._exit(0)

    threading.Thread(target=exit_on_parent_signal, daemon=True).start()
