"""The default attacks that the built-in threats declare."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from certlight.attacks.apgd import APGD
from certlight.attacks.base import Attack
from certlight.attacks.gradient_variants import FGSM, MIFGSM, PGD
from certlight.attacks.joint_pgd import JointPGD, SharedJointPGD
from certlight.attacks.one_pixel import OnePixel
from certlight.attacks.patch import Occlusion, PatchPGD
from certlight.attacks.plan import AttackPlan, MaskingSign, PlannedAttack, Selection
from certlight.attacks.sparse_pgd import SparsePGD
from certlight.attacks.square import Square
from certlight.threats import Joint, NormBall

# Values of `surrogate_width`. Wide surrogates cross plateaus, and narrow ones approximate the network more closely.
# Neither is best on every network.
WIDE_SURROGATE = 1.0
NARROW_SURROGATE = 0.5
_REFINEMENT_SURROGATE = 0.2


def build_validation_attacks(attack_class: type[PGD | JointPGD]) -> list[Attack]:
    """Return the attacks by which checkpoints are compared. They are short, because validation runs often.

    Without the surrogate attack, the checkpoint that masks its gradients best would score highest.
    """
    return [attack_class(steps=10), attack_class(steps=20, surrogate_width=WIDE_SURROGATE)]


def build_norm_ball_plan(threat: NormBall, sources: Sequence[nn.Module]) -> AttackPlan:
    """Return the default attacks for a norm ball. `sources` are networks from which to transfer examples."""
    attacks = [
        PlannedAttack(PGD(steps=10)),
        PlannedAttack(APGD(steps=25)),
        PlannedAttack(APGD(steps=40, surrogate_width=WIDE_SURROGATE), sign=MaskingSign.SURROGATE),
        PlannedAttack(PGD(steps=20, loss="margin", targets=9, surrogate_width=NARROW_SURROGATE)),
        PlannedAttack(PGD(steps=15, loss="ratio", targets=3)),
        PlannedAttack(
            APGD(steps=40, loss="ratio", targets=9, surrogate_width=NARROW_SURROGATE), Selection.NEARLY_BROKEN
        ),
    ]
    transfer = MIFGSM(steps=20, step_size=threat.eps / 10 or None)
    refinement = APGD(steps=80, step_size=threat.eps / 2 or None, loss="margin")
    masking_checks = [
        PlannedAttack(FGSM(), sign=MaskingSign.ONE_STEP),
        *(PlannedAttack(transfer, sign=MaskingSign.TRANSFER, source=source) for source in sources),
        PlannedAttack(Square(queries=64), sign=MaskingSign.GRADIENT_FREE),
        PlannedAttack(APGD(steps=100, loss="margin", targets=3, surrogate_width=WIDE_SURROGATE), Selection.MASKED),
        PlannedAttack(replace(refinement, surrogate_width=_REFINEMENT_SURROGATE), Selection.SUSPECT, warm_start=True),
        PlannedAttack(refinement, Selection.SUSPECT, warm_start=True),
        PlannedAttack(Square(patience=4, window_fraction=0.05), Selection.SUSPECT, warm_start=True),
        PlannedAttack(Square(patience=4), Selection.SUSPECT, MaskingSign.GRADIENT_FREE),
        PlannedAttack(Square(), Selection.GRADIENTS_FAIL, MaskingSign.GRADIENT_FREE),
    ]
    return AttackPlan(attacks, masking_checks)


def build_joint_plan(threat: Joint) -> AttackPlan:
    """Return the default attacks on the input and the weights."""
    attacks = [
        PlannedAttack(JointPGD(steps=10)),
        PlannedAttack(JointPGD(steps=20, restarts=2)),
        PlannedAttack(JointPGD(steps=40, surrogate_width=WIDE_SURROGATE), sign=MaskingSign.SURROGATE),
        PlannedAttack(JointPGD(steps=20, loss="margin", targets=9, surrogate_width=NARROW_SURROGATE)),
        PlannedAttack(JointPGD(steps=15, loss="ratio", targets=3)),
        PlannedAttack(JointPGD(steps=100), Selection.NEARLY_BROKEN),
        PlannedAttack(JointPGD(steps=60, loss="ratio", targets=9), Selection.NEARLY_BROKEN),
    ]
    # No gradient-free attack moves the weights, so Square searches the inputs alone.
    masking_checks = [
        PlannedAttack(Square(queries=64), sign=MaskingSign.GRADIENT_FREE, threat=threat.input_threat),
        PlannedAttack(JointPGD(steps=60, loss="margin", targets=3, surrogate_width=WIDE_SURROGATE), Selection.SUSPECT),
        PlannedAttack(Square(), Selection.GRADIENTS_FAIL, MaskingSign.GRADIENT_FREE, threat=threat.input_threat),
    ]
    return AttackPlan(attacks, masking_checks, {"shared weights": PlannedAttack(SharedJointPGD(steps=20))})


def build_sparse_plan() -> AttackPlan:
    """Return the default attacks on a limited number of pixels."""
    attacks = [
        PlannedAttack(SparsePGD(steps=20)),
        PlannedAttack(SparsePGD(steps=30, targets=9)),
        PlannedAttack(SparsePGD(steps=60, restarts=2, surrogate_width=WIDE_SURROGATE), sign=MaskingSign.SURROGATE),
        PlannedAttack(SparsePGD(steps=30, targets=9, surrogate_width=NARROW_SURROGATE)),
        PlannedAttack(SparsePGD(restarts=10), Selection.NEARLY_BROKEN),
    ]
    masking_checks = [
        PlannedAttack(SparsePGD(steps=60, targets=3, restarts=2, surrogate_width=WIDE_SURROGATE), Selection.SUSPECT),
        PlannedAttack(OnePixel(population=100, generations=30), Selection.SUSPECT, MaskingSign.GRADIENT_FREE),
        PlannedAttack(OnePixel(), Selection.GRADIENTS_FAIL, MaskingSign.GRADIENT_FREE),
    ]
    return AttackPlan(attacks, masking_checks)


def build_patch_plan() -> AttackPlan:
    """Return the default attacks for a patch."""
    attacks = [
        PlannedAttack(PatchPGD(steps=15, places=4, restarts=1)),
        PlannedAttack(PatchPGD()),
        PlannedAttack(PatchPGD(steps=40, places=32, surrogate_width=WIDE_SURROGATE), sign=MaskingSign.SURROGATE),
        PlannedAttack(PatchPGD(steps=30, places=48, restarts=2, loss="ratio", targets=3), Selection.NEARLY_BROKEN),
    ]
    targeted_surrogate = PatchPGD(steps=30, restarts=2, loss="margin", targets=3, surrogate_width=WIDE_SURROGATE)
    masking_checks = [
        PlannedAttack(Occlusion(queries=40), sign=MaskingSign.GRADIENT_FREE),
        PlannedAttack(targeted_surrogate, Selection.SUSPECT),
        PlannedAttack(Occlusion(queries=200), Selection.SUSPECT, MaskingSign.GRADIENT_FREE),
        PlannedAttack(Occlusion(queries=1000), Selection.GRADIENTS_FAIL, MaskingSign.GRADIENT_FREE),
    ]
    return AttackPlan(attacks, masking_checks)
