"""Decoding several tokens in one compiled call, and continuous batching."""

import numpy as np
import pytest
from helpers import assert_greedy, build_tiny_lm, generate_token_ids

import keras_nanochat as kn
from keras_nanochat.generation.model_runner import get_model_runner
from keras_nanochat.generation.sampling import SamplingParameters
from keras_nanochat.generation.scheduler import Scheduler, SequenceState
from keras_nanochat.generation.shape_policy import ShapePolicy

# Greedy, unfiltered, a small top_k, and top_p: one setting for each sampling strategy.
SETTINGS = [(0, 500, 1), (1, 500, 1), (0.7, 5, 1), (1, 500, 0.8)]


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(num_layers=1, sequence_length=160)


def build_sequence(index, token_count=40, stop_ids=()):
    prompt = generate_token_ids(1, 3 + index, seed=index)[0].tolist()
    sampling, rng = SamplingParameters(*SETTINGS[index]), np.random.default_rng(index)
    return SequenceState(index, prompt, token_count, sampling, frozenset(stop_ids), rng, None)


def build_scheduler(lm, max_batch_size, **policy_attributes):
    policy = ShapePolicy(get_model_runner(lm), max_batch_size)
    vars(policy).update(policy_attributes)
    return Scheduler(policy)


def decode_all(scheduler, *sequences):
    for sequence in sequences:
        scheduler.add_request(sequence)
    tokens = []
    while scheduler.has_requests:
        tokens += scheduler.decode_tokens()
    return tokens


def select_ids(tokens, index):
    return [token.id for token in tokens if token.row == index]


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_128_tokens_take_at_most_16_host_synchronizations(lm, method, monkeypatch):
    runner, calls = get_model_runner(lm), []
    decode = runner.decode  # the only place where decoding reads from the device
    monkeypatch.setattr(runner, "decode", lambda *args: calls.append(1) or decode(*args))
    result = list(getattr(kn.Engine(lm), method)([[1, 2]], 128, stop_token_ids=None))
    assert len(result if method == "stream" else result[0]) == 128
    assert 0 < len(calls) <= 16


@pytest.mark.parametrize("is_on_cpu", [True, False])
def test_sequences_with_other_settings_join_and_leave_without_effect(lm, is_on_cpu):
    """With `is_on_cpu=False`, a stopped sequence stays in the call while the others continue."""
    expected = [
        select_ids(decode_all(build_scheduler(lm, 1, max_steps=1), build_sequence(index)), index)
        for index in range(4)
    ]
    stop_id = expected[1][20]
    expected[1] = expected[1][: expected[1].index(stop_id) + 1]

    scheduler, cancelled = (
        build_scheduler(lm, 4, is_on_cpu=is_on_cpu, ends_call_at_pause=is_on_cpu),
        build_sequence(0),
    )
    scheduler.add_request(cancelled)
    tokens = scheduler.decode_tokens()
    for sequence in (build_sequence(1, stop_ids=[stop_id]), build_sequence(2), build_sequence(3)):
        scheduler.add_request(sequence)
    tokens += scheduler.decode_tokens()
    scheduler.cancel_request(cancelled)
    expected[0] = expected[0][: len(select_ids(tokens, 0))]
    tokens += decode_all(scheduler)
    assert 16 < len(expected[0]) < 40
    assert [select_ids(tokens, index) for index in range(4)] == expected


def test_a_tool_result_is_forced_inside_a_compiled_call():
    lm = kn.from_preset()
    assert "<<347*12=4164>>" in lm.chat("What is 347 * 12?", temperature=0)


@pytest.mark.one_backend
def test_padding_is_under_a_third_of_a_cpu_batch(lm):
    policy = ShapePolicy(get_model_runner(lm), 256)
    for count in range(5, 257):
        assert count <= policy.select_batch_size(count) < 1.5 * count
    assert policy.select_batch_size(11) == 12
    assert ShapePolicy(get_model_runner(lm), 7).select_batch_size(100) == 6


@pytest.mark.parametrize(
    ("sample_count", "prompt_length", "expected"),
    [(1, 31, [64]), (1, 130, [64] * 3), (4, 70, [32] * 3), (1, 600, [128] * 5)],
)
def test_prefill_chunk_size_follows_the_capacity_on_a_cpu(
    lm, sample_count, prompt_length, expected, monkeypatch
):
    engine, chunk_sizes = kn.Engine(lm, max_prompt_length=600), []
    engine.runner.get_packed_weights()
    prefill_chunk = engine.runner._prefill_chunk

    def record_chunk_size(weights, cache, token_ids, starts):
        chunk_sizes.append(token_ids.shape[1])
        return prefill_chunk(weights, cache, token_ids, starts)

    monkeypatch.setattr(engine.runner, "_prefill_chunk", record_chunk_size)
    prompt = generate_token_ids(1, prompt_length)[0].tolist()
    settings = {"temperature": 0, "stop_token_ids": None, "num_samples": sample_count}
    token_ids = engine.generate([prompt], 3, **settings)[0]
    assert chunk_sizes == expected
    assert_greedy(lm, prompt, token_ids)


@pytest.mark.one_backend
def test_an_accelerator_prefills_long_prompts_in_large_chunks():
    lm = build_tiny_lm(trained=False, num_layers=1, sequence_length=2048)
    policy = ShapePolicy(get_model_runner(lm), 1)
    policy.is_on_cpu = False
    plans = [policy.plan_prefill(token_count, 2048) for token_count in (0, 30, 600, 1899)]
    assert plans == [[], [128], [512, 128], [512] * 4]
