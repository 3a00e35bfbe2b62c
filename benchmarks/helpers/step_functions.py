"""Builds functions that run one IBP training step at the full radius: forward pass, backward pass and Adam."""

import torch

from certlight import Linf
from certlight.acceleration.memory_format import use_channels_last
from certlight.modules import IBPTraining, OptimizerSettings
from certlight.networks import ARCHITECTURES

EPS = 8 / 255
CLASS_COUNT = 10


def build_network_and_batch(network_name, input_shape, batch_size, device="cpu"):
    """Return a network with IBP initialization, and a random batch `x`, `y`, on `device`."""
    torch.manual_seed(0)
    network = ARCHITECTURES[network_name](input_shape, CLASS_COUNT)
    x = torch.rand(batch_size, *input_shape)
    y = torch.randint(CLASS_COUNT, (batch_size,))
    IBPTraining(network, Linf(EPS)).prepare(x, is_randomly_initialized=True)
    return network.to(device), x.to(device), y.to(device)


def build_certlight_step(network, x, y, compiled=False, cuda_graphs=False, autocast=False):
    """Return a function that runs one step of `IBPTraining`."""
    use_channels_last(network)
    objective = IBPTraining(network, Linf(EPS))
    objective.prepare(x, is_randomly_initialized=False)
    objective.cuda_graphs = cuda_graphs and x.is_cuda
    if compiled:
        objective.compile_loss()

    @torch.autocast(x.device.type, torch.bfloat16, enabled=autocast)
    def compute_loss():
        return objective.compute_step_metrics(1.0, (x, y))["loss"]

    return _build_step(compute_loss, objective.build_optimizer())


def build_auto_lirpa_step(network, x, y):
    """Return a function that runs the same step with auto_LiRPA's bounds."""
    from benchmarks.helpers.auto_lirpa_baseline import AutoLirpaBounds

    baseline = AutoLirpaBounds(network, x)
    baseline.module.train()
    return _build_step(lambda: baseline.compute_loss(x, y, EPS), OptimizerSettings().build_optimizer(baseline.module))


def _build_step(compute_loss, optimizer):
    def run_step():
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_step
