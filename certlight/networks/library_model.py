"""The interface to the architectures and published weights of a model library."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import nn

from certlight.networks.class_names import ClassNames
from certlight.networks.preprocessing import ImageResize

Normalization = tuple[list[float], list[float]]


@dataclass
class LibraryModel(ABC):
    """One model of timm, torchvision or transformers. Building it runs no code from outside that library.

    Attributes:
        name: The value of `network.name`.
        args: The value of `network.args`.
    """

    name: str
    args: dict[str, Any]

    @property
    def implies_pretrained(self) -> bool:
        """Whether `name` and `args` select published weights without `network.pretrained`."""
        return False

    @property
    def implies_normalization(self) -> bool:
        """Whether the publisher's normalization also applies to weights from elsewhere."""
        return True

    def get_pretrained_args(self) -> dict[str, Any]:
        """Return `args`, with whatever selects the published weights."""
        return self.args

    @abstractmethod
    def build(self, channels: int, class_count: int, pretrained: bool) -> nn.Module:
        """Build the model. If `class_count` is not the published count, a pretrained model gets a random head."""

    @abstractmethod
    def get_class_names(self) -> ClassNames:
        """Return the names of each logit of the published head. The list is empty if there is no head."""

    @abstractmethod
    def get_image_resize(self) -> ImageResize:
        """Return the publisher's resize and crop for evaluation."""

    @abstractmethod
    def get_normalization(self) -> Normalization:
        """Return the publisher's per-channel mean and standard deviation, for inputs in [0, 1]."""
