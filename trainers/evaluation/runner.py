"""The evaluation at the end of a job: sharded over ranks, and resumable after each batch and each search."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certlight.datamodules.datamodule import shard_batches
from certlight.errors import InputError
from certlight.evaluation import EvaluationResult, Evaluator, RadiusGrid
from certlight.evaluation.radius_grid import propagate_falsified
from certlight.randomness import make_generator
from certlight.threats import Threat
from certlight.trainers.config.parser import Config
from certlight.trainers.evaluation.pending_results import EvaluationInputs, open_pending_results
from certlight.trainers.evaluation.previous_results import load_previous_results, save_results
from certlight.trainers.evaluation.run_results import RunResults, ThreatResult
from certlight.trainers.reporting.console import create_progress_bar
from certlight.trainers.runtime.context import RunContext
from certlight.trainers.runtime.distributed import DistributedContext, JobInterruptedError
from certlight.vnnlib import read_examples

_MAX_CURVE_AUDIT_COUNT = 8


@dataclass(frozen=True)
class _EvaluationJob:
    """The work that gives one `EvaluationResult`. Its index among the jobs is part of its pending files' names.

    Attributes:
        indices: The ascending indices of its samples.
        audit_count: The number of certified samples that each rank attacks.
        is_main: Whether it includes imported examples, baseline attacks and the search.
    """

    threat: Threat
    indices: Tensor
    audit_count: int = 0
    has_attacks: bool = True
    has_certifiers: bool = True
    is_main: bool = False


class EvaluationRunner:
    """Runs one evaluation. The constructor validates everything that does not depend on the final weights."""

    def __init__(self, config: Config, distributed: DistributedContext, context: RunContext) -> None:
        self.config = config
        self.settings = config.evaluation
        self.distributed = distributed
        self.context = context
        self.split = context.data.get_split(self.settings.split)
        self.output_directory = Path()
        self.threats = [config.threat, *self.settings.build_threats()]
        self.indices = context.select_indices(self.settings.split, self.settings.samples)
        self.attacked_indices = context.select_indices(self.settings.split, self.settings.attacked_count)
        self.examples = {} if self.settings.examples is None else read_examples(Path(self.settings.examples))
        if self.settings.refine is None:
            _validate_indices("evaluation.examples", self.examples, self.attacked_indices)
        if self.settings.certifiers:
            evaluator = self._build_evaluator(_EvaluationJob(config.threat, self.indices))
            evaluator.certifier_runner.prepare_certifiers(context.example)

    def run(self, output_directory: Path, weights_hash: str | None) -> RunResults:
        """Evaluate, store the results at full precision, and return them. They are empty on every rank but 0.

        Args:
            weights_hash: The SHA-256 of the weights file, or of the state dict if there is no file. It keeps the
                results of different networks apart.
        """
        self.output_directory = output_directory
        data_fingerprint = self.split.compute_fingerprint()
        inputs = EvaluationInputs(
            weights_hash=weights_hash,
            data_fingerprint=data_fingerprint,
            sample_listing=(len(self.split), self.split.names),
            indices=self.indices,
            attacked_indices=self.attacked_indices,
            examples=self.examples,
            sources=self.context.sources,
        )
        self._pending = self.distributed.run_on_rank_zero(lambda: open_pending_results(output_directory, inputs))
        for network in (self.context.classifier, *self.context.sources):
            network.to(self.distributed.device).eval()
        shows_progress = self.distributed.rank == 0 and self.config.config_dict["trainer"]["enable_progress_bar"]
        with create_progress_bar(shows_progress) as self._progress:
            results = self._evaluate_all() if self.settings.refine is None else self._refine_results(weights_hash)
        self.distributed.run_on_rank_zero(
            lambda: save_results(output_directory, results, weights_hash, data_fingerprint)
        )
        return results

    def _evaluate_all(self) -> RunResults:
        threat = self.config.threat
        depends_on_radius = threat.radius > 0 and not (self.settings.attacks == [] and self.settings.certifiers == [])
        factors = sorted(set(self.settings.curve)) if depends_on_radius else []
        grid = RadiusGrid(threat, factors) if factors and threat.has_radius_grid else None
        threat_jobs = self._build_threat_jobs()
        curve_jobs = self._build_curve_jobs(threat.build_radius_curve(factors) if grid is None else grid.threats)
        jobs = [*threat_jobs, *curve_jobs]
        task = self._add_progress_task("evaluating", sum(len(job.indices) for job in jobs))
        # Searches come last, so that the cheap results are stored first. Their evaluators keep their traces until then.
        main_evaluators = {}
        results = []
        for job_index, job in enumerate(jobs):
            evaluator = self._build_evaluator(job)
            results.append(self._evaluate_batches(job_index, job, evaluator, task))
            if job.is_main:
                main_evaluators[job_index] = evaluator
        for job_index, evaluator in main_evaluators.items():
            results[job_index] = self._search_undecided_samples(job_index, evaluator, results[job_index])
        if self.distributed.rank > 0:
            return RunResults([])

        pairs = [(job.threat, result) for job, result in zip(jobs, results, strict=True) if result is not None]
        threat_results = pairs[: len(threat_jobs)]
        curve = pairs[len(threat_jobs) :]
        curve_results = [result for _, result in curve]
        if grid is not None:
            return RunResults(threat_results, grid=grid.summarize_grid(curve_results))
        propagate_falsified(curve_results)
        return RunResults(threat_results, curve)

    def _build_threat_jobs(self) -> list[_EvaluationJob]:
        jobs = []
        for threat in self.threats:
            if len(self.attacked_indices) < len(self.indices):
                jobs.append(_EvaluationJob(threat, self.indices, has_attacks=False))
            jobs.append(_EvaluationJob(threat, self.attacked_indices, self.settings.audit, is_main=True))
        return jobs

    def _build_curve_jobs(self, threats: Sequence[Threat]) -> list[_EvaluationJob]:
        permutation = torch.randperm(len(self.indices), generator=make_generator("curve"))
        indices = self.indices[permutation[: self.settings.curve_samples].sort().values]
        audit_count = min(self.settings.audit, _MAX_CURVE_AUDIT_COUNT)
        return [_EvaluationJob(threat, indices, audit_count) for threat in threats]

    def _refine_results(self, weights_hash: str | None) -> RunResults:
        """Keep the verdicts of a finished evaluation, and add those from imported examples and the search."""
        previous_results = [
            self.distributed.run_on_rank_zero(partial(self._load_results_to_refine, threat, weights_hash))
            for threat in self.threats
        ]
        threat_results: list[ThreatResult] = []
        for job_index, threat in enumerate(self.threats):
            *unattacked_results, result = previous_results[job_index]
            if job_index == 0 and self.examples:
                result = self._add_imported_examples(result)
            evaluator = self._build_evaluator(_EvaluationJob(threat, result.indices, has_attacks=False, is_main=True))
            result = self._search_undecided_samples(job_index, evaluator, result) or result
            threat_results.extend((threat, item) for item in (*unattacked_results, result))
        return RunResults(threat_results if self.distributed.rank == 0 else [])

    def _load_results_to_refine(self, threat: Threat, weights_hash: str | None) -> list[EvaluationResult]:
        """Load the previous results, whose samples replace those that `evaluation.samples` selects."""
        directory = Path(self.settings.earlier or "")
        results = load_previous_results(directory, self.config, threat, weights_hash, self.split)
        is_valid = torch.isin(results[0].indices, self.context.select_indices(self.settings.split, None))
        if not is_valid.all():
            raise InputError(
                f"The results in {directory} include sample {int(results[0].indices[~is_valid][0])}, which is excluded "
                "from evaluation. Evaluate the run again, and give that output directory as evaluation.earlier."
            )
        _validate_indices("evaluation.examples", self.examples, results[-1].indices)
        if isinstance(self.settings.refine, list):
            _validate_indices("evaluation.refine", self.settings.refine, results[-1].indices)
        return results

    def _add_imported_examples(self, result: EvaluationResult) -> EvaluationResult:
        """Return `result`, which is under the first threat, updated on rank 0 with the imported examples."""
        indices = torch.tensor(sorted(self.examples))
        job = _EvaluationJob(self.config.threat, indices, has_attacks=False, has_certifiers=False, is_main=True)
        task = self._add_progress_task("evaluating", len(indices))
        update = self._evaluate_batches(0, job, self._build_evaluator(job), task)
        if update is None:
            return result
        new_attacks = [attack for attack in update.attacks if attack not in result.attacks]
        return replace(result.apply_updates([update]), attacks=[*result.attacks, *new_attacks])

    def _build_evaluator(self, job: _EvaluationJob) -> Evaluator:
        settings = self.settings
        # With imported examples and no budget, a refinement only checks those examples.
        is_search_requested = settings.time_budget.is_set or (settings.refine is not None and not self.examples)
        return Evaluator(
            self.context.classifier,
            job.threat,
            attacks=settings.build_attacks() if job.has_attacks else [],
            certifiers=settings.build_certifiers() if job.has_certifiers else [],
            sources=self.context.sources if job.has_attacks else [],
            examples=self.examples if job.is_main and job.threat == self.config.threat else None,
            audit=job.audit_count,
            seed=self.config.seed,
            output_directory=self.output_directory,
            include_search=job.is_main and is_search_requested,
            include_baselines=job.is_main,
        )

    def _evaluate_batches(
        self, job_index: int, job: _EvaluationJob, evaluator: Evaluator, task: Any
    ) -> EvaluationResult | None:
        """Evaluate the batches that have no stored result. Return the result of all batches on rank 0, or else None."""
        distributed = self.distributed
        batches = job.indices.split(self.context.data.evaluation_batch_size)
        attack_names = [attack["name"] for attack in evaluator.describe_attacks()]
        results: list[EvaluationResult] = []

        def load_finished_batches() -> list[bool]:
            stored_results = [self._pending.load_batch_result(job_index, batch, attack_names) for batch in batches]
            results.extend(result for result in stored_results if result is not None)
            return [result is not None for result in stored_results]

        finished_flags = distributed.run_on_rank_zero(load_finished_batches)
        remaining_batches = [
            batch for batch, is_finished in zip(batches, finished_flags, strict=True) if not is_finished
        ]
        finished_count = len(job.indices) - sum(map(len, remaining_batches))
        self._progress.update(task, advance=finished_count, status=str(job.threat))
        local_batches = shard_batches(remaining_batches, distributed.rank, distributed.world_size)
        loader = self.context.data.read_batches(self.settings.split, local_batches, distributed.device)

        def evaluate_next_batch(indices: Tensor) -> EvaluationResult | None:
            x, y = next(loader)
            return evaluator.evaluate_batch(x, y, indices) if len(indices) else None

        save_result = partial(self._pending.save_batch_result, job_index)
        for indices in local_batches:
            results.extend(self._run_round(partial(evaluate_next_batch, indices), save_result, task))
        return EvaluationResult.merge(results) if distributed.rank == 0 else None

    def _search_undecided_samples(
        self, job_index: int, evaluator: Evaluator, result: EvaluationResult | None
    ) -> EvaluationResult | None:
        """Spend the time budget on the undecided samples, one on each rank at a time. Rank 0 must have `result`."""
        if not evaluator.certifier_runner.has_search:
            return result
        distributed = self.distributed
        search_results: list[EvaluationResult] = []

        def load_finished_searches() -> tuple[list[int], float]:
            assert result is not None
            indices = result.rank_undecided_samples().tolist()
            if isinstance(self.settings.refine, list):
                indices = [index for index in indices if index in self.settings.refine]
            stored_results = self._pending.load_search_results(job_index, indices)
            search_results.extend(stored_results.values())
            remaining_indices = [index for index in indices if index not in stored_results]
            return remaining_indices, sum(stored_result.seconds for stored_result in search_results)

        def search_local_sample(indices: Sequence[int], timeout: float) -> EvaluationResult | None:
            if distributed.rank >= len(indices):
                return None
            index = torch.tensor([indices[distributed.rank]])
            x, y = next(self.context.data.read_batches(self.settings.split, [index], distributed.device))
            return evaluator.verify_sample(x, y, index, timeout)

        remaining_indices, elapsed_seconds = distributed.run_on_rank_zero(load_finished_searches)
        task = self._add_progress_task("searching", len(remaining_indices), str(evaluator.threat))
        save_result = partial(self._pending.save_search_result, job_index)
        search_results += self.settings.time_budget.schedule_searches(
            remaining_indices,
            lambda indices, timeout: self._run_round(partial(search_local_sample, indices, timeout), save_result, task),
            elapsed_seconds,
            distributed.world_size,
        )
        return None if result is None else result.apply_updates(search_results)

    def _run_round(
        self,
        compute_result: Callable[[], EvaluationResult | None],
        save_result: Callable[[EvaluationResult], None],
        task: Any,
    ) -> list[EvaluationResult]:
        """Call `compute_result` on each rank, and return all results. A signal stops the job once they are saved."""
        results = [result for result in self.distributed.gather_results(compute_result) if result is not None]

        def save_round() -> None:
            for result in results:
                save_result(result)
                self._progress.advance(task, result.samples)

        self.distributed.run_on_rank_zero(save_round)
        signal_number, _ = self.distributed.poll_stop_signal()
        if signal_number:
            raise self.distributed.mark_shared_error(JobInterruptedError(signal_number, self.output_directory))
        return results

    def _add_progress_task(self, description: str, sample_count: int, threat_name: str = "") -> Any:
        return self._progress.add_task(description, total=sample_count, status=threat_name)


def _validate_indices(key: str, indices: Iterable[int], attacked_indices: Tensor) -> None:
    """Check that each of the `indices` that the config `key` names is among `attacked_indices`."""
    valid_indices = set(attacked_indices.tolist())
    for index in indices:
        if index not in valid_indices:
            raise InputError(f"{key}: there is no sample {index} among the {len(valid_indices)} that are attacked.")
