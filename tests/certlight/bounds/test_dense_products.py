"""Large dense layers run as convolutions when a CPU has several threads."""

import pytest
import torch

from certlight import Linf, Patch, margin_bounds
from certlight.networks import mlp


@pytest.mark.parametrize("threat", [Linf(0.01), Patch(15)], ids=str)
@pytest.mark.parametrize("batch_size", [1, 5, 300])
def test_bounds_and_gradients_do_not_depend_on_the_thread_count(batch_size, threat):
    network = mlp((1, 16, 16), 3, [256, 256])
    x = torch.rand(batch_size, 1, 16, 16)
    y = torch.randint(3, (batch_size,))

    def compute_bounds_and_gradient():
        bounds = margin_bounds(network, x, y, threat)
        return bounds, torch.autograd.grad(bounds.mean(), network[1].weight)

    expected = compute_bounds_and_gradient()
    torch.set_num_threads(2)
    try:
        actual = compute_bounds_and_gradient()
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
