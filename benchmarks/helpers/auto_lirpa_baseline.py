"""Bounds and IBP training with auto_LiRPA, called as in its own examples. Put its source directory on PYTHONPATH."""

import copy
import math
import warnings

import torch
import torch.nn.functional as F
from torch import nn

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from auto_LiRPA import BoundedModule, BoundedParameter, BoundedTensor, PerturbationLpNorm, __version__
    from auto_LiRPA.operators import BoundRelu

NAME = f"auto_LiRPA {__version__}"
LINEAR_METHOD_NAMES = {"crown-ibp": "CROWN-IBP", "crown": "CROWN", "alpha-crown": "alpha-CROWN"}


class AutoLirpaBounds:
    """A `BoundedModule` of `network`, traced in its current mode. The parameters of `module` are copies."""

    def __init__(self, network, x, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.module = BoundedModule(network, x[:2], bound_opts=options, device=x.device)
        self.class_count = self.module(x[:2]).shape[1]

    def compute_margins(self, x, y, eps, method="ibp"):
        """Return (batch, classes - 1) lower bounds on the margins.

        In training mode, a clean pass first supplies the BatchNorm statistics.
        """
        lower = (x - eps).clamp(min=0)
        upper = (x + eps).clamp(max=1)
        self.input_bounds = (lower, upper)
        inputs = BoundedTensor(x, PerturbationLpNorm(norm=math.inf, x_L=lower, x_U=upper))
        identity = torch.eye(self.class_count, device=x.device, dtype=x.dtype)
        specs = (identity[y, None] - identity)[identity[y] == 0].view(len(x), self.class_count - 1, self.class_count)
        if method != "ibp":
            method_name = LINEAR_METHOD_NAMES[method]
            return self.module.compute_bounds(x=(inputs,), C=specs, method=method_name, bound_upper=False)[0]
        if self.module.training:
            self.module(inputs)
            return self.module.compute_bounds(IBP=True, C=specs, method=None)[0]
        return self.module.compute_bounds(x=(inputs,), IBP=True, C=specs, method=None)[0]

    def compute_loss(self, x, y, eps):
        """Return the robust cross-entropy of the IBP margins."""
        return F.cross_entropy(-F.pad(self.compute_margins(x, y, eps), (1, 0)), torch.zeros_like(y))

    def get_relu_input_bounds(self):
        """Return (lower, upper) at the input of each ReLU, from the latest call of `compute_margins`."""
        nodes = [node.inputs[0] for node in self.module.nodes() if isinstance(node, BoundRelu)]
        return [(node.lower, node.upper) for node in nodes]

    def share_state_with(self, network):
        """Replace the parameters and buffers of `network` by those of `module`, so that our optimizers can train it."""
        tensors = {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}
        network.load_state_dict(network.state_dict() | tensors, assign=True)


def perturb_linear_parameters(network, weight_eps):
    """Return a copy of `network` in which each weight and bias of a linear layer has the Linf radius `weight_eps`."""
    network = copy.deepcopy(network)
    linear_layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    for layer in linear_layers:
        for name in ("weight", "bias"):
            perturbation = PerturbationLpNorm(norm=math.inf, eps=weight_eps)
            setattr(layer, name, BoundedParameter(getattr(layer, name).data, perturbation))
    return network
