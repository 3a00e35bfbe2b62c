"""Muon (Jordan et al. 2024, kellerjordan.github.io/posts/muon) for hidden weights, with AdamW for everything else."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.networks.layers import get_weight_layers
from certlight.utils.contexts import use_full_precision

_DEFAULT_BETAS = (0.9, 0.999)
_ADAPTIVE_BETAS = (0.9, 0.99)
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalize_matrix(matrix: Tensor, steps: int = 5) -> Tensor:
    """Move the singular values of `matrix` toward 1, with the Newton-Schulz iteration X <- (a + bG + cG^2) X.

    G is X X^T. For a wide matrix the iteration runs on the small G alone, and X is multiplied once at the end.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T, steps).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / matrix.norm().clamp(min=1e-12)
    gram = x @ x.T
    product = None
    for step in range(steps):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor if product is None else factor @ product
        if step < steps - 1:
            gram = factor @ gram @ factor
    return x if product is None else product @ x


def _orthogonalize_matrices(*matrices: Tensor) -> list[Tensor]:
    return [orthogonalize_matrix(matrix) for matrix in matrices]


class Muon(torch.optim.AdamW):
    """Applies orthogonalized Nesterov momentum to the weights of every dense or convolutional layer but the last.

    `torch.optim.Muon` accepts no convolution kernels and computes in bfloat16, which most CPUs emulate slowly.

    Args:
        lr: The learning rate of the hidden weights.
        other_lr: AdamW's learning rate, for the last layer, biases and normalization.
        momentum: The decay of the hidden weights' momentum.
        weight_decay: Decoupled weight decay, for the hidden weights only.
        adaptive: First divide each entry by the root mean square of its gradient, as Adam does. A neuron that is rarely
            active then learns as fast as the others.
        sparsity: After each step, soft-threshold each hidden weight by sparsity * lr / sqrt(fan-in), which is that
            fraction of a typical entry of the update.

    Attributes:
        orthogonalize: Launches most of a step's kernels. It has no side effect, so it can be replayed as a CUDA graph.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        other_lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        adaptive: bool = False,
        sparsity: float = 0.0,
    ) -> None:
        hidden_ids = {id(layer.weight) for layer in get_weight_layers(network)[:-1]}
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        hidden_weights = [parameter for parameter in parameters if id(parameter) in hidden_ids]
        other_parameters = [parameter for parameter in parameters if id(parameter) not in hidden_ids]
        groups: list[dict[str, Any]] = [
            {"params": hidden_weights, "lr": lr, "momentum": momentum, "weight_decay": weight_decay},
            {"params": other_parameters, "lr": other_lr, "weight_decay": 0.0},
        ]
        super().__init__(groups, betas=_ADAPTIVE_BETAS if adaptive else _DEFAULT_BETAS, foreach=True)
        self.adaptive = adaptive
        self.sparsity = sparsity
        self.orthogonalize: Callable[..., list[Tensor]] = _orthogonalize_matrices

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        group = self.param_groups[0]
        weights = [weight for weight in group["params"] if weight.grad is not None]
        with torch.no_grad(), use_full_precision(weights[0].device) if weights else nullcontext():
            directions = self.orthogonalize(*(self._update_momentum(weight, group).flatten(1) for weight in weights))
            for weight, direction in zip(weights, directions, strict=True):
                self._update_weight(weight, direction, group)
                weight.grad = None  # so that AdamW skips it
        super().step()
        return loss

    def _update_momentum(self, weight: Tensor, group: dict[str, Any]) -> Tensor:
        """Update the state of `weight`, and return its Nesterov direction. The state's keys are checkpoint keys."""
        state = self.state[weight]
        gradient = weight.grad
        assert gradient is not None
        if not state:
            state["step"] = torch.zeros(())  # AdamW loads no state without a step
            state["velocity"] = torch.zeros_like(weight)
            if self.adaptive:
                state["square"] = torch.zeros_like(weight)
        velocity = state["velocity"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(velocity, group["momentum"])
        if not self.adaptive:
            return direction
        # Orthogonalization removes any common factor, so the mean square needs no bias correction.
        mean_square = state["square"].lerp_(gradient.square(), 1 - group["betas"][1])
        return direction.div_(mean_square.sqrt().add_(1e-10))

    def _update_weight(self, weight: Tensor, direction: Tensor, group: dict[str, Any]) -> None:
        lr = group["lr"]
        fan_out, fan_in = direction.shape
        if group["weight_decay"]:
            weight.mul_(1 - lr * group["weight_decay"])
        weight.sub_(direction.reshape(weight.shape), alpha=lr * max(1.0, fan_out / fan_in) ** 0.5)
        if self.sparsity:
            weight.copy_(F.softshrink(weight, self.sparsity * lr / fan_in**0.5))
