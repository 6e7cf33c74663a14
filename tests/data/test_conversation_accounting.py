"""A seeded property test: each record and token is trained on, counted, or named in an error."""

import collections
import json
import random

import numpy as np
import pytest

import keras_nanochat as kn
from keras_nanochat.commands.sft import SFTDataLoader
from keras_nanochat.config.commands.finetuning import SFTSettings
from keras_nanochat.data.conversations.dataset import ChatDataset

pytestmark = pytest.mark.one_backend
# With one token for each byte, a character identifies the kind of text that a token came from.
PROMPT, TARGET, MASKED_REPLY, TOOL_RESULT, SYSTEM, TOOLS = "12345^"
INVALID_LINES = (b'{"messages": [', b'{"text": "a"}', b"\xe9", b'[{"role": "user"}]', b"7")
EMPTY_LINES = (b"null", b"{}", b'{"messages": []}', b'{"prompt": "", "completion": null}')
SKIP_REASONS = ("labelled_false", "without_target", "prompt_too_long")


@pytest.fixture(scope="module")
def tokenizer():
    return kn.NanochatTokenizer([bytes([value]) for value in range(256)])


def generate_record(rng):
    """Returns a valid record, in a random format."""

    def generate_text(character):
        return character * rng.choice((1, 3, 10, 30, 200))

    if rng.random() < 0.2:
        return {"prompt": generate_text(PROMPT), "completion": generate_text(TARGET)}
    messages = []
    for index in range(rng.choice((1, 1, 2, 9))):
        if index or rng.random() < 0.9:
            messages.append({"role": "user", "content": generate_text(PROMPT)})
        if rng.random() < 0.2:
            messages.append({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]})
            messages.append({"role": "tool", "content": generate_text(TOOL_RESULT)})
        weight = int(rng.random() < 0.8)
        content = generate_text(TARGET if weight else MASKED_REPLY)
        messages.append({"role": "assistant", "content": content, "weight": weight})
    optional_fields = {
        "system": generate_text(SYSTEM),
        "tools": [{"name": generate_text(TOOLS)}],
        "label": False,
    }
    return {"messages": messages} | {k: v for k, v in optional_fields.items() if rng.random() < 0.2}


def count_target_tokens(record):
    """Counts a record's targets from its JSON: each reply's text, calls and end token."""
    if "completion" in record:
        return len(record["completion"]) + 1
    call_length = len('{"name": "f", "arguments": {}}') + 2
    replies = [m for m in record["messages"] if m["role"] == "assistant"]
    lengths = (
        m["weight"] * (len(m["content"]) + 1) if "content" in m else call_length for m in replies
    )
    return sum(lengths) * record.get("label", True)


@pytest.mark.parametrize("seed", range(12))
def test_every_record_and_token_is_accounted_for(tokenizer, tmp_path, seed):
    rng = random.Random(seed)
    length, records = rng.choice((24, 64, 256)), [generate_record(rng) for _ in range(60)]
    invalid_lines = rng.choices(INVALID_LINES, k=rng.randint(1, 4))
    empty_lines = rng.choices(EMPTY_LINES, k=rng.randint(1, 4))
    lines = [*(json.dumps(record).encode() for record in records), *invalid_lines, *empty_lines]
    lines[1:] = rng.sample(lines[1:], len(lines) - 1)
    (path := tmp_path / "chats.jsonl").write_bytes(b"\n".join(lines) + b"\n")

    def load_data(**flags):
        loader = SFTDataLoader(tokenizer, SFTSettings(model="", out="", **flags), length)
        return loader.load_data(path), loader.skipped.build_summary()

    first_invalid_line = 1 + min(map(lines.index, invalid_lines))
    with pytest.raises(ValueError, match=rf"chats.jsonl, line {first_invalid_line}\b.*--skip-inv"):
        load_data()
    data, summary = load_data(skip_invalid=True)
    assert summary == {"records_invalid": len(invalid_lines), "records_empty": len(empty_lines)}
    assert data.validation and len(data.training) + len(data.validation) == len(records)

    dataset = ChatDataset(load_data(skip_invalid=True, eval_every=-1)[0].training, length, 4, seed)
    counts = collections.Counter(dataset.counts)
    assert counts["conversations"] == len(records)
    assert counts["conversations_labelled_false"] == sum("label" in record for record in records)
    reason_counts = [counts[f"conversations_{reason}"] for reason in SKIP_REASONS]
    assert counts["conversations_left_out"] == sum(reason_counts)

    batches = [dataset.get_batch(step) for step in range(dataset.steps_per_epoch)]
    targets = np.concatenate([y[weights > 0] for _, y, weights in batches])
    assert len(targets) == counts["target_tokens"]
    assert len(targets) + counts["target_tokens_dropped"] == sum(map(count_target_tokens, records))
    assert not set(tokenizer.decode(targets.tolist())) & {*f"{PROMPT}{MASKED_REPLY}{TOOL_RESULT}"}

    # Splitting adds only BOS and the system text, so every other token is packed or dropped.
    packed_text = "".join(tokenizer.decode(y.ravel().tolist()) for _, y, _ in batches)
    source_text = json.dumps(records)
    missing_count = sum(
        source_text.replace('"weight": 1', "").count(character) - packed_text.count(character)
        for character in (PROMPT, TARGET, MASKED_REPLY, TOOL_RESULT)
    )
    assert 0 < missing_count <= counts["tokens_dropped"]
    kept_count = sum(len(ids) for ids, _ in dataset.conversations)
    first_batch_ids = np.column_stack([batches[0][0]["token_ids"][:, 0], batches[0][1]])
    first_batch_count = np.count_nonzero(first_batch_ids != tokenizer.start_token_id)
    segment_count = np.count_nonzero(
        (first_batch_ids[:, :-1] == tokenizer.start_token_id)
        & (first_batch_ids[:, 1:] != tokenizer.start_token_id)
    )
    assert dataset.count_unreached_tokens(1) == kept_count - first_batch_count - segment_count
    assert dataset.count_unreached_tokens(dataset.steps_per_epoch) == 0


@pytest.mark.parametrize("seed", range(6))
def test_packed_and_dropped_tokens_sum_to_all_tokens(tokenizer, seed):
    """Without system text, only BOS is repeated, so the sum is exact."""
    rng = random.Random(seed)
    records = [generate_record(rng) for _ in range(40)]
    records = [record for record in records if not record.keys() & {"system", "tools", "label"}]

    def count_tokens(length):
        loader = SFTDataLoader(tokenizer, SFTSettings(model="", out="", eval_every=-1), length)
        tokenized = loader.load_data(records).training
        dataset = ChatDataset(tokenized, length, 4, seed)
        repeated_count = sum(len(record.segments) - 1 for record in tokenized)
        packed_count = sum(len(ids) for ids, _ in dataset.conversations)
        return packed_count + dataset.counts["tokens_dropped"] - repeated_count

    assert count_tokens(48) == count_tokens(10_000)
