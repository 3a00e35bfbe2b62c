"""Config files, overrides, help and suggestions."""

import subprocess
import sys

import pytest

from certlight.errors import InputError
from certlight.trainers.cli import main
from certlight.trainers.config.identity import get_experiment_settings
from certlight.trainers.config.parser import parse_config
from certlight.trainers.config.recipes import get_recipes
from tests.helpers.cli import ROOT

CONFIG_TEXT = "threat:\n  eps: 8/255\noptimizer:\n  lr: 1e-3\nnetwork:\n  args:\n    batch_norm: false\n"


def parse_overrides(*arguments):
    return parse_config(["--config", "ibp.yaml", *map(str, arguments)])


def read_help(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        parse_overrides(*arguments, "--help")
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", get_recipes())
def test_recipe_parses(name):
    assert parse_config(["--config", name]).threat.radius > 0


def test_list_shows_every_recipe_with_a_summary(capsys):
    main(["list"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert sorted(row[0] for row in rows) == sorted(get_recipes())
    assert min(map(len, rows)) > 3


@pytest.mark.parametrize(
    "contents",
    [
        CONFIG_TEXT.encode(),
        CONFIG_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG_TEXT.encode("utf-16"),
        b"threat.eps: 8 / 255\noptimizer: {lr: 1/1000}\nnetwork.args.batch_norm: no\nwandb:\n",
    ],
)
def test_config_file_equals_command_line(contents, tmp_path):
    (tmp_path / "custom.yaml").write_bytes(contents)
    config = parse_overrides("--config", tmp_path / "custom.yaml")
    expected = parse_overrides("--threat.eps", "8/255", "--optimizer.lr=1e-3", "--network.args.batch_norm", "false")
    assert config.config_dict == expected.config_dict
    assert config.threat.eps == 8 / 255
    assert config.optimizer.lr == 0.001
    assert config.network.args["batch_norm"] is False


def test_override_takes_precedence_over_a_later_config():
    assert parse_config(["--threat.eps", "0.3", "--config", "ibp.yaml"]).threat.eps == 0.3


def test_objective_name_drops_the_settings_of_the_previous_objective():
    assert parse_overrides("--objective.name", "standard").config_dict["objective"] == {"name": "standard"}


def test_memory_limits_are_runtime_settings():
    config = parse_overrides("--memory.chunk_elements_cpu=1000")
    assert config.memory.chunk_elements_cpu == 1000
    assert get_experiment_settings(config.config_dict) == get_experiment_settings(parse_overrides().config_dict)


@pytest.mark.parametrize(
    ("header", "overrides", "expected"),
    [
        ("# Written by certlight: every setting of this run.", [], 1),
        ("# Written by certlight: every setting of this run.", ["--data.source=mnist"], None),
        ("# Written by certlight: every setting of this run.", ["--data.split_version=2"], 2),
        ("# Written by a user", [], None),
    ],
)
def test_format1_config_keeps_its_split_version(header, overrides, expected, tmp_path):
    (tmp_path / "config.yaml").write_text(f"{header}\ndata: {{source: embedded}}\n")
    assert parse_overrides("--config", tmp_path / "config.yaml", *overrides).data.split_version == expected


def test_print_config_reproduces_the_config(capsys, tmp_path):
    arguments = ["--threat.eps", "2/255", "--wandb.name", "'1e3'"]
    with pytest.raises(SystemExit, match="0"):
        parse_overrides(*arguments, "--print_config")
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    reparsed = parse_config(["--config", str(tmp_path / "printed.yaml")])
    assert reparsed.config_dict == parse_overrides(*arguments).config_dict


def test_help_lists_own_keys_before_those_of_lightning(capsys):
    text = read_help(capsys, "--network.defense=gaussian", "--evaluation.certifiers=[branch-and-bound]")
    keys = [
        "--seed",
        "--objective.kappa ",
        "--wandb.mode",
        "--network.defense_args.sigma",
        "{name: branch-and-bound, KEY",
    ]
    offsets = [text.index(key) for key in (*keys, "--trainer.max_epochs")]
    assert offsets == sorted(offsets)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("threat.esp", "threat.eps"),
        ("trainer.batch_size", "data.batch_size"),
        ("batch-size", "data.batch_size"),
        ("epochs", "trainer.max_epochs"),
        ("trainer.epochs", "trainer.max_epochs"),
        ("model", "network.name"),
        ("lr", "optimizer.lr"),
        ("eps", "threat.eps"),
        ("objective", "objective.name"),
    ],
)
def test_unknown_key_gets_a_plausible_suggestion(key, expected):
    with pytest.raises(InputError, match=f"Did you mean '{expected}'"):
        parse_overrides(f"--{key}=1")


@pytest.mark.parametrize("arguments", [["--xyzzy=1"], ["--data.xyzzy=1"], ["--threat.kind=patch", "--eps=1"]])
def test_unknown_key_gets_no_implausible_suggestion(arguments):
    with pytest.raises(InputError, match=r"unknown key '[\w.]+'\.$"):
        parse_overrides(*arguments)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--objective.name", "ipb"], "Did you mean 'ibp'"),
        (["--objective.xyzzy", "1"], "The keys of this objective are .*objective.kappa"),
        (["--config", "ipb.yaml"], "Did you mean 'ibp.yaml'"),
        (["--config"], "--config needs"),
        (["--threat.eps", "-8/255"], "radius"),
        (["--threat.eps", "nan"], "radius"),
        (["--threat.eps", "true"], "threat.eps"),
        (["--threat.eps", "1/0"], "threat.eps|zero"),
        (["--threat.eps"], "--threat.eps needs a value"),
        (["--threat.eps", "0.1", "0.2"], "Unexpected argument '0.2'"),
        (["--optimizer.lr", "0"], "optimizer.lr"),
        (["--memory.chunk_elements_cpu", "0"], "chunk_elements_cpu must"),
        (["--trainer.sync_batchnorm", "true"], "global batch"),
        (["--evaluation.attacks", "[{name: pgd, stpes: 3}]"], "Did you mean 'steps'"),
        (["--evaluation.attacks", "[{name: pgd, steps: many}]"], "attack pgd.*steps"),
    ],
    ids=str,
)
def test_parse_config_rejects_invalid_arguments(arguments, expected):
    with pytest.raises(InputError, match=expected):
        parse_overrides(*arguments)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("threat:\n  eps: 0.1\n  eps: 0.2", "twice"),
        ("threat.eps: 0.1\nthreat:\n  eps: 0.2", "twice"),
        ("optimiser:\n  lr: 0.1", "Did you mean 'optimizer.lr'"),
        ("wandb: off", "mode: disabled"),
        pytest.param("".join(f"key{index}: 0\n" for index in range(10_001)), "over 10,000 keys", id="many keys"),
        ("threat:\n\teps: 0.1", "line 2"),
        ("", "key: value"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
    ],
)
def test_parse_config_rejects_invalid_files(text, expected, tmp_path):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(InputError, match=expected):
        parse_overrides("--config", tmp_path / "custom.yaml")


def test_list_help_and_version_do_not_import_torch():
    calls = "main(['list']); main(['-h']); main(['--version'])"
    script = f"import sys; from certlight.trainers.cli import main; {calls}; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()[-1].split()
    assert "certlight" in module_names
    assert "torch" not in module_names
