import grain
import numpy as np
import pytest
from helpers import (
    SHARED_DATA_DIRECTORY,
    UPSTREAM_CHECKPOINT,
    generate_stories,
    needs_shared,
    read_jsonl,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat.tokenizer.tokenizer import SPLIT_PATTERN

RECORDS = read_jsonl(UPSTREAM_CHECKPOINT / "texts.jsonl")
TEXTS, IDS = [record["text"] for record in RECORDS], [record["ids"] for record in RECORDS]


@pytest.fixture(scope="module")
def tokenizer():
    return kn.NanochatTokenizer.from_preset(UPSTREAM_CHECKPOINT)


def test_same_ids_in_python_and_grain(tokenizer):
    assert tokenizer(TEXTS) == tokenizer(np.array(TEXTS)) == IDS
    source = grain.MapDataset.source(TEXTS)
    assert list(source.map(tokenizer)) == IDS
    assert [ids for batch in source.batch(4).map(tokenizer) for ids in batch] == IDS


def test_same_ids_in_tf_data(tokenizer):
    tf = pytest.importorskip("tensorflow")
    source = tf.data.Dataset.from_tensor_slices(TEXTS)
    assert [ids.numpy().tolist() for ids in source.map(tokenizer)] == IDS
    batches = source.batch(4).map(tokenizer)
    assert [ids for batch in batches for ids in batch.to_list()] == IDS
    decoded = batches.map(tokenizer.detokenize).unbatch()
    assert [text.numpy().decode() for text in decoded] == TEXTS
    preprocessor = kn.NanochatCausalLMPreprocessor(tokenizer, 40)
    in_graph = next(iter(source.batch(9).map(preprocessor)))
    np.testing.assert_array_equal(in_graph[1], to_numpy(preprocessor(TEXTS)[1]))


def test_trained_tokenizer_has_upstream_layout_and_is_stored_as_text(tokenizer, tmp_path):
    trained = kn.NanochatTokenizer.train(generate_stories(50), 290)
    assert trained.vocabulary_size() == 290
    assert trained.special_tokens == tokenizer.special_tokens
    assert trained.special_token_ids == list(range(281, 290))
    assert tokenizer.split_pattern == SPLIT_PATTERN
    assert len(trained("Tom found a ball.")) < 12
    trained.save_to_preset(tmp_path)
    assert {p.suffix for p in tmp_path.rglob("*.*")} == {".json", ".tiktoken"}
    assert kn.NanochatTokenizer.from_preset(tmp_path)(TEXTS) == trained(TEXTS)


def test_tokens_and_ids_round_trip(tokenizer):
    assert [tokenizer.token_to_id(t) for t in tokenizer.get_vocabulary()] == list(range(500))
    with pytest.raises(ValueError, match="id 500 is out of range"):
        tokenizer.detokenize([1, 500])


def test_preprocessor_starts_and_pads_with_bos(tokenizer):
    preprocessor = kn.NanochatCausalLMPreprocessor(tokenizer, 4)
    inputs, targets, weights = preprocessor(["Hi"])
    assert to_numpy(inputs["token_ids"]).tolist() == [[491, 72, 105, 491]]
    assert to_numpy(targets).tolist() == [[72, 105, 491, 491]]
    assert to_numpy(weights).tolist() == [[1, 1, 0, 0]]
    with pytest.warns(UserWarning, match="was truncated"):
        preprocessor(["Hi there, everyone"])


def test_render_for_completion_drops_final_reply(tokenizer):
    question = [{"role": "user", "content": "Hi"}]
    answered = [*question, {"role": "assistant", "content": "Hello"}]
    for messages in (question, answered):
        assert tokenizer.render_for_completion(messages) == [491, 492, 72, 105, 493, 494]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ([{"role": "narrator", "content": "x"}], "Message 0 is invalid. Its role is 'narrator'"),
        ([{"role": "user", "content": None}], "content is missing"),
        ([{"role": "user", "content": ""}, {"role": "assistant", "content": [{}]}], "Message 1"),
    ],
)
def test_invalid_conversations_are_rejected(tokenizer, messages, message):
    with pytest.raises(ValueError, match=message):
        tokenizer.render_conversation(messages)


@needs_shared
def test_real_tokenizers_of_forks_round_trip():
    paths = sorted(SHARED_DATA_DIRECTORY.glob("upstream/*/tokenizer.pkl"))
    assert len(paths) == 3
    for path in paths:
        tokenizer = kn.NanochatTokenizer.from_preset(path)
        assert tokenizer.detokenize(tokenizer(TEXTS)) == TEXTS
