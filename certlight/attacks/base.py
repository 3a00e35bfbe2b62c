"""The base classes of attacks, which validate inputs and leave the network's state unchanged."""

import copy
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from certlight.acceleration.input_gradients import get_original_classifier, use_input_gradient_mode
from certlight.classifier import Classifier, compute_margins, get_min_margin, to_classifier, to_labels, validate_labels
from certlight.errors import CertlightError, InputError, require
from certlight.randomness import derive_seed
from certlight.stochastic import wrap_if_stochastic
from certlight.threats import NormBall, Threat
from certlight.utils.contexts import enable_gradients, use_evaluation_mode, use_full_precision
from certlight.utils.global_generators import fork_generators, get_generator_states
from certlight.utils.inheritance import get_definition_depth

# An attack may stop at this margin, which the rounding error of a second forward pass cannot make positive.
EARLY_STOP_MARGIN = -1e-4


class NoGradientError(InputError):
    """The network's output is not connected to its input in autograd."""


@dataclass(frozen=True)
class Criterion:
    """The goal of an attack: any prediction other than the (batch,) `labels`, or exactly those if `targeted`."""

    labels: Tensor
    targeted: bool = False

    def __getitem__(self, indices: Tensor) -> "Criterion":
        return Criterion(self.labels[indices], self.targeted)

    def shortfall(self, scores: Tensor) -> Tensor:
        """Return the (batch,) margins that an attack minimizes. They are < 0 where `scores` meet the criterion."""
        margin = get_min_margin(compute_margins(scores, self.labels), self.labels)
        return -margin if self.targeted else margin

    def get_top_other_classes(self, scores: Tensor, count: int) -> Tensor:
        """Return the (batch, up to `count`) classes other than the label, in descending order of `scores`."""
        other_scores = scores.scatter(1, self.labels[:, None], -torch.inf)
        return other_scores.topk(min(count, scores.shape[1] - 1)).indices


class Best:
    """Tracks the point with the lowest value so far for each sample. A NaN value never replaces another.

    Attributes:
        points: Shaped like `x`, and initially a copy of it.
        values: (batch,), initially infinite.
    """

    def __init__(self, x: Tensor) -> None:
        self.points = x.clone()
        self.values = x.new_full((len(x),), torch.inf)

    def offer(self, indices: Tensor, points: Tensor, values: Tensor) -> None:
        """Record each of `points` for its sample in `indices`, unless its value is higher than that sample's best."""
        improved = get_true_indices(values <= self.values[indices])
        sample_indices = indices[improved]
        self.points[sample_indices] = points.detach().index_select(0, improved)
        self.values[sample_indices] = values.detach()[improved].to(self.values.dtype)


