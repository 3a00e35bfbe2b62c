"""The results of each batch and each search of an unfinished evaluation, from which it resumes."""

import hashlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certlight.checkpoints import load_checkpoint, save_checkpoint
from certlight.datamodules.streaming import compute_format1_fingerprint
from certlight.errors import InputError
from certlight.evaluation import EvaluationResult, Verdict
from certlight.trainers.runtime.run_directory import PENDING

_KEY_LENGTH = 16


@dataclass(frozen=True)
class EvaluationInputs:
    """What the results of an evaluation depend on, apart from its config.

    Attributes:
        weights_hash: The hash of the evaluated weights.
        data_fingerprint: The fingerprint of the evaluated split.
        sample_listing: The split's sample count and file names, by which version 0.3.0 identified streamed data.
        indices: The indices of the evaluated samples.
        attacked_indices: The indices of the attacked samples.
        examples: The contents of `evaluation.examples`.
        sources: The networks of `evaluation.sources`.
    """

    weights_hash: str | None
    data_fingerprint: str
    sample_listing: tuple[int, Sequence[str] | None]
    indices: Tensor
    attacked_indices: Tensor
    examples: Mapping[int, Tensor]
    sources: Sequence[nn.Module]

    def compute_key(self) -> str:
        """Return a directory name that changes whenever one of the inputs does."""
        hashes = [
            self.weights_hash,
            self.data_fingerprint,
            hash_tensors([("evaluated", self.indices), ("attacked", self.attacked_indices)]),
            hash_tensors((index, self.examples[index]) for index in sorted(self.examples)),
            *(hash_tensors(source.state_dict().items()) for source in self.sources),
        ]
        return _hash_text(" ".join(map(str, hashes)))

    def compute_format1_keys(self) -> list[str]:
        """Return the directory names that version 0.3.0 used for these inputs, in memory and streamed.

        Those names do not cover examples or sources, so with either there are none. They do not cover the indices
        either, but `PendingResults` checks those for each result.
        """
        if self.examples or self.sources:
            return []
        listing_hash = compute_format1_fingerprint(*self.sample_listing)
        return [_hash_text(f"{self.weights_hash} {data_hash}") for data_hash in (self.data_fingerprint, listing_hash)]


def hash_tensors(named_tensors: Iterable[tuple[Any, Any]]) -> str:
    """Return the SHA-256 of the names, dtypes, shapes and values. The extra state in a state dict is skipped."""
    digest = hashlib.sha256()
    for name, tensor in named_tensors:
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            digest.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_KEY_LENGTH]


@dataclass(frozen=True)
class PendingResults:
    """A directory with one file for each finished batch and search. `job_index` is as in `EvaluationRunner`."""

    directory: Path

    def save_batch_result(self, job_index: int, result: EvaluationResult) -> None:
        save_checkpoint(result.to_dict(), self._get_batch_path(job_index, result.indices))

    def save_search_result(self, job_index: int, result: EvaluationResult) -> None:
        save_checkpoint(result.to_dict(), self._get_search_path(job_index, int(result.indices)))

    def load_batch_result(self, job_index: int, indices: Tensor, attack_names: list[str]) -> EvaluationResult | None:
        """Return the stored result of the samples at `indices`, or None if they must be evaluated."""
        consequence = (
            f"The {len(indices)} samples from index {int(indices[0])} to {int(indices[-1])} are evaluated again."
        )
        path = self._get_batch_path(job_index, indices)
        result = _load_result(path, indices, consequence)
        # The default attacks may differ between versions, and one accuracy must not mix two sets of attacks.
        if result is not None and [attack["name"] for attack in result.attacks] != attack_names:
            warnings.warn(f"{path} was computed with other attacks. {consequence}", stacklevel=2)
            return None
        return result

    def load_search_results(self, job_index: int, indices: Iterable[int]) -> dict[int, EvaluationResult]:
        """Return the stored search result of each of the samples at `indices` that has one."""
        results = {}
        for index in indices:
            path = self._get_search_path(job_index, index)
            result = _load_result(path, torch.tensor([index]), f"Sample {index} is searched again.")
            if result is not None:
                results[index] = result
        return results

    def _get_batch_path(self, job_index: int, indices: Tensor) -> Path:
        return self.directory / f"{job_index}-{int(indices[0])}.pt"

    def _get_search_path(self, job_index: int, index: int) -> Path:
        return self.directory / f"search-{job_index}-{index}.pt"


def _load_result(path: Path, indices: Tensor, consequence: str) -> EvaluationResult | None:
    """Return the result in `path`. If it is unreadable or not of `indices`, warn of the `consequence`."""
    if not path.exists():
        return None
    try:
        result = EvaluationResult.from_dict(load_checkpoint(path))
    except InputError:
        warnings.warn(f"{path} is truncated or unreadable, so its result is lost. {consequence}", stacklevel=2)
        return None
    if result.indices.tolist() != indices.tolist():
        warnings.warn(f"{path} holds the result of other samples. {consequence}", stacklevel=2)
        return None
    return result


def _discard_certified_results(directory: Path) -> None:
    """Delete the results of version 0.3.0 that hold a certificate, which rounding could have made false."""
    certified_paths = []
    for path in directory.glob("*.pt"):
        with suppress(InputError):  # an unreadable result is reported when it is needed
            if Verdict.CERTIFIED in EvaluationResult.from_dict(load_checkpoint(path)).verdicts:
                certified_paths.append(path)
    if certified_paths:
        warnings.warn(
            f"{len(certified_paths)} partial results in {directory.parent} hold certificates of certlight 0.3.0, which "
            "do not allow for rounding. Their samples are evaluated again.",
            stacklevel=3,
        )
    for path in certified_paths:
        path.unlink()


def open_pending_results(run_directory: Path, inputs: EvaluationInputs) -> PendingResults:
    """Return the pending results for `inputs`. Migrate those of version 0.3.0, and warn of any for other inputs."""
    directory = run_directory / PENDING / inputs.compute_key()
    if directory.exists() or not directory.parent.is_dir():
        return PendingResults(directory)
    format1_keys = [key for key in inputs.compute_format1_keys() if directory.with_name(key).is_dir()]
    if format1_keys:
        format1_directory = directory.with_name(format1_keys[0])
        _discard_certified_results(format1_directory)
        format1_directory.rename(directory)
    elif any(directory.parent.glob("*/*.pt")):
        warnings.warn(
            f"The partial results in {directory.parent} are not of the current weights, data, sample selection, "
            "evaluation.examples and evaluation.sources. The evaluation starts from the first sample.",
            stacklevel=2,
        )
    return PendingResults(directory)
