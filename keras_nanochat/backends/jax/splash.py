"""Splash, JAX's attention kernel for TPUs. It skips the blocks that a window hides."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

from keras_nanochat.backends.common import Function, Tensor
from keras_nanochat.backends.jax.devices import is_interpret_mode
from keras_nanochat.backends.jax.gradients import define_gradient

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
