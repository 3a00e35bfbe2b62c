"""Formats the `--help` of `train` and `evaluate`: certlight's keys, the selected components', and then Lightning's."""

import argparse
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from certlight.attacks import ATTACK_REGISTRY
from certlight.certifiers import CERTIFIER_REGISTRY
from certlight.defenses import DEFENSE_REGISTRY
from certlight.registry import Registry
from certlight.threats import THREAT_REGISTRY
from certlight.trainers.config.class_references import find_class_references
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.config.keys import ConfigKey, create_parser, format_default, format_type, get_config_keys
from certlight.trainers.config.schema import ConfigSection, add_lightning_keys, get_summary

_MAX_WIDTH = 120
_INTRODUCTION = """\
--config takes a path or the name of a recipe, and may be repeated. The command line takes precedence over every file.
The defaults below are those without a --config; --print_config shows the values in effect.
The keys of the selected objective, threat, defense, attacks and certifiers are included."""
_LIST_REGISTRIES: dict[str, Registry[Any]] = {
    "evaluation.threats": THREAT_REGISTRY,
    "evaluation.attacks": ATTACK_REGISTRY,
    "evaluation.certifiers": CERTIFIER_REGISTRY,
}


def format_help(command: str, sections: Iterable[ConfigSection], config: ConfigDict) -> str:
    """Return the help of `command`. The components that `config` names are imported, so they must be trusted."""
    run_argument = " [RUN]" if command == "evaluate" else ""
    usage = f"usage: certlight {command}{run_argument} [--config FILE] [--print_config] [--section.key VALUE ...]"
    blocks = [usage, _INTRODUCTION]
    for section in sections:
        title = f"{section.name}: {section.summary}" if section.name else ""
        blocks.append(_format_block(title, f"--{section.prefix}", section.keys))
    blocks += dict.fromkeys(_format_component_blocks(config))
    lightning_parser = create_parser(usage=argparse.SUPPRESS, add_help=False)
    add_lightning_keys(lightning_parser)
    lightning_options = lightning_parser.format_help().strip().partition("\n")[2]
    blocks.append(f"trainer: The arguments of Lightning's Trainer.\n{lightning_options}")
    return "\n\n".join(blocks)


def _format_component_blocks(config: ConfigDict) -> Iterator[str]:
    for reference in find_class_references(config):
        name = reference.name
        if reference.key == "network.defense" and name != "none":
            defense_class = DEFENSE_REGISTRY.resolve_class(name)
            keys = get_config_keys(defense_class, ("network",))
            yield _format_block(f"The defense {name}: {get_summary(defense_class)}", "--network.defense_args.", keys)
        elif reference.key in _LIST_REGISTRIES:
            registry = _LIST_REGISTRIES[reference.key]
            cls = registry.resolve_class(name)
            title = f"{reference.key} [{{{registry.name_key}: {name}, KEY: VALUE}}]: {get_summary(cls)}"
            yield _format_block(title, "", get_config_keys(cls))


def _format_block(title: str, prefix: str, keys: Iterable[ConfigKey]) -> str:
    width = min(_MAX_WIDTH, shutil.get_terminal_size().columns)
    lines = textwrap.wrap(title, width, break_long_words=False, break_on_hyphens=False)
    for key in keys:
        default = "required" if key.is_required else f"default: {format_default(key)}"
        lines.append(f"  {prefix}{key.name}  ({format_type(key.annotation)}; {default})")
        lines += textwrap.wrap(key.description, width, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
