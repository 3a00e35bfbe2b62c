"""Bounds describe the network as it runs, or the network is rejected."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from certlight import Linf, evaluate, margin_bounds
from certlight.bounds import operators
from certlight.classifier import Classifier, compute_margins, to_logits
from certlight.errors import InputError, UnsupportedNetwork
from tests.helpers.networks import FunctionModule, add_head, search_min_margins

SHAPE = (2, 6, 6)


def build_convolution(**options):
    return nn.Conv2d(2, 2, 3, padding=1, **options)


def build_hooked_convolution(register):
    layer = build_convolution()
    register(layer)
    return layer


class ScaledConvolution(nn.Conv2d):
    def forward(self, x):
        return -30 * super().forward(x)


class OverriddenReLU(nn.ReLU):
    def forward(self, x):
        return -5 * x


class CallCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, x):
        self.call_count.add_(1)
        return x


def write_through_view(x, layer):
    hidden = layer(x)
    hidden[:, :1].mul_(-50)
    return hidden


def read_stale_view(x, layer):
    hidden = layer(x)
    view = hidden.flatten(1)
    hidden.relu_()
    return view


def reuse_after_in_place(x, layer):
    hidden = layer(x)
    return F.relu(hidden, inplace=True) - 3 * hidden


def read_affine_output_twice(x, layer, batch_norm):
    hidden = layer(x)
    return batch_norm(hidden) + hidden


def assign_channel(x):
    x = x.clone()
    x[:, 0] = 0
    return x


SUPPORTED = {
    "forward hook": lambda: build_hooked_convolution(
        lambda layer: layer.register_forward_hook(lambda _, __, out: out * -20)
    ),
    "pre-hook": lambda: build_hooked_convolution(
        lambda layer: layer.register_forward_pre_hook(lambda _, args: (args[0] * 20,))
    ),
    "overridden forward": lambda: ScaledConvolution(2, 2, 3),
    "overridden activation": lambda: nn.Sequential(build_convolution(), OverriddenReLU()),
    "weight norm": lambda: parametrizations.weight_norm(build_convolution()),
    "spectral norm": lambda: parametrizations.spectral_norm(build_convolution()),
    "pruning": lambda: prune.l1_unstructured(build_convolution(), "weight", 0.5),
    "reflect padding": lambda: build_convolution(padding_mode="reflect"),
    "circular padding": lambda: build_convolution(padding_mode="circular"),
    "constant padding": lambda: nn.ConstantPad2d(1, -3.0),
    "count_include_pad": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "divisor_override": lambda: nn.AvgPool2d(2, divisor_override=-1),
    "ceil_mode and dilation": lambda: nn.MaxPool2d(2, 2, 1, dilation=2, ceil_mode=True),
    "in-place activation": lambda: FunctionModule(reuse_after_in_place, build_convolution()),
    "in-place on the input": lambda: FunctionModule(lambda x: x.sub_(0.5).div_(-0.1)),
    "shared layer": lambda: FunctionModule(lambda x, layer: layer(layer(x).relu()), build_convolution()),
    "affine read twice": lambda: FunctionModule(read_affine_output_twice, build_convolution(), nn.BatchNorm2d(2)),
    "slices and chunks": lambda: FunctionModule(lambda x: torch.sub(*x[:, :, 1:, ::2].chunk(2, 1))),
    "resizing": lambda: nn.Upsample(9, mode="bilinear"),
}
UNSUPPORTED = {
    "no rule": (lambda: nn.LayerNorm(6), r"layer '0' \(LayerNorm\).*layer_norm"),
    "branch": (lambda: FunctionModule(lambda x: x if x.sum((1, 2, 3))[:1].item() > -1 else -x), "batch|branch"),
    "mask": (lambda: FunctionModule(lambda x: x * (x > 0.5)), "branch"),
    "write through a view": (lambda: FunctionModule(write_through_view, build_convolution()), "view"),
    "stale view": (lambda: FunctionModule(read_stale_view, build_convolution()), "view"),
    "assignment": (lambda: FunctionModule(assign_channel), "__setitem__"),
    "numpy": (lambda: FunctionModule(lambda x: x + torch.from_numpy(x.detach().numpy())), "numpy"),
    ".data": (lambda: FunctionModule(lambda x: x + x.data), "data"),
    "across the batch": (lambda: FunctionModule(lambda x: x - x.mean(0, keepdim=True)), "batch"),
    "batch statistics": (lambda: nn.BatchNorm2d(2, track_running_stats=False), "batch statistics"),
    "dropout left on": (lambda: FunctionModule(lambda x: F.dropout(x, 0.1)), "random"),
    "noise": (lambda: FunctionModule(lambda x: x + 1e-9 * torch.randn(SHAPE)), "random"),
    "state": (CallCounter, "changes its own"),
    "half precision": (lambda: FunctionModule(lambda x: x.to(torch.bfloat16).float()), "bfloat16"),
    "bicubic": (lambda: nn.Upsample(9, mode="bicubic"), "negative"),
}
if hasattr(torch.jit, "script"):  # The newest releases of torch have removed it.
    UNSUPPORTED["TorchScript"] = (lambda: torch.jit.script(build_convolution()), "TorchScript")


@pytest.fixture
def x():
    return torch.rand(3, *SHAPE)


@pytest.mark.parametrize("case", SUPPORTED)
def test_margin_bounds_are_sound_and_exact_at_radius_zero(case, x):
    network = add_head(SUPPORTED[case](), SHAPE)
    y = torch.arange(3)
    original_x = x.clone()
    assert (margin_bounds(network, x, y, Linf(0.1)) <= search_min_margins(network, x, y, Linf(0.1))).all()
    assert torch.equal(x, original_x)
    expected = compute_margins(network.double()(x.double()), y)
    torch.testing.assert_close(margin_bounds(network, x.double(), y, Linf(0)), expected)


@pytest.mark.parametrize("case", UNSUPPORTED)
def test_margin_bounds_rejects_unsupported_network_with_reason(case, x):
    build, reason = UNSUPPORTED[case]
    with pytest.raises(UnsupportedNetwork, match=reason):
        margin_bounds(add_head(build(), SHAPE), x, torch.arange(3), Linf(0.1))


def test_trace_includes_hook_on_root_module(x):
    network = add_head(build_convolution(), SHAPE).double()
    y = torch.arange(3)
    x = x.double()
    network.register_forward_hook(lambda _, __, logits: -logits)
    torch.testing.assert_close(margin_bounds(network, x, y, Linf(0)), compute_margins(network(x), y))


def test_trace_rejects_rule_that_is_wrong_at_radius_zero(x, monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, torch.tanh, operators.OPERATORS[torch.neg])
    with pytest.raises(UnsupportedNetwork, match="radius 0"):
        margin_bounds(add_head(nn.Tanh(), SHAPE), x, torch.arange(3), Linf(0.1))


@pytest.mark.parametrize("wrap_output", [lambda z: z[:, 0], lambda z: (z, z), lambda z: {"logits": z}])
def test_trace_accepts_binary_logit_tuple_and_mapping_outputs(wrap_output, x):
    network = nn.Sequential(add_head(build_convolution(), SHAPE), FunctionModule(wrap_output)).double()
    x = x.double()
    y = torch.tensor([0, 1, 0])
    torch.testing.assert_close(margin_bounds(network, x, y, Linf(0)), compute_margins(to_logits(network(x)), y))


def test_trace_rejects_classifier_subclass(x):
    class ArgminClassifier(Classifier):
        def predict(self, x):
            return self(x).argmin(1)

    with pytest.raises(UnsupportedNetwork, match="ArgminClassifier"):
        margin_bounds(ArgminClassifier(add_head(build_convolution(), SHAPE)), x, torch.arange(3), Linf(0.1))


def test_margin_bounds_ignore_training_mode_autocast_and_inference_mode(x):
    network = add_head(nn.Sequential(build_convolution(), nn.BatchNorm2d(2), nn.Dropout()), SHAPE)
    y = torch.arange(3)
    expected = margin_bounds(network, x, y, Linf(0.01))
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert torch.equal(margin_bounds(network.train(), x.clone(), y, Linf(0.01)), expected)
    assert all(module.training for module in network.modules())


def build_linear_classifier(weight, bias):
    """Return a layer with the logits (weight . x + bias, 0)."""
    layer = nn.Linear(len(weight), 2)
    layer.load_state_dict({"weight": torch.tensor([weight, [0.0] * len(weight)]), "bias": torch.tensor([bias, 0.0])})
    return layer


def compute_certified_accuracy(network, x, eps):
    return evaluate(network, [(torch.tensor([x]), torch.tensor([0]))], Linf(eps), attacks=[], audit=0).certified


def test_evaluate_does_not_certify_tie():
    assert compute_certified_accuracy(build_linear_classifier([1.0], -0.25), [0.5], 0.25) == 0
    assert compute_certified_accuracy(build_linear_classifier([1.0], -0.25), [0.5], 0.125) == 1


def test_evaluate_does_not_certify_margin_that_is_positive_only_in_float32():
    # In float32, 0.5 - 1e-9 is 0.5, which would leave a margin of 1e-10.
    network = nn.Sequential(build_linear_classifier([1.0], -0.5), build_linear_classifier([1.0, 0.0], 1e-10))
    assert compute_certified_accuracy(network, [0.5], 1e-9) == 0
    assert compute_certified_accuracy(network.double(), [0.5], 1e-9) == 0
    assert compute_certified_accuracy(network.double(), [0.5], 1e-11) == 1


def test_margin_bounds_stay_sound_on_overflow():
    network = nn.Sequential(
        build_linear_classifier([3e38], 0.0), FunctionModule(lambda x: x * 4), build_linear_classifier([1.0, 1.0], 1.0)
    )
    bounds = margin_bounds(network, torch.tensor([[0.0]]), torch.tensor([0]), Linf(1.0))
    assert not bounds.isnan().any()
    assert bounds[0, 1] <= 1


@pytest.mark.parametrize(
    ("inputs", "labels", "reason"),
    [
        (torch.full((1, 1), 1.5), [0], r"\[0, 1\]"),
        (torch.full((1, 1), torch.nan), [0], r"\[0, 1\]"),
        (torch.ones(1, 1, dtype=torch.uint8), [0], "floating point"),
        (torch.ones(1, 1), [2], "out of range"),
        (torch.ones(1, 1), [-1], "out of range"),
        (torch.ones(1, 1), [0, 1], "shape"),
    ],
)
def test_margin_bounds_rejects_invalid_batch(inputs, labels, reason):
    with pytest.raises(InputError, match=reason):
        margin_bounds(build_linear_classifier([1.0], 0.0), inputs, torch.tensor(labels), Linf(0.1))


@pytest.mark.parametrize("eps", [-0.1, float("nan"), float("inf"), "0.1", True])
def test_linf_rejects_invalid_radius(eps):
    with pytest.raises(InputError, match="radius"):
        Linf(eps)
