"""Properties that every defense against patches must have."""

import copy
import math

import pytest
import torch
from torch import nn

from certlight import L2, Patch, evaluate
from certlight.attacks import Occlusion, PatchPGD, UniversalPatch
from certlight.defenses import (
    BagCert,
    ClippedBagNet,
    DerandomizedSmoothing,
    DigitalWatermarking,
    GaussianSmoothing,
    LocalGradientSmoothing,
    PatchCleanser,
    PatchGuard,
)
from certlight.defenses.voting import align_scores_with_labels
from certlight.errors import InputError, UnsupportedNetwork
from certlight.networks import mlp, small_bagnet
from tests.helpers.networks import FunctionModule

THREAT = Patch(2)
INPUT_SHAPE = (1, 14, 14)
CERTIFIED_DEFENSES = {
    "columns": lambda: DerandomizedSmoothing(mlp((2, 14, 14), 3, [16]), width=1),
    "blocks": lambda: DerandomizedSmoothing(mlp(INPUT_SHAPE, 3, [32]), "blocks", 4, 3, None, "zeros"),
    "clipped": lambda: ClippedBagNet(small_bagnet(INPUT_SHAPE, 3, 5, 8)),
    "bagcert": lambda: BagCert(small_bagnet(INPUT_SHAPE, 3, 5, 8)),
    "patchguard": lambda: PatchGuard(small_bagnet(INPUT_SHAPE, 3, 5, 8), 2),
    "patchcleanser": lambda: PatchCleanser(mlp(INPUT_SHAPE, 3, [16]), 2, masks=3, candidates=2),
}
ALL_DEFENSES = {
    **CERTIFIED_DEFENSES,
    "lgs": lambda: LocalGradientSmoothing(mlp(INPUT_SHAPE, 3, [16]), block=4, overlap=1),
    "watermarking": lambda: DigitalWatermarking(mlp(INPUT_SHAPE, 3, [16]), kernel=1, area=3, threshold=0.7),
}


def sample_batch(sample_count):
    """Sample images from three classes of brightness, with enough noise that some lie near another class."""
    y = torch.arange(sample_count) % 3
    brightness = 0.25 * (y + 1 + 0.3 * torch.randn(sample_count))
    x = brightness.view(-1, 1, 1, 1) + 0.1 * torch.randn(sample_count, *INPUT_SHAPE)
    return x.clamp(0, 1), y


@pytest.mark.parametrize("build_defense", CERTIFIED_DEFENSES.values(), ids=CERTIFIED_DEFENSES)
def test_trained_defense_has_certificates_that_no_attack_breaks(build_defense):
    defense = build_defense()
    optimizer = torch.optim.Adam(defense.parameters(), 0.02)
    for step in range(150):
        optimizer.zero_grad()
        defense.compute_training_loss(*sample_batch(32), THREAT, step).mean().backward()
        optimizer.step()
    expected_state = copy.deepcopy(defense.state_dict())
    x = sample_batch(60)[0].lerp(torch.linspace(0.2, 0.8, 60).view(-1, 1, 1, 1), 0.7)
    y = defense.eval().predict(x).clamp(min=0)
    result = evaluate(defense, [(x, y)], THREAT, attacks=[PatchPGD(10, places=6, restarts=2), Occlusion(8)])
    assert 0.1 < result.certified <= result.attacked < result.clean
    assert result.audited == min(32, round(60 * result.certified))
    assert result.certifiers == [defense.name]
    torch.testing.assert_close(defense.state_dict(), expected_state, rtol=0, atol=0)


@pytest.mark.parametrize("build_defense", ALL_DEFENSES.values(), ids=ALL_DEFENSES)
def test_scores_are_differentiable_and_independent_of_batch(build_defense):
    defense = build_defense().double().eval()
    x = torch.rand(5, *INPUT_SHAPE).double().requires_grad_()
    scores = defense(x)
    (gradient,) = torch.autograd.grad(scores[:, 0].sum(), x)
    assert (gradient.flatten(1).abs().amax(1) > 0).all()
    with torch.inference_mode():
        torch.testing.assert_close(defense(x[3:4].detach()), scores[3:4])


@pytest.mark.parametrize("build_defense", CERTIFIED_DEFENSES.values(), ids=CERTIFIED_DEFENSES)
def test_nan_logit_causes_abstention_and_no_certificate(build_defense):
    defense = build_defense().eval()
    x, y = sample_batch(3)
    compute_margins = defense.build_certifier(THREAT, x)
    compute_margins(x, y)  # so that anything that is cached predates the NaN
    *_, last_bias = defense.parameters()
    last_bias.data = torch.tensor([50, math.nan, -50])
    assert (defense.predict(x) == -1).all()
    assert not (compute_margins(x, y) > 0).any()


def test_universal_patch_is_fitted_saved_and_reused(tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network[0].weight.data = torch.tensor([[0.0, 0, 0], [9, -9, 0]])[..., None, None]
    network[0].bias.data = torch.tensor([0.7, 0])
    x = torch.rand(64, 1, 12, 12).expand(-1, 3, -1, -1)
    y = torch.zeros(64, dtype=torch.long)
    threat = Patch((5, 6))
    attack = UniversalPatch(tmp_path / "patch.png")
    content = attack.fit(network, [(x[:8], y[:8])] * 30, threat, target=1)
    assert content[0].mean() > 0.9
    assert content[1].mean() < 0.1
    assert evaluate(network, [(x, y)], threat, attacks=[UniversalPatch(attack.image)], certifiers=[]).attacked == 0
    first_changed_indices = {tuple(mask.nonzero()[0].tolist()) for mask in attack(network, x, y, threat) != x}
    assert len(first_changed_indices) > 20
    with pytest.raises(InputError, match="needs"):
        attack(network, x, y, Patch(5))


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(1, track_running_stats=False), FunctionModule(nn.functional.dropout)])
@pytest.mark.parametrize(
    ("build_defense", "threat"),
    [
        (lambda network: DerandomizedSmoothing(network, encoding="zeros"), THREAT),
        (lambda network: PatchCleanser(network, 2), THREAT),
        (GaussianSmoothing, L2(0.1)),
    ],
)
def test_certificate_rejects_random_or_batch_dependent_network(layer, build_defense, threat):
    defense = build_defense(nn.Sequential(layer, mlp(INPUT_SHAPE, 3)))
    with pytest.raises(UnsupportedNetwork, match="two different results"):
        defense.build_certifier(threat, sample_batch(2)[0])


def test_align_scores_ranks_label_first_at_large_magnitudes():
    assert align_scores_with_labels(torch.tensor([[40000.0, 39950]]), torch.tensor([1])).argmax() == 1
