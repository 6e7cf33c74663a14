"""The text of one choice of a response, in deltas, and up to any stop string."""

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
    is_first: bool
    text: str
    tokens: list[TokenSpan]
    calculator_spans: list[tuple[int, int]]  # the character offsets of each `<<...=...>>`
    finish_reason: FinishReason | None


class Choice:
    """Turns a sequence's tokens into deltas, which omit text that may begin a stop string.

    Attributes:
        text: The text so far, without any stop string.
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
        self.text, self.token_count = "", 0
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self._detokenizer = Detokenizer(tokenizer)
        self._reports_stop_token = reports_stop_token
        self._call_start_id = tokenizer.token_to_id("<|python_start|>")
        self._result_end_id = tokenizer.token_to_id("<|output_end|>")
        self._popped_length = self._call_offset = 0
        self._calculator_spans: list[tuple[int, int]] = []
        self._spans: list[TokenSpan] = []

    def add_token(self, token: Token) -> None:
        """Consumes the next token, unless the choice is finished."""
        if self.finish_reason:
            return
        search_start = max(0, len(self.text) - MAX_STOP_LENGTH)
        if not token.stops or self._reports_stop_token:
            self._spans.append(TokenSpan(token.id, self.token_count, len(self.text)))
        self.text += self._detokenizer.add_token(token.id)  # A stop token has no text.
        if token.id == self._call_start_id:
            self._call_offset = len(self.text) - len("<<")
        elif token.id == self._result_end_id and not token.sampled:
            self._calculator_spans.append((self._call_offset, len(self.text)))
        self.token_count += 1
        if token.stops or self.token_count == self.max_tokens:
            self.text += self._detokenizer.flush_text()
            self.finish_reason = "stop" if token.stops else "length"
        if starts := {self.text.find(x, search_start) for x in self.stop_strings} - {-1}:
            self.text, self.finish_reason = self.text[: min(starts)], "stop"
            self._spans = [span for span in self._spans if span.offset < len(self.text)]

    def pop_delta(self) -> Delta:
        """Returns what has become final since the last call."""
        start = self._popped_length
        end = self._popped_length = self._find_final_length()
        spans = [span for span in self._spans if self.finish_reason or span.offset < end]
        del self._spans[: len(spans)]
        calls = [span for span in self._calculator_spans if start < span[1] <= end]
        return Delta(self.index, start == 0, self.text[start:end], spans, calls, self.finish_reason)

    def _find_final_length(self) -> int:
        """Returns the length of `text` without a suffix that may yet become a stop string."""
        length = len(self.text)
        if self.stop_strings and not self.finish_reason:
            for start in range(max(self._popped_length, length - MAX_STOP_LENGTH), length):
                if any(stop.startswith(self.text[start:]) for stop in self.stop_strings):
                    return start
        return length
