"""Attention through torch's fused kernels."""

import functools

import keras
import torch

from keras_nanochat.backends.common import AttentionKernel, Tensor, split_query_blocks
from keras_nanochat.backends.torch import xla


def _supports_flash_attention(dtype: torch.dtype, head_dim: int, device: torch.device) -> bool:
    if device.type != "cuda" or dtype != torch.bfloat16 or head_dim % 8 or head_dim > 128:
        return False
    is_built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    return is_built and torch.cuda.get_device_capability(device)[0] >= 8


def select_attention_kernel(
    dtype: str, head_dim: int, use_document_mask: bool = False
) -> AttentionKernel:
    if xla.is_lazy():
        return AttentionKernel("matmuls", "PyTorch/XLA decomposes SDPA into them")
    if use_document_mask:
        return AttentionKernel("SDPA in masked blocks", "FlashAttention takes no document mask")
    device = keras.ops.zeros(()).device
    if _supports_flash_attention(getattr(torch, dtype), head_dim, device):
        return AttentionKernel(
            "SDPA and FlashAttention", "they are torch's fused kernels for this GPU"
        )
    return AttentionKernel("SDPA", "it is torch's fused kernel")


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int,
    block_size: int | None = None,
    document_ids: Tensor = None,
) -> Tensor:
    if document_ids is not None:
        # Under a mask, SDPA on a GPU has a fused kernel only for equal head counts.
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
        return _compute_sdpa(query, key, value, window, document_ids)
    _, length, _, head_dim = query.shape
    if window < length - 1 and _supports_flash_attention(query.dtype, head_dim, query.device):
        return _compute_flash_attention(query, key, value, window)
    return _compute_sdpa(query, key, value, window)


def _compute_flash_attention(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    """Calls SDPA's FlashAttention kernel with a sliding window, which SDPA does not pass on."""
    return torch.ops.aten._flash_attention_forward(
        *(query, key, value, None, None, query.shape[1], key.shape[1]),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=1.0,
        window_size_left=window,
        window_size_right=0,
    )[0]


def _compute_sdpa(
    query: Tensor, key: Tensor, value: Tensor, window: int, document_ids: Tensor = None
) -> Tensor:
    length = query.shape[1]
    sdpa = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        scale=1.0,
        enable_gqa=query.shape[2] != key.shape[2],
    )
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if window >= length - 1 and document_ids is None:
        return sdpa(query, key, value, is_causal=True).transpose(1, 2)
    # SDPA has no window, and computes every score under a mask. Blocks leave most of them out.
    positions = torch.arange(length, device=query.device)
    outputs = []
    for query_slice, key_slice in split_query_blocks(length, window):
        distance = positions[query_slice, None] - positions[key_slice]
        visible = (distance >= 0) & (distance <= window)
        if document_ids is not None:
            query_ids = document_ids[:, None, query_slice, None]
            visible = visible & (query_ids == document_ids[:, None, None, key_slice])
        outputs.append(
            sdpa(query[:, :, query_slice], key[:, :, key_slice], value[:, :, key_slice], visible)
        )
    return torch.cat(outputs, dim=2).transpose(1, 2)
