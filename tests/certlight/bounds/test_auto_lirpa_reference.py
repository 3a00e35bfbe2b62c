"""Margin bounds against stored outputs of auto_LiRPA, which does not import on current versions of torch.

`python -m benchmarks.record_auto_lirpa` writes them. Both sides use float64, in which our rounding term is negligible.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from certlight import Joint, Linf, margin_bounds
from tests.helpers.auto_lirpa_cases import CLASS_COUNT, EPS, NETWORK_BUILDERS, REFERENCE_PATH, WEIGHT_EPS

TOLERANCE = 1e-6


@pytest.fixture(scope="module")
def reference():
    with np.load(REFERENCE_PATH) as archive:
        return {key: torch.from_numpy(archive[key]) for key in archive.files if key != "recorded_with"}


def compute_bounds(reference, name, threat, method):
    """Return our (batch, classes - 1) margin bounds of the stored network `name` on the stored inputs."""
    prefix = f"{name}/weights/"
    weights = {key.removeprefix(prefix): tensor for key, tensor in reference.items() if key.startswith(prefix)}
    network = NETWORK_BUILDERS[name]().double()
    network.load_state_dict(weights)
    margins = margin_bounds(network, reference["x"], reference["y"], threat, method)
    return margins[F.one_hot(reference["y"], CLASS_COUNT) == 0].view(-1, CLASS_COUNT - 1)


@pytest.mark.parametrize("name", NETWORK_BUILDERS)
@pytest.mark.parametrize("method", ["ibp", "crown-ibp"])
def test_margin_bounds_equal_auto_lirpa(reference, name, method):
    bounds = compute_bounds(reference, name, Linf(EPS), method)
    torch.testing.assert_close(bounds, reference[f"{name}/{method}"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["mlp", "batch_norm_cnn", "residual"])
def test_crown_bounds_equal_auto_lirpa(reference, name):
    bounds = compute_bounds(reference, name, Linf(EPS), "crown")
    torch.testing.assert_close(bounds, reference[f"{name}/crown"], rtol=0, atol=TOLERANCE)


def test_crown_bounds_are_at_most_slightly_tighter_than_auto_lirpa(reference):
    """On this network, 4 of our 20 bounds are higher, by up to 0.041, and the others are equal."""
    differences = compute_bounds(reference, "cnn", Linf(EPS), "crown") - reference["cnn/crown"]
    assert differences.min() >= -TOLERANCE
    assert differences.max() <= 0.05
    assert (differences > TOLERANCE).sum() <= 4


def test_joint_bounds_lie_between_auto_lirpa_with_and_without_weight_perturbation(reference):
    bounds = compute_bounds(reference, "mlp", Joint(EPS, WEIGHT_EPS), "ibp")
    assert (bounds >= reference["mlp/joint"] - TOLERANCE).all()
    assert (bounds < reference["mlp/ibp"]).all()
