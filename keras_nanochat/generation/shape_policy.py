"""The shapes that decoding compiles. Padding costs a CPU time, and an accelerator almost none."""

import itertools
from typing import NamedTuple

from keras_nanochat import backends
from keras_nanochat.generation.decode_step import MAX_STEPS
from keras_nanochat.generation.model_runner import ModelRunner
from keras_nanochat.generation.sampling import Strategy
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE
from keras_nanochat.utils.integers import round_up, round_up_to_bucket

# Every step reads the whole KV cache, so it starts small and doubles. Up to this many cache slots
# over all sequences cost little beside the weights, and save the compilations for smaller sizes.
MIN_CPU_CACHE_SLOTS, MIN_ACCELERATOR_CACHE_SLOTS = 2**9, 2**14
CPU_CHUNKS_PER_CAPACITY, MIN_CPU_CHUNK_SIZE = 8, 32
CPU_SUFFIX_CHUNK_SIZE = 64  # for the few tokens that follow a cached prefix
ACCELERATOR_CHUNK_SIZE = 512  # An H100's matmuls are bound by compute from about 300 tokens on.
# When a CPU streams, one call reads about this many parameters at most, so tokens arrive steadily.
CPU_STREAMING_PARAMETERS = 2**26
SHORT_CALL_STEPS, SEQUENCES_PER_STEP = 4, 2
MAX_CAPACITY = 2**30  # Every ring buffer has its full size, which holds a sequence of any length.
MAX_CACHE_FRACTION = 0.75  # of the full KV cache, above which a capacity is not worth compiling


class CacheShape(NamedTuple):
    """The number of sequences in a KV cache, and the number of positions that each may have."""

    batch_size: int
    capacity: int


