"""Winograd convolution on a CPU."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from certlight import Linf
from certlight.acceleration import winograd
from certlight.acceleration.memory_format import use_channels_last
from certlight.bounds import trace
from certlight.modules import IBPTraining
from certlight.networks import cnn


def compute_output_and_gradients(convolve, tensors, stride, padding):
    output = convolve(*tensors, stride, padding)
    return output, *torch.autograd.grad(output.sin().mean(0).sum(), tensors)


@settings(max_examples=12)
@given(st.sampled_from([(4, 4), (8, 20), (16, 16), (6, 8)]), st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 0)]))
def test_winograd_matches_direct_convolution_and_its_gradients(size, stride_and_padding):
    x = torch.randn(4096 // (size[0] * size[1]) + 3, 64, *size).to(memory_format=torch.channels_last)
    weight = torch.randn(72, 64, 3, 3) / 24
    bias = torch.randn(72)
    tensors = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    actual = compute_output_and_gradients(winograd.conv2d, tensors, *stride_and_padding)
    expected = compute_output_and_gradients(F.conv2d, tensors, *stride_and_padding)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_training_step_uses_winograd_for_clean_pass_and_both_bound_passes(monkeypatch):
    network = cnn((1, 16, 16), 3, [(64, 3, 1, 1)] * 2, [8])
    x = torch.rand(16, 1, 16, 16)
    y = torch.randint(3, (16,))
    use_channels_last(network)
    objective = IBPTraining(network, Linf(0.01))
    objective.graph = trace(network, x)
    convolution_spy = Mock(wraps=winograd._WinogradConvolution.apply)
    monkeypatch.setattr(winograd._WinogradConvolution, "apply", convolution_spy)
    direct_loss = objective.loss((x, y), **objective.get_schedule_tensors(1.0, x))["loss"].item()
    winograd_loss = objective.compute_step_metrics(1.0, (x, y))["loss"].item()
    assert winograd_loss == pytest.approx(direct_loss, rel=1e-4)
    assert convolution_spy.call_count == 3
