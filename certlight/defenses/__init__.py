"""Classifiers that wrap a network in a defense. To add one, subclass `Defense`."""

from certlight.defenses.bagnet_heads import BagCert, ClippedBagNet, PatchGuard
from certlight.defenses.base import Defense
from certlight.defenses.derandomized_smoothing import DerandomizedSmoothing
from certlight.defenses.local_gradient_smoothing import LocalGradientSmoothing
from certlight.defenses.patchcleanser import PatchCleanser
from certlight.defenses.randomized_smoothing import GaussianSmoothing
from certlight.defenses.watermarking import DigitalWatermarking
from certlight.registry import Registry

DEFENSES: dict[str, type[Defense]] = {
    defense.name: defense
    for defense in (
        DerandomizedSmoothing,
        ClippedBagNet,
        PatchGuard,
        BagCert,
        PatchCleanser,
        GaussianSmoothing,
        LocalGradientSmoothing,
        DigitalWatermarking,
    )
}
DEFENSE_REGISTRY: Registry[Defense] = Registry("defense", Defense, DEFENSES)

__all__ = [
    "DEFENSES",
    "DEFENSE_REGISTRY",
    "BagCert",
    "ClippedBagNet",
    "Defense",
    "DerandomizedSmoothing",
    "DigitalWatermarking",
    "GaussianSmoothing",
    "LocalGradientSmoothing",
    "PatchCleanser",
    "PatchGuard",
]
