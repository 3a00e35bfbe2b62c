"""The `optimizer` section of a config: the optimizer and its learning rate schedule."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, get_args

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from certlight.optimizers import Muon
from certlight.utils.validation import validate_choice, validate_fraction, validate_non_negative, validate_positive

OptimizerName = Literal["adam", "adamw", "radam", "sgd", "muon"]
ScheduleName = Literal["constant", "linear", "cosine", "step"]

_ADAM_BETA2 = 0.999


@dataclass
class OptimizerSettings:
    """The optimizer. Times are fractions of the whole run, so a schedule keeps its shape at any number of epochs.

    Args:
        name: The optimizer. muon uses Muon for the hidden weights and Adam for the other parameters.
        lr: The peak learning rate.
        other_lr: For muon, Adam's peak learning rate, for the last layer, biases and normalization. By default `lr`.
        momentum: The momentum of SGD and Muon, and Adam's first beta.
        weight_decay: The weight decay, as each optimizer defines it.
        schedule: How the learning rate decays: linearly or along a half cosine to 0, or by `gamma` at each milestone.
        warmup: The fraction of the run over which the learning rate increases from 0.
        decay_start: For linear and cosine, the fraction of the run after which the decay starts.
        milestones: For step, the fractions of the run at which the learning rate is multiplied by `gamma`.
        gamma: For step, the decay factor.
        l1: The weight of a penalty on the L1 norm of the dense and convolutional weights.
        average: Average the weights over this final fraction of the run (SWA). The average becomes best.ckpt.
        population_statistics: Before each validation, compute BatchNorm's statistics on all the training data.
        adaptive: For muon, scale each entry of the momentum as Adam does, before it is orthogonalized.
        sparsity: For muon, soft-threshold the hidden weights after each step, by this fraction of a typical update.
    """

    name: OptimizerName = "adam"
    lr: float = 1e-3
    other_lr: float | None = None
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: ScheduleName = "linear"
    warmup: float = 0.0
    decay_start: float = 0.4
    milestones: list[float] = field(default_factory=lambda: [5 / 7, 6 / 7])
    gamma: float = 0.2
    l1: float = 0.0
    average: float = 0.0
    population_statistics: bool = False
    adaptive: bool = False
    sparsity: float = 0.0

    def __post_init__(self) -> None:
        validate_choice("optimizer.name", self.name, get_args(OptimizerName))
        validate_positive("optimizer.lr", self.lr)
        if self.other_lr is not None:
            validate_positive("optimizer.other_lr", self.other_lr)
        validate_fraction("optimizer.momentum", self.momentum, allow_one=False)
        validate_non_negative("optimizer.weight_decay", self.weight_decay)
        validate_choice("optimizer.schedule", self.schedule, get_args(ScheduleName))
        validate_fraction("optimizer.warmup", self.warmup, allow_one=False)
        validate_fraction("optimizer.decay_start", self.decay_start, allow_one=False)
        for index, milestone in enumerate(self.milestones):
            validate_fraction(f"optimizer.milestones[{index}]", milestone, allow_one=False)
        validate_positive("optimizer.gamma", self.gamma)
        validate_non_negative("optimizer.l1", self.l1)
        validate_fraction("optimizer.average", self.average)
        validate_fraction("optimizer.sparsity", self.sparsity, allow_one=False)

    def build_optimizer(self, network: nn.Module, fused: bool = True) -> torch.optim.Optimizer:
        """Return the optimizer of the trainable parameters of `network`. `fused` selects Adam's fused kernel."""
        if self.name == "muon":
            other_lr = self.other_lr or self.lr
            return Muon(network, self.lr, other_lr, self.momentum, self.weight_decay, self.adaptive, self.sparsity)
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if self.name == "sgd":
            return torch.optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay)
        betas = (self.momentum, _ADAM_BETA2)
        if self.name == "radam":
            return torch.optim.RAdam(parameters, self.lr, betas, weight_decay=self.weight_decay)
        optimizer_class = torch.optim.Adam if self.name == "adam" else torch.optim.AdamW
        return optimizer_class(parameters, self.lr, betas, weight_decay=self.weight_decay, fused=fused)

    def get_lr_factor(self, step: int, total_steps: int) -> float:
        """Return the fraction of the peak learning rate at the zero-based `step` of `total_steps`."""
        warmup_factor = min(1.0, (step + 1) / (self.warmup * total_steps)) if self.warmup else 1.0
        return warmup_factor * self._get_decay_factor(step / total_steps)

    def _get_decay_factor(self, progress: float) -> float:
        if self.schedule == "constant":
            return 1.0
        if self.schedule == "step":
            return self.gamma ** sum(progress >= milestone for milestone in self.milestones)
        decay_progress = max(0.0, progress - self.decay_start) / (1 - self.decay_start)
        if self.schedule == "linear":
            return 1 - decay_progress
        return (1 + math.cos(math.pi * decay_progress)) / 2


class RunFractionLR(LambdaLR):
    """The learning rate schedule of `settings`, scaled to a run of `total_steps`. Step it after each optimizer step."""

    def __init__(self, optimizer: torch.optim.Optimizer, settings: OptimizerSettings, total_steps: int) -> None:
        super().__init__(optimizer, partial(settings.get_lr_factor, total_steps=total_steps))

    def set_step(self, step: int) -> None:
        """Set the learning rates to those of the zero-based `step`.

        A resumed run needs this if its length has changed, or if its checkpoint has no scheduler state, as those of
        certlight 0.3 do not.
        """
        self.last_epoch = step
        for group, peak_lr, get_factor in zip(self.optimizer.param_groups, self.base_lrs, self.lr_lambdas, strict=True):
            group["lr"] = peak_lr * get_factor(step)
