"""The rounding tolerance of a network's outputs, for certificates that treat the network as a black box.

Such a certificate assumes that a view which the adversary cannot affect gives the same outputs again. In floating point
that holds only up to rounding, which depends on the batch and the kernels. A worst-case bound needs interval rules and
is vacuous on deep networks, so the error is measured against float64 and scaled by each view's activation sizes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from certlight.bounds.graph import map_leaves
from certlight.classifier import compute_rounding_tolerance
from certlight.errors import UnsupportedNetwork
from certlight.rounding import get_unit_roundoff, to_float64
from certlight.threats.joint import WeightLayer

RunNetwork = Callable[[Tensor], Tensor]

_PROBE_COUNT = 2
_SAFETY_FACTOR = 32


class _Float64Mode(TorchFunctionMode):
    """Runs any network in float64 without changing it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(_promote_to_float64, (args, kwargs or {}))
        return _promote_to_float64(func(*args, **kwargs))


def _promote_to_float64(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_complex():
        return torch.complex(to_float64(value.real), to_float64(value.imag))
    return to_float64(value) if isinstance(value, Tensor) and value.is_floating_point() else value


def _compute_max_magnitude(tensor: Tensor, batch_size: int) -> Tensor:
    """Return (batch_size,) each sample's largest absolute value, or the overall one if `tensor` has no batch axis."""
    if tensor.dim() < 2 or len(tensor) != batch_size:
        return tensor.abs().amax().expand(batch_size)
    dims = tuple(range(1, tensor.dim()))
    return tensor.amax(dims).maximum(-tensor.amin(dims))


class _MagnitudeRecorder:
    """Runs a network, and records the magnitudes on which its rounding error depends."""

    def __init__(self, network: nn.Module, run_network: RunNetwork) -> None:
        self.run_network = run_network
        self.layers = [layer for layer in network.modules() if isinstance(layer, WeightLayer)]
        self.max_weights = [float(layer.weight.abs().amax()) for layer in self.layers]

    def run_with_magnitudes(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and (1 + layers, views) the largest input and the largest product in each layer."""
        magnitudes = views.new_zeros(1 + len(self.layers), len(views))
        magnitudes[0] = _compute_max_magnitude(views, len(views))

        def record_magnitude(index: int, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            for tensor in inputs:
                product = _compute_max_magnitude(tensor, len(views)) * self.max_weights[index - 1]
                magnitudes[index] = magnitudes[index].maximum(product)

        with ExitStack() as hooks:
            for index, layer in enumerate(self.layers, start=1):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_magnitude, index)))
            outputs = self.run_network(views)
        return outputs, magnitudes


def _measure_rounding_error(run_network: RunNetwork, probes: Tensor, outputs: Tensor) -> float:
    """Return the largest difference between the `outputs` for `probes` and those of a float64 forward pass."""
    try:
        with _Float64Mode():
            float64_outputs = run_network(probes)
    except RuntimeError as error:
        raise UnsupportedNetwork(
            f"Cannot measure this network's rounding error, because it does not run in float64: {error}"
        ) from error
    outputs = to_float64(outputs)
    # A masked class has a logit of minus infinity in both precisions.
    return float((outputs - float64_outputs).abs().masked_fill(outputs == float64_outputs, 0).max())


@dataclass(frozen=True)
class OutputTolerance:
    """An estimate of the rounding error of a network's outputs, valid for the weights with which it was calibrated.

    Attributes:
        recorder: Runs the network.
        downstream_gains: (1 + layers, 1) for the input and each layer, the largest weight that may scale its error.
        probe_magnitudes: (1 + layers, 1) the magnitudes on the calibration inputs.
        probe_error: The largest rounding error of an output on the calibration inputs.
    """

    recorder: _MagnitudeRecorder
    downstream_gains: Tensor
    probe_magnitudes: Tensor
    probe_error: float

    @classmethod
    @torch.no_grad()
    def from_network(cls, network: nn.Module, run_network: RunNetwork, reference_views: Tensor) -> Self:
        """Calibrate `run_network`, a call of `network`, for inputs of the shape, dtype and device of `reference_views`.

        The calibration uses fixed random inputs, so that a sample's tolerance does not depend on its batch.
        """
        recorder = _MagnitudeRecorder(network, run_network)
        gains = [max([1.0, *recorder.max_weights[index:]]) for index in range(len(recorder.layers) + 1)]
        generator = torch.Generator().manual_seed(0)
        probes = torch.rand(_PROBE_COUNT, *reference_views.shape[1:], generator=generator).to(reference_views)
        outputs, magnitudes = recorder.run_with_magnitudes(probes)
        # A layer whose input is 0 on the probes is treated as if its input had been 1.
        min_magnitudes = probes.new_tensor([1.0, *recorder.max_weights]).clamp(min=torch.finfo(probes.dtype).tiny)
        return cls(
            recorder=recorder,
            downstream_gains=reference_views.new_tensor(gains)[:, None],
            probe_magnitudes=magnitudes.amax(1).maximum(min_magnitudes)[:, None],
            probe_error=_measure_rounding_error(run_network, probes, outputs),
        )

    def run_with_tolerance(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs for `views`, and (views,) the rounding tolerance of any one output of each."""
        outputs, magnitudes = self.recorder.run_with_magnitudes(views)
        growth = (magnitudes / self.probe_magnitudes).amax(0).clamp(min=1)
        unmasked_outputs = outputs.masked_fill(outputs == -torch.inf, 0)
        # The probes may miss a path through the network, or lose a term in float64 too, so one rounding of the
        # largest term is always assumed.
        max_term = (magnitudes * self.downstream_gains).amax(0)
        max_magnitude = max_term.maximum(_compute_max_magnitude(unmasked_outputs, len(views)))
        error = (self.probe_error * growth).maximum(get_unit_roundoff(views.dtype) * max_magnitude)
        return outputs, _SAFETY_FACTOR * error

    def run_with_margin_tolerance(self, views: Tensor) -> Tensor:
        """Return (views, classes + 1): the logits, and then the tolerance of a difference between two of them."""
        logits, logit_tolerance = self.run_with_tolerance(views)
        return torch.cat([logits, 2 * logit_tolerance[:, None] + compute_rounding_tolerance(logits)], 1)
