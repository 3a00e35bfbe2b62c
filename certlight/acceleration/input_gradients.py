"""Faster passes on a CPU for attacks, which need no weight gradients. The network is not modified."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.acceleration import winograd
from certlight.acceleration.memory_format import ChannelsLast, has_kernels_on_cpu
from certlight.classifier import Classifier


class _FirstConvolution(torch.autograd.Function):
    """A convolution of an image whose input gradient is one matrix product and a fold.

    oneDNN's backward pass is slower, because it pads the image's few channels to the width of a vector register.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any
    ) -> Tensor:
        ctx.weight = weight
        ctx.fold_arguments = (x.shape[2:], weight.shape[2:], dilation, padding, stride)
        return F.conv2d(x, weight, bias, stride, padding, dilation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        patches = torch.bmm(ctx.weight.flatten(1).T.expand(len(gradient), -1, -1), gradient.flatten(2))
        return F.fold(patches, *ctx.fold_arguments), None, None, None, None, None


def _convolve_with_detached_weight(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    x = x.to(memory_format=torch.channels_last)
    weight = weight.detach()
    is_first_layer = x.shape[1] <= 3 and groups == 1 and not isinstance(padding, str)
    if is_first_layer and x.requires_grad and not torch.is_autocast_enabled("cpu"):
        return _FirstConvolution.apply(x, weight, bias, stride, padding, dilation)
    return winograd.conv2d(x, weight, bias, stride, padding, dilation, groups)


class _InputGradientMode(ChannelsLast):
    def convolve(self, *args: Any) -> Tensor:
        return _convolve_with_detached_weight(*args)


class _InputGradientClassifier(Classifier):
    """Enters the mode for the forward pass only. It would double the cost of each small call in the attack's loop."""

    def forward(self, x: Tensor) -> Tensor:
        with _InputGradientMode():
            return super().forward(x)


def get_original_classifier(classifier: Classifier) -> Classifier:
    """Return a classifier equivalent to the one that was passed to `use_input_gradient_mode` to obtain `classifier`."""
    return Classifier(classifier.network) if isinstance(classifier, _InputGradientClassifier) else classifier


@contextmanager
def use_input_gradient_mode(classifier: Classifier) -> Iterator[Classifier]:
    """Yield the classifier to attack, whose convolutions run channels-last and compute no weight gradients."""
    if not has_kernels_on_cpu(classifier):
        yield classifier
    elif type(classifier) is Classifier and not classifier.has_instance_overrides:
        yield _InputGradientClassifier(classifier.network)
    else:  # a defense also runs its network from methods other than `forward`
        with _InputGradientMode():
            yield classifier
