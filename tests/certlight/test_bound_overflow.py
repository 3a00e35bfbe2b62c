"""The note that explains a margin of -inf."""

import math

import torch
from torch import nn

from certlight import Linf, Patch, evaluate


def test_evaluate_notes_an_overflow_in_any_batch():
    """Each layer cancels its two equal inputs, but multiplies the width of their intervals by 2e6."""
    layers = [nn.Linear(2, 2, bias=False) for _ in range(8)]
    for layer in layers:
        layer.weight.data = 2.0**20 * torch.tensor([[1.0, -1.0], [1.0, -1.0]])
    network = nn.Sequential(*layers, nn.Linear(2, 2))
    x = torch.full((1, 2), 0.5)
    y = network(x).argmax(1)
    result = evaluate(network, [(x, 1 - y), (x, y)], Linf(0.1), attacks=[], certifiers=["ibp"])
    assert result.margins[1] == -math.inf
    (note,) = result.notes
    assert "The bounds of ibp overflowed float32" in note


def test_evaluate_notes_no_overflow_for_an_abandoned_patch_search():
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2 * 14 * 14, 3))
    network[0].weight.data *= 100
    x = torch.rand(4, 1, 16, 16)
    result = evaluate(network, (x, network(x).argmax(1)), Patch(8), attacks=[], certifiers=["ibp"])
    assert result.margins.isneginf().any()
    assert result.notes == []
