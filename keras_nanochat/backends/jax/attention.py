"""The attention kernels, the choice among them, and their sharding over the mesh.

`keras.ops.dot_product_attention` is not used, because under jit it silently skips Splash.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

from keras_nanochat.backends.common import AttentionKernel, Function, Tensor, split_query_blocks
from keras_nanochat.backends.jax import devices, sharding
from keras_nanochat.backends.jax.devices import is_interpret_mode
from keras_nanochat.backends.jax.gradients import define_gradient
from keras_nanochat.backends.jax.matmul import (
    compute_matmul,
    compute_rounded_matmul,
    force_row_major,
)

LANE_COUNT = 128  # blocks and heads must be multiples of the TPU's vector width
# vorushin/tpuchat reports that on v6e 128 is slower than no Splash, 512 to 1,024 is best, and
# 2,048 overflows. The smaller of the best wastes less under a window of 512.
SLIDING_WINDOW_BLOCK_SIZE, FULL_ATTENTION_BLOCK_SIZE = 512, 1024
MAX_FUSED_BLOCK_COUNT = 4


def compute_splash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int,
    block_size: int | None = None,
    document_ids: Tensor = None,
) -> Tensor:
    """Computes causal attention of scaled `[B, T, H, D]` queries over `[B, T, K, D]` keys."""
    _, length, head_count, head_dim = query.shape
    is_full = window >= length - 1
    if block_size is None:
        # Larger blocks must not add padding, and in float32 they would need twice the VMEM.
        is_large = is_full and length % FULL_ATTENTION_BLOCK_SIZE == 0 and query.dtype.itemsize == 2
        block_size = FULL_ATTENTION_BLOCK_SIZE if is_large else SLIDING_WINDOW_BLOCK_SIZE
    block_size = min(block_size, length + -length % LANE_COUNT)
    # Added tokens come last, where causality hides them. Added channels are zero.
    padding = [(0, 0), (0, 0), (0, -length % block_size), (0, -head_dim % LANE_COUNT)]
    query, key, value = (jnp.pad(x.swapaxes(1, 2), padding) for x in (query, key, value))
    segment_ids = None
    if document_ids is not None:
        document_ids = jnp.pad(document_ids, [(0, 0), padding[2]])
        segment_ids = splash_attention.SegmentIds(document_ids, document_ids)
    shape = (query.shape[2],) * 2
    mask = (
        splash_attention.CausalMask(shape)
        if is_full
        else splash_attention.LocalMask(shape, (window, 0), 0)
    )
    # The fused backward pass stores a query gradient for each block of keys, whatever the window.
    is_fused = shape[0] <= MAX_FUSED_BLOCK_COUNT * block_size
    query_gradient_block_size = None if is_fused else block_size
    block_sizes = splash_attention.BlockSizes(
        block_q=block_size,
        block_kv=block_size,
        block_q_dkv=block_size,
        block_kv_dkv=block_size,
        block_q_dq=query_gradient_block_size,
        block_kv_dq=query_gradient_block_size,
        use_fused_bwd_kernel=is_fused,
    )
    interpret = is_interpret_mode()

    def run_kernel(*operands: Tensor) -> Tensor:
        # The kernel holds traced arrays, so it must be built in the trace that calls it.
        kernel = splash_attention.make_splash_mha_single_device(
            splash_attention.MultiHeadMask([mask] * head_count),
            block_sizes=block_sizes,
            interpret=interpret,
        )
        return jax.vmap(kernel)(*operands)

    run = _use_highest_precision(run_kernel) if query.dtype == jnp.float32 else run_kernel
    return run(query, key, value, segment_ids)[:, :, :length, :head_dim].swapaxes(1, 2)


def _use_highest_precision(kernel: Function) -> Function:
    """Splash's matmuls take the default precision, at which a TPU rounds float32 to bfloat16."""

    def run_forward(*operands: Tensor) -> tuple:
        with jax.default_matmul_precision("highest"):
            return jax.vjp(kernel, *operands)

    def run_backward(pull_back: Function, output_gradient: Tensor) -> tuple:
        with jax.default_matmul_precision("highest"):
            return pull_back(output_gradient)

    return define_gradient(run_forward, run_backward)


