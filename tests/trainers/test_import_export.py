"""Importing and exporting weights, and stored files that must execute nothing."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from certlight import Linf, evaluate, load_network
from certlight.errors import InputError
from certlight.trainers.cli import main
from certlight.trainers.config.yaml_io import format_yaml, read_yaml
from certlight.utils.atomic_io import hash_file
from tests.helpers.cli import ROOT, read_first_result, read_run_weights, run_cli, run_cli_expecting_error
from tests.helpers.user_code import Net

USER_CLASS = f"{ROOT / 'tests' / 'helpers' / 'user_code.py'}:Net"


@pytest.fixture(scope="module")
def user_class_run(quick, tmp_path_factory):
    network = [f"--network.name={USER_CLASS}", "--network.args.width=6", "--network.mean=[0.3]", "--network.std=[0.4]"]
    return run_cli(*quick, *network, out=tmp_path_factory.mktemp("own"))


@pytest.fixture(scope="module")
def test_batch(small_data):
    data = np.load(small_data)
    return torch.from_numpy(data["x_test"])[:, None] / 255, torch.from_numpy(data["y_test"])


def test_export_reproduces_logits_without_certlight(user_class_run, test_batch, tmp_path):
    main(["export", str(user_class_run), f"--out={tmp_path}"])
    manifest = json.loads((tmp_path / "model.json").read_text())
    assert manifest["format"] == 2
    assert manifest["network"]["classes"][1] == "Trouser"
    assert manifest["versions"]["torch"]
    assert manifest["sha256"]["weights.pt"] == hash_file(tmp_path / "weights.pt")
    shutil.copy(ROOT / "tests" / "helpers" / "user_code.py", tmp_path / "user_code.py")
    torch.save(test_batch[0], tmp_path / "x.pt")
    script = """
import json, sys, torch
sys.modules["certlight"] = None
from user_code import Net
model_config = json.load(open("model.json"))["network"]
network = Net(**model_config["args"]).eval()
network.load_state_dict(torch.load("weights.pt"), strict=True)
torch.save(network((torch.load("x.pt") - model_config["mean"][0]) / model_config["std"][0]), "logits.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for source in (user_class_run, tmp_path):
        torch.testing.assert_close(
            torch.load(tmp_path / "logits.pt"), load_network(source, trust=USER_CLASS)(test_batch[0])
        )


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("plain.pt", torch.save),
        ("plain.safetensors", save_file),
        (
            "ddp.ckpt",
            lambda state, path: torch.save({"state_dict": {f"module.{k}": v for k, v in state.items()}}, path),
        ),
    ],
)
def test_evaluate_accepts_external_weights_without_run(name, save, quick, test_batch, tmp_path):
    network = Net()
    save(network.state_dict(), tmp_path / name)
    out = run_cli(
        "evaluate", *quick, f"--network.name={USER_CLASS}", f"--network.weights={tmp_path / name}", out=tmp_path / "out"
    )
    expected = evaluate(network, [test_batch], Linf(0.03), attacks=[])
    assert read_first_result(out)["clean"] == expected.clean
    assert read_first_result(out)["certified"] == expected.certified


def test_timm_model_gets_published_normalization(quick, test_batch, tmp_path):
    network = timm.create_model("test_resnet", in_chans=1, num_classes=10).eval()
    torch.save(network.state_dict(), tmp_path / "timm.pt")
    options = ["--network.name=timm/test_resnet", f"--network.weights={tmp_path / 'timm.pt'}", "--evaluation.audit=0"]
    out = run_cli("evaluate", *quick, *options, out=tmp_path / "out")
    mean, std = (np.mean(network.pretrained_cfg[key]) for key in ("mean", "std"))
    predictions = [int(line.split(",")[4]) for line in (out / "samples.csv").read_text().splitlines()[1:]]
    assert predictions == network((test_batch[0] - mean) / std).argmax(1).tolist()


def test_fine_tuning_starts_from_loaded_weights(quick, finished_run, tmp_path):
    options = [f"--network.weights={finished_run}", "--optimizer.lr=1e-9", "--trainer.max_epochs=1"]
    tuned = read_run_weights(run_cli(*quick, *options, out=tmp_path))
    loaded = read_run_weights(finished_run, "best.ckpt")
    torch.testing.assert_close(tuned["0.weight"], loaded["0.weight"])


