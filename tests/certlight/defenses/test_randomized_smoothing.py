"""Gaussian smoothing of a linear classifier, whose smoothed probabilities and robust radii have closed forms."""

from dataclasses import dataclass

import pytest
import torch
from scipy.stats import binom, norm
from torch import nn

from certlight import L2, Linf, evaluate
from certlight.defenses import GaussianSmoothing
from certlight.errors import InputError, UnsupportedNetwork
from certlight.evaluation import UnsoundCertificate
from certlight.threats import NormBall
from certlight.utils.statistics import compute_clopper_pearson_bound
from tests.helpers.certifiers import UnsoundCertifier


def build_half_space():
    """Build a classifier that predicts class 0 if the first of its 4 inputs exceeds 0.5."""
    network = nn.Linear(4, 2)
    network.weight.data = torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 0]])
    network.bias.data = torch.tensor([0, 0.5])
    return network


def sample_inputs(distances):
    """Sample inputs of class 0 at these distances from the decision boundary of `build_half_space`."""
    return torch.cat([0.5 + distances[:, None], torch.rand(len(distances), 3)], 1)


def sample_batch(distances):
    return sample_inputs(distances), torch.zeros(len(distances), dtype=torch.long)


@pytest.mark.parametrize("probability", [0.55, 0.8, 0.99])
def test_clopper_pearson_bound_has_tight_coverage(probability):
    success_counts = torch.arange(201).numpy()
    masses = binom.pmf(success_counts, 200, probability)
    is_wrong = compute_clopper_pearson_bound(success_counts, 200, 0.05) > probability
    assert masses[is_wrong].sum() <= 0.05
    assert masses[is_wrong].sum() + masses[~is_wrong][-1] > 0.05


def test_certified_radii_are_wrong_at_most_at_rate_alpha():
    defense = GaussianSmoothing(build_half_space(), 0.25, draws=300, alpha=0.1)
    x = sample_inputs(torch.full((1500,), 0.2))
    vote_fractions = defense.sample_vote_counts(x, 100, "any").sum(0) / 150_000
    assert vote_fractions[0].item() == pytest.approx(norm.cdf(0.2 / 0.25), abs=0.004)
    labels, radii = defense.certify(x)
    assert (labels == 0).all()
    assert 0.05 < (radii > 0.2).float().mean() < 0.12


def test_certified_radius_is_limited_by_draws():
    _, radii = GaussianSmoothing(build_half_space(), 0.01, draws=1000).certify(sample_inputs(torch.tensor([0.4])))
    assert radii.item() == pytest.approx(0.01 * norm.ppf(0.001 ** (1 / 1000)))


def test_smoothing_abstains_on_decision_boundary():
    defense = GaussianSmoothing(build_half_space(), draws=200, alpha=0.01)
    x = sample_inputs(torch.zeros(300))
    assert (defense.predict(x) == -1).float().mean() > 0.97
    assert (defense.certify(x)[0] == -1).float().mean() > 0.97


def test_noise_depends_on_seed_key_but_not_on_batch():
    defense = GaussianSmoothing(build_half_space())
    x = sample_inputs(torch.zeros(300))
    vote_counts = defense.sample_vote_counts(x, 50, "a")
    assert torch.equal(defense.sample_vote_counts(x[7:8], 50, "a"), vote_counts[7:8])
    assert not torch.equal(defense.sample_vote_counts(x, 50, "b"), vote_counts)


def test_evaluate_agrees_with_exact_robust_accuracy():
    distances = torch.linspace(0.05, 0.45, 80)
    batch = sample_batch(distances)
    defense = GaussianSmoothing(build_half_space(), draws=2000)
    result = evaluate(defense, [batch], L2(0.2))
    assert result.error_rate == 0.001
    assert result.certifiers == ["gaussian"]
    assert 0.5 < result.certified <= result.attacked <= (distances > 0.2).float().mean()
    assert evaluate(defense, [batch], Linf(0.1), attacks=[]).certified == result.certified


