"""Runs each sample of a batch with its own perturbed weights, which are parametrized by controls in [-1, 1].

For one sample with layer input z, a weight radius E and a bias radius e change each output of a dense layer by at most
E |z|_1 + e. The offsets E t sign(z)^T and e t reach every fraction t of that change. A dense layer therefore needs only
one control for each output, with no loss of attack strength. Any other layer has one for each weight and bias.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from certlight.bounds.graph import find_tensors
from certlight.classifier import run_network
from certlight.errors import InputError, require
from certlight.threats import Joint

# Takes a layer's name, its input, and the layer as a function of (input, weight, bias).
_OutputOffsetFunction = Callable[[str, Tensor, Callable[..., Tensor]], Tensor | None]


class _OutputOffsetMode(TorchFunctionMode):
    """Adds the result of `compute_offset`, unless that is None, to the output of each of the named `layers`."""

    def __init__(self, layers: dict[str, Any], compute_offset: _OutputOffsetFunction) -> None:
        super().__init__()
        self.compute_offset = compute_offset
        # By the id of each parameter.
        self.layer_names = {id(tensor): name for name, layer in layers.items() for tensor in (layer.weight, layer.bias)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        tensor_ids = map(id, find_tensors((args, kwargs)))
        names = [self.layer_names[tensor_id] for tensor_id in tensor_ids if tensor_id in self.layer_names]
        if not names or not find_tensors(output):
            return output
        if func not in (F.linear, F.conv1d, F.conv2d) or len(args) < 2 or id(args[1]) not in self.layer_names:
            raise InputError(
                f"Cannot perturb layer '{names[0]}' for each sample: the network uses its parameters other than by "
                "calling it. The attack shared-joint-pgd supports any network."
            )
        layer_options = {key: value for key, value in kwargs.items() if key != "bias"}

        def run_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return func(x, weight, bias, *args[3:], **layer_options)

        offset = self.compute_offset(names[0], args[0], run_layer)
        return output if offset is None else output + offset


class PerSampleWeightPerturbation(nn.Module):
    """`network` as a function of (batch, input size + `control_count`) points: flattened inputs, then controls.

    Attributes:
        control_count: The number of controls of one sample.
    """

    def __init__(self, network: nn.Module, threat: Joint, x: Tensor) -> None:
        super().__init__()
        self.network = network
        self.input_shape = x.shape[1:]
        self.radii = threat.compute_parameter_radii(network)
        self.layers = {
            name: layer for name, layer in threat.get_layers(network).items() if _get_parameter_name(name) in self.radii
        }
        layer_inputs = self._record_layer_inputs(x)
        self.dense_layer_names = {
            name for name, inputs in layer_inputs.items() if len(inputs) == 1 and inputs[0].dim() == 2
        }
        self.control_counts = {name: self._count_controls(name) for name in layer_inputs}
        self.control_count = sum(self.control_counts.values())

    def forward(self, points: Tensor, input_signs: dict[str, Tensor] | None = None) -> Tensor:
        """Return the scores of `points`, and store the sign of each dense layer's input in `input_signs` if given."""
        x, controls = self._split_points(points)

        def compute_output_offset(name: str, z: Tensor, run_layer: Callable[..., Tensor]) -> Tensor:
            if name not in self.dense_layer_names:
                run_per_sample = torch.vmap(lambda z, weight, bias: run_layer(z[None], weight, bias)[0])
                return run_per_sample(z.contiguous(), *self._compute_layer_offsets(name, controls[name], None))
            if input_signs is not None:
                input_signs[name] = z.sign()
            weight_radius = self.radii[_get_parameter_name(name)]
            return controls[name] * (weight_radius * z.abs().sum(1, keepdim=True) + self._get_bias_radius(name))

        with _OutputOffsetMode(self.layers, compute_output_offset):
            return self.network(x)

    def compute_scores_and_offsets(self, points: Tensor) -> tuple[Tensor, Callable[[int], dict[str, Tensor]]]:
        """Return the scores of `points`, and a function that computes the parameter offsets of one of them."""
        input_signs: dict[str, Tensor] = {}
        scores = run_network(lambda inputs: self.forward(inputs, input_signs), points)
        controls = self._split_points(points)[1]

        def compute_offsets(index: int) -> dict[str, Tensor]:
            offsets: dict[str, Tensor] = {}
            for name, layer_controls in controls.items():
                signs = input_signs[name][index, None] if name in input_signs else None
                weight_offset, bias_offset = self._compute_layer_offsets(name, layer_controls[index, None], signs)
                offsets[_get_parameter_name(name)] = weight_offset[0]
                offsets[_get_parameter_name(name, "bias")] = bias_offset[0]
            return {name: offset for name, offset in offsets.items() if name in self.radii}

        return scores, compute_offsets

    def _record_layer_inputs(self, x: Tensor) -> dict[str, list[Tensor]]:
        """Return the input of every call of each perturbed layer, in the order of the layers' first calls."""
        layer_inputs: dict[str, list[Tensor]] = defaultdict(list)
        # Two samples, because the network may squeeze a batch of one.
        probe_batch = torch.cat([x[:1], x[:1]])
        with torch.no_grad(), _OutputOffsetMode(self.layers, lambda name, z, _: layer_inputs[name].append(z)):
            self.network(probe_batch)
        for name, inputs in layer_inputs.items():
            require(
                all(len(z) == len(probe_batch) for z in inputs),
                f"Cannot perturb layer '{name}' for each sample: its input does not start with the batch dimension.",
            )
        return layer_inputs

    def _count_controls(self, name: str) -> int:
        weight = self.layers[name].weight
        return len(weight) if name in self.dense_layer_names else len(weight) + weight.numel()

    def _split_points(self, points: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the network's inputs, and the controls of each layer by name."""
        x, *controls = points.split([self.input_shape.numel(), *self.control_counts.values()], 1)
        return x.reshape(-1, *self.input_shape).clone(), dict(zip(self.control_counts, controls, strict=True))

    def _get_bias_radius(self, name: str) -> Tensor | float:
        return self.radii.get(_get_parameter_name(name, "bias"), 0.0)

    def _compute_layer_offsets(self, name: str, controls: Tensor, input_signs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the (batch, *weight shape) weight offsets and the (batch, outputs) bias offsets of one layer."""
        shape = self.layers[name].weight.shape
        bias_controls = controls[:, : shape[0]]
        if input_signs is None:
            weight_controls = controls[:, shape[0] :].unflatten(1, shape)
        else:
            weight_controls = bias_controls[:, :, None] * input_signs[:, None]
        return self.radii[_get_parameter_name(name)] * weight_controls, self._get_bias_radius(name) * bias_controls


def _get_parameter_name(layer_name: str, attribute: str = "weight") -> str:
    return f"{layer_name}.{attribute}".removeprefix(".")
