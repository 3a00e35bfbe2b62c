"""Pretrained networks, and classes that load their own weights, through the command line. Nothing is downloaded."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import models

from certlight import load_network
from certlight.checkpoints import load_checkpoint, read_weights, save_checkpoint
from certlight.trainers.cli import main
from certlight.trainers.commands.export import export_weights
from tests.helpers.cli import read_first_result, run_cli, run_cli_expecting_error

COMMON = [
    "--threat.eps=0.01",
    "--evaluation.attacks=[]",
    "--evaluation.audit=0",
    "--evaluation.curve=[]",
    "--trainer.accelerator=cpu",
    "--wandb.mode=disabled",
]
EVALUATE = ["evaluate", *COMMON, "--evaluation.certifiers=[]"]
TRAIN = [
    *COMMON,
    "--evaluation.certifiers=[]",
    "--objective.name=standard",
    "--optimizer.lr=1e-9",
    "--data.batch_size=4",
    "--data.validation=0",
    "--trainer.max_steps=1",
]
LABELS = ["owl", "cat", "dog"]

USER_CODE = """
import torch
from torch import nn

class Network(nn.Module):
    def __init__(self, output="tensor"):
        super().__init__()
        self.hidden = nn.Linear(192, 8)
        self.head = nn.Linear(8, 1 if output in ("binary", "probability") else 2)
        self.output = output

    def forward(self, x):
        z = self.head(self.hidden(x.flatten(1)).relu())
        if self.output == "probability":
            return z.sigmoid()[:, 0]
        return {"tensor": z, "binary": z.squeeze(), "mapping": {"logits": z}, "tuple": (z, x)}[self.output]

def load_model(prefix=""):
    network = Network()
    state = {key: value for key, value in torch.load("own.pt").items() if key.startswith(prefix)}
    network.load_state_dict(state, strict=False)
    return network.eval()
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_photos(classes, count=4):
    generator = np.random.default_rng(0)
    for name in classes:
        Path("photos", name).mkdir(parents=True)
        for index in range(count):
            image = Image.fromarray(generator.integers(0, 256, (2, 3, 3), np.uint8)).resize((45, 30 + index))
            image.save(f"photos/{name}/{index}.png")
    return "--data.source=photos"


def save_arrays(size, class_count):
    x = np.random.default_rng(0).integers(0, 256, (12, size, size, 3), np.uint8)
    y = np.arange(12) % class_count
    np.savez("data.npz", x_train=x[:8], y_train=y[:8], x_test=x[8:], y_test=y[8:])
    return "--data.source=data.npz"


def read_samples(directory):
    return list(csv.DictReader(Path(directory, "samples.csv").read_text().splitlines()))


def save_huggingface_model(labels=LABELS, class_name="ResNetForImageClassification"):
    """Save a tiny model and its processor, and return the option that names it, the model and the processor."""
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", id2label=dict(enumerate(labels))
    )
    model = getattr(transformers, class_name)(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 16})
    model.save_pretrained("repository")
    processor.save_pretrained("repository")
    return "--network.name=hf/repository", model, processor


def run_expecting_error(capsys, *arguments):
    """Return the error of a command that may print progress bars before it."""
    with pytest.raises(SystemExit, match="2"):
        main(list(arguments))
    return capsys.readouterr().err


@pytest.fixture
def timm_options():
    save_file(timm.create_model("test_resnet").state_dict(), "timm.safetensors")
    overlay = {"file": "timm.safetensors", "input_size": [3, 32, 32]}
    arguments = json.dumps({"pretrained_cfg_overlay": overlay})
    return ["--network.name=timm/test_resnet", "--network.pretrained=true", f"--network.args={arguments}"]


@pytest.fixture
def user_code():
    Path("user_model.py").write_text(USER_CODE)
    namespace = {}
    exec(USER_CODE, namespace)
    torch.save(namespace["Network"]().state_dict(), "own.pt")
    return namespace


