"""The keys that a config may have, which depend on its objective and its threat."""

import json
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import pytorch_lightning as pl
from jsonargparse import ArgumentParser, Namespace

from certlight.datamodules import DataSettings
from certlight.errors import InputError, find_closest_name
from certlight.modules import OBJECTIVE_REGISTRY, OBJECTIVES, OptimizerSettings
from certlight.threats import THREAT_REGISTRY, THREATS
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.config.keys import ConfigKey, add_config_keys, create_parser, get_config_keys
from certlight.trainers.config.settings import EvaluationSettings, NetworkSettings, TrainerExtras, WandbSettings
from certlight.utils.chunking import MemoryLimits

DEFAULT_OBJECTIVE = "standard"
# The key of `objective` in which the run of an external objective stores that class's `target_metric`.
TARGET_METRIC_KEY = "target_metric"

# The arguments of Lightning's Trainer that certlight sets itself, each with the reason.
RESERVED_TRAINER_KEYS = {
    "plugins": "certlight supplies the checkpoint and cluster plugins",
    "enable_checkpointing": "every run writes last.ckpt and best.ckpt",
    "default_root_dir": "use --out",
    "use_distributed_sampler": "certlight shards the data itself",
    "sync_batchnorm": "BatchNorm always uses the global batch",
    "inference_mode": "attacks need gradients",
    "limit_test_batches": "use evaluation.samples",
    "limit_predict_batches": "use evaluation.samples",
    "overfit_batches": "use trainer.limit_train_batches",
    "reload_dataloaders_every_n_epochs": "the order of batches already depends on the epoch",
    "barebones": "it would disable checkpoints",
    "model_registry": "use wandb.checkpoint",
}
# The arguments of Lightning's Trainer that have another default in certlight.
TRAINER_DEFAULTS = {
    "max_epochs": 10,
    "devices": 1,
    "log_every_n_steps": 20,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_progress_bar": True,
}
_TOP_LEVEL_KEYS = (
    ConfigKey("seed", int, 0, False, "The seed of initialization, sample order, augmentation and attacks."),
    ConfigKey("out", str | None, None, False, "The output directory. Repeating it resumes. By default a new one."),
)
# The names that other tools give to a setting, and the sections that are commonly taken for a key.
_SYNONYMS = {
    "data.source": ("data", "dataset"),
    "evaluation.attacks": ("attack",),
    "network.name": ("network", "model", "arch", "architecture"),
    "network.weights": ("checkpoint", "ckpt", "ckpt_path"),
    "objective.name": ("objective", "method"),
    "optimizer.lr": ("lr", "learning_rate"),
    "optimizer.name": ("optimizer",),
    "out": ("output", "output_dir", "out_dir", "resume"),
    "threat.eps": ("eps", "epsilon"),
    "threat.kind": ("threat", "norm"),
    "trainer.accelerator": ("device",),
    "trainer.devices": ("gpus",),
    "trainer.max_epochs": ("epochs", "num_epochs"),
    "data.batch_size": ("batch_size",),
    "data.workers": ("num_workers",),
}


class ConfigSection(NamedTuple):
    """A section of a config. The top-level keys are in the section with the empty name."""

    name: str
    summary: str
    keys: tuple[ConfigKey, ...]

    @property
    def prefix(self) -> str:
        return f"{self.name}." if self.name else ""


def get_summary(cls: Any) -> str:
    """Return the first paragraph of the docstring of a class or function, on one line."""
    return " ".join((cls.__doc__ or "").partition("\n\n")[0].split())


def get_objective_keys(name: str) -> tuple[ConfigKey, ...]:
    """Return the keys of the objective `name`, which is imported if it is external."""
    cls = OBJECTIVE_REGISTRY.resolve_class(name)
    keys = get_config_keys(cls, ("network", "threat", "optimizer", "seed", "name", TARGET_METRIC_KEY))
    if name in OBJECTIVES:
        return keys
    description = "The accuracy by which runs are ranked. It is stored, so that a comparison needs no external code."
    return (
        *keys,
        ConfigKey(TARGET_METRIC_KEY, Literal["attacked", "certified"], cls.target_metric, False, description),
    )


