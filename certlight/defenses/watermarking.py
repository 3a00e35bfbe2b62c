"""Digital watermarking (Hayes 2018), a heuristic defense that detects the patch and inpaints it."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from certlight.attacks import AttackPlan, Occlusion, PlannedAttack
from certlight.classifier import Classifier
from certlight.defenses.base import Defense
from certlight.errors import InputError, require
from certlight.threats import Patch, Threat
from certlight.threats.patch import compute_changed_span
from certlight.utils.contexts import enable_gradients
from certlight.utils.importing import import_extra
from certlight.utils.inference_tensors import replace_inference_tensors
from certlight.utils.validation import validate_fraction, validate_integer, validate_parameter

# How far an image may exceed [0, 1]. It is less than half of one 8-bit level.
_RANGE_TOLERANCE = 1e-3


class _GuidedBackpropMode(TorchFunctionMode):
    """Propagates only positive gradients backward through each ReLU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        is_relu = getattr(func, "__name__", "").rstrip("_") in ("relu", "relu6")
        if is_relu and output.requires_grad:
            output.register_hook(lambda gradient: gradient.relu())
        return output


def _import_opencv() -> Any:
    return import_extra("cv2", "inpainting")


def inpaint_images(x: Tensor, mask: Tensor, radius: int = 3) -> Tensor:
    """Inpaint images in [0, 1] under a (batch, 1, height, width) `mask` by Telea's method. The result is detached."""
    cv2 = _import_opencv()
    images = x.detach().clone()
    for index in mask.flatten(1).any(1).nonzero()[:, 0].tolist():
        uint8_image = (images[index].masked_fill(mask[index], 0) * 255).round().byte()
        hwc_image = uint8_image.permute(1, 2, 0).contiguous().cpu().numpy()
        hwc_inpainted = cv2.inpaint(hwc_image, mask[index, 0].byte().cpu().numpy(), radius, cv2.INPAINT_TELEA)
        inpainted = torch.from_numpy(np.atleast_3d(hwc_inpainted)).permute(2, 0, 1).to(x) / 255
        images[index] = torch.where(mask[index], inpainted, images[index])
    return images


class DigitalWatermarking(Defense):
    """Inpaints the pixels that are detected as a patch. The backward pass treats inpainting as the identity (BPDA).

    Args:
        blind: Whether to detect the patch from the guided-backpropagation saliency of the top class. Otherwise the
            defense is given the bounding box of the changed pixels, by the evaluator or as `forward(x, mask)`.
        threshold: If blind, a pixel is salient above this fraction of the image's maximum saliency.
        kernel: If blind, the odd side length of the square kernel for morphological closing, opening and dilation.
        area: If blind, the minimum number of pixels of a connected region that is inpainted.
        radius: The radius in pixels of the neighborhood from which a pixel is inpainted.
    """

    name = "watermarking"
    _x_clean: Tensor | None = None

    def __init__(
        self,
        network: nn.Module,
        blind: bool = True,
        threshold: float = 0.3,
        kernel: int = 9,
        area: int = 100,
        radius: int = 3,
    ) -> None:
        super().__init__(network)
        validate_fraction("threshold", threshold, self, allow_zero=False, allow_one=False)
        validate_integer("kernel", kernel, self)
        validate_parameter("kernel", kernel, kernel % 2 == 1, "odd", self)
        validate_integer("area", area, self)
        validate_integer("radius", radius, self)
        _import_opencv()  # a missing extra is reported before any training
        self.blind = blind
        self.threshold = threshold
        self.kernel = kernel
        self.area = area
        self.radius = radius

    def bind_clean_inputs(self, x_clean: Tensor) -> Classifier:
        if self.blind:
            return self
        bound_defense = copy.copy(self)
        bound_defense._x_clean = x_clean
        return bound_defense

    def build_attack_plan(self, threat: Threat) -> AttackPlan | None:
        """Return a search over locations if the defense is not blind, since it then discards the patch's content."""
        if self.blind or not isinstance(threat, Patch):
            return None
        return AttackPlan([PlannedAttack(Occlusion(queries=200))])

    def compute_saliency(self, x: Tensor) -> Tensor:
        """Return the (batch, 1, height, width) saliency of the top class, normalized to a maximum of 1 per image."""
        replace_inference_tensors(self.network)
        with enable_gradients():
            inputs = x.detach().clone().requires_grad_()
            with _GuidedBackpropMode():
                top_logits = self.forward_base_model(inputs).amax(1)
            (gradient,) = torch.autograd.grad(top_logits.sum(), inputs)
        saliency = gradient.abs().amax(1, keepdim=True)
        return (saliency / saliency.amax((2, 3), keepdim=True)).nan_to_num(0.0)

    def detect_patch(self, x: Tensor) -> Tensor:
        """Return the (batch, 1, height, width) mask of the pixels to inpaint."""
        if not self.blind:
            row_mask, column_mask = compute_changed_span(x if self._x_clean is None else self._x_clean, x)
            return row_mask[:, None, :, None] & column_mask[:, None, None]
        cv2 = _import_opencv()
        kernel = np.ones((self.kernel, self.kernel), np.uint8)
        masks = []
        for salient_mask in (self.compute_saliency(x)[:, 0] > self.threshold).byte().cpu().numpy():
            closed_mask = cv2.morphologyEx(salient_mask, cv2.MORPH_CLOSE, kernel)
            opened_mask = cv2.morphologyEx(closed_mask, cv2.MORPH_OPEN, kernel)
            _, component_ids, statistics, _ = cv2.connectedComponentsWithStats(opened_mask)
            is_large_component = statistics[component_ids, cv2.CC_STAT_AREA] >= self.area
            masks.append(cv2.dilate(opened_mask * is_large_component, kernel))
        return torch.from_numpy(np.stack(masks)).to(x.device).bool()[:, None]

    def validate_images(self, x: Tensor) -> None:
        super().validate_images(x)
        require(x.shape[1] in (1, 3), f"Inpainting needs images with 1 or 3 channels; got {x.shape[1]}.")
        min_value = float(x.detach().min())
        max_value = float(x.detach().max())
        if not (min_value > -_RANGE_TOLERANCE and max_value < 1 + _RANGE_TOLERANCE):
            raise InputError(f"Inpainting needs images in [0, 1]; got values in [{min_value:g}, {max_value:g}].")

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the logits of the inpainted images. A `mask`, for all images or for each, replaces the detection."""
        self.validate_images(x)
        mask = self.detect_patch(x) if mask is None else mask.to(x.device).bool()
        image_size = tuple(x.shape[2:])
        require(
            mask.shape[-2:] == image_size and mask.numel() in (x[0, 0].numel(), x[:, 0].numel()),
            f"The mask must be {image_size}, for all images or for each; got {tuple(mask.shape)}.",
        )
        mask = mask.reshape(-1, 1, *image_size).expand(len(x), -1, -1, -1)
        return self.forward_base_model(inpaint_images(x, mask, self.radius) + (x - x.detach()))
