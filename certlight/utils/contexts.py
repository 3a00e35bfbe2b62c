"""Context managers that set the state of torch or of a network, and restore it on exit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from certlight.utils.inference_tensors import replace_inference_tensors

ModuleModes = list[tuple[nn.Module, bool]]
"""Each module with its `training` flag. A module is listed after each of its parents."""


def get_modes(network: nn.Module) -> ModuleModes:
    """Return the mode of `network` and of each of its submodules."""
    return [(module, module.training) for _, module in network.named_modules(remove_duplicate=False)]


def has_custom_train(module: nn.Module) -> bool:
    """Return whether `module` overrides `train()`, as a low-rank adapter does to merge into its weight."""
    return type(module).train is not nn.Module.train or "train" in module.__dict__


def set_modes(modes: ModuleModes) -> None:
    """Put each module in its mode, through its own `train()` where it overrides that method.

    The default `train()` only assigns flags, recursively. Calling it would switch submodules that are already in the
    right mode, so those flags are assigned directly.
    """
    for module, is_training in modes:
        if module.training != is_training and has_custom_train(module):
            module.train(is_training)
    for module, is_training in modes:
        if module.training != is_training:
            module.training = is_training


@contextmanager
def preserve_modes(network: nn.Module) -> Iterator[None]:
    """Restore the mode of each submodule on exit, including mixed modes such as a frozen BatchNorm."""
    modes = get_modes(network)
    try:
        yield
    finally:
        set_modes(modes)


@contextmanager
def use_evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in evaluation mode, ready to be differentiated, and restore each submodule's mode on exit."""
    if not torch.compiler.is_compiling():
        replace_inference_tensors(network)
    with preserve_modes(network):
        network.eval()
        yield


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and TF32, and restore the caller's settings on exit."""
    backends: Any = torch.backends
    operators = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    previous_precisions = [operator.fp32_precision for operator in operators]
    try:
        for operator in operators:
            operator.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for operator, precision in zip(operators, previous_precisions, strict=True):
            operator.fp32_precision = precision


@contextmanager
def enable_gradients() -> Iterator[None]:
    """Record gradients even under `no_grad` or `inference_mode`. Clone tensors made outside before using them."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
