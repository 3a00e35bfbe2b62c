"""Oversized configs are rejected early, and text values stay as they were typed."""

import pytest

from certlight.datamodules import DataSettings
from certlight.errors import InputError
from certlight.trainers.config import yaml_io
from certlight.trainers.config.parser import parse_config
from certlight.trainers.config.yaml_io import format_yaml, parse_yaml, read_yaml

NAMES = ["yes", "No", "on", "off", "01", "1.50", "1e3", "8/255", "null"]


def make_alias_chain(template, level_count):
    """Return a mapping in which each level refers to the previous one, as `template` does to ALIAS."""
    levels = [f"l{level}: &l{level} {template.replace('ALIAS', f'*l{level - 1}')}" for level in range(1, level_count)]
    return "{" + ", ".join(["l0: &l0 {a: 1}", *levels]) + "}"


OVERSIZED_VALUES = {
    "deep": ("{a: " * 600 + "1" + "}" * 600, "levels of nesting"),
    "recursive": ("&a {b: *a}", "recursive"),
    "aliases": (make_alias_chain("[ALIAS, ALIAS, ALIAS, ALIAS]", 20), "from aliases"),
    "merge keys": (make_alias_chain("{<<: [ALIAS, ALIAS, ALIAS, ALIAS]}", 20), "from aliases"),
    "deep aliases": (make_alias_chain("[ALIAS]", 50), "levels of nesting"),
    "long strings": ("{a: &a " + "x" * 10_000 + ", b: [" + "*a, " * 200 + "]}", "characters from aliases"),
}


def parse_arguments(*arguments):
    return parse_config(["--threat.eps=0.1", *arguments])


@pytest.mark.parametrize(("value", "cause"), OVERSIZED_VALUES.values(), ids=OVERSIZED_VALUES)
def test_read_yaml_rejects_oversized_documents(value, cause, tmp_path):
    (tmp_path / "config.yaml").write_text(f"network:\n  args: {value}\n")
    with pytest.raises(InputError, match=cause):
        read_yaml(tmp_path / "config.yaml")


def test_read_yaml_rejects_too_many_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(yaml_io, "MAX_NODES", 10)
    (tmp_path / "config.yaml").write_text(f"a: {list(range(10))}")
    with pytest.raises(InputError, match="more than 10 keys and values"):
        read_yaml(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    "argument",
    [
        f"--network.args={OVERSIZED_VALUES['aliases'][0]}",
        f"--network.args.a={OVERSIZED_VALUES['recursive'][0]}",
        f"--evaluation.attacks={'[' * 2000}{']' * 2000}",
        f"--network.args{'.a' * 2000}=1",
    ],
    ids=["aliases", "recursive", "deep value", "deep key"],
)
def test_parse_config_rejects_oversized_arguments(argument):
    with pytest.raises(InputError):
        parse_arguments(argument)


def test_parse_yaml_expands_ordinary_aliases_and_merge_keys():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: &b {<<: *a, y: 3}\nc: {<<: *b}")["c"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("key", "value"),
    [("classes", 10**12), ("classes", 1), ("image_size", 10**6), ("image_size", [8, 5000]), ("crop", 10**6)],
)
def test_data_settings_reject_absurd_sizes(key, value):
    with pytest.raises(InputError, match=f"data.{key} must"):
        DataSettings(**{key: value})


@pytest.mark.parametrize("source", ["file", "command line"])
def test_text_values_round_trip_as_typed(source, tmp_path):
    names = f"[{', '.join(NAMES)}]"
    values = {"data.classes": names, "wandb.tags": names, "wandb.name": "1.50", "data.label_column": "no"}
    values |= {"data.test_directory": "01", "data.split_values": "{train: [0, no], test: yes}"}
    values |= {"data.flip": "yes", "network.args": "{batch_norm: no}"}
    path = tmp_path / "config.yaml"
    path.write_text("".join(f"{key}: {value}\n" for key, value in values.items()))
    arguments = [f"--config={path}"] if source == "file" else [f"--{key}={value}" for key, value in values.items()]
    config = parse_arguments(*arguments)
    assert config.data.classes == NAMES
    assert config.wandb.tags == NAMES
    assert config.wandb.name == "1.50"
    assert config.data.label_column == "no"
    assert config.data.test_directory == "01"
    assert config.data.split_values == {"train": ["0", "no"], "test": "yes"}
    assert config.data.flip is True
    assert config.network.args == {"batch_norm": False}
    path.write_text(format_yaml(config.config_dict))
    assert parse_arguments(f"--config={path}").config_dict == config.config_dict


def test_command_line_reads_a_class_count_and_a_glob_pattern():
    config = parse_arguments("--data.classes=3", "--data.ignore=*.png")
    assert config.data.classes == 3
    assert config.data.ignore == "*.png"
