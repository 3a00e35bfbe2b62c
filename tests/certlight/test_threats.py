"""The declarations of threats, and threats that are defined outside the package."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from certlight import L2, Joint, Linf, Patch, Sparse, Waveform, evaluate, margin_bounds
from certlight.attacks import PGD, Attack, AttackPlan, AutoAttack, DeepFool, PlannedAttack
from certlight.attacks.base import Best
from certlight.classifier import compute_margins, get_min_margin
from certlight.errors import InputError, UnsupportedNetwork
from certlight.threats import THREAT_REGISTRY, THREATS, NormBall, Threat, broadcast_per_sample, format_threat_name

pytestmark = pytest.mark.filterwarnings("ignore:Signs of gradient masking")

UNBOUNDED = (-math.inf, math.inf)


class UndeclaredBall(NormBall):
    """An Lp ball of the given `order` that does not declare its norm."""

    order = 4

    def compute_distances(self, x, candidate):
        return (candidate - x).flatten(1).norm(self.order, 1)

    def contains(self, x, candidate):
        return (self.compute_distances(x, candidate) <= self.eps + 1e-6) & self.is_in_valid_range(candidate)

    def sample(self, x, uniform):
        return self.project(x, x + self.eps * (2 * uniform - 1))

    def normalize_gradient(self, gradient):
        direction = gradient.sign() * gradient.abs() ** (1 / (self.order - 1))
        return (direction / broadcast_per_sample(self.compute_distances(0, direction), direction)).nan_to_num(0.0)

    def project(self, x, candidate):
        factors = (self.eps / self.compute_distances(x, candidate)).nan_to_num(1.0).clamp(max=1)
        return x.lerp(candidate, broadcast_per_sample(factors, x)).clamp(*self.valid_range)


class L4(UndeclaredBall):
    norm = 4


class L4FromL2(L2):
    """An L4 ball that derives from `L2`, which bounds must not treat as a Euclidean ball."""

    norm = 4

    def contains(self, x, candidate):
        return L4(self.eps, valid_range=self.valid_range).contains(x, candidate)


class L1(UndeclaredBall):
    order = 1
    norm = 1

    def normalize_gradient(self, gradient):
        indices = gradient.flatten(1).abs().argmax(1, keepdim=True)
        mask = torch.zeros_like(gradient).flatten(1).scatter(1, indices, 1.0)
        return mask.view_as(gradient) * gradient.sign()


@dataclass(frozen=True)
class Brightness(Threat):
    """Adds one offset to all values of an input. It is not a `NormBall`, and declares nothing."""

    max_offset: float

    @property
    def radius(self):
        return self.max_offset

    def contains(self, x, candidate):
        min_offsets, max_offsets = (candidate - x).flatten(1).aminmax(dim=1)
        return (max_offsets - min_offsets < 1e-5) & (max_offsets.abs() <= self.max_offset + 1e-5)


class ExtremeBrightness(Attack):
    threats = Brightness

    @torch.no_grad()
    def search(self, classifier, x, goal, threat, seed):
        best = Best(x)
        for offset in (-threat.max_offset, threat.max_offset):
            best.offer(torch.arange(len(x)), x + offset, goal.shortfall(classifier(x + offset)))
        return best.points


class AttackedBrightness(Brightness):
    def build_attack_plan(self, sources=()):
        return AttackPlan([PlannedAttack(ExtremeBrightness())])


class ScaledRadius:
    """A mixin that makes the set of a built-in ball three times as large."""

    def contains(self, x, candidate):
        return super().contains(x, x + (candidate - x) / 3)


class WideLinf(ScaledRadius, Linf):
    pass


class WideL2(L2):
    def project(self, x, candidate):
        return L2(3 * self.eps).project(x, candidate)


class TwoPatches(Patch):
    def contains(self, x, candidate):
        return Sparse(2 * self.size**2).contains(x, candidate)


class WideJoint(ScaledRadius, Joint):
    pass


class GrayLevelLinf(Linf):
    def __post_init__(self):
        object.__setattr__(self, "eps", self.eps / 255)


class ScaledLinf(Linf):
    """Has a setting that is not a dataclass field."""

    norm = math.inf

    def __init__(self, eps, valid_range=(0.0, 1.0), fraction=0.1):
        super().__init__(eps, valid_range=valid_range)
        self.fraction = fraction

    def get_input_bounds(self, x, scale=1.0):
        return super().get_input_bounds(x, scale * self.fraction)


class FixedRangeLinf(Linf):
    def __init__(self, eps):
        super().__init__(eps, valid_range=(-1.0, 1.0))


class WideBoxLinf(Linf):
    def get_input_bounds(self, x, scale=1.0):
        return super().get_input_bounds(x, 10 * scale)


@pytest.fixture
def threshold_problem():
    """Return a network whose margin is the first input minus 0.5, and a sample with the margin 0.05."""
    network = nn.Linear(2, 2)
    network.load_state_dict({"weight": torch.tensor([[1.0, 0], [0, 0]]), "bias": torch.tensor([0, 0.5])})
    return network, torch.tensor([[0.55, 0.5]]), torch.tensor([0])


@pytest.fixture
def problem():
    network = nn.Linear(12, 4)
    x = torch.randn(40, 12)
    return network, x, network(x).argmax(1)


@torch.no_grad()
def compute_boundary_distances(network, x, y, dual_order):
    """Return the (batch,) exact distances to the decision boundary of a linear network."""
    dual_norms = (network.weight[y, None] - network.weight).norm(dual_order, 2)
    return (compute_margins(network(x), y) / dual_norms).nan_to_num(torch.inf).amin(1)


def build_median_threat(threat_class, distances):
    """Return the threat under which exactly half of the 40 samples are robust."""
    return threat_class(distances.sort().values[19:21].mean().item(), valid_range=UNBOUNDED)


parametrize_external_ball = pytest.mark.parametrize(("threat_class", "dual_order"), [(L4, 4 / 3), (L1, math.inf)])


@parametrize_external_ball
def test_default_attacks_reach_the_true_robust_accuracy_of_an_external_ball(threat_class, dual_order, problem):
    network, x, y = problem
    threat = build_median_threat(threat_class, compute_boundary_distances(network, x, y, dual_order))
    result = evaluate(network, [(x, y)], threat)
    assert result.attacked == 0.5
    assert result.certified <= 0.5


@pytest.mark.parametrize(("threat_class", "dual_order"), [(L4, 4 / 3), (L4FromL2, 4 / 3), (L1, math.inf)])
@pytest.mark.parametrize("method", ["ibp", "crown-ibp", "crown", "alpha-crown"])
def test_margin_bounds_of_an_external_ball_are_those_of_its_box(threat_class, dual_order, method, problem):
    network, x, y = problem
    margins = margin_bounds(network, x, y, threat_class(0.1, valid_range=UNBOUNDED), method)
    expected = margin_bounds(network, x, y, Linf(0.1, valid_range=UNBOUNDED), method)
    torch.testing.assert_close(margins, expected, rtol=0, atol=1e-3)
    is_certified = get_min_margin(margins, y) > 0
    assert is_certified.any()
    assert (compute_boundary_distances(network, x, y, dual_order)[is_certified] > 0.1).all()


@parametrize_external_ball
def test_deepfool_finds_the_boundary_distance_in_an_external_norm(threat_class, dual_order, problem):
    network, x, y = problem
    threat = threat_class(100, valid_range=UNBOUNDED)
    expected = 1.02 * (compute_boundary_distances(network, x, y, dual_order) + 1e-4)
    torch.testing.assert_close(threat.compute_distances(x, DeepFool()(network, x, y, threat)), expected)


@pytest.mark.skipif(not find_spec("pyautoattack"), reason="needs the autoattack extra")
@pytest.mark.parametrize("threat", [L4(0.1), WideLinf(0.1)], ids=str)
def test_autoattack_rejects_a_ball_of_another_norm(threat):
    with pytest.raises(InputError, match="norm is inf or 2"):
        AutoAttack().check_threat(threat)


@pytest.mark.filterwarnings("ignore:.*cannot be certified")
def test_ball_without_a_norm_is_attacked_but_not_certified(problem):
    network, x, y = problem
    threat = build_median_threat(UndeclaredBall, compute_boundary_distances(network, x, y, 4 / 3))
    result = evaluate(network, [(x, y)], threat)
    assert result.attacked == 0.5
    assert result.certified is None


@pytest.mark.parametrize(
    "threat", [UndeclaredBall(0.1), WideLinf(0.1), WideL2(0.1), TwoPatches(1), WideJoint(0.1, 0.1)], ids=str
)
@pytest.mark.parametrize("method", ["ibp", "crown", "norm-product"])
def test_margin_bounds_rejects_a_threat_without_a_declared_geometry(threat, method):
    network = nn.Sequential(nn.Flatten(), nn.Linear(9, 2))
    with pytest.raises(UnsupportedNetwork, match="does not declare its geometry"):
        margin_bounds(network, torch.rand(1, 1, 3, 3), torch.tensor([0]), threat, method)


@pytest.mark.parametrize("threat_class", [WideLinf, WideL2])
def test_subclass_that_redefines_the_set_loses_the_geometry_declarations(threat_class):
    assert threat_class.norm is None
    assert not threat_class.is_box
    with pytest.raises(UnsupportedNetwork, match="declares no `norm`"):
        threat_class(0.1).get_enclosing_l2_radius(4)


def test_subclass_that_keeps_the_set_inherits_the_declarations_but_not_the_kind():
    class UnsampledLinf(Linf):
        def sample(self, x, uniform):
            return x

    assert UnsampledLinf.norm == math.inf
    assert UnsampledLinf.is_box
    assert UnsampledLinf.is_certifiable
    assert UnsampledLinf.kind == "unsampledlinf"


@pytest.mark.parametrize(
    ("base", "method"),
    [
        (L2, "is_in_valid_range"),
        (Sparse, "get_pixel_bounds"),
        (Patch, "build_mask"),
        (Patch, "count_locations"),
        (Joint, "input_threat"),
        (Joint, "compute_parameter_radii"),
    ],
)
def test_subclass_that_overrides_part_of_the_set_is_not_certifiable(base, method):
    assert not type("Subclass", (base,), {method: getattr(base, method)}).is_certifiable


def test_ball_that_disables_certificates_is_not_certifiable():
    class Uncertified(Linf):
        is_certifiable = False

    class Child(Uncertified):
        pass

    assert not Uncertified.is_certifiable
    assert not Child.is_certifiable


@pytest.mark.parametrize("threat", [GrayLevelLinf(25.5), ScaledLinf(0.1, fraction=1.0), FixedRangeLinf(0.1)], ids=str)
def test_threat_that_its_constructor_does_not_reproduce_is_rejected(threat, threshold_problem):
    with pytest.raises(InputError, match="must reproduce a threat from its dataclass fields"):
        margin_bounds(*threshold_problem, threat)
    with pytest.raises(InputError, match="must reproduce a threat from its dataclass fields"):
        threat.scale_radius(2)


def test_replace_fields_recomputes_derived_attributes():
    class DerivedLinf(Linf):
        def __post_init__(self):
            self.channel_radii = torch.full((3,), self.eps)

        @cached_property
        def width(self):
            return 2 * self.eps

    threat = DerivedLinf(0.25)
    assert threat.width == 0.5
    assert threat.scale_radius(2).width == 1
    assert threat.scale_radius(2).channel_radii.tolist() == [0.5] * 3


def test_joint_subclass_is_certified_at_the_radius_of_its_input_threat(threshold_problem):
    class NarrowJoint(Joint):
        is_certifiable = True

        @property
        def input_threat(self):
            return Linf(self.eps / 10)

    assert margin_bounds(*threshold_problem, NarrowJoint(1, 0))[0, 1].item() == pytest.approx(-0.05, abs=1e-4)


def test_margin_bounds_rejects_a_ball_whose_radius_is_not_eps(threshold_problem):
    class DoubledRadius(Linf):
        @property
        def radius(self):
            return 2 * self.eps

    with pytest.raises(UnsupportedNetwork, match="radius must equal eps"):
        margin_bounds(*threshold_problem, DoubledRadius(0.04))


def test_ball_that_inherits_the_box_of_another_set_is_not_certifiable():
    class UnpaddedWaveform(Waveform):
        norm = math.inf

        def contains(self, x, candidate):
            return Linf(self.eps, valid_range=self.valid_range).contains(x, candidate)

    with pytest.raises(UnsupportedNetwork, match=r"Define UnpaddedWaveform\.get_input_bounds"):
        UnpaddedWaveform(0.1).validate_certifiable()


@pytest.mark.parametrize("threat", [WideLinf(0.02), WideBoxLinf(0.02)], ids=str)
def test_evaluate_warns_that_attacks_search_the_set_of_the_base_class(threat, threshold_problem):
    network, x, y = threshold_problem
    with pytest.warns(UserWarning, match="search only the set of Linf"):
        result = evaluate(network, (x, y), threat, attacks=[PGD(steps=2)], certifiers=[])
    assert any("Override `project`" in note for note in result.notes)


@pytest.mark.parametrize(
    ("threat", "has_note"),
    [(TwoPatches(1), True), (WideJoint(0.1, 0.1), True), (Patch(1), False), (Waveform(0.1), False), (L4(0.1), False)],
    ids=str,
)
def test_default_attack_reports_a_search_limit_only_for_a_redefined_set(threat, has_note):
    attack = threat.build_attack_plan().attacks[0].attack
    assert bool(attack.describe_search_limits(threat)) == has_note


@pytest.mark.parametrize("threat_class", THREATS.values())
def test_built_in_threat_is_certifiable(threat_class):
    assert threat_class.is_certifiable


def test_norm_ball_rejects_a_norm_below_one():
    class L0(UndeclaredBall):
        norm = 0

    with pytest.raises(InputError, match=r"L0\.norm must be >= 1; got 0"):
        L0(1)


@pytest.mark.parametrize("threat_class", [L1, L2, L4, Linf])
def test_enclosing_l2_radius_is_the_largest_l2_norm_in_the_ball(threat_class):
    # The maximum lies on an axis for p <= 2, and on the diagonal for p >= 2.
    directions = torch.stack([torch.ones(16), torch.eye(16)[0]])
    perturbations = 0.5 * directions / directions.norm(threat_class.norm, 1, keepdim=True)
    assert threat_class(0.5).get_enclosing_l2_radius(16) == pytest.approx(perturbations.norm(dim=1).max().item())


@pytest.mark.parametrize("threat_class", [L1, L2, L4, Linf])
def test_rounding_slack_covers_one_rounding_of_every_value(threat_class):
    rounding_errors = torch.full((784,), torch.finfo(torch.float32).eps)
    assert threat_class(0).add_rounding_slack(torch.float32, 784).eps >= rounding_errors.norm(threat_class.norm)


def test_evaluate_names_the_missing_declaration_of_an_unknown_threat(problem):
    network, x, y = problem
    with pytest.raises(InputError, match=r"Define Brightness\.build_attack_plan"):
        evaluate(network, [(x, y)], Brightness(0.5, valid_range=UNBOUNDED))


@pytest.mark.filterwarnings("ignore:.*cannot be certified")
def test_evaluate_runs_the_attacks_that_an_external_threat_declares(problem):
    network, x, y = problem
    is_robust = (network(x - 0.5).argmax(1) == y) & (network(x + 0.5).argmax(1) == y)
    result = evaluate(network, [(x, y)], AttackedBrightness(0.5, valid_range=UNBOUNDED))
    assert 0 < result.attacked < 1
    assert result.attacked == pytest.approx(is_robust.float().mean().item())
    assert result.certified is None


@pytest.mark.parametrize(
    ("threat", "expected"),
    [
        (Linf(8 / 255), "linf 8/255"),
        (Linf(0.2, valid_range=(-1, 1)), "linf 0.2"),
        (L2(0), "l2 0"),
        (Waveform(0.001), "waveform 0.001"),
        (Sparse(3), "sparse 3"),
        (Patch(5), "patch 5x5"),
        (Patch((2, 3)), "patch 2x3"),
        (Joint(0.01, 0.001), "joint 0.01, weights 0.001"),
        (Joint(2 / 255, [0.1, 0], relative=True, biases=False), "joint 2/255, weights 0.1 0 relative, fixed biases"),
        (L4(0.5), "l4 0.5"),
        (Brightness(0.1), "brightness max_offset 0.1"),
    ],
    ids=str,
)
def test_format_threat_name_needs_only_the_stored_description(threat, expected):
    assert format_threat_name(json.loads(json.dumps(threat.describe()))) == expected


def test_radius_curve_scales_a_norm_ball():
    assert L4(0.5).build_radius_curve([0, 2]) == [L4(0), L4(1)]


@pytest.mark.parametrize("threat", [Patch(2), Sparse(1), Joint(0.1, 0.1), Brightness(0.1)], ids=str)
def test_radius_curve_is_empty_for_other_threats(threat):
    assert threat.build_radius_curve([0, 2]) == []


def test_joint_threat_describes_the_scale_of_each_layer():
    network = nn.Sequential(nn.Linear(1, 2))
    network[0].weight.data = torch.tensor([[1.0], [-4.0]])
    expected = {"layers": [{"name": "0", "largest_weight": 4.0, "radius": 1.0}]}
    assert Joint(0, 0.25, relative=True).describe_network(network) == expected


def test_threat_registry_builds_an_external_threat_from_its_import_path():
    assert THREAT_REGISTRY.build_instance({"kind": f"{__name__}.L4", "eps": 0.5}) == L4(0.5)
