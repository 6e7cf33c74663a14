"""The model's layers as a few compiled functions over a KV cache."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, jit
from keras_nanochat.backends.common import Function
from keras_nanochat.generation import decode_step, logprobs, sampling
from keras_nanochat.model import kv_cache
from keras_nanochat.model.extensions import packed_weights
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE, KVCache
from keras_nanochat.model.ops import Linear, get_stored_kernel

type Weights = tuple[dict[str, Tensor], dict[str, Tensor]]  # packed kernels, and other weights
type Texts = Sequence[Sequence[int]]  # token ids for each of the first sequences of a KV cache
SHORT_CHUNK_SIZE = 16  # tokens in one call, where a prefill chunk would be mostly padding
_LOCK = threading.RLock()  # Tracing is not thread-safe.


def _copy_sequence(cache: KVCache, index: Tensor, source: KVCache, origin: Tensor) -> KVCache:
    pairs = zip(cache, source, strict=True)
    return [backends.kv_cache.copy_sequence(x, index, other, origin) for x, other in pairs]


class ModelRunner:
    """A model's compiled functions for one dtype, which all its engines and evaluations share.

    A method that takes a cache and returns one has overwritten the one that it took.
    """

    def __init__(self, backbone: keras.Model, dtype: str) -> None:
        self.backbone, self.dtype, self.architecture = backbone, dtype, backbone.architecture
        self.is_on_cpu = backends.devices.get_device_info().platform == "cpu"
        self._variables: list[keras.Variable] = []
        self.release_weights()
        self._allocate_cache = jit.jit_function(
            lambda shape: kv_cache.allocate_cache(self.architecture, shape[0], shape[1], dtype),
            static=0,
        )
        self._resize_cache = jit.jit_function(kv_cache.resize_cache, static=2)
        self.copy_sequence = jit.jit_function(_copy_sequence, donate=0)

    def release_weights(self) -> None:
        """Frees the packed copy of the kernels. `get_packed_weights` creates it again."""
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
                    {x.path: packed_weights.pack_dense_kernel(x, self.dtype) for x in layers},
                    {v.path: v.value for v in variables if v.path not in kernel_paths},
                )
                self._unchanged_checks = list(map(jit.make_unchanged_check, variables))
            return self._weights

    def _compile_functions(self) -> None:
        def call_backbone(linear: Linear, cache: KVCache, ids: Tensor, starts: Tensor) -> tuple:
            return self.backbone.call_with_cache(ids, cache, starts, self.dtype, linear=linear)

        def prefill_chunk(*args: Any) -> tuple[tuple, KVCache]:
            """Discards the hidden states, so that most of the last layer is compiled away."""
            return (), call_backbone(*args)[1]

        def compute_hidden_states(*args: Any) -> tuple[Tensor, KVCache]:
            hidden, cache = call_backbone(*args)
            return jit.replicate_array(keras.ops.cast(hidden, "float32")), cache

        def compute_next_logits(linear: Linear, *args: Any) -> tuple[Tensor, KVCache]:
            hidden, cache = call_backbone(linear, *args)
            return self.backbone.exit.compute_logits(hidden[:, -1], linear), cache

        def compute_scores(linear: Linear, _: tuple, hidden: Tensor, targets: Tensor) -> tuple:
            logits = self.backbone.exit.compute_logits(keras.ops.cast(hidden, self.dtype), linear)
            return tuple(map(jit.replicate_array, sampling.score_targets(logits, targets))), ()

        self._prefill_chunk = jit.jit_layers(self._make_stateless(prefill_chunk))
        self._compute_hidden_states = jit.jit_layers(self._make_stateless(compute_hidden_states))
        self._compute_scores = jit.jit_layers(self._make_stateless(compute_scores))
        forward = self._make_stateless(compute_next_logits)
        self._compute_next_logits = jit.jit_layers(forward)
        condition = decode_step.should_continue
        self._decode = jit.jit_decode_loop(forward, decode_step.advance_state, condition)
        self._decode_with_logprobs = jit.jit_decode_loop(forward, logprobs.advance_state, condition)

    def _make_stateless(self, function: Function) -> Function:
        """Turns `function(linear, *args)` into a function of `(weights, *args)`."""

        def call_stateless(weights: Weights, *args: Any) -> Any:
            kernels, values = weights
            linear = functools.partial(packed_weights.apply_packed_linear, kernels)
            with _LOCK, keras.StatelessScope() as scope:
                for variable in self._variables:
                    if variable.path in values:
                        scope.add_update((variable, values[variable.path]))
                return function(linear, *args)

        call_stateless.__name__ = function.__name__  # Profiles and compile logs show it.
        return call_stateless

    def compute_next_logits(
        self, weights: Weights, cache: KVCache, token_ids: np.ndarray, starts: np.ndarray
    ) -> tuple[Tensor, KVCache]:
        """Returns the logits after `[B]` more tokens, and the cache."""
        return self._compute_next_logits(weights, cache, token_ids[:, None], starts)

    def decode(
        self,
        weights: Weights,
        cache: KVCache,
        state: decode_step.DecodeState,
        inputs: decode_step.DecodeInputs,
        strategy: int,
    ) -> tuple[np.ndarray, KVCache]:
        """Returns the `[N, B]` output ids of one compiled call of several steps, and the cache.

        For a state from `logprobs.widen_state`, it returns a record in place of each id.
        """
        decode = self._decode if state.output_ids.ndim == 2 else self._decode_with_logprobs
        max_steps = int(inputs.step_limits.max())
        output_ids, cache = decode(weights, cache, state, inputs, strategy, max_steps)
        return keras.ops.convert_to_numpy(output_ids), cache

    def score_targets(self, weights: Weights, hidden: np.ndarray, targets: np.ndarray) -> tuple:
        """Returns each target's loss for `[N, C]` hidden states, and whether it is the argmax."""
        return self._compute_scores(weights, (), hidden, targets)[0]

    def allocate_cache(self, batch_size: int, capacity: int) -> KVCache:
        """Returns a cache for positions below `capacity`."""
        sizes = kv_cache.compute_buffer_sizes(self.architecture, capacity)
        return self._allocate_cache((batch_size, sizes))

    def resize_cache(self, cache: KVCache, indices: Sequence[int], capacity: int) -> KVCache:
        """Returns a new cache with the sequences at `indices` of an old one."""
        sizes = kv_cache.compute_buffer_sizes(self.architecture, capacity)
        return self._resize_cache(cache, np.array(indices, "int32"), sizes)

    def compute_cache_bytes(self, capacity: int) -> int:
        """Returns the size of one sequence's cache."""
        slot_count = sum(kv_cache.compute_buffer_sizes(self.architecture, capacity))
        return slot_count * self.architecture.key_value_dim * (4 if self.dtype == "float32" else 2)

    def prefill(
        self,
        weights: Weights,
        cache: KVCache,
        texts: Texts,
        use_short_chunks: bool = False,
        chunk_size: int = PREFILL_CHUNK_SIZE,
    ) -> KVCache:
        """Writes `texts` to the cache, whose capacity must also hold the last chunk's padding.

        `use_short_chunks` leaves a remainder of up to half a chunk to `extend_sequences`, which
        costs a further compilation.
        """
        length = max(map(len, texts))
        if use_short_chunks and length % chunk_size <= chunk_size // 2:
            length -= length % chunk_size
        prefixes = [text[:length] for text in texts]
        for chunk in _iterate_chunks(prefixes, [0] * len(texts), len(cache[0]), chunk_size):
            _, cache = self._prefill_chunk(weights, cache, *chunk)
        if suffixes := [text[length:] for text in texts if use_short_chunks]:
            _, cache = self.extend_sequences(weights, cache, suffixes, list(map(len, prefixes)))
        return cache

    def extend_sequences(
        self, weights: Weights, cache: KVCache, texts: Texts, starts: Sequence[int]
    ) -> tuple[np.ndarray, KVCache]:
        """Returns the `[B, T, C]` hidden states of `texts` at positions `starts`, and the cache."""
        outputs = [np.zeros((len(cache[0]), 0, self.architecture.hidden_dim), "float32")]
        for chunk in _iterate_chunks(texts, starts, len(cache[0]), SHORT_CHUNK_SIZE):
            hidden, cache = self._compute_hidden_states(weights, cache, *chunk)
            outputs.append(hidden)
        return np.concatenate(list(map(keras.ops.convert_to_numpy, outputs)), axis=1), cache


