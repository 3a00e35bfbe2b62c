"""The resolver of built-in and external components."""

import sys
from dataclasses import dataclass

import pytest

from certlight.attacks import ATTACKS, PGD, Attack
from certlight.errors import InputError
from certlight.registry import Registry

ATTACK_REGISTRY = Registry("attack", Attack, ATTACKS)
PLUGIN_SOURCE = """
from certlight.attacks import PGD, Attack

class ExternalAttack(PGD):
    pass

class IncompleteAttack(Attack):
    pass

class Unrelated:
    pass
"""


@dataclass
class Wrapper:
    network: object
    width: int


@pytest.fixture
def plugin_path(tmp_path, monkeypatch):
    path = tmp_path / "registry_plugin.py"
    path.write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield path
    sys.modules.pop(path.stem, None)


def test_registry_builds_from_name_mapping_and_instance():
    attack = PGD(steps=3)
    assert ATTACK_REGISTRY.build_instance("pgd") == PGD()
    assert ATTACK_REGISTRY.build_instance({"name": "pgd", "steps": 3}) == attack
    assert ATTACK_REGISTRY.build_instance(attack) is attack


@pytest.mark.parametrize("template", ["{path}:ExternalAttack", "{path.stem}.ExternalAttack"])
def test_registry_builds_external_class(plugin_path, template):
    attack = ATTACK_REGISTRY.build_instance({"name": template.format(path=plugin_path), "steps": 3})
    assert type(attack).__name__ == "ExternalAttack"
    assert attack.steps == 3


def test_requires_import_imports_nothing(plugin_path):
    assert ATTACK_REGISTRY.requires_import(f"{plugin_path}:ExternalAttack")
    assert ATTACK_REGISTRY.requires_import("registry_plugin.ExternalAttack")
    assert not ATTACK_REGISTRY.requires_import("pgd")
    assert not ATTACK_REGISTRY.requires_import("misspelled")
    assert "registry_plugin" not in sys.modules


def test_registry_rejects_class_with_wrong_base(plugin_path):
    with pytest.raises(InputError, match="must be a subclass of Attack"):
        ATTACK_REGISTRY.resolve_class(f"{plugin_path}:Unrelated")


def test_registry_rejects_abstract_class(plugin_path):
    with pytest.raises(InputError, match="must implement the abstract methods search"):
        ATTACK_REGISTRY.resolve_class(f"{plugin_path}:IncompleteAttack")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fgms", "Unknown attack 'fgms'. Did you mean 'fgsm'"),
        ({"name": "pgd", "stpes": 3}, "Unknown key of the attack pgd: 'stpes'. Did you mean 'steps'"),
        ({"steps": 3}, "needs a string under the key 'name'"),
        (3, "must be a name, a mapping or an instance of Attack; got 3"),
        ("os.getcwd", "must be a subclass of Attack"),
    ],
)
def test_registry_rejects_invalid_spec(spec, message):
    with pytest.raises(InputError, match=message):
        ATTACK_REGISTRY.build_instance(spec)


def test_registry_passes_supplied_arguments_and_keeps_them_out_of_options():
    registry = Registry("component", Wrapper, {"wrapper": Wrapper}, name_key="kind")
    assert registry.build_instance({"kind": "wrapper", "width": 2}, network="net") == Wrapper("net", 2)
    with pytest.raises(InputError, match="needs a value for 'width'"):
        registry.build_instance("wrapper", network="net")
    with pytest.raises(InputError, match="Unknown key of the component wrapper: 'network'"):
        registry.build_instance({"kind": "wrapper", "width": 2, "network": "other"}, network="net")
