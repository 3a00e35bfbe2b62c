"""Attack plans, which specify the attacks of an evaluation, their order and the samples that each one gets."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from torch import nn

from certlight.attacks.base import Attack
from certlight.threats import Threat


class MaskingSign(StrEnum):
    """Evidence that a sample's gradient misleads attacks. The values are keys of `masking` in results.json."""

    ZERO_GRADIENT = "the gradient is zero"
    SURROGATE = "surrogate gradients beat gradients"
    ONE_STEP = "one step beats many"
    TRANSFER = "transfer beats white-box"
    GRADIENT_FREE = "a gradient-free search beats gradients"


class Selection(StrEnum):
    """Which undecided samples an attack gets. The values are stored under `only` in results.json.

    Attributes:
        NEARLY_BROKEN: Samples whose margin the earlier attacks have reduced to almost 0.
        MASKED: Samples that show a sign of masking.
        SUSPECT: Samples that are masked or have a small margin left, which includes the nearly broken ones.
        GRADIENTS_FAIL: Samples with no surrogate gradient, or on which a gradient-free attack did best.
    """

    ALL = ""
    NEARLY_BROKEN = "if nearly broken"
    MASKED = "if masked"
    SUSPECT = "if suspect"
    GRADIENTS_FAIL = "if gradients fail"


@dataclass(frozen=True)
class PlannedAttack:
    """An attack, and how an evaluation uses it.

    Attributes:
        sign: The sign of masking to record for a sample on which it clearly outperforms all earlier attacks.
        source: The network on which it runs, if not the one under evaluation.
        threat: The subset of the evaluation's threat that it searches, if not all of it.
        warm_start: Whether it continues from each sample's best example so far. It must then be a `LocalSearch`.
    """

    attack: Attack
    selection: Selection = Selection.ALL
    sign: MaskingSign | None = None
    source: nn.Module | None = None
    threat: Threat | None = None
    warm_start: bool = False

    def describe(self) -> dict[str, Any]:
        """Return the attack's entry in results.json."""
        description = self.attack.describe()
        if self.sign is not None:
            description["transferred"] = self.source is not None
        if self.warm_start:
            description["warm_start"] = True
        if self.selection is not Selection.ALL:
            description["only"] = self.selection.value
        return description


@dataclass
class AttackPlan:
    """The attacks of an evaluation. Each runs only on samples that the earlier ones did not break.

    Attributes:
        attacks: The main attacks. They run first, and also on the audited samples.
        masking_checks: Attacks that should not outperform the main ones, then the responses to a sign of masking.
        baselines: Weaker attacks by name, whose accuracies are reported beside the result.
    """

    attacks: list[PlannedAttack]
    masking_checks: list[PlannedAttack] = field(default_factory=list)
    baselines: dict[str, PlannedAttack] = field(default_factory=dict)

    @property
    def has_gradient_free_attack(self) -> bool:
        return any(planned.selection is Selection.GRADIENTS_FAIL for planned in self.masking_checks)
