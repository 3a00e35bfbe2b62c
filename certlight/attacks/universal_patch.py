"""One patch for all images, optimized over locations, rotations and scales (Brown et al. 2017, arXiv 1712.09665)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from certlight.attacks.base import Attack, Criterion, compute_input_gradient
from certlight.attacks.losses import log_odds_loss
from certlight.classifier import Classifier
from certlight.errors import InputError, require
from certlight.randomness import SampleDraws, derive_seed
from certlight.threats import Patch
from certlight.utils.atomic_io import open_atomic
from certlight.utils.validation import validate_fraction, validate_parameter, validate_positive


@dataclass
class UniversalPatch(Attack):
    """Applies a stored patch once to each image, at a random location, angle and scale, without querying the network.

    It is far weaker than a patch optimized for each image. A rotated patch is cropped to the threat's rectangle.

    Args:
        image: The path of the patch, which `fit` writes.
        rotation: The maximum angle in either direction, in degrees.
        least_scale: The minimum scale. The maximum is 1.
    """

    name = "universal-patch"
    threats = Patch
    takes_target = False
    image: str = "patch.png"
    rotation: float = 22.5
    least_scale: float = 0.8

    def __post_init__(self) -> None:
        validate_parameter("rotation", self.rotation, 0 <= self.rotation <= 180, "in [0, 180]", self)
        validate_fraction("least_scale", self.least_scale, self, allow_zero=False)
        self.image = str(Path(self.image).expanduser())

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Patch, seed: int) -> Tensor:
        return self.apply_patch(x, self._load_content(x, threat), threat, seed)

    def apply_patch(self, x: Tensor, content: Tensor, threat: Patch, seed: int) -> Tensor:
        """Differentiably overlay the (channels, height, width) `content`, with values in [0, 1], on the images `x`."""
        height, width = threat.dimensions
        low, high = threat.valid_range
        location_uniform, angle_uniform, scale_uniform = SampleDraws(x, seed).uniform((3,), "pose").unbind(1)
        angle = (2 * angle_uniform - 1) * math.radians(self.rotation)
        scale = 1 - scale_uniform * (1 - self.least_scale)
        cos = angle.cos() / scale
        sin = angle.sin() / scale
        zero = torch.zeros_like(angle)
        inverse_transform = torch.stack([cos, -sin * height / width, zero, sin * width / height, cos, zero], 1)
        # The last channel is the opacity.
        overlay = torch.cat([low + (high - low) * content, torch.ones_like(content[:1])]).expand(len(x), -1, -1, -1)
        grid = F.affine_grid(inverse_transform.view(-1, 2, 3), list(overlay.shape), align_corners=False)
        overlay = F.grid_sample(overlay, grid, align_corners=False)
        locations = (location_uniform * math.prod(threat.count_locations(x))).long()
        mask = threat.build_mask(x, locations).expand_as(x)
        background = x[mask].view(len(x), -1, height, width)
        blended = overlay[:, :-1] + (1 - overlay[:, -1:]) * background
        return x.masked_scatter(mask, blended.clamp(low, high))

    def fit(
        self,
        network: nn.Module,
        batches: Iterable[Sequence[Tensor]],
        threat: Patch,
        *,
        target: int | None = None,
        rate: float = 0.05,
        seed: int = 0,
    ) -> Tensor:
        """Optimize a mid-gray patch with one step of Adam for each batch (x, y), save it at `image`, and return it.

        Args:
            target: The target class. By default any class other than the label is a success.
            rate: The learning rate, as a fraction of the valid range.
        """
        validate_positive("rate", rate)
        content = None
        optimizer = None
        for step, (x, y) in enumerate(batches):
            with self.prepare_inputs(network, x, y, threat, None, seed) as (classifier, x, goal, _):
                if content is None or optimizer is None:
                    require(x.shape[1] in (1, 3), f"A universal patch needs 1 or 3 channels; got {x.shape[1]}.")
                    content = x.new_full((x.shape[1], *threat.dimensions), 0.5, requires_grad=True)
                    optimizer = torch.optim.Adam([content], rate)
                scores = classifier(self.apply_patch(x, content, threat, derive_seed(seed, step)))
                content.grad = compute_input_gradient(_compute_fit_loss(scores, goal, target), content)
                optimizer.step()
                content.data.clamp_(0, 1)
        if content is None:
            raise InputError("There is nothing to fit a patch on: `batches` yielded no samples.")
        self._save_content(content)
        return self._load_content(x, threat)

    def _save_content(self, content: Tensor) -> None:
        pixels = (content.detach() * 255).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy()
        with open_atomic(Path(self.image)) as file:
            Image.fromarray(pixels).save(file, "png")

    def _load_content(self, x: Tensor, threat: Patch) -> Tensor:
        """Read the patch as (channels, height, width) values in [0, 1], with the dtype and device of `x`."""
        try:
            with Image.open(self.image) as image:
                pixels = np.atleast_3d(np.array(image.convert("L" if x.shape[1] == 1 else "RGB")))
        except OSError as error:
            raise InputError(f"Cannot read the patch {self.image}: {error}.") from error
        expected_shape = (*threat.dimensions, x.shape[1])
        require(
            pixels.shape == expected_shape,
            f"The patch {self.image} has shape {pixels.shape}, but {threat} needs {expected_shape}.",
        )
        return torch.from_numpy(pixels).permute(2, 0, 1).to(x) / 255


def _compute_fit_loss(scores: Tensor, goal: Criterion, target: int | None) -> Tensor:
    """Return the (batch,) losses that `UniversalPatch.fit` minimizes."""
    if target is None:
        # This is -log(1 - p_y), whose gradient vanishes on an image that is already misclassified.
        return F.softplus(-log_odds_loss(scores, goal, None)[0])
    class_count = scores.shape[1]
    validate_parameter("target", target, 0 <= target < class_count, f"a class from 0 to {class_count - 1}")
    return -scores.log_softmax(1)[:, target]
