"""Reads each record, in any accepted format, as a `Conversation`, and counts what is not used."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_nanochat.data.discovery.data_files import CONVERSATIONS, scan_path
from keras_nanochat.data.discovery.resolve import DataSource, get_source_name, resolve_source
from keras_nanochat.data.discovery.splits import DataSplits, find_splits
from keras_nanochat.data.readers.json_reader import has_roles
from keras_nanochat.data.readers.records import LocatedRecord, read_records
from keras_nanochat.data.tasks import gsm8k
from keras_nanochat.tokenizer.messages import (
    SYSTEM_SEPARATOR,
    Message,
    Turn,
    build_turns,
    build_user_turn,
    decode_json,
    format_value,
    parse_messages,
    read_fields,
)
from keras_nanochat.utils.logging import logger

# In each group of field names, the first that has a value is read.
MESSAGE_FIELDS = ("messages", "conversations", "conversation", "chosen_messages")
PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input", "prompts")
REPLY_FIELDS = ("output", "response", "completion", "solution", "answer", "responses")
CONTEXT_FIELDS = ("input", "context")
LABEL_FIELDS = ("label", "kto_tag")
LABELS = dict.fromkeys(("true", "yes", "1", "1.0"), True)
LABELS |= dict.fromkeys(("false", "no", "0", "0.0"), False)
MEDIA_FIELDS = ("images", "videos", "audios")
TOOLS_TEMPLATE = "You can call these tools:\n{}"
MAX_LOGGED_ERRORS, MAX_LISTED_FIELDS = 5, 20


class Conversation(NamedTuple):
    """A validated conversation.

    Attributes:
        system: The system text that precedes the first turn, or None.
        tools: The text that defines the tools, or None.
        labels: The boolean `LABEL_FIELDS`. If one is false, nothing in the record is a target.
        ignored_weight_count: The number of positive weights on messages other than replies.
        unused_fields: The names of the fields that have a value and were not read. Those of
            messages start with "message.".
    """

    turns: Sequence[Turn]
    system: str | None = None
    tools: str | None = None
    labels: Mapping[str, bool] = {}
    ignored_weight_count: int = 0
    unused_fields: Sequence[str] = ()

    def add_system_text(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Returns `turns` with the system text and tools at the start of the first user turn."""
        if not (texts := [text for text in (self.system, self.tools) if text is not None]):
            return turns
        if turns and turns[0].role == "user":
            texts, turns = [*texts, turns[0].parts[0].text], turns[1:]
        return [build_user_turn(SYSTEM_SEPARATOR.join(texts)), *turns]


@dataclasses.dataclass
class SkippedRecords:
    """Counts empty records, invalid records and unused fields.

    Attributes:
        skip_invalid: Whether an invalid record is counted, or raises.
        unused_fields: For each field that was not read, the number of records that have it.
    """

    skip_invalid: bool = False
    empty_count: int = 0
    invalid_count: int = 0
    unused_fields: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add_invalid(self, error: ValueError) -> None:
        """Counts or raises `error`, which names the record's location."""
        if not self.skip_invalid:
            raise ValueError(f"{error} `sft` and `rl` skip it with --skip-invalid.") from None
        self.invalid_count += 1
        if self.invalid_count <= MAX_LOGGED_ERRORS:
            logger.warning(f"Skipped {error}")

    def parse_records(
        self, records: Iterable[LocatedRecord], parse: Callable[[object], object]
    ) -> Iterator[LocatedRecord]:
        """Applies `parse`, which returns None for an empty record and raises for an invalid one."""
        for location, record in records:
            try:
                if (result := parse(record)) is None:
                    self.empty_count += 1
                else:
                    yield location, result
            except (ValueError, RecursionError) as error:
                self.add_invalid(ValueError(f"{location}: {error}"))

    def build_summary(self, splits: DataSplits | None = None) -> dict[str, object]:
        """Returns these counts and those of the files, for a summary. Zeros are omitted."""
        entries = {
            **(splits.count_files() if splits else {}),
            "records_empty": self.empty_count,
            "records_invalid": self.invalid_count,
            "unused_fields": dict(self.unused_fields.most_common(MAX_LISTED_FIELDS)),
        }
        return {name: value for name, value in entries.items() if value}

    def log_summary(self) -> None:
        """Logs what was not used."""
        if self.empty_count:
            logger.warning(f"Skipped {self.empty_count:,} null or empty records.")
        if self.invalid_count:
            logger.warning(f"Skipped {self.invalid_count:,} invalid records.")
        if names := [name for name, _ in self.unused_fields.most_common(MAX_LISTED_FIELDS)]:
            logger.info(f"These fields are not used: {names}.")


