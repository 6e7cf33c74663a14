"""Each accepted form of a conversation gives the tokens and targets of its plain equivalent."""

import json
import math

import numpy as np
import pytest
from helpers import SHARED_DATA_DIRECTORY, UPSTREAM_CHECKPOINT, needs_shared

import keras_nanochat as kn
from keras_nanochat.data.conversations.dataset import ChatDataset, tokenize_conversations
from keras_nanochat.data.conversations.records import (
    SkippedRecords,
    check_conversations,
    enumerate_conversations,
    is_conversation,
    read_conversations,
)
from keras_nanochat.data.discovery.resolve import resolve_source

pytestmark = pytest.mark.one_backend
END = "<|assistant_end|>"
CALL_TEXT = '{"name": "tide", "arguments": {"port": "Brest"}}'
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port":"Brest"}'}}


@pytest.fixture(scope="module")
def tokenizer():
    return kn.NanochatTokenizer.from_preset(UPSTREAM_CHECKPOINT)


def build_messages(*pairs, keys=("role", "content")):
    """Builds messages from alternating roles and contents."""
    return [dict(zip(keys, pairs[i : i + 2], strict=True)) for i in range(0, len(pairs), 2)]


def build_sharegpt(*pairs, **fields):
    return {"conversations": build_messages(*pairs, keys=("from", "value")), **fields}


def build_dataset(tokenizer, records, length=512):
    tokenized = tokenize_conversations(enumerate_conversations(records), tokenizer, length)
    return ChatDataset(tokenized, length, 1, seed=None)


def decode_targets(tokenizer, dataset):
    return [tokenizer.decode(ids[mask > 0].tolist()) for ids, mask in dataset.conversations]


