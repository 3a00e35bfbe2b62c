"""The deployed classifier, to which attacks and certificates apply, and functions of its logits."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.errors import InputError, UnsupportedNetwork, require

# No certificate rests on a float32 value this close to a decision, as a fraction of its sample's largest (or of 1).
NEAR_ZERO = 1e-4
# Fewer binary logits than this often lie in [0, 1] by chance.
_MIN_PROBABILITY_SAMPLES = 8


class Classifier(nn.Module):
    """A prediction rule with a differentiable surrogate. This base class wraps a network that returns logits.

    A defense that votes, masks or abstains overrides `predict`, and `forward` if its surrogate differs.

    Attributes:
        error_rate: The probability that a prediction or a certificate is wrong, if they depend on random sampling.
        is_stochastic: Whether `forward` returns different scores on each call, so that attacks must average calls.
    """

    error_rate = 0.0
    is_stochastic = False

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        """Return the (batch, classes) scores that attacks differentiate."""
        logits = run_network(self.network, x)
        if logits.dim() != 2 or len(logits) != len(x):
            raise InputError(
                f"The network must return logits of shape ({len(x)}, classes), or one binary logit per input; "
                f"got {tuple(logits.shape)}."
            )
        return logits

    def predict(self, x: Tensor) -> Tensor:
        """Return (batch,) labels, with -1 to abstain. The lowest class wins a tie, and a NaN logit abstains."""
        with torch.no_grad():
            return predict_labels(self(x))

    @property
    def has_instance_overrides(self) -> bool:
        """Whether a forward hook or an assigned method makes this instance behave differently from its class."""
        return bool(self._forward_pre_hooks or self._forward_hooks or vars(self).keys() & {"forward", "predict"})

    def validate_no_overrides(self) -> None:
        """Raise `UnsupportedNetwork` if `has_instance_overrides`, because certifiers call the network directly."""
        if self.has_instance_overrides:
            raise UnsupportedNetwork(
                f"Cannot certify a {type(self).__name__} with its own forward hook, or an assigned `forward` or "
                "`predict`. Apply that change to its `network` instead."
            )

    def bind_clean_inputs(self, x_clean: Tensor) -> "Classifier":
        """Return the classifier to apply to perturbations of the batch `x_clean`.

        Non-blind defenses use `x_clean` to locate the patch. The others return `self`.
        """
        return self

    def get_loss_terms(self) -> list[tuple[float, nn.Module]]:
        """Return the (weight, module) pairs over whose scores a gradient attack averages its loss."""
        return [(1.0, self)]

    def compute_scores_and_labels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the results of `forward` and `predict`, from one pass unless `predict` is overridden."""
        scores = self(x)
        if type(self).predict is Classifier.predict and "predict" not in vars(self):
            return scores, predict_labels(scores)
        return scores, self.predict(x)


def to_logits(output: Any) -> Tensor:
    """Return the logits in a network's output, with one column per class.

    `output` is a tensor, an object or mapping with `logits`, or a tuple or list that starts with the logits. One binary
    logit z, of shape (batch,) or (batch, 1), becomes (0, z): class 1 is predicted if z > 0, and the cross-entropy
    equals the binary cross-entropy of z. Every operation here has a bound rule.
    """
    logits = output
    if not isinstance(output, Tensor):
        if isinstance(output, Mapping):
            logits = output.get("logits")
        elif hasattr(output, "logits"):
            logits = output.logits
        elif isinstance(output, tuple | list) and output:
            logits = output[0]
    if not isinstance(logits, Tensor):
        keys = f" with the keys {list(output)}" if isinstance(output, Mapping) else ""
        raise InputError(
            "The network must return logits: a tensor, an object or mapping with `logits`, or a tuple that starts "
            f"with them; got {type(output).__name__}{keys}."
        )
    if logits.dim() > 2 or (logits.dim() == 2 and logits.shape[1] != 1):
        return logits
    if not logits.is_floating_point():
        raise InputError(f"The network must return floating-point logits, not labels; got {logits.dtype}.")
    return F.pad(logits.reshape(-1, 1), (1, 0))


def resembles_binary_probabilities(logits: Tensor) -> bool:
    """Return whether (batch, classes) `logits` are (0, z) with every z in [0, 1], as after a final sigmoid."""
    if logits.shape[1] != 2 or len(logits) < _MIN_PROBABILITY_SAMPLES:
        return False
    return bool(((logits[:, 0] == 0) & (logits[:, 1] >= 0) & (logits[:, 1] <= 1)).all())


def run_network(network: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """Return the logits of `network` for a copy of the batch `x`, since a network may write into its input.

    A network that calls `.squeeze()` loses the batch dimension of a single sample, and then raises an error or returns
    the wrong shape. It is given that sample twice instead. An error with another cause is raised by that second call.
    """
    if len(x) != 1:
        return to_logits(network(x.clone()))
    with suppress(RuntimeError, ValueError, IndexError, AssertionError):
        logits = to_logits(network(x.clone()))
        if len(logits) == 1:
            return logits
    logits = to_logits(network(torch.cat([x, x])))
    return logits[:1] if len(logits) == 2 else logits


def predict_labels(logits: Tensor) -> Tensor:
    """Return the (batch,) argmax of (batch, classes) `logits`, or -1 where a logit is NaN."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


def to_classifier(network: nn.Module) -> Classifier:
    """Wrap `network` in a `Classifier`, unless it is one."""
    return network if isinstance(network, Classifier) else Classifier(network)


def to_labels(y: Tensor, sample_count: int) -> Tensor:
    """Check that `y` holds one integer per sample, and return it as int64."""
    require(
        y.shape == (sample_count,),
        f"Labels must have shape ({sample_count},), one for each input; got {tuple(y.shape)}.",
    )
    require(not y.is_floating_point(), f"Labels must be integer class indices; got {y.dtype}.")
    return y.long()


def validate_labels(y: Tensor, sample_count: int, class_count: int) -> Tensor:
    """Check that `y` holds one class index below `class_count` per sample, and return it as int64."""
    y = to_labels(y, sample_count)
    invalid_labels = y[(y < 0) | (y >= class_count)]
    if len(invalid_labels):
        raise InputError(
            f"Label {int(invalid_labels[0])} is out of range: with {class_count} classes, labels are 0 to "
            f"{class_count - 1}."
        )
    return y


def get_min_margin(margins: Tensor, y: Tensor) -> Tensor:
    """Return the (batch,) minimum of (batch, classes) `margins` over the classes other than `y`. NaN propagates."""
    return margins.scatter(1, y[:, None], torch.inf).amin(1)


def compute_rounding_tolerance(values: Tensor) -> Tensor:
    """Return the (..., 1) margin below which rounding could change a decision, for (..., classes) margins or logits."""
    return NEAR_ZERO * values.detach().abs().nan_to_num(posinf=0.0).amax(-1, keepdim=True).clamp(min=1)


def compute_margins(logits: Tensor, y: Tensor) -> Tensor:
    """Return the (batch, classes) margins logit[y] - logit[k]."""
    return logits.gather(1, y[:, None]) - logits
