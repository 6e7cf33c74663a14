"""Messages in any accepted format, and upstream's chat template that renders them.

Training, `chat` and the server all use these rules. `exporters/chat_template.jinja` repeats them.
"""

import itertools
import json
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Maps each part type to its delimiter and its loss mask. Tool output is not a training target.
PART_FORMATS = {"text": (None, 1), "python": ("python", 1), "python_output": ("output", 0)}
SYSTEM_SEPARATOR = "\n\n"  # between adjacent system and user messages
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
PART_TYPES = (*TEXT_PART_TYPES, "reasoning", "tool_call", "python", "python_output")
READ_FIELDS = ("role", "from", "content", "value", "tool_calls", "weight", "loss_weight")
READ_REPLY_FIELDS = (*READ_FIELDS, "refusal", "function_call", "reasoning_content", "thinking")
REASONING_TEMPLATE = "<think>\n{}\n</think>\n\n"


class Part(NamedTuple):
    """A span of a turn. `type` is a key of `PART_FORMATS`, and `weight` scales its loss."""

    type: str
    text: str
    weight: float = 1


class Turn(NamedTuple):
    """A turn of the "user" or the "assistant". `end_weight` is that of a reply's end token."""

    role: str
    parts: Sequence[Part]
    end_weight: float = 1


def build_user_turn(text: str) -> Turn:
    """Returns a user turn, which has one text part."""
    return Turn("user", [Part("text", text)])


class Reply(str):
    """The text of a reply. In a later prompt, its `parts` preserve any tool calls.

    Args:
        text: The rendered text.
        parts: Dictionaries with a "type" (a key of `PART_FORMATS`) and a "text". Defaults to one
            text part.

    Example:
    ```python
    reply = kn.from_preset().chat("What is 2 + 3?", max_new_tokens=16)
    print(reply, reply.parts)
    ```
    """

    parts: list[dict[str, str]]

    def __new__(cls, text: str, parts: list[dict[str, str]] | None = None) -> "Reply":
        reply = super().__new__(cls, text)
        reply.parts = [{"type": "text", "text": text}] if parts is None else parts
        return reply


def render_turns(
    turns: Iterable[Turn], encode: Callable[[str], list[int]], to_id: Callable[[str], int]
) -> tuple[list[int], list[float]]:
    """Returns the token ids of BOS and `turns`, and the loss weight of each token."""
    ids, weights = [to_id("<|bos|>")], [0.0]

    def append_tokens(tokens: list[int], weight: float, delimiter: str | None = None) -> None:
        if delimiter:
            tokens = [to_id(f"<|{delimiter}_start|>"), *tokens, to_id(f"<|{delimiter}_end|>")]
        ids.extend(tokens)
        weights.extend([weight] * len(tokens))

    for role, parts, end_weight in turns:
        if role == "user":
            append_tokens(encode(parts[0].text), 0, "user")
            continue
        append_tokens([to_id("<|assistant_start|>")], 0)
        for part in parts:
            delimiter, is_target = PART_FORMATS[part.type]
            append_tokens(encode(part.text), is_target * part.weight, delimiter)
        append_tokens([to_id("<|assistant_end|>")], end_weight)
    return ids, weights


class Message(NamedTuple):
    """A validated message. `role` is a value of `ROLES`, and `weight` is None if it has none."""

    role: str
    parts: list[Part]
    weight: float | None
    unused_fields: Sequence[str] = ()

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)


def read_fields(mapping: Mapping) -> dict[str, object]:
    """Returns `mapping` with lowercase keys and Python values, and with None in place of NaN."""
    fields: dict[str, object] = {}
    for key, value in mapping.items():
        if not isinstance(value, str):
            value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            value = None if isinstance(value, float) and math.isnan(value) else value
        name = str(key).strip().lower()
        if fields.get(name) in (None, ""):
            fields[name] = value
        elif value not in (None, "", fields[name]):
            raise ValueError(f"Two fields are named {name!r}, apart from case and spaces.")
    return fields


