"""External objectives, threats, attacks, certifiers and defenses: their config keys, and who may import them."""

import csv
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from certlight import load_network
from certlight.errors import InputError
from certlight.trainers.cli import main
from certlight.trainers.config.identity import diff_configs, get_experiment_settings
from certlight.trainers.config.parser import parse_config
from certlight.trainers.config.yaml_io import format_yaml, read_yaml
from certlight.trainers.evaluation.target_metrics import get_target_metric
from certlight.trainers.runtime.run_directory import read_config
from tests.helpers.cli import ROOT, read_first_result, run_cli, run_cli_expecting_error

# Importing this file creates a marker file beside it.
PLUGIN_SOURCE = '''
from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from certlight.attacks import FGSM
from certlight.certifiers import IBP
from certlight.defenses import Defense
from certlight.modules import IBPTraining
from certlight.threats import Linf

Path(__file__).with_name("marker").touch()


class Objective(IBPTraining):
    """Trains on interval bounds.

    Args:
        strength: An unused weight.
    """

    def __init__(self, network, threat, optimizer=None, seed=0, *, strength: float = 1.0, **options):
        super().__init__(network, threat, optimizer, seed, **options)


class HeadObjective(IBPTraining):
    def __init__(self, network, threat, optimizer=None, seed=0, *, width: int, head: nn.Module | None = None):
        super().__init__(network, threat, optimizer, seed)


@dataclass(frozen=True)
class Box(Linf):
    level: int = 1


@dataclass(frozen=True)
class L2(Linf):
    pass


@dataclass
class Attack(FGSM):
    weights: list[float] = field(default_factory=lambda: [1.0])


@dataclass(frozen=True)
class Certifier(IBP):
    depth: int = 1


class Scaling(Defense):
    def __init__(self, network, factor: float = 1.0):
        super().__init__(network)
        self.factor = factor

    def forward(self, x):
        return self.forward_base_model(self.factor * x)
'''
SHORT_RUN = ["--trainer.max_epochs=1", "--trainer.limit_val_batches=0", "--evaluation.samples=8"]
STORED_SETTINGS = {
    "objective.name": "plugin.py:Objective",
    "threat.kind": "plugin.py:Box",
    "network.name": "plugin.py:Network",
    "network.defense": "plugin.py:Scaling",
    "data.source": "plugin.py:Data",
    "evaluation.threats": [{"kind": "plugin.py:Box", "eps": 0.1}],
    "evaluation.attacks": ["plugin.Attack"],
    "evaluation.certifiers": [{"name": "plugin.py:Certifier"}],
    "trainer.callbacks": [{"class_path": "plugin.Callback"}],
    "trainer.logger": [{"class_path": "plugin.py:Logger"}],
}
# An evaluation imports none of these, and so does not reject them.
TRAINING_KEYS = ("objective.name", "trainer.callbacks", "trainer.logger")


@pytest.fixture(autouse=True)
def plugin_path(tmp_path, monkeypatch):
    """The path of plugin.py, which is in the working directory and has not been imported."""
    path = tmp_path / "plugin.py"
    path.write_text(PLUGIN_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield path
    unload_plugin()


def unload_plugin():
    """Make the next import of plugin.py execute it again, as in a new process."""
    sys.modules.pop("plugin", None)
    Path("marker").unlink(missing_ok=True)


def parse_overrides(*arguments):
    return parse_config(["--threat.eps=0.1", *arguments])


def copy_run(run, key, value):
    """Return a copy of `run` whose config.yaml has `value` for `key`."""
    copy = shutil.copytree(run, Path("copy"))
    config = read_yaml(copy / "config.yaml")
    section, _, name = key.partition(".")
    config[section][name] = value
    (copy / "config.yaml").write_text(format_yaml(config))
    return copy


def test_components_take_typed_options():
    config = parse_overrides(
        "--objective.name=plugin.py:Objective",
        "--objective.strength=1/2",
        "--objective.kappa=0.25",
        "--threat.kind=plugin.Box",
        "--threat.level=2",
        "--evaluation.attacks=[plugin.py:Attack]",
        "--evaluation.certifiers=[{name: plugin.py:Certifier, depth: 3}]",
    )
    assert config.objective_options["strength"] == 0.5
    assert config.objective_options["kappa"] == 0.25
    assert config.threat.level == 2
    assert config.evaluation.build_attacks()[0].weights == [1.0]
    assert config.evaluation.build_certifiers()[0].depth == 3


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--objective.name=plugin.py:Objective", "--objective.strength=high"], "objective.strength"),
        (["--objective.name=plugin.py:Objective", "--objective.strenght=1"], "Did you mean 'objective.strength'"),
        (["--objective.name=plugin.py:HeadObjective"], "needs a value for 'width'"),
        (["--objective.name=plugin.py:HeadObjective", "--objective.head=torch.nn.Identity"], "unknown key"),
        (["--objective.name=plugin.py:Attack"], "must be a subclass of Objective"),
        (["--threat.kind=plugin.py:Box", "--threat.level=1.5"], "threat.level"),
        (["--threat.kind=plugin.py:L2"], "must not have the `kind` of a built-in"),
        (["--evaluation.attacks=[{name: plugin.py:Attack, weights: [a]}]"], "weights"),
        (["--evaluation.certifiers=[{name: plugin.py:Certifier, depth: deep}]"], "depth"),
    ],
    ids=str,
)
def test_parse_config_rejects_invalid_components(arguments, expected):
    with pytest.raises(InputError, match=expected):
        parse_overrides(*arguments)


