"""The time of a repeated call of `margin_bounds`, including its tracing and checks, relative to a forward pass."""

from functools import partial

import timm
import torch

from benchmarks.helpers.timing import measure_interleaved
from certlight import Linf, margin_bounds
from certlight.networks import ARCHITECTURES, cnn

# Six million weights, nearly all in one dense layer. On a small batch, the fixed costs of a call dominate.
NETWORKS = ARCHITECTURES | {"wide_cnn": partial(cnn, convolutions=[(32, 3, 1, 1), (64, 4, 2, 1)], hidden=[512])}

CASES = [
    ("mlp", (1, 28, 28), 10, 10_000),
    ("cnn", (1, 28, 28), 10, 2000),
    ("gowal_small", (1, 28, 28), 10, 2000),
    ("wide_cnn", (1, 28, 28), 10, 64),
    ("resnet", (3, 32, 32), 10, 500),
    ("cnn7", (3, 32, 32), 10, 200),
    ("resnet18", (3, 224, 224), 1000, 64),
]


@torch.no_grad()
def measure_cost(name, input_shape, class_count, batch_size, device="cpu", repeats=5):
    """Return a line with the median times of a forward pass and of `margin_bounds`, and their ratio."""
    network = NETWORKS[name](input_shape, class_count) if name in NETWORKS else timm.create_model(name)
    network = network.eval().to(device)
    x = torch.rand(batch_size, *input_shape, device=device)
    y = torch.randint(class_count, (batch_size,), device=device)
    functions = {"forward": lambda: network(x), "bounds": lambda: margin_bounds(network, x, y, Linf(0.01))}
    forward_seconds, bound_seconds = measure_interleaved(functions, repeats, device).values()
    times = f"forward {1000 * forward_seconds:7.1f} ms  bounds {1000 * bound_seconds:7.1f} ms"
    return f"{name:12}{batch_size:7} samples  {times}  {bound_seconds / forward_seconds:.2f}x"


if __name__ == "__main__":
    for case in CASES:
        print(measure_cost(*case))
