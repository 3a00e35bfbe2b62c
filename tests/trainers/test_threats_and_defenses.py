"""The joint threat, patches and defenses, through the command line."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

from certlight import Patch, evaluate, load_network
from tests.helpers.cli import read_first_result, read_results_file, read_run_weights, run_cli, run_cli_expecting_error

PATCH_ARGUMENTS = ["--threat.kind=patch", "--threat.size=[1, 2]", "--evaluation.samples=20"]
SHORT_PATCH_ATTACK = "--evaluation.attacks=[{name: patch-pgd, steps: 3, places: 2, restarts: 1}]"


@pytest.mark.renders_plots
def test_joint_run_reports_radius_grid_and_layer_weights(quick, tmp_path):
    threat = ["--threat.kind=joint", "--threat.eps=0.01", "--threat.weight_eps=[0.001, 0, 1/500]"]
    options = ["--evaluation.attacks=[{name: joint-pgd, steps: 2}]", "--evaluation.curve=[1]", "--wandb.mode=offline"]
    run_directory = run_cli(*quick, *threat, "--objective.name=nonsingular", *options, out=tmp_path)
    entry = read_first_result(run_directory)
    assert entry["grid"]["weight_eps"] == [0, 0.002]
    assert entry["grid"]["certified"][1][1] == entry["certified"]
    assert entry["certified"] > 0
    assert entry["layers"][2] == {
        "name": "7",
        "largest_weight": read_run_weights(run_directory, "best.ckpt")["7.weight"].abs().max(),
        "radius": pytest.approx(0.002),
    }
    assert "Accuracy against both radii" in (run_directory / "report.html").read_text("utf-8")
    assert list(run_directory.glob("wandb/*/files/media/images/test/against_both_radii*"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["--objective.name=patch_ibp"],
        ["--objective.name=defense", "--network.defense=smoothing", "--network.defense_args.width=3"],
        ["--objective.name=defense", "--network.defense=patchcleanser", "--network.defense_args={masks: 3}"],
        [
            "--objective.name=defense",
            "--network.defense=patchguard",
            "--network.name=small_bagnet",
            "--network.args={field: 5, stride: 1, width: 16}",
        ],
    ],
    ids=["patch_ibp", "smoothing", "patchcleanser", "patchguard"],
)
def test_loaded_patch_classifier_reproduces_stored_results(arguments, quick, small_data, tmp_path):
    options = [*PATCH_ARGUMENTS, SHORT_PATCH_ATTACK, "--evaluation.attack_samples=8"]
    # Enough training, and only the last checkpoint, so that the predictions depend on the input.
    options += ["--trainer.max_epochs=10", "--trainer.check_val_every_n_epoch=10"]
    run_directory = run_cli(*quick, *options, *arguments, out=tmp_path)
    data = np.load(small_data)
    x = torch.from_numpy(data["x_test"][:20, None]) / 255
    y = torch.from_numpy(data["y_test"][:20])
    expected = evaluate(load_network(run_directory), [(x, y)], Patch((1, 2)), attacks=[], audit=0)
    full_entry, attacked_entry = read_results_file(run_directory)["threats"]
    assert full_entry["clean"] == expected.clean
    assert full_entry["certified"] == expected.certified
    rows = list(csv.DictReader((run_directory / "samples.csv").read_text().splitlines()))
    assert [int(row["prediction"]) for row in rows] == expected.predictions.tolist()
    assert len(set(expected.predictions.tolist())) > 1
    assert full_entry["attacked"] is None
    assert attacked_entry["samples"] == 8
    assert attacked_entry["certified"] <= attacked_entry["attacked"] <= attacked_entry["clean"]
    assert len((run_directory / "samples.csv").read_text().splitlines()) == 21
    page = (run_directory / "report.html").read_text("utf-8")
    assert ("Local evidence" in page) == ("--network.name=small_bagnet" in arguments)
    assert ("an estimate of the error" in page) == ("--objective.name=defense" in arguments)


def test_evaluate_applies_defense_to_finished_run(finished_run, tmp_path):
    defense = ["--network.defense=lgs", "--network.defense_args={block: 3, overlap: 1}"]
    options = ["--evaluation.attacks=null", "--evaluation.samples=4", "--wandb.mode=disabled"]
    entry = read_first_result(run_cli("evaluate", finished_run, *PATCH_ARGUMENTS, *defense, *options, out=tmp_path))
    assert entry["certified"] is None
    assert entry["attacked"] <= entry["baselines"]["oblivious"] <= entry["clean"]
    assert entry["defense"]["name"] == "lgs"
    assert "no certificate" in entry["notes"][0]


def test_patch_command_saves_and_evaluates_patch(finished_run, tmp_path):
    options = ["--threat.kind=patch", "--threat.size=[6, 7]", "--wandb.mode=disabled"]
    run_cli("patch", finished_run, *options, "--target=Bag", "--steps=20", out=tmp_path)
    entry = read_first_result(tmp_path)
    assert Image.open(tmp_path / "patch.png").size == (7, 6)
    assert entry["attacks"][0]["name"] == "universal-patch"
    assert entry["attacked"] < entry["clean"] / 2
    settings = json.loads((tmp_path / "patch.json").read_text())
    assert 0 < settings.pop("reached_target") < 1
    assert settings == {"target": "Bag", "steps": 20, "rate": 0.05, "rotation": 22.5, "least_scale": 0.8}


@pytest.mark.parametrize(
    ("option", "expected_text"),
    [("--target=Bags", "Did you mean 'Bag'"), ("--target=10", "index below 10"), ("--rate=0", "--rate must be")],
)
def test_patch_command_rejects_invalid_option(option, expected_text, finished_run, tmp_path, capsys):
    arguments = ["patch", finished_run, *PATCH_ARGUMENTS, option, f"--out={tmp_path / 'patch'}"]
    assert expected_text in run_cli_expecting_error(capsys, *arguments)
    assert not (tmp_path / "patch").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--threat.kind=patch", "--threat.size=11"], "larger than the image"),
        (["--threat.kind=patch"], "--threat.size 5"),
        (["--threat.kind=joint", "--threat.eps=0.1", "--threat.weight_eps=[1, 2]"], "2 radii for 3 layers"),
        (["--objective.name=defense"], "needs network.defense"),
        (["--network.defense=smoothing"], "needs objective.name `defense`"),
        (["--network.defense=smothing"], "Did you mean 'smoothing'"),
        (["--network.defense=lgs", "--network.defense_args.blok=3"], "Did you mean 'block'"),
        (["--network.defense=patchcleanser"], "needs a patch threat"),
        (["--network.defense=bagcert"], "local evidence"),
        (["--evaluation.budget=-1"], "budget must be"),
    ],
)
def test_train_rejects_invalid_settings_before_training(arguments, expected_text, quick, capsys, tmp_path):
    message = run_cli_expecting_error(capsys, *quick, "--evaluation.attacks=[]", *arguments, f"--out={tmp_path}")
    assert expected_text in message
    assert not (tmp_path / "last.ckpt").exists()
