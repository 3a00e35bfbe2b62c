"""Reads the command line of `train` and `evaluate`: the --config files, and the `--section.key VALUE` overrides."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import yaml
from jsonargparse import ArgumentParser

from certlight.errors import InputError, require
from certlight.trainers.config.class_references import NAME_KEYS, NAME_LIST_KEYS
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.config.keys import format_error
from certlight.trainers.config.layers import ConfigLayer, merge_recursively, unflatten_key
from certlight.trainers.config.paths import make_import_paths_absolute
from certlight.trainers.config.schema import is_inside_value, to_config_dict, validate_keys
from certlight.trainers.config.yaml_io import is_text_key, parse_value

_SOURCE = "the command line"


@dataclass
class ConfigArguments:
    """A command line, split but not yet parsed.

    Attributes:
        overrides: Each dotted key with the text of its value, which is None if the value is missing.
    """

    config_names: list[str] = field(default_factory=list)
    overrides: list[tuple[str, str | None]] = field(default_factory=list)
    prints_config: bool = False
    prints_help: bool = False

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "ConfigArguments":
        """Split `words`. Only a word that starts with `--` is a key, so that -8/255 is a value."""
        arguments = cls()
        remaining_words = list(words)
        while remaining_words:
            word = remaining_words.pop(0)
            if word in ("-h", "--help"):
                arguments.prints_help = True
                continue
            if word == "--print_config":
                arguments.prints_config = True
                continue
            require(word.startswith("--"), f"Unexpected argument '{word}'. Give a setting as --section.key VALUE.")
            key, separator, text = word.removeprefix("--").partition("=")
            value = text if separator else None
            if value is None and remaining_words and not remaining_words[0].startswith("--"):
                value = remaining_words.pop(0)
            if key == "config":
                require(value, "--config needs the path of a file or the name of a recipe.")
                arguments.config_names.append(str(value))
            else:
                arguments.overrides.append((key, value))
        return arguments

    def preparse_overrides(self) -> ConfigLayer:
        """Return only the overrides that decide which classes are imported. Reading them needs no parser."""
        settings: ConfigDict = {}
        for key, text in self.overrides:
            if key in (*NAME_KEYS, *NAME_LIST_KEYS, "data.root"):
                settings = merge_recursively(settings, _parse_override(key, text))
        return ConfigLayer(_SOURCE, make_import_paths_absolute(settings), is_trusted=True)

    def parse_overrides(self, parser: ArgumentParser, valid_keys: list[str]) -> ConfigLayer:
        """Return all the overrides. Text keys and the entries of mappings bypass `parser`.

        It would leave `--network.args.batch_norm false` as text, and read `--wandb.tags [no]` as a boolean.
        """
        validate_keys([key for key, _ in self.overrides], valid_keys, _SOURCE)
        typed_arguments = []
        direct_settings: ConfigDict = {}
        for key, text in self.overrides:
            require(text is not None, f"--{key} needs a value.")
            if is_text_key(key) or is_inside_value(key, valid_keys):
                direct_settings = merge_recursively(direct_settings, _parse_override(key, text))
            else:
                typed_arguments.append(f"--{key}={text}")
        typed_settings = to_config_dict(parser.parse_args(typed_arguments, defaults=False))
        settings = merge_recursively(typed_settings, direct_settings)
        return ConfigLayer(_SOURCE, make_import_paths_absolute(settings), is_trusted=True)


def _parse_override(key: str, text: str | None) -> ConfigDict:
    if text is None or not (text or is_text_key(key)):
        raise InputError(f"--{key} needs a value.")
    if ".py:" in text and key in NAME_KEYS:
        return unflatten_key(key, text)  # a path need not be valid YAML
    try:
        return unflatten_key(key, parse_value(key, text))
    except yaml.YAMLError as error:
        raise InputError(f"Cannot read the value of --{key}: {format_error(error)}") from error
