"""Renders adversarial examples as images, and embeds binary data in HTML."""

import base64
import io
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image

from certlight.evaluation import AdversarialExample

_MIN_HEIGHT = 84
_PANEL_GAP = 4


def render_examples(examples: Sequence[AdversarialExample], classes: Sequence[str]) -> list[tuple[Image.Image, str]]:
    """Return an image and a caption for each example whose input is a grayscale or RGB image."""
    return [
        (_render_example(example), format_example_caption(example, classes))
        for example in examples
        if example.clean.dim() == 3 and len(example.clean) in (1, 3)
    ]


def _render_example(example: AdversarialExample) -> Image.Image:
    """Draw the clean image, the adversarial one, and the perturbation scaled to full contrast around mid-gray."""
    clean = example.clean.float()
    adversarial = example.adversarial.float()
    perturbation = adversarial - clean
    scaled_perturbation = 0.5 + perturbation / (2 * perturbation.abs().max().clamp(min=1e-12))
    panels = torch.stack([clean, adversarial, scaled_perturbation])
    panels = F.interpolate(panels, scale_factor=math.ceil(_MIN_HEIGHT / clean.shape[1]))
    padded_panels = F.pad(panels, (0, _PANEL_GAP), value=1.0)
    pixels = torch.cat(padded_panels.unbind(), 2)[..., :-_PANEL_GAP].expand(3, -1, -1)
    return Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())


def format_example_caption(example: AdversarialExample, classes: Sequence[str]) -> str:
    """Return the sample's index, its label, and the prediction on the adversarial input."""
    predicted_class = "abstention" if example.prediction < 0 else classes[example.prediction]
    return f"Sample {example.sample}: {classes[example.label]} → {predicted_class}"


def to_data_uri(data: bytes, media_type: str) -> str:
    """Return `data` as a data URI, so that a page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()
