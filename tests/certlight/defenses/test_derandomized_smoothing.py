"""De-randomized smoothing: its ablations, vote tables and token dropping."""

import gzip
import itertools
import math

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.helpers.reference_models import column_smoothing_mnist
from certlight import Linf, Patch, Sparse, evaluate
from certlight.certifiers import PerLocationVoteCertifier
from certlight.defenses import DerandomizedSmoothing
from certlight.defenses.vote_table import VoteTable
from certlight.errors import InputError, UnsupportedNetwork
from tests.helpers.networks import SHARED_DIRECTORY, load_reference_network

TOKEN_DROPPING_OPTIONS = {"encoding": "zeros", "threshold": None, "drop_tokens": True}


def build_ablations(image_size, **options):
    return DerandomizedSmoothing(nn.Identity(), **options).build_ablations(torch.empty(1, 1, *image_size))


def build_vote_table(votes, ablations):
    """Build the table of one image from its exact (ablations, classes) `votes`."""
    return VoteTable(votes[None], votes[None], ablations)


def is_vote_robust(votes, label, is_affected):
    """Return whether `label` still wins when the affected ablations all vote for any one other class."""
    class_count = votes.shape[1]
    for other_class in set(range(class_count)) - {label}:
        attacked_votes = votes.clone()
        attacked_votes[is_affected] = torch.arange(class_count) == other_class
        if attacked_votes.sum(0).argmax() != label:
            return False
    return True


@given(
    st.sampled_from(["columns", "rows", "blocks"]), st.integers(1, 3), st.integers(1, 4), st.integers(0, 2), st.data()
)
def test_vote_table_margins_agree_with_brute_force(ablation, width, stride, label, data):
    torch.manual_seed(data.draw(st.integers(0, 2**31)))
    patch = Patch(data.draw(st.sampled_from([1, (1, 2), (3, 1)])))
    x = torch.empty(1, 1, 9, 11)
    y = torch.tensor([label])
    ablations = build_ablations((9, 11), ablation=ablation, width=width, stride=stride)
    vote_probabilities = torch.full((3,), 0.2).index_fill(0, y, 0.85)
    votes = torch.rand(len(ablations), 3) < vote_probabilities
    vote_table = build_vote_table(votes, ablations)
    ablation_masks = ablations.get_masks(torch.arange(len(ablations)))
    patch_masks = patch.build_mask(x, torch.arange(math.prod(patch.count_locations(x))))
    expected = [is_vote_robust(votes, label, (ablation_masks & mask).flatten(1).any(1)) for mask in patch_masks]
    location_margins = vote_table.compute_location_margins(y, patch)[0]
    assert (location_margins > 0).tolist() == expected
    assert vote_table.compute_margins(y, patch) <= location_margins.min()
    if vote_table.compute_margins(y, Sparse(2)) > 0:
        ablations_by_pixel = ablation_masks.flatten(1).T.unique(dim=0)
        for first, second in itertools.combinations(ablations_by_pixel, 2):
            assert is_vote_robust(votes, label, first | second)


@pytest.mark.parametrize(
    ("size", "stride", "expected"), [(32, 10, 6), (32, 5, 11), (39, 10, 7), (32, 1, 50), (32, 8, 7)]
)
def test_count_max_affected_includes_wraparound(size, stride, expected):
    assert build_ablations((224, 224), width=19, stride=stride).count_max_affected(Patch(size)) == expected


def test_count_max_affected_rejects_other_threats():
    with pytest.raises(UnsupportedNetwork, match="only Patch and Sparse"):
        build_ablations((8, 8)).count_max_affected(Linf(0.1))


@pytest.mark.parametrize(
    ("vote_counts", "label", "is_certified"), [([4, 16, 4], 1, False), ([3, 16, 4], 1, True), ([16, 4, 4], 0, True)]
)
def test_vote_table_resolves_ties_toward_lowest_class(vote_counts, label, is_certified):
    votes = torch.arange(28)[:, None] < torch.tensor(vote_counts)
    vote_table = build_vote_table(votes, build_ablations((28, 28)))
    assert (vote_table.compute_margins(torch.tensor([label]), Patch(5)) > 0) == is_certified


@pytest.mark.parametrize(("margin", "expected_certified"), [(1e-6, 0), (1e-2, 1)])
def test_certificate_excludes_votes_within_rounding_tolerance(margin, expected_certified):
    network = nn.Sequential(nn.Flatten(), nn.Linear(80, 2))
    nn.init.zeros_(network[1].weight)
    network[1].bias.data = torch.tensor([margin, 0])
    batch = (torch.rand(1, 1, 2, 20), torch.tensor([0]))
    result = evaluate(DerandomizedSmoothing(network, threshold=None), [batch], Patch(1), attacks=[])
    assert result.clean == 1
    assert result.certified == expected_certified


def read_mnist_test_batch(sample_count):
    def read_bytes(pattern):
        contents = gzip.decompress(next((SHARED_DIRECTORY / "data").rglob(pattern)).read_bytes())
        return torch.frombuffer(bytearray(contents), dtype=torch.uint8)

    # IDX headers take 16 bytes for images and 8 for labels.
    images = read_bytes("t10k-images*")[16:].view(-1, 1, 28, 28)
    labels = read_bytes("t10k-labels*")[8:]
    return images[:sample_count] / 255, labels[:sample_count]


@pytest.mark.parametrize(
    ("options", "size", "correct_count", "certified_count"),
    [({}, 5, 123, 52), ({"ablation": "blocks", "width": 5}, 1, 30, 12)],
)
def test_smoothing_reproduces_reference_counts(options, size, correct_count, certified_count):
    defense = DerandomizedSmoothing(load_reference_network(column_smoothing_mnist), **options)
    batch = read_mnist_test_batch(128)
    result = evaluate(defense, [batch], Patch(size), attacks=[], audit=0)
    assert 128 * result.clean == correct_count
    assert 128 * result.certified == certified_count
    if not options:
        result = evaluate(defense, [batch], Patch(size), attacks=[], certifiers=[PerLocationVoteCertifier()])
        assert 128 * result.certified > certified_count


@pytest.fixture
def transformer():
    return timm.create_model("vit_tiny_patch16_224", img_size=16, patch_size=4, depth=1, num_classes=3).eval()


def test_drop_tokens_keeps_only_visible_tokens(transformer):
    token_counts = []
    transformer.blocks.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    defense = DerandomizedSmoothing(transformer, width=2, **TOKEN_DROPPING_OPTIONS)
    defense.compute_ablation_logits(torch.rand(2, 3, 16, 16))
    assert token_counts[-16:] == [5, 5, 5, 9] * 4


def test_drop_tokens_preserves_logits_of_whole_image(transformer):
    x = torch.rand(2, 3, 16, 16)
    defense = DerandomizedSmoothing(transformer, width=16, stride=16, **TOKEN_DROPPING_OPTIONS)
    torch.testing.assert_close(defense.compute_ablation_logits(x)[:, 0], transformer(x))


def test_drop_tokens_rejects_other_networks():
    with pytest.raises(InputError, match="VisionTransformer"):
        DerandomizedSmoothing(nn.Flatten(), **TOKEN_DROPPING_OPTIONS)(torch.rand(2, 3, 16, 16))