@dataclass
class Attack(ABC):
    """A search for adversarial examples. A subclass implements `search`, and its dataclass fields are its options.

    Attributes:
        name: The name in configs and results. It is not inherited, and defaults to the class name.
        threats: The class of the threats that the attack can search.
        takes_target: Whether the attack supports target classes.
    """

    name: ClassVar[str]
    threats: ClassVar[type[Threat]] = NormBall  # type: ignore[type-abstract]
    takes_target: ClassVar[bool] = True
    _call_count = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __call__(
        self,
        network: nn.Module,
        x: Tensor,
        y: Tensor,
        threat: Threat,
        *,
        target: Tensor | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """Return inputs shaped like `x` that lie inside `threat`, and are adversarial where the attack succeeded.

        Args:
            target: The (batch,) target classes. By default any class other than `y` is a success.
            seed: Fixes the random numbers, which then depend on each sample alone. Without it, every call takes a new
                seed from a sequence set by `torch.manual_seed`. The global generator is never advanced.
        """
        with self.prepare_inputs(network, x, y, threat, target, seed) as (classifier, x, goal, seed):
            if len(x) == 0 or threat.radius == 0:
                return x
            return self.search_with_averaging(classifier, x, goal, threat, seed).detach().contiguous()

    @abstractmethod
    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Any, seed: int) -> Any:
        """Run the attack without validation. Gradients must be enabled, and `classifier` in the mode to attack."""

    def search_with_averaging(
        self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Threat, seed: int
    ) -> Any:
        """Run `search` under seeded global generators. If the network is stochastic, repeat it on averaged scores.

        Only a network that advanced those generators is tested, so a deterministic one costs no additional pass.
        """
        with fork_generators(derive_seed(seed, "network"), x.device):
            initial_states = get_generator_states(x.device)
            examples = self.search(classifier, x, goal, threat, seed)
            if get_generator_states(x.device).is_equal(initial_states):
                return examples
            original = get_original_classifier(classifier)
            averaged = wrap_if_stochastic(original, x, seed)
            return examples if averaged is original else self.search(averaged, x, goal, threat, seed)

    @contextmanager
    def prepare_inputs(
        self, network: nn.Module, x: Tensor, y: Tensor, threat: Threat, target: Tensor | None, seed: int | None
    ) -> Iterator[tuple[Classifier, Tensor, Criterion, int]]:
        """Validate the arguments, enter the modes that `search` needs, and yield (classifier, x, goal, seed)."""
        self.check_threat(threat)
        for note in self.describe_search_limits(threat):
            warnings.warn(note, stacklevel=4)
        threat.check_inputs(x)
        require(
            target is None or self.takes_target,
            f"The attack {self.name} is untargeted, so target must be None; got a {type(target).__name__}.",
        )
        require(
            x.dtype in (torch.float32, torch.float64),
            f"x must be float32 or float64, because lower precision rounds perturbations away; got {x.dtype}. "
            "Call x.float().",
        )
        if seed is None:
            self._call_count += 1
            seed = derive_seed(torch.initial_seed(), self._call_count)
        classifier = to_classifier(network)
        is_plain_network = type(classifier) is Classifier
        with use_evaluation_mode(classifier), use_full_precision(x.device), enable_gradients():
            x = x.detach().clone(memory_format=torch.contiguous_format)
            label_tensors = [y]
            if len(x):
                label_tensors = [to_labels(labels.clone(), len(x)) for labels in (y, target) if labels is not None]
            with (
                use_input_gradient_mode(classifier) as attacked_classifier,
                _validate_first_pass(attacked_classifier, label_tensors, expects_logits=is_plain_network),
            ):
                if len(x) and (threat.perturbs_weights or not is_plain_network):
                    # Here the attack's own first pass may bypass the classifier's forward hook.
                    with torch.no_grad(), fork_generators(seed, x.device):
                        attacked_classifier(x[:2])
                yield attacked_classifier, x, Criterion(label_tensors[-1], targeted=target is not None), seed

    def check_threat(self, threat: Threat) -> None:
        """Raise `InputError` if the attack cannot search `threat`."""
        if isinstance(threat, self.threats):
            return
        if self.threats is NormBall:
            raise InputError(f"The attack {self.name} needs a Linf or L2 threat, or another NormBall; got {threat}.")
        raise InputError(f"The attack {self.name} needs a {self.threats.__name__} threat; got {threat}.")

    def describe_search_limits(self, threat: Threat) -> list[str]:
        """Return a note if `threat` redefines its set, while this attack still searches the set of a base class."""
        threat_class = type(threat)
        if self.threats is Threat or not isinstance(threat, self.threats):
            return []
        bases = threat_class.__mro__
        supported_depth = max(depth for depth, base in enumerate(bases) if issubclass(base, self.threats))
        searched_depth = int(min(supported_depth, get_definition_depth(threat_class, "project")))
        if get_definition_depth(threat_class, "contains", "get_input_bounds") >= searched_depth:
            return []
        hint = "`project`" if isinstance(threat, NormBall) else "`build_attack_plan` with an attack on that set"
        return [
            f"The threat {threat_class.__name__} redefines its set, but attacks search only the set of "
            f"{bases[searched_depth].__name__}, so attacked accuracy may be too high. Override {hint}."
        ]

    def can_reach_radius(self, threat: Any) -> bool:
        """Return False if a fixed `step_size` is too small to reach the boundary of `threat`."""
        return True

    def describe(self) -> dict[str, Any]:
        """Return the attack's name and options, as results.json stores them."""
        return {"name": self.name, **asdict(self)}


