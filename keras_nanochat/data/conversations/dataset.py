"""Batches of conversations, in which only the assistant's tokens are targets."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_nanochat.data.conversations.records import (
    Conversation,
    SkippedRecords,
    parse_conversations,
)
from keras_nanochat.data.dataset import BatchDataset, TrainingBatch, build_batch
from keras_nanochat.data.packing import pack_best_fit
from keras_nanochat.data.readers.records import LocatedRecord
from keras_nanochat.tokenizer.messages import Turn, render_turns
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger
from keras_nanochat.utils.processes import map_in_threads

TOKENIZE_BATCH_SIZE = 256
# These counts are always reported, and the others only if they are not 0.
BASE_COUNTS = "conversations_too_long", "conversations_left_out", "target_tokens", "tokens_dropped"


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
        replies = (turn.parts for turn in conversation.turns if turn.role == "assistant")
        is_masked = (any(p.type != "python_output" and not p.weight for p in r) for r in replies)
        counts = {
            "replies_with_zero_weight": sum(is_masked),
            "prompt_weights_ignored": conversation.ignored_weight_count,
        }
        if not all(conversation.labels.values()):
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


def _iterate_exchanges(turns: Sequence[Turn]) -> Iterator[Sequence[Turn]]:
    """Yields each reply with the user turn before it, and then any last user turn."""
    ends = [index for index, turn in enumerate(turns, 1) if turn.role == "assistant"]
    return (turns[a:b] for a, b in itertools.pairwise([0, *ends, len(turns)]) if a < b)


def tokenize_conversations(
    records: Iterable[LocatedRecord],
    tokenizer: NanochatTokenizer,
    sequence_length: int | None = None,
    skipped: SkippedRecords | None = None,
) -> list[TokenizedRecord]:
    """Validates conversations, and tokenizes them in parallel.

    Args:
        sequence_length: If given, longer conversations are split between turns.
        skipped: Receives the empty and invalid records and the unused fields. By default, an
            invalid record raises `ValueError`, and the rest is logged.
    """
    encoder = ConversationEncoder(tokenizer, (sequence_length or math.inf) + 1)
    collector = skipped or SkippedRecords()
    conversations = parse_conversations(records, collector)
    results = list(map_in_threads(encoder.encode_conversation, conversations, TOKENIZE_BATCH_SIZE))
    if skipped is None:
        collector.log_summary()
    return results


def truncate_records(
    records: Sequence[TokenizedRecord], capacity: int
) -> tuple[list[TokenizedConversation], dict[str, int]]:
    """Returns the segments that have a target within `capacity` tokens, and the counts."""
    kept_segments: list[TokenizedConversation] = []
    counts = collections.Counter(conversations=len(records))
    for segments, record_counts in records:
        counts.update(record_counts)
        kept_count = len(kept_segments)
        for ids, mask in segments:
            target_count = int(np.count_nonzero(mask[:capacity]))
            if target_count:
                kept_segments.append(TokenizedConversation(ids[:capacity], mask[:capacity]))
            counts["target_tokens"] += target_count
            if len(ids) > capacity or not target_count:
                counts["target_tokens_dropped"] += int(np.count_nonzero(mask)) - target_count
                counts["tokens_dropped"] += len(ids) - capacity if target_count else len(ids)
        is_kept = len(kept_segments) > kept_count
        is_truncated = any(len(ids) > capacity for ids, _ in segments)
        counts["conversations_left_out"] += not is_kept
        if is_truncated or len(segments) > 1:
            counts["conversations_too_long"] += 1
            if is_kept:
                counts["conversations_split"] += len(segments) > 1
                counts["conversations_truncated"] += is_truncated
            elif any(mask.any() for _, mask in segments):
                counts["conversations_prompt_too_long"] += 1
    return kept_segments, dict.fromkeys(BASE_COUNTS, 0) | +counts


class ChatDataset(BatchDataset):
    """Conversations packed into padded sequences, which are reshuffled in each epoch.

    A segment longer than `length` is truncated, and is skipped if no reply token remains.

    Args:
        name: The name of the data in messages.
        max_sequences: If given, later sequences are dropped, and `batch_size` is reduced to the
            number that remain if that is smaller.

    Attributes:
        conversations: The segments that are trained on.
        packed_indices: For each sequence, the indices of its segments.
        counts: The numbers of conversations and tokens that are used, and of the others by reason.
    """

    is_chat_data = is_replicated = True

    def __init__(
        self,
        records: Sequence[TokenizedRecord],
        length: int,
        batch_size: int,
        seed: int | None,
        name: str = "conversations",
        max_sequences: int | None = None,
    ) -> None:
        if not records:
            raise ValueError(f"The data is empty: it contains no {name}.")
        self.sequence_length, self.seed, capacity = length, seed, length + 1
        self.conversations, self.counts = truncate_records(records, capacity)
        heading = f"Of {len(records):,} {name}, at a sequence length of {length:,} tokens"
        reasons = ", ".join(
            f"{key}={count:,}"
            for key, count in self.counts.items()
            if key.startswith(("conversations_", "tool_")) and key not in BASE_COUNTS
        )
        if not (lengths := [len(ids) for ids, _ in self.conversations]):
            raise ValueError(
                f"{heading}, none has a target token: {reasons}. Add replies, or increase "
                "max_seq_len (sequence_length in a preprocessor)."
            )
        if reasons:
            dropped_count = self.counts["tokens_dropped"]
            logger.warning(f"{heading}: {reasons}. This drops {dropped_count:,} tokens.")
        order = self._compute_permutation(len(lengths), 0).tolist()
        self.packed_indices = pack_best_fit(lengths, order, capacity)[:max_sequences]
        sequence_count = len(self.packed_indices)
        self.set_batch_size(min(batch_size, sequence_count) if max_sequences else batch_size)
        self._get_permutation = functools.lru_cache(2)(self._compute_permutation)

    def set_batch_size(self, batch_size: int) -> None:
        """Sets `batch_size`, and the `batch_shape` and `steps_per_epoch` that depend on it."""
        self.batch_size, self.batch_shape = batch_size, (batch_size, self.sequence_length)
        self.steps_per_epoch = -(-len(self.packed_indices) // batch_size)

    def _compute_permutation(self, item_count: int, stream: int) -> np.ndarray:
        if self.seed is None:
            return np.arange(item_count)
        return np.random.default_rng([self.seed, stream]).permutation(item_count)

    def iterate_batches(self, start_step: int = 0, state: object = None) -> Iterator[TrainingBatch]:
        return map(self.get_batch, itertools.count(start_step))

    def get_batch(self, batch_index: int) -> TrainingBatch:
        """Returns the batch at `batch_index`, which counts over all epochs."""
        epoch, step = divmod(batch_index, self.steps_per_epoch)
        order = self._get_permutation(len(self.packed_indices), 1 + epoch)
        shape = self.batch_size, self.sequence_length + 1
        ids = np.full(shape, self.conversations[0].ids[0], "int32")
        sample_weights = np.zeros(shape, "float32")
        # Striding spreads the sequences evenly, so that the last batch is not much smaller.
        for index, packed_index in enumerate(order[step :: self.steps_per_epoch]):
            segments = (self.conversations[i] for i in self.packed_indices[packed_index])
            tokens, mask = concatenate_segments(segments)
            ids[index, : len(tokens)], sample_weights[index, : len(tokens)] = tokens, mask
        return build_batch(ids, sample_weights[:, 1:])

    def count_unreached_tokens(self, step_count: int) -> int:
        """Returns the number of tokens that are in none of the first `step_count` batches."""
        order = self._get_permutation(len(self.packed_indices), 1)
        unreached = order[np.arange(len(order)) % self.steps_per_epoch >= step_count]
        indices = (index for sequence in unreached for index in self.packed_indices[sequence])
        return sum(len(self.conversations[index].ids) for index in indices)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A short hash of the token ids, and of the weights unless the ids determine them."""
        arrays, masks = zip(*self.conversations, strict=True)
        if "replies_with_zero_weight" in self.counts or any(mask.dtype != bool for mask in masks):
            arrays += masks
        return compute_fingerprint((array.tobytes() for array in arrays), separator=b"")

    def get_resume_config(self) -> dict[str, object]:
        return {"batch shape": self.batch_shape, "seed": self.seed, "data": self.fingerprint}
