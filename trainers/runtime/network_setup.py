"""Builds the network of a job from its config and weights."""

import math
import shlex
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from certlight.acceleration.memory_format import use_channels_last
from certlight.checkpoints import align_state_keys, get_weights_path, load_state
from certlight.classifier import to_classifier
from certlight.datamodules import DataModule
from certlight.defenses import DEFENSE_REGISTRY
from certlight.errors import CertlightError, InputError, require
from certlight.networks import ARCHITECTURES, ModelConfig
from certlight.networks.library_model import LibraryModel, Normalization
from certlight.networks.model_config import explain_build_errors, find_library_model, runs_foreign_code
from certlight.networks.preprocessing import ImageResize
from certlight.networks.timm_models import TIMM
from certlight.randomness import derive_seed, seed_generators
from certlight.trainers.config.parser import Config
from certlight.trainers.config.settings import NetworkSettings, complete_defense_arguments
from certlight.trainers.runtime.classifier_head import (
    find_resized_head_keys,
    match_published_classes,
    print_notice,
)
from certlight.trainers.runtime.data_setup import match_logit_count
from certlight.trainers.runtime.own_weights import RebuiltBackbone
from certlight.utils.contexts import enable_gradients, use_evaluation_mode
from certlight.utils.importing import check_named_by_user, strip_import_directory

_DEFAULT_NETWORK = "cnn"
_MAX_STATISTICS_SAMPLES = 1000
_MAX_STATISTICS_VALUES = 1 << 23
_MIN_STD = 0.01
# The autograd nodes of operations that only rearrange values.
_RESHAPING_NODES = ("View", "Reshape", "UnsafeView", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone", "Alias")


def loads_own_weights(config: Config) -> bool:
    """Return whether the network may have trained weights without `network.weights`.

    This is true of any user's class or function. `build_network` rejects one whose weights turn out to be random.
    """
    settings = config.network
    if settings.pretrained:
        return True
    if settings.name is None:
        return False
    return runs_foreign_code(settings.name) or _find_pretrained_model(settings) is not None


def resolve_image_resize(config: Config, stored: ModelConfig | None) -> ImageResize | None:
    """Return the resize and crop to apply when image files are decoded, or None to decode them as usual.

    It is that of the run `stored` if there is one, and otherwise the publisher's for a pretrained network. An explicit
    `data.image_size` replaces its size, and keeps its crop fraction and interpolation. An explicit `network.resize`
    disables the publisher's.
    """
    if stored is not None and stored.internal_image_resize is not None:
        return None  # the run's radius is in pixels of inputs that it resizes itself
    return _select_image_resize(config, stored)


def describe_preprocessing(model_config: ModelConfig) -> str:
    """Return one line on what is applied to an input before and after the perturbation."""
    network_steps = []
    if model_config.resize is not None:
        network_steps.append(f"resize to {model_config.resize}x{model_config.resize} (bilinear)")
    elif model_config.internal_image_resize is not None:
        network_steps.append(str(model_config.internal_image_resize))
    if model_config.mean is not None and model_config.std is not None:
        mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (model_config.mean, model_config.std))
        network_steps.append(f"normalize with mean [{mean}] and std [{std}]")
    parts = []
    if model_config.image_resize is not None and model_config.image_resize.size == tuple(model_config.input_shape[1:]):
        parts.append(f"image files: {model_config.image_resize}")
    parts.append(f"attacked input: {'x'.join(map(str, model_config.input_shape))}")
    parts.append(f"added to the network: {', '.join(network_steps) or 'nothing'}")
    return "; ".join(parts)


