"""The model's one tool, a calculator, and the detection of its calls in generated tokens."""

import ast
import collections
import math
import operator
import re
from collections.abc import Callable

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
