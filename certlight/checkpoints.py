"""Reads and writes checkpoints and weights. Nothing here executes anything from a file."""

import io
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certlight.defenses import DEFENSE_REGISTRY
from certlight.errors import InputError, require
from certlight.networks.model_config import ModelConfig, runs_foreign_code
from certlight.utils.atomic_io import hash_file, open_atomic
from certlight.utils.importing import check_named_by_user, strip_import_directory
from certlight.utils.tensor_files import DamagedFileError, load_tensor_file

# The format of results.json and sweep.json.
FORMAT = 1
# The format of checkpoints and model.json. Format 2 adds `ModelConfig.image_resize` and `ModelConfig.drops_alpha`.
CHECKPOINT_FORMAT = 2
EXPORT_MANIFEST = "model.json"

_BACKBONE_PREFIX = "network.backbone."
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WEIGHTS_FILES = ("best.ckpt", "last.ckpt", "weights.safetensors")


def save_checkpoint(contents: Any, path: Path) -> None:
    """Write `contents` atomically with `torch.save`."""
    # Serialize in memory first, because torch reports a full disk as an unrelated RuntimeError.
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    with open_atomic(path) as file:
        file.write(buffer.getbuffer())


def load_checkpoint(path: Path) -> Any:
    """Return the tensors and plain data in a torch or safetensors file, on the CPU. See `load_tensor_file`."""
    return load_tensor_file(path)


def check_format(version: object, path: Path) -> None:
    """Reject a results.json or sweep.json whose format is `version`, unless this release reads that."""
    require(
        version == FORMAT, f"{path} has format {version}, and this certlight reads format {FORMAT}. Upgrade certlight."
    )


def check_checkpoint_format(version: object, path: Path) -> None:
    """Reject a checkpoint or model.json whose format is `version`, unless this release reads that."""
    require(
        version in range(1, CHECKPOINT_FORMAT + 1),
        f"{path} has format {version}, and this certlight reads formats 1 to {CHECKPOINT_FORMAT}. Upgrade certlight.",
    )


def parse_model_config(description: Any, path: Path) -> ModelConfig:
    """Return the network that a model.json, or the `certlight` entry of the checkpoint `path`, describes."""
    try:
        check_checkpoint_format(description["format"], path)
        model_config = ModelConfig.from_dict(description["network"])
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} has an invalid description of its network: {error!r}.") from error
    if description["format"] == 1:
        model_config.drops_alpha = True
    return model_config


def read_weights(path: Path) -> tuple[dict[str, Tensor], ModelConfig | None]:
    """Return a backbone's state dict, and its `ModelConfig` if certlight wrote the file.

    `path` is a run directory, a checkpoint, an export, or a state dict from elsewhere.
    """
    path = get_weights_path(path)
    contents = load_checkpoint(path)
    require(isinstance(contents, Mapping), f"{path} holds a {type(contents).__name__}, not a state dict.")
    if "certlight" not in contents:
        return dict(_find_state_dict(contents, path)), _read_exported_config(path)
    model_config = parse_model_config(contents["certlight"], path)
    state = {
        key.removeprefix(_BACKBONE_PREFIX): value
        for key, value in contents["state_dict"].items()
        if key.startswith(_BACKBONE_PREFIX)
    }
    return state, model_config


def get_weights_path(path: Path) -> Path:
    """Return `path`, or the selected weights file if it is the directory of a run or an export."""
    if not path.is_dir():
        return path
    for name in _WEIGHTS_FILES:
        if (path / name).is_file():
            return path / name
    raise InputError(f"{path} holds no best.ckpt or last.ckpt.")


