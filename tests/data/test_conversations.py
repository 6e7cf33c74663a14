"""Reading and packing conversations."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import UPSTREAM_CHECKPOINT, generate_conversations, write_jsonl

import keras_nanochat as kn
from keras_nanochat.data.conversations.dataset import ChatDataset, tokenize_conversations
from keras_nanochat.data.conversations.records import (
    enumerate_conversations,
    find_conversation_splits,
    read_conversations,
)
from keras_nanochat.data.packing import pack_best_fit
from keras_nanochat.data.tasks.gsm8k import parse_tool_calls
from keras_nanochat.generation.chat import truncate_chat

pytestmark = pytest.mark.one_backend
CONVERSATIONS = generate_conversations(5)
LINES = [json.dumps({"messages": messages}, ensure_ascii=False) for messages in CONVERSATIONS]


@pytest.fixture(scope="module")
def tokenizer():
    return kn.NanochatTokenizer.from_preset(UPSTREAM_CHECKPOINT)


def read_token_ids(path, tokenizer):
    conversations = read_conversations(find_conversation_splits(path).train)
    return [c.segments[0].ids.tolist() for c in tokenize_conversations(conversations, tokenizer)]


def format_jsonl_lines(build_record):
    records = (build_record(q["content"], a["content"]) for q, a in CONVERSATIONS)
    return "\n".join(map(json.dumps, records)).encode()


FILE_CONTENTS = {
    "bom and crlf.JSONL": b"\xef\xbb\xbf" + "\r\n\r\n".join(LINES).encode(),
    "é.jsonl.gz": gzip.compress("\n".join(LINES).encode()),
    "array.json": json.dumps([json.loads(line) for line in LINES], indent=2).encode(),
    "bare array.json": json.dumps(CONVERSATIONS).encode(),
    "lines.json": "\n".join([*map(json.dumps, CONVERSATIONS), "null", '{"messages": []}']).encode(),
    "roles.jsonl": format_jsonl_lines(
        lambda q, a: [{"role": "User", "content": q, "x": 1}, {"role": "ASSISTANT", "content": a}]
    ),
    "sharegpt.jsonl": format_jsonl_lines(
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
    ),
    "alpaca.jsonl": format_jsonl_lines(lambda q, a: {"instruction": q, "input": "", "output": a}),
}


@pytest.mark.parametrize("name", [*FILE_CONTENTS, "shard.parquet"])
def test_file_formats_yield_same_token_ids(tmp_path, tokenizer, name):
    if name in FILE_CONTENTS:
        (tmp_path / name).write_bytes(FILE_CONTENTS[name])
    else:
        pq.write_table(pa.table({"messages": CONVERSATIONS}), tmp_path / name)
    (tmp_path / ".hidden.jsonl").write_text("{")
    (tmp_path / "README.md").write_text("About")
    expected = [tokenizer.render_conversation(messages)[0] for messages in CONVERSATIONS]
    assert read_token_ids(tmp_path, tokenizer) == expected


@pytest.mark.parametrize(
    ("invalid_line", "message"),
    [
        (LINES[1][:-3].encode(), "line 2, starts a record that is not valid JSON"),
        (b"[" * 10**5, "line 2, starts a record that is not valid JSON"),
        ("é".encode("latin-1"), "line 2, is not UTF-8"),
        (b'[{"role": "robot", "content": "a"}]', "line 2: Message 0 is invalid. Its role"),
        (b'{"text": "a"}', r"line 2: Its fields are \['text'\]. A conversation is a list"),
        (b'{"instruction": "a"}', "line 2: Its fields are .* and a reply field"),
    ],
    ids=range(6),
)
def test_invalid_record_error_includes_location(tmp_path, tokenizer, invalid_line, message):
    lines = [LINES[0].encode(), invalid_line, LINES[2].encode()]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    with pytest.raises(ValueError, match=f"a.jsonl, {message}"):
        read_token_ids(tmp_path, tokenizer)


def test_validation_file_is_excluded_from_training(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", CONVERSATIONS[:3])
    write_jsonl(tmp_path / "val.jsonl", CONVERSATIONS[3:])
    splits = find_conversation_splits(tmp_path)
    records = [[r for _, r in read_conversations(f)] for f in (splits.train, splits.validation)]
    assert records == [CONVERSATIONS[:3], CONVERSATIONS[3:]]


def test_best_fit_packs_each_item_once_with_little_padding():
    lengths = np.random.default_rng(0).integers(1, 101, 2000)
    sequences = pack_best_fit(lengths.tolist(), range(2000), 100)
    assert sorted(index for indices in sequences for index in indices) == list(range(2000))
    assert max(lengths[indices].sum() for indices in sequences) <= 100
    assert lengths.sum() > 95 * len(sequences)


def test_only_assistant_tokens_are_targets(tokenizer):
    turns = [
        {"role": "user", "content": "ask"},
        {"role": "assistant", "content": parse_tool_calls("a<<1+1=2>>b")},
    ]
    conversations = tokenize_conversations(enumerate_conversations([turns] * 3), tokenizer)
    dataset = ChatDataset(conversations, 40, 2, seed=0)
    _, targets, weights = dataset.get_batch(0)
    expected = "a<|python_start|>1+1<|python_end|>b<|assistant_end|>"
    assert dataset.steps_per_epoch == 1
    assert tokenizer.decode(targets[weights > 0].tolist()) == expected * 3


def test_epoch_contains_each_reply_once_and_overlong_conversations_are_counted(tokenizer, capsys):
    def build_exchange(question, reply):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]

    long_chat = [turn for _ in range(50_000) for turn in build_exchange("a", "b")]
    records = [*generate_conversations(50), build_exchange("word " * 99, "lost"), long_chat]
    conversations = tokenize_conversations(enumerate_conversations(records), tokenizer)
    dataset = ChatDataset(conversations, 48, 4, seed=0)
    stderr = capsys.readouterr().err
    assert "Of 52 conversations" in stderr and "conversations_truncated=1" in stderr
    assert dataset.counts["conversations_left_out"] == 1
    step_count = dataset.steps_per_epoch
    batches = [dataset.get_batch(step) for step in range(2 * step_count)]
    first, second = batches[:step_count], batches[step_count:]
    segments = [record.segments[0] for record in conversations]
    expected = sorted(np.concatenate([ids[:49][mask[:49]] for ids, mask in segments]))
    for epoch in (first, second):
        assert sorted(np.concatenate([y[w > 0] for _, y, w in epoch])) == expected
    assert not np.array_equal(first[0][1], second[0][1])


def test_long_conversation_is_truncated_for_training_and_chat(tokenizer):
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 50_000]
    conversations = tokenize_conversations([("here", turns)], tokenizer)
    assert ChatDataset(conversations, 32, 1, 0).counts["tokens_dropped"] == 3 * 100_000 - 32
    prompt, dropped_count = truncate_chat(turns[:-1], tokenizer, 32, 8)
    assert len(prompt) <= 24 and dropped_count > 0