def list_sections(objective_name: str | None, threat_kind: str) -> list[ConfigSection]:
    """Return certlight's own keys, by section. An external objective or threat is imported.

    Args:
        objective_name: None if the objective must not be imported. `objective` then accepts any keys.
    """
    threat_class = THREAT_REGISTRY.resolve_class(threat_kind)
    threat_keys = (_create_choice_key("kind", threat_kind, THREATS), *get_config_keys(threat_class))
    if objective_name is None:
        description = "The settings of an external objective, which an evaluation does not import."
        objective_section = ConfigSection("", "", (ConfigKey("objective", dict, {}, False, description),))
    else:
        objective_keys = (_create_choice_key("name", objective_name, OBJECTIVES), *get_objective_keys(objective_name))
        objective_summary = get_summary(OBJECTIVE_REGISTRY.resolve_class(objective_name))
        objective_section = ConfigSection("objective", objective_summary, objective_keys)
    return [
        ConfigSection("", "", _TOP_LEVEL_KEYS),
        _create_section("data", DataSettings),
        _create_section("network", NetworkSettings),
        ConfigSection("threat", get_summary(threat_class), threat_keys),
        objective_section,
        _create_section("optimizer", OptimizerSettings),
        _create_section("evaluation", EvaluationSettings),
        _create_section("trainer", TrainerExtras),
        _create_section("wandb", WandbSettings),
        _create_section("memory", MemoryLimits),
    ]


def _create_choice_key(key: str, default: str, built_in_names: Iterable[str]) -> ConfigKey:
    description = f"One of {', '.join(built_in_names)}; or your own class, as file.py:Class or package.module.Class."
    return ConfigKey(key, str, default, False, description)


def _create_section(name: str, cls: type) -> ConfigSection:
    return ConfigSection(name, get_summary(cls), get_config_keys(cls))


def build_config_parser(sections: Iterable[ConfigSection]) -> ArgumentParser:
    """Return the parser of the keys of `sections` and of Lightning's Trainer."""
    parser = create_parser(add_help=False)
    for section in sections:
        add_config_keys(parser, section.prefix, section.keys)
    add_lightning_keys(parser)
    return parser


def add_lightning_keys(parser: ArgumentParser) -> None:
    """Add the keys of `trainer` that are passed to Lightning unchanged."""
    skipped_names: set[str | int] = {*RESERVED_TRAINER_KEYS, *(key.name for key in get_config_keys(TrainerExtras))}
    parser.add_class_arguments(pl.Trainer, "trainer", skip=skipped_names, as_group=False)
    parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})


def to_config_dict(namespace: Namespace) -> ConfigDict:
    """Return a parser's result as nested dictionaries, with lists in place of tuples."""
    return json.loads(json.dumps(namespace.as_dict()))


def validate_keys(keys: Iterable[str], valid_keys: list[str], source: str) -> None:
    """Reject a dotted key that is neither one of `valid_keys` nor inside the value of one.

    Args:
        source: Where the keys were given, for the error message.
    """
    for key in keys:
        section, _, name = key.partition(".")
        if section == "trainer" and name in RESERVED_TRAINER_KEYS:
            raise InputError(f"{key} cannot be set: {RESERVED_TRAINER_KEYS[name]}.")
        if key not in valid_keys and not is_inside_value(key, valid_keys):
            raise InputError(f"In {source}: unknown key '{key}'.{_format_hint(key, valid_keys)}")


def is_inside_value(key: str, valid_keys: Iterable[str]) -> bool:
    """Return whether `key` addresses an entry of a mapping, as `network.args.hidden` does."""
    return any(key.startswith(f"{valid_key}.") for valid_key in valid_keys)


def _format_hint(key: str, valid_keys: list[str]) -> str:
    suggestion = _suggest_key(key.replace("-", "_"), valid_keys)
    if suggestion is not None:
        return f" Did you mean '{suggestion}'?"
    section = key.partition(".")[0]
    if section not in ("objective", "threat"):
        return ""
    section_keys = [valid_key for valid_key in valid_keys if valid_key.startswith(f"{section}.")]
    return f" The keys of this {section} are {', '.join(section_keys)}."


def _suggest_key(key: str, valid_keys: list[str]) -> str | None:
    section, _, name = key.rpartition(".")
    for valid_key, synonyms in _SYNONYMS.items():
        if name in synonyms and valid_key.startswith(section):
            return valid_key if valid_key in valid_keys else None
    return find_closest_name(key, valid_keys)
