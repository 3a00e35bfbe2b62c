"""Networks that squeeze a batch of one, and networks that hold inference tensors."""

from dataclasses import fields

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from certlight import L2, Joint, Linf, Patch, Sparse, evaluate, margin_bounds
from certlight.attacks import ATTACKS, PGD
from certlight.classifier import Classifier
from certlight.defenses import DigitalWatermarking, GaussianSmoothing, PatchCleanser
from certlight.modules import StandardTraining
from certlight.trainers.callbacks import Bracket
from certlight.utils.inference_tensors import replace_inference_tensors

THREATS = [Linf(0.01), L2(0.1), Sparse(1), Patch(2), Joint(0.01, 0.001)]
SHORT_SETTINGS = {"steps": 2, "queries": 5, "rounds": 1, "population": 4, "generations": 1, "places": 3}


class SqueezingNetwork(nn.Module):
    """With a batch of one, its head returns the wrong shape, or raises an error if it has a BatchNorm."""

    def __init__(self, has_batch_norm):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Sequential(nn.BatchNorm1d(8) if has_batch_norm else nn.Identity(), nn.Linear(8, 4))

    def forward(self, x):
        return self.head(self.body(x).squeeze())


@pytest.fixture(params=["squeeze", "squeeze-batch-norm", "inference-mode"])
def problem(request):
    """A network, and one sample that it classifies correctly."""
    with torch.inference_mode(request.param == "inference-mode"):
        network = SqueezingNetwork(has_batch_norm=request.param != "squeeze").eval()
        x = torch.rand(2, 1, 8, 8)
        return network, x[:1], network(x).argmax(1)[:1]


@pytest.mark.parametrize("name", sorted(ATTACKS.keys() - {"universal-patch", "autoattack"}))
def test_attack_returns_an_input_inside_the_threat(name, problem):
    network, x, y = problem
    attack_class = ATTACKS[name]
    settings = {
        field.name: SHORT_SETTINGS[field.name] for field in fields(attack_class) if field.name in SHORT_SETTINGS
    }
    threat = next(threat for threat in THREATS if isinstance(threat, attack_class.threats))
    examples = attack_class(**settings)(network, x, y, threat)
    assert threat.contains(x, examples.inputs if isinstance(threat, Joint) else examples).all()


@pytest.mark.parametrize("threat", [Linf(1e-5), Joint(0.01, 0.5)], ids=str)
def test_evaluate_decides_the_sample(threat, problem):
    network, x, y = problem
    expected = "broken" if isinstance(threat, Joint) else "certified"
    assert evaluate(network, [(x, y)], threat, audit=0).verdicts == [expected]


@pytest.mark.parametrize("method", ["ibp", "crown-ibp", "alpha-crown"])
def test_margin_bounds_equal_the_margins_at_radius_zero(method, problem):
    network, x, y = problem
    bounds = margin_bounds(network, x, y, Linf(0), method)
    logits = network(torch.cat([x, x]))[:1]
    torch.testing.assert_close(bounds, logits[:, y.item(), None] - logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "build_defense",
    [GaussianSmoothing, DigitalWatermarking, lambda network: PatchCleanser(network, patch=2, masks=2)],
    ids=["gaussian", "watermarking", "patchcleanser"],
)
def test_defense_predicts_one_sample_as_in_a_batch(build_defense, problem):
    network, x, _ = problem
    defense = build_defense(network)
    assert defense.predict(x) == defense.predict(torch.cat([x, x]))[0]


def test_callback_validates_under_inference_mode(problem):
    network, x, y = problem
    callback = Bracket(Linf(1e-5), [PGD(steps=1)], network=lambda _: network)
    trainer = pl.Trainer(accelerator="cpu", callbacks=[callback], logger=False, enable_progress_bar=False)
    (metrics,) = trainer.validate(StandardTraining(nn.Identity(), Linf(0)), DataLoader([(x[0], y[0])]), verbose=False)
    assert metrics["val/certified"] == 1


def test_classifier_raises_an_error_that_is_unrelated_to_the_batch_size():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Classifier(nn.Linear(3, 2))(torch.rand(1, 4))


def test_replace_inference_tensors_keeps_ties_and_covers_cached_tensors():
    with torch.inference_mode():
        network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        network[1].weight = network[0].weight
        network.cache = {"scales": [torch.ones(2)]}
    replace_inference_tensors(network)
    assert network[1].weight is network[0].weight
    assert not network[0].weight.is_inference()
    assert not network.cache["scales"][0].is_inference()
