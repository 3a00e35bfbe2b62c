"""`compare --transfer`: the accuracy of each target on the examples that each attack generates on each source."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import torch
import yaml
from torch import Tensor, nn

from certlight.attacks import Attack, Ensemble, GradientAttack
from certlight.attacks.ensemble import FUSIONS
from certlight.attacks.step_sizes import describe_short_attack
from certlight.errors import InputError, require
from certlight.evaluation.transfer import count_transferred_examples
from certlight.networks.model_config import PUBLISHER_PREFIXES
from certlight.threats import Threat, format_threat_name
from certlight.trainers.config.settings import build_attack
from certlight.trainers.config.yaml_io import parse_yaml
from certlight.trainers.reporting.console import create_progress_bar
from certlight.trainers.reporting.result_text import format_attack_name
from certlight.trainers.reporting.transfer_matrix import TransferMatrix, TransferRow, write_transfer_matrix
from certlight.trainers.runtime.jobs import Job, JobRequest, parse_evaluation_job, start_single_device_job
from certlight.trainers.runtime.run_directory import create_run_directory
from certlight.trainers.runtime.source_models import load_sources
from certlight.utils.validation import validate_choice


def compare_transfer(
    targets: Sequence[str],
    sources: Sequence[str],
    attack_specs: Sequence[str],
    fusion: str,
    overrides: Sequence[str],
    output_directory: Path | None,
) -> None:
    """Compute, print and write the transfer matrix. See `compare_runs` for the arguments."""
    validate_choice("--fusion", fusion, FUSIONS)
    target_names = [_resolve_network_name(target) for target in targets]
    source_groups = [_resolve_ensemble_members(source) for source in sources]
    request = _parse_request(target_names[0], overrides)
    config = request.config
    attacks = [_parse_attack(spec, config.threat) for spec in attack_specs]

    job = start_single_device_job(request, "The transfer matrix")
    names = list(dict.fromkeys(itertools.chain(target_names, *source_groups)))
    networks = {
        name: network.to(job.distributed.device)
        for name, network in zip(names, load_sources(names, job.context), strict=True)
    }
    source_networks = [_combine_networks([networks[name] for name in group], fusion) for group in source_groups]
    indices = job.context.select_indices(config.evaluation.split, config.evaluation.samples)
    clean_accuracies, *attacked_accuracies = _compute_accuracies(
        job, indices, source_networks, attacks, [networks[name] for name in target_names]
    )

    display_names = _get_display_names(names)
    rows = [TransferRow("none", "clean", clean_accuracies, [False] * len(target_names))]
    for (group, attack), accuracies in zip(itertools.product(source_groups, attacks), attacked_accuracies, strict=True):
        source_name = "+".join(display_names[name] for name in group)
        is_white_box = [name in group for name in target_names]
        rows.append(TransferRow(source_name, format_attack_name(attack.describe()), accuracies, is_white_box))
    matrix = TransferMatrix(
        targets=[display_names[name] for name in target_names],
        rows=rows,
        threat_name=format_threat_name(config.threat.describe()),
        split=config.evaluation.split,
        sample_count=len(indices),
    )
    write_transfer_matrix(matrix, output_directory or create_run_directory(Path("runs"), "transfer"))


def _compute_accuracies(
    job: Job, indices: Tensor, sources: Sequence[nn.Module], attacks: Sequence[Attack], targets: Sequence[nn.Module]
) -> list[list[float]]:
    """Return (1 + sources * attacks, targets) accuracies on the samples at `indices`. The first row is clean."""
    config = job.config
    data = job.context.data
    index_batches = indices.split(data.evaluation_batch_size)
    batches = data.read_batches(config.evaluation.split, index_batches, job.distributed.device)
    with create_progress_bar() as progress:
        correct_counts = [
            count_transferred_examples(sources, attacks, targets, x, y, config.threat, config.seed)
            for x, y in progress.track(batches, len(index_batches), description="attacking")
        ]
    return (torch.stack(correct_counts).sum(0).double() / len(indices)).tolist()


def _resolve_network_name(name: str) -> str:
    """Return the absolute path of a run or checkpoint, or the name of a published network."""
    path = Path(name).expanduser()
    if path.exists():
        return str(path.resolve())
    require(
        name.startswith(PUBLISHER_PREFIXES),
        f"There is no run {name}. A published network starts with {' or '.join(PUBLISHER_PREFIXES)}.",
    )
    return name


def _resolve_ensemble_members(source: str) -> list[str]:
    members = [source] if Path(source).exists() else source.split("+")
    return [_resolve_network_name(member) for member in members]


def _combine_networks(members: Sequence[nn.Module], fusion: str) -> nn.Module:
    return members[0] if len(members) == 1 else Ensemble(members, fusion)


def _get_display_names(names: Sequence[str]) -> dict[str, str]:
    """Map each name to a short one: a path relative to the common parent, or a name without its publisher."""
    parents = [Path(name).parent for name in names if not name.startswith(PUBLISHER_PREFIXES)]
    common_parent = os.path.commonpath(parents) if parents else ""
    return {
        name: name.partition("/")[2] if name.startswith(PUBLISHER_PREFIXES) else os.path.relpath(name, common_parent)
        for name in names
    }


def _parse_request(first_target: str, overrides: Sequence[str]) -> JobRequest:
    if first_target.startswith(PUBLISHER_PREFIXES):
        return parse_evaluation_job([f"--network.name={first_target}", "--network.pretrained=true", *overrides])
    return parse_evaluation_job([first_target, *overrides])


def _parse_attack(spec: str, threat: Threat) -> Attack:
    """Build the attack that the name or YAML mapping `spec` describes, and check it against `threat`."""
    try:
        parsed_spec = parse_yaml(spec)
    except yaml.YAMLError as error:
        raise InputError(f"Cannot read the attack '{spec}': {' '.join(str(error).split())}") from error
    attack = build_attack(parsed_spec if isinstance(parsed_spec, dict) else spec)
    if isinstance(attack, GradientAttack):
        # An example that has only just crossed the source's decision boundary transfers poorly.
        attack = dataclasses.replace(attack, early_stop=False)
    attack.check_threat(threat)
    if not attack.can_reach_radius(threat):
        raise InputError(f"{describe_short_attack(attack, threat)} Raise step_size, or omit it.")
    return attack
