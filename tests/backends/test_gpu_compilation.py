"""JAX's GPU paths, compiled by XLA's GPU compiler. `make verify` sets `JAX_CUDA_PYTHON`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from gpu_compiler import GPUS
from gpu_roofline import list_kernels

PYTHON = os.environ.get("JAX_CUDA_PYTHON")
pytestmark = [
    pytest.mark.verify,
    pytest.mark.one_backend,
    pytest.mark.skipif(not PYTHON, reason="Set JAX_CUDA_PYTHON to a Python with the cuda extra."),
]
LAYER_MATMUL_COUNT = 2 * 6 * 3  # 2 layers of 6 kernels, each with 2 gradients


@pytest.fixture
def compile_cases(tmp_path):
    def compile_in_subprocess(gpu, *names):
        script = Path(__file__).with_name("gpu_workload.py")
        subprocess.run([PYTHON, script, tmp_path, gpu, *names], check=True, timeout=900)
        return [(tmp_path / f"{name}.txt").read_text() for name in names]

    return compile_in_subprocess


def count_kernels(hlo_text, gpu, group):
    return sum(kernel.group.startswith(group) for kernel in list_kernels(hlo_text, GPUS[gpu]))


@pytest.mark.parametrize("gpu", GPUS)
def test_training_and_evaluation_compile(gpu, compile_cases):
    names = "train", "int8", "document_mask", "evaluate", "lora", "mesh"
    train, int8, document_mask, evaluate, lora, mesh = compile_cases(gpu, *names)
    matmul = "matmul f16" if gpu == "t4" else "matmul bf16"
    for hlo_text in (train, document_mask, mesh):
        assert count_kernels(hlo_text, gpu, matmul) >= LAYER_MATMUL_COUNT
    for hlo_text in (train, lora, mesh):
        assert count_kernels(hlo_text, gpu, "attention") == (0 if gpu == "t4" else 4)
    assert count_kernels(document_mask, gpu, "attention") == 0
    assert count_kernels(int8, gpu, "matmul s8") == LAYER_MATMUL_COUNT * 2 // 3
    assert count_kernels(evaluate, gpu, "matmul") >= LAYER_MATMUL_COUNT // 3
    assert count_kernels(evaluate, gpu, "scatter") == 0
    assert "reduce-scatter" in mesh and "all-gather" in mesh


def test_float8_matmuls_reach_cublas_as_float8_and_norms_are_fused(compile_cases):
    train, float8 = compile_cases("h100", "train", "float8")
    assert count_kernels(float8, "h100", "matmul f8") == LAYER_MATMUL_COUNT + 3  # and the head's
    # Each layer has 4 norms, with one Triton kernel in each direction.
    assert len(re.findall(r'fusion\(.*"kind":"__triton"', train)) >= 2 * 4 * 2


@pytest.mark.parametrize("gpu", ["h100", "t4"])
def test_memory_estimate_is_close_to_the_compilers_and_not_below_it(gpu, compile_cases):
    for text in compile_cases(gpu, "memory", "recompute_memory"):
        estimated_bytes, compiled_bytes = json.loads(text)
        print(f"{gpu}: estimate {estimated_bytes:,} bytes, XLA {compiled_bytes:,}")
        assert 0.95 * compiled_bytes <= estimated_bytes <= 1.2 * compiled_bytes


@pytest.mark.parametrize("gpu", GPUS)
def test_prefill_and_decoding_compile_without_host_reads(gpu, compile_cases):
    prefill, *decode_texts = compile_cases(gpu, "prefill", "decode", "int8_decode")
    assert "s32[1,512]" in prefill
    for hlo_text in decode_texts:
        loops = re.findall(r" while\(.*", hlo_text)
        assert loops and all("known_trip_count" in loop for loop in loops)
        assert " conditional(" not in hlo_text
