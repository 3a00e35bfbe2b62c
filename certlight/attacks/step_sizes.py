"""Detects attacks whose fixed step size is too small for their radius."""

from collections.abc import Sequence
from dataclasses import replace

from certlight.attacks.base import Attack
from certlight.threats import Threat

_RELATIVE_TOLERANCE = 1e-6


def covers_distance(steps: int, step_size: float, distance: float) -> bool:
    """Return whether `steps` steps of `step_size` add up to `distance`, up to rounding."""
    return steps * step_size >= distance * (1 - _RELATIVE_TOLERANCE)


def add_full_radius_attacks(attacks: Sequence[Attack], threat: Threat) -> tuple[list[Attack], list[str]]:
    """Append a copy, with the default step size, of each attack that cannot reach the radius of `threat`.

    One list of attacks serves several threats and the radius curve, so no fixed `step_size` can suit them all.

    Returns:
        The attacks to run, and a note for each copy.
    """
    for attack in attacks:
        attack.check_threat(threat)
    short_attacks = [attack for attack in attacks if not attack.can_reach_radius(threat)]
    copies = [replace(attack, step_size=None) for attack in short_attacks]  # type: ignore[call-arg]
    notes = [
        f"{describe_short_attack(attack, threat)} It was also run with its default step_size."
        for attack in short_attacks
    ]
    return [*attacks, *copies], notes


def describe_short_attack(attack: Attack, threat: Threat) -> str:
    """Return a sentence that names the settings with which `attack` cannot reach the radius of `threat`."""
    settings = attack.describe()
    return (
        f"The attack {attack.name} cannot reach the radius of {threat} in {settings['steps']} steps of step_size "
        f"{settings['step_size']:.4g}."
    )
