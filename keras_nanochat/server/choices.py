"""One choice's text: detokenization, stop strings and the reason that it finished."""

import collections
from collections.abc import Sequence
from typing import Literal, NamedTuple

from keras_nanochat.generation.detokenizer import Detokenizer
from keras_nanochat.generation.scheduler import Token
from keras_nanochat.server.schemas import MAX_STOP_LENGTH
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer

type FinishReason = Literal["stop", "length"]


class TokenSpan(NamedTuple):
    """A token, its `position` among the choice's tokens, and its character `offset` in the text."""

    id: int
    position: int
    offset: int


class Delta(NamedTuple):
    """New text of one choice, the tokens that start in it, and the calls that end in it."""

    choice_index: int
    text: str
    tokens: list[TokenSpan]
    calculator_spans: list[tuple[int, int]]  # the character offsets of each `<<...=...>>`
    finish_reason: FinishReason | None


class Choice:
    """Turns a sequence's tokens into deltas. Text that may begin a stop string is buffered.

    Attributes:
        token_count: The tokens generated so far, including a stop token or stop string.
        finish_reason: None until the choice is finished.
    """

    def __init__(
        self,
        index: int,
        tokenizer: NanochatTokenizer,
        max_tokens: int,
        stop_strings: Sequence[str],
        reports_stop_token: bool = False,
    ) -> None:
        self.index, self.max_tokens, self.stop_strings = index, max_tokens, stop_strings
        self.token_count = 0
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self._detokenizer = Detokenizer(tokenizer)
        self._reports_stop_token = reports_stop_token
        self._call_start_id = tokenizer.token_to_id("<|python_start|>")
        self._result_end_id = tokenizer.token_to_id("<|output_end|>")
        self._buffer, self._buffer_offset, self._call_offset = "", 0, 0
        self._calculator_spans: list[tuple[int, int]] = []
        self._spans: collections.deque[TokenSpan] = collections.deque()
        self._has_stop_string = False

    def add_token(self, token: Token) -> None:
        """Consumes the next token, unless the choice is finished."""
        if self.finish_reason:
            return
        search_start = max(0, len(self._buffer) - MAX_STOP_LENGTH)
        if not token.stops or self._reports_stop_token:
            offset = self._buffer_offset + len(self._buffer)
            self._spans.append(TokenSpan(token.id, self.token_count, offset))
        self._buffer += self._detokenizer.add_token(token.id)  # A stop token has no text.
        end = self._buffer_offset + len(self._buffer)
        if token.id == self._call_start_id:
            self._call_offset = end - len("<<")
        elif token.id == self._result_end_id and not token.sampled:
            self._calculator_spans.append((self._call_offset, end))
        self.token_count += 1
        if token.stops or self.token_count == self.max_tokens:
            self._buffer += self._detokenizer.flush_text()
            self.finish_reason = "stop" if token.stops else "length"
        if starts := {self._buffer.find(x, search_start) for x in self.stop_strings} - {-1}:
            self._buffer = self._buffer[: min(starts)]
            self.finish_reason, self._has_stop_string = "stop", True

    def pop_delta(self) -> Delta:
        """Returns what has become final since the last call."""
        length = len(self._buffer) if self.finish_reason else self._find_partial_stop()
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        self._buffer_offset += length
        is_complete, spans = self.finish_reason and not self._has_stop_string, []
        while self._spans and (is_complete or self._spans[0].offset < self._buffer_offset):
            spans.append(self._spans.popleft())
        calls = [span for span in self._calculator_spans if span[1] <= self._buffer_offset]
        del self._calculator_spans[: len(calls)]
        return Delta(self.index, text, spans, calls, self.finish_reason)

    def _find_partial_stop(self) -> int:
        """Returns where the longest suffix of the buffer starts that begins a stop string."""
        length = len(self._buffer)
        for start in range(max(0, length - max(map(len, self.stop_strings), default=0)), length):
            if any(stop.startswith(self._buffer[start:]) for stop in self.stop_strings):
                return start
        return length
