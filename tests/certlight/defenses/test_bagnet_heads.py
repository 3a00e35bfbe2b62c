"""BagNets, the region that a patch affects, and the robust aggregation heads."""

import itertools
import math
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from certlight import Patch, evaluate
from certlight.certifiers import DefenseCertificate
from certlight.defenses import BagCert, ClippedBagNet, PatchGuard
from certlight.defenses.affected_region import extract_local_logits, trace_affected_region
from certlight.errors import InputError, UnsupportedNetwork
from certlight.networks import bagnet9, bagnet17, bagnet33, small_bagnet
from tests.certlight.bounds.test_patch_and_sparse import local_bodies, patch_sizes
from tests.helpers.networks import FunctionModule


def build_pixelwise_network():
    """Build a network whose local logits are the pixels, centered and scaled by 100."""
    return FunctionModule(lambda x: (x - 0.5) * 100.0)


def compute_exact_robustness(defense, x, y, patch):
    """Return the (locations,) mask of whether `y` is predicted for every patch whose values are all 0 or 1."""
    value_count = x.shape[1] * math.prod(patch.dimensions)
    contents = torch.tensor(list(itertools.product([0.0, 1.0], repeat=value_count))).to(x)
    masks = patch.build_mask(x, torch.arange(math.prod(patch.count_locations(x)))).expand(-1, x.shape[1], -1, -1)
    copies = x.expand(len(contents), -1, -1, -1)
    return torch.stack([(defense.predict(copies.masked_scatter(mask, contents)) == y).all() for mask in masks])


@settings(max_examples=60)
@given(
    st.sampled_from([ClippedBagNet, BagCert, PatchGuard]), st.sampled_from([1, (1, 2), (2, 1)]), st.integers(0, 2**31)
)
def test_location_margins_agree_with_brute_force(head_class, size, seed):
    torch.manual_seed(seed)
    patch = Patch(size)
    defense = head_class(build_pixelwise_network(), **head_class.complete_arguments({}, patch))
    x = 0.5 + 0.03 * torch.randn(1, 3, 3, 4).double()
    y = torch.tensor([seed % 3])
    x[0, y] += 0.03
    is_certified = defense.compute_location_margins(x, y, patch)[0] > 0
    is_robust = compute_exact_robustness(defense, x, y, patch)
    assert not (is_certified & ~is_robust).any()
    if head_class is not PatchGuard:  # whose certificate is not tight
        assert torch.equal(is_certified, is_robust)


@given(st.integers(0, 2**31))
def test_patchguard_margins_match_definition(seed):
    torch.manual_seed(seed)
    local_logits = torch.randn(1, 3, 4, 5).double()
    defense = PatchGuard(FunctionModule(lambda x: x), (2, 3))
    windows = [(..., slice(top, top + 2), slice(left, left + 3)) for top in range(3) for left in range(3)]
    expected = []
    for patch_window in windows:
        evidence = local_logits[0].relu()
        evidence[patch_window] = 0
        min_label_score = evidence[1].sum() - max(evidence[1][window].sum() for window in windows)
        expected.append(min_label_score - evidence[[0, 2]].sum((1, 2)).max())
    margins = defense.compute_location_margins(local_logits, torch.tensor([1]), Patch((2, 3)))[0]
    torch.testing.assert_close(margins, torch.stack(expected), atol=2e-3, rtol=0)
    assert (margins < torch.stack(expected)).all()


def test_clipped_certificate_considers_classes_below_runner_up():
    evidence = torch.tensor([[0.9] * 10, [0.0] * 10, [-0.9] * 3 + [0.3] * 7])
    x = (evidence.atanh() / 100 + 0.5).view(1, 3, 1, 10)
    y = torch.tensor([0])
    defense = ClippedBagNet(build_pixelwise_network(), shift=0.0)
    assert defense(x)[0].argsort().tolist() == [2, 1, 0]
    assert defense.compute_location_margins(x, y, Patch((1, 3)))[0, 0].item() == pytest.approx(3.3 - 5.1, abs=0.01)
    assert not compute_exact_robustness(defense, x, y, Patch((1, 3)))[0]


def measure_affected_mask(network, x, patch, location):
    """Return the (height, width) mask of the local logits with a nonzero derivative in the pixels under the patch."""
    direction = patch.build_mask(x, torch.tensor([location])) * (1 + torch.rand_like(x))
    _, derivative = torch.autograd.functional.jvp(partial(extract_local_logits, network), x, direction)
    return derivative[0].ne(0).any(0)


