"""Muon, against a direct statement of each of its options."""

import pytest
import torch
from torch import nn

from certlight.optimizers import Muon, orthogonalize_matrix

LR = 0.1


def run_muon(gradients, **options):
    """Return the (4, 16) hidden weight of a network that starts at 0, after one step for each of `gradients`."""
    network = nn.Sequential(nn.Linear(16, 4, bias=False), nn.Linear(4, 2)).double()
    optimizer = Muon(network, LR, LR, **options)
    weight = nn.init.zeros_(network[0].weight)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("shape", [(16, 100), (100, 16)])
def test_orthogonalize_matrix_approximates_the_polar_factor(shape):
    matrix = torch.randn(shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    in_singular_bases = left.T @ orthogonalize_matrix(matrix) @ right.T
    torch.testing.assert_close(in_singular_bases, torch.eye(16), atol=0.35, rtol=0)


def test_only_adaptive_muon_ignores_the_scale_of_each_gradient_entry():
    gradients = torch.randn(5, 4, 16).double()
    scaled_gradients = gradients * 10 ** torch.randn(4, 16).double()
    torch.testing.assert_close(run_muon(gradients, adaptive=True), run_muon(scaled_gradients, adaptive=True))
    assert not torch.allclose(run_muon(gradients), run_muon(scaled_gradients), atol=0.01)


def test_adaptive_muon_first_step_orthogonalizes_the_gradient_signs():
    gradients = torch.randn(1, 4, 16).double()
    torch.testing.assert_close(run_muon(gradients, adaptive=True), -LR * orthogonalize_matrix(gradients[0].sign()))


def test_adaptive_muon_keeps_weights_with_zero_gradients():
    assert not run_muon(torch.zeros(5, 4, 16).double(), adaptive=True).any()


def test_muon_sparsity_soft_thresholds_after_the_step():
    gradients = torch.randn(1, 4, 16).double()
    dense_weight = run_muon(gradients)
    sparse_weight = run_muon(gradients, sparsity=0.5)
    torch.testing.assert_close(sparse_weight, dense_weight.sign() * (dense_weight.abs() - 0.5 * LR / 4).relu())
    assert 0 < (sparse_weight == 0).sum() < sparse_weight.numel()
