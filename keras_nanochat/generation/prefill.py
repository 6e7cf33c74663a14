"""Prefilling prompts, from the KV cache of an earlier prompt or reply where there is one."""

import itertools
import operator
from typing import NamedTuple

from keras_nanochat import backends
from keras_nanochat.generation.model_runner import Weights
from keras_nanochat.generation.shape_policy import ShapePolicy
from keras_nanochat.model.kv_cache import KVCache, compute_min_prefix_length

MAX_CPU_BYTES, MAX_DEVICE_FRACTION, MAX_PREFIX_COUNT = 2**30, 0.05, 64  # for all cached prefixes
MIN_PREFIX_LENGTH = 32  # A shorter prefix saves less time than its copy takes.


class CachedPrefix(NamedTuple):
    """The first sequence of `cache` holds `token_ids`, computed with `weights`.

    Attributes:
        min_length: The shortest prefix of `token_ids` that can be continued. Ring buffers may have
            overwritten entries that a shorter one needs.
    """

    token_ids: list[int]
    cache: KVCache
    weights: Weights
    min_length: int

    def compute_reusable_length(self, token_ids: list[int]) -> int:
        """Returns how many of the first `token_ids` need no prefill."""
        length = sum(itertools.takewhile(bool, map(operator.eq, self.token_ids, token_ids)))
        return length if length >= max(self.min_length, MIN_PREFIX_LENGTH) else 0


class Prefiller:
    """Prefills one prompt on each replica, with the model's weights at its creation.

    Attributes:
        prompts: The prompts that `cache` holds, except their last tokens.
        cache: The KV cache from which the scheduler fills its batch slots.
    """

    def __init__(self, policy: ShapePolicy) -> None:
        self.policy, self.runner = policy, policy.runner
        self.weights = self.runner.get_packed_weights()
        self.prompts: list[list[int]] = []
        self.cache: KVCache = []

    def prefill_prompts(self, prompts: list[list[int]], capacity: int) -> None:
        """Prefills `prompts`, or only the first one if it continues a cached prefix."""
        token_ids, replica_count = prompts[0][:-1], self.policy.replica_count
        start, min_length, cache = 0, 0, self.cache
        if self.policy.reuses_prefixes and (prefix := self._find_prefix(token_ids)):
            start, min_length = prefix.compute_reusable_length(token_ids), prefix.min_length
            cache = self.runner.resize_cache(prefix.cache, [0] * replica_count, capacity)
            prompts = prompts[:1]
        elif self.policy.reuses_prefixes or not cache:  # A cached prefix must not be overwritten.
            cache = self.runner.allocate_cache(replica_count, capacity)
        suffixes = [prompt[start:-1] for prompt in prompts]
        chunk_sizes = self.policy.plan_prefill(max(map(len, suffixes)), capacity)
        self.cache = self.runner.prefill_chunks(self.weights, cache, suffixes, chunk_sizes, start)
        self.prompts = prompts
        if self.policy.reuses_prefixes:
            self.add_prefix(token_ids, self.cache, min_length)

    def add_prefix(self, token_ids: list[int], cache: KVCache, min_length: int) -> None:
        """Keeps `cache` for later prompts, and drops the oldest prefixes beyond the limits."""
        end = len(token_ids) + 1  # Padding is written after the last token.
        min_length = max(
            min_length, compute_min_prefix_length(self.runner.architecture, cache, end)
        )
        new_prefix = CachedPrefix(token_ids, cache, self.weights, min_length)
        prefixes = [*self.runner.prefixes, new_prefix][-MAX_PREFIX_COUNT:]
        device_bytes = MAX_DEVICE_FRACTION * (backends.devices.get_device_info().memory_bytes or 0)
        max_bytes = device_bytes * backends.sharding.get_device_count() or MAX_CPU_BYTES
        while sum(array.nbytes for prefix in prefixes for array in prefix.cache) > max_bytes:
            del prefixes[0]
        self.runner.prefixes = prefixes  # Threads that race can only lose a prefix.

    def _find_prefix(self, token_ids: list[int]) -> CachedPrefix | None:
        """Returns the cached prefix that holds the most of `token_ids`."""
        prefixes = [prefix for prefix in self.runner.prefixes if prefix.weights is self.weights]
        best = max(prefixes, key=lambda x: x.compute_reusable_length(token_ids), default=None)
        if not (best and best.compute_reusable_length(token_ids)):
            return None
        # Any NaN reaches the last layer, and would spread even from a masked slot.
        return best if self.runner.is_finite(best.cache[-1]) else None
