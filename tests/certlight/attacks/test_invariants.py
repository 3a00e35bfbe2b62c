"""Properties that hold for every attack."""

import copy
import re
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from certlight import L2, Linf, Patch, Sparse
from certlight.attacks import (
    APGD,
    ATTACKS,
    PGD,
    AutoAttack,
    CarliniWagner,
    DeepFool,
    Ensemble,
    GradientAttack,
    Occlusion,
    OnePixel,
    PatchPGD,
    SparsePGD,
    Square,
)
from certlight.attacks.base import NoGradientError
from certlight.errors import InputError
from tests.helpers.networks import FunctionModule, problems

SHORT_ATTACKS = {
    name: attack_class(steps=3, smoothing=min(3, attack_class.smoothing))
    for name, attack_class in ATTACKS.items()
    if issubclass(attack_class, GradientAttack)
}
SHORT_ATTACKS |= {
    "pgd with all options": PGD(2, restarts=2, loss="margin", momentum=0.5, nesterov=True, diversity=1, scales=2),
    "multi-targeted pgd": PGD(2, targets=3, early_stop=False),
    "pgd with dlr": PGD(2, loss="ratio"),
    "multi-targeted pgd with dlr": PGD(2, loss="ratio", targets=2),
    "pgd with kl divergence": PGD(2, loss="divergence"),
    "multi-targeted apgd with surrogates": APGD(3, loss="ratio", targets=2, surrogate_width=1),
    "sparse-pgd with surrogates": SparsePGD(2, surrogate_width=1),
    "patch-pgd with surrogates": PatchPGD(2, places=2, trial_steps=1, restarts=1, surrogate_width=1),
    "cw": CarliniWagner(5, 2, 0.3, 10),
    "deepfool": DeepFool(3),
    "one-pixel": OnePixel(5, 2, batch_size=4),
    "square": Square(6),
    "sparse-pgd": SparsePGD(3, restarts=2),
    "patch-pgd": PatchPGD(3, places=3, trial_steps=1, restarts=2),
    "occlusion": Occlusion(6),
}
THREATS = (Linf(0.05), L2(0.4), Linf(0), L2(0), Sparse(2), Sparse(0), Patch((2, 3)))
# The size of each (batch, ...) perturbation, computed without `Threat.contains`.
PERTURBATION_SIZES = {
    "linf": lambda perturbation: perturbation.abs().flatten(1).amax(1),
    "l2": lambda perturbation: perturbation.flatten(1).norm(dim=1),
    "sparse": lambda perturbation: perturbation.any(1).sum((1, 2)),
    "patch": lambda perturbation: perturbation.any(1).any(1).sum(1),
}
parametrize_attack = pytest.mark.parametrize("attack", SHORT_ATTACKS.values(), ids=SHORT_ATTACKS)


@pytest.fixture
def problem():
    network = nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.Tanh(), FunctionModule(lambda x: x.view(len(x), -1)), nn.Linear(240, 4)
    )
    x = torch.rand(6, 1, 10, 12)
    return network, x, network(x).argmax(1)


def get_supported_threats(attack):
    return [threat for threat in THREATS if isinstance(threat, attack.threats)]


def assert_inside_threat(threat, x, x_adv):
    assert x_adv.shape == x.shape
    assert not x_adv.requires_grad
    sizes = PERTURBATION_SIZES[threat.kind]((x_adv - x).double())
    assert (sizes <= threat.radius + 1e-6).all()
    assert x_adv.min() >= 0
    assert x_adv.max() <= 1
    assert threat.contains(x, x_adv).all()


def assert_no_side_effects(attack, network, x, y, threat):
    network.train()
    network[0].eval()
    expected_state = copy.deepcopy(network.state_dict())
    expected_modes = [module.training for module in network.modules()]
    expected_rng_state = torch.get_rng_state()
    expected_x = x.clone()
    assert_inside_threat(threat, x, attack(network, x, y, threat))
    torch.testing.assert_close(network.state_dict(), expected_state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in network.parameters())
    assert all(parameter.requires_grad for parameter in network.parameters())
    assert [module.training for module in network.modules()] == expected_modes
    assert torch.equal(torch.get_rng_state(), expected_rng_state)
    assert torch.equal(x, expected_x)


@parametrize_attack
@settings(max_examples=15)
@given(problem=problems(torch.float32), data=st.data())
def test_attack_stays_inside_the_threat_without_side_effects(attack, problem, data):
    network, x, _ = problem
    threat = data.draw(st.sampled_from(get_supported_threats(attack)))
    assert_no_side_effects(attack, network, x, network(x).argmax(1), threat)


@parametrize_attack
def test_attack_is_unaffected_by_inference_mode_and_autocast(attack, problem):
    network, x, y = problem
    threat = get_supported_threats(attack)[0]
    expected = attack(network, x, y, threat, seed=0)
    assert not torch.equal(expected, x)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(attack(network, x.clone(), y.clone(), threat, seed=0), expected)


