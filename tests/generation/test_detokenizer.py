"""Rendering tool calls as text, and restoring them from it."""

import pytest

import keras_nanochat as kn
from keras_nanochat.generation.detokenizer import Detokenizer, detokenize_reply, parse_reply

pytestmark = pytest.mark.one_backend
PARTS = [
    {"type": "text", "text": "So "},
    {"type": "python", "text": "347*12"},
    {"type": "python_output", "text": "4164"},
    {"type": "text", "text": "!"},
]


@pytest.fixture(scope="module")
def tokenizer():
    return kn.NanochatTokenizer.from_preset("nanochat_demo")


@pytest.fixture(scope="module")
def token_ids(tokenizer):
    """The reply of `PARTS`, with one token for each character."""
    fragments = "So ", "python_start", "347*12", "python_end", "output_start", "4164", "output_end"
    return [
        token_id
        for text in (*fragments, "!")
        for token_id in ([tokenizer.token_to_id(f"<|{text}|>")] if "_" in text else text.encode())
    ]


def test_truncated_reply_has_no_partial_result_and_no_closed_partial_call(tokenizer, token_ids):
    replies = [detokenize_reply(tokenizer, token_ids[:n]) for n in range(4, len(token_ids) + 1)]
    assert replies == [
        *(f"So <<{'347*12'[:length]}" for length in range(7)),
        "So <<347*12>>",
        *["So <<347*12="] * 5,
        "So <<347*12=4164>>",
        "So <<347*12=4164>>!",
    ]
    part_counts = [1] * 7 + [2] * 6 + [3, 4]
    assert [reply.parts for reply in replies] == [PARTS[:count] for count in part_counts]


def test_result_is_streamed_as_one_chunk(tokenizer, token_ids):
    chunks = filter(None, map(Detokenizer(tokenizer).add_token, token_ids))
    assert list(chunks)[-3:] == ["=", "4164>>", "!"]


def test_parse_reply_restores_only_calls_with_a_correct_result():
    assert parse_reply("So <<347*12=4164>>!").parts == PARTS
    for text in ("<<347*12=41>>", "cout <<x=1>> y", "<<347*12=", "<<" * 10**5 + "=1" * 10**5):
        assert parse_reply(text).parts == [{"type": "text", "text": text}]