def decode_json(value: object) -> object:
    """Returns the JSON value in the string `value`, or else `value` without its null fields."""
    if not isinstance(value, str):
        return _remove_null_fields(value)
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _remove_null_fields(value: object) -> object:
    """Arrow gives each object of a column the fields of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {k: _remove_null_fields(item) for k, item in value.items() if item is not None}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_remove_null_fields, value))
    return value


def format_value(value: object) -> str:
    """Returns a string unchanged, a date in ISO format, and any other value as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        raise ValueError("A field holds bytes. Decode them to text.")
    if isinstance(value, Mapping | list | tuple | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def parse_messages(messages: Sequence) -> list[Message]:
    """Validates `messages`. An error names the index of the invalid one."""
    parsed_messages = []
    for index, message in enumerate(messages):
        try:
            parsed_messages.append(_parse_message(message))
        except ValueError as error:
            raise ValueError(f"Message {index} is invalid. {error}") from None
    return parsed_messages


def parse_chat(conversation: Mapping | Sequence) -> list[Message]:
    """Validates `{"messages": [...]}` or a list of messages. Omits null system messages."""
    items = conversation.get("messages") if isinstance(conversation, Mapping) else conversation
    if isinstance(items, str) or not isinstance(items, Sequence):
        raise ValueError('A conversation must be a list of {"role": ..., "content": ...} messages.')
    messages = [m for m in parse_messages(items) if m.parts or m.role != "system"]
    if all(message.role == "system" for message in messages):
        raise ValueError("A conversation needs at least one message besides system messages.")
    return messages


def _parse_message(message: object) -> Message:
    match message:  # Nearly all messages have this form, and it is read several times faster.
        case {"role": "user" | "assistant" | "system" as name, "content": str(text), **rest} if (
            not rest and not isinstance(text, Reply)
        ):
            return Message(name, [Part("text", text)], None)
    if not isinstance(message, Mapping):
        raise ValueError(f'It is {message!r:.60}, expected {{"role": ..., "content": ...}}.')
    fields = {name: value for name, value in read_fields(message).items() if value is not None}
    role_name = str(fields.get("role", fields.get("from"))).strip().lower()
    if (role := ROLES.get(role_name)) is None:
        raise ValueError(f"Its role is {role_name!r}, expected one of {', '.join(ROLES)}.")
    content = fields.get("content", fields.get("value"))
    if content is None:
        parts = []
    elif role_name == "function_call":
        parts = _parse_tool_calls(content)
    elif role == "tool" and not _is_part_list(content):
        parts = [Part("text", format_value(content))]
    else:
        parts = list(_parse_content(content))
    if role == "assistant":
        if refusal := fields.get("refusal"):
            parts.append(Part("text", format_value(refusal)))
        parts += _parse_tool_calls(fields.get("tool_calls") or fields.get("function_call") or [])
        if reasoning := fields.get("reasoning_content") or fields.get("thinking"):
            parts.insert(0, Part("text", REASONING_TEMPLATE.format(reasoning)))
    elif fields.get("tool_calls") or any(part.type != "text" for part in parts):
        raise ValueError(f"Its role is {role_name!r}, but only the assistant can call tools.")
    if content is None and not parts and role != "system":
        raise ValueError("Its content is missing, null or NaN.")
    weight = fields.get("weight", fields.get("loss_weight"))
    read_names = READ_REPLY_FIELDS if role == "assistant" else READ_FIELDS
    unused_fields = [name for name in fields if name not in read_names]
    if weight is None:
        return Message(role, parts, None, unused_fields)
    if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        raise ValueError(f"Its weight is {weight!r}, expected a finite number of at least 0.")
    return Message(role, parts, float(weight), unused_fields)


def _is_part_list(content: object) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") in TEXT_PART_TYPES for part in content
    )


def _parse_content(content: object) -> Iterator[Part]:
    content = content.parts if isinstance(content, Reply) else content
    if not isinstance(content, list | tuple):
        yield Part("text", format_value(content))
        return
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part_type := part.get("type"), str):
            raise ValueError(f'Its content has the item {part!r:.60}, expected a "type" and text.')
        values = (part.get(key) for key in ("text", "value", part_type))
        value = next((value for value in values if value is not None), None)
        if part_type not in PART_TYPES:
            raise ValueError(
                f"It has a part of type {part_type!r}, but the model reads only text, in parts of "
                f"the types {', '.join(PART_TYPES)}."
            )
        if part_type == "tool_call" and value is not None:
            yield from _parse_tool_calls(value)
        elif not isinstance(value, str):
            raise ValueError(f'Its part of type {part_type!r} needs a string as its "text".')
        elif part_type == "reasoning":
            yield Part("text", REASONING_TEMPLATE.format(value))
        else:
            yield Part("text" if part_type in TEXT_PART_TYPES else part_type, value)


def _parse_tool_calls(value: object) -> list[Part]:
    """Returns a "python" part for each call, with its `name` and `arguments` as JSON."""
    calls, parts = decode_json(value), []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f'Its tool call {call!r:.60} must be JSON with a function\'s "name".')
        arguments = function.get("arguments", function.get("parameters", {}))
        arguments = decode_json(arguments) if isinstance(arguments, str) else arguments
        text = format_value({"name": function["name"], "arguments": arguments})
        parts.append(Part("python", text))
    return parts


def build_turns(messages: Sequence[Message]) -> list[Turn]:
    """Returns the turns of `messages`.

    Adjacent user and system messages form one user turn. Tool calls, their results and the text
    around them form one assistant turn, as a call to the calculator does.
    """
    turns: list[Turn] = []
    for is_prompt, group in itertools.groupby(messages, lambda m: m.role in ("system", "user")):
        if is_prompt:
            turns.append(build_user_turn(SYSTEM_SEPARATOR.join(m.text for m in group)))
            continue
        parts: list[Part] = []
        for index, message in enumerate(group):
            if message.role == "tool":
                new_parts, weight = [Part("python_output", message.text, 0)], 0.0
            else:
                weight = 1.0 if message.weight is None else message.weight
                new_parts = _merge_text_parts(message.parts, weight)
            uses_tool = any(part.type != "text" for part in (*parts[-1:], *new_parts))
            if index and uses_tool:
                turns.pop()
                parts += new_parts
            else:
                parts = new_parts
            turns.append(Turn("assistant", parts, weight))
    return turns


def _merge_text_parts(parts: Sequence[Part], weight: float) -> list[Part]:
    """Joins adjacent text parts, so that they get the tokens of one string."""
    merged_parts = []
    for part_type, group in itertools.groupby(parts, lambda part: part.type):
        texts = [part.text for part in group]
        for text in ["".join(texts)] if part_type == "text" else texts:
            merged_parts.append(Part(part_type, text, weight))
    return merged_parts
