"""BatchNorm on moments that the passes of a training step share, against torch's own BatchNorm."""

import copy

import torch

from certlight.bounds import propagate, trace
from certlight.networks import cnn
from certlight.utils.batch_norm import BatchStatistics


def compute_gradients(output, network):
    return torch.autograd.grad(output.sin().sum(), list(network.parameters()))


def test_recording_equals_torch_batch_norm():
    network = cnn((1, 8, 8), 3).double()
    reference_network = copy.deepcopy(network)
    x = torch.rand(6, 1, 8, 8).double()
    with BatchStatistics().record_moments():
        logits = network(x)
    expected = reference_network(x)
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())
    torch.testing.assert_close(compute_gradients(logits, network), compute_gradients(expected, reference_network))


def test_reusing_applies_clean_moments_without_updating_running_statistics():
    network = cnn((1, 8, 8), 3).double()
    x = torch.rand(6, 1, 8, 8).double()
    statistics = BatchStatistics()
    with statistics.record_moments():
        logits = network(x)
    state = copy.deepcopy(network.state_dict())
    with statistics.reuse_moments(network):
        torch.testing.assert_close(network(x[:2]), logits[:2])
    torch.testing.assert_close(network.state_dict(), state)


def test_propagate_shares_clean_moments_and_their_gradients():
    network = cnn((1, 8, 8), 3).double()
    reference_network = copy.deepcopy(network)
    x = torch.rand(6, 1, 8, 8).double()
    graph = trace(network, x)
    statistics = BatchStatistics()
    with statistics.record_moments():
        logits = network(x)
    center, _ = propagate(graph, x, x, statistics).to_center_radius()
    torch.testing.assert_close(center, logits)
    expected_gradients = compute_gradients(reference_network(x), reference_network)
    torch.testing.assert_close(compute_gradients(center, network), expected_gradients)
