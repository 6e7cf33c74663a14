"""Continuous batching: sequences join and leave the batch between compiled decode calls."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_nanochat.generation import sampling
from keras_nanochat.generation.decode_step import MAX_STEPS, NO_TOKEN, DecodeInputs, DecodeState
from keras_nanochat.generation.detokenizer import ToolCallParser
from keras_nanochat.generation.prefill import Prefiller
from keras_nanochat.generation.sampling import SamplingParameters, Strategy
from keras_nanochat.generation.shape_policy import MAX_CAPACITY, CacheShape, ShapePolicy
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE, KVCache
from keras_nanochat.utils.integers import round_up_to_bucket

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
        logprob_records: A list to which the scheduler appends each token's record, or None.
        token_ids: The prompt and the new tokens. The model has yet to process the last one.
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
        self.token_ids = list(self.prompt)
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
        self.token_ids.append(token_id)
        stops = token_id in self.stop_ids
        self.remaining_tokens = 0 if stops else self.remaining_tokens - 1
        return Token(self.index, token_id, is_sampled, stops)


class Scheduler:
    """Assigns sequences to batch slots, and decodes them in the shapes that `policy` selects.

    Attributes:
        failed_sequences: Sequences that were removed for non-finite logits. The caller clears it.
        has_finished_sequence: Whether a sequence left its slot in the last call.
    """

    def __init__(self, policy: ShapePolicy) -> None:
        self.policy, self.runner = policy, policy.runner
        self.waiting: collections.deque[SequenceState] = collections.deque()
        self.failed_sequences: list[SequenceState] = []
        self.has_finished_sequence = False
        self.refresh_weights()
        self.release_cache()

    def refresh_weights(self) -> None:
        """Takes the model's current weights. No sequence may be in a slot."""
        self.prefiller = Prefiller(self.policy)
        self.weights = self.prefiller.weights

    def release_cache(self) -> None:
        """Frees the KV cache, and drops the sequences that are in it. Waiting ones remain."""
        self.slots: list[SequenceState | None] = []
        self.cache: KVCache = []
        self.capacity = 0
        self.prefiller.prompts, self.prefiller.cache = [], []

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
        # After an idle period, or after a sequence has finished, a client may send more requests.
        expects_requests = self.has_finished_sequence or not any(self.slots)
        self._fill_slots()
        running = [sequence for sequence in self.slots if sequence]
        sequence_count = len(running) + len(self.waiting)
        step_count = self.policy.select_step_count(sequence_count, expects_requests)
        min_active_count = len(running) if self.policy.ends_call_at_pause else 1
        state, inputs = _build_decode_arrays(self.slots, step_count, min_active_count)
        vocabulary_size = self.runner.architecture.vocabulary_size
        strategy = sampling.select_strategy([s.sampling for s in running], vocabulary_size)
        strategy = self.policy.select_strategy(strategy, _needs_logprobs(running))
        outputs, self.cache = self.runner.decode(self.weights, self.cache, state, inputs, strategy)
        tokens = self._append_tokens(*outputs)
        for index, sequence in enumerate(self.slots):
            if sequence and not sequence.remaining_tokens:
                self._finish_sequence(index, sequence)
        self.has_finished_sequence = sum(map(bool, self.slots)) < len(running)
        return tokens

    def warm_up(self, shapes: Sequence[CacheShape]) -> Iterator[CacheShape]:
        """Compiles all that decoding in `shapes` needs, and yields each shape afterwards."""
        greedy, rng = SamplingParameters(0, 1, 1), np.random.default_rng(0)
        sequence = SequenceState(0, [0, 0], 1, greedy, frozenset(), rng, None)
        first_rows = [0] * self.policy.replica_count
        for shape in shapes:
            self._resize_cache(*shape)
            cache = self.runner.resize_cache(self.cache, first_rows, shape.capacity)
            for capacity in {other.capacity for other in shapes}:  # for a cached prefix
                self.runner.is_finite(self.runner.resize_cache(cache, first_rows, capacity)[-1])
            cache = self.runner.allocate_cache(len(first_rows), shape.capacity)
            chunk_sizes = list(self.policy.select_chunk_sizes(shape.capacity))
            cache = self.runner.prefill_chunks(self.weights, cache, [[0]], chunk_sizes, 0)
            self.cache = self.runner.copy_sequence(self.cache, 0, cache, 0)
            self.slots[0] = sequence
            logprob_options = {False, shape.capacity == MAX_CAPACITY}
            for strategy, needs_logprobs in itertools.product(Strategy, logprob_options):
                sequence.logprob_records = [] if needs_logprobs else None
                arrays = _build_decode_arrays(self.slots, 1, 1)
                strategy = self.policy.select_strategy(strategy, needs_logprobs)
                _, self.cache = self.runner.decode(self.weights, self.cache, *arrays, strategy)
            for other in shapes:
                if set(self.policy.plan_resize(shape, other)) - {shape} == {other}:
                    self.runner.resize_cache(self.cache, [0] * other.batch_size, other.capacity)
            self.release_cache()
            yield shape

    def _finish_sequence(self, index: int, sequence: SequenceState) -> None:
        """Frees slot `index`, and keeps a copy of its KV cache for the conversation's next turn."""
        self.slots[index] = None
        if self.policy.reuses_prefixes:
            indices = [index] * self.policy.replica_count
            cache = self.runner.resize_cache(self.cache, indices, self.capacity)
            self.prefiller.add_prefix(sequence.token_ids[:-1], cache, len(sequence.prompt) - 1)

    def _append_tokens(self, output_ids: np.ndarray, records: np.ndarray) -> list[Token]:
        """Appends `[N, B]` `output_ids` to their sequences, and returns them step by step."""
        is_failed = (output_ids == self.runner.architecture.vocabulary_size).any(axis=0)
        for index, sequence in enumerate(self.slots):
            if sequence and is_failed[index]:
                self.failed_sequences.append(sequence)
                self.slots[index] = None
            elif sequence and sequence.logprob_records is not None:
                sequence.logprob_records.extend(records[output_ids[:, index] != NO_TOKEN, index])
        return [
            sequence.append_token(token_id)
            for step_ids in output_ids.tolist()
            for sequence, token_id in zip(self.slots, step_ids, strict=True)
            if sequence and token_id != NO_TOKEN
        ]

    def _fill_slots(self) -> None:
        """Resizes the batch and the KV cache as needed, and moves waiting sequences to slots."""
        running = [sequence for sequence in self.slots if sequence]
        batch_size = self.policy.select_batch_size(len(running) + len(self.waiting))
        joining = list(itertools.islice(self.waiting, batch_size - len(running)))
        sequences = running + joining
        # Each size is a compilation, so a batch shrinks only to a quarter, and only for long texts.
        is_long = max(sequence.remaining_tokens for sequence in sequences) > PREFILL_CHUNK_SIZE
        if running and not (4 * batch_size <= len(self.slots) and is_long):
            batch_size = max(batch_size, len(self.slots))
        length = max(len(s.token_ids) + min(s.remaining_tokens, MAX_STEPS) for s in sequences)
        capacity = self.policy.select_capacity(length, batch_size, _needs_logprobs(sequences))
        current = CacheShape(len(self.slots), self.capacity)
        shapes = self.policy.plan_resize(current, CacheShape(batch_size, capacity))
        for shape in shapes if running else shapes[-1:]:
            self._resize_cache(*shape)
        free_indices = [index for index, sequence in enumerate(self.slots) if sequence is None]
        for index in free_indices[: len(joining)]:
            self._admit_sequence(index)

    def _resize_cache(self, batch_size: int, capacity: int) -> None:
        self.capacity, sizes = capacity, self.runner.compute_buffer_sizes(capacity)
        if batch_size == len(self.slots) and sizes == tuple(x.shape[2] for x in self.cache):
            return
        self.prefiller.prompts, self.prefiller.cache = [], []
        indices = [index for index, sequence in enumerate(self.slots) if sequence]
        free_count = batch_size - len(indices)
        self.slots = [*(self.slots[index] for index in indices), *[None] * free_count]
        if indices:
            self.cache = self.runner.resize_cache(self.cache, indices + [0] * free_count, capacity)
        else:
            self.cache = self.runner.allocate_cache(batch_size, capacity)

    def _admit_sequence(self, slot_index: int) -> None:
        prefiller, prompt = self.prefiller, self.waiting[0].prompt
        if not any(prompt is other for other in prefiller.prompts):
            prefiller.prefill_prompts(self._list_next_prompts(), self.capacity)
        origin = next(i for i, other in enumerate(prefiller.prompts) if other is prompt)
        self.cache = self.runner.copy_sequence(self.cache, slot_index, prefiller.cache, origin)
        self.slots[slot_index] = self.waiting.popleft()

    def _list_next_prompts(self) -> list[list[int]]:
        """Returns a waiting prompt for each replica, up to the first that exceeds the capacity."""
        prompts = [self.waiting[0].prompt]
        for sequence in self.waiting:
            if len(prompts) == self.policy.replica_count or len(sequence.prompt) > self.capacity:
                break
            if sequence.prompt is not prompts[-1]:
                prompts.append(sequence.prompt)
        return prompts


