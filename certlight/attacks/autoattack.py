"""AutoAttack (Croce and Hein 2020, arXiv 2003.01690), through the optional package pyautoattack."""

import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from certlight.attacks.base import Attack, Criterion, get_true_indices
from certlight.attacks.square import Square
from certlight.classifier import Classifier
from certlight.errors import require
from certlight.threats import NormBall, Threat
from certlight.utils.importing import import_extra
from certlight.utils.validation import validate_integer

# Under L2, the package's Square starts from a grid of 5 x 5 tiles.
_MIN_L2_SQUARE_SIZE = 5
# The package's name for each supported value of `Threat.norm`.
_NORM_NAMES: dict[float | None, str] = {math.inf: "Linf", 2: "L2"}


@dataclass
class AutoAttack(Attack):
    """The standard version: APGD-CE, targeted APGD, targeted FAB and Square.

    With fewer than 10 classes there are fewer targets; with fewer than 4, targeted APGD has no loss and is left out.
    Under L2, certlight's `Square` replaces the package's unless the inputs are images of at least 5 x 5 pixels.
    Its random numbers depend on the batch.

    Args:
        steps: The number of steps of each APGD and FAB run. The standard version uses the default.
        queries: The number of queries of Square. The standard version uses the default.
    """

    name = "autoattack"
    takes_target = False
    steps: int = 100
    queries: int = 5000

    def __post_init__(self) -> None:
        import_extra("pyautoattack", "autoattack")
        validate_integer("steps", self.steps, self)
        validate_integer("queries", self.queries, self)

    def check_threat(self, threat: Threat) -> None:
        super().check_threat(threat)
        require(
            threat.norm in _NORM_NAMES,
            f"The attack {self.name} needs a threat whose norm is inf or 2; got {threat} with norm {threat.norm}.",
        )

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: NormBall, seed: int) -> Tensor:
        is_large_image = x.dim() == 4 and min(x.shape[2:]) >= _MIN_L2_SQUARE_SIZE
        includes_square = threat.norm == math.inf or is_large_image
        x_adv = self._run_package(classifier, x, goal, threat, seed, includes_square)
        if includes_square:
            return x_adv
        indices = get_true_indices(classifier.predict(x_adv) == goal.labels)
        if len(indices):
            x_adv[indices] = Square(self.queries).search(classifier, x[indices], goal[indices], threat, seed)
        return x_adv

    def _run_package(
        self, classifier: Classifier, x: Tensor, goal: Criterion, threat: NormBall, seed: int, includes_square: bool
    ) -> Tensor:
        """Run pyautoattack, which takes float32 images in [0, 1], and return its examples in the units of `x`."""
        import pyautoattack

        low, high = _get_search_range(x, threat)
        adapter = _ImageAdapter(classifier, x.shape[1:], (low, high))
        images = ((x - low) / (high - low)).clamp(0, 1).float()
        images = images if x.dim() == 4 else images.view(len(x), 1, 1, -1)
        with torch.no_grad():
            class_count = classifier(x[:1]).shape[1]
        norm = _NORM_NAMES[threat.norm]
        suite = pyautoattack.AutoAttack(adapter, device=x.device, eps=threat.eps / (high - low), norm=norm, seed=seed)
        for attack in (suite.apgd_targeted, suite.fab):
            attack.n_target_classes = min(9, class_count - 1)
        for attack in (suite.apgd, suite.apgd_targeted, suite.fab):
            attack.n_iter = self.steps
        suite.square.n_queries = self.queries
        if class_count < 4:
            suite.attacks_to_run.remove("apgd-t")
        if not includes_square:
            suite.attacks_to_run.remove("square")
        # The package reseeds the global generators, and clears the trace function that debuggers and coverage rely on.
        trace_function = sys.gettrace()
        gpu_indices = range(torch.cuda.device_count() if x.is_cuda else 0)
        with torch.random.fork_rng(gpu_indices):
            try:
                adversarial_images = suite.run_standard_evaluation(images, goal.labels, batch_size=len(x))[0]
            finally:
                sys.settrace(trace_function)
        return threat.project(x, x + (adversarial_images - images).to(x.dtype).view(x.shape) * (high - low))


def _get_search_range(x: Tensor, threat: NormBall) -> tuple[float, float]:
    """Return the finite range to map onto [0, 1]: `valid_range`, or the part of it near `x` if it is far wider."""
    low, high = threat.valid_range
    # Twice the radius, because FAB overshoots before it returns to the boundary.
    near_low = max(low, float(x.min()) - 2 * threat.eps)
    near_high = min(high, float(x.max()) + 2 * threat.eps)
    return (near_low, near_high) if threat.is_range_much_wider(near_high - near_low) else (low, high)


class _ImageAdapter(nn.Module):
    """Runs `classifier` on float32 images in [0, 1], with detached weights so that they accumulate no gradient."""

    def __init__(self, classifier: Classifier, input_shape: torch.Size, valid_range: tuple[float, float]) -> None:
        super().__init__()
        self.classifier = classifier
        self.input_shape = input_shape
        self.valid_range = valid_range
        self.detached_parameters = {name: parameter.detach() for name, parameter in classifier.named_parameters()}
        self.dtype = next((parameter.dtype for parameter in self.detached_parameters.values()), torch.float32)

    def forward(self, images: Tensor) -> Tensor:
        low, high = self.valid_range
        x = (low + (high - low) * images.to(self.dtype)).reshape(-1, *self.input_shape)
        return torch.func.functional_call(self.classifier, self.detached_parameters, x).float()
