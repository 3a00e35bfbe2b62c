"""Large dense layers on a CPU, as 1x1 convolutions.

Torch sends convolutions to oneDNN and matrix products to MKL, which is about half as fast on AMD processors.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_WEIGHT_COUNT = 1 << 16


def apply_dense_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, up to the order of summation."""
    # With one thread, or in float64, torch does not use oneDNN for such a convolution.
    uses_onednn = x.is_cpu and x.dtype == torch.float32 and torch.get_num_threads() > 1
    if not uses_onednn or x.dim() != 2 or weight.numel() < _MIN_WEIGHT_COUNT:
        return F.linear(x, weight, bias)
    # The kernel is reordered on every call, so the smaller matrix takes that role.
    if len(x) >= len(weight):
        return _multiply_rows(x, weight, bias)
    output = _multiply_rows(weight, x, None).T.contiguous()
    return output if bias is None else output.add_(bias)


def _multiply_rows(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """Return `first @ second.T + bias`, with the rows of `first` as the pixels of one channels-last image."""
    image = first.contiguous()[None, :, None].permute(0, 3, 1, 2)
    return F.conv2d(image, second[:, :, None, None], bias)[0, :, :, 0].T
