"""The server's scheduler, whose KV cache grows and shrinks between shapes that are precompiled."""

import numpy as np
import pytest
from helpers import build_tiny_lm, generate_token_ids, jax_only

import keras_nanochat as kn
from keras_nanochat.generation.scheduler import Scheduler
from keras_nanochat.generation.shape_policy import MAX_CAPACITY, ServingPolicy


@pytest.mark.verify
@pytest.mark.parametrize("has_mesh", [False, pytest.param(True, marks=jax_only)])
def test_random_arrivals_give_the_engines_tokens_without_compilation(has_mesh):
    if has_mesh:
        kn.distribute(layout="data")
    engine, rng = kn.Engine(build_tiny_lm(sequence_length=384)), np.random.default_rng(0)
    policy = ServingPolicy(engine.runner, 16 if has_mesh else 6)
    scheduler, shapes = Scheduler(policy), set()
    list(scheduler.warm_up(policy.list_shapes()))
    lengths = [(5, 90), (380, 20), (3, 40), (140, 30), (9, 400), (4, 20), (7, 9), (2, 200)] * 2
    prompts = [generate_token_ids(1, x[0], seed)[0].tolist() for seed, x in enumerate(lengths)]
    settings = {"max_new_tokens": [x[1] for x in lengths], "seed": 0, "stop_token_ids": None}
    pending, results = engine.create_sequences(prompts, **settings), [[] for _ in prompts]
    logprob_sequence = pending[10]
    logprob_sequence.logprob_records = []
    with kn.portability.no_recompiles(strict=True):
        while pending or scheduler.has_requests:
            while pending and rng.random() < 0.4:
                scheduler.add_request(pending.pop(0))
            old_capacity = scheduler.capacity if any(scheduler.slots) else None
            for token in scheduler.decode_tokens():
                results[token.row].append(token.id)
            shapes.add((old_capacity, scheduler.capacity))
    assert results == engine.generate(prompts, **settings)
    assert [record[0] for record in logprob_sequence.logprob_records] == results[10]
    assert any(old == MAX_CAPACITY > new for old, new in shapes) or has_mesh
    assert any(old and old < new for old, new in shapes) or has_mesh
