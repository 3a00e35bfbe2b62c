"""Runs a typed function as a command, with a parser that is derived from its signature and its docstring.

Positional parameters become positional arguments, and keyword-only ones become options. A `bool` is a flag, a list
takes several words, and a dataclass has an option for each field. Two parameter names are special:

- `overrides` receives every `--key value` that the function does not declare.
- `run_arguments` receives those too, after any positional arguments, as the `evaluate` command takes them.

jsonargparse's subcommands do not suit: they need every command to be imported, and they reject undeclared keys.
"""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal

from docstring_parser import parse_from_object
from jsonargparse import ArgumentError, ArgumentParser

from certlight.errors import InputError, format_suggestion
from certlight.trainers.config.keys import add_config_keys, create_parser, format_error, get_config_keys

_OVERRIDES = "overrides"
_RUN_ARGUMENTS = "run_arguments"
_HELP_OPTIONS = ("-h", "--help")


def run_function(function: Callable[..., object], command: str, words: Sequence[str], usage: str | None = None) -> None:
    """Call `function` with the arguments that the command line `words` give.

    Args:
        command: The words that select the function, such as `audio speakers`.
        usage: The usage line after the command, if the generated one does not suit.
    """
    parameters = inspect.signature(function).parameters
    parser, word_counts = _build_parser(function, command, usage)
    positionals, options, overrides = _split_words(words, word_counts)
    forwarded = {}
    if _RUN_ARGUMENTS in parameters:
        forwarded[_RUN_ARGUMENTS] = [*positionals, *overrides]
        positionals = []
    elif _OVERRIDES in parameters:
        forwarded[_OVERRIDES] = overrides
    elif overrides:
        option = overrides[0].partition("=")[0]
        raise InputError(f"Unknown argument {option} of `{command}`.{format_suggestion(option, word_counts)}")
    try:
        arguments = parser.parse_args([*positionals, *options], defaults=False).as_dict()
    except ArgumentError as error:
        raise InputError(f"{format_error(error).rstrip('.')}. See `certlight {command} --help`.") from error
    arguments = {name: value for name, value in arguments.items() if value is not None}
    for name, value in arguments.items():
        annotation = _remove_none(parameters[name].annotation)
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            arguments[name] = annotation(**value)
    function(**arguments, **forwarded)


def _build_parser(
    function: Callable[..., object], command: str, usage: str | None
) -> tuple[ArgumentParser, dict[str, int | None]]:
    """Return the parser, and the number of words that each option takes, which is None for a list."""
    docstring = parse_from_object(function)
    descriptions = {entry.arg_name: " ".join((entry.description or "").split()) for entry in docstring.params}
    if usage is None and _RUN_ARGUMENTS in descriptions:
        usage = "[RUN] [options] [--section.key VALUE ...]"
    forwarded_description = descriptions.get(_OVERRIDES) or descriptions.get(_RUN_ARGUMENTS)
    parser = create_parser(
        prog=f"certlight {command}",
        usage=usage and f"%(prog)s {usage}",
        description=docstring.description,
        epilog=forwarded_description and f"Other arguments: {forwarded_description}",
    )
    word_counts: dict[str, int | None] = dict.fromkeys(_HELP_OPTIONS, 0)
    for name, parameter in inspect.signature(function).parameters.items():
        if name in (_OVERRIDES, _RUN_ARGUMENTS):
            continue
        annotation = _remove_none(parameter.annotation)
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            keys = get_config_keys(annotation)
            add_config_keys(parser, f"{name}.", keys)
            word_counts |= {f"--{name}.{key.name}": 1 for key in keys}
            continue
        keywords, word_count = _get_type_keywords(annotation)
        keywords["help"] = descriptions.get(name, "")
        is_required = parameter.default is parameter.empty
        if not is_required:
            keywords["default"] = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        if parameter.kind is parameter.KEYWORD_ONLY:
            parser.add_argument(f"--{name}", required=is_required, **keywords)
            word_counts[f"--{name}"] = word_count
        elif is_required:
            parser.add_argument(name, **keywords)
        else:
            parser.add_argument(name, nargs="?", **keywords)
    return parser, word_counts


def _remove_none(annotation: Any) -> Any:
    """Return `T` for `T | None`, so that a text such as `null` or `3` is not converted."""
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    (member,) = (argument for argument in typing.get_args(annotation) if argument is not types.NoneType)
    return member


def _get_type_keywords(annotation: Any) -> tuple[dict[str, Any], int | None]:
    """Return the keywords of `add_argument` for a type, and the number of words that it takes."""
    origin = typing.get_origin(annotation)
    if annotation is bool:
        return {"action": "store_true"}, 0
    if origin is Literal:
        return {"choices": typing.get_args(annotation)}, 1
    if origin in (list, Sequence):
        return {"type": typing.get_args(annotation)[0], "nargs": "+"}, None
    return {"type": annotation}, 1


def _split_words(words: Sequence[str], word_counts: Mapping[str, int | None]) -> tuple[list[str], list[str], list[str]]:
    """Return the positional arguments, the options of `word_counts` with their values, and all other options."""
    positionals: list[str] = []
    options: list[str] = []
    overrides: list[str] = []
    remaining_words = list(words)
    while remaining_words:
        word = remaining_words.pop(0)
        if not (word.startswith("--") or word in _HELP_OPTIONS):
            positionals.append(word)
            continue
        option, separator, _ = word.partition("=")
        word_count = 0 if separator else word_counts.get(option, 1)
        values = list(takewhile(lambda value: not value.startswith("--"), remaining_words[:word_count]))
        del remaining_words[: len(values)]
        if option not in word_counts:
            overrides += [word, *values]
        elif word_count == 1 and values:
            options.append(f"{option}={values[0]}")  # so that a value such as -8/255 is not taken for an option
        else:
            options += [word, *values]
    return positionals, options, overrides
