"""Recognizes weights that have never been trained, so that initializing them again loses nothing."""

import math

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from certlight.utils.inference_tensors import get_tensor_version

# The standard deviation of U(0, 1).
_UNIFORM_STD = math.sqrt(1 / 12)
# A layer with the default initialization exceeds this many standard errors with a probability below 1e-6.
_MAX_STANDARD_ERRORS = 5
_ROUNDING_TOLERANCE = 1e-6


def has_updated_parameters(network: nn.Module) -> bool:
    """Return whether a parameter has a gradient, or was written in place after the one write that initialized it.

    This detects loading and training that are too small for `has_default_initialization`. DDP writes every parameter
    when it starts, so call it before that.
    """
    return any(parameter.grad is not None or get_tensor_version(parameter) > 1 for parameter in network.parameters())


def has_default_initialization(network: nn.Module) -> bool:
    """Return whether no BatchNorm has seen a batch, and every weight matrix and kernel has PyTorch's default values.

    PyTorch draws dense and convolutional weights from U(-b, b), with b = 1 / sqrt(fan-in). Training moves entries
    beyond b or changes their mean magnitude. Any other initialization also gives False, which is the safe answer.
    """
    if any(layer.num_batches_tracked for layer in network.modules() if isinstance(layer, _BatchNorm)):
        return False
    weights = [parameter.detach() for parameter in network.parameters() if parameter.dim() > 1]
    return bool(weights) and all(map(_is_default_uniform, weights))


def _is_default_uniform(weight: Tensor) -> bool:
    magnitudes = weight.abs() * math.sqrt(weight[0].numel())
    is_within_bound = magnitudes.max().item() <= 1 + _ROUNDING_TOLERANCE
    standard_error = _UNIFORM_STD / math.sqrt(weight.numel())
    has_uniform_mean = abs(magnitudes.mean().item() - 0.5) <= _MAX_STANDARD_ERRORS * standard_error
    return is_within_bound and has_uniform_mean