class ShapePolicy:
    """Selects the batch size, KV cache capacity, prefill chunks and step count for a `Scheduler`.

    Attributes:
        batch_sizes: The batch buckets up to `max_batch_size`. For each replica, they are 1, 2, 4,
            6, 8, 12, 16, 24 and so on for a CPU, and 1, 4, 16, 32, 64 and so on for an accelerator.
        max_steps: The most tokens that a sequence gets from one compiled call.
        reuses_prefixes: Whether prompts continue from cached prefixes, and add to them.
    """

    def __init__(
        self,
        runner: ModelRunner,
        max_batch_size: int,
        is_streaming: bool = False,
        reuses_prefixes: bool = False,
    ) -> None:
        self.runner, self.replica_count = runner, backends.sharding.get_replica_count()
        self.platform = backends.devices.get_device_info().platform
        self.is_on_cpu = self.platform == "cpu"
        self.ends_call_at_pause = self.is_on_cpu  # An accelerator would idle until the next call.
        self.reuses_prefixes = reuses_prefixes and runner.backbone.supports_kv_cache
        limit = max(1, int(max_batch_size) // self.replica_count)
        powers = {2**exponent for exponent in range(limit.bit_length())}
        sizes = powers | {3 * x for x in powers - {1}} if self.is_on_cpu else powers - {2, 8}
        self.batch_sizes = [size * self.replica_count for size in sorted(sizes) if size <= limit]
        self.max_steps = MAX_STEPS
        if is_streaming and self.is_on_cpu:
            step_count = CPU_STREAMING_PARAMETERS // runner.architecture.scaling_parameters
            self.max_steps = max(1, min(step_count, MAX_STEPS))

    def select_batch_size(self, sequence_count: int) -> int:
        """Returns the smallest bucket for `sequence_count`, or else the largest bucket."""
        return next((x for x in self.batch_sizes if x >= sequence_count), self.batch_sizes[-1])

    def select_capacity(self, length: int, batch_size: int, needs_logprobs: bool = False) -> int:
        """Returns the capacity for `batch_size` sequences of up to `length` tokens."""
        min_slots = MIN_CPU_CACHE_SLOTS if self.is_on_cpu else MIN_ACCELERATOR_CACHE_SLOTS
        min_slots = min_slots if self.runner.backbone.supports_kv_cache else 0
        min_capacity = min_slots * self.replica_count // round_up_to_bucket(batch_size)
        return round_up_to_bucket(max(length, min_capacity), PREFILL_CHUNK_SIZE)

    def plan_resize(self, current: CacheShape, needed: CacheShape) -> list[CacheShape]:
        """Returns the shapes that the KV cache takes in turn. Its capacity never shrinks."""
        return [CacheShape(needed.batch_size, max(current.capacity, needed.capacity))]

    def select_chunk_sizes(self, capacity: int) -> tuple[int, int]:
        """Returns a large and a small token count for prefill calls. Each is a compilation."""
        if not self.is_on_cpu:
            id_slot_count = self.runner.compute_buffer_sizes(capacity)[0]
            return min(id_slot_count, ACCELERATOR_CHUNK_SIZE), PREFILL_CHUNK_SIZE
        size = min(max(capacity // CPU_CHUNKS_PER_CAPACITY, MIN_CPU_CHUNK_SIZE), PREFILL_CHUNK_SIZE)
        return size, min(size, CPU_SUFFIX_CHUNK_SIZE) if self.reuses_prefixes else size

    def plan_prefill(self, token_count: int, capacity: int) -> list[int]:
        """Returns the size of each call. A large chunk is used if it is more than half full."""
        large, small = self.select_chunk_sizes(capacity)
        sizes = [large for _ in range(large // 2, token_count, large)]
        return sizes + [small for _ in range(sum(sizes), token_count, small)]

    def select_strategy(self, strategy: Strategy, needs_logprobs: bool) -> Strategy:
        """Returns `strategy`, or a more general one that is compiled in its place."""
        return strategy

    def select_step_count(self, sequence_count: int, expects_requests: bool) -> int:
        """Returns the step count of the next call, for `sequence_count` unfinished sequences."""
        return self.max_steps


class ServingPolicy(ShapePolicy):
    """A policy under which nothing compiles after `Scheduler.warm_up`.

    The KV cache also shrinks, and changes only one dimension at a time, which bounds the number of
    resizing functions. The step with log probabilities is compiled for the largest capacity alone.

    Attributes:
        batch_sizes: The batch buckets: 1, 4, 16 and so on for each replica, and the maximum.
        capacities: The KV cache capacities, in ascending order.
    """

    def __init__(self, runner: ModelRunner, max_batch_size: int) -> None:
        super().__init__(runner, max_batch_size, is_streaming=True, reuses_prefixes=True)
        sizes = [self.replica_count * 4**n for n in range(max_batch_size.bit_length())]
        limit = round_up(max_batch_size, self.replica_count)
        self.batch_sizes = [*(size for size in sizes if size < limit), limit]
        max_bytes = MAX_CACHE_FRACTION * runner.compute_cache_bytes(MAX_CAPACITY)
        capacities = (PREFILL_CHUNK_SIZE << n for n in itertools.count())
        self.capacities = [
            *itertools.takewhile(lambda x: runner.compute_cache_bytes(x) <= max_bytes, capacities),
            MAX_CAPACITY,
        ]

    def list_shapes(self) -> list[CacheShape]:
        """Returns every shape that the KV cache can have."""
        shapes = itertools.starmap(CacheShape, itertools.product(self.batch_sizes, self.capacities))
        return [x for x in shapes if x.capacity >= self.select_capacity(1, x.batch_size)]

    def select_capacity(self, length: int, batch_size: int, needs_logprobs: bool = False) -> int:
        minimum = MAX_CAPACITY if needs_logprobs else super().select_capacity(length, batch_size)
        return next(capacity for capacity in self.capacities if capacity >= minimum)

    def plan_resize(self, current: CacheShape, needed: CacheShape) -> list[CacheShape]:
        """Grows the capacity one bucket at a time, changes the batch size, and then shrinks."""
        larger = [x for x in self.capacities if current.capacity < x <= needed.capacity]
        peak_capacity = max(current.capacity, needed.capacity)
        smaller = [x for x in reversed(self.capacities) if needed.capacity <= x <= peak_capacity]
        growth = [CacheShape(current.batch_size, capacity) for capacity in larger]
        return growth + [CacheShape(needed.batch_size, capacity) for capacity in smaller]

    def select_step_count(self, sequence_count: int, expects_requests: bool) -> int:
        """Makes the call short if a slot is free and a request for it is likely to arrive."""
        is_short = expects_requests and sequence_count < self.batch_sizes[-1]
        # Each call ends with an HTTP chunk for every sequence, so a large batch gets longer calls.
        step_count = max(self.max_steps, sequence_count // SEQUENCES_PER_STEP)
        return min(step_count, SHORT_CALL_STEPS if is_short else MAX_STEPS)

    def select_strategy(self, strategy: Strategy, needs_logprobs: bool) -> Strategy:
        """A GPU compiles each strategy separately, so it gets two."""
        if self.platform != "gpu":
            return strategy
        is_small = strategy in (Strategy.GREEDY, Strategy.SMALL_TOP_K) and not needs_logprobs
        return Strategy.SMALL_TOP_K if is_small else Strategy.GENERAL
