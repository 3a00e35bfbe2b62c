"""What a defense declares: its name, certified threats, adaptive attacks and parameters."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from certlight import L2, Linf, Patch, Sparse, evaluate
from certlight.attacks import FGSM, AttackPlan, PlannedAttack
from certlight.certifiers import PerLocationVoteCertifier
from certlight.defenses import DEFENSE_REGISTRY, BagCert, Defense, DerandomizedSmoothing, PatchCleanser
from certlight.errors import InputError, UnsupportedNetwork

PATCH_DEFENSES = ["smoothing", "clipped", "patchguard", "bagcert", "patchcleanser"]
EXTERNAL_DEFENSE_SOURCE = """
from certlight.defenses import Defense

class BitDepthReduction(Defense):
    def __init__(self, network, levels: int = 8):
        super().__init__(network)
        self.levels = levels

    def forward(self, x):
        rounded = (x * self.levels).round() / self.levels
        return self.forward_base_model(x + (rounded - x).detach())
"""


@dataclass(frozen=True)
class UnlimitedPatch(Patch):
    """Allows more than a `Patch` of its size, without declaring a geometry."""

    def contains(self, x, candidate):
        return torch.ones(len(x), dtype=torch.bool)


def build_defense(name, **options):
    arguments = DEFENSE_REGISTRY.resolve_class(name).complete_arguments(options, Patch(2))
    return DEFENSE_REGISTRY.build_instance({"name": name, **arguments}, network=nn.Identity())


def build_linear_problem():
    """Return a network that predicts class 0 if the first input exceeds 0.5, and a batch with margins 0.05 and 0.4."""
    network = nn.Linear(2, 2)
    network.load_state_dict({"weight": torch.tensor([[1.0, 0], [0, 0]]), "bias": torch.tensor([0, 0.5])})
    return network, (torch.tensor([[0.55, 0.5], [0.9, 0.5]]), torch.tensor([0, 0]))


def test_external_defense_is_evaluated_without_declarations(tmp_path):
    (tmp_path / "bit_depth.py").write_text(EXTERNAL_DEFENSE_SOURCE)
    network, batch = build_linear_problem()
    spec = {"name": f"{tmp_path / 'bit_depth.py'}:BitDepthReduction", "levels": 64}
    defense = DEFENSE_REGISTRY.build_instance(spec, network=network)
    assert defense.name == "BitDepthReduction"
    assert not defense.has_certificate
    with pytest.warns(UserWarning, match="BitDepthReduction has no certificate"):
        result = evaluate(defense, [batch], Linf(0.1))
    assert result.attacked == 0.5
    assert result.certified is None


def test_evaluate_uses_declared_certificate_and_attacks():
    class LinearDefense(Defense):
        certified_threats = (Linf,)

        def build_margin_function(self, threat, x):
            return lambda x, y: x[:, 0] - 0.5 - threat.eps

        def build_attack_plan(self, threat):
            return AttackPlan([PlannedAttack(FGSM())])

    network, batch = build_linear_problem()
    result = evaluate(LinearDefense(network), [batch], Linf(0.1))
    assert result.certifiers == ["LinearDefense"]
    assert result.certified == 0.5
    assert [attack["name"] for attack in result.attacks] == ["fgsm"]


@pytest.mark.parametrize(
    ("name", "threat"),
    [
        *((name, L2(0.1)) for name in PATCH_DEFENSES),
        ("patchcleanser", Sparse(1)),
        ("gaussian", Patch(2)),
        ("lgs", Patch(2)),
    ],
    ids=str,
)
def test_certificate_rejects_undeclared_threat(name, threat):
    with pytest.raises(UnsupportedNetwork, match="has no certificate against"):
        build_defense(name).build_certifier(threat, torch.rand(2, 3, 8, 8))


@pytest.mark.parametrize("name", PATCH_DEFENSES)
def test_certificate_rejects_patch_subclass_with_other_geometry(name):
    with pytest.raises(UnsupportedNetwork, match="cannot be certified"):
        build_defense(name).build_certifier(UnlimitedPatch(2), torch.rand(2, 3, 8, 8))


def test_subclass_loses_certificate_only_if_it_changes_prediction():
    class ChangedPrediction(BagCert):
        def forward(self, x):
            return self.forward_base_model(x)

    class ChangedLoss(BagCert):
        def compute_training_loss(self, x, y, threat, seed):
            return 2 * super().compute_training_loss(x, y, threat, seed)

    assert ChangedLoss.has_certificate
    assert not ChangedPrediction.has_certificate
    with pytest.raises(UnsupportedNetwork, match="ChangedPrediction has no certificate"):
        ChangedPrediction(nn.Identity()).build_certifier(Patch(2), torch.rand(2, 3, 8, 8))


@pytest.mark.parametrize(
    ("name", "method", "has_certificate"),
    [
        ("clipped", "compute_evidence", False),
        ("clipped", "compute_evidence_maps", False),
        ("bagcert", "compute_local_logits", False),
        ("patchguard", "get_affected_region", False),
        ("patchcleanser", "build_mask_set", False),
        ("patchcleanser", "bind_clean_inputs", False),
        ("smoothing", "compute_ablation_logits", False),
        ("smoothing", "compute_scores_and_labels", False),
        ("gaussian", "sample_vote_counts", False),
        ("gaussian", "forward_base_model", True),  # the certificate holds for any base model, such as a denoiser
    ],
)
def test_subclass_keeps_certificate_only_if_it_covers_the_overridden_method(name, method, has_certificate):
    base = DEFENSE_REGISTRY.resolve_class(name)
    assert type("Subclass", (base,), {method: getattr(base, method)}).has_certificate == has_certificate


def test_per_location_certifier_rejects_a_subclass_with_another_prediction():
    class ChangedPrediction(DerandomizedSmoothing):
        def forward(self, x):
            return x[:, 0, 0, :2]

    defense = ChangedPrediction(nn.Sequential(nn.Flatten(), nn.Linear(128, 2)))
    with pytest.raises(UnsupportedNetwork, match="ChangedPrediction has no certificate"):
        PerLocationVoteCertifier()(defense, torch.rand(1, 1, 8, 8), torch.tensor([0]), Patch(1))


def test_l2_certificate_covers_only_subclasses_inside_the_l2_ball():
    class L2Defense(Defense):
        certified_threats = (L2,)

    defense = L2Defense(nn.Identity())
    defense.validate_certifiable(type("L1", (L2,), {"norm": 1})(0.1))
    with pytest.raises(UnsupportedNetwork, match="has no certificate against L4"):
        defense.validate_certifiable(type("L4", (L2,), {"norm": 4})(0.1))


def test_complete_arguments_defaults_patch_to_threat_size():
    assert PatchCleanser.complete_arguments({"masks": 3}, Patch((2, 4))) == {"masks": 3, "patch": [2, 4]}
    assert PatchCleanser.complete_arguments({"patch": 5}, Patch(2)) == {"patch": 5}
    assert DerandomizedSmoothing.complete_arguments({}, Patch(2)) == {}
    with pytest.raises(InputError, match="needs a patch threat"):
        PatchCleanser.complete_arguments({}, Linf(0.1))


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("smoothing", "ablation", "diagonals"),
        ("smoothing", "width", 0),
        ("smoothing", "stride", 1.5),
        ("smoothing", "threshold", 1),
        ("smoothing", "encoding", "ones"),
        ("clipped", "scale", -1.0),
        ("clipped", "shift", math.nan),
        ("bagcert", "margin", 0),
        ("patchcleanser", "masks", 0),
        ("patchcleanser", "fill", math.inf),
        ("patchcleanser", "candidates", 0),
        ("gaussian", "sigma", 0),
        ("gaussian", "alpha", 0.5),
        ("gaussian", "draws", 10),
        ("gaussian", "prediction_draws", 10),
        ("lgs", "gradients", "canny"),
        ("lgs", "block", 0),
        ("lgs", "overlap", 15),
        ("lgs", "threshold", 2),
        ("lgs", "strength", -1),
        ("watermarking", "threshold", 0),
        ("watermarking", "kernel", 4),
        ("watermarking", "area", 0),
        ("watermarking", "radius", 0),
    ],
)
def test_constructor_error_names_parameter_and_value(name, parameter, value):
    with pytest.raises(InputError, match=rf"\.{parameter} must be .*; got {value!r}\.$"):
        build_defense(name, **{parameter: value})
