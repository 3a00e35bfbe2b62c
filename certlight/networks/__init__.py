"""Networks that take inputs in the threat's valid range and return logits."""

from certlight.networks.architectures import (
    ARCHITECTURES,
    cnn,
    cnn7,
    gowal_large,
    gowal_medium,
    gowal_small,
    mlp,
    resnet,
)
from certlight.networks.bagnet import bagnet9, bagnet17, bagnet33, small_bagnet
from certlight.networks.initialization import ibp_init
from certlight.networks.layers import Normalize, Resize
from certlight.networks.model_config import ModelConfig

__all__ = [
    "ARCHITECTURES",
    "ModelConfig",
    "Normalize",
    "Resize",
    "bagnet9",
    "bagnet17",
    "bagnet33",
    "cnn",
    "cnn7",
    "gowal_large",
    "gowal_medium",
    "gowal_small",
    "ibp_init",
    "mlp",
    "resnet",
    "small_bagnet",
]
