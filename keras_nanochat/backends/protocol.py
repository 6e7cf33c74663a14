"""The interface that `backends.jax` and `backends.torch` implement, one protocol for each module.

Shape letters: B batch, T tokens, H query heads, K key-value heads, D head size, S cache slots.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import keras

from keras_nanochat.backends import common
from keras_nanochat.backends.common import CallRegion, Function, Tensor, Variables
from keras_nanochat.config.execution import ExecutionPlan


class Attention(Protocol):
    """Attention without a KV cache."""

    def select_attention_kernel(
        self, dtype: str, head_dim: int, use_document_mask: bool = False
    ) -> common.AttentionKernel:
        """Returns the kernel that `compute_attention` uses. There is no fallback if it fails."""

    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int,
        block_size: int | None = None,
        document_ids: Tensor = None,
    ) -> Tensor:
        """Computes causal attention in which a query sees itself and the `window` keys before it.

        `query` is `[B, T, H, D]` and already scaled. `key` and `value` are `[B, T, K, D]`.
        `block_size` applies only to Splash. With `[B, T]` `document_ids`, a query sees only keys
        with its own id.
        """


class Devices(Protocol):
    """Device setup and properties."""

    def initialize_backend(self) -> None:
        """Configures the backend before its first compilation. Further calls change nothing."""

    def get_device_info(self) -> common.DeviceInfo:
        """Returns the properties of the devices that Keras computes on."""

    def record_profile(self, directory: Path) -> AbstractContextManager:
        """Returns a context that writes a trace for Perfetto to `directory`."""


class Distributed(Protocol):
    """Multi-process runs."""

    def initialize_processes(self, coordinator: str, count: int | None, index: int | None) -> None:
        """Connects process `index` of `count` to the others. "auto" finds them on Cloud TPU."""

    def join_launched_processes(self) -> None:
        """Connects to the other processes of a TPU slice or of `torchrun`, if there are any."""

    def get_data_shard(self) -> tuple[int, int]:
        """Returns the index of the shard of each batch that this process loads, and their count.

        JAX has a shard for each host. On torch every process loads whole batches, as one JAX
        process does for its devices, so that the number of devices does not change the batches.
        """

    def is_shard_writer(self) -> bool:
        """Returns whether this process writes its arrays and data position to a checkpoint."""

    def broadcast_object[T](self, value: T) -> T:
        """Returns process 0's result of a computation that every process did on its own."""

    def get_process_index(self) -> int:
        """Returns this process's index."""

    def get_process_count(self) -> int:
        """Returns the number of processes."""

    def is_primary_process(self) -> bool:
        """Returns whether this is process 0, which writes files for all."""

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """Returns the elementwise maximum over all processes. Blocks until all call it."""

    def gather_variables(self, variables: Variables) -> AbstractContextManager:
        """Returns a context in which process 0 can read sharded variables. All must enter it."""

    def get_checkpoint_value(self, variable: keras.Variable, is_mutable: bool = False) -> Tensor:
        """Returns the value for Orbax. `is_mutable` means that training goes on during the save."""


class Gradients(Protocol):
    """Differentiation."""

    def checkpoint_activations(self, function: Function) -> Function:
        """Returns `function` with only its inputs stored for the backward pass."""

    def define_gradient(self, forward: Function, backward: Function) -> Function:
        """Returns a function with a custom gradient.

        `forward(*inputs)` returns the output and a tuple of residuals, and
        `backward(residuals, output_gradient)` returns a gradient or None for each input.
        """

    def accumulate_gradients(
        self,
        loss: Function,
        batch: Sequence[Tensor],
        *,
        weights: Variables,
        embedding_tables: Variables,
        trainable: Variables,
        plan: ExecutionPlan,
        call_region: CallRegion = ...,
        has_outputs: bool = ...,
        state: Variables = ...,
    ) -> tuple[Tensor, list[Tensor]]:
        """Sums `loss(embeddings, *micro_batch)` and its gradients with respect to `trainable`.

        `batch[0]` holds token ids, and `embeddings` has each table's lookup of them. A lookup
        outside the differentiated function avoids a table-sized gradient for each micro-batch.
        With `has_outputs`, `loss` also returns an array with one row per sequence, and the first
        result is `(sum, all rows)`.

        `loss` may assign the `state` variables, which pass from one micro-batch to the next. The
        replicas' changes are added if a variable's `aggregation` is "sum", and otherwise averaged.
        """


