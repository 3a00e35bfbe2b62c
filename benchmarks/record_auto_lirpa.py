"""Store auto_LiRPA's margin bounds on small seeded networks, against which the tests compare certlight's.

Run `python -m benchmarks.record_auto_lirpa` with auto_LiRPA on PYTHONPATH and a version of torch that it supports.
"""

import importlib.util
import sys

import numpy as np
import torch
from torch import nn

from tests.helpers.auto_lirpa_cases import (
    BOUND_METHODS,
    CLASS_COUNT,
    EPS,
    INPUT_SHAPE,
    NETWORK_BUILDERS,
    REFERENCE_PATH,
    WEIGHT_EPS,
)


@torch.no_grad()
def randomize_parameters(network):
    """Give the layers a scale at which many ReLUs are unstable, and BatchNorm gains of both signs."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.weight.normal_()
            layer.bias.normal_(std=0.3)
            layer.running_mean.normal_(std=0.3)
            layer.running_var.uniform_(0.5, 2)


@torch.no_grad()
def main():
    if importlib.util.find_spec("auto_LiRPA") is None:
        sys.exit(f"auto_LiRPA must be on PYTHONPATH to record its bounds. {REFERENCE_PATH.name} is unchanged.")
    from benchmarks.helpers.auto_lirpa_baseline import NAME, AutoLirpaBounds, perturb_linear_parameters

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    x = torch.rand(CLASS_COUNT, *INPUT_SHAPE)
    y = torch.arange(CLASS_COUNT)
    tensors = {"x": x, "y": y}
    for name, build_network in NETWORK_BUILDERS.items():
        network = build_network().eval()
        randomize_parameters(network)
        for key, tensor in network.state_dict().items():
            tensors[f"{name}/weights/{key}"] = tensor
        for method in BOUND_METHODS:
            bounds = AutoLirpaBounds(network, x, conv_mode="matrix")
            tensors[f"{name}/{method}"] = bounds.compute_margins(x, y, EPS, method)
        if name == "mlp":
            bounds = AutoLirpaBounds(perturb_linear_parameters(network, WEIGHT_EPS), x)
            tensors[f"{name}/joint"] = bounds.compute_margins(x, y, EPS)
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    np.savez_compressed(REFERENCE_PATH, recorded_with=f"{NAME}, torch {torch.__version__}", **arrays)
    print(f"Wrote the bounds of {NAME} to {REFERENCE_PATH}")


if __name__ == "__main__":
    main()
