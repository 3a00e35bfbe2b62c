"""CUDA graphs: a function is captured once, after which each call costs one launch and runs no Python."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certlight.bounds.graph import find_tensors

# Libraries choose kernels and allocate workspaces in their first calls, which a CUDA graph cannot capture.
_WARMUP_CALL_COUNT = 3


class CUDAGraphRunner:
    """Runs `function` as a CUDA graph, which is captured again when the signature of the arguments changes.

    The signature is the shape and dtype of each tensor, and the value of any other argument. `function` must not
    synchronize with the device, and the tensors that it reads other than its arguments must keep their addresses.
    Each call overwrites the outputs of the previous call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self._signature: list[Any] | None = None
        self._call_count = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        signature = [*kwargs, *map(_get_signature, arguments)]
        if signature != self._signature:
            self._signature = signature
            self._call_count = 0
        self._call_count += 1
        if self._call_count <= _WARMUP_CALL_COUNT:
            return _run_on_streams([self.stream], [partial(self.function, *args, **kwargs)])[0]
        if self._call_count == _WARMUP_CALL_COUNT + 1:
            self._capture_graph(args, kwargs)
        for static_input, value in zip(self._static_inputs, find_tensors(arguments), strict=True):
            static_input.copy_(value)
        self._graph.replay()
        return self._static_outputs

    def _capture_graph(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        static_args = [_clone_if_tensor(value) for value in args]
        static_kwargs = {name: _clone_if_tensor(value) for name, value in kwargs.items()}
        self._graph = torch.cuda.CUDAGraph()
        self._static_inputs = find_tensors([*static_args, *static_kwargs.values()])
        # A data loader's thread may pin memory during the capture.
        with torch.cuda.graph(self._graph, stream=self.stream, capture_error_mode="thread_local"):
            self._static_outputs = self.function(*static_args, **static_kwargs)


def _get_signature(argument: Any) -> Any:
    return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else argument


def _clone_if_tensor(argument: Any) -> Any:
    return argument.clone() if isinstance(argument, Tensor) else argument


def map_on_streams(function: Callable[[Tensor], Tensor], stream_count: int) -> Callable[..., list[Tensor]]:
    """Return a function that applies `function` to up to `stream_count` tensors concurrently, one per stream.

    This is faster for kernels that are too small to occupy the device.
    """
    streams = [torch.cuda.Stream() for _ in range(stream_count)]

    def map_function(*tensors: Tensor) -> list[Tensor]:
        return _run_on_streams(streams[: len(tensors)], [partial(function, tensor) for tensor in tensors])

    return map_function


class FusedForwardBackward:
    """Runs a loss function and its backward pass in one call, so that one CUDA graph can capture both.

    Differentiating the returned `loss` accumulates the precomputed gradients into the parameters.

    Args:
        compute_metrics: Maps a batch and the schedule's values to named scalars, one of which is `loss`.
        parameters: The tensors whose gradients are computed, if they require one.
        wrap: A decorator, such as `CUDAGraphRunner`, for the function that runs both passes.
    """

    def __init__(
        self, compute_metrics: Callable[..., dict[str, Tensor]], parameters: Iterable[Tensor], wrap: Callable[..., Any]
    ) -> None:
        self.compute_metrics = compute_metrics
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._run_wrapped_passes = wrap(self._run_passes)

    def __call__(self, x: Tensor, y: Tensor, **schedule: Any) -> dict[str, Tensor]:
        metrics, gradients = self._run_wrapped_passes(x, y, **schedule)
        metrics = {name: value.clone() for name, value in metrics.items()}
        metrics["loss"].requires_grad_().register_hook(partial(_accumulate_gradients, gradients))
        return metrics

    def _run_passes(self, x: Tensor, y: Tensor, **schedule: Any) -> tuple[dict[str, Tensor], dict[Tensor, Tensor]]:
        metrics = self.compute_metrics((x, y), **schedule)
        with torch.autocast(x.device.type, enabled=False):
            all_gradients = torch.autograd.grad(metrics["loss"], self.parameters, allow_unused=True)
        gradients = {
            parameter: _match_strides(gradient, parameter)
            for parameter, gradient in zip(self.parameters, all_gradients, strict=True)
            if gradient is not None
        }
        return {name: value.detach() for name, value in metrics.items()}, gradients


def _match_strides(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Return `gradient` in the memory layout of `parameter`, which fused optimizers require."""
    return gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)


def _accumulate_gradients(gradients: dict[Tensor, Tensor], loss_gradient: Tensor) -> None:
    scaled_gradients = torch._foreach_mul(list(gradients.values()), loss_gradient)
    for parameter, gradient in zip(gradients, scaled_gradients, strict=True):
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def _run_on_streams(streams: list[torch.cuda.Stream], functions: list[Callable[[], Any]]) -> list[Any]:
    """Run each function on its own stream, after the current stream's queued kernels and before its later ones."""
    current_stream = torch.cuda.current_stream()
    results = []
    for stream, function in zip(streams, functions, strict=True):
        stream.wait_stream(current_stream)
        with torch.cuda.stream(stream):
            results.append(function())
    for stream in streams:
        current_stream.wait_stream(stream)
    return results
