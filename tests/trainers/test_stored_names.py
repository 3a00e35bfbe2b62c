"""Identifiers that become stored data by reflection, so that renaming one would change a file format or a result.

stored/format-1-release-0.3.0/names.yaml lists the names that 0.3.0 wrote. A later release may add to them.
"""

import ast
import contextlib
import dataclasses
import hashlib
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from certlight.attacks import ATTACKS
from certlight.attacks.losses import LOSSES
from certlight.certifiers import CERTIFIERS
from certlight.defenses import DEFENSES
from certlight.evaluation import EvaluationResult
from certlight.modules import OptimizerSettings
from certlight.networks.model_config import AUDIO_ARCHITECTURES, ModelConfig
from certlight.randomness import SampleDraws, derive_seed, make_generator
from certlight.threats import THREATS
from certlight.trainers.cli import main

ROOT = Path(__file__).parents[2]
RELEASE_DIRECTORY = Path(__file__).with_name("stored") / "format-1-release-0.3.0"
STORED_NAMES = yaml.safe_load((RELEASE_DIRECTORY / "names.yaml").read_text())
# The strings from which each package derives seeds.
SEED_STRINGS = {
    "certlight/attacks": {"content", "cycle", "diversity", "members", "place", "places", "pose", "start", "stripes"},
    "certlight/audio": {"background", "phase", "test"},
    "certlight/defenses": {"ablation", "masks", "noise"},
    "certlight/evaluation": {"masking check", "network"},
    "certlight/losses": {"latent"},
    "datamodules": {"augmentation", "epoch", "sample", "validation"},
    "modules": {"attack", "defense", "places", "statistics", "step"},
    "trainers": {"curve", "initialisation", "noise", "patch", "source"},
}
SEEDING_NAME = re.compile(r"seed|generator|uniform", re.IGNORECASE)


def print_config(capsys, *arguments):
    with contextlib.suppress(SystemExit):
        main([*arguments, "--print_config"])
    return yaml.safe_load(capsys.readouterr().out)


def find_seed_strings(directory):
    """Return the string literals that are passed to a seeding function, or assigned to a name that mentions seeds."""
    strings = set()
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", getattr(node.func, "id", ""))
            elif isinstance(node, ast.Assign):
                name = getattr(node.targets[0], "id", "")
            else:
                continue
            if SEEDING_NAME.search(name):
                strings.update(child.value for child in ast.walk(node) if isinstance(child, ast.Constant))
    return strings


def get_field_names(cls):
    return {field.name for field in dataclasses.fields(cls)}


@pytest.mark.parametrize(("section", "classes"), [("attacks", ATTACKS), ("threats", THREATS), ("defenses", DEFENSES)])
def test_components_keep_their_names_and_config_keys(section, classes):
    for name, keys in STORED_NAMES[section].items():
        assert set(keys) <= inspect.signature(classes[name]).parameters.keys(), name


def test_certifiers_and_attack_losses_keep_their_names():
    assert set(STORED_NAMES["certifiers"]) <= CERTIFIERS.keys()
    assert set(STORED_NAMES["attack_losses"]) <= LOSSES.keys()


@pytest.mark.parametrize("name", STORED_NAMES["objectives"])
def test_objective_keeps_its_config_keys(name, capsys):
    config = print_config(capsys, f"--objective.name={name}", "--threat.eps=0.1")
    assert set(STORED_NAMES["objectives"][name]) <= config["objective"].keys()


def test_config_sections_keep_their_keys(capsys):
    config = print_config(capsys, "--config=ibp.yaml")
    for section, keys in STORED_NAMES["config_sections"].items():
        assert set(keys) <= config[section].keys(), section


@pytest.mark.parametrize("name", STORED_NAMES["state_dict_digests"])
def test_architecture_keeps_its_name_and_state_dict_keys(name):
    if name in AUDIO_ARCHITECTURES:
        model_config = ModelConfig(name, [1, 8000], ["a", "b", "c"], sample_rate=8000)
    else:
        model_config = ModelConfig(name, [3, 64, 64], ["a", "b", "c"])
    with torch.device("meta"):
        state_dict = model_config.build_backbone().state_dict()
    shapes = json.dumps({key: list(tensor.shape) for key, tensor in state_dict.items()}, sort_keys=True)
    assert hashlib.sha256(shapes.encode()).hexdigest()[:16] == STORED_NAMES["state_dict_digests"][name], shapes


def test_model_config_keeps_its_fields():
    manifest = json.loads((RELEASE_DIRECTORY / "export" / "model.json").read_text())
    assert manifest["network"].keys() <= get_field_names(ModelConfig)


def test_evaluation_result_keeps_its_fields():
    (pending_path,) = RELEASE_DIRECTORY.rglob("0-0.pt")
    assert torch.load(pending_path).keys() <= get_field_names(EvaluationResult)


def test_muon_keeps_its_state_keys():
    checkpoint = torch.load(RELEASE_DIRECTORY / "muon" / "stopped" / "last.ckpt")
    stored_keys = {key for state in checkpoint["optimizer_states"][0]["state"].values() for key in state}
    network = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    optimizer = OptimizerSettings("muon", adaptive=True).build_optimizer(network)
    network(torch.ones(1, 3)).sum().backward()
    optimizer.step()
    assert {"velocity", "square"} <= stored_keys
    assert {key for state in optimizer.state.values() for key in state} == stored_keys


@pytest.mark.parametrize("package", SEED_STRINGS)
def test_package_keeps_its_seed_strings(package):
    assert SEED_STRINGS[package] - find_seed_strings(ROOT / package) == set()


def test_keys_give_same_seeds_and_random_numbers():
    assert derive_seed(0, "epoch", 1) == 2031624461621881088
    assert torch.randperm(8, generator=make_generator("validation")).tolist() == [2, 7, 4, 3, 5, 1, 6, 0]
    rng = SampleDraws(torch.arange(8.0).view(2, 4) / 8, seed=0)
    assert (rng.uniform((2,), "start", 0) * 2**24).tolist() == [[1180006, 3870023], [12419584, 915075]]
    seeds = [generator.initial_seed() for generator in rng.make_generators("noise")]
    assert seeds == [3340347747130067353, 4500154219310059211]
