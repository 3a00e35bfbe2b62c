"""Loading weights files: the accepted formats, the errors for the others, and that nothing is executed."""

import argparse
import gzip
import io
import os
import pickle
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from certlight.checkpoints import load_checkpoint, load_state, read_weights
from certlight.errors import InputError
from certlight.utils.tensor_files import DamagedFileError

SAVE_OPTIONS = {
    "zip": {},
    "zip_protocol_4": {"pickle_protocol": 4},
    "legacy": {"_use_new_zipfile_serialization": False},
    "legacy_protocol_4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}
for_each_format = pytest.mark.parametrize("options", SAVE_OPTIONS.values(), ids=SAVE_OPTIONS)


class Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.reduced = (function, arguments)

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pth"


def build_network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def serialize(contents, **options):
    buffer = io.BytesIO()
    torch.save(contents, buffer, **options)
    return buffer.getvalue()


def build_zip(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return buffer.getvalue()


@for_each_format
def test_load_checkpoint_restores_tensors_beside_other_objects(options, path):
    base = torch.randn(4, 6)
    state = OrderedDict(
        base=base,
        view=base[1:, ::2].T,
        parameter=nn.Parameter(torch.randn(2)),
        scalar=torch.tensor(7),
        empty=torch.zeros(0, 3),
        mask=base > 0,
        half=base.half(),
        bfloat=base.bfloat16(),
    )
    extras = {
        "args": argparse.Namespace(lr=0.1, root=Path("data"), device=torch.device("cpu"), dtype=torch.float32),
        "accuracy": np.float32(0.75),
        "epoch": np.int64(200),
        "name": np.str_("wide"),
        "history": np.arange(300.0),
        "objects": np.array([{"a": 1}, None]),
    }
    torch.save({"state_dict": state, **extras}, path, **options)
    contents = load_checkpoint(path)
    torch.testing.assert_close(contents["state_dict"], state, rtol=0, atol=0)
    assert contents["accuracy"] == 0.75
    assert contents["epoch"] == 200


def test_load_checkpoint_reads_gpu_tensors_and_numpy_1_names(path):
    contents = {"weight": torch.ones(2), "accuracy": np.float64(0.5)}
    data = serialize(contents, **SAVE_OPTIONS["legacy"])
    path.write_bytes(data.replace(b"numpy._core", b"numpy.core").replace(b"X\x03\0\0\0cpu", b"U\x06cuda:0"))
    torch.testing.assert_close(load_checkpoint(path), {"weight": torch.ones(2), "accuracy": 0.5})


@pytest.mark.parametrize("key", [None, "net", "model_state"])
def test_read_weights_finds_state_dict_beside_metadata(key, path):
    state = {f"module.{name}": tensor for name, tensor in build_network().state_dict().items()}
    torch.save({"epoch": 3, "args": argparse.Namespace(), **(state if key is None else {key: state})}, path)
    network = build_network()
    load_state(network, read_weights(path)[0], path)
    assert network[0].weight.equal(state["module.0.weight"])


def test_read_weights_rejects_several_unnamed_state_dicts(path):
    torch.save({"student": build_network().state_dict(), "teacher": build_network().state_dict()}, path)
    with pytest.raises(InputError, match=r"student.*teacher"):
        read_weights(path)


@for_each_format
@pytest.mark.parametrize(
    "wrap",
    [lambda call: call, lambda call: argparse.Namespace(hook=call), lambda call: np.array([call])],
    ids=["plain", "namespace", "object_array"],
)
def test_load_checkpoint_rejects_call_without_executing_it(options, wrap, path, tmp_path):
    marker = tmp_path / "marker"
    torch.save({"weight": torch.ones(2), "extra": wrap(Call(os.mkdir, str(marker)))}, path, **options)
    with pytest.raises(InputError, match="mkdir") as error:
        load_checkpoint(path)
    assert not isinstance(error.value, DamagedFileError)
    assert not marker.exists()


@for_each_format
def test_load_checkpoint_does_not_unpickle_numpy_object_scalar(options, path, tmp_path):
    marker = tmp_path / "marker"
    scalar_constructor = np.float64(0).__reduce__()[0]
    scalar = Call(scalar_constructor, np.dtype(object), pickle.dumps(Call(os.mkdir, str(marker))))
    torch.save({"accuracy": scalar}, path, **options)
    load_checkpoint(path)
    assert not marker.exists()


def test_load_checkpoint_rejects_call_in_legacy_header(path, tmp_path):
    marker = tmp_path / "marker"
    magic_number = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)
    path.write_bytes(magic_number + pickle.dumps(Call(os.mkdir, str(marker)), 2))
    with pytest.raises(InputError, match="mkdir"):
        load_checkpoint(path)
    assert not marker.exists()


def test_load_checkpoint_does_not_unpickle_file_named_safetensors(tmp_path):
    marker = tmp_path / "marker"
    (tmp_path / "weights.safetensors").write_bytes(pickle.dumps(Call(os.mkdir, str(marker))))
    with pytest.raises(InputError, match="pickle"):
        load_checkpoint(tmp_path / "weights.safetensors")
    assert not marker.exists()


@for_each_format
def test_load_checkpoint_names_pickled_module(options, path):
    torch.save(build_network(), path, **options)
    with pytest.raises(InputError, match=r"whole module .*Sequential"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "HTML"),
        (b"\x08\x0a\x12\x07pytorch", "ONNX"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b'{"error": "not found"}', "text"),
        (b"\xf0\x9f\x00\x01", "unknown format"),
        (gzip.compress(b"weights", mtime=0), "gzip"),
        (tarfile.TarInfo("sys_info").tobuf(), "tar"),
        (build_zip("model/data.pkl", "model/constants.pkl"), "TorchScript"),
        (build_zip("x.npy"), "npz"),
        (build_zip("model.pt", "README"), "zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_checkpoint_names_other_format(data, expected, path):
    path.write_bytes(data)
    with pytest.raises(InputError) as error:
        load_checkpoint(path)
    assert expected in str(error.value).partition(": it is ")[2]
    assert not isinstance(error.value, DamagedFileError)


@pytest.mark.parametrize("file_format", ["zip", "legacy", "safetensors"])
def test_load_checkpoint_reports_truncation_as_damage(file_format, path):
    state = build_network().state_dict()
    is_safetensors = file_format == "safetensors"
    data = safetensors.torch.save(state) if is_safetensors else serialize(state, **SAVE_OPTIONS[file_format])
    for length in (0, *range(9, len(data), 37), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(DamagedFileError):
            load_checkpoint(path)


def test_load_checkpoint_rejects_storage_larger_than_file(path):
    data = serialize({"weight": torch.ones(77)}, **SAVE_OPTIONS["legacy"])
    path.write_bytes(data.replace(b"K\x4dN", b"\x8a\x06\0\0\0\0\0\x01N"))
    with pytest.raises(DamagedFileError, match="larger than the file"):
        load_checkpoint(path)


def test_load_checkpoint_rejects_view_outside_storage(path):
    data = serialize({"weight": torch.ones(77)}, **SAVE_OPTIONS["legacy"])
    path.write_bytes(data.replace(b"K\x4d\x85", b"K\xff\x85"))
    with pytest.raises(DamagedFileError):
        load_checkpoint(path)