class Jit(Protocol):
    """Compilation of inference functions, once for each set of shapes."""

    def jit_function(
        self, function: Function, donate: int | None = None, static: int | None = None
    ) -> Function:
        """Compiles a small function. The argument at index `donate` may be overwritten."""

    def jit_layers(self, function: Function, is_in_loop: bool = False) -> Function:
        """Compiles `function(weights, cache, *inputs)`, which returns a result and the cache."""

    def fuse_kernels(self, function: Function) -> Function:
        """Prepares a pure function for the step of `jit_loop`, as `is_in_loop` does for layers."""

    def jit_loop(self, step: Function, condition: Function, max_steps: int) -> Function:
        """Compiles a loop of `state, cache = step(weights, cache, state, inputs, branch)`.

        The result takes those arguments and `step_count`, and returns the last state and the cache.
        `condition(state, inputs)` must be False after `step_count` steps. A device that cannot
        branch runs on for up to `max_steps` steps, and compiles each value of the integer `branch`.
        """

    def prefers_merged_arrays(self) -> bool:
        """Returns whether decoding concatenates kernels and KV caches, to save kernel launches."""

    def switch_branch(self, index: Tensor, branches: Sequence[Function]) -> Tensor:
        """Returns `branches[index]()`, for an index that the host chose."""

    def cond(self, predicate: Tensor, true_fn: Function, false_fn: Function) -> Any:
        """Like `ops.cond`, except that a device that cannot branch always calls `true_fn`."""

    def replicate_array(self, array: Tensor) -> Tensor:
        """Returns `array` replicated on every device, so that every process can read it."""

    def make_unchanged_check(self, variable: keras.Variable) -> Callable[[], bool]:
        """Returns a function that tells whether `variable` still has its current value."""


class KVCacheOps(Protocol):
    """Operations on the `[B, K, S, D]` arrays of a KV cache. Writes are in place."""

    def shard_cache(self, array: Tensor) -> Tensor:
        """Shards the batch axis over the replicas, and the heads within each replica."""

    def write_entries(self, array: Tensor, slots: Tensor, entries: Tensor) -> Tensor:
        """Writes `[B, T, K, D]` entries to `[B, T]` slots."""

    def copy_sequence(self, array: Tensor, index: Tensor, source: Tensor, origin: Tensor) -> Tensor:
        """Sets `array[index]` to `source[origin]`."""

    def compute_cached_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor
    ) -> Tensor:
        """Computes attention of scaled `[B, T, H, D]` queries under a `[B, T, S]` mask."""


