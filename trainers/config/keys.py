"""Derives config keys from a class: the types and defaults from its constructor, and the help from its docstring."""

import collections.abc
import dataclasses
import inspect
import json
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

import docstring_parser
import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_loader

from certlight.errors import InputError, require
from certlight.registry import Registry
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.config.yaml_io import parse_yaml

set_loader("certlight", parse_yaml, exceptions=(yaml.YAMLError,))

_SCALAR_TYPES = (bool, int, float, str, types.NoneType)
_CONTAINER_TYPES = (list, tuple, dict, collections.abc.Sequence, collections.abc.Mapping)
_UNION_TYPES = (typing.Union, types.UnionType)
_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class ConfigKey(NamedTuple):
    """One constructor parameter that a config can set. The `default` of a required key is None."""

    name: str
    annotation: Any
    default: Any
    is_required: bool
    description: str


def create_parser(**keywords: Any) -> ArgumentParser:
    """Return an empty parser that reads values as `parse_yaml` does, and raises `ArgumentError` for invalid ones."""
    return ArgumentParser(parser_mode="certlight", exit_on_error=False, allow_abbrev=False, **keywords)


def get_config_keys(cls: type, supplied_keys: tuple[str, ...] = ()) -> tuple[ConfigKey, ...]:
    """Return the config keys of `cls`, including those of base classes to which it forwards `**kwargs`.

    Only parameters that take plain data are keys. For a parameter of any other type, jsonargparse would import the
    class or function that the value names.

    Args:
        supplied_keys: The parameters that certlight passes itself, such as `network`.
    """
    return _derive_config_keys(cls, supplied_keys)


@cache
def _derive_config_keys(cls: type, supplied_keys: tuple[str, ...]) -> tuple[ConfigKey, ...]:
    descriptions = _read_descriptions(cls)
    keys: dict[str, ConfigKey] = {}
    for base, parameter in _list_parameters(cls):
        if parameter.name not in keys and parameter.name not in supplied_keys:
            keys[parameter.name] = _create_key(base, parameter, descriptions.get(parameter.name, ""))
    own_parameters = inspect.signature(cls).parameters
    skipped_names: set[str | int] = set(supplied_keys)
    for key in keys.values():
        if not (_is_plain_type(key.annotation) and _is_plain_value(key.default)):
            require(
                not (key.is_required and key.name in own_parameters),
                f"{cls.__name__}.{key.name} needs a default, because a config can give only numbers, strings, lists "
                f"and mappings; got the type {key.annotation}.",
            )
            skipped_names.add(key.name)
    # jsonargparse reads the constructor's source to find which parameters `**kwargs` can reach.
    accepted_names = create_parser().add_class_arguments(cls, skip=skipped_names, fail_untyped=False)
    return tuple(key for key in keys.values() if key.name in accepted_names)


def add_config_keys(parser: ArgumentParser, prefix: str, keys: Iterable[ConfigKey]) -> None:
    """Add the option `--{prefix}{name}` for each of `keys`. A required key that is not given is parsed as None."""
    for key in keys:
        annotation = key.annotation | None if key.default is None and key.annotation is not Any else key.annotation
        parser.add_argument(f"--{prefix}{key.name}", type=annotation, default=key.default, help=key.description)


def parse_options(
    registry: Registry[Any], name: str, options: Mapping[str, Any], supplied_keys: tuple[str, ...] = ()
) -> ConfigDict:
    """Return all the options of the component `name`: `options` converted to their types, and the other defaults."""
    registry.validate_options(name, options, supplied_keys)
    keys = get_config_keys(registry.resolve_class(name), supplied_keys)
    parser = create_parser()
    add_config_keys(parser, "", keys)
    try:
        parsed_options = parser.parse_object(dict(options)).as_dict()
    except ArgumentError as error:
        raise InputError(f"Invalid setting of the {registry.component} {name}: {format_error(error)}") from error
    validate_required_keys(f"{registry.component} {name}", keys, parsed_options)
    return parsed_options


