"""Writes config-reference.md and api.md from the source. Run it as `python -m docs.generate_reference`."""

import enum
import inspect
import json
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from certlight.attacks import ATTACKS, GradientAttack
from certlight.certifiers import CERTIFIERS
from certlight.defenses import DEFENSES
from certlight.modules import OBJECTIVES
from certlight.threats import THREATS
from certlight.trainers.config.identity import is_runtime_setting
from certlight.trainers.config.keys import ConfigKey, format_default, format_type, get_config_keys
from certlight.trainers.config.schema import (
    DEFAULT_OBJECTIVE,
    RESERVED_TRAINER_KEYS,
    TRAINER_DEFAULTS,
    get_objective_keys,
    get_summary,
    list_sections,
)
from certlight.trainers.config.settings import DEFAULT_THREAT

DOCS_DIRECTORY = Path(__file__).parent
PUBLIC_PACKAGES = (
    "certlight",
    "certlight.threats",
    "certlight.attacks",
    "certlight.certifiers",
    "certlight.defenses",
    "certlight.evaluation",
    "certlight.bounds",
    "certlight.networks",
    "certlight.audio",
    "certlight.modules",
    "certlight.modules.parts",
    "certlight.datamodules",
    "certlight.trainers.callbacks",
)
_NOTICE = "This page is generated from the source by `python -m docs.generate_reference`."
_TRAINER_URL = "https://lightning.ai/docs/pytorch/stable/common/trainer.html#trainer-flags"
_CONFIG_INTRODUCTION = """\
A key is set in a YAML file under its section, or on the command line as `--section.key VALUE`. The defaults are those
without a `--config`. A key marked *runtime* may change when a run is resumed; the others define the experiment.

Wherever an objective, threat, defense, attack or certifier is named, your own class can be given as `file.py:Class` or
`package.module.Class`. Its constructor's parameters are then its keys, and `--help` lists them."""


def format_config_reference() -> str:
    """Return the text of config-reference.md."""
    blocks = ["# Config reference", _NOTICE, _CONFIG_INTRODUCTION]
    for section in list_sections(DEFAULT_OBJECTIVE, DEFAULT_THREAT):
        blocks.append(f"## `{section.name}`" if section.name else "## Top-level keys")
        if section.name == "threat":
            blocks.append(_format_key_table(section.keys[:1], "threat."))
            for kind, cls in THREATS.items():
                blocks += _format_component(kind, cls, get_config_keys(cls))
        elif section.name == "objective":
            blocks.append(_format_key_table(section.keys[:1], "objective."))
            for name, cls in OBJECTIVES.items():
                blocks += _format_component(name, cls, get_objective_keys(name))
        else:
            blocks += [_escape_text(section.summary), _format_key_table(section.keys, section.prefix)]
        if section.name == "trainer":
            blocks += _format_lightning_keys()

    blocks += ["## Defenses", "`network.defense` is one of these names, and its keys go in `network.defense_args`."]
    for name, cls in DEFENSES.items():
        blocks += _format_component(name, cls, get_config_keys(cls, ("network",)))
    blocks += _format_attacks()
    blocks += ["## Certifiers", "An entry of `evaluation.certifiers` is a name, or `{name: NAME, KEY: VALUE}`."]
    for name, cls in CERTIFIERS.items():
        blocks += _format_component(name, cls, get_config_keys(cls))
    return _join_blocks(blocks)


def _format_lightning_keys() -> Iterator[str]:
    yield f"The other keys are the [arguments of Lightning's Trainer]({_TRAINER_URL}). These have another default:"
    rows = [(f"`trainer.{key}`", f"`{json.dumps(value)}`") for key, value in TRAINER_DEFAULTS.items()]
    yield _format_table(("Key", "Default"), rows)
    yield "These cannot be set:"
    yield _format_table(("Key", "Reason"), [(f"`trainer.{key}`", text) for key, text in RESERVED_TRAINER_KEYS.items()])


def _format_attacks() -> Iterator[str]:
    yield "## Attacks"
    yield "An entry of `evaluation.attacks` is a name, or `{name: NAME, KEY: VALUE}`."
    shared_keys = get_config_keys(GradientAttack)
    yield "### Keys of all gradient attacks"
    yield _format_key_table(shared_keys)
    for name, cls in ATTACKS.items():
        keys = get_config_keys(cls)
        if issubclass(cls, GradientAttack):
            keys = tuple(key for key in keys if key not in shared_keys)
            exceptions = " These are additional, or differ:" if keys else ""
            note = f"It has the [keys of all gradient attacks](#keys-of-all-gradient-attacks).{exceptions}"
            yield from _format_component(name, cls, keys, note)
        else:
            yield from _format_component(name, cls, keys)


