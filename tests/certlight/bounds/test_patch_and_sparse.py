"""Interval bounds under patch and sparse threats."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from certlight import Patch, Sparse, evaluate, margin_bounds
from certlight.attacks import PatchPGD, SparsePGD
from certlight.bounds import BoundPropagator, trace
from certlight.bounds.patch.propagation import compute_patch_margins
from certlight.bounds.sparse_ibp import SparsePropagator
from certlight.certifiers import IBP
from certlight.classifier import compute_margins, get_min_margin
from certlight.errors import InputError, UnsupportedNetwork
from certlight.networks import ARCHITECTURES, Normalize, Resize
from tests.helpers.networks import FunctionModule, add_head, problems, randomize_weights

patch_sizes = st.sampled_from([1, 2, (1, 4), (3, 2), 5])
# Each block has 3 input and 3 output channels.
LOCAL_BLOCKS = [
    lambda: nn.Conv2d(3, 3, 3, 2, 1),
    lambda: nn.Conv2d(3, 3, (2, 3), (1, 2), (0, 2), groups=3),
    lambda: nn.Conv2d(3, 3, 1, 2),
    lambda: nn.Conv2d(3, 3, 2, padding="same"),
    lambda: nn.Conv2d(3, 3, 2, padding=2, dilation=2),
    lambda: nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular"),
    lambda: nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)),
    lambda: nn.MaxPool2d(3, 2, 1),
    lambda: nn.MaxPool2d(2, ceil_mode=True),
    lambda: nn.AvgPool2d(2, 1, 1),
    lambda: nn.ConstantPad2d((2, 0, -1, 2), 0.3),
    lambda: FunctionModule(lambda x: x[:, :, 1:, :-1]),
    lambda: FunctionModule(lambda x: x * torch.arange(x.shape[3])),
    lambda: FunctionModule(lambda x, layer: x + layer(x), nn.Conv2d(3, 3, 3, padding=1)),
    lambda: FunctionModule(lambda x, layer: layer(torch.cat([x, -x], 1)), nn.Conv2d(6, 3, 1)),
    lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 3, padding=1)),
    lambda: Resize(7),
]


@st.composite
def local_bodies(draw):
    """Draw a sequence of blocks from `LOCAL_BLOCKS`, for images with 3 channels."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    layers = [Normalize([0.2, 0.4, 0.6], [0.5, 1, 2])]
    for build_block in draw(st.lists(st.sampled_from(LOCAL_BLOCKS), max_size=3)):
        layers += [build_block(), nn.ELU()]
    return nn.Sequential(*layers)


def bound_with_full_passes(network, x, y, patch):
    locations = torch.arange(math.prod(patch.count_locations(x))).expand(len(x), -1)
    return compute_patch_margins(BoundPropagator(trace(network, x), x), x, y, patch, locations)


def iterate_corners(x, pixel_sets):
    """Yield `x` with every assignment of 0 and 1 to the channels of each set of flat pixel indices."""
    for pixels in pixel_sets:
        for values in itertools.product([0.0, 1.0], repeat=len(pixels) * x.shape[1]):
            corner = x.flatten(2).clone()
            corner[:, :, list(pixels)] = x.new_tensor(values).view(x.shape[1], -1)
            yield corner.view_as(x)


def build_rank_one_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 1), nn.Linear(1, 2, bias=False))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=80)
@given(local_bodies(), patch_sizes)
@torch.no_grad()
def test_patch_bounds_equal_full_pass_per_location(body, size):
    network = nn.Sequential(add_head(body, (3, 11, 9), 5), nn.ReLU(), nn.Linear(5, 3)).double()
    problem = (network, torch.rand(3, 3, 11, 9).double(), torch.arange(3), Patch(size))
    torch.testing.assert_close(margin_bounds(*problem), bound_with_full_passes(*problem))


