"""A job says what it read, evaluates no training sample, and reports no stale result."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from certlight.datamodules.streaming import compute_format1_fingerprint
from tests.helpers.cli import read_first_result, read_results_file, run_cli, run_cli_expecting_error
from tests.helpers.datasets import load_splits, make_pixels, write_class_directories

FAST = ["--wandb.mode=disabled", "--evaluation.attacks=[]", "--evaluation.curve=[]", "--evaluation.certifiers=[ibp]"]
QUICK_CONFIG = f"--config={Path(__file__).parents[1] / 'quick.yaml'}"


def read_rows(directory):
    return list(csv.DictReader((directory / "samples.csv").read_text("utf-8").splitlines()))


def read_file_names(directory):
    return {Path(row["file"]).name for row in read_rows(directory)}


def write_variant(path, source, **changes):
    arrays = dict(np.load(source))
    np.savez(path, **(arrays | {key: change(arrays[key]) for key, change in changes.items()}))
    return path


@pytest.fixture(scope="module")
def photo_run(tmp_path_factory):
    """A directory with only `train/`, and a run on it."""
    root = tmp_path_factory.mktemp("photos")
    write_class_directories(root / "photos" / "train", count=120)
    (root / "photos" / "notes.txt").write_text("not an image")
    options = [f"--data.source={root / 'photos'}", "--data.channels=1", "--data.test_fraction=0.1"]
    return root / "photos", run_cli(QUICK_CONFIG, *FAST, *options, out=root / "run")


def test_summary_is_printed_and_shown_in_the_report(photo_run, tmp_path, capsys):
    photos, run = photo_run
    run_cli("evaluate", run, *FAST, out=tmp_path)
    output = capsys.readouterr().out
    report = (tmp_path / "report.html").read_text("utf-8")
    test_count = len(read_rows(run))
    for text in (str(photos), f"{test_count} samples: directory train", "cat, dog", "notes.txt", "cpu, 1 rank"):
        assert text in output
        assert text in report
    assert output.index("preprocessing") < output.index("Evaluating")


@pytest.mark.parametrize("path", ["subdirectory", "weights alone", "export", "renamed copy"])
def test_evaluation_has_the_runs_test_images_by_any_path(path, photo_run, tmp_path):
    photos, run = photo_run
    if path == "subdirectory":
        arguments = [run, f"--data.source={photos / 'train'}"]
    elif path == "renamed copy":
        arguments = [run, f"--data.source={shutil.copytree(photos / 'train', tmp_path / 'copy' / 'test').parent}"]
    else:
        weights = run_cli("export", run, out=tmp_path / "export") if path == "export" else run / "best.ckpt"
        arguments = [f"--network.weights={weights}", f"--data.source={photos}", "--threat.eps=0.03"]
    assert read_file_names(run_cli("evaluate", *arguments, *FAST, out=tmp_path / "out")) == read_file_names(run)


def test_training_images_are_recognized_in_an_array(photo_run, tmp_path, capsys):
    _, run = photo_run
    x = np.stack([make_pixels(seed) for seed in range(125)]) / 255
    np.savez(tmp_path / "all.npz", x_test=x, y_test=np.arange(125) % 2)
    out = run_cli("evaluate", run, f"--data.source={tmp_path / 'all.npz'}", *FAST, out=tmp_path / "out")
    expected = {int(Path(name).stem) for name in read_file_names(run)} | set(range(120, 125))
    assert {int(row["index"]) for row in read_rows(out)} == expected
    assert f"{125 - len(expected)} test samples are not evaluated" in capsys.readouterr().out


def test_evaluation_on_training_samples_alone_is_rejected(finished_run, small_data, tmp_path, capsys):
    arrays = np.load(small_data)
    np.savez(tmp_path / "train.npz", x_test=arrays["x_train"], y_test=arrays["y_train"])
    arguments = ["evaluate", finished_run, f"--data.source={tmp_path / 'train.npz'}", f"--out={tmp_path / 'out'}"]
    assert "trained or selected on every test sample" in run_cli_expecting_error(capsys, *arguments)


def test_new_directory_is_evaluated_whole(photo_run, tmp_path):
    source = write_class_directories(tmp_path / "new", ("dog",), count=9, first_seed=500)
    out = run_cli("evaluate", photo_run[1], f"--data.source={source}", *FAST, out=tmp_path / "out")
    assert [row["label"] for row in read_rows(out)] == ["1"] * 9


def test_fine_tuned_run_remembers_the_first_runs_samples(photo_run, tmp_path):
    photos, run = photo_run
    source = write_class_directories(tmp_path / "new", count=40, first_seed=500)
    tuned = run_cli(QUICK_CONFIG, *FAST, f"--network.weights={run}", f"--data.source={source}", out=tmp_path / "tuned")
    out = run_cli("evaluate", tuned, f"--data.source={photos}", *FAST, out=tmp_path / "out")
    assert read_file_names(out) == read_file_names(run)


@pytest.fixture(scope="module")
def format1_run(tmp_path_factory):
    """A run that split its images by name, and the directory to which they were moved afterwards."""
    root = tmp_path_factory.mktemp("format1")
    write_class_directories(root / "photos" / "train")
    options = [f"--data.source={root / 'photos'}", "--data.split_version=1", "--data.test_fraction=0.1"]
    run = run_cli(QUICK_CONFIG, *FAST, *options, out=root / "run")
    return (root / "photos").rename(root / "moved"), run


def test_format1_run_skips_its_training_images_by_another_path(format1_run, tmp_path):
    photos, run = format1_run
    run = shutil.copytree(run, tmp_path / "run")
    config = (run / "config.yaml").read_text("utf-8")
    (run / "config.yaml").write_text(config.replace(str(photos.with_name("photos")), str(photos)), "utf-8")
    assert read_file_names(run) != {Path(name).name for name in load_splits(photos, test_fraction=0.1).test.names}
    out = run_cli("evaluate", run, f"--data.source={photos / 'train'}", *FAST, out=tmp_path / "out")
    assert read_file_names(out) == read_file_names(run)


@pytest.mark.parametrize("options", [[], ["--data.test_fraction=1"], ["--data.split_version=2"]], ids=str)
def test_format1_run_recognizes_its_moved_source(options, format1_run, tmp_path):
    photos, run = format1_run
    out = run_cli("evaluate", run, f"--data.source={photos}", *options, *FAST, out=tmp_path)
    assert read_file_names(out) == read_file_names(run)


def test_format1_checkpoint_without_a_config_needs_its_test_fraction(format1_run, tmp_path, capsys):
    photos, run = format1_run
    weights = shutil.copy(run / "best.ckpt", tmp_path)
    arguments = ["evaluate", f"--network.weights={weights}", f"--data.source={photos}", "--threat.eps=0.03", *FAST]
    assert "data.test_fraction" in run_cli_expecting_error(capsys, *arguments, f"--out={tmp_path / 'out'}")
    out = run_cli(*arguments, "--data.test_fraction=0.1", out=tmp_path / "out")
    assert read_file_names(out) == read_file_names(run)


@pytest.mark.parametrize("path", ["train", ".."])
def test_format1_run_rejects_another_path_to_its_moved_source(path, format1_run, tmp_path, capsys):
    photos, run = format1_run
    source = shutil.copytree(photos, tmp_path / "parent" / "photos") / path
    arguments = ["evaluate", run, f"--data.source={source.resolve()}", *FAST, f"--out={tmp_path / 'out'}"]
    assert "no record of their training samples" in run_cli_expecting_error(capsys, *arguments)


def test_format1_run_reads_other_data_by_the_current_rules(format1_run, tmp_path):
    write_class_directories(tmp_path / "new" / "training_set", count=4, first_seed=500)
    write_class_directories(tmp_path / "new" / "test_set", count=2, first_seed=600)
    out = run_cli("evaluate", format1_run[1], f"--data.source={tmp_path / 'new'}", *FAST, out=tmp_path / "out")
    assert read_file_names(out) == {"600.png", "601.png"}


def test_layout_keys_of_a_run_need_not_apply_to_another_source(tmp_path):
    write_class_directories(tmp_path / "photos" / "first", count=8)
    write_class_directories(tmp_path / "photos" / "second", count=2, first_seed=8)
    options = [f"--data.source={tmp_path / 'photos'}", "--data.train_directory=first", "--data.test_directory=second"]
    run = run_cli(QUICK_CONFIG, *FAST, *options, out=tmp_path / "run")
    out = run_cli("evaluate", run, f"--data.source={tmp_path / 'photos' / 'second'}", *FAST, out=tmp_path / "out")
    assert read_file_names(out) == {"8.png", "9.png"}


def test_allow_overlap_reports_the_training_samples_that_it_evaluates(photo_run, tmp_path, capsys):
    _, run = photo_run
    np.savez(tmp_path / "all.npz", x_test=np.stack([make_pixels(seed) for seed in range(120)]), y_test=[0, 1] * 60)
    options = [f"--data.source={tmp_path / 'all.npz'}", "--data.allow_overlap=true"]
    out = run_cli("evaluate", run, *options, *FAST, out=tmp_path / "out")
    assert len(read_rows(out)) == 120
    assert f"{120 - len(read_rows(run))} test samples equal training samples" in capsys.readouterr().out


def test_classes_in_another_order_are_matched_by_name(finished_run, small_data, tmp_path):
    reverse = dict.fromkeys(("y_train", "y_val", "y_test"), lambda y: 9 - y)
    source = write_variant(tmp_path / "reversed.npz", small_data, classes=lambda names: names[::-1], **reverse)
    out = run_cli("evaluate", finished_run, f"--data.source={source}", *FAST, out=tmp_path / "out")
    assert read_first_result(out)["clean"] == read_first_result(finished_run)["clean"]


def test_unknown_class_names_need_data_classes(photo_run, tmp_path, capsys):
    source = write_class_directories(tmp_path / "new", ("Hund", "Katze"), count=4, first_seed=500)
    arguments = ["evaluate", photo_run[1], f"--data.source={source}", *FAST]
    assert "Hund, Katze" in run_cli_expecting_error(capsys, *arguments, f"--out={tmp_path / 'out'}")
    out = run_cli(*arguments, "--data.classes=[Katze, Hund]", out=tmp_path / "out")
    assert {(row["file"].split("/")[0], row["label"]) for row in read_rows(out)} == {("Katze", "0"), ("Hund", "1")}


def test_subset_of_class_sorted_arrays_covers_the_classes(finished_run, small_data, tmp_path):
    order = np.load(small_data)["y_test"].argsort(kind="stable")
    source = write_variant(tmp_path / "sorted.npz", small_data, x_test=lambda x: x[order], y_test=lambda y: y[order])
    options = [*FAST, "--evaluation.samples=10"]
    rows = read_rows(run_cli("evaluate", finished_run, f"--data.source={source}", *options, out=tmp_path / "sorted"))
    assert [int(row["label"]) for row in rows] == list(range(10))
    assert np.load(source)["y_test"][[int(row["index"]) for row in rows]].tolist() == list(range(10))
    rows = read_rows(run_cli("evaluate", finished_run, *options, out=tmp_path / "shuffled"))
    assert [int(row["index"]) for row in rows] == list(range(10))


def test_valid_range_that_8_bit_pixels_cannot_have_is_rejected(quick, tmp_path, capsys):
    arguments = [*quick, "--threat.valid_range=[0, 255]", f"--out={tmp_path}"]
    assert "divided by 255" in run_cli_expecting_error(capsys, *arguments)


def test_finished_run_is_reported_again_only_with_unchanged_data(small_data, tmp_path, capsys):
    source = write_variant(tmp_path / "data.npz", small_data)
    arguments = [QUICK_CONFIG, *FAST, f"--data.source={source}"]
    run = run_cli(*arguments, out=tmp_path / "run")
    expected = (run / "results.json").read_bytes()
    changes = {"y_train": "training data", "y_val": "validation data", "x_test": "test data", "classes": "class"}
    for key, reason in changes.items():
        write_variant(source, small_data, **{key: lambda values: np.roll(values, 1, 0)})
        message = run_cli_expecting_error(capsys, *arguments, f"--out={run}")
        assert ("training data" if key == "classes" else reason) in message
    write_variant(source, small_data)
    run_cli(*arguments, out=run)
    assert (run / "results.json").read_bytes() == expected


@pytest.mark.parametrize("is_format1", [False, True])
def test_finished_evaluation_of_streamed_images_notices_a_new_label(
    is_format1, photo_run, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("certlight.datamodules.sources.image_directory.MAX_RESIDENT_BYTES", 0)
    source = tmp_path / "table"
    source.mkdir()
    for index in range(4):
        Image.fromarray(make_pixels(500 + index)).save(source / f"{index}.png")
    (source / "labels.csv").write_text("file,label\n0.png,cat\n1.png,cat\n2.png,dog\n3.png,dog\n")
    arguments = ["evaluate", photo_run[1], f"--data.source={source}", *FAST]
    out = run_cli(*arguments, out=tmp_path / "out")
    if is_format1:
        fingerprint = compute_format1_fingerprint(4, [row["file"] for row in read_rows(out)])
        (out / "results.json").write_text(json.dumps(read_results_file(out) | {"data": fingerprint}))
        run_cli(*arguments, out=out)
    (source / "labels.csv").write_text("file,label\n0.png,dog\n1.png,dog\n2.png,cat\n3.png,cat\n")
    assert "labels have changed" in run_cli_expecting_error(capsys, *arguments, f"--out={tmp_path / 'out'}")


def test_finished_evaluation_notices_new_imported_examples(finished_run, small_data, tmp_path, capsys):
    x = np.load(small_data)["x_test"][:, None] / 255
    np.savez(tmp_path / "examples.npz", indices=[0], x=x[:1])
    arguments = ["evaluate", finished_run, f"--evaluation.examples={tmp_path / 'examples.npz'}", *FAST]
    run_cli(*arguments, out=tmp_path / "out")
    np.savez(tmp_path / "examples.npz", indices=[0, 1], x=x[:2])
    assert "evaluation.examples" in run_cli_expecting_error(capsys, *arguments, f"--out={tmp_path / 'out'}")


@pytest.mark.parametrize("loss", ["best.ckpt is damaged", "best.ckpt is missing", "results.json is damaged"])
def test_run_recovers_from_a_lost_file_and_keeps_the_old_results(loss, photo_run, tmp_path, capsys):
    run = shutil.copytree(photo_run[1], tmp_path / "run")
    name, _, state = loss.split()
    if state == "missing":
        os.remove(run / name)
    else:
        os.truncate(run / name, 200)
    run_cli(f"--config={run / 'config.yaml'}", out=run)
    assert loss in capsys.readouterr().out
    assert loss in json.dumps(read_results_file(run)["summary"])
    assert read_file_names(run) == read_file_names(photo_run[1])
    assert read_rows(run / "superseded-1") == read_rows(photo_run[1])
    assert (run / "superseded-1" / "evaluation.pt").exists()


def test_truncated_evaluation_file_does_not_block_a_finished_run(photo_run, tmp_path):
    run = shutil.copytree(photo_run[1], tmp_path / "run")
    os.truncate(run / "evaluation.pt", 100)
    run_cli(f"--config={run / 'config.yaml'}", out=run)
    assert read_results_file(run) == read_results_file(photo_run[1])