def trace_affected_mask(network, x, patch, location):
    """Return the (height, width) mask of the local logits that the traced region assigns to the patch."""
    rows, columns = trace_affected_region(network, x, patch)
    top, left = divmod(location, patch.count_locations(x)[1])
    return (rows.masks[rows.mask_indices[top], :, None] * columns.masks[columns.mask_indices[left]]).bool()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(local_bodies(), patch_sizes, st.integers(0, 1000))
def test_affected_region_contains_every_nonzero_derivative(body, size, location):
    network = body.double().eval()
    x = torch.rand(1, 3, 11, 9).double()
    patch = Patch(size)
    location %= math.prod(patch.count_locations(x))
    try:
        traced_mask = trace_affected_mask(network, x, patch, location)
    except UnsupportedNetwork as error:
        assert "`pad`" in str(error) or "`mul`" in str(error)
    else:
        assert not (measure_affected_mask(network, x, patch, location) & ~traced_mask).any()


@pytest.mark.parametrize(
    ("build_network", "receptive_field", "stride"),
    [
        (bagnet9, 9, 8),
        (bagnet17, 17, 8),
        (bagnet33, 33, 8),
        (small_bagnet, 9, 2),
        (lambda input_shape, classes: small_bagnet(input_shape, classes, 7, stride=1), 7, 1),
    ],
)
def test_bagnet_has_stated_receptive_field(build_network, receptive_field, stride):
    x = torch.rand(1, 3, receptive_field + 32, receptive_field + 32)
    patch = Patch(3)
    network = build_network(x.shape[1:], 4).eval()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.constant_(layer.bias, 0.5)  # so that every path has active ReLUs
    location = 16 * patch.count_locations(x)[1] + 7
    expected_size = math.ceil((3 + receptive_field - 1) / stride)
    traced_mask = trace_affected_mask(network, x, patch, location)
    assert torch.equal(traced_mask, measure_affected_mask(network, x, patch, location))
    assert trace_affected_region(network, x, patch).max_size == (expected_size, expected_size)
    assert network.train()(x).shape == (1, 4)


def test_affected_region_grows_under_bilinear_resizing():
    network = FunctionModule(lambda x: F.interpolate(x, 192, mode="bilinear"))
    assert trace_affected_region(network, torch.rand(1, 3, 32, 32), Patch(5)).max_size == (36, 36)


def test_affected_region_rejects_bicubic_resizing():
    network = FunctionModule(lambda x: F.interpolate(x, 192, mode="bicubic"))
    with pytest.raises(UnsupportedNetwork, match="bicubic"):
        trace_affected_region(network, torch.rand(1, 3, 32, 32), Patch(5))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.GroupNorm(1, 3), "GroupNorm"),
        (nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular"), "Conv2d.*not known to be local"),
        (FunctionModule(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()), "`mean`.*not known to be local"),
        (nn.BatchNorm2d(3, track_running_stats=False), "batch statistics"),
    ],
)
def test_certificate_rejects_non_local_backbone(layer, message):
    batch = (torch.rand(2, 3, 8, 8), torch.tensor([0, 1]))
    with pytest.raises(UnsupportedNetwork, match=message):
        evaluate(BagCert(nn.Sequential(layer)), [batch], Patch(2), certifiers=[DefenseCertificate()])


def test_head_rejects_network_without_local_logits():
    with pytest.raises(InputError, match=r"local evidence.*got \(2, 1000\)"):
        BagCert(timm.create_model("resnet10t"))(torch.rand(2, 3, 32, 32))


def test_patchguard_rejects_patch_larger_than_window():
    with pytest.raises(UnsupportedNetwork, match=r"covers 2x2 positions, but Patch\(3x3\) affects 3x3"):
        PatchGuard(build_pixelwise_network(), 2).build_certifier(Patch(3), torch.rand(2, 3, 32, 32))


def test_patchguard_prediction_is_exact_despite_large_patch_evidence():
    network = FunctionModule(lambda x: torch.tensor([0.5, 1])[:, None, None] + 1e9 * (x - 0.5).relu())
    assert (PatchGuard(network, 1).predict(torch.eye(16).view(16, 1, 4, 4)) == 1).all()
