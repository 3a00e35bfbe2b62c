"""The defenses without a certificate: local gradients smoothing and digital watermarking."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certlight import Patch, evaluate
from certlight.attacks import Occlusion
from certlight.defenses import DigitalWatermarking, LocalGradientSmoothing
from certlight.defenses.watermarking import inpaint_images
from certlight.errors import InputError


@pytest.mark.parametrize("gradients", ["differences", "sobel", "prewitt"])
@pytest.mark.parametrize("offset", [0, 20, 34])
def test_lgs_attenuates_noise_at_any_location(gradients, offset):
    x = torch.full((1, 3, 44, 44), 0.6)
    x[..., offset : offset + 10, offset : offset + 10] = torch.rand(1, 1, 10, 10).round()
    x_smoothed = LocalGradientSmoothing(nn.Identity(), gradients).smooth_images(x.requires_grad_())
    is_near_noise = F.max_pool2d((x != 0.6).float(), 3, 1, 1).bool()
    torch.testing.assert_close(x_smoothed[~is_near_noise], x[~is_near_noise])
    assert x_smoothed[x == 1].mean() < 0.35
    assert torch.autograd.grad(x_smoothed.sum(), x)[0].isfinite().all()


def test_lgs_matches_worked_example():
    x = torch.tensor([[0.0, 0.2, 1.0]]).expand(1, 1, 3, 3)
    x_smoothed = LocalGradientSmoothing(nn.Identity(), block=3, overlap=0, strength=0.5).smooth_images(x)
    torch.testing.assert_close(x_smoothed[0, 0, 0], torch.tensor([0.0, 0.1, 1.0]), atol=1e-5, rtol=0)


def test_lgs_rejects_block_larger_than_image():
    with pytest.raises(InputError, match="block must be <= the image size, 3; got 15"):
        LocalGradientSmoothing(nn.Identity()).smooth_images(torch.rand(1, 1, 3, 3))


def test_adaptive_attack_on_lgs_is_at_least_as_strong_as_oblivious_attack():
    network = nn.Sequential(nn.Flatten(), nn.Linear(144, 2))
    network[1].bias.data = torch.tensor([0.22, 0]) - network[1].weight.detach().sum(1) / 2
    x = 0.5 + 0.01 * torch.rand(60, 1, 12, 12)
    defense = LocalGradientSmoothing(network, block=4, overlap=2, threshold=0.4)
    result = evaluate(defense, [(x, defense.predict(x))], Patch(3), certifiers=[])
    assert result.certified is None
    assert result.attacked < 0.1
    assert result.attacked <= result.baseline_accuracies["oblivious"]


@pytest.mark.parametrize("channels", [1, 3])
def test_inpainting_restores_ramp_for_any_patch_content(channels):
    x = torch.linspace(0.2, 0.8, 24).expand(2, channels, 24, 24)
    mask = Patch(5).build_mask(x, torch.tensor([210, 210]))
    x_inpainted = inpaint_images(torch.rand_like(x).where(mask, x), mask)
    assert torch.equal(x_inpainted[0], x_inpainted[1])
    assert torch.equal(x_inpainted.where(~mask, x), x)
    assert (x_inpainted - x).abs().max() < 0.08


def test_blind_watermarking_detects_only_large_salient_regions():
    network = nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(400, 2, bias=False))
    weights = torch.zeros(20, 20)
    weights[2:8, 2:8] = 2  # a salient region
    weights[12:18, 12:18] = -1  # negative evidence, which guided backpropagation ignores
    weights[15, 3] = 2  # an isolated pixel, which the opening removes
    network[2].weight.data = torch.stack([weights.flatten(), torch.zeros(400)])
    defense = DigitalWatermarking(network, kernel=3, area=20)
    x = torch.full((1, 1, 20, 20), 0.5)
    expected_mask = torch.zeros(20, 20, dtype=torch.bool)
    expected_mask[1:9, 1:9] = True
    assert torch.equal(defense.compute_saliency(x)[0, 0], weights.relu() / 2)
    assert torch.equal(defense.detect_patch(x)[0, 0], expected_mask)


def test_non_blind_watermarking_removes_patch():
    network = nn.Sequential(nn.Flatten(), nn.Linear(144, 2))
    network[1].bias.data = torch.tensor([0.05, 0]) - network[1].weight.detach().sum(1) * 128 / 255
    batch = (torch.full((4, 1, 12, 12), 128 / 255), torch.zeros(4, dtype=torch.long))
    assert evaluate(network, [batch], Patch(3)).attacked == 0
    assert evaluate(DigitalWatermarking(network, blind=False), [batch], Patch(3), certifiers=[]).attacked == 1


def test_watermarking_declares_location_search_only_if_not_blind():
    plan = DigitalWatermarking(nn.Identity(), blind=False).build_attack_plan(Patch(3))
    assert [type(planned_attack.attack) for planned_attack in plan.attacks] == [Occlusion]
    assert DigitalWatermarking(nn.Identity()).build_attack_plan(Patch(3)) is None


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (torch.zeros(4, 1, 12, 12), torch.ones(3, 3), "mask must be"),
        (torch.zeros(4, 2, 12, 12), None, "1 or 3 channels; got 2"),
        (torch.full((4, 1, 12, 12), 2.0), None, r"got values in \[2, 2\]"),
    ],
)
def test_watermarking_rejects_invalid_input(x, mask, message):
    with pytest.raises(InputError, match=message):
        DigitalWatermarking(nn.Identity(), blind=False)(x, mask)