def test_evaluate_reproduces_huggingface_pipeline_and_matches_classes_by_name():
    name, model, processor = save_huggingface_model()
    samples = read_samples(run_cli(*EVALUATE, name, save_photos(["Cat", "Owl"]), out="out"))
    images = [Image.open(Path("photos", sample["file"])) for sample in samples]
    expected = model(**processor(images, return_tensors="pt")).logits.argmax(1)
    assert [int(sample["prediction"]) for sample in samples] == expected.tolist()
    assert {(sample["file"][:3], sample["label"]) for sample in samples} == {("Owl", "0"), ("Cat", "1")}


def test_evaluate_matches_wordnet_directories(timm_options):
    samples = read_samples(run_cli(*EVALUATE, *timm_options, save_photos(["n01440764", "n03888257"]), out="out"))
    assert {sample["label"] for sample in samples} == {"0", "701"}


@pytest.mark.parametrize(
    ("labels", "classes"),
    [(LABELS, ["cat", "dog", "eagle"]), (["LABEL_0", "LABEL_1"], ["cat", "dog"]), (["1", "0"], ["0", "1"])],
)
def test_evaluate_rejects_classes_of_unknown_order(labels, classes, capsys):
    name, *_ = save_huggingface_model(labels)
    assert "data.classes" in run_expecting_error(capsys, *EVALUATE, name, save_photos(classes))


def test_evaluate_accepts_order_from_data_classes():
    name, *_ = save_huggingface_model(["LABEL_0", "LABEL_1"])
    samples = read_samples(run_cli(*EVALUATE, name, save_photos(["cat", "dog"]), "--data.classes=[dog,cat]", out="out"))
    assert {(sample["file"][:3], sample["label"]) for sample in samples} == {("dog", "0"), ("cat", "1")}


def test_evaluate_rejects_random_head(timm_options, capsys):
    name, *_ = save_huggingface_model(class_name="ResNetModel")
    data = save_arrays(32, 3)
    assert "without a classification head" in run_expecting_error(capsys, *EVALUATE, name, data)
    assert "random" in run_expecting_error(capsys, *EVALUATE, *timm_options, "--network.args.num_classes=3", data)


def test_huggingface_repository_code_is_not_run(capsys):
    name, *_ = save_huggingface_model()
    Path("repository/custom.py").write_text("open('marker', 'w').close()")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    Path("repository/config.json").write_text(json.dumps(config))
    data = save_arrays(16, 3)
    assert "never run" in run_expecting_error(capsys, *EVALUATE, name, data)
    assert "network.args" in run_expecting_error(capsys, *EVALUATE, name, data, "--network.args.trust_remote_code=true")
    assert not Path("marker").exists()


def test_fine_tuned_run_keeps_published_preprocessing():
    name, model, _ = save_huggingface_model()
    run_cli(*TRAIN, name, save_photos(["a", "b"], count=10), out="run")
    state, model_config = read_weights(Path("run"))
    assert model_config.input_shape == [3, 16, 16]
    assert model_config.image_resize.scaled_size == (18, 18)
    assert len(state["classifier.1.weight"]) == 2
    key = "resnet.embedder.embedder.convolution.weight"
    torch.testing.assert_close(state[key], model.state_dict()[key])
    assert read_samples(run_cli("evaluate", "run", out="again")) == read_samples("run")
    assert read_weights(export_weights(Path("run")))[1] == model_config


def test_format_1_run_keeps_its_decoding_and_head():
    options = ["--network.name=torchvision.models.squeezenet1_1", save_arrays(32, 2), "--data.classes=1000"]
    checkpoint = load_checkpoint(run_cli(*TRAIN, *options, out=Path("run")) / "best.ckpt")
    checkpoint["certlight"]["format"] = 1
    description = checkpoint["certlight"]["network"]
    del description["image_resize"], description["drops_alpha"]
    description["args"] = {"weights": "DEFAULT"}
    save_checkpoint(checkpoint, Path("format-1.ckpt"))
    _, model_config = read_weights(Path("format-1.ckpt"))
    assert model_config.drops_alpha
    network = load_network("format-1.ckpt")
    assert [name for name, _ in network.named_children()] == ["backbone"]
    assert network(torch.rand(1, 3, 32, 32)).shape == (1, 1000)