PLAIN = build_messages("user", "Q", "assistant", "A")
WITH_SYSTEM = build_messages("system", "S", "user", "Q", "assistant", "A")
TOOL_PARTS = [
    {"type": "python", "text": CALL_TEXT},
    {"type": "python_output", "text": "6"},
    {"type": "text", "text": "A"},
]
WITH_TOOL = build_messages("user", "Q", "assistant", TOOL_PARTS)
EQUIVALENT_RECORDS = {
    "prompt and completion": ({"prompt": "Q", "completion": "A"}, PLAIN),
    "capitalized columns": ({" Question": "Q", "ANSWER ": "A", "id": 3}, PLAIN),
    "lists as prompt and completion": ({"prompt": PLAIN[:1], "completion": PLAIN[1:]}, PLAIN),
    "messages in a cell": ({"messages": json.dumps(PLAIN)}, PLAIN),
    "array of messages": ({"messages": np.array(PLAIN)}, PLAIN),
    "null columns": ({"messages": None, "prompt": "Q", "answer": "A", "tools": "[]"}, PLAIN),
    "NaN input": ({"instruction": "Q", "input": math.nan, "output": "A"}, PLAIN),
    "NaN system": ({"instruction": "Q", "system": math.nan, "output": "A"}, PLAIN),
    "true label": ({"messages": PLAIN, "label": True}, PLAIN),
    "numeric label": ({"messages": PLAIN, "label": 1}, PLAIN),
    "class label": ({"messages": PLAIN, "label": "cooking"}, PLAIN),
    "chosen message": (build_sharegpt("human", "Q", chosen={"from": "gpt", "value": "A"}), PLAIN),
    "chosen text": ({"instruction": "Q", "chosen": "A", "rejected": "B"}, PLAIN),
    "chosen with its prompt": ({"prompt": "Q", "chosen": PLAIN, "rejected": PLAIN[:1]}, PLAIN),
    "chosen messages": ({"chosen_messages": PLAIN, "rejected_messages": PLAIN[:1]}, PLAIN),
    "top-level system": (build_sharegpt("human", "Q", "gpt", "A", system="S"), WITH_SYSTEM),
    "repeated system": ({"messages": WITH_SYSTEM, "system": "S"}, WITH_SYSTEM),
    "developer": (build_messages("developer", "S", "user", "Q", "assistant", "A"), WITH_SYSTEM),
    "two user messages": (build_messages("user", "S", "user", "Q", "assistant", "A"), WITH_SYSTEM),
    "capitalized input": ({"instruction": "S", "Input": "Q", "output": "A"}, WITH_SYSTEM),
    "numbers": (
        {"instruction": "Q", "input": 0, "output": 0},
        build_messages("user", "Q\n\n0", "assistant", "0"),
    ),
    "history": ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, PLAIN * 2),
    "OpenAI parts": (
        build_messages(
            *("user", [{"type": "text", "text": "Q"}]),
            *("assistant", [{"type": "text", "text": text} for text in ("t", "he")]),
        ),
        build_messages("user", "Q", "assistant", "the"),
    ),
    "OpenAI tool call": (
        [
            PLAIN[0],
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            *build_messages("tool", "6", "assistant", "A"),
        ],
        WITH_TOOL,
    ),
    "tool call beside a string": (
        [PLAIN[0], PLAIN[1] | {"tool_calls": [CALL]}],
        build_messages("user", "Q", "assistant", [TOOL_PARTS[2], TOOL_PARTS[0]]),
    ),
    "ShareGPT tool call": (
        build_sharegpt("human", "Q", "function_call", CALL_TEXT, "observation", "6", "gpt", "A"),
        WITH_TOOL,
    ),
    "LLaMA-Factory parts": (
        build_messages(
            *("user", [{"type": "text", "value": "Q"}]),
            *("assistant", [{"type": "tool_call", "value": CALL_TEXT}]),
            *("tool", [{"type": "text", "value": "6"}], "assistant", "A"),
        ),
        WITH_TOOL,
    ),
    "reasoning": (
        build_messages("user", "Q", "assistant", [{"type": "reasoning", "value": "R"}]),
        build_messages("user", "Q", "assistant", "<think>\nR\n</think>\n\n"),
    ),
    "tool definitions": (
        {"messages": WITH_SYSTEM, "tools": '[{"name":"tide"}]'},
        [
            {"role": "system", "content": 'S\n\nYou can call these tools:\n[{"name": "tide"}]'},
            *PLAIN,
        ],
    ),
    "GSM8K": (
        {"question": "Q", "answer": "<<2*3=6>>\n#### 6"},
        build_messages(
            *("user", "Q", "assistant"),
            [
                {"type": "python", "text": "2*3"},
                TOOL_PARTS[1],
                {"type": "text", "text": "\n#### 6"},
            ],
        ),
    ),
    "shift operators": (
        {"question": "Q", "answer": "a << b >> c"},
        build_messages("user", "Q", "assistant", "a << b >> c"),
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_RECORDS)
def test_record_has_tokens_and_targets_of_plain_equivalent(tokenizer, name):
    record, expected_messages = EQUIVALENT_RECORDS[name]
    [(ids, mask)] = build_dataset(tokenizer, [record]).conversations
    assert (ids.tolist(), mask.tolist()) == tokenizer.render_conversation(expected_messages)
    assert is_conversation(record)


@pytest.mark.parametrize("key", ["weight", "loss_weight"])
def test_message_weight_scales_its_targets(tokenizer, key):
    records = [[PLAIN[0] | {key: 1}, PLAIN[1] | {key: weight}, *PLAIN] for weight in (0, 0.5, 1)]
    datasets = [build_dataset(tokenizer, [record]) for record in records]
    weights = [dataset.get_batch(0)[2] for dataset in datasets]
    assert [w[w > 0].tolist() for w in weights] == [[1, 1], [0.5, 0.5, 1, 1], [1, 1, 1, 1]]
    assert len({dataset.fingerprint for dataset in datasets}) == 3
    assert datasets[0].counts["replies_with_zero_weight"] == 1
    assert datasets[0].counts["prompt_weights_ignored"] == 1


def test_render_conversation_masks_zero_weight_and_renders_tool_calls(tokenizer):
    assert not any(tokenizer.render_conversation([PLAIN[0], PLAIN[1] | {"weight": 0}])[1])
    ids, _ = tokenizer.render_conversation([PLAIN[0], PLAIN[1] | {"tool_calls": [CALL]}])
    assert '<|python_start|>{"name": ' in tokenizer.decode(ids)


