"""JAX's decoding path for a GPU, run on a CPU: a static loop, merged kernels and stacked caches."""

import numpy as np
import pytest
from helpers import build_tiny_lm, generate_token_ids, jax_only

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.generation.model_runner import get_model_runner
from keras_nanochat.model.extensions import quantization

pytestmark = jax_only
SIZES = {"sequence_length": 384, "hidden_dim": 64, "num_query_heads": 4, "num_key_value_heads": 2}


def generate_samples(lm):
    """The second sequence wraps a ring buffer, ends with its cache full, and is alone by then."""
    prompts = [generate_token_ids(1, length)[0] for length in (3, 300, 9)]
    settings = {"top_k": 20, "top_p": 0.9, "seed": 0, "stop_token_ids": None}
    return kn.Engine(lm).generate(prompts, [5, 212, 16], **settings)


def test_the_gpu_path_has_no_data_dependent_control_flow_and_gives_the_cpus_tokens():
    expected = generate_samples(build_tiny_lm(num_layers=3, **SIZES))
    lm, programs = build_tiny_lm(num_layers=3, **SIZES), []
    with backends.devices.override_platform("gpu"):
        runner = get_model_runner(lm)
        runner.get_packed_weights()
        loop = runner.decode_loop
        runner.decode_loop = lambda *args: programs.append(loop.trace(*args)) or loop(*args)
        assert generate_samples(lm) == expected
        assert [array.shape[1] for array in runner.allocate_cache(1, 512)] == [1, 8, 4]
    text = str(programs[0].jaxpr)
    assert "scan[" in text and "while[" not in text and "cond[" not in text


@pytest.mark.parametrize("is_int8", [False, True])
def test_merged_kernels_give_each_layers_outputs(is_int8):
    backbone = build_tiny_lm(num_layers=1, **SIZES).backbone
    if is_int8:
        backbone.quantize("int8")
    inputs = np.random.default_rng(0).standard_normal((2, 1, 64), "float32")
    kernels = quantization.pack_kernels(backbone, "float32")
    with backends.devices.override_platform("gpu"):
        merged = quantization.list_merged_layers(backbone)
        merged_kernels = quantization.pack_kernels(backbone, "float32")
        outputs = [
            quantization.apply_packed_linear(merged_kernels, dense, inputs, merged)
            for dense in merged[0]
        ]
    assert len(merged_kernels) == len(kernels) - 2
    for dense, actual in zip(merged[0], outputs, strict=True):
        expected = quantization.apply_packed_linear(kernels, dense, inputs)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
