"""Builds the attacks and certifiers of an evaluation from instances, names, or mappings of a name and options."""

from collections.abc import Mapping, Sequence
from typing import Any

from certlight.attacks import ATTACK_REGISTRY, Attack
from certlight.certifiers import CERTIFIER_REGISTRY, Certifier, CertifierSpec
from certlight.registry import Registry

AttackSpec = Attack | str | Mapping[str, Any]
AttackSpecs = AttackSpec | Sequence[AttackSpec] | None
CertifierSpecs = CertifierSpec | Sequence[CertifierSpec] | None


def resolve_attacks(specs: AttackSpecs) -> list[Attack] | None:
    """Return the attacks that `specs` describes. None, which selects the defaults, is returned unchanged."""
    return _build_instances(ATTACK_REGISTRY, specs)


def resolve_certifiers(specs: CertifierSpecs) -> list[Certifier] | None:
    """Return the certifiers that `specs` describes. None, which selects the defaults, is returned unchanged."""
    return _build_instances(CERTIFIER_REGISTRY, specs)


def _build_instances[T](registry: Registry[T], specs: Any) -> list[T] | None:
    if specs is None:
        return None
    if isinstance(specs, str) or not isinstance(specs, Sequence):
        specs = [specs]
    return [registry.build_instance(spec) for spec in specs]
