"""The structure of the source tree, and the contents of the wheel."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict

import pytest

from tests.helpers.cli import ROOT, assert_same_run, read_first_result

# Top-level directories that install as subpackages of certlight, and to which certlight/ has symbolic links.
LINKED_DIRECTORIES = ("configs", "datamodules", "modules", "trainers")
SOURCE_DIRECTORIES = ("certlight", *LINKED_DIRECTORIES)


def list_source_files(directory, pattern="*"):
    """Return the files in a top-level directory, without those that its symbolic links lead to."""
    paths = [path for path in (ROOT / directory).rglob(pattern) if path.is_file() and "__pycache__" not in path.parts]
    return [path for path in paths if path.relative_to(ROOT / directory).parts[0] not in LINKED_DIRECTORIES]


def find_imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize(
    ("directory", "banned_prefixes"),
    [
        ("certlight", ("pytorch_lightning", "torchmetrics", *(f"certlight.{name}" for name in LINKED_DIRECTORIES))),
        ("datamodules", ("certlight.trainers", "certlight.modules")),
        ("modules", ("certlight.trainers",)),
    ],
)
def test_package_imports_no_higher_layer(directory, banned_prefixes):
    paths = [path for path in list_source_files(directory, "*.py") if path.name != "__main__.py"]
    banned_imports = [
        (path.name, name) for path in paths for name in find_imported_names(path) if name.startswith(banned_prefixes)
    ]
    assert paths
    assert banned_imports == []


def test_source_classes_have_unique_names():
    paths_by_class_name = defaultdict(list)
    for directory in SOURCE_DIRECTORIES:
        for path in list_source_files(directory, "*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef):
                    paths_by_class_name[node.name.lstrip("_")].append(path.relative_to(ROOT).as_posix())
    assert {name: paths for name, paths in paths_by_class_name.items() if len(paths) > 1} == {}


@pytest.fixture(scope="module")
def clone_directory(tmp_path_factory):
    """A copy of the tree as Windows clones it, without symbolic links."""
    clone_path = tmp_path_factory.mktemp("clone")
    ignored_names = shutil.ignore_patterns("__pycache__", *LINKED_DIRECTORIES)
    for directory in SOURCE_DIRECTORIES:
        shutil.copytree(ROOT / directory, clone_path / directory, ignore=ignored_names)
    for name in ("pyproject.toml", "README.md", "LICENSE", "train.py"):
        shutil.copy(ROOT / name, clone_path)
    return clone_path


@pytest.fixture(scope="module")
def wheel_path(clone_directory):
    build_script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build_script], cwd=clone_directory, check=True, capture_output=True)
    return next(clone_directory.glob("dist/*.whl"))


def test_clone_without_symbolic_links_lists_recipes(clone_directory):
    output = subprocess.check_output([sys.executable, "-S", "train.py", "list"], cwd=clone_directory, text=True)
    assert "ibp.yaml" in output


def test_wheel_contains_every_source_file(wheel_path):
    with zipfile.ZipFile(wheel_path) as wheel:
        packaged_names = {name for name in wheel.namelist() if ".dist-info" not in name}
    source_names = {
        path.relative_to(ROOT).as_posix() for directory in SOURCE_DIRECTORIES for path in list_source_files(directory)
    }
    assert packaged_names == {f"certlight/{name.removeprefix('certlight/')}" for name in source_names}


# The arguments are those of a short run. The second training is stopped by a signal after its first epoch.
PLUGIN_SCRIPT = """
import contextlib, os, signal, sys
from unittest.mock import patch

import certlight
from certlight.modules import Objective
from certlight.trainers.cli import main

print(certlight.__file__)
training = [*sys.argv[1:], "--objective.name=mart.py:MARTTraining", "--objective.steps=2", "--objective.beta=3"]
training += ["--trainer.max_epochs=2", "--evaluation.samples=8"]
main([*training, "--out=uninterrupted"])
with patch.object(Objective, "on_train_epoch_end", lambda self: os.kill(os.getpid(), signal.SIGTERM)):
    with contextlib.suppress(SystemExit):
        main([*training, "--out=resumed"])
main([*training, "--out=resumed"])
evaluation = ["--threat.kind=custom_threat.py:L4", "--threat.eps=0.05", "--wandb.mode=disabled"]
evaluation += ["--evaluation.attacks=[{name: custom_attack.py:RandomCorners, tries: 3}]"]
main(["evaluate", "resumed", *evaluation, "--out=evaluation"])
"""


def test_installed_wheel_trains_resumes_and_evaluates_plugins(wheel_path, quick, tmp_path):
    installation = tmp_path / "site-packages"
    shutil.unpack_archive(wheel_path, installation, "zip")
    for name in ("mart.py", "custom_attack.py", "custom_threat.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    environment = os.environ | {"PYTHONPATH": str(installation)}
    command = [sys.executable, "-c", PLUGIN_SCRIPT, *quick]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(installation))
    assert "Resuming" in output
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    result = read_first_result(tmp_path / "evaluation")
    assert result["threat"] == {"kind": "l4", "eps": 0.05}
    assert result["attacks"][0] == {"name": "random-corners", "tries": 3}
    assert result["certified"] <= result["attacked"]
