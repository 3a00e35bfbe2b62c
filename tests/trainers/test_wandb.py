"""Real offline wandb runs, read back from their files."""

import json
import struct

import numpy as np
import wandb
from PIL import Image
from wandb.proto.wandb_internal_pb2 import Record

from certlight.trainers.config.parser import parse_config
from certlight.trainers.config.yaml_io import read_yaml
from tests.helpers.cli import ROOT, read_first_result, run_cli, run_cli_expecting_error

# A .wandb file is a LevelDB log: blocks of chunks, each with a header that gives its length and its type.
BLOCK_SIZE = 32768
HEADER_SIZE = 7
FINAL_CHUNK_TYPES = (1, 4)


def read_records(path):
    data = path.read_bytes()
    offset = HEADER_SIZE
    record_bytes = b""
    while offset + HEADER_SIZE <= len(data):
        remaining_block_size = -offset % BLOCK_SIZE
        if remaining_block_size < HEADER_SIZE:
            offset += remaining_block_size
        _, length, chunk_type = struct.unpack_from("<IHB", data, offset)
        offset += HEADER_SIZE
        record_bytes += data[offset : offset + length]
        offset += length
        if chunk_type in FINAL_CHUNK_TYPES:
            yield Record.FromString(record_bytes)
            record_bytes = b""


def to_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_reporter_logs_resumed_job_as_one_run(quick, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")  # the config must take precedence
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    arguments = [
        *quick,
        "--wandb.mode=offline",
        "--wandb.checkpoint=true",
        "--evaluation.curve=[0.5, 1]",
        "--trainer.callbacks=[{class_path: tests.helpers.user_code.SignalInjector}]",
    ]
    run_directory = tmp_path / "run"
    monkeypatch.setenv("INJECTED_SIGNAL", "SIGTERM 8 0")
    run_cli_expecting_error(capsys, *arguments, f"--out={run_directory}")
    run_cli(*arguments, out=run_directory)
    assert "without wandb" not in capsys.readouterr().err

    log_paths = sorted(run_directory.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in log_paths}) == 1
    records = list(read_records(log_paths[-1]))
    rows = [to_dict(record.history.item) for record in records if record.HasField("history")]
    assert [row["_step"] for row in rows if "train/loss" in row] == [1, *range(2, 19, 2)]
    assert [row["_step"] for row in rows if "val/certified" in row] == [6, 12, 18]
    assert rows[-1]["test/certified"] == read_first_result(run_directory)["certified"]
    config = next(to_dict(record.run.config.update) for record in records if record.HasField("run"))
    assert config["threat"]["eps"] == 0.03
    assert any(record.artifact.type == "model" for record in records)

    media_directory = log_paths[-1].parent / "files" / "media"
    stage_count = len(read_first_result(run_directory)["stages"])
    expected_row_counts = {"bracket": 1, "per_class": 10, "per_sample": 101, "against_radius": 6, "stages": stage_count}
    for name, expected_row_count in expected_row_counts.items():
        table = json.loads(next(media_directory.glob(f"table/test/{name}_*")).read_text())
        assert len(table["data"]) == expected_row_count
    images = [np.asarray(Image.open(path)) for path in media_directory.glob("images/test/*.png")]
    assert images
    assert all(image[:, :80].max() > 100 for image in images)


def test_wandb_failure_does_not_stop_job(quick, finished_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wandb.Run, "log", lambda *_, **__: 1 / 0)
    run_directory = run_cli(*quick, "--wandb.mode=offline", out=tmp_path)
    assert read_first_result(run_directory)["clean"] == read_first_result(finished_run)["clean"]
    assert capsys.readouterr().err.count("continuing without wandb") == 1


def test_wandb_sweep_example_gives_valid_arguments():
    sweep = read_yaml(ROOT / "examples" / "wandb_sweep.yaml")
    values = {key: space.get("values", [space.get("max")])[0] for key, space in sweep["parameters"].items()}
    fixed_arguments = [argument for argument in sweep["command"] if not argument.startswith("${")]
    config = parse_config([*fixed_arguments, *(f"--{key}={value}" for key, value in values.items())])
    assert config.optimizer.lr == values["optimizer.lr"]
    assert config.wandb.mode == "online"
    assert config.evaluation.split == "validation"
    assert sweep["metric"]["name"] == "validation/certified"
