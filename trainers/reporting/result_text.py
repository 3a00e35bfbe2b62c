"""Describes an entry of results.json in words. It reads stored values only, so it needs no user code."""

from itertools import groupby
from typing import Any

from certlight.trainers.evaluation.results import ResultEntry
from certlight.trainers.reporting.console import format_percent

ACCURACY_DEFINITIONS = (
    "Clean: correct without perturbation. Attacked: also correct under every attack that was run. Certified: proven "
    "correct for every perturbation in the threat. True robust accuracy lies between certified and attacked."
)
# The options that an attack's name shows: counts if they exceed 1, and flags if they are set.
_COUNT_OPTIONS = ("places", "targets", "restarts")
_FLAG_OPTIONS = {"surrogate_width": "surrogate", "warm_start": "warm start", "transferred": "transferred"}


def format_attack_name(attack: dict[str, Any]) -> str:
    """Return a name such as `fgsm`, `pgd-20 (9 targets)` or `square-5000` for the result of `Attack.describe`."""
    name = str(attack["name"])
    iteration_count = attack.get("steps", attack.get("queries"))
    if _is_plural(iteration_count):
        name += f"-{iteration_count}"
    details = [f"{attack[key]} {key}" for key in _COUNT_OPTIONS if _is_plural(attack.get(key))]
    details += [label for key, label in _FLAG_OPTIONS.items() if attack.get(key)]
    return f"{name} ({', '.join(details)})" if details else name


def _is_plural(value: object) -> bool:
    """Return whether `value` is a count above 1. An outside attack may store any type under the same key."""
    return isinstance(value, int) and value > 1


def format_attacks(entry: ResultEntry) -> str:
    """List the attacks of `entry`, each group followed by the samples to which it was limited."""
    groups = [
        f"{', '.join(map(format_attack_name, attacks))} {selection}".strip()
        for selection, attacks in groupby(entry["attacks"], lambda attack: attack.get("only", ""))
    ]
    return "; ".join(groups) or "none"


def format_certifiers(entry: ResultEntry) -> str:
    return ", ".join(entry["certifiers"]) or "none"


def format_methods(entry: ResultEntry) -> list[str]:
    """Return a sentence each on the certifiers, the attacks and the soundness audit of `entry`."""
    sentences = [f"Certifiers: {format_certifiers(entry)}.", f"Attacks: {format_attacks(entry)}."]
    if entry["audited"]:
        sentences.append(f"Soundness check: {entry['audited']:,} certified samples were attacked, and none broke.")
    return sentences


def format_notes(entry: ResultEntry) -> list[str]:
    """Return sentences on what `entry` holds besides its accuracies, methods and stages."""
    notes = []
    if entry.get("defense"):
        notes.append(_format_defense(entry["defense"]))
    for name, accuracy in entry.get("baselines", {}).items():
        notes.append(f"Accuracy under the weaker {name} attack alone is {format_percent(accuracy, 2)}.")
    if entry.get("error_rate"):
        notes.append(f"Certificates are probabilistic: each is false with probability at most {entry['error_rate']:g}.")
    if entry.get("imported"):
        notes.append(
            f"{entry['imported']['examples']} examples were imported. {entry['imported']['outside']} of them were "
            "outside the threat, and count only if their projection onto it is misclassified."
        )
    if entry.get("grid"):
        notes.append(_format_grid_areas(entry["grid"]))
    if entry.get("layers"):
        magnitudes = ", ".join(f"{layer['largest_weight']:.3g}" for layer in entry["layers"])
        notes.append(f"The largest absolute weight of each layer: {magnitudes}.")
    return [*notes, *entry["notes"]]


def _format_defense(defense: dict[str, Any]) -> str:
    settings = ", ".join(f"{key} {value}" for key, value in defense.items() if key != "name")
    description = f"{defense['name']} ({settings})" if settings else defense["name"]
    return f"All accuracies include the defense {description}."


def _format_grid_areas(grid: dict[str, Any]) -> str:
    areas = ", ".join(f"{name} {format_percent(area)}" for name, area in grid["area"].items())
    return (
        f"Mean accuracy over the grid up to eps {grid['eps'][-1]:.4g} and weight_eps {grid['weight_eps'][-1]:.4g}, on "
        f"{grid['samples']} samples: {areas}."
    )
