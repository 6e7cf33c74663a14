"""Gradient accumulation over micro-batches and replicas, with sparse embedding lookups.

The tables are never gathered. Each replica looks up its columns for all replicas' tokens, and one
all-to-all delivers them. The local shards are concatenated once a step, so that a micro-batch has
one gather, one scatter and one collective in each direction, whatever the number of tables.

XLA's partitioner would reduce gradients across the mesh inside the loops over micro-batches and
loss chunks. Here each replica runs the loops alone, inside one `shard_map`, and the collectives
along the batch axis are explicit. Tensor parallelism is still left to XLA.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import keras

from keras_nanochat.backends.common import CallRegion, Function, Tensor, Variables, call_directly
from keras_nanochat.backends.jax import devices, sharding
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.utils.logging import log_once

LANE_COUNT = 128  # A TPU gathers and scatters fastest in rows of a multiple of this.


def _concatenate_columns(arrays: Sequence[Tensor]) -> Tensor:
    padding = -sum(x.shape[-1] for x in arrays) % LANE_COUNT
    zeros = jnp.zeros((*arrays[0].shape[:-1], padding), arrays[0].dtype)
    return jnp.concatenate([*arrays, zeros], axis=-1)


def _split_columns(array: Tensor, widths: Sequence[int]) -> list[Tensor]:
    return jnp.split(array, list(itertools.accumulate(widths)), axis=-1)[:-1]


class EmbeddingExchange:
    """One step's lookups and gradients for R replicas.

    Args:
        shards: This replica's `[V, C/R]` columns of each table, by path.
        trainable_paths: The tables that need a gradient.
        axis: The mesh axis of the replicas.
        dtype: The dtype of the embeddings.
    """

    def __init__(
        self,
        shards: dict[str, Tensor],
        trainable_paths: Sequence[str],
        axis: str | None,
        dtype: str,
    ) -> None:
        self.axis = axis
        self.widths = {path: shard.shape[1] for path, shard in shards.items()}
        self.trainable_widths = {p: w for p, w in self.widths.items() if p in trainable_paths}
        self.table = _concatenate_columns([shard.astype(dtype) for shard in shards.values()])

    def gather_embeddings(self, token_ids: Tensor) -> dict[str, Tensor]:
        """Returns each table's `[B, T, C]` embeddings, given all replicas' `[R, B, T]` ids."""
        columns = jax.lax.all_to_all(self.table[token_ids], self.axis, 0, 0)
        parts = _split_columns(columns, list(self.widths.values()))
        return {
            path: jnp.moveaxis(part, 0, 2).reshape(*token_ids.shape[1:], -1)
            for path, part in zip(self.widths, parts, strict=True)
        }

    def create_accumulator(self) -> Tensor:
        """Returns zeros for the gradients of the trainable tables' shards."""
        width = sum(self.trainable_widths.values())
        return jnp.zeros((len(self.table), width + -width % LANE_COUNT), jnp.float32)

    def add_gradients(self, total: Tensor, token_ids: Tensor, gradients: dict) -> Tensor:
        """Adds the gradients of the result of `gather_embeddings` to the accumulator `total`."""
        if not self.trainable_widths:
            return total
        parts = [
            jnp.moveaxis(gradients[path].reshape(*token_ids.shape[1:], -1, width), 2, 0)
            for path, width in self.trainable_widths.items()
        ]
        columns = jax.lax.all_to_all(_concatenate_columns(parts), self.axis, 0, 0)
        return total.at[token_ids].add(columns.astype(jnp.float32))

    def split_accumulator(self, total: Tensor) -> dict[str, Tensor]:
        """Returns the gradient of each trainable table's shard."""
        parts = _split_columns(total, list(self.trainable_widths.values()))
        return dict(zip(self.trainable_widths, parts, strict=True))


def checkpoint_activations(function: Function) -> Function:
    """Returns `function` with only its inputs stored for the backward pass."""
    if devices.get_platform() != "gpu":
        return jax.checkpoint(function)
    # XLA would compute all weight gradients last, and keep every layer's activations until then.
    # The barrier's own gradient makes the input gradients wait for them.
    return jax.checkpoint(lambda *inputs: function(*jax.lax.optimization_barrier(inputs)))