def test_help_explains_the_keys_of_components(capsys):
    arguments = ["--objective.name=plugin.py:Objective", "--threat.kind=plugin.py:Box"]
    arguments += ["--network.defense=plugin.py:Scaling", "--evaluation.attacks=[plugin.py:Attack]"]
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--help"])
    text = capsys.readouterr().out
    for expected in ("An unused weight.", "--threat.level", "--network.defense_args.factor", "weights  (list[float]"):
        assert expected in text


@pytest.mark.parametrize("key", STORED_SETTINGS)
def test_stored_config_imports_nothing(key, finished_run, capsys):
    run = copy_run(finished_run, key, STORED_SETTINGS[key])
    commands = [["--config", run / "config.yaml", "--out", run], ["--config", run / "config.yaml", "--help"]]
    Path("sweep.yaml").write_text(f"config: {run / 'config.yaml'}\nparameters: {{optimizer.lr: [0.1]}}")
    commands.append(["sweep", "sweep.yaml", "--out=sweep"])
    if key not in TRAINING_KEYS:
        commands += [["evaluate", run], ["export", run, "--properties=all"], ["compare", run, "--transfer"]]
    for command in commands:
        assert f"add --{key} " in run_cli_expecting_error(capsys, *command)
    read_config(run)
    load_network(run)
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("evaluation.attacks", "[plugin.Attack]"),
        ("evaluation.attacks", ["{name: plugin.Attack}"]),
        ("evaluation.threats", ["{kind: plugin.Box, eps: 0.1}"]),
        ("threat.kind", ["/../plugin.py:Box"]),
    ],
    ids=str,
)
def test_stored_name_of_another_type_imports_nothing(key, value, finished_run, capsys):
    run_cli_expecting_error(capsys, "evaluate", copy_run(finished_run, key, value))
    assert not Path("marker").exists()


def test_untrusted_name_is_rejected_before_a_trusted_one_is_imported(finished_run, capsys):
    run = copy_run(finished_run, "evaluation.attacks", ["other.Attack"])
    assert "other.Attack" in run_cli_expecting_error(capsys, "evaluate", run, "--threat.kind=plugin.py:Box")
    assert not Path("marker").exists()


def test_defense_of_a_checkpoint_is_imported_only_if_named(quick, plugin_path, capsys):
    defense = ["--network.defense=plugin.py:Scaling", "--network.defense_args.factor=0.5"]
    run = run_cli(*quick, *SHORT_RUN, *defense, "--objective.name=standard", out=Path("run"))
    unload_plugin()
    evaluation = ["evaluate", *quick, *SHORT_RUN, f"--network.weights={run}"]
    assert "add --network.defense " in run_cli_expecting_error(capsys, *evaluation)
    source_arguments = ["--network.defense=none", f"--evaluation.sources=[{run}]"]
    assert "asks to import" in run_cli_expecting_error(capsys, *evaluation, *source_arguments)
    with pytest.raises(InputError, match="trust="):
        load_network(run)
    assert not Path("marker").exists()

    Path("moved").mkdir()
    plugin_path.rename("moved/plugin.py")
    assert load_network(run, trust="moved/plugin.py:Scaling").factor == 0.5
    result = read_first_result(run_cli(*evaluation, "--network.defense=moved/plugin.py:Scaling", out=Path("again")))
    assert result["defense"]["factor"] == 0.5