def is_conversation(value: object) -> bool:
    """Returns whether `value` has the keys of a conversation, without validating its contents."""
    if not isinstance(value, Mapping):
        return isinstance(value, list) and has_roles(value)
    names = {str(key).strip().lower() for key in value}
    is_pair = not names.isdisjoint(PROMPT_FIELDS) and not names.isdisjoint(REPLY_FIELDS)
    return is_pair or not names.isdisjoint((*MESSAGE_FIELDS, "instruction", "chosen"))


def enumerate_conversations(conversations: Iterable) -> Iterator[LocatedRecord]:
    """Pairs each in-memory conversation with a location that contains its index."""
    return ((f"Conversation {n}", conversation) for n, conversation in enumerate(conversations))


def parse_conversations(
    records: Iterable[LocatedRecord], skipped: SkippedRecords
) -> Iterator[Conversation]:
    """Yields the conversations in `records`, and reports every other record to `skipped`."""
    boolean_fields: set[str] = set()
    for location, conversation in skipped.parse_records(records, parse_conversation):
        skipped.unused_fields.update(conversation.unused_fields)
        boolean_fields.update(conversation.labels)
        if names := boolean_fields & skipped.unused_fields.keys():
            raise ValueError(
                f"{location}: `{min(names)}` is true, false, 1 or 0 in only some records. Use only "
                "those values to select replies, or rename the field to train on every record."
            )
        yield conversation


def parse_conversation(record: object, requires_reply: bool = True) -> Conversation | None:
    """Returns the conversation in `record`, or None if it is empty. Raises `ValueError`."""
    if record is None or isinstance(record, list | tuple):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise ValueError(f"A conversation is a list of messages or an object, not {record!r:.60}.")
    all_fields = read_fields(record)
    # The functions below remove each field that they read.
    fields = {name: value for name, value in all_fields.items() if value not in (None, "", [])}
    if media_field := next((name for name in MEDIA_FIELDS if name in fields), None):
        raise ValueError(f"It has `{media_field}`, but the model reads only text.")
    has_prompt = not all_fields.keys().isdisjoint(PROMPT_FIELDS)
    has_reply = not all_fields.keys().isdisjoint((*MESSAGE_FIELDS, *REPLY_FIELDS, "chosen"))
    if requires_reply:
        is_valid = is_conversation(all_fields) and (has_reply or "instruction" not in fields)
    else:
        is_valid = is_conversation(all_fields) or has_prompt
    if fields and not is_valid:
        raise ValueError(
            f"Its fields are {list(all_fields)!s:.200}. A conversation is a list of messages, "
            f"alone or under `messages`, or has a prompt field ({', '.join(PROMPT_FIELDS)}) and "
            f"a reply field ({', '.join(REPLY_FIELDS)}, chosen)."
        )
    if not (messages := _pop_messages(fields)):
        return None
    system_messages = list(itertools.takewhile(lambda m: m.role == "system", messages))
    system_texts = [message.text for message in system_messages if message.parts]
    if (system := _pop_first(fields, ("system", "system_prompt"))) not in (None, *system_texts):
        system_texts.insert(0, format_value(system))
    tools = decode_json(_pop_first(fields, ("tools", "functions")))
    values = {name: str(fields.get(name)).strip().lower() for name in LABEL_FIELDS}
    labels = {name: LABELS[value] for name, value in values.items() if value in LABELS}
    message_fields = dict.fromkeys(f"message.{name}" for m in messages for name in m.unused_fields)
    return Conversation(
        turns=build_turns(messages[len(system_messages) :]),
        system=SYSTEM_SEPARATOR.join(system_texts) if system_texts else None,
        tools=TOOLS_TEMPLATE.format(format_value(tools)) if tools else None,
        labels=labels,
        ignored_weight_count=sum(bool(m.weight) for m in messages if m.role != "assistant"),
        unused_fields=[*(name for name in fields if name not in labels), *message_fields],
    )