def build_component[T](registry: Registry[T], spec: str | Mapping[str, Any]) -> T:
    """Build the component that a config names, after checking the types of its options."""
    name, options = registry.parse_spec(spec)
    return registry.resolve_class(name)(**parse_options(registry, name, options))


def validate_required_keys(owner: str, keys: Iterable[ConfigKey], values: Mapping[str, Any]) -> None:
    """Raise `InputError` if `values` has None for a required key. `owner` names the component in the message."""
    for key in keys:
        require(not key.is_required or values[key.name] is not None, f"The {owner} needs a value for '{key.name}'.")


def format_error(error: Exception) -> str:
    """Return the message of a parser's `error` on one line."""
    return " ".join(str(error).split())


def format_type(annotation: Any) -> str:
    """Return the type of a key as help shows it, such as `list[int] | null` or `test | validation`."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if isinstance(annotation, typing.TypeAliasType):
        return format_type(annotation.__value__)
    if origin is Literal:
        return " | ".join(map(str, arguments))
    if origin in _UNION_TYPES:
        return " | ".join(map(format_type, arguments))
    if origin is not None:
        return f"{origin.__name__.lower()}[{', '.join(map(format_type, arguments))}]"
    if annotation is Ellipsis:
        return "..."
    return "null" if annotation is types.NoneType else str(annotation.__name__).lower()


def format_default(key: ConfigKey) -> str:
    """Return the default of `key` as it would be written in a config."""
    if key.is_required:
        return "required"
    return key.default if isinstance(key.default, str) else json.dumps(key.default)


def _list_parameters(cls: type) -> Iterator[tuple[type, inspect.Parameter]]:
    """Yield each named constructor parameter of `cls` and of its base classes, with the class that declares it."""
    for base in cls.__mro__:
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor):
            parameters = list(inspect.signature(constructor).parameters.values())[1:]
            yield from ((base, parameter) for parameter in parameters if parameter.kind in _KEYWORD_KINDS)


def _create_key(cls: type, parameter: inspect.Parameter, description: str) -> ConfigKey:
    is_required = parameter.default is parameter.empty
    default = None if is_required else parameter.default
    field = getattr(cls, "__dataclass_fields__", {}).get(parameter.name)
    if field is not None and field.default_factory is not dataclasses.MISSING:
        default = field.default_factory()
    return ConfigKey(parameter.name, _resolve_annotation(cls, parameter), default, is_required, description)


def _resolve_annotation(cls: type, parameter: inspect.Parameter) -> Any:
    """Return the type of `parameter`, or `object` if it uses a name that is imported only for type checkers."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    try:
        return typing.get_type_hints(holder, namespace)[parameter.name]
    except NameError:
        return object


def _read_descriptions(cls: type) -> dict[str, str]:
    """Return the help of each parameter, from the nearest class whose docstring describes it."""
    descriptions = {}
    for base in reversed(cls.__mro__[:-1]):
        if base.__module__.startswith(("torch.", "pytorch_lightning.", "lightning_fabric.")):
            continue
        for owner in (base, vars(base).get("__init__")):
            for parameter in docstring_parser.parse(owner.__doc__ or "" if owner else "").params:
                if parameter.args[0] != "attribute" or parameter.arg_name not in descriptions:
                    descriptions[parameter.arg_name] = " ".join((parameter.description or "").split())
    return descriptions


def _is_plain_type(annotation: Any) -> bool:
    if isinstance(annotation, typing.TypeAliasType):
        return _is_plain_type(annotation.__value__)
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return _is_plain_value(arguments)
    if origin in (*_CONTAINER_TYPES, *_UNION_TYPES):
        return all(argument is Ellipsis or _is_plain_type(argument) for argument in arguments)
    return annotation is Any or annotation in _SCALAR_TYPES


def _is_plain_value(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain_value(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain_value, value))
    return type(value) in _SCALAR_TYPES
