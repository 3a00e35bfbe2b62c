"""Makes a vision transformer skip the tokens that an ablation masks completely."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.errors import InputError


def find_vision_transformer(network: nn.Module) -> Any:
    """Return the timm `VisionTransformer` inside `network`."""
    from timm.models import VisionTransformer  # slow to import

    for module in network.modules():
        if isinstance(module, VisionTransformer) and not module.dynamic_img_size:
            return module
    raise InputError(
        "drop_tokens needs a timm VisionTransformer with a fixed image size, such as vit_* or deit_*; this network "
        "contains none."
    )


@contextmanager
def drop_masked_tokens(transformer: Any, mask: Tensor) -> Iterator[None]:
    """Keep only the prefix tokens and those with a retained pixel of the (height, width) `mask`.

    Tokens are dropped after the position embedding has been added.
    """
    is_visible = F.adaptive_max_pool2d(mask[None].float(), transformer.patch_embed.grid_size).flatten() > 0
    keep_mask = torch.cat([is_visible.new_ones(transformer.num_prefix_tokens), is_visible])
    token_indices = keep_mask.nonzero()[:, 0]
    with transformer.patch_drop.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, token_indices)):
        yield
