"""The model's layers as a few compiled functions over a KV cache."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, jit
from keras_nanochat.backends.common import Function
from keras_nanochat.generation import decode_step, sampling
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.model import kv_cache
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.model.extensions import quantization
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE, KVCache
from keras_nanochat.model.ops import Linear, get_stored_kernel

type Weights = tuple[dict[str, Tensor], dict[str, Tensor]]  # packed kernels, and other weights
type TokenSequences = Sequence[Sequence[int]]
SHORT_CHUNK_SIZE = 16  # tokens in one call, where a prefill chunk would be mostly padding
_LOCK = threading.RLock()  # Tracing is not thread-safe.


def _copy_sequence(cache: KVCache, source: KVCache, index: Tensor, origin: Tensor) -> KVCache:
    pairs = zip(cache, source, strict=True)
    return [backends.kv_cache.copy_sequence(x, index, other, origin) for x, other in pairs]


class ModelRunner:
    """A model's compiled functions for one dtype, which all its engines and evaluations share.

    Methods that write to a KV cache return it, and the caller must not use the argument again.
    """

    def __init__(self, backbone: NanochatBackbone, dtype: str) -> None:
        self.backbone, self.dtype, self.architecture = backbone, dtype, backbone.architecture
        self._variables: list[keras.Variable] = []
        self.release_weights()
        self._allocate_cache = jit.jit_function(
            lambda shape: kv_cache.allocate_cache(self.architecture, shape[0], shape[1], dtype),
            static=0,
        )
        self._resize_cache = jit.jit_function(kv_cache.resize_cache, static=2)
        self.is_finite = jit.jit_function(lambda array: keras.ops.isfinite(array).all())
        self._copy_sequence = jit.jit_function(_copy_sequence, donate=0)

    def release_weights(self) -> None:
        """Frees the packed copy of the kernels, and the `prefill.CachedPrefix`es made with it."""
        self.prefixes: list = []
        self._weights: Weights | None = None
        self._unchanged_checks: list[Callable[[], bool]] = []

    def get_packed_weights(self) -> Weights:
        """Returns the weights for the compiled functions, packed again only if they changed."""
        self.backbone.check_distribution()
        with _LOCK:
            variables = self.backbone.weights
            if list(map(id, variables)) != list(map(id, self._variables)):  # after LoRA or int8
                self._variables, self._weights = variables, None
                self._compile_functions()
            if self._weights is None or not all(check() for check in self._unchanged_checks):
                self.release_weights()
                layers = self.backbone.get_dense_layers()
                kernel_paths = {get_stored_kernel(dense).path for dense in layers}
                self._weights = (
                    quantization.pack_kernels(self.backbone, self.dtype),
                    {v.path: v.value for v in variables if v.path not in kernel_paths},
                )
                self._unchanged_checks = list(map(jit.make_unchanged_check, variables))
            return self._weights

    def _compile_functions(self) -> None:
        def call_backbone(linear: Linear, cache: KVCache, ids: Tensor, starts: Tensor) -> tuple:
            return self.backbone.compute_cached_hidden_states(
                ids, cache, starts, self.dtype, linear
            )

        def prefill_chunk(*args: Any) -> tuple[tuple, KVCache]:
            """Discards the hidden states, so that most of the last layer is compiled away."""
            return (), call_backbone(*args)[1]

        def compute_hidden_states(*args: Any) -> tuple[Tensor, KVCache]:
            hidden, cache = call_backbone(*args)
            return jit.replicate_array(keras.ops.cast(hidden, "float32")), cache

        def compute_next_logits(
            linear: Linear, cache: KVCache, token_ids: Tensor, positions: Tensor
        ) -> tuple[Tensor, KVCache]:
            hidden, cache = call_backbone(linear, cache, token_ids[:, None], positions)
            return self.backbone.exit.compute_logits(hidden[:, -1], linear), cache

        def compile_scorer(score: Function) -> Function:
            """Makes `score(logits, ids)` a function of weights, `[N, C]` hidden states and ids."""

            def score_hidden_states(linear: Linear, _: tuple, hidden: Tensor, ids: Tensor) -> tuple:
                hidden = keras.ops.cast(hidden, self.dtype)
                scores = score(self.backbone.exit.compute_logits(hidden, linear), ids)
                return keras.tree.map_structure(jit.replicate_array, scores), ()

            compiled = jit.jit_layers(self._make_stateless(score_hidden_states))
            return lambda weights, hidden, ids: compiled(weights, (), hidden, ids)[0]

        self._prefill_chunk = jit.jit_layers(self._make_stateless(prefill_chunk))
        self._compute_hidden_states = jit.jit_layers(self._make_stateless(compute_hidden_states))
        self.score_targets = compile_scorer(sampling.score_targets)
        self.compute_logprob_records = compile_scorer(sampling.compute_logprob_records)
        forward = self._make_stateless(compute_next_logits)
        self.compute_next_logits = jit.jit_layers(forward, is_in_loop=True)
        self.decode_loop = decode_step.compile_decode_loop(self.compute_next_logits)

    def _make_stateless(self, function: Function) -> Function:
        """Turns `function(linear, *args)` into a function of `(weights, *args)`."""

        def call_stateless(weights: Weights, *args: Any) -> Any:
            kernels, values = weights
            merged = quantization.list_merged_layers(self.backbone)
            linear = functools.partial(quantization.apply_packed_linear, kernels, merged=merged)
            with _LOCK, keras.StatelessScope() as scope:
                for variable in self._variables:
                    if variable.path in values:
                        scope.add_update((variable, values[variable.path]))
                return function(linear, *args)

        call_stateless.__name__ = function.__name__  # Profiles and compile logs show it.
        return call_stateless

    def decode(
        self,
        weights: Weights,
        cache: KVCache,
        state: decode_step.DecodeState,
        inputs: decode_step.DecodeInputs,
        strategy: int,
    ) -> tuple[list[np.ndarray], KVCache]:
        """Runs one compiled call. Returns its `output_ids` and `logprob_records`, and the cache."""
        step_count = int(inputs.step_limits.max())
        state, cache = self.decode_loop(weights, cache, state, inputs, int(strategy), step_count)
        outputs = state.output_ids, state.logprob_records
        return list(map(keras.ops.convert_to_numpy, outputs)), cache

    def compute_buffer_sizes(self, capacity: int) -> tuple[int, ...]:
        """Returns the slot count of each array of a cache, for positions below `capacity`."""
        sizes = kv_cache.compute_buffer_sizes(self.architecture, capacity)
        return sizes if self.backbone.supports_kv_cache else sizes[:1]

    def allocate_cache(self, batch_size: int, capacity: int) -> KVCache:
        """Returns a zeroed cache."""
        return self._allocate_cache((batch_size, self.compute_buffer_sizes(capacity)))

    def resize_cache(self, cache: KVCache, indices: Sequence[int], capacity: int) -> KVCache:
        """Returns a new cache with the sequences at `indices` of an old one."""
        sizes = self.compute_buffer_sizes(capacity)
        return self._resize_cache(cache, np.array(indices, "int32"), sizes)

    def copy_sequence(self, cache: KVCache, index: int, source: KVCache, origin: int) -> KVCache:
        """Overwrites sequence `index` of `cache` with sequence `origin` of `source`."""
        indices = np.array(index, "int32"), np.array(origin, "int32")
        return self._copy_sequence(cache, source, *indices)

    def compute_cache_bytes(self, capacity: int) -> int:
        """Returns the size of one sequence's cache."""
        slot_count = sum(kv_cache.compute_buffer_sizes(self.architecture, capacity)[1:])
        return slot_count * self.architecture.key_value_dim * (4 if self.dtype == "float32" else 2)

    def prefill_chunks(
        self, weights: Weights, cache: KVCache, ids: TokenSequences, sizes: list[int], start: int
    ) -> KVCache:
        """Writes sequences of `ids` from position `start` on, in a call for each of `sizes`."""
        for chunk in _iterate_chunks(ids, [start] * len(ids), len(cache[0]), sizes):
            _, cache = self._prefill_chunk(weights, cache, *chunk)
        return cache

    def prefill(self, weights: Weights, cache: KVCache, sequences: TokenSequences) -> KVCache:
        """Writes `sequences`, of which a remainder of up to half a chunk goes in short chunks."""
        offsets = range(PREFILL_CHUNK_SIZE // 2, max(map(len, sequences)), PREFILL_CHUNK_SIZE)
        sizes, length = [PREFILL_CHUNK_SIZE] * len(offsets), PREFILL_CHUNK_SIZE * len(offsets)
        cache = self.prefill_chunks(weights, cache, sequences, sizes, 0)
        suffixes, starts = [x[length:] for x in sequences], [len(x[:length]) for x in sequences]
        return self.extend_sequences(weights, cache, suffixes, starts)[1]

    def extend_sequences(
        self,
        weights: Weights,
        cache: KVCache,
        sequences: TokenSequences,
        starts: Sequence[int],
        chunk_size: int = SHORT_CHUNK_SIZE,
    ) -> tuple[np.ndarray, KVCache]:
        """Returns the `[B, T, C]` hidden states of `sequences` from `starts` on, and the cache."""
        outputs = [np.zeros((len(cache[0]), 0, self.architecture.hidden_dim), "float32")]
        chunk_sizes = [chunk_size] * math.ceil(max(map(len, sequences)) / chunk_size)
        for chunk in _iterate_chunks(sequences, starts, len(cache[0]), chunk_sizes):
            hidden, cache = self._compute_hidden_states(weights, cache, *chunk)
            outputs.append(hidden)
        return np.concatenate(list(map(keras.ops.convert_to_numpy, outputs)), axis=1), cache


def select_default_dtype(is_int8: bool = False) -> str:
    """Returns bfloat16 on an accelerator that has it, as in upstream, and otherwise float32.

    With int8 weights, a CPU that has bfloat16 uses it too.
    """
    device = backends.devices.get_device_info()
    use_bfloat16 = device.has_bfloat16 and (device.platform != "cpu" or is_int8)
    return "bfloat16" if use_bfloat16 else "float32"


def get_model_runner(lm: LanguageModel, dtype: str | None = None) -> ModelRunner:
    """Returns the model's runner for `dtype`, by default the model's dtype if it was given one."""
    backbone, runners = lm.backbone, lm.runner_cache.runners
    if dtype is None:
        dtype = backbone.compute_dtype if backbone.has_explicit_dtype else select_default_dtype()
    return runners.get(dtype) or runners.setdefault(dtype, ModelRunner(backbone, dtype))


def _iterate_chunks(
    sequences: TokenSequences, starts: Sequence[int], batch_size: int, chunk_sizes: list[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields `[batch_size, chunk_size]` token ids and their positions.

    All padding takes the position after a sequence's end, which its next token overwrites.
    """
    ids, positions = np.zeros((2, batch_size, sum(chunk_sizes)), "int32")
    for index, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
        ids[index, : len(sequence)] = sequence[: ids.shape[1]]
        positions[index] = start + np.arange(ids.shape[1]).clip(max=len(sequence))
    for start, end in itertools.pairwise(itertools.accumulate(chunk_sizes, initial=0)):
        yield ids[:, start:end].copy(), positions[:, start:end].copy()
