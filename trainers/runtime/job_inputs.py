"""Hashes of everything outside its config that a job's results depend on, so that stale results are never reported."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from certlight import checkpoints
from certlight.errors import require
from certlight.trainers.config.parser import Config
from certlight.trainers.evaluation.pending_results import hash_tensors
from certlight.trainers.evaluation.previous_results import has_same_data
from certlight.trainers.runtime.context import RunContext
from certlight.trainers.runtime.jobs import Job
from certlight.trainers.runtime.resuming import validate_training_data
from certlight.trainers.runtime.run_directory import BEST, LAST, read_results
from certlight.utils.atomic_io import hash_file


def describe_weights(weights: Path | None, config: Config, network: nn.Module) -> dict[str, Any]:
    """Return the `weights` entry of results.json. A `network` that loaded its own weights is hashed by its state."""
    if weights is None:
        # Results with `data.split_version` 1 have no hash of such weights, and a refinement compares the entry.
        sha256 = None if config.data.split_version == 1 else hash_tensors(network.state_dict().items())
        return {"pretrained": config.network.name, "sha256": sha256}
    path = checkpoints.get_weights_path(weights)
    step = checkpoints.load_checkpoint(path).get("global_step") if path.suffix == ".ckpt" else None
    return {"file": str(path), "sha256": hash_file(path), "step": step}


def hash_job_inputs(config: Config, context: RunContext) -> dict[str, str]:
    """Return the `inputs` entry of results.json: a hash for the classes, and for each config key that names files."""
    hashes = {"classes": hashlib.sha256(repr(context.model_config.classes).encode()).hexdigest()}
    for key, path in _list_input_paths(config):
        hashes[key] = _hash_path(path)
    return hashes


def _list_input_paths(config: Config) -> Iterator[tuple[str, Path]]:
    if config.evaluation.examples is not None:
        yield "evaluation.examples", Path(config.evaluation.examples)
    weight_names = {"network.weights": config.network.weights}
    for section in ("objective", "evaluation"):
        for index, name in enumerate(config.config_dict[section].get("sources") or ()):
            weight_names[f"{section}.sources[{index}]"] = name
    for key, name in weight_names.items():
        # The parser has made every path absolute. The other names are those of networks.
        if name is not None and Path(name).is_absolute() and Path(name).exists():
            yield key, checkpoints.get_weights_path(Path(name))
    for index, attack in enumerate(config.evaluation.attacks or ()):
        if isinstance(attack, dict) and Path(str(attack.get("image"))).is_file():
            yield f"evaluation.attacks[{index}].image", Path(attack["image"])


def _hash_path(path: Path) -> str:
    if not path.is_dir():
        return hash_file(path) if path.exists() else "missing"
    files = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
    return hashlib.sha256(repr([(file.name, hash_file(file)) for file in files]).encode()).hexdigest()


def validate_finished_job(directory: Path, job: Job) -> None:
    """Check that the results in `directory` come from the job's present data, labels, weights and imported examples."""
    config = job.config
    context = job.context
    results = read_results(directory)
    hint = "Choose another --out."
    weights = job.request.weights
    if job.request.is_training:
        weights = directory / BEST
        require(weights.exists(), f"{directory} holds results, but neither {BEST} nor {LAST}. {hint}")
    weights_hash = describe_weights(weights, config, context.network)["sha256"]
    require(results["weights"].get("sha256") == weights_hash, f"{directory} holds the results of other weights. {hint}")
    if job.request.is_training:
        validate_training_data(directory / BEST, context)
    split = config.evaluation.split
    require(
        "data" not in results or has_same_data(directory, results["data"], context.data.get_split(split)),
        f"The {split} data or its labels have changed since the results in {directory} were computed. {hint}",
    )
    if "inputs" not in results:
        require(
            config.evaluation.examples is None,
            f"The results in {directory} do not record which evaluation.examples they include. {hint}",
        )
        return
    for key, value in hash_job_inputs(config, context).items():
        require(
            results["inputs"].get(key) == value,
            f"The content of {key} has changed since the results in {directory} were computed. {hint}",
        )
