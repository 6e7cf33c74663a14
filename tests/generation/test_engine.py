import collections
import concurrent.futures

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    REFERENCE_DIRECTORY,
    assert_greedy,
    build_inputs,
    build_tiny_lm,
    generate_token_ids,
    jax_only,
    run_python,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat.generation import sampling
from keras_nanochat.generation.model_runner import get_model_runner

GREEDY = {"temperature": 0, "stop_token_ids": None}


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(
        sequence_length=160, hidden_dim=64, num_query_heads=4, num_key_value_heads=2
    )


def generate_prompts(*lengths):
    return [generate_token_ids(1, length, seed)[0].tolist() for seed, length in enumerate(lengths)]


@pytest.mark.parametrize("generation", ["2025-10", "2026-01", "2026-07"])
def test_greedy_tokens_equal_upstreams(generation):
    expected = np.load(REFERENCE_DIRECTORY / generation / "forward.npz")
    engine = kn.Engine(kn.from_preset(REFERENCE_DIRECTORY / generation))
    prompt = expected["prompt"].ravel()
    assert engine.generate([prompt], 48, **GREEDY) == [expected["greedy"].ravel().tolist()]


def test_cached_logits_equal_full_logits_past_the_window_and_at_every_split(lm):
    """Upstream's 456 and 756. Sequence N is prefilled to token N, then decoded token by token."""
    row_count, runner = 40, get_model_runner(lm)
    # past both windows, and the ends of both ring buffers
    ids, weights = generate_token_ids(1, 440), runner.get_packed_weights()
    full = to_numpy(lm(build_inputs(ids)))[0]
    splits = np.array([*range(row_count - 6), 127, 128, 129, 256, 383, 400], "int32")
    cache = runner.prefill(
        weights, runner.allocate_cache(row_count, 1024), [ids[0, :n] for n in splits]
    )
    for starts in (splits + step for step in range(40)):
        logits, cache = runner.compute_next_logits(weights, cache, ids[0, starts], starts)
        np.testing.assert_allclose(to_numpy(logits), full[starts], rtol=0, atol=1e-4)


def test_output_does_not_depend_on_its_batch(lm):
    prompts, limits = generate_prompts(1, 2, 150, 9, 129, 40, 3), [5, 300, 20, 1, 0, 140, 7]
    alone = [kn.Engine(lm).generate([p], n, **GREEDY)[0] for p, n in zip(prompts, limits)]  # noqa: B905
    assert list(map(len, alone)) == limits
    assert_greedy(lm, prompts[1], alone[1])
    for batch_size in (4, None):
        assert kn.Engine(lm, batch_size=batch_size).generate(prompts, limits, **GREEDY) == alone


def test_batch_slots_are_reused(lm):
    tokens = kn.Engine(lm, batch_size=4).stream(
        generate_prompts(*[3] * 10), [50, *[5] * 9], **GREEDY
    )
    order = [token.row for token in tokens]
    assert set(order[-35:]) == {0} and len(order) == 95


def test_samples_are_independent_from_the_first_token_and_follow_the_seed(lm):
    """Upstream's 201."""
    engine, settings = kn.Engine(lm), {"num_samples": 4, "stop_token_ids": None}
    samples = engine.generate(generate_prompts(5), 6, seed=1, **settings)
    assert len({sample[0] for sample in samples}) > 2
    assert (
        kn.Engine(lm, batch_size=1).generate(generate_prompts(5), 6, seed=1, **settings) == samples
    )
    assert engine.generate(generate_prompts(5), 6, seed=2, **settings) != samples


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, 2000, 1), (1, 3, 1), (2, 100, 1), (1, 2000, 0.9)]
)
def test_sampled_frequencies_match_the_filtered_probabilities(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, 2000).astype("float32")
    probabilities = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    order = np.argsort(-probabilities)
    kept = order[
        (np.arange(2000) < top_k) & (np.cumsum(probabilities[order]) - probabilities[order] < top_p)
    ]
    expected = np.zeros(2000)
    expected[kept] = probabilities[kept] / probabilities[kept].sum()
    uniforms = (np.arange(500, dtype="float32") + 0.5) / 500
    settings = np.float32(temperature), np.int32(top_k), np.float32(top_p)
    arguments = map(keras.ops.convert_to_tensor, (np.tile(logits, (500, 1)), uniforms, *settings))
    drawn = to_numpy(sampling.sample_tokens(*arguments))
    assert set(drawn) <= set(kept)
    np.testing.assert_allclose(np.bincount(drawn, minlength=2000) / 500, expected, atol=1.01 / 500)


def test_blocked_top_k_selects_the_largest_logits():
    """Adjacent candidates share a block, and the last block is incomplete."""
    logits = np.random.default_rng(0).normal(-9, 1, (50, 9001)).astype("float32")
    best = np.array([*range(20), *range(100, 8000, 400), *range(8991, 9001)])
    logits[:, best] = -np.arange(50) / 1000
    uniforms = (np.arange(50, dtype="float32") + 0.5) / 50
    arguments = logits, uniforms, np.float32(1), np.int32(50), np.float32(1)
    drawn = sampling.sample_tokens(*map(keras.ops.convert_to_tensor, arguments))
    assert to_numpy(drawn).tolist() == best.tolist()