def _needs_logprobs(sequences: Sequence[SequenceState]) -> bool:
    return any(sequence.logprob_records is not None for sequence in sequences)


def _build_decode_arrays(
    slots: Sequence[SequenceState | None], step_count: int, min_active_count: int
) -> tuple[DecodeState, DecodeInputs]:
    """Returns the initial state and the inputs of a call of up to `step_count` steps."""
    batch_size, running = len(slots), [sequence for sequence in slots if sequence]
    record_size = sampling.RECORD_SIZE if _needs_logprobs(running) else 0
    state = DecodeState(
        step=np.zeros(1, "int32"),
        token_ids=np.array([s.token_ids[-1] if s else 0 for s in slots], "int32"),
        positions=np.array([len(s.token_ids) - 1 if s else 0 for s in slots], "int32"),
        is_active=np.array([s is not None for s in slots]),
        output_ids=np.full((MAX_STEPS, batch_size), NO_TOKEN, "int32"),
        logprob_records=np.zeros((MAX_STEPS, batch_size, record_size), "float32"),
    )
    pause_id_count = round_up_to_bucket(max(len(s.pause_ids) for s in running), MIN_PAUSE_ID_COUNT)
    parameters = [(sequence or running[0]).sampling for sequence in slots]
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
    for index, sequence in enumerate(slots):
        if sequence is None:
            continue
        inputs.uniforms[:, index] = sequence.peek_uniforms()
        inputs.step_limits[index] = min(step_count, sequence.remaining_tokens)
        inputs.pause_ids[index, : len(sequence.pause_ids)] = sequence.pause_ids
        if sequence.tool and sequence.tool.forced_ids:
            forced_ids = list(itertools.islice(sequence.tool.forced_ids, MAX_STEPS))
            inputs.forced_ids[: len(forced_ids), index] = forced_ids
    return state, inputs