class Matmul(Protocol):
    """Matrix multiplication."""

    def compute_matmul(self, left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
        """Returns `left @ right` or `left @ right.mT` in float32."""

    def compute_rounded_matmul(
        self, left: Tensor, right: Tensor, transpose_right: bool = False
    ) -> Tensor:
        """Like `compute_matmul`, but in the operands' dtype wherever that is faster."""

    def compute_scaled_matmul(
        self, left: common.Quantized, right: common.Quantized, dtype: Any, is_forward: bool = False
    ) -> Tensor:
        """Multiplies 8-bit `(values, scale)` pairs. The forward pass uses fast accumulation."""

    def compute_tanh(self, logits: Tensor) -> Tensor:
        """Returns tanh, for the soft cap."""

    def compute_row_mean(self, values: Tensor) -> Tensor:
        """Returns the mean over the last axis, in a shape that broadcasts against `values`."""

    def materialize(self, values: Tensor, min_size: int = ...) -> Tensor:
        """Returns `values`, which a GPU's compiler must store if it has `min_size` elements."""

    def compute_linear(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        """Returns `inputs @ kernel` in the dtype that both have."""

    def pack_kernel(self, kernel: keras.Variable, dtype: str) -> Tensor:
        """Returns `kernel` in `dtype`, in the layout that is fastest for few tokens."""

    def can_fuse_kernel_cast(self, dtype: Any) -> bool:
        """Returns whether a matmul can cast an int8 kernel to `dtype` without copying it."""

    def compute_packed_linear(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        """Like `compute_linear` for a packed kernel, without a gradient. int8 gives int32."""


class Sharding(Protocol):
    """The mesh of the active `keras.distribution`."""

    SHARDS_WEIGHTS: bool  # If False, only batches and optimizer state are sharded.

    def arrange_devices(self, shape: tuple[int, ...]) -> Any:
        """Returns the devices in `shape`, with replicas first. No replica spans processes."""

    def get_replica_count(self) -> int:
        """Returns the size of the mesh's batch axis."""

    def get_device_count(self) -> int:
        """Returns the number of devices in the mesh."""

    def is_on_current_mesh(self, variable: keras.Variable) -> bool:
        """Returns whether `variable` was created on the active mesh, or on one device if none."""

    def is_sharded_over_replicas(self, variable: keras.Variable) -> bool:
        """Returns whether each replica holds only a shard of `variable`."""

    def get_state_layout(self, variable: keras.Variable) -> keras.distribution.TensorLayout | None:
        """Returns the layout of an optimizer slot with the shape of `variable`."""

    def map_matrices(
        self, function: Function, matrices: Tensor, state: Tensor, variable: keras.Variable
    ) -> tuple[Tensor, Tensor]:
        """Returns `function(matrices, state)`, with each matrix unsharded on one device only.

        The stack `matrices` and its result are sharded like the optimizer slots of `variable`.
        `state` is a small, replicated stack of the same length.
        """


class TrainStep(Protocol):
    """Code that reads and assigns Keras variables."""

    def adapt_step(self, step: Function) -> Function:
        """Gives `step(model, batch)` the signature of the backend's `keras.Model.train_step`."""

    def get_state(self, model: keras.Model) -> Any:
        """Returns the variables' values on JAX. On torch, a step changes the variables in place."""

    def set_state(self, model: keras.Model, state: Any) -> None:
        """Assigns the state that a compiled step returned to the variables."""

    def compile_train_step(self, model: keras.Model, state: Any, data: tuple) -> Function:
        """Returns `compiled_step(state, data)`, which returns the logs and the new state.

        If the step exceeds device memory, JAX raises `StepMemoryError` here, and torch in the call.
        """

    def call_predict_function(self, model: keras.Model, function: Function, data: Any) -> Any:
        """Returns the outputs of Keras's `predict_function` for one batch."""

    def make_test_function(self, model: keras.Model) -> Function:
        """Returns the function that Keras's `evaluate` calls for each batch."""

    def is_concrete(self, value: object) -> bool:
        """Returns whether `value` can be read now, and so is not being traced."""

    def create_region_compiler(self) -> CallRegion:
        """Returns a `call_region` function with its own cache of compiled regions."""

    def apply_gradients_if(
        self, condition: Tensor, optimizer: Any, gradients: list, weights: list, call: CallRegion
    ) -> None:
        """Updates the weights and the optimizer if `condition` holds, and otherwise neither."""

    def scan_prefix(
        self, step_count: Tensor, function: Function, carry: Any, inputs: list
    ) -> tuple:
        """Like `ops.scan`, for steps that give zeros after the first `step_count` (None: all)."""

    def compile_stateless(self, function: Function, variables: Variables) -> Function:
        """Compiles a function that reads `variables`. New values for them compile nothing."""

    def sync_model_state(self, model: keras.Model) -> None:
        """Brings the variables of `model` up to date during one of Keras's own loops."""
