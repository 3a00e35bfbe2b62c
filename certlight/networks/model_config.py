"""The description of a network as plain data, from which it can be rebuilt."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from certlight.defenses import DEFENSE_REGISTRY, Defense
from certlight.errors import CertlightError, InputError, make_unknown_name_error, require
from certlight.networks.architectures import ARCHITECTURES
from certlight.networks.huggingface import HUGGING_FACE, HuggingFaceModel
from certlight.networks.layers import LogitSequential, Normalize, Resize, ResizeAndCrop
from certlight.networks.library_model import LibraryModel
from certlight.networks.preprocessing import MAX_IMAGE_SIZE, ImageResize
from certlight.networks.timm_models import TIMM, TimmModel
from certlight.networks.torchvision_models import TorchvisionModel, is_torchvision_classifier
from certlight.utils.importing import import_object, is_import_path, is_library_network
from certlight.utils.validation import validate_parameter

AUDIO_ARCHITECTURES = ("keyword_cnn", "speaker_net", "waveform_cnn")
PUBLISHER_PREFIXES = (TIMM, HUGGING_FACE)

_MAX_LOGITS = 100_000
_MAX_BUILT_IN_PARAMETERS = 1 << 31
# The parameters of a built-in network are counted before they are allocated if one input has more values than this.
_LARGE_INPUT_VALUES = 1 << 18


@dataclass
class ModelConfig:
    """Everything about a network except its weights.

    Attributes:
        name: A built-in, `timm/<model>`, `hf/<repository>`, `package.module.Class` or `file.py:Class`.
        input_shape: The shape of one input, to which the threat applies, before any resizing inside the network.
        classes: The name of each class, in the order of the logits.
        args: The arguments of the constructor.
        mean: With `std`, the normalization that precedes the backbone, if any.
        resize: The height and width to which the network first resizes images bilinearly, if any.
        defense: The defense that is deployed around all of that, if any. It is built with `defense_args`.
        sample_rate: The sample rate in Hz, if the inputs are audio.
        image_resize: The publisher's resize and crop, if any. Image files get it when they are decoded. Inputs of
            another size get it inside the network, unless `resize` is set.
        drops_alpha: Whether image files are decoded without their transparency, as for a format 1 run and the runs
            that continue one.
    """

    name: str
    input_shape: list[int]
    classes: list[str]
    args: dict[str, Any] = field(default_factory=dict)
    mean: list[float] | None = None
    std: list[float] | None = None
    resize: int | None = None
    defense: str | None = None
    defense_args: dict[str, Any] = field(default_factory=dict)
    sample_rate: int | None = None
    image_resize: ImageResize | None = None
    drops_alpha: bool = False

    def __post_init__(self) -> None:
        validate_parameter("network.name", self.name, isinstance(self.name, str), "a string")
        validate_parameter("network.defense", self.defense, isinstance(self.defense, str | None), "a string or None")
        validate_network_size(self.resize, self.args)
        require(
            len(self.classes) <= _MAX_LOGITS,
            f"A network can have at most {_MAX_LOGITS:,} classes; got {len(self.classes):,}.",
        )

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "ModelConfig":
        """Rebuild the result of `dataclasses.asdict`."""
        arguments = dict(fields)
        if arguments.get("image_resize") is not None:
            arguments["image_resize"] = ImageResize.from_dict(arguments["image_resize"])
        return cls(**arguments)

    @property
    def is_built_in(self) -> bool:
        return self.name in ARCHITECTURES or self.name in AUDIO_ARCHITECTURES

    @property
    def channels(self) -> int:
        """The number of channels that the backbone receives, which a defense may change."""
        defense = self.apply_defense(nn.Identity())
        return (
            defense.get_network_channels(self.input_shape[0]) if isinstance(defense, Defense) else self.input_shape[0]
        )

    @property
    def internal_image_resize(self) -> ImageResize | None:
        """`image_resize` if it is a layer of the network, and otherwise None."""
        if self.image_resize is None or self.resize is not None or len(self.input_shape) != 3:
            return None
        return None if tuple(self.input_shape[1:]) == self.image_resize.size else self.image_resize

    def build_backbone(self, pretrained: bool = False) -> nn.Module:
        """Build the network without its preprocessing. With `pretrained`, it has its publisher's weights."""
        with explain_build_errors(self.name, self.args):
            library_model = find_library_model(self.name, self.args)
            if library_model is not None:
                return library_model.build(self.channels, len(self.classes), pretrained)
            require(
                not pretrained,
                f"network.pretrained applies to timm, torchvision and Hugging Face models; got '{self.name}'. "
                "Give other weights as network.weights.",
            )
            if self.is_built_in:
                return self._build_built_in()
            if not is_import_path(self.name):
                valid_names = [*ARCHITECTURES, *AUDIO_ARCHITECTURES, f"{TIMM}{self.name}"]
                if "/" in self.name:
                    valid_names.append(f"{HUGGING_FACE}{self.name}")
                raise make_unknown_name_error("network", self.name, valid_names)
            network = import_object(self.name)(**self.args)
        require(
            isinstance(network, nn.Module), f"'{self.name}' must return an nn.Module; got {type(network).__name__}."
        )
        return network

    def _build_built_in(self) -> nn.Module:
        builder = ARCHITECTURES.get(self.name) or self._get_audio_builder()
        valid_keys = [key for key in inspect.signature(builder).parameters if key != "sample_rate"][2:]
        unknown_keys = [key for key in self.args if key not in valid_keys]
        if unknown_keys:
            require(valid_keys, f"The network '{self.name}' takes no network.args; got '{unknown_keys[0]}'.")
            raise make_unknown_name_error(f"argument of the network '{self.name}':", unknown_keys[0], valid_keys)
        shape = [self.channels, *(self.input_shape[1:] if self.resize is None else (self.resize, self.resize))]
        build_network = partial(builder, shape, len(self.classes), **self.args)
        if self.name in ARCHITECTURES and math.prod(shape) > _LARGE_INPUT_VALUES:
            with torch.device("meta"):
                parameter_count = sum(parameter.numel() for parameter in build_network().parameters())
            require(
                parameter_count <= _MAX_BUILT_IN_PARAMETERS,
                f"The network '{self.name}' would have {parameter_count:,} parameters for inputs of shape {shape}, "
                f"and the limit is {_MAX_BUILT_IN_PARAMETERS:,}. Lower network.resize or data.image_size.",
            )
        return build_network()

    def _get_audio_builder(self) -> Callable[..., nn.Module]:
        from certlight.audio import networks  # jobs on images never import it

        require(self.sample_rate, f"The network '{self.name}' needs audio, or a data.sample_rate.")
        return partial(networks.ARCHITECTURES[self.name], sample_rate=self.sample_rate)

    def add_preprocessing(self, backbone: nn.Module) -> nn.Sequential:
        """Return the network that maps inputs to logits: `resize` and `normalize` if they apply, then `backbone`."""
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        if self.resize is not None:
            layers["resize"] = Resize(self.resize)
        elif self.internal_image_resize is not None:
            layers["resize"] = ResizeAndCrop(self.internal_image_resize, [self.channels, *self.input_shape[1:]])
        if self.mean is not None and self.std is not None:
            channels = self.channels
            require(
                {len(self.mean), len(self.std)} <= {1, channels},
                f"network.mean and network.std need one value, or one for each of the {channels} channels; "
                f"got {self.mean} and {self.std}.",
            )
            layers["normalize"] = Normalize(self.mean, self.std)
        layers["backbone"] = backbone
        return nn.Sequential(layers) if self.is_built_in else LogitSequential(layers)

    def apply_defense(self, network: nn.Module) -> nn.Module:
        """Return the deployed classifier: the result of `add_preprocessing`, inside the defense if there is one.

        This imports an external defense, as `channels` and `build_backbone` do. Check a stored name for trust first.
        """
        if self.defense is None:
            return network
        return DEFENSE_REGISTRY.resolve_class(self.defense)(network, **self.defense_args)