def test_run_of_external_objective_needs_no_code(quick, finished_run, plugin_path):
    run = run_cli(*quick, *SHORT_RUN, "--objective.name=plugin.py:Objective", "--objective.strength=2", out=Path("run"))
    unload_plugin()
    plugin_path.unlink()
    evaluation = run_cli("evaluate", run, "--wandb.mode=disabled", out=Path("evaluation"))
    assert read_first_result(evaluation)["certified"] == read_first_result(run)["certified"]
    assert read_config(evaluation)["objective"] == read_config(run)["objective"]
    settings = get_experiment_settings(read_config(evaluation))
    assert get_target_metric(settings, {"certified": 0.01, "attacked": 0.9}) == "certified"
    main(["export", str(run), "--properties=none"])
    assert (run / "export" / "model.onnx").is_file()
    assert (run_cli("compare", run, finished_run, out=Path("comparison")) / "comparison.csv").is_file()


def test_evaluation_with_repeated_arguments_keeps_the_stored_objective():
    arguments = ["--config=ibp.yaml", "--objective.name=plugin.py:Objective"]
    stored = parse_config(arguments).config_dict
    unload_plugin()
    config = parse_config(arguments, "evaluate", stored=(Path("config.yaml"), stored))
    assert config.config_dict["objective"] == stored["objective"]
    assert not Path("marker").exists()


def test_results_of_external_threat_and_attack_need_no_code(finished_run, tmp_path):
    for name in ("custom_attack.py", "custom_threat.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    arguments = ["--threat.kind=custom_threat.py:L4", "--threat.eps=0.1", "--evaluation.samples=8"]
    arguments += [
        "--evaluation.attacks=[pgd, {name: custom_attack.py:RandomCorners, tries: 2}]",
        "--evaluation.curve=[]",
    ]
    evaluation = run_cli("evaluate", finished_run, *arguments, "--wandb.mode=disabled", out=tmp_path / "evaluation")
    assert read_first_result(evaluation)["attacks"][1] == {"name": "random-corners", "tries": 2}
    for name in ("custom_attack", "custom_threat"):
        del sys.modules[name]
        Path(f"{name}.py").unlink()
    run_cli("compare", evaluation, out=Path("comparison"))
    with Path("comparison/comparison.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert row["threat"] == "l4 0.1"
    assert "random-corners" in row["attacks"]


def test_suggested_arguments_work_in_another_directory(tmp_path, monkeypatch):
    arguments = ["--objective.name=plugin.py:Objective", "--threat.kind=plugin.py:Box", "--threat.level=3"]
    config = parse_overrides(*arguments, "--evaluation.attacks=[plugin.py:Attack]")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.yaml").write_text(format_yaml(config.config_dict))
    (tmp_path / "run" / "results.json").touch()
    monkeypatch.chdir(tmp_path / "run")
    with pytest.raises(InputError, match="If you trust it, add ") as error:
        parse_config(["--config=config.yaml"])
    suggested_arguments = shlex.split(str(error.value).partition(", add ")[2].removesuffix("."))
    assert parse_config(["--config=config.yaml", *suggested_arguments]).config_dict == config.config_dict


@pytest.mark.parametrize(
    ("stored_name", "is_same"),
    [("plugin.py:Box", True), ("removed/plugin.py:Box", True), ("other/plugin.py:Box", False), ("plugin.py:L2", False)],
)
def test_diff_configs_compares_import_paths_by_file(stored_name, is_same, plugin_path):
    Path("other").mkdir()
    shutil.copy(plugin_path, "other")
    stored = {"evaluation.threats": [{"kind": stored_name}]}
    assert (diff_configs(stored, {"evaluation.threats": [{"kind": f"{plugin_path}:Box"}]}) == []) == is_same
