"""The options that a command gets from the signature of its function."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pytest

from certlight.errors import InputError
from certlight.trainers.commands.function_parser import run_function
from certlight.trainers.config.settings import WandbSettings


def parse_words(*words):
    calls = []

    def command(
        runs: list[str],
        *,
        out: Path | None = None,
        transfer: bool = False,
        attacks: Sequence[str] = ("fgsm",),
        target: str | None = None,
        decibels: float = 0.0,
        properties: Literal["all", "none"] | None = None,
        wandb: WandbSettings | None = None,
        overrides: Sequence[str] = (),
    ):
        """Record the arguments.

        Args:
            decibels: The level, at 100% volume.
        """
        calls.append(locals())

    run_function(command, "command", words)
    return calls[0]


@pytest.mark.parametrize(
    ("words", "name", "expected"),
    [
        (["--transfer", "01"], "runs", ["a", "01"]),
        (["--transfer"], "transfer", True),
        ([], "transfer", False),
        (["--out", "1e3"], "out", Path("1e3")),
        (["--attacks", "no", "{name: pgd, steps: 5}"], "attacks", ["no", "{name: pgd, steps: 5}"]),
        (["--target", "3"], "target", "3"),
        (["--target=null"], "target", "null"),
        (["--decibels", "-1/2"], "decibels", -0.5),
        (["--properties", "none"], "properties", "none"),
        (["--wandb.mode", "disabled"], "wandb", WandbSettings("disabled")),
        ([], "wandb", None),
        (["--threat.eps", "-1", "--transfer", "--seed=2", "b"], "overrides", ["--threat.eps", "-1", "--seed=2"]),
    ],
    ids=str,
)
def test_run_function_passes_each_type_of_option(words, name, expected):
    assert parse_words("a", *words)[name] == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [([], "runs"), (["a", "--decibels", "loud"], "decibels"), (["a", "--properties", "some"], "properties")],
    ids=str,
)
def test_run_function_rejects_invalid_arguments(words, expected):
    with pytest.raises(InputError, match=expected):
        parse_words(*words)


def test_run_function_suggests_a_declared_option():
    def command(*, steps: int = 1):
        """Do nothing."""

    with pytest.raises(InputError, match="Did you mean '--steps'"):
        run_function(command, "command", ["--stpes", "2"])


def test_run_function_prints_the_docstring_as_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_words("--help")
    assert "The level, at 100% volume." in " ".join(capsys.readouterr().out.split())
