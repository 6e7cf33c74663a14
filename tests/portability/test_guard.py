import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BACKEND, build_tiny_lm, generate_token_ids, run_script

import keras_nanochat as kn
from keras_nanochat.portability import RecompileError, no_recompiles


def make_ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.one_backend
def test_error_names_changed_shape():
    scale = jax.jit(lambda factor, inputs: factor * inputs)
    scale(make_ones(), make_ones(2, 3))
    with no_recompiles():
        scale(make_ones(), 2 * make_ones(2, 3))
    with pytest.raises(RecompileError) as error_info, no_recompiles():
        scale(make_ones(), make_ones(2, 5))
    assert "inputs was float32[2,3] and is now float32[2,5]" in str(error_info.value)
    assert "factor" not in str(error_info.value)


@pytest.mark.one_backend
def test_first_compilation_raises_only_if_strict():
    with no_recompiles():
        jax.jit(lambda x: x + 1)(make_ones(2))
        jax.jit(lambda x: x + 2)(jnp.ones(37))
    with pytest.raises(RecompileError, match="first time: x is float32"), no_recompiles(True):
        jax.jit(lambda x: x + 3)(make_ones(2))


@pytest.mark.one_backend
def test_recreated_function_raises():
    with pytest.raises(RecompileError, match="recreated"), no_recompiles():
        for _ in range(2):
            jax.jit(lambda x: x - 1)(make_ones(2))


@pytest.mark.one_backend
def test_recompilation_outside_jit_raises():
    def model(x):
        return jnp.arctan(x)

    model(make_ones(41))
    with pytest.raises(RecompileError, match=r"arctan, called outside jit"), no_recompiles():
        model(make_ones(43))
    with pytest.raises(RecompileError, match=r"float32\[47\]"), no_recompiles():
        for length in (47, 53):
            jnp.sinh(make_ones(length))


@pytest.mark.one_backend
def test_exception_in_block_propagates():
    with pytest.raises(KeyError), no_recompiles(strict=True):
        jax.jit(lambda x: x / 2)(make_ones(2))
        raise KeyError


def test_training_recompiles_only_for_new_shape():
    lm = build_tiny_lm(num_layers=1)
    lm.compile("sgd", jit_compile=True)
    lm.train_on_batch(generate_token_ids(2, 9))
    with no_recompiles(strict=True):
        lm.train_on_batch(generate_token_ids(2, 9, seed=1))
    with pytest.raises(RecompileError) as error_info, no_recompiles():
        lm.train_on_batch(generate_token_ids(2, 13))
    assert re.search(r"was \w+\[2,8\S* and is now \w+\[2,12", str(error_info.value))


@pytest.mark.verify
def test_generation_recompiles_only_for_new_batch_size():
    engine = kn.Engine(build_tiny_lm(num_layers=1))
    engine.generate([[1, 2, 3]], 2)
    with no_recompiles(strict=True):
        engine.generate([[4, 5, 6, 7, 8]], 3, temperature=0.5, top_k=7, seed=1)
    with pytest.raises(RecompileError, match=r"was \w+\[1,\S* and is now \w+\[4"), no_recompiles():
        engine.generate([[1, 2, 3]] * 4, 2)


@pytest.mark.skipif(BACKEND != "torch", reason="JAX's tests do not import torch")
def test_torch_compile_recompilation_raises(monkeypatch):
    import torch._dynamo

    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    with torch._dynamo.config.patch(disable=False):
        double = torch.compile(lambda inputs: 2 * inputs, backend="eager")
        with pytest.raises(RecompileError, match="first time"), no_recompiles(strict=True):
            double(torch.ones(3))
        with no_recompiles(strict=True):
            double(torch.zeros(3))
        with pytest.raises(RecompileError, match=r"inputs.*expected 3, actual 5"), no_recompiles():
            double(torch.ones(5))
        assert double(torch.ones(5)).sum() == 10  # Recompilation is allowed outside the block.


@pytest.mark.verify
@pytest.mark.skipif(BACKEND != "torch", reason="JAX always compiles")
def test_first_fit_passes_with_torch_compile_enabled():
    script = """
import keras_nanochat as kn, numpy as np
lm = kn.NanochatCausalLM(kn.NanochatBackbone(500, 1, 1, 32))
lm.compile(jit_compile=True)
with kn.portability.no_recompiles():
    print(len(lm.fit(np.ones((2, 9), "int32"), epochs=2, verbose=0).history["loss"]))
"""
    assert run_script(script, TORCH_COMPILE_DISABLE="0").stdout.strip() == "2"


@pytest.mark.skipif(BACKEND != "torch", reason="JAX compiles the step as one function")
def test_layers_of_a_first_step_are_not_recompilations(monkeypatch):
    from keras_nanochat.backends.torch import compiler

    monkeypatch.setattr(compiler, "_latest_shapes", {})  # Other tests traced these layers.
    lm = build_tiny_lm()
    lm.compile("sgd", jit_compile=True)
    with no_recompiles():
        assert lm.train_on_batch(generate_token_ids(2, 9)) > 0
