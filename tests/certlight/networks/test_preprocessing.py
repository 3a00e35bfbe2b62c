"""A publisher's preprocessing, against the publisher's own pipeline, and class names."""

import dataclasses
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import models

from certlight import Linf, margin_bounds
from certlight.errors import InputError
from certlight.networks import ModelConfig, Normalize
from certlight.networks.class_names import find_logit_indices, get_imagenet_names, merge_class_names
from certlight.networks.layers import ResizeAndCrop
from certlight.networks.model_config import find_library_model
from certlight.networks.preprocessing import ImageResize

IMAGE_SIZES = [(45, 71), (333, 250), (64, 64), (100, 131)]


def to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255


def assert_same_preprocessing(model, transform):
    resize = model.get_image_resize()
    normalize = Normalize(*model.get_normalization())
    for size in IMAGE_SIZES:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        torch.testing.assert_close(normalize(to_tensor(resize.resize_image(image)))[0], transform(image))


@pytest.mark.parametrize(
    "overlay",
    [
        {},
        {"crop_mode": "squash", "interpolation": "bilinear"},
        {"crop_mode": "border"},
        {"input_size": (3, 48, 64), "crop_pct": 0.9},
        {"crop_pct": 1.15},
    ],
    ids=str,
)
def test_timm_preprocessing_equals_create_transform(overlay):
    network = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_same_preprocessing(find_library_model("timm/test_resnet", {"pretrained_cfg_overlay": overlay}), transform)


@pytest.mark.parametrize(
    ("builder", "weights"), [("resnet50", "IMAGENET1K_V1"), ("resnet50", "DEFAULT"), ("efficientnet_b3", "DEFAULT")]
)
def test_torchvision_preprocessing_equals_weights_transform(builder, weights):
    model = find_library_model(f"torchvision.models.{builder}", {"weights": weights})
    assert_same_preprocessing(model, models.get_model_weights(builder)[weights].transforms())


@pytest.mark.parametrize(
    ("processor_name", "options"),
    [
        ("ViTImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}),
        ("DeiTImageProcessor", {}),
        ("BitImageProcessor", {"size": {"shortest_edge": 41}, "crop_size": {"height": 32, "width": 32}}),
        ("LevitImageProcessor", {}),
        ("EfficientNetImageProcessor", {}),
    ],
)
def test_huggingface_preprocessing_equals_image_processor(processor_name, options, tmp_path):
    processor = getattr(pytest.importorskip("transformers"), processor_name)(**options)
    processor.save_pretrained(tmp_path)
    model = find_library_model(f"hf/{tmp_path}", {})
    assert_same_preprocessing(model, lambda image: processor(image, return_tensors="pt")["pixel_values"][0])


def test_huggingface_processor_that_flips_channels_is_rejected(tmp_path):
    pytest.importorskip("transformers").MobileViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="MobileViT"):
        find_library_model(f"hf/{tmp_path}", {}).get_image_resize()


@pytest.mark.parametrize("mode", ["cover", "stretch", "pad"])
@pytest.mark.parametrize("size", [(9, 14), (50, 37)])
def test_resize_layer_equals_image_resize_up_to_rounding(mode, size):
    resize = ImageResize((16, 16), (19, 19), mode, "bicubic", fill=(10, 100, 200))
    # Mid-range values, so that 8-bit clipping of the bicubic overshoot has no effect.
    image = Image.fromarray(np.random.default_rng(0).integers(80, 170, (*size, 3), np.uint8))
    actual = ResizeAndCrop(resize, (3, *size))(to_tensor(image))
    torch.testing.assert_close(actual, to_tensor(resize.resize_image(image)), rtol=0, atol=1.2 / 255)


@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_resize_layer_bounds_contain_sampled_margins(method):
    resize = ImageResize((6, 6), (7, 7), "pad", "bicubic", fill=(128, 128, 128))
    layers = [ResizeAndCrop(resize, (1, 3, 5)), nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2)]
    network = nn.Sequential(*layers)
    x = torch.rand(1, 1, 3, 5) * 0.8 + 0.1
    lower = margin_bounds(network, x, torch.tensor([0]), Linf(0.05), method)
    logits = network(x + 0.05 * torch.randn(500, 1, 3, 5).sign())
    assert lower[0, 1] <= (logits[:, 0] - logits[:, 1]).min()


def test_model_config_survives_json():
    model_config = ModelConfig("cnn", [3, 8, 8], ["a", "b"], image_resize=ImageResize((8, 8), (9, 9)))
    assert ModelConfig.from_dict(json.loads(json.dumps(dataclasses.asdict(model_config)))) == model_config


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resize": 10**6}, "network.resize"),
        ({"resize": 4096}, "parameters"),
        ({"name": "timm/test_resnet", "args": {"num_classes": 10**10}}, "num_classes"),
    ],
)
def test_model_config_rejects_oversized_network(options, expected):
    with pytest.raises(InputError, match=expected):
        ModelConfig(**{"name": "cnn", "input_shape": [3, 8, 8], "classes": ["a", "b"], **options}).build_backbone()


def test_find_logit_indices_accepts_imagenet_spellings():
    classes = ["n01443537", "n01440764-tench", "Great_White_Shark", "Tinca tinca", "crane", "cat"]
    assert find_logit_indices(classes, get_imagenet_names(1000)) == [1, 0, 2, 0, None, None]


def test_merge_class_names_keeps_names_distinct():
    assert merge_class_names(["A"], [1], [["b"], ["a"], ["b"]]) == ["b (0)", "A", "b (2)"]


def test_torchvision_class_names_include_wordnet_ids():
    names = find_library_model("torchvision.models.resnet18", {}).get_class_names()
    assert find_logit_indices(["n01443537", "crane bird"], names) == [1, 134]