@settings(max_examples=25)
@given(problems(), patch_sizes)
def test_patch_bounds_are_sound_for_random_networks(problem, size):
    network, _, y = problem
    with torch.no_grad():
        bounds = margin_bounds(*problem, Patch(size))
    torch.testing.assert_close(bounds, bound_with_full_passes(*problem, Patch(size)))
    x_adv = PatchPGD(3, places=3, restarts=1)(*problem, Patch(size))
    assert (bounds <= compute_margins(network(x_adv), y) + 1e-10).all()


def test_patch_bound_gradient_equals_gradient_over_all_locations():
    network = randomize_weights(ARCHITECTURES["cnn"]((1, 6, 6), 4, [(2, 3, 1, 1)], [5])).double()
    problem = (network, torch.rand(3, 1, 6, 6).double(), torch.arange(3), Patch(2))
    actual = torch.autograd.grad(margin_bounds(*problem).sum(), network.parameters())
    expected = torch.autograd.grad(bound_with_full_passes(*problem).sum(), network.parameters())
    torch.testing.assert_close(actual, expected)


def test_patch_bounds_are_exact_for_linear_network_including_borders():
    network = nn.Sequential(nn.Flatten(), nn.Linear(12, 3)).double()
    x = torch.rand(4, 1, 3, 4).double()
    y = torch.arange(4) % 3
    pixel_sets = [
        [4 * (top + row) + left + column for row in (0, 1) for column in (0, 1)]
        for top in range(2)
        for left in range(3)
    ]
    expected = torch.stack([compute_margins(network(corner), y) for corner in iterate_corners(x, pixel_sets)]).amin(0)
    torch.testing.assert_close(margin_bounds(network, x, y, Patch(2)), expected)


@pytest.mark.parametrize("pixel_count", [0, 1, 2])
@pytest.mark.parametrize(
    "build_layers", [lambda: [nn.Flatten(), nn.Linear(12, 4)], lambda: [nn.Conv2d(2, 2, 2, (1, 2), 1), nn.Flatten()]]
)
def test_sparse_bounds_are_exact_for_first_layer(pixel_count, build_layers):
    network = nn.Sequential(Normalize([0.3, 0.5], [0.5, -2]), *build_layers()).double()
    x = torch.rand(3, 2, 2, 3).double()
    pixel_sets = itertools.combinations(range(6), pixel_count)
    outputs = torch.stack([network(corner) for corner in iterate_corners(x, pixel_sets)])
    graph = trace(network, x)
    layers = SparsePropagator(graph, Sparse(pixel_count))
    lower, upper = layers.propagate_bounds(BoundPropagator(graph, x), x, per_pixel=True).ends()
    loose_lower, loose_upper = layers.propagate_bounds(BoundPropagator(graph, x), x, per_pixel=False).ends()
    torch.testing.assert_close((lower, upper), (outputs.amin(0), outputs.amax(0)))
    assert (loose_lower <= lower + 1e-12).all()
    assert (loose_upper >= upper - 1e-12).all()


@given(problems(), st.sampled_from([1, 3, 100]))
def test_sparse_bounds_are_below_attacked_margins(problem, pixel_count):
    network, _, y = problem
    x_adv = SparsePGD(5, targets=2)(*problem, Sparse(pixel_count))
    assert (margin_bounds(*problem, Sparse(pixel_count)) <= compute_margins(network(x_adv), y) + 1e-10).all()


def test_sparse_certifier_tries_loose_bound_first_with_unchanged_verdicts():
    torch.manual_seed(0)
    network = build_rank_one_network()
    x = torch.rand(400, 1, 8, 8)
    with torch.no_grad():
        network[2].weight.copy_(torch.tensor([[1.0], [-1.0]]))
        y = network(x).argmax(1)
        tight_bounds = get_min_margin(margin_bounds(network, x, y, Sparse(1)), y)
        bounds = IBP()(network, x, y, Sparse(1))
    assert torch.equal(bounds > 0, tight_bounds > 0)
    assert (bounds <= tight_bounds + 1e-6).all()
    is_tight = (bounds - tight_bounds).abs() < 1e-6
    assert (is_tight & (bounds > 0)).any()
    assert not is_tight.all()