class ModelRunnerCache:
    """Holds a model's runners by dtype. Keras would track a plain dictionary."""

    def __init__(self) -> None:
        self.runners: dict[str, ModelRunner] = {}


def get_model_runner(lm: keras.Model, dtype: str | None = None) -> ModelRunner:
    """Returns the model's runner for `dtype`.

    The default is the model's dtype if the user chose one. Otherwise it is bfloat16 on an
    accelerator that has it, as in upstream, and float32 elsewhere.
    """
    if dtype is None and not lm.backbone.has_explicit_dtype:
        device = backends.devices.get_device_info()
        dtype = "bfloat16" if device.has_bfloat16 and device.platform != "cpu" else None
    dtype, runners = dtype or lm.backbone.compute_dtype, lm.runner_cache.runners
    return runners.get(dtype) or runners.setdefault(dtype, ModelRunner(lm.backbone, dtype))


def _iterate_chunks(
    texts: Texts, starts: Sequence[int], batch_size: int, chunk_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields `[batch_size, chunk_size]` token ids and their `[batch_size]` start positions.

    An exhausted text stays at its end, where later tokens overwrite its padding.
    """
    for offset in range(0, max(map(len, texts)), chunk_size):
        ids, positions = np.zeros((batch_size, chunk_size), "int32"), np.zeros(batch_size, "int32")
        for index, (text, start) in enumerate(zip(texts, starts, strict=True)):
            chunk = text[offset : offset + chunk_size]
            ids[index, : len(chunk)], positions[index] = chunk, start + min(offset, len(text))
        yield ids, positions