def _pop_first(fields: dict[str, object], names: Sequence[str]) -> object:
    return next((fields.pop(name) for name in names if name in fields), None)


def _pop_messages(fields: dict[str, object]) -> list[Message]:
    """Returns the messages of a record, of which any `chosen` reply is the last."""
    prompt_names = (*MESSAGE_FIELDS, *PROMPT_FIELDS, *CONTEXT_FIELDS)
    if isinstance(fields.get("chosen"), str) and fields.keys().isdisjoint(prompt_names):
        raise ValueError(
            "It has a string in `chosen` and no prompt, so all of that would be one reply. Add "
            "`prompt`, or convert the transcript to a list of messages."
        )
    chosen = _parse_prompt_or_reply(fields.pop("chosen", None), "assistant")
    if any(message.role == "user" for message in chosen):  # It includes the prompt.
        return chosen
    if (message_list := _pop_first(fields, MESSAGE_FIELDS)) is not None:
        messages = parse_messages(_read_list(message_list, "messages"))
        if chosen and messages and messages[-1].role == "assistant":
            messages.pop()
        return messages + chosen
    exchanges = _read_list(fields.pop("history", []), "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in exchanges):
        raise ValueError("Each item of `history` must be a list of a prompt and a reply.")
    turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*exchanges))
    history = parse_messages([{"role": role, "content": content} for role, content in turns])
    prompt = _parse_prompt_or_reply(_pop_first(fields, PROMPT_FIELDS), "user")
    contexts = [format_value(fields.pop(name)) for name in CONTEXT_FIELDS if name in fields]
    prompt += [message for text in contexts for message in _parse_prompt_or_reply(text, "user")]
    if not chosen:
        reply = _pop_first(fields, REPLY_FIELDS)
        if isinstance(reply, str) and gsm8k.has_final_answer(reply):
            reply = gsm8k.parse_tool_calls(reply)
        chosen = _parse_prompt_or_reply(reply, "assistant")
    return history + prompt + chosen


def _parse_prompt_or_reply(value: object, role: str) -> list[Message]:
    """Returns the messages of a prompt or reply field: content, a message or a list of them."""
    if value is None:
        return []
    items = value if isinstance(value, list) else [value]
    return parse_messages(items if has_roles(items) else [{"role": role, "content": value}])


def _read_list(value: object, name: str) -> Sequence:
    """Returns the list in `value`. In a spreadsheet's cell, that is a JSON array."""
    items = decode_json(value) if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise ValueError(f"Its {name} must be a list or a JSON array, not {value!r:.60}.")
    return items


def find_conversation_splits(path: Path | None, validation_path: Path | None = None) -> DataSplits:
    """Assigns the files at `path` to splits. `path` is None for conversations in memory."""
    files, skipped = scan_path(validation_path, CONVERSATIONS) if validation_path else ([], {})
    if path is None:
        return DataSplits(validation=files, skipped=skipped)
    splits = find_splits(path, CONVERSATIONS, files)
    splits.check_training_files()
    return dataclasses.replace(splits, skipped={**splits.skipped, **skipped})


def read_conversations(
    files: Sequence[Path], skipped: SkippedRecords | None = None
) -> Iterator[LocatedRecord]:
    """Yields each record of `files` with its location. `skipped` receives unreadable lines."""
    for file in files:
        yield from read_records(file, skipped.add_invalid if skipped else None)


def check_conversations(data: DataSource, skip_invalid: bool = False) -> int:
    """Validates the conversations that `sft` would read, and returns the training split's count."""
    splits, skipped = find_conversation_splits(resolve_source(data)), SkippedRecords(skip_invalid)
    training_count, _ = (
        sum(1 for _ in parse_conversations(read_conversations(files, skipped), skipped))
        for files in (splits.train, splits.validation)
    )
    if not training_count:
        raise ValueError(f"{get_source_name(data)} has no conversations to train on.")
    return training_count
