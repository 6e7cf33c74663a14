"""KV cache operations. They are in place if the caller donates the array."""

import jax
import jax.numpy as jnp

from keras_nanochat.backends.common import Tensor
from keras_nanochat.backends.jax import devices, sharding
from keras_nanochat.backends.jax.matmul import compute_decode_matmul


def shard_cache(array: Tensor) -> Tensor:
    """Shards the batch axis over the replicas, and the heads within each replica."""
    if (mesh := sharding.get_mesh()) is None:
        return array
    batch_axis, replica_count = sharding.get_batch_axis(), sharding.get_replica_count()
    model_axes = tuple(name for name in mesh.axis_names if name != batch_axis)
    head_axes = model_axes if array.shape[1] % (mesh.size // replica_count) == 0 else ()
    spec = jax.P(batch_axis if len(array) % replica_count == 0 else None, head_axes or None)
    return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, spec))


def write_entries(array: Tensor, slots: Tensor, entries: Tensor) -> Tensor:
    """Writes `[B, T, K, D]` entries to `[B, T]` slots."""
    if slots.size == 1 and devices.get_platform() == "gpu":  # A scatter would add index kernels.
        update = entries.swapaxes(1, 2).astype(array.dtype)
        return shard_cache(jax.lax.dynamic_update_slice_in_dim(array, update, slots[0, 0], axis=2))
    # On a CPU, XLA turns a single write into an update that it repeats on a copy for each reader.
    if slots.size == 1 and devices.get_platform() == "cpu":
        slots, entries = slots.repeat(2, axis=1), entries.repeat(2, axis=1)
    is_unique = slots.shape[1] == 1  # Padding repeats a slot.

    def write_sequence(sequence: Tensor, slots: Tensor, entries: Tensor) -> Tensor:
        entries = entries.swapaxes(0, 1).astype(array.dtype)
        return sequence.at[:, slots].set(
            entries, unique_indices=is_unique, mode="promise_in_bounds"
        )

    return shard_cache(jax.vmap(write_sequence)(array, slots, entries))


def copy_sequence(array: Tensor, index: Tensor, source: Tensor, origin: Tensor) -> Tensor:
    """Sets `array[index]` to `source[origin]`."""
    entries = jax.lax.dynamic_index_in_dim(source, origin)
    return shard_cache(jax.lax.dynamic_update_index_in_dim(array, entries, index, 0))


def compute_cached_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Computes attention of scaled `[B, T, H, D]` queries under a `[B, T, S]` mask."""
    batch_size, length, _, head_dim = query.shape
    grouped = query.swapaxes(1, 2).reshape(batch_size, keys.shape[1], -1, head_dim)
    mask = jnp.tile(mask, (1, grouped.shape[2] // length, 1))[:, None]
    scores = jnp.where(mask, compute_decode_matmul(grouped, keys, True), -jnp.inf)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    output = compute_decode_matmul(weights, values, False) / weights.sum(-1, keepdims=True)
    return output.reshape(batch_size, -1, length, head_dim).swapaxes(1, 2).astype(query.dtype)
