"""Parsing generated token ids: into text, and into calls of the calculator."""

import ast
import codecs
import collections
import math
import operator
import re
from collections.abc import Callable

from keras_nanochat.tokenizer.messages import Reply
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer

DELIMITERS = ("python_start", "python_end", "output_start", "output_end")
MAX_EXPRESSION_LENGTH = 1000
_STRING = r"""(?:"[^"\\\n]*"|'[^'\\\n]*')"""
_COUNT_CALL = re.compile(rf"({_STRING}) *\. *count *\( *({_STRING}) *\)")
_OPERATORS: dict[type, Callable] = {  # Without powers, a short expression takes little time.
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_TOOL_CALL = re.compile(r"<<([^<>]+)=([-+.e0-9]+)>>")


def evaluate_expression(expression: str) -> str | None:
    """Returns the value of arithmetic over numbers and `"text".count("t")`, or None if invalid."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        return None
    source = _COUNT_CALL.sub(lambda call: f"({call[1][1:-1].count(call[2][1:-1])})", expression)
    source = re.sub(r"(?<![0-9.])[0-9][0-9,]*", lambda digits: digits[0].replace(",", ""), source)
    if not re.fullmatch(r"[-+*/(). 0-9]+", source):
        return None
    try:
        value = _evaluate_node(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        return None
    return str(value) if isinstance(value, int) or math.isfinite(value) else None


def _evaluate_node(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate_node(left), _evaluate_node(right))
    raise ValueError(f"{type(node).__name__} is not supported.")


def get_delimiter_ids(tokenizer: NanochatTokenizer) -> list[int]:
    """Returns the ids of `DELIMITERS`."""
    return [tokenizer.token_to_id(f"<|{name}|>") for name in DELIMITERS]


class ToolCallParser:
    """Parses one sequence's tokens. After a call, `forced_ids` holds the result's tokens."""

    def __init__(self, tokenizer: NanochatTokenizer) -> None:
        self.tokenizer = tokenizer
        self.call_start_id, self.call_end_id, self.output_start_id, self.output_end_id = (
            get_delimiter_ids(tokenizer)
        )
        self.forced_ids: collections.deque[int] = collections.deque()
        self._call: list[int] | None = None

    def process_token(self, token: int) -> None:
        """Consumes the next token."""
        if token == self.call_start_id:
            self._call = []
        elif self._call is not None and token != self.call_end_id:
            self._call.append(token)
        elif self._call is not None:
            if (result := evaluate_expression(self.tokenizer.decode(self._call))) is not None:
                result_ids = self.tokenizer.encode(result)
                self.forced_ids += [self.output_start_id, *result_ids, self.output_end_id]
            self._call = None


class Detokenizer:
    """Turns tokens into text as they come, and never splits a character.

    A tool call is shown as GSM8K writes it: `<<347*12=4164>>`. Other special tokens show nothing.
    A result is buffered until it is complete, so a truncated call ends as `<<347*12=` or `<<347*1`.
    """

    def __init__(self, tokenizer: NanochatTokenizer) -> None:
        self._bytes = tokenizer.encoding.decode_single_token_bytes
        self._special = set(tokenizer.special_token_ids)
        part_types = ("python", "text", "python_output", "text")
        self._part_types = dict(zip(get_delimiter_ids(tokenizer), part_types, strict=True))
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parts = [{"type": "text", "text": ""}]
        self._emitted_texts: list[str] = []
        self._in_call = self._in_result = False

    def add_token(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        if token not in self._special:
            text = self._append_text(self._decoder.decode(self._bytes(token)))
        elif part_type := self._part_types.get(token):
            text = self._append_text(self._decoder.decode(b"", final=True))
            if self._in_result:
                text += self._parts[-1]["text"]
            self._in_result = part_type == "python_output" and self._in_call
            if self._in_result:
                text += "="
            elif part_type != "text":
                text += self._close_tool_call() + "<<"
                self._in_call = True
            elif self._parts[-1]["type"] == "python_output":
                text += self._close_tool_call()
            self._parts.append({"type": part_type, "text": ""})
        else:
            text = ""
        self._emitted_texts.append(text)
        return text

    def flush_text(self) -> str:
        """Returns the buffered text, at the end of a reply."""
        text = self._append_text(self._decoder.decode(b"", final=True))
        if self._parts[-1]["type"] == "text":
            text += self._close_tool_call()
        self._emitted_texts.append(text)
        return text

    def get_reply(self) -> Reply:
        """Returns all the text so far. Its parts omit a truncated call or result."""
        is_truncated = self._parts[-1]["type"] != "text"
        parts = [dict(part) for part in self._parts[: -1 if is_truncated else None] if part["text"]]
        return Reply("".join(self._emitted_texts), parts)

    def _append_text(self, text: str) -> str:
        self._parts[-1]["text"] += text
        if self._in_result:
            return ""
        # A call that got no output is over once text follows it.
        ends_call = text and self._parts[-1]["type"] == "text"
        return self._close_tool_call() + text if ends_call else text

    def _close_tool_call(self) -> str:
        was_open, self._in_call = self._in_call, False
        return ">>" if was_open else ""


def detokenize_reply(tokenizer: NanochatTokenizer, tokens: list[int]) -> Reply:
    """Returns the text of `tokens`, as `Detokenizer` renders it."""
    detokenizer = Detokenizer(tokenizer)
    for token in tokens:
        detokenizer.add_token(token)
    detokenizer.flush_text()
    return detokenizer.get_reply()


def parse_reply(text: str) -> Reply:
    """Restores the parts of a rendered reply. Only a correct result marks a tool call."""
    parts, offset = [], 0
    for match in _TOOL_CALL.finditer(text):
        if evaluate_expression(match[1]) == match[2]:
            parts += [("text", text[offset : match.start()])]
            parts += [("python", match[1]), ("python_output", match[2])]
            offset = match.end()
    parts.append(("text", text[offset:]))
    return Reply(text, [{"type": kind, "text": value} for kind, value in parts if value])
