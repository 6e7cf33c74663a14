"""Reusing the KV cache between the turns of a conversation."""

import numpy as np
import pytest
from helpers import build_inputs, build_tiny_lm, generate_token_ids, to_numpy

import keras_nanochat as kn
from keras_nanochat.generation import prefill, sampling
from keras_nanochat.generation.model_runner import get_model_runner
from keras_nanochat.generation.scheduler import Scheduler
from keras_nanochat.generation.shape_policy import ShapePolicy

CONTEXT_LENGTH = 640  # The first layer has a window of 8, and a ring buffer of 256 slots.


@pytest.fixture(scope="module")
def lm():
    lm = build_tiny_lm(sequence_length=CONTEXT_LENGTH)
    lm.is_chat_model = True
    return lm


@pytest.fixture
def prefill_starts(lm, monkeypatch):
    """Empties the prefix cache, and records the position at which each prefill starts."""
    runner, starts = get_model_runner(lm), []
    runner.release_weights()
    write = runner.prefill_chunks
    monkeypatch.setattr(runner, "prefill_chunks", lambda *x: starts.append(x[4]) or write(*x))
    return starts


def generate_checked_ids(lm, prompt, token_count, is_on_cpu=True):
    """Decodes with reuse, and compares each token's log probability with a forward pass's."""
    settings = {"seed": 0, "stop_token_ids": None}
    (sequence,) = kn.Engine(lm, tools=False).create_sequences([prompt], token_count, **settings)
    sequence.logprob_records = []
    policy = ShapePolicy(get_model_runner(lm), 1, reuses_prefixes=True)
    policy.is_on_cpu = is_on_cpu
    scheduler = Scheduler(policy)
    scheduler.add_request(sequence)
    while scheduler.has_requests:
        scheduler.decode_tokens()
    ids = sequence.token_ids
    logits = to_numpy(lm(build_inputs([ids + [0] * (CONTEXT_LENGTH - len(ids))])))[0]
    log_probabilities = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    expected = log_probabilities[range(len(prompt) - 1, len(ids) - 1), ids[len(prompt) :]]
    actual = [sampling.parse_record(record, 0)[0][1] for record in sequence.logprob_records]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
    return ids


@pytest.mark.parametrize("is_on_cpu", [True, False])
def test_continued_and_edited_conversations_match_the_forward_pass(lm, prefill_starts, is_on_cpu):
    def continue_with(ids, new_count, token_count):
        new_ids = generate_token_ids(1, new_count, seed=len(prefill_starts))[0].tolist()
        return generate_checked_ids(lm, ids + new_ids, token_count, is_on_cpu)

    first = continue_with([], 50, 20)
    second = continue_with(first, 30, 380)  # The ring buffer wraps.
    continue_with(second, 5, 3)
    continue_with(second[:400], 5, 3)  # an edit that the ring buffer still covers
    continue_with(second[:110], 5, 3)  # a re-tokenized reply: only its prompt's entry serves
    third = continue_with(second[:20], 380, 3)
    continue_with(third[:100], 5, 3)  # an edit that the ring buffer has overwritten
    assert prefill_starts == [0, 69, 479, 400, 99, 0, 0]


def test_padding_after_a_prefix_never_wraps_past_the_capacity(lm, prefill_starts):
    first = generate_checked_ids(lm, generate_token_ids(1, 480)[0].tolist(), 10)
    generate_checked_ids(lm, [*first, 1, 2, 3], 10)
    assert prefill_starts == [0, 489]


def test_chat_reuses_history_until_the_weights_change(lm, prefill_starts):
    turns, settings = (
        [{"role": "user", "content": "The cat " * 20}],
        {"max_new_tokens": 6, "seed": 1},
    )
    prompt_length = len(lm.tokenizer.render_for_completion(turns))
    turns += [{"role": "assistant", "content": lm.chat(turns, **settings)}, turns[0]]
    reply = lm.chat(turns, **settings)
    scalar = lm.backbone.exit.backout_lambda
    scalar.assign(to_numpy(scalar))
    assert lm.chat(turns, **settings) == reply
    assert prefill_starts[0] == prefill_starts[2] == 0 and prefill_starts[1] >= prompt_length


def test_a_prefix_with_a_later_nan_is_not_reused(lm, prefill_starts):
    ids = generate_checked_ids(lm, generate_token_ids(1, 100)[0].tolist(), 2)
    for entry in get_model_runner(lm).prefixes:
        entry.cache[-1] = entry.cache[-1] * np.nan
    generate_checked_ids(lm, ids[:50], 2)
    assert prefill_starts == [0, 0]


@pytest.mark.one_backend
def test_the_oldest_prefixes_are_dropped_at_each_limit(lm, prefill_starts, monkeypatch):
    runner, count = get_model_runner(lm), prefill.MAX_PREFIX_COUNT + 1
    prefiller, cache = prefill.Prefiller(ShapePolicy(runner, 1)), runner.allocate_cache(1, 512)
    for index in range(count):
        prefiller.add_prefix([index], cache, 0)
    assert [prefix.token_ids[0] for prefix in runner.prefixes] == [*range(1, count)]
    monkeypatch.setattr(prefill, "MAX_CPU_BYTES", 2.5 * sum(array.nbytes for array in cache))
    prefiller.add_prefix([0], cache, 0)
    assert [prefix.token_ids[0] for prefix in runner.prefixes] == [count - 1, 0]