def compute_banded_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int, document_ids: Tensor = None
) -> Tensor:
    """Computes causal attention of scaled `[B, T, H, D]` queries over `[B, T, K, D]` keys."""
    group_size = query.shape[2] // key.shape[2]
    key, value = (jnp.repeat(x, group_size, axis=2) for x in (key, value))
    operands = (x.swapaxes(1, 2) for x in (query, key, value))
    return _compute_attention(*operands, document_ids, window).swapaxes(1, 2)


def _compute_dot(left: Tensor, right: Tensor, transpose_right: bool = False) -> Tensor:
    """Returns float32, rounded to float16 for such operands. bfloat16 would round too much."""
    matmul = compute_rounded_matmul if left.dtype == jnp.float16 else compute_matmul
    return matmul(left, right, transpose_right).astype(jnp.float32)


def _iterate_block_scores(
    query: Tensor, key: Tensor, document_ids: Tensor, window: int
) -> Iterator[tuple]:
    """Yields each block's slice of queries, slice of keys and masked scores."""
    for queries, keys in split_query_blocks(query.shape[2], window):
        positions = jnp.arange(queries.start, queries.stop)
        distance = positions[:, None] - jnp.arange(keys.start, keys.stop)
        scores = _compute_dot(query[:, :, queries], key[:, :, keys], transpose_right=True)
        visible = (distance >= 0) & (distance <= window)
        if document_ids is not None:
            visible &= document_ids[:, None, queries, None] == document_ids[:, None, None, keys]
        yield queries, keys, jnp.where(visible, scores, -jnp.inf)


def _compute_forward(
    query: Tensor, key: Tensor, value: Tensor, document_ids: Tensor, window: int
) -> tuple:
    outputs, log_sums = [], []
    for _, keys, scores in _iterate_block_scores(query, key, document_ids, window):
        max_scores = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - max_scores)
        total = weights.sum(-1, keepdims=True)
        outputs.append(compute_matmul(weights.astype(value.dtype), value[:, :, keys]) / total)
        log_sums.append(max_scores + jnp.log(total))
    output = jnp.concatenate(outputs, axis=2).astype(value.dtype)
    return output, (query, key, value, document_ids, output, jnp.concatenate(log_sums, axis=2))


def _compute_backward(window: int, residuals: tuple, d_output: Tensor) -> tuple:
    """Recomputes the weights as FlashAttention does (arXiv:2205.14135), and so stores none."""
    query, key, value, document_ids, output, log_sum = residuals
    dtype = query.dtype
    # The barrier stops XLA from sharing the scores with the forward pass, which would keep them.
    query, d_output = jax.lax.optimization_barrier((query, d_output))
    offset = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)
    d_query = []
    d_key = d_value = jnp.zeros(key.mT.shape, jnp.float32)  # [B, H, D, T]
    for queries, keys, scores in _iterate_block_scores(query, key, document_ids, window):
        weights = jnp.exp(scores - log_sum[:, :, queries])
        d_weights = _compute_dot(d_output[:, :, queries], value[:, :, keys], transpose_right=True)
        d_scores = (weights * (d_weights - offset[:, :, queries])).astype(dtype)
        d_query.append(_compute_dot(d_scores, key[:, :, keys]))
        padding = [(0, 0)] * 3 + [(keys.start, key.shape[2] - keys.stop)]
        d_key += jnp.pad(_compute_dot(query[:, :, queries].mT, d_scores), padding)
        d_value += jnp.pad(_compute_dot(d_output[:, :, queries].mT, weights.astype(dtype)), padding)
    # XLA would fold these transposes into a single block's matmuls, and then have no fast kernel.
    d_key, d_value = (force_row_major(x.astype(dtype)).mT for x in (d_key, d_value))
    return jnp.concatenate(d_query, axis=2).astype(dtype), d_key, d_value, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, document_ids: Tensor, window: int
) -> Tensor:
    return _compute_forward(query, key, value, document_ids, window)[0]


