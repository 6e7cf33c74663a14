"""torch's forward pass and loss on fake CUDA tensors, for which a CPU operand is an error."""

import sys
from pathlib import Path

import pytest
from helpers import BACKEND, build_tiny_lm

if BACKEND != "torch":
    pytest.skip("Fake tensors are torch's", allow_module_level=True)

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import torch
from gpu_compiler import GPUS
from gpu_eager_estimate import run_fake_step, use_fake_gpu

from keras_nanochat.config.execution import ExecutionOptions
from keras_nanochat.model.extensions import low_precision
from keras_nanochat.trainer.planner import ExecutionPlanner


@pytest.mark.parametrize(
    ("gpu", "model_options", "compile_options", "expected_operator"),
    [
        ("t4", {}, {"recompute": True}, "mm"),
        ("a100", {}, {"matmul_dtype": "int8"}, "_int_mm"),
        ("h100", {}, {"matmul_dtype": "float8"}, "_scaled_mm"),
        ("h100", {"num_key_value_heads": 1}, {}, "_flash_attention_forward"),
        ("h100", {"use_document_mask": True}, {}, "cumsum"),
    ],
)
def test_forward_pass_stays_on_the_gpu(
    gpu, model_options, compile_options, expected_operator, monkeypatch
):
    monkeypatch.setattr(low_precision, "verify_matmuls", lambda dtype: None)
    lm = build_tiny_lm(hidden_dim=128, **model_options)
    with use_fake_gpu(GPUS[gpu], lm.backbone.weights) as kernels:
        precision = "float16" if gpu == "t4" else "bfloat16"
        options = ExecutionOptions(precision=precision, **compile_options)
        lm.planner = ExecutionPlanner(lm.backbone, options)
        loss = run_fake_step(lm, batch_size=2, trainable=[])
    assert loss.is_cuda
    assert expected_operator in {kernel.label for kernel in kernels}


def test_a_cpu_operand_is_an_error():
    with use_fake_gpu(GPUS["t4"], []), pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device="cpu")