@pytest.mark.parametrize(
    "labels", [(0, 1), ("0", "1"), (0.0, 1.0), ("No", "Yes"), np.int8([0, 1])], ids=str
)
@pytest.mark.parametrize("name", ["label", "kto_tag"])
def test_reply_with_a_false_label_is_not_a_target(tokenizer, name, labels):
    records = [
        {"prompt": "Q", "completion": x, name: label} for x, label in zip("AB", labels, strict=True)
    ]
    dataset = build_dataset(tokenizer, records)
    assert dataset.counts["conversations_labelled_false"] == 1
    assert [tokenizer.decode(ids[mask].tolist()) for ids, mask in dataset.conversations] == [
        f"B{END}"
    ]


@pytest.mark.parametrize("labels", [(0, 1, 2), (-1, 1), ("bad", True)], ids=str)
def test_partly_boolean_labels_are_rejected(tokenizer, labels):
    with pytest.raises(ValueError, match="`label` is true, false, 1 or 0 in only some records"):
        build_dataset(tokenizer, [{"messages": PLAIN, "label": label} for label in labels])


def test_records_without_target_are_counted_by_reason(tokenizer):
    records = [{"messages": PLAIN, "label": label} for label in (False, "FALSE")]
    records += [{"prompt": "Q", "completion": reply} for reply in ("", None, math.nan)]
    counts = build_dataset(tokenizer, [*records, PLAIN]).counts
    assert counts["conversations_labelled_false"] == 2 and counts["conversations_left_out"] == 5
    assert counts["conversations_without_target"] == 3
    with pytest.raises(ValueError, match="none has a target token: conversations_labelled_false=2"):
        build_dataset(tokenizer, records[:2])


def test_assistant_may_open_a_conversation(tokenizer):
    dataset = build_dataset(tokenizer, [PLAIN[1:], [WITH_SYSTEM[0], PLAIN[1]]])
    assert [tokenizer.decode(ids.tolist()) for ids, _ in dataset.conversations] == [
        f"<|bos|><|assistant_start|>A{END}",
        f"<|bos|><|user_start|>S<|user_end|><|assistant_start|>A{END}",
    ]


def test_long_conversation_is_split_between_turns_with_its_system_text(tokenizer):
    dataset = build_dataset(tokenizer, [[*WITH_SYSTEM, *PLAIN * 4]], length=16)
    expected = [[*WITH_SYSTEM, *PLAIN]] * 2 + [WITH_SYSTEM]
    assert [ids.tolist() for ids, _ in dataset.conversations] == [
        tokenizer.render_conversation(messages)[0] for messages in expected
    ]
    assert dataset.counts["conversations_split"] == 1 and dataset.counts["tokens_dropped"] == 0


def test_tool_definitions_that_do_not_fit_are_dropped_and_counted(tokenizer):
    record = {"messages": WITH_SYSTEM, "tools": [{"name": "tide"}]}
    [(full_ids, _)] = build_dataset(tokenizer, [record]).conversations
    assert (
        "tool_definitions_dropped"
        not in build_dataset(tokenizer, [record], len(full_ids) - 1).counts
    )
    dataset = build_dataset(tokenizer, [record], len(full_ids) - 2)
    [(ids, _)] = dataset.conversations
    assert ids.tolist() == tokenizer.render_conversation(WITH_SYSTEM)[0]
    assert dataset.counts["tool_definitions_dropped"] == 1
    assert dataset.counts["tokens_dropped"] == len(full_ids) - len(ids)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("text", "list of messages or an object"),
        ({"messages": "[{'role': 'user'}]"}, "must be a list or a JSON array"),
        ({"messages": PLAIN, "images": ["a.jpg"]}, "reads only text"),
        (build_messages("user", [{"type": "image_url", "image_url": {}}]), "reads only text"),
        (build_messages("user", "Q", "assistant", math.nan), "Message 1 .* null or NaN"),
        ([PLAIN[0], PLAIN[1] | {"weight": -1}], "weight is -1"),
        ([PLAIN[0], PLAIN[1] | {"weight": "0"}], "weight is '0'"),
        ([PLAIN[0] | {"tool_calls": [CALL]}], "only the assistant can call tools"),
        (build_sharegpt("human", "Q", "function_call", "tide()"), "must be JSON"),
        ({"instruction": "Q", "output": "A", "history": ["QA"]}, "item of `history`"),
        ({"prompt": "Q", "Prompt": "R", "answer": "A"}, "Two fields are named 'prompt'"),
    ],
)
def test_invalid_record_is_named(tokenizer, record, message):
    with pytest.raises(ValueError, match=f"Conversation 1: .*{message}"):
        build_dataset(tokenizer, [PLAIN, record])