_compute_attention.defvjp(_compute_forward, _compute_backward)


def select_attention_kernel(
    dtype: str, head_dim: int, use_document_mask: bool = False
) -> AttentionKernel:
    """Returns the kernel that `compute_attention` uses. There is no fallback if it fails."""
    platform = devices.get_platform()
    if platform == "tpu":
        return AttentionKernel("Splash", "this is a TPU")
    if platform != "gpu":
        return AttentionKernel("banded", "JAX has no fused kernel for a CPU")
    if use_document_mask:
        return AttentionKernel("banded", "cuDNN's kernel needs a document mask as a dense bias")
    if dtype == "float32":
        return AttentionKernel("banded", "cuDNN's kernel does not take float32")
    if head_dim % 8 or head_dim > 128:
        return AttentionKernel("banded", "cuDNN's kernel needs heads of a multiple of 8, up to 128")
    if not devices.get_device_info().has_bfloat16:
        return AttentionKernel("banded", "cuDNN's kernel needs an NVIDIA GPU from Ampere on")
    return AttentionKernel("cuDNN", "this is a GPU that supports it")


def compute_attention(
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
    name = select_attention_kernel(query.dtype.name, query.shape[3], document_ids is not None).name
    kernel: Function = _compute_cudnn_attention if name == "cuDNN" else compute_banded_attention
    if name == "Splash":
        kernel = functools.partial(compute_splash_attention, block_size=block_size)
    return _shard_kernel(functools.partial(kernel, window=window), query, key, value, document_ids)


def _compute_cudnn_attention(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    local_window = None if window >= query.shape[1] - 1 else (window, 0)
    options = {"is_causal": True, "local_window_size": local_window, "implementation": "cudnn"}
    return jax.nn.dot_product_attention(query, key, value, scale=1.0, **options)


def _shard_kernel(
    kernel: Function, query: Tensor, key: Tensor, value: Tensor, document_ids: Tensor
) -> Tensor:
    """Gives each device its own sequences and heads, because XLA cannot partition a kernel."""

    def run_kernel(operands: list[Tensor], options: dict[str, Tensor]) -> Tensor:
        return kernel(*operands, **options)

    operands = [query, key, value]
    options = {} if document_ids is None else {"document_ids": document_ids}
    device_mesh, context = sharding.get_mesh(), jax.sharding.get_abstract_mesh()
    if device_mesh is None or set(context.manual_axes) == set(device_mesh.axis_names):
        return run_kernel(operands, options)
    auto_axes = [name for name in device_mesh.axis_names if name not in context.manual_axes]
    batch_size, _, head_count, _ = query.shape
    batch_axis, replica_count = sharding.get_batch_axis(), sharding.get_replica_count()
    head_axes = tuple(name for name in auto_axes if name != batch_axis)
    model_parallel = device_mesh.size // replica_count
    if key.shape[2] % model_parallel:
        # Groups would straddle devices. Give each query head its own keys, and add empty heads.
        padding = [(0, 0), (0, 0), (0, -head_count % model_parallel), (0, 0)]
        operands = [jnp.pad(x.repeat(head_count // x.shape[2], axis=2), padding) for x in operands]
    shards_batch = batch_axis in auto_axes and batch_size % replica_count == 0
    spec = jax.P(batch_axis if shards_batch else None, None, head_axes or None)
    sharded_kernel = jax.shard_map(
        run_kernel,
        mesh=context if context.manual_axes else device_mesh,
        in_specs=(spec, jax.P(batch_axis if shards_batch else None)),
        out_specs=spec,
        axis_names=set(auto_axes),
        check_vma=False,
    )
    return jax.jit(sharded_kernel)(operands, options)[:, :, :head_count]