def test_stop_tokens_end_a_sequence_and_are_omitted(lm):
    (new,) = kn.Engine(lm).generate(generate_prompts(4), 9, **GREEDY)
    stopped = kn.Engine(lm).generate(generate_prompts(4), 9, temperature=0, stop_token_ids=[new[5]])
    assert stopped == [new[: new.index(new[5])]]


def test_new_weights_are_used_and_bad_ones_are_reported():
    lm, (prompt,) = build_tiny_lm(num_layers=1), generate_prompts(6)
    engine = kn.Engine(lm)
    (before,) = engine.generate([prompt], 8, **GREEDY)
    lm.compile(keras.optimizers.SGD(30.0))
    lm.fit(generate_token_ids(4, 9), verbose=0)
    (after,) = engine.generate([prompt], 8, **GREEDY)
    assert after != before
    assert_greedy(lm, prompt, after)
    lm.backbone.exit.backout_lambda.assign(float("nan"))
    with pytest.raises(FloatingPointError, match="not finite"):
        engine.generate([prompt])


def test_threads_share_a_model(lm):
    def generate_reply(prompt):
        return kn.Engine(lm).generate([prompt], 20, **GREEDY)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate_reply, generate_prompts(3, 4, 5, 6))) == [
            *map(generate_reply, generate_prompts(3, 4, 5, 6))
        ]


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_low_precision_logits_stay_near_float32(dtype):
    lm, ids = build_tiny_lm(num_layers=1), generate_token_ids(1, 9)
    exact = to_numpy(lm(build_inputs(ids)))[:, -1]
    if dtype == "int8":
        lm.quantize("int8")
    runner = get_model_runner(lm, dtype if dtype == "bfloat16" else None)
    cache = runner.prefill(runner.get_packed_weights(), runner.allocate_cache(1, 128), ids[:, :-1])
    logits, _ = runner.compute_next_logits(
        runner.get_packed_weights(), cache, ids[:, -1], np.array([8], "int32")
    )
    assert 0 < np.abs(to_numpy(logits) - exact).max() < 0.1 * exact.std()


@jax_only
@pytest.mark.parametrize(
    "layout",
    [{"model_parallel": 2}, pytest.param({"layout": "data"}, marks=pytest.mark.verify)],
)
def test_a_mesh_gives_one_devices_tokens(layout):
    def generate_samples():
        engine = kn.Engine(build_tiny_lm(num_layers=1, sequence_length=160, hidden_dim=64))
        prompts = generate_prompts(140, 3, 9, 1, 20, 6, 7, 8, 9)
        return engine.generate(prompts[:1], 6, **GREEDY), engine.generate(prompts, 6, seed=0)

    expected = generate_samples()
    kn.distribute(**layout)
    assert generate_samples() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [1, 2]}, "list of such lists"),
        ({"prompts": [[]]}, "at least one token id"),
        ({"prompts": [[500]]}, "id 500, which is out of range"),
        ({"prompts": [[1] * 161]}, "too long for a context of 160"),
        ({"temperature": -1}, "temperature=-1"),
        ({"top_p": 0}, "top_p=0"),
        ({"num_samples": 0}, "num_samples=0"),
        ({"max_new_tokens": 1.5}, "max_new_tokens=1.5"),
    ],
)
def test_invalid_arguments_are_rejected(lm, arguments, message):
    with pytest.raises(ValueError, match=message):
        kn.Engine(lm).stream(**{"prompts": [[1]]} | arguments)


def test_two_hundred_prompts_compile_only_their_buckets(monkeypatch):
    lm, rng = build_tiny_lm(num_layers=1, sequence_length=100), np.random.default_rng(0)
    traces, call = collections.Counter(), lm.backbone.compute_cached_hidden_states

    def count_trace(token_ids, cache, *rest, **options):  # Python runs only during tracing.
        traces[(*token_ids.shape, cache[1].shape[2])] += 1
        return call(token_ids, cache, *rest, **options)

    monkeypatch.setattr(lm.backbone, "compute_cached_hidden_states", count_trace)

    def generate_randomly(seed):
        kn.Engine(lm).generate(
            generate_prompts(*rng.integers(1, 101, (1, 3)[seed % 2])),
            int(rng.integers(1, 6)),
            temperature=rng.choice([0, rng.random()]),
            top_k=int(rng.integers(0, 500)),
            top_p=1 - rng.random(),
            seed=seed,
        )
        lm.backbone.exit.backout_lambda.assign(rng.random())

    generate_randomly(0), generate_randomly(1)
    with kn.portability.no_recompiles(strict=True):
        for seed in range(2, 100):
            generate_randomly(seed)
    # Batches of 1 and 4, each with a prefill and a decode function.
    assert len(traces) <= 4 and set(traces.values()) == {1}


@pytest.mark.verify
@pytest.mark.skipif(BACKEND != "torch", reason="JAX always compiles")
def test_a_model_that_is_compiled_for_training_replies():
    """The training commands sample from such a model."""
    script = """
import keras_nanochat as kn
lm = kn.from_preset(dtype="bfloat16")
lm.compile(jit_compile=True)
print(lm.chat("What is 347 * 12?", temperature=0))
"""
    assert "<<347*12=4164>>" in run_python("-c", script, TORCH_COMPILE_DISABLE="0").stdout
