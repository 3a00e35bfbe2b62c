"""Adversarial attacks. The evaluator, not the attack, decides whether an example is valid and successful."""

from certlight.attacks.apgd import APGD
from certlight.attacks.autoattack import AutoAttack
from certlight.attacks.base import Attack
from certlight.attacks.carlini_wagner import CarliniWagner
from certlight.attacks.deepfool import DeepFool
from certlight.attacks.ensemble import Ensemble
from certlight.attacks.gradient import GradientAttack
from certlight.attacks.gradient_variants import (
    DIM,
    FGSM,
    IFGSM,
    MIFGSM,
    NIFGSM,
    PGD,
    RFGSM,
    SIM,
    SINIFGSM,
    SINITIDIM,
    TIM,
    StepLL,
)
from certlight.attacks.joint_pgd import JointPGD, SharedJointPGD
from certlight.attacks.one_pixel import OnePixel
from certlight.attacks.patch import Occlusion, PatchPGD
from certlight.attacks.plan import AttackPlan, MaskingSign, PlannedAttack, Selection
from certlight.attacks.sparse_pgd import SparsePGD
from certlight.attacks.square import Square
from certlight.attacks.universal_patch import UniversalPatch
from certlight.registry import Registry

_GRADIENT_ATTACKS = (FGSM, RFGSM, StepLL, IFGSM, PGD, APGD, MIFGSM, NIFGSM, DIM, TIM, SIM, SINIFGSM, SINITIDIM)
_OTHER_NORM_BALL_ATTACKS = (CarliniWagner, DeepFool, Square, AutoAttack)
_JOINT_ATTACKS = (JointPGD, SharedJointPGD)
_PIXEL_ATTACKS = (OnePixel, SparsePGD, PatchPGD, Occlusion, UniversalPatch)
ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack for attack in (*_GRADIENT_ATTACKS, *_OTHER_NORM_BALL_ATTACKS, *_JOINT_ATTACKS, *_PIXEL_ATTACKS)
}
ATTACK_REGISTRY: Registry[Attack] = Registry("attack", Attack, ATTACKS)

__all__ = [
    "APGD",
    "ATTACKS",
    "ATTACK_REGISTRY",
    "DIM",
    "FGSM",
    "IFGSM",
    "MIFGSM",
    "NIFGSM",
    "PGD",
    "RFGSM",
    "SIM",
    "SINIFGSM",
    "SINITIDIM",
    "TIM",
    "Attack",
    "AttackPlan",
    "AutoAttack",
    "CarliniWagner",
    "DeepFool",
    "Ensemble",
    "GradientAttack",
    "JointPGD",
    "MaskingSign",
    "Occlusion",
    "OnePixel",
    "PatchPGD",
    "PlannedAttack",
    "Selection",
    "SharedJointPGD",
    "SparsePGD",
    "Square",
    "StepLL",
    "UniversalPatch",
]
