"""The Python code of the manual, run as it is written."""

import re
import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from certlight import L2, Linf, evaluate, margin_bounds
from certlight.bounds import operators
from certlight.defenses import Defense
from certlight.errors import UnsupportedNetwork
from tests.helpers.cli import ROOT, read_first_result, run_cli
from tests.helpers.networks import FunctionModule, search_min_margins


def read_code(page, heading):
    """Return the Python blocks of `page` from the line `heading` to the next second-level heading."""
    text = (ROOT / page).read_text("utf-8")
    section = text.split(f"\n{heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.fixture
def run_code(monkeypatch):
    """Return a function that runs the code of one section with the given variables, and returns its module."""

    def run_section(page, heading, **variables):
        module = ModuleType("documentation_example")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        vars(module).update(variables)
        exec(read_code(page, heading), vars(module))
        return module

    return run_section


@pytest.fixture
def write_plugin(tmp_path):
    """Return a function that saves one section of extending.md as a file, and returns the import path of its class."""

    def write_section(heading, class_name):
        path = tmp_path / f"{class_name.lower()}_example.py"
        path.write_text(read_code("docs/extending.md", heading), "utf-8")
        return f"{path}:{class_name}"

    return write_section


@pytest.fixture
def identity_problem():
    """A linear network with the margins 0.1 and 0.7 on two inputs, which Linf(0.2) lowers by 0.4."""
    network = nn.Linear(2, 2, bias=False)
    nn.init.eye_(network.weight)
    return network, torch.tensor([[0.6, 0.5], [0.9, 0.2]]), torch.tensor([0, 0])


def test_objective_example_equals_label_smoothing(run_code):
    objective_class = run_code("docs/extending.md", "## An objective").SmoothedTraining
    network = nn.Linear(4, 3)
    x = torch.rand(6, 4)
    y = torch.arange(6) % 3
    metrics = objective_class(network, Linf(0.1), smoothing=0.2).compute_step_metrics(0.25, (x, y))
    torch.testing.assert_close(metrics["loss"], F.cross_entropy(network(x), y, label_smoothing=0.15))


def test_objective_example_trains_as_plugin(quick, write_plugin, tmp_path):
    name = write_plugin("## An objective", "SmoothedTraining")
    run_directory = run_cli(*quick, f"--objective.name={name}", "--objective.smoothing=0.2", out=tmp_path / "run")
    assert read_first_result(run_directory)["clean"] > 0.3


def test_attack_example_breaks_vulnerable_sample(run_code, identity_problem):
    network, x, y = identity_problem
    attack = run_code("docs/extending.md", "## An attack").RandomTries()
    assert evaluate(network, (x, y), Linf(0.2), attacks=[attack]).verdicts == ["broken", "certified"]


def test_certifier_example_is_exact_under_l2(run_code, identity_problem):
    network, x, y = identity_problem
    certifier = run_code("docs/extending.md", "## A certifier").LinearLipschitz()
    result = evaluate(network, (x, y), L2(0.2), attacks=["pgd"], certifiers=[certifier])
    assert result.verdicts == ["broken", "certified"]
    assert result.margins[1].item() == pytest.approx(0.7 - 0.2 * 2**0.5 - certifier.tolerance, abs=1e-5)


def test_certifier_example_rejects_defense(run_code, identity_problem):
    network, x, y = identity_problem
    certifier = run_code("docs/extending.md", "## A certifier").LinearLipschitz()
    with pytest.raises(UnsupportedNetwork, match="no defense"):
        certifier(Defense(network), x, y, L2(0.2))


def test_defense_example_evaluates_as_plugin(finished_run, write_plugin, tmp_path):
    name = write_plugin("## A defense", "FlipAveraging")
    arguments = [f"--network.defense={name}", "--network.defense_args.flip_weight=0", "--evaluation.curve=[]"]
    result = read_first_result(run_cli("evaluate", finished_run, *arguments, out=tmp_path / "evaluation"))
    assert result["clean"] == read_first_result(finished_run)["clean"]
    assert result["certified"] is None


def test_operator_example_gives_sound_bounds(run_code, monkeypatch):
    network = nn.Sequential(nn.Linear(3, 5), FunctionModule(torch.square), nn.Linear(5, 3))
    problem = (network, torch.rand(8, 3), torch.arange(8) % 3, Linf(0.3))
    with pytest.raises(UnsupportedNetwork, match="square"):
        margin_bounds(*problem)
    monkeypatch.setattr(operators, "OPERATORS", dict(operators.OPERATORS))
    run_code("docs/extending.md", "## An operator")
    for method in ("ibp", "crown"):
        assert (margin_bounds(*problem, method) <= search_min_margins(*problem) + 1e-6).all()


@pytest.mark.parametrize(("page", "heading"), [("README.md", "## Use"), ("docs/library.md", "## Evaluating a network")])
def test_evaluation_example_certifies_robust_sample(page, heading, run_code, identity_problem):
    network, x, y = identity_problem
    module = run_code(page, heading, network=network, batches=[(x, y)], x=x, y=y)
    assert module.result.verdicts == ["broken", "certified"]


@pytest.mark.parametrize("heading", ["## Your own Trainer", "## A plain PyTorch loop"])
def test_training_example_updates_weights(heading, run_code, identity_problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, x, y = identity_problem
    network = nn.Linear(2, 2)
    initial_bias = network.bias.detach().clone()
    loader = DataLoader(TensorDataset(x, y), batch_size=2)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    variables = {"network": network, "x": x, "train_loader": loader, "validation_loader": loader}
    run_code("docs/library.md", heading, optimizer=optimizer, **variables)
    assert not torch.equal(network.bias, initial_bias)


def test_tutorial_script_writes_class_directories(run_code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_code("docs/tutorial.md", "## 6. Use your own data")
    assert {path.parent.name for path in tmp_path.glob("data/clothes/*/*.png")} == {"bag", "sneaker", "trouser"}