@pytest.mark.parametrize("threat", [Patch(2), Sparse(2)])
def test_attacked_accuracy_is_close_to_certified_accuracy_for_linear_network(threat):
    network = build_rank_one_network()
    x = torch.rand(200, 1, 8, 8)
    y = network(x).argmax(1)
    result = evaluate(network, [(x, y)], threat)
    is_robust = get_min_margin(margin_bounds(network, x, y, threat), y) > 0
    assert [verdict == "certified" for verdict in result.verdicts] == is_robust.tolist()
    assert 0.05 < result.certified < 0.92
    assert result.certified <= result.attacked <= result.certified + 0.03


def test_margin_bounds_rejects_patch_larger_than_image():
    network = nn.Sequential(nn.Flatten(), nn.Linear(15, 2))
    with pytest.raises(InputError, match="larger than the image"):
        margin_bounds(network, torch.rand(1, 1, 3, 5), torch.tensor([0]), Patch(4))


def test_sparse_bounds_reject_resizing_before_first_layer():
    network = nn.Sequential(Resize(4), nn.Flatten(), nn.Linear(16, 2))
    with pytest.raises(UnsupportedNetwork, match="Resize"):
        margin_bounds(network, torch.rand(1, 1, 3, 5), torch.tensor([0]), Sparse(1))


@pytest.mark.parametrize("size", [0, 2.5, [1, 2, 3], "5", True])
def test_patch_rejects_invalid_size(size):
    with pytest.raises(InputError, match="size"):
        Patch(size)


@pytest.mark.parametrize(
    ("size", "positions", "value", "expected"),
    [
        ((2, 3), [0, 7], 1, True),
        ((2, 3), [0, 3], 1, False),
        ((2, 3), [0, 10], 1, False),
        ((2, 3), [4, 5], 1, False),
        (1, [0], 0, True),
        (1, [0], 2, False),
    ],
)
def test_patch_contains_only_valid_changes_inside_one_rectangle(size, positions, value, expected):
    x = torch.zeros(1, 2, 5, 5)
    candidate = x.flatten(2).index_fill(2, torch.tensor(positions), value).view_as(x)
    assert bool(Patch(size).contains(x, candidate)) == expected


@pytest.mark.parametrize("threat", [Patch(1), Sparse(1)])
@pytest.mark.parametrize(
    "mask_gradient", [torch.Tensor.detach, lambda x: (x * 1000).round() / 1000], ids=["detached", "rounded"]
)
def test_evaluate_warns_of_masked_gradients_and_keeps_attacked_accuracy(threat, mask_gradient):
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    x = torch.rand(12, 1, 4, 4)
    network[1].bias.data += torch.tensor([0.3, 0]) - network(x).mean(0)
    batches = [(x, network(x).argmax(1))]
    with pytest.warns(match="gradient is zero"):
        masked_result = evaluate(nn.Sequential(FunctionModule(mask_gradient), network), batches, threat, certifiers=[])
    assert masked_result.attacked == evaluate(network, batches, threat).attacked
    assert masked_result.attacked < 1


def test_sparse_bounds_accept_convolution_options_of_length_one():
    convolution = nn.Conv2d(1, 2, 2, stride=2, padding=1, dilation=2)
    network = nn.Sequential(convolution, nn.Flatten())
    x = torch.rand(1, 1, 4, 4)
    expected = margin_bounds(network, x, torch.tensor([0]), Sparse(1))
    convolution.stride = [2]
    convolution.padding = [1]
    convolution.dilation = [2]
    torch.testing.assert_close(margin_bounds(network, x, torch.tensor([0]), Sparse(1)), expected)
