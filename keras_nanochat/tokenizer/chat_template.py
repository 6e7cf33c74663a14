"""Upstream's chat template, which maps a conversation to token ids."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

# Maps each part type to its delimiter and its loss mask. Tool output is not a training target.
PART_FORMATS = {"text": (None, 1), "python": ("python", 1), "python_output": ("output", 0)}
SYSTEM_SEPARATOR = "\n\n"  # between adjacent system and user messages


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