def test_evaluate_rejects_weights_of_another_shape(quick, tmp_path, capsys):
    torch.save(Net(width=5).state_dict(), tmp_path / "wide.pt")
    options = [f"--network.name={USER_CLASS}", f"--network.weights={tmp_path / 'wide.pt'}", f"--out={tmp_path / 'out'}"]
    assert "size mismatch for conv.weight" in run_cli_expecting_error(capsys, "evaluate", *quick, *options)


def test_evaluate_imports_stored_class_only_if_user_names_it(user_class_run, tmp_path, capsys):
    arguments = ["evaluate", user_class_run, "--wandb.mode=disabled"]
    assert f"--network.name {USER_CLASS}" in run_cli_expecting_error(capsys, *arguments, f"--out={tmp_path}")
    assert (
        read_first_result(run_cli(*arguments, f"--network.name={USER_CLASS}", out=tmp_path))["verdicts"]
        == read_first_result(user_class_run)["verdicts"]
    )


@pytest.fixture
def crafted_run(finished_run, tmp_path, monkeypatch):
    """Copy a run beside a module that creates a marker file if it is imported, and check that it never is."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("payload.py").write_text("open('marker', 'w').close()")
    yield shutil.copytree(finished_run, tmp_path / "run")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"network": {"name": "payload.Net"}},
        {"network": {"name": "payload.py:Net"}},
        {"network": {"name": "torch.utils.collect_env.run", "args": {"command": "touch marker"}}},
        {"network": {"name": "torchvision.models.resnet.torch.load"}},
        {"network": {"name": "cnn", "args": {"hidden": {"class_path": "payload.Net"}}}},
        {"data": {"source": "payload.Data"}},
        {"data": {"class_path": "payload.Data"}},
        {"trainer": {"callbacks": [{"class_path": "payload.Callback"}], "seed": 0}},
        {"trainer": {"max_time": {"class_path": "payload.Time"}}},
        {"optimizer": {"lr": {"class_path": "payload.Rate"}}},
        {"evaluation": {"attacks": [{"name": "pgd", "steps": {"class_path": "payload.Steps"}}]}},
    ],
    ids=str,
)
def test_crafted_config_executes_nothing(change, crafted_run, capsys):
    (crafted_run / "config.yaml").write_text(format_yaml(read_yaml(crafted_run / "config.yaml") | change))
    run_cli_expecting_error(capsys, "evaluate", crafted_run)
    run_cli_expecting_error(capsys, "--config", crafted_run / "config.yaml")


def test_stored_callback_is_not_imported(crafted_run, capsys):
    config = read_yaml(crafted_run / "config.yaml")
    config["trainer"]["callbacks"] = [{"class_path": "payload.Callback"}]
    (crafted_run / "config.yaml").write_text(format_yaml(config))
    assert "--trainer.callbacks" in run_cli_expecting_error(capsys, "--config", crafted_run / "config.yaml")


def test_crafted_checkpoint_executes_nothing(crafted_run, capsys):
    class Payload:
        def __reduce__(self):
            return open, ("marker", "w")

    (crafted_run / "results.json").unlink()
    contents = torch.load(crafted_run / "best.ckpt")
    contents["certlight"]["network"]["name"] = "payload.Net"
    torch.save(contents, crafted_run / "best.ckpt")
    with pytest.raises(InputError, match="trust="):
        load_network(crafted_run)
    assert "--network.name" in run_cli_expecting_error(
        capsys, "evaluate", "--threat.eps=0.1", f"--network.weights={crafted_run}"
    )
    for name in ("best.ckpt", "last.ckpt"):
        torch.save({"state_dict": Payload()}, crafted_run / name)
    for command in (
        ["evaluate", crafted_run],
        ["export", crafted_run],
        ["--config", crafted_run / "config.yaml", "--out", crafted_run],
    ):
        assert "could run code" in run_cli_expecting_error(capsys, *command)
