"""Prepared certifiers are used only for the prediction rule, input shape and weights for which they were prepared."""

import math

import pytest
import torch
from torch import nn

from certlight import L2, Linf, Patch, evaluate
from certlight.certifiers import CROWN, IBP, BetaCROWN, Certifier, CertifierCost, TracedClassifier, VerificationResult
from certlight.classifier import Classifier
from certlight.defenses import GaussianSmoothing
from certlight.errors import InputError, UnsoundCertificate, UnsupportedNetwork
from certlight.evaluation import Evaluator, Verdict

# The clean logits of the test network are (1, 0).
pytestmark = pytest.mark.filterwarnings("ignore:The network returns probabilities")

LABEL = torch.tensor([0])


class LastPixelNetwork(nn.Module):
    """Has the margin 1 - last pixel * width / 4, for images of any size."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(1, 2)
        self.dense.load_state_dict({"weight": torch.tensor([[-1.0], [0]]), "bias": torch.tensor([1.0, 0])})

    def forward(self, x):
        return self.dense(x[:, :, -1, -1] * x.shape[-1] / 4)


@pytest.mark.parametrize(
    ("threat", "certifier"),
    [(Linf(1), "ibp"), (Linf(1), "crown"), (Linf(1), "alpha-crown"), (Patch(1), "ibp")],
    ids=str,
)
def test_evaluate_certifies_each_batch_at_its_own_input_shape(threat, certifier):
    batches = [(torch.zeros(1, 1, size, size), LABEL) for size in (2, 8, 3)]
    result = evaluate(LastPixelNetwork(), batches, threat, attacks=[], certifiers=[certifier], audit=0)
    assert result.has_verdict(Verdict.CERTIFIED).tolist() == [True, False, True]
    assert result.margins[[0, 2]].tolist() == pytest.approx([0.5, 0.25], abs=1e-3)


@pytest.mark.parametrize("certifier", [IBP(), CROWN(), BetaCROWN()], ids=type)
def test_prepared_certifier_rejects_another_input_shape(certifier):
    certify = certifier.prepare(TracedClassifier(Classifier(LastPixelNetwork()), torch.zeros(1, 1, 2, 2)), Linf(1))
    with pytest.raises(InputError, match=r"must have the shape \(1, 2, 2\)"):
        list(certify(torch.zeros(1, 1, 8, 8), LABEL, math.inf))


def test_verify_sample_uses_the_current_weights():
    network = LastPixelNetwork()
    x = torch.zeros(1, 1, 2, 2)
    evaluator = Evaluator(network, Linf(1), attacks=[], certifiers=["branch-and-bound"])
    assert evaluator.verify_sample(x, LABEL, torch.tensor([0]), 60).verdicts == [Verdict.CERTIFIED]
    with torch.no_grad():
        network.dense.bias[0] = 0.25
    assert evaluator.verify_sample(x, LABEL, torch.tensor([0]), 60).verdicts == [Verdict.BROKEN]


@pytest.mark.parametrize(("wrapper", "certifier"), [(Classifier, "ibp"), (GaussianSmoothing, "defense")])
@pytest.mark.parametrize("override", ["hook", "predict"])
def test_certifier_rejects_a_classifier_with_an_instance_override(wrapper, certifier, override):
    classifier = wrapper(LastPixelNetwork())
    if override == "hook":
        classifier.register_forward_pre_hook(lambda module, inputs: 100 * inputs[0])
    else:
        classifier.predict = lambda x: x.flatten(1).any(1).long()
    with pytest.raises(UnsupportedNetwork, match="with its own forward hook"):
        evaluate(classifier, (torch.zeros(1, 1, 2, 2), LABEL), L2(0.1), certifiers=[certifier])


def test_attack_differentiates_the_forward_hook_of_a_classifier():
    convolution = nn.Conv2d(1, 1, 1)
    convolution.load_state_dict({"weight": torch.ones(1, 1, 1, 1), "bias": torch.zeros(1)})
    classifier = Classifier(nn.Sequential(convolution, LastPixelNetwork()))
    classifier.register_forward_pre_hook(lambda module, inputs: 100 * (0.5 - inputs[0]))
    result = evaluate(classifier, (torch.full((1, 1, 2, 2), 0.5), LABEL), Linf(0.1), attacks=["fgsm"], certifiers=[])
    assert result.attacked == 0


def test_search_certificate_is_audited_when_there_are_no_attacks(tmp_path):
    class UnsoundSearch(Certifier):
        cost = CertifierCost.SEARCH

        def prepare(self, traced, threat):
            return lambda x, y, deadline: [VerificationResult(torch.ones(len(x)))]

    batch = (torch.zeros(1, 1, 8, 8), LABEL)
    with pytest.raises(UnsoundCertificate):
        evaluate(LastPixelNetwork(), batch, Linf(1), attacks=[], certifiers=UnsoundSearch(), output_directory=tmp_path)
