"""Capture of a step with mocked CUDA graphs. tests/gpu/test_library.py has the same runs on a GPU."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from certlight.bounds.graph import find_tensors
from tests.helpers.cuda_graph_cases import CUDA_GRAPH_CASES, assert_replay_equals_eager

SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class MockCUDAGraph(TorchDispatchMode):
    """Repeats the captured kernels on the captured memory, with every Python number fixed, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.kernels = []
        self.replay_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert SYNCHRONIZING_TAGS.isdisjoint(func.tags), f"{func} synchronizes with the device"
        assert func is not torch.ops.aten.lift_fresh.default, "a tensor is copied from the host"
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.kernels.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:
            return  # unlike a real capture, the mocked one has already run the kernels
        for func, args, kwargs, result in self.kernels:
            for output, value in zip(find_tensors(result), find_tensors(func(*args, **kwargs)), strict=True):
                output.data.copy_(value)


@pytest.mark.parametrize("case", CUDA_GRAPH_CASES, ids=lambda case: case[0])
def test_cuda_graph_replay_equals_eager_training(case, monkeypatch):
    cuda_graphs = []

    @contextmanager
    def capture_graph(cuda_graph, **_):
        cuda_graphs.append(cuda_graph)
        with cuda_graph:
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", MockCUDAGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch.cuda, "Stream", Mock)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    assert_replay_equals_eager(*case, "cpu")
    assert sum(cuda_graph.replay_count for cuda_graph in cuda_graphs) > 20
