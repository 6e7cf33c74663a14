"""Tokenizes conversations, and splits those that exceed the sequence length at turn boundaries."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_nanochat.data.conversations.records import Conversation
from keras_nanochat.tokenizer.chat_template import Turn, render_turns
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer


class TokenizedConversation(NamedTuple):
    """Token ids that start with BOS, and their loss weights, which are boolean if all 0 or 1."""

    ids: np.ndarray
    mask: np.ndarray


class TokenizedRecord(NamedTuple):
    """The segments into which one conversation is split, and its counts for the summary."""

    segments: list[TokenizedConversation]
    counts: dict[str, int]

    def has_target(self, sequence_length: int) -> bool:
        """Returns whether a target remains after truncation to `sequence_length`."""
        return any(mask[: sequence_length + 1].any() for _, mask in self.segments)


class ConversationEncoder:
    """Maps a conversation to segments of at most `capacity` tokens, as far as its turns allow."""

    def __init__(self, tokenizer: NanochatTokenizer, capacity: float) -> None:
        self.tokenizer, self.capacity = tokenizer, capacity
        self.id_dtype = np.min_scalar_type(tokenizer.vocabulary_size())
        self.special_ids = {name: tokenizer.token_to_id(name) for name in tokenizer.special_tokens}

    def encode_conversation(self, conversation: Conversation) -> TokenizedRecord:
        """Returns the conversation's segments. Each repeats the system text."""
        segments = [self._render_turns(conversation.add_system_text(conversation.turns))]
        token_count = len(segments[0].ids)
        replies = (turn for turn in conversation.turns if turn.role == "assistant")
        counts = {
            "replies_with_zero_weight": sum(map(_has_zero_weight, replies)),
            "prompt_weights_ignored": conversation.ignored_weight_count,
        }
        if conversation.is_rejected:
            counts = {"conversations_labelled_false": 1, "tokens_dropped": token_count}
            segments = []
        elif not segments[0].mask.any():
            counts["conversations_without_target"] = 1
        elif token_count > self.capacity:
            segments = list(self._split_conversation(conversation))
            if conversation.tools and any(len(ids) > self.capacity for ids, _ in segments):
                conversation = conversation._replace(tools=None)
                without_tools = self._render_turns(conversation.add_system_text(conversation.turns))
                counts["tool_definitions_dropped"] = 1
                counts["tokens_dropped"] = token_count - len(without_tools.ids)
                segments = list(self._split_conversation(conversation))
        return TokenizedRecord(segments, {k: count for k, count in counts.items() if count})

    def _render_turns(self, turns: Sequence[Turn]) -> TokenizedConversation:
        ids, weights = render_turns(turns, self.tokenizer.encode, self.special_ids.__getitem__)
        is_binary = all(part.weight in (0, 1) for turn in turns for part in turn.parts)
        is_binary = is_binary and all(turn.end_weight in (0, 1) for turn in turns)
        mask_dtype = "bool" if is_binary else "float32"
        return TokenizedConversation(np.array(ids, self.id_dtype), np.array(weights, mask_dtype))

    def _split_conversation(self, conversation: Conversation) -> Iterator[TokenizedConversation]:
        """Yields segments of whole exchanges. Only one that has a single exchange is too long."""
        if len(self._render_turns(conversation.add_system_text([])).ids) >= self.capacity:
            # No reply would fit after the system text, so repeating it would only waste time.
            yield self._render_turns(conversation.add_system_text(conversation.turns))
            return
        pending_parts: list[TokenizedConversation] = []
        token_count = 0
        for exchange in _iterate_exchanges(conversation.turns):
            ids, mask = (array[1:] for array in self._render_turns(exchange))  # without BOS
            if pending_parts and token_count + len(ids) > self.capacity:
                yield concatenate_segments(pending_parts)
                pending_parts, token_count = [], 0
            if not pending_parts:
                ids, mask = self._render_turns(conversation.add_system_text(exchange))
            pending_parts.append(TokenizedConversation(ids, mask))
            token_count += len(ids)
        yield concatenate_segments(pending_parts)


def concatenate_segments(segments: Iterable[TokenizedConversation]) -> TokenizedConversation:
    """Returns the ids and weights of `segments`, in order."""
    return TokenizedConversation(*map(np.concatenate, zip(*segments, strict=True)))


def _has_zero_weight(reply: Turn) -> bool:
    return any(part.type != "python_output" and not part.weight for part in reply.parts)


def _iterate_exchanges(turns: Sequence[Turn]) -> Iterator[Sequence[Turn]]:
    """Yields each reply with the user turn before it, and then any last user turn."""
    ends = [index for index, turn in enumerate(turns, 1) if turn.role == "assistant"]
    return (turns[a:b] for a, b in itertools.pairwise([0, *ends, len(turns)]) if a < b)
