"""`examples/minimal.py` must compute what the package's optimized paths do."""

import functools
import re
import runpy
import types
from pathlib import Path

import jax
import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    assert_same_update,
    build_inputs,
    build_tiny_lm,
    generate_token_ids,
    to_numpy,
)

import keras_nanochat as kn

minimal = types.SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "examples/minimal.py"))
TOKEN_IDS = generate_token_ids(1, 17)


@pytest.fixture(scope="module")
def lm():
    """Has grouped-query attention, a window below the length, and a layer without a gate."""
    return build_tiny_lm(num_key_value_heads=1)


def compile_on_jax(function, lm, **arguments):
    """Eager JAX would compile each operation separately, which takes ten times as long."""
    function = functools.partial(function, config=lm.backbone.architecture, **arguments)
    return jax.jit(function) if BACKEND == "jax" else function


def test_logits_match_the_model_with_and_without_the_cache(lm):
    def compute_in_chunks(weights, config):
        cache = {}
        chunks = np.split(TOKEN_IDS[0], [12, 13])
        return [minimal.compute_logits(weights, config, chunk, cache) for chunk in chunks]

    logits = compile_on_jax(compute_in_chunks, lm)(minimal.read_weights(lm))
    expected = lm.predict(build_inputs(TOKEN_IDS), verbose=0)[0]
    np.testing.assert_allclose(np.concatenate([*map(to_numpy, logits)]), expected, atol=1e-4)


def test_greedy_tokens_match_the_engine(lm):
    prompt, weights = TOKEN_IDS[0, :9].tolist(), minimal.read_weights(lm)
    [expected] = kn.Engine(lm).generate([prompt], 3, temperature=0, stop_token_ids=None)
    assert minimal.generate_tokens(weights, lm.backbone.architecture, prompt, 3) == expected


def test_training_step_matches_fit_with_sgd():
    lm = build_tiny_lm(num_key_value_heads=1)
    weights = minimal.read_weights(lm)
    updated = compile_on_jax(minimal.train_step, lm, token_ids=TOKEN_IDS[0], learning_rate=0.5)(
        weights
    )
    lm.compile(keras.optimizers.SGD(0.5), precision="float32")
    lm.fit(TOKEN_IDS, verbose=0)
    states = (weights, updated, minimal.read_weights(lm))
    assert_same_update(*([to_numpy(x[path]) for path in weights] for x in states), tolerance=1e-4)


@pytest.mark.verify
def test_script_greets_and_lowers_the_loss(capsys):
    minimal.main()
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r": (\d+\.\d+)", output))
    assert output.startswith("Reply: H") and after < before
