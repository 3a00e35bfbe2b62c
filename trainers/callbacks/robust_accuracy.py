"""Callbacks that log attacked and certified accuracy during validation and testing."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from certlight.evaluation import Evaluator, Verdict
from certlight.evaluation.audit import DEFAULT_AUDIT_SAMPLE_COUNT
from certlight.evaluation.result import compute_accuracies
from certlight.evaluation.specs import AttackSpecs, CertifierSpecs, resolve_attacks, resolve_certifiers
from certlight.threats import Threat


class VerdictCounts(Metric):
    """The number of samples with each verdict, summed exactly over batches and ranks."""

    counts: Tensor
    full_state_update = False

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(len(Verdict), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, counts: Tensor) -> None:
        self.counts += counts.to(self.counts.device)

    def compute(self) -> Tensor:
        return self.counts.clone()


class Bracket(pl.Callback):
    """Logs `val/clean`, `val/attacked` and `val/certified`, and likewise `test/...`, at the threat's full radius.

    Samples that a DistributedSampler repeats as padding are counted once. With several loaders, each key ends in the
    loader's index.

    Args:
        attacks: As for `certlight.evaluate`, like `certifiers`, `audit` and `seed`.
        network: Returns the network that computes logits, given the LightningModule. By default the module itself.
        unpack: Returns `(x, y)`, given a batch. By default its first two items.
        prefix: Inserted before the name of each metric, to distinguish several of these callbacks.
        output_directory: Where a counterexample to a certificate is saved. By default the Trainer's `default_root_dir`.
    """

    def __init__(
        self,
        threat: Threat,
        attacks: AttackSpecs = None,
        certifiers: CertifierSpecs = None,
        *,
        audit: int = DEFAULT_AUDIT_SAMPLE_COUNT,
        seed: int = 0,
        network: Callable[[Any], nn.Module] = lambda module: module,
        unpack: Callable[[Any], Sequence[Tensor]] = lambda batch: batch[:2],
        prefix: str = "",
        output_directory: Path | str | None = None,
    ) -> None:
        self.threat = threat
        self.attacks = resolve_attacks(attacks)
        self.certifiers = resolve_certifiers(certifiers)
        self.audit = audit
        self.seed = seed
        self.get_network = network
        self.unpack_batch = unpack
        self.prefix = prefix
        self.output_directory = output_directory
        self._loader_evaluations: list[_LoaderEvaluation] = []

    def _start_evaluation(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._loader_evaluations = [
            _LoaderEvaluation(self._build_evaluator(trainer, module), loader, module.device)
            for loader in _list_loaders(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
        ]

    def _build_evaluator(self, trainer: pl.Trainer, module: pl.LightningModule) -> Evaluator:
        return Evaluator(
            self.get_network(module),
            self.threat,
            attacks=self.attacks,
            certifiers=self.certifiers,
            audit=self.audit,
            seed=self.seed,
            output_directory=self.output_directory or trainer.default_root_dir,
        )

    def _evaluate_batch(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._loader_evaluations[dataloader_idx].add_batch(*self.unpack_batch(batch))

    def _log_accuracies(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        stage = "test" if trainer.testing else "val"
        for loader_index, evaluation in enumerate(self._loader_evaluations):
            suffix = f"/{loader_index}" if len(self._loader_evaluations) > 1 else ""
            for name, accuracy in evaluation.reduce_accuracies(trainer).items():
                if accuracy is not None:
                    # The value is already equal on all ranks. `max` keeps it exact, and prevents Lightning's warning.
                    value = torch.tensor(accuracy, device=module.device)
                    module.log(f"{stage}/{self.prefix}{name}{suffix}", value, sync_dist=True, reduce_fx="max")
        self._loader_evaluations = []

    on_validation_epoch_start = on_test_epoch_start = _start_evaluation  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = _evaluate_batch  # type: ignore[assignment]
    on_validation_epoch_end = on_test_epoch_end = _log_accuracies  # type: ignore[assignment]


class AttackedAccuracy(Bracket):
    """Logs clean and attacked accuracy, for any network. The options are those of `Bracket`."""

    def __init__(self, threat: Threat, attacks: AttackSpecs = None, **options: Any) -> None:
        super().__init__(threat, attacks, certifiers=[], **options)


class CertifiedAccuracy(Bracket):
    """Logs clean and certified accuracy, and audits its certificates. The options are those of `Bracket`."""

    def __init__(self, threat: Threat, certifiers: CertifierSpecs = ("ibp",), **options: Any) -> None:
        super().__init__(threat, [], certifiers, **options)


def _list_loaders(loaders: Any) -> Sequence[Any]:
    """Return a Trainer's loaders as a sequence. Lightning also accepts a list of batches, which is one loader."""
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple) and not _is_batch(loaders[0]):
        return loaders
    return [loaders]


def _is_batch(item: Any) -> bool:
    return isinstance(item, Tensor) or (isinstance(item, list | tuple) and isinstance(item[0], Tensor))


class _LoaderEvaluation:
    """The verdict counts of one pass over one loader."""

    def __init__(self, evaluator: Evaluator, loader: Any, device: torch.device) -> None:
        self.evaluator = evaluator
        self.verdict_counts = VerdictCounts().to(device)
        self.verdict_counts.update(torch.zeros(len(Verdict), dtype=torch.long))  # a rank may get no sample
        self.sample_count = 0
        self.has_certifiers = False
        self.sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)

    def add_batch(self, x: Tensor, y: Tensor) -> None:
        indices = torch.arange(self.sample_count, self.sample_count + len(x))
        self.sample_count += len(x)
        if isinstance(self.sampler, DistributedSampler):  # it assigns samples round-robin, and pads at the end
            indices = indices * self.sampler.num_replicas + self.sampler.rank
            indices = indices[indices < len(self.sampler.dataset)]  # type: ignore[arg-type]
        if len(indices):
            result = self.evaluator.evaluate_batch(x[: len(indices)], y[: len(indices)], indices)
            self.verdict_counts.update(result.counts)
            self.has_certifiers = bool(result.certifiers)

    def reduce_accuracies(self, trainer: pl.Trainer) -> dict[str, float | None]:
        """Return the accuracies over all ranks, or an empty dictionary if there was no sample."""
        counts = self.verdict_counts.compute()
        has_certifiers = trainer.strategy.reduce_boolean_decision(self.has_certifiers, all=False)
        if counts.sum() == 0:
            return {}
        return compute_accuracies(counts, bool(self.evaluator.plan.attacks), has_certifiers)