def define_gradient(forward: Function, backward: Function) -> Function:
    """Returns a function with a custom gradient.

    `forward(*inputs)` returns the output and a tuple of residuals, and
    `backward(residuals, output_gradient)` returns a gradient or None for each input.
    """
    function = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
    function.defvjp(forward, backward)
    return function


def accumulate_gradients(
    loss: Function,
    batch: Sequence[Tensor],
    *,
    weights: Variables,
    embedding_tables: Variables,
    trainable: Variables,
    plan: ExecutionPlan,
    call_region: CallRegion = call_directly,
    has_outputs: bool = False,
    state: Variables = (),
) -> tuple[Tensor, list[Tensor]]:
    """Sums `loss(embeddings, *micro_batch)` and its gradients with respect to `trainable`.

    `batch[0]` holds token ids, and `embeddings` has each table's lookup of them. A lookup
    outside the differentiated function avoids a table-sized gradient for each micro-batch.
    With `has_outputs`, `loss` also returns an array with one row per sequence, and the first
    result is `(sum, all rows)`.

    `loss` may assign the `state` variables, which pass from one micro-batch to the next. The
    replicas' changes are added if a variable's `aggregation` is "sum", and otherwise averaged.
    """
    axis, replica_count = sharding.get_batch_axis(), sharding.get_replica_count()
    micro_batch_size = plan.micro_batch_size
    if replica_count > 1 and (paths := [v.path for v in state if v.aggregation == "none"]):
        # As in Keras, the layers then see the sequences of all replicas, and XLA partitions them.
        log_once(f'The step is slower because {paths[0]} has no aggregation="mean" or "sum".')
        axis, replica_count, micro_batch_size = None, 1, micro_batch_size * replica_count
    shardings = {v.path: WeightSharding(v, axis) for v in weights}
    table_paths, trainable_paths = [v.path for v in embedding_tables], [v.path for v in trainable]
    has_replicas = replica_count > 1
    sharded_paths = [p for p in table_paths if has_replicas and shardings[p].dimension is not None]
    exchanged_paths = [
        p for p in sharded_paths if shardings[p].dimension and not plan.gather_tables
    ]
    local_table_paths = [path for path in table_paths if path not in exchanged_paths]

    def compute_loss(
        trainable_values: dict, frozen_values: dict, state_values: list, micro_batch: list
    ) -> tuple:
        values = frozen_values | trainable_values
        with keras.StatelessScope(collect_losses=True) as scope:
            for variable in weights:
                if variable.path not in table_paths:
                    scope.add_update((variable, values[variable.path]))
            for update in zip(state, state_values, strict=True):
                scope.add_update(update)
            result = loss([values[path] for path in table_paths], *micro_batch)
            value, outputs = result if has_outputs else (result, None)
            return value, (outputs, [variable.value for variable in state])

    differentiate_loss = jax.value_and_grad(compute_loss, has_aux=True)

    def gather_weight(path: str, shard: Tensor) -> Tensor:
        """Casts a matrix before the all-gather. Scalars keep their precision."""
        if path in table_paths and path not in sharded_paths:
            return shard  # Casting a table costs more than casting its embeddings.
        is_matrix = shard.ndim == 2 and shard.dtype == jnp.float32
        return shardings[path].gather_weight(shard.astype(plan.dtype) if is_matrix else shard)

    def add_gradient(path: str, total: Tensor, token_ids: Tensor, gradient: Tensor) -> Tensor:
        gradient = gradient.astype(jnp.float32)
        return total.at[token_ids].add(gradient) if path in table_paths else total + gradient

    def run_replica(
        shards: dict[str, Tensor], initial_state: list, batch: Sequence[Tensor]
    ) -> tuple:
        micro_batches = [x.reshape(-1, micro_batch_size, *x.shape[1:]) for x in batch]
        # A sharded matrix is gathered once a step, and its gradient is scattered once.
        gathered = {p: gather_weight(p, x) for p, x in shards.items() if p not in exchanged_paths}
        exchange = all_token_ids = None
        if tables := {path: shards[path] for path in exchanged_paths}:
            exchange = EmbeddingExchange(tables, trainable_paths, axis, plan.dtype)
            all_token_ids = jax.lax.all_gather(micro_batches[0], axis, axis=1)

        def add_micro_batch(carry: tuple, inputs: tuple) -> tuple[tuple, Tensor]:
            (total, sums, table_sums, state_values), (micro_batch, all_token_ids) = carry, inputs
            token_ids = micro_batch[0]
            values = dict(gathered)
            values |= {p: gathered[p][token_ids].astype(plan.dtype) for p in local_table_paths}
            values |= exchange.gather_embeddings(all_token_ids) if exchange else {}
            trainable_values = {path: values.pop(path) for path in trainable_paths}
            (value, (outputs, state_values)), gradients = differentiate_loss(
                trainable_values, values, state_values, micro_batch
            )
            sums = {p: add_gradient(p, x, token_ids, gradients[p]) for p, x in sums.items()}
            if exchange:
                table_sums = exchange.add_gradients(table_sums, all_token_ids, gradients)
            return (total + value, sums, table_sums, state_values), outputs

        sums = {
            p: jnp.zeros(x.shape, "float32") for p, x in gathered.items() if p in trainable_paths
        }
        carry = jnp.float32(0), sums, exchange and exchange.create_accumulator(), initial_state
        carry, outputs = jax.lax.scan(add_micro_batch, carry, (micro_batches, all_token_ids))
        total, sums, table_sums, state_values = carry
        outputs = outputs.reshape(-1, *outputs.shape[2:]) if has_outputs else None
        if axis is None:
            return total, sums, state_values, outputs
        sums = {path: shardings[path].reduce_gradient(x) for path, x in sums.items()}
        sums |= exchange.split_accumulator(table_sums) if exchange else {}
        for index, (variable, initial) in enumerate(zip(state, initial_state, strict=True)):
            reduce = jax.lax.psum if variable.aggregation == "sum" else jax.lax.pmean
            change = reduce(state_values[index] - initial, axis)
            state_values[index] = initial + change.astype(initial.dtype)
        return jax.lax.psum(total, axis), sums, state_values, outputs

    run = run_replica
    if axis is not None and (mesh := sharding.get_mesh()) is not None:
        gradient_specs = {path: shardings[path].gradient_spec for path in trainable_paths}
        run = jax.shard_map(
            run_replica,
            mesh=mesh,
            in_specs=({path: x.spec for path, x in shardings.items()}, jax.P(), jax.P(axis)),
            out_specs=(jax.P(), gradient_specs, jax.P(), jax.P(axis)),
            axis_names={name for name, size in mesh.shape.items() if name == axis or size == 1},
            check_vma=False,
        )
    shards, initial_state = {v.path: v.value for v in weights}, [v.value for v in state]
    total, gradients, state_values, outputs = run(shards, initial_state, list(batch))
    for variable, value in zip(state, state_values, strict=True):
        variable.assign(value)
    return (total, outputs) if has_outputs else total, [gradients[path] for path in trainable_paths]


