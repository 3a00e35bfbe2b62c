"""The cases of the survey. Each is a command line, from which the equivalent library call is also built."""

from typing import NamedTuple

from PIL import Image

from certlight.attacks import ATTACKS
from certlight.modules import OBJECTIVES
from certlight.threats import Joint, Patch, Sparse

_DEFENSE_RECIPES = ("patch_smoothing", "bagnet", "patchcleanser", "gaussian_smoothing")
_PATCH_ARGUMENTS = ["--threat.kind=patch", "--threat.size=3"]
_SPARSE_ARGUMENTS = ["--threat.kind=sparse", "--threat.pixels=3"]
# Minimum-norm attacks search for the nearest adversarial example, so their radius is effectively unbounded.
_MINIMUM_NORM_ARGUMENTS = ["--threat.kind=l2", "--threat.eps=1000"]
_PATCH_IMAGE = "patch.png"
# Options for the attacks that would take minutes with their defaults.
_ATTACK_OPTIONS = {
    "cw": "steps: 50, rounds: 3, lr: 0.1, constant: 0.1",
    "square": "queries: 200",
    "autoattack": "steps: 10, queries: 50",
    "one-pixel": "population: 30, generations: 5",
    "patch-pgd": "steps: 10, places: 6, restarts: 1",
    "universal-patch": f"image: {_PATCH_IMAGE}",
}


class Case(NamedTuple):
    """One objective, attack or certifier to measure.

    Attributes:
        kind: "objective", "attack" or "certifier".
        name: The label of the case's rows.
        recipe: The recipe that an objective trains, or whose short run an attack or a certifier evaluates.
        arguments: Further command-line arguments.
        size: The base size: the batch size of an objective, and otherwise the number of test images.
    """

    kind: str
    name: str
    recipe: str
    arguments: list[str]
    size: int

    @property
    def required_recipe(self):
        """The recipe whose trained run this case loads, or None."""
        if self.kind != "objective":
            return self.recipe
        return "standard" if self.name == "ensemble" else None


def write_patch_image():
    """Write the image that the universal-patch case reads into the working directory."""
    Image.new("L", (3, 3), 255).save(_PATCH_IMAGE)


def _generate_objective_cases():
    objective_recipes = [name for name in OBJECTIVES if name != "defense"]
    for recipe in (*objective_recipes, *_DEFENSE_RECIPES):
        # Use a trained source model, because training the recipe's own sources would dominate the time.
        arguments = ["--objective.sources=[standard]"] if recipe == "ensemble" else []
        yield Case("objective", recipe, recipe, arguments, 32)


def _generate_attack_cases():
    for name, attack_class in ATTACKS.items():
        if name in ("cw", "deepfool"):
            threat_arguments = _MINIMUM_NORM_ARGUMENTS
        else:
            threat_arguments = {Patch: _PATCH_ARGUMENTS, Sparse: _SPARSE_ARGUMENTS}.get(attack_class.threats, [])
        attack_argument = f"--evaluation.attacks=[{{name: {name}, {_ATTACK_OPTIONS.get(name, '')}}}]"
        recipe = "nonsingular" if attack_class.threats is Joint else "adversarial"
        yield Case("attack", name, recipe, [*threat_arguments, attack_argument, "--evaluation.certifiers=[]"], 50)


def _generate_certifier_cases():
    timeout_arguments = ["--evaluation.budget_per_sample=0.5"]
    for name, certifier, recipe, arguments, size in (
        ("ibp", "ibp", "ibp", [], 200),
        ("ibp, joint", "ibp", "nonsingular", [], 200),
        ("ibp, patch", "ibp", "patch_ibp", [], 100),
        ("ibp, sparse", "ibp", "patch_ibp", _SPARSE_ARGUMENTS, 100),
        ("norm-product", "norm-product", "nonsingular", [], 200),
        ("crown-ibp", "crown-ibp", "sabr", [], 100),
        ("crown", "crown", "sabr", [], 20),
        ("alpha-crown", "alpha-crown", "sabr", timeout_arguments, 5),
        ("branch-and-bound", "branch-and-bound", "sabr", timeout_arguments, 5),
        ("patch_smoothing", "defense", "patch_smoothing", [], 50),
        ("bagnet", "defense", "bagnet", [], 50),
        ("patchcleanser", "defense", "patchcleanser", [], 50),
        ("gaussian_smoothing", "defense", "gaussian_smoothing", [], 10),
        ("votes-by-place", "votes-by-place", "patch_smoothing", [], 50),
    ):
        method_arguments = [f"--evaluation.certifiers=[{certifier}]", "--evaluation.attacks=[]"]
        yield Case("certifier", name, recipe, [*arguments, *method_arguments], size)


CASES = [*_generate_objective_cases(), *_generate_attack_cases(), *_generate_certifier_cases()]