def find_library_model(name: str, args: dict[str, Any]) -> LibraryModel | None:
    """Return the timm, torchvision or Hugging Face model that `name` refers to, or None for any other network."""
    if name.startswith(TIMM):
        return TimmModel(name, args)
    if name.startswith(HUGGING_FACE):
        return HuggingFaceModel(name, args)
    if is_torchvision_classifier(name):
        return TorchvisionModel(name, args)
    return None


def runs_foreign_code(name: str) -> bool:
    """Return whether building the network `name` runs code from outside certlight, torch and the model libraries."""
    return not name.startswith(PUBLISHER_PREFIXES) and is_import_path(name) and not is_library_network(name)


def validate_network_size(resize: int | None, args: Mapping[str, Any]) -> None:
    """Reject a `network.resize` or a `network.args.num_classes` that would exhaust memory."""
    require(
        resize is None or 1 <= resize <= MAX_IMAGE_SIZE,
        f"network.resize must be from 1 to {MAX_IMAGE_SIZE}; got {resize}.",
    )
    class_count = args.get("num_classes")
    require(
        not isinstance(class_count, int) or class_count <= _MAX_LOGITS,
        f"network.args.num_classes must be at most {_MAX_LOGITS:,}; got {class_count}.",
    )


@contextmanager
def explain_build_errors(name: str, args: Mapping[str, Any]) -> Iterator[None]:
    """Convert the errors that invalid `args` cause in a constructor or a model library to an `InputError`."""
    try:
        yield
    except CertlightError:
        raise
    except (TypeError, ValueError, RuntimeError, OSError, MemoryError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"Cannot build the network '{name}' with args {args}: {reason}") from error
