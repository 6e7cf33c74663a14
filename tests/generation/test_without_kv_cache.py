"""Decoding a subclass that mixes positions outside `attend`, for which the KV cache is wrong."""

import keras_hub
import numpy as np
import pytest
from helpers import build_inputs, generate_token_ids, to_numpy
from keras import ops

import keras_nanochat as kn
from keras_nanochat.evaluation.likelihood import ScoringRequest, score_continuations

LENGTH = 24


class TokenShiftDecoder(kn.NanochatDecoder):
    def apply_mlp(self, inputs, linear):
        previous = ops.pad(inputs, [[0, 0], [1, 0], [0, 0]])[:, :-1]
        return super().apply_mlp(inputs + previous, linear)


class TokenShiftBackbone(kn.NanochatBackbone):
    decoder_cls = TokenShiftDecoder


@pytest.fixture(scope="module")
def lm():
    backbone = TokenShiftBackbone(500, 1, 2, 32, max_sequence_length=32, dtype="float32")
    assert not backbone.supports_kv_cache
    rng = np.random.default_rng(0)
    for weight in backbone.weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    return kn.NanochatCausalLM(backbone)


def compute_logits(lm, sequences):
    return to_numpy(lm(build_inputs([ids[:LENGTH] for ids in sequences])))


def test_greedy_tokens_equal_the_forward_passes(lm):
    """The second sequence goes on past the buffer of token ids, which has 256 slots."""
    prompts = [[1], generate_token_ids(1, 9)[0].tolist()]
    results = kn.Engine(lm).generate(prompts, [LENGTH, 260], temperature=0, stop_token_ids=None)
    sequences = [prompt + ids for prompt, ids in zip(prompts, results, strict=True)]
    expected = compute_logits(lm, sequences).argmax(-1).tolist()
    assert expected[0] == sequences[0][1:] and expected[1][8:] == sequences[1][9 : LENGTH + 1]
    assert to_numpy(lm(build_inputs([sequences[1][-257:-1]])))[0, -1].argmax() == sequences[1][-1]


def test_likelihoods_equal_the_forward_passes(lm):
    sequences = generate_token_ids(2, LENGTH).tolist()
    logits = compute_logits(lm, sequences)[0, 9:-1]
    losses = np.logaddexp.reduce(logits, axis=1) - logits[range(len(logits)), sequences[0][10:]]
    ((result,),) = score_continuations(lm, [[ScoringRequest(sequences[0], 10)]])
    assert result.loss == pytest.approx(losses.mean(), abs=1e-4)


def test_keras_hubs_loop_gives_the_engines_tokens(lm):
    batch = {"token_ids": generate_token_ids(2, 14), "padding_mask": np.arange(14) < [[3], [5]]}
    lm.compile(sampler="greedy")
    expected = lm.generate(batch, stop_token_ids=None)["token_ids"]
    lm.compile(sampler=keras_hub.samplers.BeamSampler(1))
    np.testing.assert_array_equal(lm.generate(batch, stop_token_ids=None)["token_ids"], expected)