class WeightSharding:
    """How one weight and its gradient are sharded along the batch axis, and their collectives."""

    def __init__(self, variable: keras.Variable, axis: str | None) -> None:
        self.axis = axis
        self.dimension, self.spec = self._find_dimension(sharding.get_weight_axes(variable))
        gradient_axes = sharding.get_state_axes(variable)
        self.gradient_dimension, self.gradient_spec = self._find_dimension(gradient_axes)

    def _find_dimension(self, axes: sharding.Axes) -> tuple[int | None, jax.P]:
        dimension = axes.index(self.axis) if self.axis and self.axis in axes else None
        return dimension, jax.P(*(name if name == self.axis else None for name in axes))

    def gather_weight(self, shard: Tensor) -> Tensor:
        """Returns the weight without its sharding along the batch axis."""
        if self.dimension is None:
            return shard
        return jax.lax.all_gather(shard, self.axis, axis=self.dimension, tiled=True)

    def reduce_gradient(self, gradient: Tensor) -> Tensor:
        """Sums an unsharded gradient over the replicas, each keeping its shard of the result."""
        if (dimension := self.gradient_dimension) is None:
            return jax.lax.psum(gradient, self.axis)
        return jax.lax.psum_scatter(gradient, self.axis, scatter_dimension=dimension, tiled=True)
