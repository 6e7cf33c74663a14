"""Selecting an attention kernel, and sharding it over the mesh.

`keras.ops.dot_product_attention` is not used, because under jit it silently skips Splash.
"""

import functools

import jax
import jax.numpy as jnp

from keras_nanochat.backends.common import AttentionKernel, Function, Tensor
from keras_nanochat.backends.jax import devices, sharding
from keras_nanochat.backends.jax.banded import compute_banded_attention


def select_attention_kernel(
    dtype: str, head_dim: int, use_document_mask: bool = False
) -> AttentionKernel:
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
    name = select_attention_kernel(query.dtype.name, query.shape[3], document_ids is not None).name
    kernel: Function = _compute_cudnn_attention if name == "cuDNN" else compute_banded_attention
    if name == "Splash":
        from keras_nanochat.backends.jax import splash  # Pallas is slow to import.

        kernel = functools.partial(splash.compute_splash_attention, block_size=block_size)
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
