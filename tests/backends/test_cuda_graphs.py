"""torch's CUDA graph path on a CPU, with a mock graph that records and replays operations."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from helpers import BACKEND, build_tiny_lm, generate_token_ids

import keras_nanochat as kn

if BACKEND != "torch":
    pytest.skip("CUDA graphs are torch's", allow_module_level=True)

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from keras_nanochat.backends.torch import jit, matmul

HOST_TRANSFERS = ("item", "is_nonzero", "_local_scalar_dense", "nonzero", "lift_fresh")


class RecordedGraph(TorchDispatchMode):
    """As in a real graph, a capture changes no tensor, and a replay runs none of the Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in HOST_TRANSFERS, operation
        outputs = args[0] if operation._schema.is_mutable else operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, outputs))
        return outputs

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def replay(self):
        for operation, args, kwargs, outputs in self.operations:
            results = operation(*args, **kwargs)
            for output, result in zip(*map(pytree.tree_leaves, (outputs, results)), strict=True):
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)


def emulate_cuda_graphs(monkeypatch):
    monkeypatch.setattr(jit, "supports_graphs", lambda tensor: True)
    monkeypatch.setattr(matmul, "_uses_onednn", lambda kernel: False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    for name in ("Stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())


def generate_samples():
    engine = kn.Engine(build_tiny_lm(num_layers=1, sequence_length=160), batch_size=4)
    prompts = [generate_token_ids(1, length, seed=length)[0] for length in (140, 3, 9, 1, 20)]
    return [
        engine.generate(prompts, [20, 5, 18, 3, 20], seed=0, **settings)
        for settings in ({"temperature": 0}, {"top_k": 20}, {"top_p": 0.9}, {})
    ]


def test_replayed_graphs_give_the_tokens_of_direct_calls(monkeypatch):
    expected = generate_samples()
    emulate_cuda_graphs(monkeypatch)
    assert generate_samples() == expected


def test_a_traced_function_copies_nothing_from_the_host():
    """The meta device stands in for a GPU, on which such a copy ends a capture with an error."""
    constant, operand_devices = np.arange(3, dtype="float32"), set()

    class DeviceRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operand_devices.update(x.device.type for x in args if isinstance(x, torch.Tensor))
            return operation(*args, **kwargs or {})

    def add_constant(weights, cache, inputs):
        return inputs + torch.from_numpy(constant).to(inputs.device), cache

    function, inputs = jit.jit_layers(add_constant), torch.ones(3, device="meta")
    function(inputs, (), inputs)
    with DeviceRecorder():
        function(inputs, (), inputs)
    assert operand_devices == {"meta"}


def test_a_wrong_replay_is_reported_on_first_use(monkeypatch):
    emulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(RecordedGraph, "replay", lambda self: None)
    with pytest.raises(RuntimeError, match="CUDA graph differs from the reference path"):
        generate_samples()
