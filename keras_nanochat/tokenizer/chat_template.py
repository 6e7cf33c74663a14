"""Upstream's chat template, which maps a conversation to token ids."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

# Maps each part type to its delimiter and its loss mask. Tool output is not a training target.
PART_TYPES = {"text": (None, 1), "python": ("python", 1), "python_output": ("output", 0)}
SYSTEM_SEPARATOR = "\n\n"  # between the system text and the user's first message


class Part(NamedTuple):
    """A span of a turn. `type` is a key of `PART_TYPES`, and `weight` scales its loss."""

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
        parts: Dictionaries with a "type" (a key of `PART_TYPES`) and a "text". Defaults to one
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


def apply_chat_template(
    conversation: Mapping | Sequence,
    encode: Callable[[str], list[int]],
    to_id: Callable[[str], int],
) -> tuple[list[int], list[int]]:
    """Returns the token ids and loss mask of `{"messages": [...]}` or a list of messages."""
    ids, weights = render_turns(_iterate_turns(conversation), encode, to_id)
    return ids, list(map(int, weights))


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
            delimiter, is_target = PART_TYPES[part.type]
            append_tokens(encode(part.text), is_target * part.weight, delimiter)
        append_tokens([to_id("<|assistant_end|>")], end_weight)
    return ids, weights


def _iterate_turns(conversation: Mapping | Sequence) -> Iterator[Turn]:
    """Yields validated turns. A system message prefixes the first one."""
    messages = conversation.get("messages") if isinstance(conversation, Mapping) else conversation
    if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError('A conversation must be a list of {"role": ..., "content": ...} messages.')
    has_system = bool(messages) and messages[0].get("role") == "system"
    if len(messages) <= has_system:
        raise ValueError("A conversation needs at least one message from the user.")
    system_prefix = ""
    for index, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        expected_role = ("user", "assistant")[(index - has_system) % 2]
        if index >= has_system and role != expected_role:
            raise ValueError(
                f"Message {index} has the role {role!r}, expected {expected_role!r}. After an "
                "optional system message, user and assistant messages must alternate."
            )
        if message.get("tool_calls"):
            raise ValueError(
                f"Message {index} has `tool_calls`, which only training reads. Write each call as "
                'a part of its content with the "type" "python".'
            )
        if role == "assistant":
            parts = content.parts if isinstance(content, Reply) else content
            parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
            if not isinstance(parts, list) or not all(map(_is_valid_part, parts)):
                raise ValueError(
                    f"Message {index} must hold a string, or a list of parts that each have a "
                    f'"text" and a "type" among {list(PART_TYPES)}.'
                )
            weight = int(message.get("weight") != 0)
            yield Turn(role, [Part(part["type"], part["text"], weight) for part in parts], weight)
        elif not isinstance(content, str):
            raise ValueError(f"Message {index} has {role=}, so it must hold a string.")
        elif role == "system":
            system_prefix = content + SYSTEM_SEPARATOR
        else:
            yield build_user_turn(system_prefix + content)
            system_prefix = ""


def _is_valid_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") in PART_TYPES and isinstance(part.get("text"), str)
