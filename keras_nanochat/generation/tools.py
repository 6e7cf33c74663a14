"""Detecting and answering tool calls in generated tokens."""

import collections

from keras_nanochat.generation.calculator import evaluate_expression
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer

DELIMITERS = ("python_start", "python_end", "output_start", "output_end")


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
