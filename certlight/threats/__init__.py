"""Threat models: the sets of perturbed inputs, and what other packages may assume about each."""

from collections.abc import Mapping
from typing import Any

from certlight.registry import Registry
from certlight.threats.base import Threat, broadcast_per_sample
from certlight.threats.joint import Joint
from certlight.threats.lp import L2, Linf, NormBall, require_norm_ball
from certlight.threats.patch import Patch
from certlight.threats.sparse import Sparse
from certlight.threats.waveform import Waveform

THREATS: dict[str, type[Threat]] = {threat.kind: threat for threat in (Linf, L2, Sparse, Patch, Joint, Waveform)}
THREAT_REGISTRY: Registry[Threat] = Registry("threat", Threat, THREATS, name_key="kind")


def format_threat_name(description: Mapping[str, Any]) -> str:
    """Return the display name of a threat, such as `linf 8/255` or `patch 5x5`, from the result of its `describe`.

    The name of a threat that is not built in depends on `description` alone, so a stored result needs no user code.
    """
    return THREATS.get(description["kind"], Threat).format_name(description)


__all__ = [
    "L2",
    "THREATS",
    "THREAT_REGISTRY",
    "Joint",
    "Linf",
    "NormBall",
    "Patch",
    "Sparse",
    "Threat",
    "Waveform",
    "broadcast_per_sample",
    "format_threat_name",
    "require_norm_ball",
]
