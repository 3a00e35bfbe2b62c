"""Networks whose output is not a plain tensor of logits."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from certlight import Linf, evaluate, margin_bounds
from certlight.attacks import PGD
from certlight.classifier import Classifier
from certlight.errors import InputError

WRAPPERS = {
    "attribute": lambda z: SimpleNamespace(logits=torch.cat([0 * z, z], 1)),
    "mapping": lambda z: {"features": z, "logits": torch.cat([0 * z, z], 1)},
    "tuple": lambda z: (torch.cat([0 * z, z], 1), z),
    "binary_column": lambda z: z,
    "binary_vector": lambda z: z[:, 0],
    "binary_squeezed": lambda z: z.squeeze(),
    "binary_in_tuple": lambda z: (z, None),
}
for_each_output = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


class WrappedOutput(nn.Module):
    """Computes one binary logit, which `wrap` turns into the output."""

    def __init__(self, wrap):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1, bias=False))
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(self.body(x))


def build_reference():
    return WrappedOutput(lambda z: torch.cat([0 * z, z], 1))


@for_each_output
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_classifier_returns_two_logits(wrap, batch_size):
    x = torch.rand(batch_size, 4)
    torch.testing.assert_close(Classifier(WrappedOutput(wrap))(x), build_reference()(x))


@for_each_output
@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_margin_bounds_equal_those_of_plain_logits(wrap, method):
    x = torch.rand(6, 4)
    y = torch.arange(6) % 2
    expected = margin_bounds(build_reference(), x, y, Linf(0.05), method)
    torch.testing.assert_close(margin_bounds(WrappedOutput(wrap), x, y, Linf(0.05), method), expected)


@for_each_output
def test_evaluate_equals_that_of_plain_logits(wrap):
    x = torch.rand(12, 4)
    batches = [(x, build_reference()(x).argmax(1))]
    expected = evaluate(build_reference(), batches, Linf(0.2), attacks=[PGD(steps=10)])
    actual = evaluate(WrappedOutput(wrap), batches, Linf(0.2), attacks=[PGD(steps=10)])
    assert actual.clean == 1
    assert actual.attacked == expected.attacked
    assert actual.certified == expected.certified


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda z: {"scores": z}, "scores"),
        (lambda z: (z > 0).long(), "not labels"),
        (lambda z: z.sum(), "shape"),
        (lambda z: z[:, :, None], "shape"),
    ],
)
def test_classifier_rejects_output_without_logits(wrap, expected):
    with pytest.raises(InputError, match=expected):
        Classifier(WrappedOutput(wrap))(torch.rand(3, 4))


def test_evaluate_warns_about_a_binary_probability():
    x = torch.linspace(0, 1, 8)[:, None]
    y = (x[:, 0] > 0.5).long()
    dense = nn.Linear(1, 1)
    dense.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([-0.5])})
    assert evaluate(dense, (x, y), Linf(0.01), attacks=[]).notes == []
    with pytest.warns(UserWarning, match="remove the final sigmoid"):
        result = evaluate(nn.Sequential(dense, nn.Sigmoid()), (x, y), Linf(0.01), attacks=[])
    assert "remove the final sigmoid" in result.notes[0]
