"""Continuous batching: sequences join and leave the batch between compiled decode calls."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_nanochat import backends
from keras_nanochat.generation.decode_step import MAX_STEPS, NO_TOKEN, DecodeInputs, DecodeState
from keras_nanochat.generation.model_runner import ModelRunner
from keras_nanochat.generation.sampling import SamplingParameters, select_strategy
from keras_nanochat.generation.tools import ToolCallParser
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE, KVCache, compute_buffer_sizes
from keras_nanochat.utils.integers import round_up_to_bucket

# Every step reads the whole KV cache, so it starts small and doubles. Up to this many cache slots
# over all sequences cost little beside the weights, and save the compilations for smaller sizes.
MIN_CPU_CACHE_SLOTS, MIN_ACCELERATOR_CACHE_SLOTS = 2**9, 2**14
CPU_CHUNKS_PER_CAPACITY, MIN_CPU_CHUNK_SIZE = 8, 32
MIN_PAUSE_ID_COUNT = 8
NON_FINITE_MESSAGE = (
    "The model's logits are not finite, so some weight must be NaN or infinite. Load an earlier "
    "checkpoint."
)


class Token(NamedTuple):
    """A new token.

    Attributes:
        row: The index of the result that it belongs to.
        id: The token's id.
        sampled: False for a tool's output, which was forced into the text.
        stops: Whether it is a stop token, and so its sequence's last.
    """

    row: int
    id: int
    sampled: bool
    stops: bool


@dataclasses.dataclass(eq=False)
class SequenceState:
    """One sample of one prompt.

    Attributes:
        index: Its index among the results.
        prompt: Token ids. The samples of a prompt share this list, and its prefill.
        remaining_tokens: How many more tokens it may have. 0 once it has finished.
        sampling: Its temperature, `top_k` and `top_p`.
        stop_ids: The tokens that end it.
        rng: Its own random generator, which gives one number for each token.
        tool: The state of its tool calls, if it may make any.
        logprob_records: A list to which a `ServingScheduler` appends each token's record, or None.
        last_token_id: The last token, which the model has yet to process.
        position: That token's position.
    """

    index: int
    prompt: list[int]
    remaining_tokens: int
    sampling: SamplingParameters
    stop_ids: frozenset[int]
    rng: np.random.Generator
    tool: ToolCallParser | None
    logprob_records: list[np.ndarray] | None = None

    def __post_init__(self) -> None:
        self.last_token_id, self.position = self.prompt[-1], len(self.prompt) - 1
        self.pause_ids = [*self.stop_ids, *([self.tool.call_end_id] if self.tool else [])]
        self._uniforms: collections.deque[float] = collections.deque()

    def peek_uniforms(self) -> Sequence[float]:
        """Returns the random numbers in (0, 1] for the next `MAX_STEPS` tokens."""
        self._uniforms.extend(1 - self.rng.random(MAX_STEPS - len(self._uniforms)))
        return self._uniforms

    def append_token(self, token_id: int) -> Token:
        """Records a token from the device, and answers a tool call that it completes."""
        self._uniforms.popleft()
        is_sampled = not (self.tool and self.tool.forced_ids)
        if self.tool:
            if not is_sampled:
                self.tool.forced_ids.popleft()
            self.tool.process_token(token_id)
        self.last_token_id, self.position = token_id, self.position + 1
        stops = token_id in self.stop_ids
        self.remaining_tokens = 0 if stops else self.remaining_tokens - 1
        return Token(self.index, token_id, is_sampled, stops)


class Scheduler:
    """Assigns sequences to batch slots, and decodes them with the model's weights at its creation.

    Args:
        runner: The model's compiled functions.
        max_batch_size: The most sequences to decode at once. Others wait for a free slot.
        max_steps: The most tokens that a sequence gets from one `decode_tokens` call.
    """

    def __init__(
        self, runner: ModelRunner, max_batch_size: int, max_steps: int = MAX_STEPS
    ) -> None:
        self.runner, self.weights = runner, runner.get_packed_weights()
        self.max_batch_size, self.max_steps = max_batch_size, max_steps
        self.waiting: collections.deque[SequenceState] = collections.deque()
        self.slots: list[SequenceState | None] = []
        self.capacity = 0
        self.cache: KVCache = []
        # Prompts are prefilled apart from the batch, one on each replica, and copied to slots.
        self._prefilled_prompts: list[list[int]] = []
        self._prefill_cache: KVCache | None = None

    def add_request(self, sequence: SequenceState) -> None:
        """Queues a sequence, which joins the batch as soon as a slot is free."""
        self.waiting.append(sequence)

    def cancel_request(self, sequence: SequenceState) -> None:
        """Removes a sequence from the queue or from its slot."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        self.slots = [None if other is sequence else other for other in self.slots]

    @property
    def has_requests(self) -> bool:
        """Whether any sequence is unfinished."""
        return bool(self.waiting) or any(self.slots)

    def decode_tokens(self) -> list[Token]:
        """Returns the tokens of one compiled call, for which the host synchronizes once."""
        if not self.has_requests:
            return []
        self._fill_slots()
        return self._decode_slots()

    def _decode_slots(self) -> list[Token]:
        sequences = [sequence for sequence in self.slots if sequence]
        free_capacity = self.capacity - max(sequence.position for sequence in sequences)
        state, inputs = self._build_arrays(min(self.max_steps, free_capacity))
        vocabulary_size = self.runner.architecture.vocabulary_size
        strategy = select_strategy([sequence.sampling for sequence in sequences], vocabulary_size)
        output_ids = self._call_decode(state, inputs, strategy)
        for slot_index in np.flatnonzero((output_ids == vocabulary_size).any(axis=0)):
            self._handle_non_finite_logits(int(slot_index))
        tokens = [
            sequence.append_token(token_id)
            for step_ids in output_ids.tolist()
            for sequence, token_id in zip(self.slots, step_ids, strict=True)
            if sequence and token_id != NO_TOKEN
        ]
        self.slots = [s if s and s.remaining_tokens else None for s in self.slots]
        return tokens

    def _call_decode(self, state: DecodeState, inputs: DecodeInputs, strategy: int) -> np.ndarray:
        ids, self.cache = self.runner.decode(self.weights, self.cache, state, inputs, strategy)
        return ids

    def _handle_non_finite_logits(self, slot_index: int) -> None:
        raise FloatingPointError(NON_FINITE_MESSAGE)

    def _build_arrays(self, step_count: int) -> tuple[DecodeState, DecodeInputs]:
        batch_size, sequences = len(self.slots), [s for s in self.slots if s]
        pause_id_count = max(len(sequence.pause_ids) for sequence in sequences)
        pause_id_count = round_up_to_bucket(pause_id_count, MIN_PAUSE_ID_COUNT)
        # An accelerator keeps going for the others, because each host synchronization idles it.
        min_active_count = len(sequences) if self.runner.is_on_cpu else 1
        state = DecodeState(
            step=np.zeros(1, "int32"),
            token_ids=np.array([s.last_token_id if s else 0 for s in self.slots], "int32"),
            positions=np.array([s.position if s else 0 for s in self.slots], "int32"),
            is_active=np.array([s is not None for s in self.slots]),
            output_ids=np.full((MAX_STEPS, batch_size), NO_TOKEN, "int32"),
        )
        parameters = [(s or sequences[0]).sampling for s in self.slots]
        inputs = DecodeInputs(
            uniforms=np.ones((MAX_STEPS, batch_size), "float32"),
            forced_ids=np.full((MAX_STEPS, batch_size), NO_TOKEN, "int32"),
            step_limits=np.zeros(batch_size, "int32"),
            pause_ids=np.full((batch_size, pause_id_count), NO_TOKEN, "int32"),
            temperature=np.array([p.temperature for p in parameters], "float32"),
            top_k=np.array([p.top_k for p in parameters], "int32"),
            top_p=np.array([p.top_p for p in parameters], "float32"),
            min_active_count=np.array(min_active_count, "int32"),
        )
        for index, sequence in enumerate(self.slots):
            if sequence is None:
                continue
            inputs.uniforms[:, index] = sequence.peek_uniforms()
            inputs.step_limits[index] = min(step_count, sequence.remaining_tokens)
            inputs.pause_ids[index, : len(sequence.pause_ids)] = sequence.pause_ids
            if sequence.tool and sequence.tool.forced_ids:
                forced_ids = list(itertools.islice(sequence.tool.forced_ids, MAX_STEPS))
                inputs.forced_ids[: len(forced_ids), index] = forced_ids
        return state, inputs

    def _compute_batch_size(self, sequence_count: int) -> int:
        """Returns the bucket for `sequence_count`, or the largest within `max_batch_size`."""
        replica_count, batch_size = backends.sharding.get_replica_count(), 0
        for size in itertools.count(1):
            if not _is_batch_bucket(size, self.runner.is_on_cpu):
                continue
            if batch_size and size * replica_count > self.max_batch_size:
                break
            if (batch_size := size * replica_count) >= sequence_count:
                break
        return batch_size

    def _compute_capacity(self, sequences: Sequence[SequenceState], batch_size: int) -> int:
        # On a mesh, a short prompt writes a chunk of padding while the others are prefilled.
        replica_count = backends.sharding.get_replica_count()
        margin = PREFILL_CHUNK_SIZE if replica_count > 1 else 1
        length = max(max(s.position + 1, len(s.prompt) - 1 + margin) for s in sequences)
        return self._round_up_capacity(length, batch_size)

    def _round_up_capacity(self, length: int, batch_size: int) -> int:
        min_slots = MIN_CPU_CACHE_SLOTS if self.runner.is_on_cpu else MIN_ACCELERATOR_CACHE_SLOTS
        min_slots *= backends.sharding.get_replica_count()
        min_capacity = min_slots // round_up_to_bucket(batch_size)
        return round_up_to_bucket(max(length, min_capacity), PREFILL_CHUNK_SIZE)

    def _fill_slots(self) -> None:
        """Resizes the batch and the KV cache as needed, and moves waiting sequences to slots."""
        running = [sequence for sequence in self.slots if sequence]
        batch_size = self._compute_batch_size(len(running) + len(self.waiting))
        joining = list(itertools.islice(self.waiting, batch_size - len(running)))
        # Each size is a compilation, so a batch shrinks only by much, and only for a long time.
        is_long = max(s.remaining_tokens for s in running + joining) > PREFILL_CHUNK_SIZE
        if running and not (4 * batch_size <= len(self.slots) and is_long):
            batch_size = max(batch_size, len(self.slots))
        self._fit_cache(running + joining, batch_size)
        free_indices = [index for index, sequence in enumerate(self.slots) if sequence is None]
        for index in free_indices[: len(joining)]:
            self._admit_sequence(index)

    def _fit_cache(self, sequences: Sequence[SequenceState], batch_size: int) -> None:
        capacity = self._compute_capacity(sequences, batch_size)
        self._resize_cache(batch_size, max(self.capacity, capacity))

    def _resize_cache(self, batch_size: int, capacity: int) -> None:
        sizes = compute_buffer_sizes(self.runner.architecture, capacity)
        self.capacity = capacity
        if batch_size == len(self.slots) and sizes == tuple(x.shape[2] for x in self.cache):
            return
        self._prefilled_prompts, self._prefill_cache = [], None
        indices = [index for index, sequence in enumerate(self.slots) if sequence]
        free_count = batch_size - len(indices)
        self.slots = [*(self.slots[index] for index in indices), *[None] * free_count]
        if indices:
            self.cache = self.runner.resize_cache(self.cache, indices + [0] * free_count, capacity)
        else:
            self.cache = self.runner.allocate_cache(batch_size, capacity)

    def _admit_sequence(self, slot_index: int) -> None:
        prompt = self.waiting[0].prompt
        if not any(prompt is other for other in self._prefilled_prompts):
            self._prefill_prompts()
        source_index = next(i for i, other in enumerate(self._prefilled_prompts) if other is prompt)
        index, origin = (np.array(x, "int32") for x in (slot_index, source_index))
        self.cache = self.runner.copy_sequence(self.cache, index, self._prefill_cache, origin)
        self.slots[slot_index] = self.waiting.popleft()

    def _prefill_prompts(self) -> None:
        """Prefills the next prompts without their last tokens, which the first step processes."""
        replica_count, self._prefilled_prompts = backends.sharding.get_replica_count(), []
        for sequence in self.waiting:
            if self._prefilled_prompts and sequence.prompt is self._prefilled_prompts[-1]:
                continue
            capacity = self._compute_capacity([sequence], len(self.slots))
            if len(self._prefilled_prompts) == replica_count or capacity > self.capacity:
                break
            self._prefilled_prompts.append(sequence.prompt)
        cache = self._prefill_cache or self.runner.allocate_cache(replica_count, self.capacity)
        prefixes = [prompt[:-1] for prompt in self._prefilled_prompts]
        chunk_size = _select_chunk_size(self.capacity, self.runner.is_on_cpu)
        self._prefill_cache = self.runner.prefill(
            self.weights, cache, prefixes, chunk_size=chunk_size
        )


def _select_chunk_size(capacity: int, is_on_cpu: bool) -> int:
    """Returns the tokens per prefill call. Padding costs a CPU as much time as tokens do.

    It depends on `capacity` and not on the prompt, so that a new prompt compiles nothing.
    """
    if not is_on_cpu:
        return PREFILL_CHUNK_SIZE
    return min(max(capacity // CPU_CHUNKS_PER_CAPACITY, MIN_CPU_CHUNK_SIZE), PREFILL_CHUNK_SIZE)


def _is_batch_bucket(size: int, is_on_cpu: bool) -> bool:
    """Padding costs a CPU time, so it gets 1, 2, 4, 6, 8, 12, 16, 24 and so on.

    An accelerator, where padding is cheaper than a compilation, gets 1, 4, 16, 32, 64 and so on.
    """
    if is_on_cpu:
        return size != 3 and size in (round_up_to_bucket(size), round_up_to_bucket(size) * 3 // 4)
    return size == round_up_to_bucket(size) and size not in (2, 8)
