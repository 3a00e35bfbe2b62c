"""Makes a network that was built, loaded or run under `torch.inference_mode()` usable by autograd."""

from typing import Any

import torch
from torch import Tensor, nn

# The id of an inference tensor -> that tensor, which keeps the id from being reused, and its replacement.
_Replacements = dict[int, tuple[Tensor, Tensor]]
# Bookkeeping such as hook tables. Parameters and buffers are visited by name instead.
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def replace_inference_tensors(network: nn.Module) -> None:
    """Replace each inference tensor that `network` holds by an equal normal tensor. Tied tensors stay tied.

    Autograd cannot save an inference tensor for the backward pass. Parameters, buffers and attributes are covered,
    including those in lists, tuples and dicts.
    """
    replacements: _Replacements = {}
    for module in network.modules():
        attributes = [(name, value) for name, value in vars(module).items() if name not in _MODULE_INTERNALS]
        for name, value in (*module._parameters.items(), *module._buffers.items(), *attributes):
            if _has_inference_tensor(value):
                with torch.inference_mode(False):
                    setattr(module, name, _convert_value(value, replacements))


def _has_inference_tensor(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not nn.parameter.is_lazy(value) and value.is_inference()
    if type(value) is dict:
        return any(map(_has_inference_tensor, value.values()))
    return type(value) in (list, tuple) and any(map(_has_inference_tensor, value))


def _convert_value(value: Any, replacements: _Replacements) -> Any:
    if not _has_inference_tensor(value):
        return value
    if isinstance(value, dict):
        return {key: _convert_value(item, replacements) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_convert_value(item, replacements) for item in value)
    if id(value) not in replacements:
        replacement = value.detach().clone()
        if isinstance(value, nn.Parameter):
            replacement = nn.Parameter(replacement, value.requires_grad)
        replacements[id(value)] = (value, replacement)
    return replacements[id(value)][1]


def get_tensor_version(tensor: Tensor) -> int:
    """Return a counter that increases with each in-place write to `tensor` or to a view of it."""
    return 0 if tensor.is_inference() else tensor._version
