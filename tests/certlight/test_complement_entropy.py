"""The guided complement entropy loss."""

import math

import pytest
import torch

from certlight.errors import InputError
from certlight.losses.complement_entropy import ComplementEntropy


@pytest.mark.parametrize(
    ("form", "exponent", "divisor"), [("complement", 0, 1), ("guided", 0.2, 1), ("normalised", 0.2, math.log(4))]
)
def test_complement_entropy_matches_formula(form, exponent, divisor):
    logits = torch.randn(5, 5).double()
    y = torch.arange(5)
    probabilities = logits.softmax(1)
    label_probabilities = probabilities.diagonal()
    entropy = torch.special.entr(probabilities / (1 - label_probabilities[:, None])).fill_diagonal_(0).sum(1)
    expected = -(label_probabilities**exponent) * entropy / divisor
    torch.testing.assert_close(ComplementEntropy(form, 0.2)(logits, y), expected)


@pytest.mark.parametrize(("margin", "expected"), [(30.0, -1), (1000.0, -1), (-1000.0, 0)])
def test_complement_entropy_is_accurate_and_differentiable_at_large_margins(margin, expected):
    logits = torch.tensor([[margin, *[0.0] * 9]], requires_grad=True)
    loss = ComplementEntropy()(logits, torch.tensor([0]))
    assert loss.item() == pytest.approx(expected)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_complement_entropy_rejects_two_classes():
    with pytest.raises(InputError, match="no entropy; got 2"):
        ComplementEntropy()(torch.zeros(1, 2), torch.tensor([0]))


@pytest.mark.parametrize(("key", "value"), [("form", "unguided"), ("alpha", 0), ("alpha", math.nan)])
def test_complement_entropy_rejects_invalid_option(key, value):
    with pytest.raises(InputError, match=f"ComplementEntropy.{key} must be .*; got {value!r}"):
        ComplementEntropy(**{key: value})