def build_network(
    config: Config,
    data: DataModule,
    x: Tensor,
    state: dict[str, Tensor] | None,
    stored: ModelConfig | None,
    weights: Path | None,
    training: bool,
    resumed: ModelConfig | None = None,
) -> tuple[nn.Sequential, nn.Module, ModelConfig, Tensor, bool]:
    """Build the network of a job, load its weights, and check it on the batch `x`.

    Args:
        state: With `stored`, the result of `read_weights(weights)`.
        resumed: The network in the last.ckpt from which training resumes. Its preprocessing and head are kept.

    Returns:
        The network, the deployed classifier around it, their description, `x` in the network's dtype, and whether the
        weights are randomly initialized.
    """
    model_config = _create_model_config(config, data, list(x.shape[1:]), stored, weights)
    library_model = find_library_model(model_config.name, model_config.args)
    pretrained_model = _find_pretrained_model(config.network) if state is None else None
    if resumed is not None and library_model is not None:
        model_config.classes = resumed.classes
    elif pretrained_model is not None:
        with explain_build_errors(model_config.name, model_config.args):
            model_config.classes = match_published_classes(pretrained_model, data, training)
    require(
        model_config.classes or not (model_config.is_built_in or library_model),
        f"data.classes must be set for the network {model_config.name}, because the data gives no class count.",
    )

    seed_generators(derive_seed(config.seed, "initialisation"))
    pretrained = state is None and (config.network.pretrained or pretrained_model is not None)
    backbone = model_config.build_backbone(pretrained)
    if state is not None and library_model is not None:
        backbone, state = _fit_head(model_config, backbone, state, data, training, is_run=stored is not None)
    if str(config.config_dict["trainer"]["precision"]).startswith("64"):
        backbone.double()
    if state is not None and weights is not None:
        load_state(backbone, state, get_weights_path(weights))

    is_randomly_initialized = state is None and not pretrained
    rebuilt = None
    if is_randomly_initialized and library_model is None and not model_config.is_built_in:
        rebuilt = RebuiltBackbone.from_backbone(model_config, backbone, derive_seed(config.seed, "second build"))
        is_randomly_initialized = not rebuilt.has_loaded_layer()
        if rebuilt.is_inconclusive and not rebuilt.find_random_keys():
            print_notice(
                data,
                f"'{model_config.name}' sets its own seed or returns one cached network, so its weights cannot be "
                "told from random ones. They are taken as trained weights.",
            )

    _set_preprocessing(model_config, config, data, stored, resumed, is_randomly_initialized and training)
    is_float64 = any(parameter.dtype == torch.float64 for parameter in backbone.parameters())
    dtype = torch.float64 if is_float64 else torch.float32
    network = model_config.add_preprocessing(backbone).to(dtype)
    x = x.to(dtype)
    classifier = model_config.apply_defense(network)
    logit_count = count_logits(classifier, x, model_config)
    if rebuilt is not None and not training:
        rebuilt.validate_for_evaluation(x)
    if logit_count == 2 and classifier is network and not model_config.is_built_in:
        _reject_binary_probability(network, x, model_config.name)
    model_config.classes = match_logit_count(data, logit_count)
    for threat in (config.threat, *config.evaluation.build_threats()):
        threat.validate_network(network)
    if model_config.name in ARCHITECTURES or model_config.name.startswith(TIMM):
        # Other networks may call `view`, which this memory format would break.
        use_channels_last(network)
    return network, classifier, model_config, x, is_randomly_initialized


@torch.no_grad()
def count_logits(network: nn.Module, x: Tensor, model_config: ModelConfig) -> int:
    """Return the number of classes of `network`, from a pass over the first two samples of `x`."""
    try:
        with use_evaluation_mode(network):
            return to_classifier(network)(x[:2]).shape[1]
    except CertlightError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(
            f"The network '{model_config.name}' fails on inputs of shape {model_config.input_shape}: {error}"
        ) from error


def get_published_normalization(model: LibraryModel, channels: int) -> Normalization:
    """Return the publisher's mean and standard deviation, averaged if the network gets another number of channels."""
    with explain_build_errors(model.name, model.args):
        mean, std = model.get_normalization()
    return (mean, std) if len(mean) == channels else ([fmean(mean)], [fmean(std)])


def _find_pretrained_model(settings: NetworkSettings) -> LibraryModel | None:
    """Return the model whose published weights `settings` select, if any."""
    model = find_library_model(settings.name or _DEFAULT_NETWORK, settings.args)
    return model if model is not None and (settings.pretrained or model.implies_pretrained) else None


def _select_image_resize(config: Config, stored: ModelConfig | None) -> ImageResize | None:
    if stored is not None:
        resize = stored.image_resize
    else:
        model = _find_pretrained_model(config.network)
        if model is None or config.network.resize is not None:
            return None
        with explain_build_errors(model.name, model.args):
            resize = model.get_image_resize()
    size = config.data.image_size
    if resize is None or size is None or (stored is not None and stored.internal_image_resize is not None):
        return resize
    return resize.replace_size((size, size) if isinstance(size, int) else (size[0], size[1]))


def _create_model_config(
    config: Config, data: DataModule, input_shape: list[int], stored: ModelConfig | None, weights: Path | None
) -> ModelConfig:
    """Merge the `network` section with the run `stored`. What the section leaves unset is inherited."""
    settings = config.network
    name = settings.name or (stored.name if stored else _DEFAULT_NETWORK)
    require(settings.name or stored or weights is None, f"Say which network {weights} belongs to, with network.name.")
    if settings.name is None and runs_foreign_code(name):
        check_named_by_user(name, (), str(weights), f"add --network.name {shlex.quote(name)}")
    model_config = ModelConfig(
        name, input_shape, data.splits.classes or [], settings.args, settings.mean, settings.std, settings.resize
    )
    if stored is not None:
        model_config.args = settings.args or (stored.args if _is_same_class(name, stored.name) else {})
        model_config.resize = settings.resize or stored.resize
        model_config.mean = settings.mean or stored.mean
        model_config.std = settings.std or stored.std
    library_model = find_library_model(name, model_config.args)
    if settings.pretrained and library_model is not None:
        model_config.args = library_model.get_pretrained_args()
    model_config.sample_rate = data.splits.sample_rate or data.settings.sample_rate
    model_config.defense, model_config.defense_args = _resolve_defense(config, stored, weights)
    return model_config