def test_arrays_of_another_size_are_resized_inside_network(timm_options):
    run_cli(*TRAIN, *timm_options, save_arrays(8, 2), out="run")
    network = load_network("run")
    assert read_weights(Path("run"))[1].input_shape == [3, 8, 8]
    assert network.resize(torch.rand(1, 3, 8, 8)).shape == (1, 3, 32, 32)


def test_torchvision_weights_are_evaluated_and_fine_tuned(monkeypatch):
    published = models.squeezenet1_1().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    options = ["--network.name=torchvision.models.squeezenet1_1", save_arrays(32, 2), "--network.resize=32"]
    run_cli(*TRAIN, *options, "--network.pretrained=true", out="run")
    state, model_config = read_weights(Path("run"))
    assert model_config.mean == [0.485, 0.456, 0.406]
    assert model_config.image_resize is None
    assert len(state["classifier.1.bias"]) == 2
    torch.testing.assert_close(state["features.0.weight"], published["features.0.weight"])
    samples = read_samples(run_cli(*EVALUATE, *options, "--network.args.weights=DEFAULT", out="out"))
    assert max(int(sample["prediction"]) for sample in samples) > 1


def test_torchvision_head_follows_data_or_weights_file():
    options = ["--network.name=torchvision.models.squeezenet1_1", save_arrays(32, 2)]
    assert len(read_weights(run_cli(*TRAIN, *options, out=Path("new")))[0]["classifier.1.bias"]) == 2

    network = models.squeezenet1_1(num_classes=7).eval()
    torch.save(network.state_dict(), "weights.pt")
    options.append("--network.weights=weights.pt")
    x = torch.from_numpy(np.load("data.npz")["x_test"]).permute(0, 3, 1, 2) / 255
    predictions = [int(sample["prediction"]) for sample in read_samples(run_cli(*EVALUATE, *options, out="out"))]
    assert predictions == network(x).argmax(1).tolist()
    assert len(read_weights(run_cli(*TRAIN, *options, out=Path("tuned")))[0]["classifier.1.bias"]) == 2


def test_function_that_loads_weights_is_evaluated_unchanged(user_code):
    samples = read_samples(run_cli(*EVALUATE, "--network.name=user_model.py:load_model", save_arrays(8, 2), out="out"))
    x = torch.from_numpy(np.load("data.npz")["x_test"]).permute(0, 3, 1, 2) / 255
    assert [int(sample["prediction"]) for sample in samples] == user_code["load_model"]()(x).argmax(1).tolist()


@pytest.mark.parametrize(
    "options",
    [
        ["--network.name=user_model.py:Network"],
        ["--network.name=user_model.py:load_model", "--network.args.prefix=hidden"],
    ],
    ids=["all", "head"],
)
def test_evaluate_rejects_random_weights(options, user_code, capsys):
    assert "has random weights" in run_cli_expecting_error(capsys, *EVALUATE, *options, save_arrays(8, 2))


def test_ibp_initialization_keeps_loaded_weights(user_code):
    options = ["--network.name=user_model.py:load_model", "--network.args.prefix=hidden", "--objective.name=ibp"]
    state, model_config = read_weights(run_cli(*TRAIN, *options, save_arrays(8, 2), out=Path("run")))
    torch.testing.assert_close(state["hidden.weight"], torch.load("own.pt")["hidden.weight"])
    assert model_config.mean is None


@pytest.mark.parametrize("output", ["binary", "mapping", "tuple"])
def test_other_outputs_are_trained_certified_and_exported(output, user_code):
    options = ["--network.name=user_model.py:Network", f"--network.args.output={output}", "--objective.name=ibp"]
    methods = ["--threat.eps=1e-6", "--evaluation.certifiers=[ibp,crown]", "--evaluation.attacks=[fgsm]"]
    result = read_first_result(run_cli(*TRAIN, *options, *methods, save_arrays(8, 2), out=Path("run")))
    assert result["certified"] == result["clean"] > 0
    export_weights(Path("run"))
    user_code["Network"](output).load_state_dict(torch.load("run/export/weights.pt"))


def test_binary_probability_is_rejected(user_code, capsys):
    options = ["--network.name=user_model.py:Network", "--network.args.output=probability"]
    assert "sigmoid" in run_cli_expecting_error(capsys, *TRAIN, *options, save_arrays(8, 2))
