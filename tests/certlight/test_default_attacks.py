"""The default attacks on networks that mask their gradients, and the selection of samples for each attack."""

import pytest
import torch
from torch import nn

from certlight import L2, Joint, Linf, Patch, Sparse, Waveform, evaluate
from certlight.attacks import PGD, AttackPlan, MaskingSign, PlannedAttack, Selection, Square
from certlight.classifier import Classifier
from certlight.evaluation import Evaluator
from certlight.evaluation.attack_plan import build_default_attacks
from tests.helpers.networks import FunctionModule

pytestmark = pytest.mark.filterwarnings("ignore:Signs of gradient masking")


def build_plateau_network():
    """Return a network whose class 1 has the top score only if the mean of inputs 0 to 15 exceeds 0.595.

    Its gradient is zero wherever that mean is below 0.5945.
    """
    hidden_layer = nn.Linear(64, 1)
    hidden_layer.weight.data = (torch.arange(64) < 16)[None] * 1e3 / 16
    hidden_layer.bias.data.fill_(-594.5)
    head = nn.Linear(1, 2)
    head.weight.data = torch.tensor([[0.0], [1.0]])
    head.bias.data = torch.tensor([0.5, 0.0])
    return nn.Sequential(nn.Flatten(), hidden_layer, nn.Hardtanh(0, 1), head)


@pytest.mark.parametrize(
    ("threat", "shape"),
    [
        (Linf(0.1), (1, 8, 8)),
        (L2(0.4), (64,)),
        (Waveform(0.1), (1, 64)),
        (Joint(0.1, 1e-6), (1, 8, 8)),
        (Sparse(4), (1, 8, 8)),
        (Patch(2), (1, 8, 8)),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_default_attacks_break_a_saturated_network_with_surrogates(threat, shape):
    batch = torch.full((1, *shape), 0.5), torch.tensor([0])
    result = evaluate(build_plateau_network(), [batch], threat, certifiers=[])
    assert result.attacked == 0
    assert result.stages["masking checks"]["samples"] == 0


@pytest.mark.parametrize("threat", [Linf(0.1), Joint(0.1, 1e-6)], ids=str)
def test_validation_attacks_give_masking_no_advantage(threat):
    batch = torch.full((1, 64), 0.5), torch.tensor([0])
    attacks = threat.build_validation_attacks()
    assert evaluate(build_plateau_network(), [batch], threat, attacks=attacks[:1], certifiers=[]).attacked == 1
    assert evaluate(build_plateau_network(), [batch], threat, attacks=attacks, certifiers=[]).attacked == 0


@pytest.mark.parametrize("quantize", [lambda x: x // 0.01 / 100, lambda x: (255 * x).byte() / 255], ids=["//", "byte"])
def test_default_attacks_use_surrogates_where_autograd_has_no_derivative(quantize):
    network = nn.Sequential(FunctionModule(quantize), build_plateau_network())
    result = evaluate(network, [(torch.full((1, 64), 0.5), torch.tensor([0]))], Linf(0.11), certifiers=[])
    assert result.stages["other attacks"]["broken"] == 1


def test_default_attacks_search_a_detached_input_under_a_joint_threat():
    network = FunctionModule(lambda x, layer: layer(x.detach()), nn.Linear(4, 2))
    network.layers[0].weight.data = torch.tensor([[1.0] * 4, [0.0] * 4])
    network.layers[0].bias.data = torch.tensor([-1.7, 0.0])
    result = evaluate(network, [(torch.full((1, 4), 0.5), torch.tensor([0]))], Joint(0.1, 1e-6), certifiers=[])
    assert result.attacked == 0


class RecordingSquare(Square):
    """Records the identifiers of the samples of each call, and breaks those in `breakable`."""

    def __init__(self, breakable):
        super().__init__()
        self.breakable = breakable
        self.calls = []

    def search(self, classifier, x, goal, threat, seed):
        identifiers = (100 * x[:, 1]).round().long().tolist()
        self.calls.append(identifiers)
        x_adv = x.clone()
        x_adv[[identifier in self.breakable for identifier in identifiers], 2] += threat.eps
        return x_adv


@pytest.mark.parametrize(
    ("breakable", "expected"),
    [([], []), ([0], [[1]]), ([0, 1], [[1], [2]]), ([0, 1, 2], [[1], [2], [3]])],
)
def test_full_search_widens_while_it_breaks_samples(breakable, expected):
    """The margin is input 0, unless input 2 increases, which has no gradient. Input 1 identifies the sample."""

    def compute_logits(x):
        return torch.stack([x[:, 0], 10 * (x[:, 2].detach() > 0.599)], 1)

    # PGD leaves 9%, 17%, 44% and 89% of these margins.
    x = torch.tensor([[0.11, 0.0, 0.5], [0.12, 0.01, 0.5], [0.18, 0.02, 0.5], [0.9, 0.03, 0.5]])
    probe = RecordingSquare(breakable[:1])
    full_search = RecordingSquare(breakable)
    evaluator = Evaluator(FunctionModule(compute_logits), Linf(0.1), certifiers=[])
    evaluator.plan = AttackPlan(
        [PlannedAttack(PGD(steps=2, random_start=False))],
        [
            PlannedAttack(probe, sign=MaskingSign.GRADIENT_FREE),
            PlannedAttack(full_search, Selection.GRADIENTS_FAIL, MaskingSign.GRADIENT_FREE),
        ],
    )
    evaluator.evaluate_batch(x, torch.zeros(4, dtype=torch.long), torch.arange(4))
    assert full_search.calls == expected


@pytest.mark.parametrize("threat", [Linf(0), L2(0), Joint(0, 0), Sparse(0)], ids=str)
def test_build_default_attacks_accepts_a_radius_of_zero(threat):
    assert build_default_attacks(Classifier(nn.Linear(2, 2)), threat).has_gradient_free_attack
