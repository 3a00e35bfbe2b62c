"""`evaluate`: verdicts, the audit, checks for gradient masking, and combining results."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from certlight import L2, Linf, Sparse, evaluate, margin_bounds
from certlight.attacks import PGD
from certlight.certifiers import IBP
from certlight.classifier import Classifier, get_min_margin
from certlight.errors import CertlightError, InputError, UnsupportedNetwork
from certlight.evaluation import DEFAULT_STAGES, EvaluationResult, Evaluator, UnsoundCertificate, Verdict
from tests.helpers.certifiers import UnsoundCertifier
from tests.helpers.networks import FunctionModule

THREAT = Linf(0.02)


@pytest.fixture
def problem():
    """A linear network, for which both IBP and PGD are exact, with every tenth label wrong."""
    network = nn.Linear(20, 5)
    x = torch.rand(100, 20)
    y = network(x).argmax(1)
    y[::10] = (y[::10] + 1) % 5
    return network, x, y


def test_evaluate_decides_every_sample_of_a_linear_network(problem):
    network, x, y = problem
    is_robust = get_min_margin(margin_bounds(network, x, y, THREAT), y) > 0
    expected = ["certified" if flag else "broken" for flag in is_robust]
    expected[::10] = ["misclassified"] * 10
    result = evaluate(network, zip(x.split(7), y.split(7), strict=True), THREAT)
    assert len(set(expected)) == 3
    assert result.verdicts == expected
    assert result.clean == 0.9
    assert result.attacked == int(is_robust.sum()) / 100
    assert result.certified == result.attacked
    assert result.audited == is_robust.sum()


@pytest.mark.parametrize("attacks", [None, []])
def test_audit_detects_an_unsound_certifier_and_saves_the_counterexample(problem, attacks, tmp_path):
    network, x, y = problem
    with pytest.raises(UnsoundCertificate) as error_info:
        evaluate(network, [(x, y)], THREAT, attacks=attacks, certifiers=[UnsoundCertifier()], output_directory=tmp_path)
    counterexample = torch.load(error_info.value.path, weights_only=True)
    assert error_info.value.path.parent == tmp_path
    assert (counterexample["adversarial"] - x[counterexample["sample"]]).abs().max() <= THREAT.eps + 1e-7
    assert network(counterexample["adversarial"]).argmax() != y[counterexample["sample"]]


def test_evaluate_rejects_examples_outside_the_threat(problem):
    class UnconstrainedAttack(PGD):
        def search(self, classifier, x, *_):
            return 1 - x

    network, x, y = problem
    with pytest.raises(CertlightError, match="outside"):
        evaluate(network, [(x, y)], THREAT, attacks=[UnconstrainedAttack()])


def test_attacked_accuracy_is_none_without_attacks(problem):
    network, x, y = problem
    assert evaluate(network, [(x, y)], THREAT, attacks=[]).attacked is None


def test_certified_accuracy_is_none_for_an_unsupported_network(problem):
    network, x, y = problem
    with pytest.warns(UserWarning, match="layer_norm"):
        result = evaluate(nn.Sequential(nn.LayerNorm(20), network), [(x, y)], THREAT)
    assert result.certified is None
    assert result.attacked <= result.clean


def test_named_certifier_raises_for_an_unsupported_network(problem):
    network, x, y = problem
    with pytest.raises(UnsupportedNetwork):
        evaluate(nn.Sequential(nn.LayerNorm(20), network), [(x, y)], THREAT, certifiers=[IBP()])


def test_evaluate_counts_an_abstention_as_misclassified(problem):
    class AbstainingClassifier(Classifier):
        def predict(self, x):
            return torch.full((len(x),), -1)

    network, x, y = problem
    assert evaluate(AbstainingClassifier(network), [(x, y)], THREAT, certifiers=[]).clean == 0


def test_evaluate_rejects_empty_data(problem):
    with pytest.raises(InputError, match="no samples"):
        evaluate(problem[0], [], THREAT)


def test_evaluator_runs_an_additional_stage(problem):
    network, x, y = problem

    def count_broken_samples(evaluator, batch):
        batch.notes.append(f"{int(batch.has_verdict(Verdict.BROKEN).sum())} broken")

    evaluator = Evaluator(network, THREAT, stages=[*DEFAULT_STAGES, count_broken_samples])
    result = evaluator.evaluate_batch(x, y, torch.arange(len(x)))
    assert result.notes == [f"{result.verdicts.count('broken')} broken"]


@pytest.mark.parametrize(
    ("mask_gradient", "sign"),
    [
        (lambda x: (x * 1000).round() / 1000, "gradient is zero"),
        (lambda x: x.detach(), "gradient is zero"),
        (lambda x: 2 * x.detach() - x, "gradient-free search beats"),
    ],
    ids=["rounded", "detached", "reversed"],
)
def test_masked_gradients_are_reported_and_do_not_inflate_accuracy(mask_gradient, sign, problem):
    network, x, y = problem
    expected = evaluate(network, [(x, y)], THREAT, certifiers=[])
    with pytest.warns(match=sign):
        result = evaluate(nn.Sequential(FunctionModule(mask_gradient), network), [(x, y)], THREAT, certifiers=[])
    assert not expected.masking
    assert expected.attacked + 0.03 < expected.clean - 0.1
    assert result.attacked <= expected.attacked + 0.03


def test_masking_is_not_reported_when_certificates_match_the_attacks(problem):
    network, x, y = problem
    signs = {"the gradient is zero": 50}
    assert not replace(evaluate(network, [(x, y)], THREAT), masking=signs).masking_notes
    assert replace(evaluate(network, [(x, y)], THREAT, certifiers=[]), masking=signs).masking_notes


def test_masking_is_reported_when_transfer_beats_white_box_attacks(problem):
    network, x, y = problem
    masked_network = nn.Sequential(FunctionModule(lambda x: 2 * x.detach() - x), network)
    with pytest.warns(match="transfer beats white-box"):
        evaluate(masked_network, [(x, y)], THREAT, certifiers=[], sources=[network])


def test_evaluate_decides_every_sample_under_l2(problem):
    network, x, y = problem
    result = evaluate(network, [(x, y)], L2(0.05))
    assert result.certified == result.attacked
    assert 0 < result.attacked < result.clean


def test_evaluate_orders_accuracies_under_a_sparse_threat(problem):
    network, x, y = problem
    result = evaluate(nn.Sequential(nn.Flatten(), network), [(x[:20].view(-1, 1, 4, 5), y[:20])], Sparse(1))
    assert result.certified <= result.attacked < result.clean


@pytest.mark.parametrize("threat_class", [Linf, L2])
def test_ball_contains_its_samples_in_a_wide_valid_range(threat_class):
    threat = threat_class(1.0, valid_range=(0, 255))
    x = 255 * torch.rand(200, 50)
    assert threat.contains(x, threat.sample(x, torch.rand_like(x))).all()
    assert not threat.contains(x, x + 1.01 * threat.normalize_gradient(127 - x)).any()


def build_result(indices, verdict, label=0):
    labels = torch.full((len(indices),), label)
    codes = torch.full((len(indices),), verdict.code)
    return EvaluationResult(torch.tensor(indices), labels, labels, codes, torch.zeros(len(indices)))


def test_result_update_finds_samples_by_index():
    result = build_result([2, 5, 9], Verdict.UNDECIDED).apply_updates([build_result([5, 9], Verdict.BROKEN)])
    assert result.verdicts == ["undecided", "broken", "broken"]


@pytest.mark.parametrize(
    ("update", "error_class", "message"),
    [
        (build_result([3], Verdict.BROKEN), InputError, "sample 3 is not among"),
        (build_result([10], Verdict.BROKEN), InputError, "sample 10 is not among"),
        (build_result([5], Verdict.CERTIFIED, label=1), InputError, "sample 5 has label 0 .* label 1"),
        (build_result([9], Verdict.BROKEN), UnsoundCertificate, "Sample 9 was certified"),
    ],
)
def test_result_update_rejects_a_contradiction(update, error_class, message):
    with pytest.raises(error_class, match=message):
        build_result([2, 5, 9], Verdict.CERTIFIED).apply_updates([update])
