"""A defense's certificate does not rest on outputs that rounding decides."""

import copy

import pytest
import torch
from torch import nn

from certlight import L2, Patch
from certlight.classifier import NEAR_ZERO
from certlight.defenses import (
    BagCert,
    ClippedBagNet,
    DerandomizedSmoothing,
    GaussianSmoothing,
    PatchCleanser,
    PatchGuard,
    tolerance,
)
from certlight.defenses.affected_region import SpatialMean
from tests.helpers.networks import FunctionModule

DEFENSES = {
    "smoothing": (lambda network: DerandomizedSmoothing(network, width=1, threshold=None, encoding="zeros"), Patch(1)),
    "patchcleanser": (lambda network: PatchCleanser(network, 1, masks=2), Patch(1)),
    "clipped": (lambda network: ClippedBagNet(network, shift=0.0), Patch(1)),
    "bagcert": (BagCert, Patch(1)),
    "patchguard": (lambda network: PatchGuard(network, 1), Patch(1)),
    "gaussian": (lambda network: GaussianSmoothing(network, draws=100, prediction_draws=100), L2(0.1)),
}


def build_network(offset, output_scale):
    """Build a network whose class 0 logit is `output_scale`, or its negative if `offset + 2` rounds to `offset`."""
    first = nn.Conv2d(1, 2, 1)
    first.load_state_dict({"weight": torch.full((2, 1, 1, 1), 1e-3), "bias": torch.tensor([offset, 2.0])})
    second = nn.Conv2d(2, 1, 1, bias=False)
    nn.init.ones_(second.weight)
    last = nn.Conv2d(1, 2, 1)
    signs = torch.tensor([output_scale, -output_scale])
    last.load_state_dict({"weight": signs.view(2, 1, 1, 1), "bias": -signs})
    return nn.Sequential(first, nn.ReLU(), second, FunctionModule(lambda x: x - offset), last, SpatialMean()).eval()


def certify_prediction(name, network):
    """Return whether the float32 prediction is certified, and whether float64 gives the same prediction."""
    build_defense, threat = DEFENSES[name]
    defense = build_defense(network)
    x = torch.rand(1, 1, 6, 6)
    y = defense.predict(x)
    is_certified = bool(y >= 0) and bool(defense.build_certifier(threat, x)(x, y) > 0)
    float64_defense = build_defense(copy.deepcopy(network).double())
    return is_certified, bool(float64_defense.predict(x.double()) == y)


@pytest.mark.parametrize("name", DEFENSES)
def test_certified_prediction_agrees_with_float64_at_any_scale(name):
    for offset in (2.0**10, 2.0**26, 2.0**66):
        for output_scale in (1e-12, 1.0, 1e20):
            is_certified, matches_float64 = certify_prediction(name, build_network(offset, output_scale))
            if is_certified:
                assert matches_float64, (offset, output_scale)
                assert offset < 2.0**26, output_scale
    assert certify_prediction(name, build_network(2.0**10, 1.0)) == (True, True)


@pytest.mark.parametrize("name", DEFENSES)
def test_certificate_is_unsound_without_rounding_tolerance(name, monkeypatch):
    monkeypatch.setattr(tolerance, "_SAFETY_FACTOR", 0)
    assert certify_prediction(name, build_network(2.0**26, 1.0)) == (True, False)


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_tolerance_exceeds_the_float32_error_of_each_view(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Flatten(), nn.LayerNorm(128), nn.Linear(128, 3))
    for parameter in network.parameters():
        parameter *= 10 ** torch.empty(()).uniform_(-12, 8)
    views = torch.rand(64, 1, 6, 6) * torch.logspace(-3, 3, 64).view(-1, 1, 1, 1)
    logits, tolerances = tolerance.OutputTolerance.from_network(network, network, views).run_with_tolerance(views)
    assert ((logits - network.double()(views.double())).abs().amax(1) <= tolerances).all()


@torch.no_grad()
def test_tolerance_is_small_for_an_ordinary_network_and_independent_of_the_batch():
    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3))
    views = torch.rand(8, 1, 6, 6)
    batch_tolerances = tolerance.OutputTolerance.from_network(network, network, views).run_with_tolerance(views)[1]
    subset_tolerances = tolerance.OutputTolerance.from_network(network, network, views[5:]).run_with_tolerance(
        views[5:]
    )[1]
    torch.testing.assert_close(batch_tolerances[5:], subset_tolerances, atol=0, rtol=1e-4)
    assert (batch_tolerances < NEAR_ZERO).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, main, side: main(x) + side((-x).relu()),
        lambda x, main, side: main(x) + torch.tensor([0.0, 0.0, -torch.inf]),
        lambda x, main, side: main((torch.complex(x, x) @ torch.eye(4, dtype=torch.complex64)).real),
    ],
    ids=["layer that is inactive on the probes", "masked class", "complex weights"],
)
def test_tolerance_keeps_the_certificate_of_an_unusual_network(function):
    main = nn.Linear(4, 3)
    main.bias.data[0] = 5
    defense = GaussianSmoothing(FunctionModule(function, main, nn.Linear(4, 3)), draws=100)
    assert defense.certify(torch.full((1, 4), 0.1))[1] == pytest.approx(defense.max_radius)