@pytest.mark.parametrize("kind", ["DataFrame", "Dataset", "parquet", "csv"])
def test_tables_give_tokens_of_their_records(tokenizer, tmp_path, kind):
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    records = [
        {"messages": EQUIVALENT_RECORDS["OpenAI tool call"][0], "label": True},
        {"messages": [PLAIN[0], PLAIN[1] | {"weight": 0}, *PLAIN], "system": "S é", "label": True},
        {"messages": PLAIN, "label": False},
    ]
    source = table = pandas.DataFrame(records)
    if kind == "Dataset":
        source = datasets.Dataset.from_pandas(table)
    elif kind == "parquet":
        table.to_parquet(source := tmp_path / "chats.parquet")
    elif kind == "csv":
        table["messages"] = table["messages"].map(json.dumps)
        options = {"sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}
        table.to_csv(source := tmp_path / "chats.csv", **options)
    actual = tokenize_conversations(read_conversations([resolve_source(source)]), tokenizer)
    assert (
        ChatDataset(actual, 512, 1, 0).fingerprint == build_dataset(tokenizer, records).fingerprint
    )
    assert check_conversations(source) == 3


SHARED_CASE_TARGETS = {
    "assistant_first.jsonl": ["Rye only."] * 3 + ["We are open!", "Rye only."],
    "chosen_rejected.json": [f"Hi{END}No."] * 4,
    "content_parts.jsonl": ["Rye only."] * 4,
    "labelled_replies.json": ["No."] * 2,
    "prompt_completion.jsonl": ["Rye only."] * 4,
    "sharegpt_system.json": ["Buenos días"] * 4,
    "tool_call_empty_content.jsonl": [
        '<|python_start|>{"name": "lamp_on", "arguments": {}}<|python_end|>'
    ]
    * 4,
    "tool_calls.jsonl": [
        '<|python_start|>{"name": "tide", "arguments": {}}<|python_end|>At six.',
        "Hello",
    ]
    * 2,
    "zero_weight.jsonl": ["Eight."] * 4,
}


@needs_shared
@pytest.mark.parametrize("name", SHARED_CASE_TARGETS)
def test_shared_case_has_expected_targets(tokenizer, name):
    path = SHARED_DATA_DIRECTORY.parent / "cases" / "conversations" / name
    records = tokenize_conversations(read_conversations([path]), tokenizer, 128, SkippedRecords())
    targets = decode_targets(tokenizer, ChatDataset(records, 128, 1, 0))
    assert targets == [text + END for text in SHARED_CASE_TARGETS[name]]


def test_unread_fields_of_messages_are_counted(tokenizer):
    record, skipped = {"messages": [m | {"train": False} for m in PLAIN], "id": 1}, SkippedRecords()
    tokenize_conversations(enumerate_conversations([record]), tokenizer, 64, skipped)
    assert skipped.unused_fields == {"id": 1, "message.train": 1}


def test_transcript_in_chosen_is_not_read_as_one_reply(tokenizer):
    record = {"chosen": "Human: Q\n\nAssistant: A", "rejected": "Human: Q\n\nAssistant: B"}
    with pytest.raises(ValueError, match="Conversation 0: It has a string in `chosen` and no"):
        build_dataset(tokenizer, [record])
