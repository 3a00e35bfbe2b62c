"""PatchCleanser's mask set, prediction and certificates."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from certlight import Patch
from certlight.defenses import PatchCleanser
from certlight.errors import UnsupportedNetwork


@given(st.integers(4, 30), st.integers(4, 30), st.integers(1, 4), st.integers(1, 4), st.integers(1, 7))
def test_mask_set_covers_every_patch_location(height, width, patch_height, patch_width, masks_per_axis):
    x = torch.empty(1, 1, height, width)
    patch = Patch((patch_height, patch_width))
    masks = PatchCleanser(nn.Identity(), (patch_height, patch_width), masks_per_axis).build_mask_set(x)
    patch_masks = patch.build_mask(x, torch.arange(math.prod(patch.count_locations(x))))
    is_covered = (masks[:, 0] | ~patch_masks).flatten(2).all(2)
    assert is_covered.any(1).all()
    assert len(masks) <= masks_per_axis**2


def test_mask_set_matches_paper_on_imagenet():
    masks = PatchCleanser(nn.Identity(), 32).build_mask_set(torch.empty(1, 3, 224, 224))
    assert masks.sum((1, 2, 3)).tolist() == [64 * 64] * 36


@settings(max_examples=15)
@given(st.integers(0, 2**31))
@torch.no_grad()
def test_double_masking_matches_definition_and_brute_force(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Flatten(), nn.Linear(30, 3)).double()
    defense = PatchCleanser(network, 1, masks=3)
    x = torch.rand(12, 1, 5, 6).double()
    masks = defense.build_mask_set(x)
    labels = defense.predict(x)
    is_certified = defense.build_certifier(Patch(1), x)(x, labels) > 0
    is_location_certified = defense.compute_location_margins(x, labels, Patch(1)) > 0
    patch_masks = torch.eye(30).bool().view(30, 1, 5, 6)
    for index, (image, label) in enumerate(zip(x, labels, strict=True)):
        pair_labels = torch.stack([network(image.masked_fill(masks | mask, 0.5)).argmax(1) for mask in masks])
        majority_label = pair_labels.diag().bincount().argmax()
        unanimous_minority_labels = [
            row[0] for row in pair_labels if (row == row[0]).all() and row[0] != majority_label
        ]
        assert label == [*unanimous_minority_labels, majority_label][0]
        assert is_certified[index] == (pair_labels == label).all()
        for patch_value in (-50.0, 50.0):  # far outside the valid range, which the certificate does not rely on
            x_adv = image.expand(30, -1, -1, -1).masked_fill(patch_masks, patch_value)
            assert (defense.predict(x_adv) == label)[is_location_certified[index] | is_certified[index]].all()


def test_certificate_rejects_patch_larger_than_masks():
    with pytest.raises(UnsupportedNetwork, match="do not cover Patch"):
        PatchCleanser(nn.Identity(), 2).build_certifier(Patch(3), torch.rand(1, 1, 28, 28))