def _is_same_class(name: str, stored_name: str | None) -> bool:
    """Return whether two names select one class, whose file may have moved."""
    return stored_name is not None and strip_import_directory(name) == strip_import_directory(stored_name)


def _resolve_defense(
    config: Config, stored: ModelConfig | None, weights: Path | None
) -> tuple[str | None, dict[str, Any]]:
    """Return the name of the defense, or None, and its arguments."""
    settings = config.network
    defense = settings.defense or (stored.defense if stored else None)
    require(
        defense or not settings.defense_args,
        f"network.defense_args needs a network.defense; got {settings.defense_args} and no defense.",
    )
    if defense is None or defense == "none":
        return None, {}
    if settings.defense is None and DEFENSE_REGISTRY.requires_import(defense):
        check_named_by_user(defense, (), str(weights), f"add --network.defense {shlex.quote(defense)}")
    inherited_args = stored.defense_args if stored and _is_same_class(defense, stored.defense) else {}
    return defense, complete_defense_arguments(defense, inherited_args | settings.defense_args, config.threat)


def _fit_head(
    model_config: ModelConfig,
    backbone: nn.Module,
    state: dict[str, Tensor],
    data: DataModule,
    training: bool,
    is_run: bool,
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return a library's backbone and its weights with one class count, if `state` has another than the data.

    Fine-tuning replaces the stored head with a random one. Evaluation keeps it, and so does fine-tuning a run that has
    a logit for each of the data's classes.
    """
    state = align_state_keys(backbone, state)
    head_keys = find_resized_head_keys(backbone, state, len(model_config.classes))
    if not head_keys or "num_classes" in model_config.args:
        return backbone, state
    stored_count = len(state[head_keys[-1]])
    covers_labels = all(name.isdecimal() and int(name) < stored_count for name in model_config.classes)
    if not training or (is_run and covers_labels):
        model_config.classes = match_logit_count(data, stored_count)
        return model_config.build_backbone(), state
    print_notice(
        data,
        f"The weights have {stored_count} classes and the data has {len(model_config.classes)}, so "
        f"{', '.join(head_keys)} start from random values.",
    )
    initial_state = backbone.state_dict()
    return backbone, state | {key: initial_state[key] for key in head_keys}


def _set_preprocessing(
    model_config: ModelConfig,
    config: Config,
    data: DataModule,
    stored: ModelConfig | None,
    resumed: ModelConfig | None,
    trains_from_scratch: bool,
) -> None:
    """Set the image decoding of `model_config`, and its normalization unless the config or a run has set that."""
    previous = resumed or stored
    if len(model_config.input_shape) == 3:
        model_config.image_resize = _select_image_resize(config, previous)
    model_config.drops_alpha = previous is not None and previous.drops_alpha
    if resumed is not None:
        model_config.mean = resumed.mean
        model_config.std = resumed.std
    if previous is not None or model_config.mean is not None:
        return
    library_model = find_library_model(model_config.name, model_config.args)
    channels = model_config.channels
    if library_model is not None and library_model.implies_normalization:
        model_config.mean, model_config.std = get_published_normalization(library_model, channels)
    elif model_config.name in ARCHITECTURES and trains_from_scratch and channels == model_config.input_shape[0]:
        model_config.mean, model_config.std = _compute_data_normalization(data, model_config.input_shape)


def _compute_data_normalization(data: DataModule, input_shape: list[int]) -> Normalization:
    """Return the mean and standard deviation of training samples: per channel, or overall for rows of features."""
    sample_count = max(2, min(_MAX_STATISTICS_SAMPLES, _MAX_STATISTICS_VALUES // math.prod(input_shape)))
    x, _ = data.draw_samples("train", sample_count)
    std, mean = torch.std_mean(x.double(), [0, *range(2, x.dim())] if x.dim() > 2 else None)
    return (
        [round(value, 4) for value in mean.flatten().tolist()],
        [max(round(value, 4), _MIN_STD) for value in std.flatten().tolist()],
    )


def _reject_binary_probability(network: nn.Module, x: Tensor, name: str) -> None:
    """Reject a single output that comes from a sigmoid. As a logit it would always predict class 1."""
    with enable_gradients(), use_evaluation_mode(network), torch.random.fork_rng(devices=[]):
        node = network(torch.cat([x[:1], x[-1:]])).grad_fn
    if node is None or not node.name().startswith("ConstantPadNd"):  # `to_logits` pads a single output
        return
    node = node.next_functions[0][0]
    while node is not None and node.name().startswith(_RESHAPING_NODES):
        node = node.next_functions[0][0]
    require(
        node is None or not node.name().startswith("Sigmoid"),
        f"The network '{name}' ends in a sigmoid, so its output is a probability. Return the logit before the sigmoid.",
    )
