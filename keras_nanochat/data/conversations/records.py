"""Converts a record in any accepted format to one `Conversation`, and counts what is not used."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from keras_nanochat.data.discovery.splits import DataSplits
from keras_nanochat.data.readers.json_reader import has_roles
from keras_nanochat.data.readers.records import LocatedRecord
from keras_nanochat.data.tasks import gsm8k
from keras_nanochat.tokenizer.chat_template import SYSTEM_SEPARATOR, Turn, build_user_turn
from keras_nanochat.tokenizer.messages import (
    Message,
    build_turns,
    decode_json,
    format_value,
    parse_messages,
    read_fields,
)
from keras_nanochat.utils.logging import logger

# In each group of field names, the first that has a value is read.
MESSAGE_FIELDS = ("messages", "conversations", "conversation", "chosen_messages")
PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input")
REPLY_FIELDS = ("output", "response", "completion", "solution", "answer")
CONTEXT_FIELDS = ("input", "context")
MEDIA_FIELDS = ("images", "videos", "audios")
TOOLS_TEMPLATE = "You can call these tools:\n{}"
MAX_LOGGED_ERRORS, MAX_LISTED_FIELDS = 5, 20


class Conversation(NamedTuple):
    """A validated conversation.

    Attributes:
        system: The system text that precedes the first turn, or None.
        tools: The text that defines the tools, or None.
        is_rejected: Whether the record has `"label": false`, so that nothing in it is a target.
        ignored_weight_count: The number of positive weights on messages other than replies.
        unused_fields: The names of the fields that have a value and were not read. Those of
            messages start with "message.".
    """

    turns: Sequence[Turn]
    system: str | None = None
    tools: str | None = None
    is_rejected: bool = False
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
        skip_invalid: Whether an invalid record is counted, or raises. None where the caller has no
            such option, so that the error does not suggest it.
        unused_fields: For each field that was not read, the number of records that have it.
    """

    skip_invalid: bool | None = None
    empty_count: int = 0
    invalid_count: int = 0
    unused_fields: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add_invalid(self, error: ValueError) -> None:
        """Counts or raises `error`, which names the record's location."""
        if not self.skip_invalid:
            hint = "" if self.skip_invalid is None else " --skip-invalid skips such records."
            raise ValueError(f"{error}{hint}") from None
        self.invalid_count += 1
        if self.invalid_count <= MAX_LOGGED_ERRORS:
            logger.warning(f"Skipped {error}")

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
    for location, record in records:
        try:
            conversation = parse_conversation(record)
        except (ValueError, RecursionError) as error:
            skipped.add_invalid(ValueError(f"{location}: {error}"))
            continue
        if conversation is None:
            skipped.empty_count += 1
        else:
            skipped.unused_fields.update(conversation.unused_fields)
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
    has_prompt_field = any(name in all_fields for name in PROMPT_FIELDS)
    if fields and not is_conversation(all_fields) and (requires_reply or not has_prompt_field):
        raise _make_format_error(all_fields)
    if requires_reply and "instruction" in fields and not _has_reply_field(all_fields):
        raise _make_format_error(all_fields)
    if not (messages := _pop_messages(fields)):
        return None
    system_messages = list(itertools.takewhile(lambda m: m.role == "system", messages))
    system_texts = [message.text for message in system_messages if message.parts]
    if (system := _pop_first(fields, ("system", "system_prompt"))) not in (None, *system_texts):
        system_texts.insert(0, format_value(system))
    tools = decode_json(_pop_first(fields, ("tools", "functions")))
    labels = [str(fields.get(name)).strip().lower() for name in ("label", "kto_tag")]
    for name, label in zip(("label", "kto_tag"), labels, strict=True):
        if label in ("true", "false"):
            del fields[name]
    message_fields = dict.fromkeys(f"message.{name}" for m in messages for name in m.unused_fields)
    return Conversation(
        turns=build_turns(messages[len(system_messages) :]),
        system=SYSTEM_SEPARATOR.join(system_texts) if system_texts else None,
        tools=TOOLS_TEMPLATE.format(format_value(tools)) if tools else None,
        is_rejected="false" in labels,
        ignored_weight_count=sum(bool(m.weight) for m in messages if m.role != "assistant"),
        unused_fields=[*fields, *message_fields],
    )


def _has_reply_field(fields: Mapping[str, object]) -> bool:
    return any(name in fields for name in (*MESSAGE_FIELDS, *REPLY_FIELDS, "chosen"))


def _make_format_error(fields: Mapping[str, object]) -> ValueError:
    return ValueError(
        f"Its fields are {list(fields)!s:.200}. A conversation is a list of messages, alone or "
        f"under `messages` or `conversations`, or has a prompt field ({', '.join(PROMPT_FIELDS)}) "
        f"and a reply field ({', '.join(REPLY_FIELDS)}, chosen)."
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
