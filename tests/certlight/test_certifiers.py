"""The certifier interface: options, external certifiers, the shared trace, and threats that are not built in."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from certlight import L2, Linf, evaluate, margin_bounds
from certlight.certifiers import (
    CERTIFIER_REGISTRY,
    CERTIFIERS,
    CROWN,
    IBP,
    AlphaCROWN,
    BetaCROWN,
    Certifier,
    CertifierCost,
    VerificationResult,
    traced_classifier,
)
from certlight.errors import CertlightError, InputError, UnsupportedNetwork
from certlight.threats import Threat

THREAT = Linf(0.02)
PLUGIN_SOURCE = """
from dataclasses import dataclass

from certlight import margin_bounds
from certlight.certifiers import Certifier, VerificationResult


@dataclass
class ShiftedIBP(Certifier):
    shift: float = 0.0

    def prepare(self, traced, threat):
        def certify(x, y, deadline):
            bounds = margin_bounds(traced.classifier, x, y, threat)
            yield VerificationResult(bounds.scatter(1, y[:, None], float("inf")).amin(1) - self.shift)

        return certify
"""


@pytest.fixture
def problem():
    network = nn.Linear(20, 5)
    x = torch.rand(30, 20)
    return network, x, network(x).argmax(1)


def test_external_certifier_needs_only_a_subclass(problem, tmp_path):
    network, x, y = problem
    path = tmp_path / "shifted_ibp.py"
    path.write_text(PLUGIN_SOURCE)
    certifier = CERTIFIER_REGISTRY.build_instance({"name": f"{path}:ShiftedIBP", "shift": 0.01})
    result = evaluate(network, [(x, y)], THREAT, attacks=[], certifiers=[certifier])
    torch.testing.assert_close(result.margins, IBP()(network, x, y, THREAT) - 0.01)
    assert result.certifiers == ["ShiftedIBP"]
    assert result.certifier_options == [{"name": "ShiftedIBP", "shift": 0.01}]


def test_certifier_subclass_does_not_inherit_the_name():
    class ModifiedIBP(IBP):
        pass

    assert ModifiedIBP.name == "ModifiedIBP"


def test_result_records_only_non_default_options(problem):
    network, x, y = problem
    certifiers = [IBP(), BetaCROWN(batch_size=256, steps=30)]
    result = evaluate(network, [(x[:2], y[:2])], THREAT, attacks=[], certifiers=certifiers)
    assert result.certifiers == ["ibp", "branch-and-bound"]
    assert result.certifier_options == [{"name": "branch-and-bound", "batch_size": 256}]


@pytest.mark.parametrize(
    ("cls", "key", "value"),
    [
        (CROWN, "max_multiplications", 0),
        (AlphaCROWN, "steps", 0),
        (AlphaCROWN, "intermediate_steps", 1.5),
        (AlphaCROWN, "alpha_lr", float("nan")),
        (AlphaCROWN, "beta_lr", -1),
        (AlphaCROWN, "lr_decay", 2),
        (AlphaCROWN, "max_coefficients", 0),
        (BetaCROWN, "steps", -1),
        (BetaCROWN, "batch_size", 1),
        (BetaCROWN, "branching_steps", 0),
        (BetaCROWN, "branching_lr_scale", 0),
        (BetaCROWN, "branching_candidates", 0),
        (BetaCROWN, "max_domain_parameters", 0),
    ],
)
def test_certifier_rejects_an_invalid_option(cls, key, value):
    with pytest.raises(InputError, match=f"{cls.__name__}.{key} must be .*; got {value}"):
        cls(**{key: value})


def test_margin_bounds_rejects_a_certifier_without_per_class_bounds(problem):
    with pytest.raises(InputError, match="bound for each class"):
        margin_bounds(*problem, THREAT, "branch-and-bound")


@pytest.mark.filterwarnings("ignore:.*Certified accuracy is not measured")
@pytest.mark.parametrize("first_layer", [nn.Identity(), nn.LayerNorm(20)], ids=["supported", "unsupported"])
def test_evaluate_traces_the_network_once(first_layer, problem, monkeypatch):
    network, x, y = problem
    trace = traced_classifier.trace
    calls = []

    def record_trace(*arguments):
        calls.append(arguments)
        return trace(*arguments)

    monkeypatch.setattr(traced_classifier, "trace", record_trace)
    evaluate(nn.Sequential(first_layer, network), [(x[:2], y[:2]), (x[2:4], y[2:4])], THREAT, attacks=[], budget=5)
    assert len(calls) == 1


@dataclass
class FixedResultCertifier(Certifier):
    build_result: object

    def prepare(self, traced, threat):
        return lambda x, y, deadline: [self.build_result(x)]


@pytest.mark.parametrize(
    ("build_result", "field_name"),
    [
        (lambda x: VerificationResult(torch.ones(1)), "margins"),
        (lambda x: VerificationResult(torch.zeros(len(x)), counterexamples=x[:1]), "counterexamples"),
    ],
)
def test_evaluate_rejects_a_result_that_would_be_broadcast(build_result, field_name, problem):
    network, x, y = problem
    with pytest.raises(CertlightError, match=f"{field_name} must have shape"):
        evaluate(network, [(x, y)], THREAT, attacks=[], certifiers=[FixedResultCertifier(build_result)])


@pytest.mark.parametrize("cost", CertifierCost)
@pytest.mark.parametrize(("shift", "expected"), [(0.01, "undecided"), (0.02, "broken"), (0.5, "undecided")])
def test_evaluate_accepts_only_valid_counterexamples(shift, expected, cost):
    """The logits are the inputs. The first shift changes no prediction, and the last is outside the threat."""
    certifier = FixedResultCertifier(
        lambda x: VerificationResult(-torch.ones(1), counterexamples=x + torch.tensor([-shift, shift]))
    )
    certifier.cost = cost
    batch = torch.tensor([[0.53, 0.5]]), torch.tensor([0])
    assert evaluate(nn.Identity(), [batch], THREAT, attacks=[], certifiers=[certifier]).verdicts == [expected]


@dataclass(frozen=True)
class UnknownThreat(Threat):
    radius: float = 0.1

    def contains(self, x, candidate):
        return torch.ones(len(x), dtype=torch.bool)


class UndeclaredBall(L2):
    def contains(self, x, candidate):
        return torch.ones(len(x), dtype=torch.bool)


@pytest.mark.parametrize("name", CERTIFIERS)
@pytest.mark.parametrize("threat", [UnknownThreat(), UndeclaredBall(0.1)], ids=str)
def test_certifier_rejects_a_threat_with_undeclared_geometry(threat, name, problem):
    with pytest.raises(UnsupportedNetwork):
        CERTIFIERS[name]()(*problem, threat)


def test_evaluate_measures_no_certified_accuracy_under_an_unknown_threat(problem):
    network, x, y = problem
    assert evaluate(network, [(x, y)], UnknownThreat(), attacks=[]).certified is None