@dataclass
class LocalSearch(Attack):
    """An attack that can continue from points that another attack found."""

    _start = None

    def start_from(self, points: Tensor) -> Self:
        """Return a copy that begins at `points`: one point inside the threat for each sample of its next call."""
        attack = copy.copy(self)
        attack._start = points.detach()  # type: ignore[assignment]
        return attack

    def get_start(self, x: Tensor) -> Tensor | None:
        """Return the points of `start_from` for the clean batch `x`, if there are any."""
        start: Tensor | None = self._start
        if start is None:
            return None
        require(start.shape == x.shape, f"points must have shape {tuple(x.shape)}; got {tuple(start.shape)}.")
        return start.to(x, copy=True, memory_format=torch.contiguous_format)


@contextmanager
def _validate_first_pass(classifier: Classifier, label_tensors: list[Tensor], expects_logits: bool) -> Iterator[None]:
    """Validate the labels and the scores during the attack's own first forward pass.

    A separate pass would add a seventh to the time of FGSM on a small network.
    """
    first_scores: list[Tensor] = []

    def validate_scores(module: nn.Module, inputs: Any, scores: Tensor) -> None:
        hook.remove()
        first_scores.append(scores.detach()[:2])
        for labels in label_tensors:
            validate_labels(labels, len(labels), scores.shape[1])

    with classifier.register_forward_hook(validate_scores) as hook:
        yield
    if expects_logits and first_scores and _are_probabilities(first_scores[0]):
        warnings.warn("The network returns probabilities, which weaken attacks. Have it return logits.", stacklevel=6)


def _are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-5).all())


def run_and_validate_attack(
    attack: Attack, network: nn.Module, x: Tensor, y: Tensor, threat: Threat, seed: int
) -> Tensor:
    """Run `attack` and return its examples, after checking that they lie inside `threat`."""
    x_adv = attack(network, x, y, threat, seed=seed)
    require(
        isinstance(x_adv, Tensor),
        f"The examples of {attack.name} include weight offsets, so they cannot be transferred.",
    )
    if x_adv.shape != x.shape or not threat.contains(x, x_adv).all():
        raise CertlightError(f"The attack {attack} returned inputs outside {threat}.")
    return x_adv


def compute_input_gradient(
    values: Tensor,
    point: Tensor,
    retain_graph: bool = False,
    differentiate: Callable[..., tuple[Tensor, ...]] = torch.autograd.grad,
) -> Tensor:
    """Return the gradient of each of the (batch,) `values` with respect to its own input. Weights get no gradient.

    Raises:
        NoGradientError: If autograd has no path from `point` to `values`.
    """
    if values.requires_grad:
        try:
            gradient = differentiate(values.sum(), point, allow_unused=True, retain_graph=retain_graph)[0]
        except RuntimeError as error:
            if not re.search(r"derivative for .* is not implemented", str(error)):
                raise
            raise NoGradientError(
                f"No gradient reaches the input: {error}. Set surrogate_width, or use `Square`."
            ) from error
        if gradient is not None:
            return gradient.nan_to_num()
    raise NoGradientError("No gradient reaches the input: the network detaches it or runs under no_grad. Use `Square`.")


def get_true_indices(mask: Tensor) -> Tensor:
    """Return the indices at which the one-dimensional `mask` is true."""
    return mask.nonzero().squeeze(1)