@parametrize_attack
def test_attack_is_independent_of_the_batch_and_of_a_logit_shift(attack, problem):
    network, x, y = problem
    network = network.double()
    x = x.double()
    threat = get_supported_threats(attack)[0]
    shifted_network = FunctionModule(lambda x, module: module(x) - 100, network)
    expected = attack(network, x, y, threat, seed=1)[2:3]
    torch.testing.assert_close(attack(shifted_network, x[2:3], y[2:3], threat, seed=1), expected)


@parametrize_attack
def test_attack_returns_no_nan_for_zero_gradients(attack, problem):
    network, x, y = problem
    quantized_network = FunctionModule(lambda x, module: module((x * 4).round() / 4), network)
    for threat in get_supported_threats(attack):
        assert_inside_threat(threat, x, attack(quantized_network, x, y, threat))


def test_gradient_attack_rejects_a_network_that_detaches_its_input(problem):
    network, x, y = problem
    with pytest.raises(NoGradientError):
        PGD()(FunctionModule(lambda x, module: module(x.detach()), network), x, y, Linf(1e-4))


def test_attack_warns_if_the_network_returns_probabilities(problem):
    network, x, y = problem
    with pytest.warns(match="probabilities"):
        PGD(1)(nn.Sequential(network, nn.Softmax(1)), x, y, Linf(0.1))


@pytest.mark.parametrize(("attack", "threat"), [(PGD(), Sparse(1)), (CarliniWagner(), Linf(0.1)), (OnePixel(), L2(1))])
def test_attack_rejects_an_unsupported_threat(attack, threat, problem):
    with pytest.raises(InputError, match="needs a"):
        attack(*problem, threat)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("pgd", "steps", 0),
        ("pgd", "steps", 2.5),
        ("pgd", "step_size", float("nan")),
        ("pgd", "restarts", 0),
        ("pgd", "targets", -1),
        ("r-fgsm", "noise", 1.5),
        ("mi-fgsm", "momentum", -1),
        ("dim", "diversity", 2),
        ("tim", "smoothing", 4),
        ("sim", "scales", 0),
        ("sim", "fade_to", float("inf")),
        ("cw", "lr", -0.01),
        ("deepfool", "classes", 1),
        ("deepfool", "overshoot", -1),
        ("square", "patience", 0),
        ("square", "window_fraction", 0),
        ("joint-pgd", "step_size", 0),
        ("shared-joint-pgd", "steps", 0),
        ("one-pixel", "population", 3),
        ("sparse-pgd", "restarts", 0),
        ("patch-pgd", "places", 0),
        ("patch-pgd", "momentum", -1),
        ("occlusion", "queries", 0),
        ("universal-patch", "rotation", 200),
        ("universal-patch", "least_scale", 0),
    ],
)
def test_attack_error_names_the_invalid_option_and_its_value(name, option, value):
    attack_class = ATTACKS[name]
    with pytest.raises(InputError, match=rf"{attack_class.__name__}\.{option} must be .*; got {re.escape(str(value))}"):
        attack_class(**{option: value})


@pytest.mark.parametrize(
    ("member_count", "weights", "message"),
    [(0, None, "members must contain"), (2, [1], "weights must be of length 2"), (2, [1, 0], r"weights\[1\] must be")],
)
def test_ensemble_rejects_invalid_members_or_weights(member_count, weights, message):
    with pytest.raises(InputError, match=message):
        Ensemble([nn.Linear(2, 2) for _ in range(member_count)], weights=weights)


def test_attack_subclass_does_not_inherit_the_name_of_its_base():
    class ModifiedPGD(PGD):
        pass

    assert ModifiedPGD().describe()["name"] == "ModifiedPGD"


@pytest.mark.parametrize(
    "attack", [SHORT_ATTACKS["si-ni-ti-dim"], OnePixel(50, 1, batch_size=6)], ids=["copies", "population"]
)
def test_attack_runs_no_forward_pass_larger_than_the_batch(attack, problem):
    network, x, y = problem
    batch_sizes = []
    network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    attack(network, x, y, get_supported_threats(attack)[0])
    assert max(batch_sizes) == len(x)


@pytest.mark.skipif(not find_spec("pyautoattack"), reason="needs the autoattack extra")
@pytest.mark.parametrize(
    ("shape", "class_count", "threat"),
    [((1, 6, 8), 2, Linf(0.03)), ((3, 6, 6), 5, L2(0.2)), ((1, 40), 3, Linf(0.03))],
)
def test_autoattack_has_no_side_effects_and_keeps_the_trace_function(shape, class_count, threat):
    def ignore_trace_event(*_):
        return None

    x = torch.rand(12, *shape)
    network = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), class_count))
    y = network(x).argmax(1)
    attack = AutoAttack(steps=5, queries=5)
    original_trace_function = sys.gettrace()
    sys.settrace(ignore_trace_event)
    try:
        assert_no_side_effects(attack, network, x, y, threat)
        assert sys.gettrace() is ignore_trace_event
    finally:
        sys.settrace(original_trace_function)
    robust_count = (network(attack(network, x, y, threat)).argmax(1) == y).sum()
    assert 0 < robust_count < 12