def _format_component(name: str, cls: type, keys: tuple[ConfigKey, ...], note: str = "") -> list[str]:
    note = note or ("" if keys else "It has no keys.")
    return [f"### `{name}`", f"{_escape_text(_get_own_summary(cls))} {note}".strip(), _format_key_table(keys)]


def _format_key_table(keys: Iterable[ConfigKey], prefix: str = "") -> str:
    rows = []
    for key in keys:
        marker = " *runtime*" if is_runtime_setting(prefix + key.name) else ""
        default = "required" if key.is_required else f"`{format_default(key)}`"
        name = f"`{prefix}{key.name}`{marker}"
        rows.append((name, f"`{format_type(key.annotation)}`", default, _escape_text(key.description)))
    return _format_table(("Key", "Type", "Default", "Description"), rows)


def format_api_reference() -> str:
    """Return the text of api.md. A name that several packages export is described under the first."""
    introduction = "It lists what each package exports. The docstrings give the arguments, shapes and units."
    blocks = ["# Python API", f"{_NOTICE} {introduction}"]
    first_packages: dict[int, str] = {}
    for package_name in PUBLIC_PACKAGES:
        package = import_module(package_name)
        blocks += [f"## `{package_name}`", _escape_text(get_summary(package))]
        repeated_names = []
        constant_names = []
        for name in package.__all__:
            member = getattr(package, name)
            if not _is_own_definition(member):
                constant_names.append(f"`{name}`")
            elif first_packages.setdefault(id(member), package_name) != package_name:
                repeated_names.append(f"`{name}`")
            else:
                blocks += _format_definition(name, member)
        if repeated_names or constant_names:
            blocks.append(f"### Other names in `{package_name}`")
        if repeated_names:
            blocks.append(f"Described above: {', '.join(repeated_names)}.")
        if constant_names:
            blocks.append(f"Constants, modules and type aliases: {', '.join(constant_names)}.")
    return _join_blocks(blocks)


def _is_own_definition(member: Any) -> bool:
    return (inspect.isclass(member) or inspect.isfunction(member)) and member.__module__.startswith("certlight")


def _format_definition(name: str, member: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isfunction(member):
        yield f"`{name}{_format_signature(member)}`"
        yield _escape_text(get_summary(member))
        return
    own_classes = [base for base in member.__mro__ if _is_own_definition(base)]
    has_constructor = any("__init__" in vars(base) or "_fields" in vars(base) for base in own_classes)
    if has_constructor and not issubclass(member, enum.Enum) and not getattr(member, "_is_protocol", False):
        yield f"`{name}{_format_signature(member)}`"
    base_note = f" It derives from `{own_classes[1].__name__}`." if len(own_classes) > 1 else ""
    yield f"{_escape_text(_get_own_summary(member))}{base_note}".strip()
    yield "\n".join(_format_methods(member))


def _format_methods(cls: type) -> Iterator[str]:
    """Yield a list item for each public method and property that `cls` itself defines with a docstring."""
    for name, attribute in vars(cls).items():
        function = attribute.fget if isinstance(attribute, property) else getattr(attribute, "__func__", attribute)
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and inspect.isfunction(function) and function.__doc__:
            signature = "" if isinstance(attribute, property) else _format_signature(function)
            yield f"- `{name}{signature}`: {_escape_text(get_summary(function))}"


def _format_signature(function: Any) -> str:
    """Return the parameters and their defaults. Annotations are omitted, since their text varies between versions."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in ("self", "cls"):
            continue
        default = parameter.default
        if default is not parameter.empty and not _is_literal(default):
            default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _get_own_summary(cls: type) -> str:
    """Return the summary of `cls`, unless that is the signature that a dataclass has in place of a docstring."""
    summary = get_summary(cls)
    return "" if summary.startswith(f"{cls.__name__}(") else summary


def _escape_text(text: str) -> str:
    """Escape the characters that Markdown would take for HTML or emphasis, outside code spans."""
    parts = text.split("`")
    parts[::2] = [part.replace("<", r"\<").replace("*", r"\*") for part in parts[::2]]
    return "`".join(parts)


def _format_table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    if not rows:
        return ""
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _join_blocks(blocks: Iterable[str]) -> str:
    return "\n\n".join(block for block in blocks if block) + "\n"


PAGES = {"config-reference.md": format_config_reference, "api.md": format_api_reference}

if __name__ == "__main__":
    for file_name, format_page in PAGES.items():
        (DOCS_DIRECTORY / file_name).write_text(format_page(), "utf-8", newline="\n")
