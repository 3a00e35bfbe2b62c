"""Selects the channels-last memory format, in which convolutions are fastest, wherever it is safe."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_RESHAPE_FUNCTIONS = (Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten)


def select_memory_format(kernel: Tensor) -> torch.memory_format:
    """Return the memory format in which to run a convolution with this (outputs, inputs, ...) kernel.

    In channels-last, oneDNN's weight gradient of a strided 1x1 convolution is wrong, or corrupts the heap, when there
    are fewer input channels than fit in a vector register.
    """
    is_narrow = kernel.shape[1] < 16 and kernel.shape[2:] == (1, 1)
    return torch.channels_last if kernel.dim() == 4 and not is_narrow else torch.contiguous_format


def use_channels_last(network: nn.Module) -> None:
    """Convert every layer of `network` to channels-last, or none, because each passes its format on to the next."""
    kernels = [parameter for parameter in network.parameters() if parameter.dim() > 2]
    if all(select_memory_format(kernel) == torch.channels_last for kernel in kernels):
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class _ContiguousWithChannelsLastGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous(memory_format=torch.channels_last)


def preserve_memory_format(x: Tensor) -> Tensor:
    """Return `x`, ready to be flattened, such that its gradient has the memory format of `x`.

    Element-wise operations on tensors of two different formats are slow.
    """
    is_channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    return _ContiguousWithChannelsLastGradient.apply(x) if is_channels_last and x.requires_grad else x


def has_kernels_on_cpu(network: nn.Module) -> bool:
    """Return whether `network` has the weight of a 2-D convolution on the CPU."""
    return any(parameter.is_cpu and parameter.dim() == 4 for parameter in network.parameters())


class ChannelsLast(TorchFunctionMode):
    """Runs convolutions channels-last without modifying the network. Do not compute weight gradients in this mode."""

    def convolve(self, *args: Any) -> Tensor:
        return F.conv2d(args[0].to(memory_format=torch.channels_last), *args[1:])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Match only a call as `nn.Conv2d` makes it, with parameters, which cannot depend on the input.
        if func is F.conv2d and len(args) == 7 and args[0].dim() == 4:
            if all(isinstance(argument, nn.Parameter | None) for argument in args[1:3]):
                return self.convolve(*args)
        elif func in _RESHAPE_FUNCTIONS and args and not (len(args) > 1 and isinstance(args[1], torch.dtype)):
            # The network assumes the contiguous format, so its `view` would fail on a channels-last tensor.
            if func is Tensor.view:
                func = Tensor.reshape
            args = (preserve_memory_format(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))
