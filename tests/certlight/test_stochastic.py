"""Networks that are random in evaluation mode."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from certlight import Joint, Linf, Patch, evaluate
from certlight.attacks import FGSM, PGD, JointPGD, PatchPGD
from certlight.classifier import Classifier
from certlight.evaluation.transfer import count_transferred_examples
from certlight.stochastic import MajorityVote, has_random_scores
from tests.helpers.networks import FunctionModule


def add_noise(x):
    return x + 0.15 * torch.randn_like(x)


def build_boundary_batch(sample_count):
    """Return inputs whose two values are the logits, with margins of class 0 from 0 to 0.4."""
    margins = torch.linspace(0, 0.4, sample_count)[:, None]
    return 0.4 + margins * torch.tensor([0.5, -0.5]), torch.zeros(sample_count, dtype=torch.long)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (add_noise, True),
        (lambda x: x.flip(1) if random.random() < 0.5 else x, True),
        (lambda x: x + np.random.rand(), True),  # noqa: NPY002
        (lambda x: x + 0 * torch.rand(()), False),
    ],
    ids=["torch", "python", "numpy", "unused draw"],
)
def test_has_random_scores_compares_outputs(function, expected):
    assert has_random_scores(Classifier(FunctionModule(function)), torch.rand(4, 2)) is expected


def test_majority_vote_is_independent_of_the_batch():
    x, _ = build_boundary_batch(8)
    classifier = MajorityVote(FunctionModule(add_noise))
    assert torch.equal(classifier.compute_scores_and_labels(x)[0][5:], classifier.compute_scores_and_labels(x[5:])[0])


@pytest.mark.parametrize("attacks", [None, [PGD(steps=5)]], ids=["default", "named"])
def test_evaluate_does_not_count_a_random_misprediction_as_broken(attacks):
    x, y = build_boundary_batch(12)
    result = evaluate(FunctionModule(add_noise), [(x[4:], y[4:])], Linf(1e-9), attacks=attacks, certifiers=[])
    assert result.clean == 1
    assert result.attacked == 1
    assert "stochastic" in result.notes[-1]


def test_evaluate_is_reproducible_and_restores_the_global_generator():
    def evaluate_once():
        return evaluate(
            FunctionModule(add_noise), [build_boundary_batch(8)], Linf(0.1), attacks=[PGD(steps=2)], certifiers=[]
        )

    state = torch.get_rng_state()
    first_result = evaluate_once()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    second_result = evaluate_once()
    assert first_result.verdicts == second_result.verdicts
    assert torch.equal(first_result.examples[0].adversarial, second_result.examples[0].adversarial)


@pytest.fixture
def noisy_gradient_problem():
    """Return a network whose mean is linear but whose single gradients are mostly noise, and a batch for it."""
    linear = nn.Linear(64, 2)
    linear.weight.data = torch.tensor([[1.0], [-1.0]]).repeat(1, 64) / 64
    linear.bias.data = torch.tensor([0.03, -0.03])
    network = FunctionModule(lambda x, layer: layer((x.flatten(1) - 0.5) * (1 + 3 * torch.randn(len(x), 64))), linear)
    return network, 0.5 + 1e-3 * torch.rand(6, 1, 8, 8), torch.zeros(6, dtype=torch.long)


@pytest.mark.parametrize(
    ("threat", "attack"),
    [
        (Linf(0.05), PGD(steps=10)),
        (Joint(0.05, 1e-5), JointPGD(steps=10)),
        (Patch(3), PatchPGD(steps=10, places=1, trial_steps=1, restarts=1)),
    ],
    ids=["linf", "joint", "patch"],
)
def test_named_attack_breaks_the_vote_with_averaged_gradients(threat, attack, noisy_gradient_problem):
    network, x, y = noisy_gradient_problem
    result = evaluate(network, [(x, y)], threat, attacks=[attack], certifiers=[])
    assert result.clean == 1
    assert result.attacked == 0


def test_attack_call_averages_gradients_and_restores_the_global_generator(noisy_gradient_problem):
    network, x, y = noisy_gradient_problem
    state = torch.get_rng_state()
    x_adv = PGD(steps=10)(network, x, y, Linf(0.05), seed=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert (MajorityVote(network).predict(x_adv) == 1).all()


def test_transfer_counts_use_the_vote_of_a_stochastic_target():
    x, y = build_boundary_batch(30)
    counts = count_transferred_examples(
        [nn.Identity()], [FGSM()], [FunctionModule(add_noise)], x[10:], y[10:], Linf(1e-9)
    )
    assert counts.flatten().tolist() == [20, 20]
