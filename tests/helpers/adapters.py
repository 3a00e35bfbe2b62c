"""Modules that override `train()`."""

import torch
from torch import nn


class MergingAdapter(nn.Linear):
    """A frozen linear layer with a low-rank adapter that merges into the weight in evaluation mode."""

    def __init__(self, in_features, out_features, rank=4):
        super().__init__(in_features, out_features)
        self.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(rank, in_features) / in_features**0.5)
        self.up = nn.Parameter(torch.zeros(out_features, rank))
        self.is_merged = False
        self.switch_count = 0

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.is_merged = not mode
            self.switch_count += 1
        return super().train(mode)

    def forward(self, x):
        output = super().forward(x)
        return output if self.is_merged else output + x @ (self.up @ self.down).T


class AdapterNetwork(nn.Sequential):
    """An adapter behind a BatchNorm that `train()` keeps frozen."""

    def __init__(self, in_features=100, class_count=10):
        super().__init__(nn.Flatten(), nn.BatchNorm1d(in_features), MergingAdapter(in_features, class_count, rank=10))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self
