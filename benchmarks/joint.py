"""Times IBP with interval weights against plain IBP, and against auto_LiRPA's perturbed parameters if installed."""

import copy
import importlib.util
import warnings

import torch
from torch import nn

from benchmarks.helpers.timing import measure_interleaved
from certlight import Joint, Linf, margin_bounds
from certlight.networks import ARCHITECTURES

THREAT = Joint(0.01, 0.001)
CLASS_COUNT = 10
# The architecture, input shape, architecture options and batch size of each case.
CASES = [
    ("mlp", (1, 28, 28), {"hidden": (128, 64, 32)}, 100),
    ("mlp", (1, 28, 28), {"hidden": (128, 64, 32)}, 5000),
    ("cnn", (1, 28, 28), {}, 1000),
    ("resnet", (3, 32, 32), {}, 200),
]


def build_auto_lirpa_workload(network, x, y):
    """Return a function that computes auto_LiRPA's margin bounds, with perturbed parameters in dense layers only."""
    from auto_LiRPA import BoundedParameter, PerturbationLpNorm

    from benchmarks.helpers.auto_lirpa_baseline import AutoLirpaBounds

    network = copy.deepcopy(network)
    dense_layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    for layer in dense_layers:
        for name in ("weight", "bias"):
            perturbation = PerturbationLpNorm(norm=float("inf"), eps=THREAT.weight_eps)
            setattr(layer, name, BoundedParameter(getattr(layer, name).data, perturbation))
    bounds = AutoLirpaBounds(network, x)
    return lambda: bounds.compute_margins(x, y, THREAT.eps)


@torch.no_grad()
def measure_case(architecture, input_shape, options, batch_size):
    """Time the bounds of one case, and return its line of output."""
    network = ARCHITECTURES[architecture](input_shape, CLASS_COUNT, **options).eval()
    x = torch.rand(batch_size, *input_shape)
    y = torch.randint(CLASS_COUNT, (batch_size,))
    workloads = {
        "plain": lambda: margin_bounds(network, x, y, Linf(THREAT.eps)),
        "joint": lambda: margin_bounds(network, x, y, THREAT),
    }
    if architecture == "mlp" and importlib.util.find_spec("auto_LiRPA"):
        workloads["auto_LiRPA"] = build_auto_lirpa_workload(network, x, y)
    seconds = measure_interleaved(workloads, 5)
    columns = [f"{architecture:8}{batch_size:6} samples"]
    columns += [f"{name} {1000 * duration:7.1f} ms" for name, duration in seconds.items()]
    columns.append(f"joint / plain {seconds['joint'] / seconds['plain']:.2f}")
    if "auto_LiRPA" in seconds:
        summed_differences = workloads["joint"]().sum(1) - workloads["auto_LiRPA"]().sum(1)
        mean_difference = summed_differences.mean() / (CLASS_COUNT - 1)
        columns.append(f"auto_LiRPA / joint {seconds['auto_LiRPA'] / seconds['joint']:.1f}")
        columns.append(f"certlight's margins are higher by {mean_difference:.3g}")
    return "  ".join(columns)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for case in CASES:
        print(measure_case(*case), flush=True)