def _find_state_dict(contents: Mapping[Any, Any], path: Path) -> Mapping[str, Tensor]:
    """Return the weights in a training script's checkpoint, which may be nested beside other entries."""
    for key in _STATE_DICT_KEYS:
        if isinstance(contents.get(key), Mapping):
            return contents[key]
    nested_keys = [key for key, value in contents.items() if _is_state_dict(value)]
    if not nested_keys:
        return contents
    if len(nested_keys) > 1:
        raise InputError(f"{path} holds several state dicts, under the keys {nested_keys}. Save one of them alone.")
    has_own_weights = any(isinstance(value, Tensor) and "." in str(key) for key, value in contents.items())
    return contents if has_own_weights else contents[nested_keys[0]]


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) > 0 and all(isinstance(item, Tensor) for item in value.values())


def _read_exported_config(path: Path) -> ModelConfig | None:
    """Return the network in the model.json beside `path`, if that lists the hash of `path`."""
    manifest_path = path.with_name(EXPORT_MANIFEST)
    if not manifest_path.is_file():
        return None
    text = manifest_path.read_text("utf-8", errors="replace")
    if hash_file(path) not in text:
        return None
    try:
        manifest = json.loads(text)
    except json.JSONDecodeError as error:
        raise DamagedFileError(f"{manifest_path} is damaged or truncated ({error}).") from error
    return parse_model_config(manifest, manifest_path)


def align_state_keys(backbone: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return `state` as `backbone` names it.

    This removes entries that are not weights, such as an epoch, and any prefix that DDP, `torch.compile` or a
    LightningModule put on every key.
    """
    expected_keys = backbone.state_dict().keys()
    aligned = {
        str(key): value
        for key, value in state.items()
        if isinstance(value, Tensor) or key in expected_keys or str(key).endswith("_extra_state")
    }
    while expected_keys.isdisjoint(aligned) and _has_common_prefix(aligned):
        aligned = {key.partition(".")[2]: value for key, value in aligned.items()}
    return aligned


def _has_common_prefix(keys: Collection[str]) -> bool:
    return all("." in key for key in keys) and len({key.partition(".")[0] for key in keys}) == 1


def load_state(backbone: nn.Module, state: Mapping[str, Any], source: Path) -> None:
    """Load the weights `state`, read from the file `source`, into `backbone`. Every key and shape must match."""
    try:
        backbone.load_state_dict(align_state_keys(backbone, state))
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:600]
        raise InputError(f"The weights in {source} do not fit the network. {reason}") from error


def _apply_trusted_names(model_config: ModelConfig, trusted_names: Collection[str], path: Path) -> None:
    """Replace each external name in `model_config` with the caller's, and reject one that the caller has not given."""
    external_names = {}
    if runs_foreign_code(model_config.name):
        external_names["name"] = model_config.name
    if model_config.defense is not None and DEFENSE_REGISTRY.requires_import(model_config.defense):
        external_names["defense"] = model_config.defense
    stored_names = list(external_names.values())
    hint = f"pass trust={stored_names[0] if len(stored_names) == 1 else stored_names!r}"
    moved_names = {strip_import_directory(name): name for name in trusted_names}
    for attribute, name in external_names.items():
        if name not in trusted_names:
            name = moved_names.get(strip_import_directory(name), name)
        check_named_by_user(name, trusted_names, path, hint)
        setattr(model_config, attribute, name)


def load_network(path: Path | str, trust: str | Collection[str] = ()) -> nn.Module:
    """Load the network of a run directory, checkpoint or export, in evaluation mode.

    It includes its normalization, any resizing inside the network, and its defense.

    Args:
        trust: The names of your own network and defense, as in the run's config. No other external class is imported.
            A `file.py:Class` is imported from the path that is given here, so the file may have moved.
    """
    path = Path(path)
    state, model_config = read_weights(path)
    if model_config is None:
        raise InputError(f"{path} holds weights but no description of their network.")
    _apply_trusted_names(model_config, [trust] if isinstance(trust, str) else trust, path)
    with torch.random.fork_rng(devices=[]):
        backbone = model_config.build_backbone()
    network = model_config.add_preprocessing(backbone)
    if any(isinstance(tensor, Tensor) and tensor.dtype == torch.float64 for tensor in state.values()):
        network.double()
    load_state(backbone, state, path)
    return model_config.apply_defense(network).eval()