def test_audit_tolerates_failures_only_up_to_error_rate(tmp_path):
    def evaluate_with_false_certificates(count):
        batch = sample_batch(torch.tensor([0.1] * count + [0.45] * 25))
        defense = GaussianSmoothing(build_half_space())
        return evaluate(defense, [batch], L2(0.2), certifiers=[UnsoundCertifier()], output_directory=tmp_path)

    assert evaluate_with_false_certificates(1).verdicts[:2] == ["broken", "certified"]
    with pytest.raises(UnsoundCertificate):
        evaluate_with_false_certificates(7)


@dataclass(frozen=True)
class UndeclaredL4(NormBall):
    """An L4 ball that does not declare its norm."""

    def contains(self, x, candidate):
        return (candidate - x).norm(4, dim=1) <= self.eps * (1 + 1e-5)

    def normalize_gradient(self, gradient):
        direction = gradient.sign() * gradient.abs() ** (1 / 3)
        return (direction / direction.norm(4, dim=1, keepdim=True)).nan_to_num(0.0)

    def project(self, x, candidate):
        factors = (self.eps / (candidate - x).norm(4, dim=1, keepdim=True)).clamp(max=1)
        return x.lerp(candidate, factors).clamp(*self.valid_range)

    def sample(self, x, uniform):
        return self.project(x, x + self.eps * (2 * uniform - 1))


@dataclass(frozen=True)
class L4(UndeclaredL4):
    norm = 4


def build_diagonal_problem():
    """Return a smoothed linear classifier on 16 inputs, a batch, and each sample's L2 distance from the boundary.

    The normal of the boundary is the unit vector of 1/4s, whose dual (L4/3) norm is 2. Smoothing does not move a linear
    boundary, so a sample is robust to an L4 ball exactly if its distance exceeds 2 * eps.
    """
    network = nn.Linear(16, 2)
    network.weight.data = torch.stack([torch.full((16,), 0.25), torch.zeros(16)])
    network.bias.data = torch.tensor([0, 2.0])
    distances = torch.linspace(0.01, 0.49, 25)
    x = (0.5 + distances[:, None] / 4).repeat(1, 16)
    return GaussianSmoothing(network, draws=2000), (x, torch.zeros(25, dtype=torch.long)), distances


def test_l4_ball_is_certified_through_enclosing_l2_ball():
    defense, (x, y), distances = build_diagonal_problem()
    threat = L4(0.1)
    is_robust = distances > 2 * threat.eps
    worst_case_inputs = x - threat.eps / 2
    assert threat.contains(x, worst_case_inputs).all()
    assert torch.equal(defense.network(worst_case_inputs).argmax(1) == y, is_robust)

    is_certified = defense.build_certifier(threat, x)(x, y) > 0
    assert not (is_certified & ~is_robust).any()
    assert is_certified[distances > 0.28].all()
    # An L2 ball with the same eps would certify samples that the L4 ball breaks.
    is_l2_certified = defense.build_certifier(L2(threat.eps), x)(x, y) > 0
    assert (is_l2_certified & ~is_robust).any()


def test_validate_radius_uses_enclosing_l2_ball():
    defense, (x, _), _ = build_diagonal_problem()
    defense.validate_radius(L2(0.5), x)
    with pytest.raises(InputError, match=r"L4\(0.5\) needs 1\."):
        defense.validate_radius(L4(0.5), x)


def test_ball_without_declared_norm_is_not_certified():
    defense, (x, y), _ = build_diagonal_problem()
    with pytest.raises(UnsupportedNetwork, match="norm"):
        defense.build_certifier(UndeclaredL4(0.1), x)
    with pytest.warns(UserWarning, match="cannot be certified"):
        result = evaluate(defense, [(x, y)], UndeclaredL4(0.1), attacks=[])
    assert result.certified is None
