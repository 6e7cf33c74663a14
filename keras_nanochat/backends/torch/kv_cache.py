"""KV cache operations."""

import torch

from keras_nanochat.backends.common import Tensor


def shard_cache(array: Tensor) -> Tensor:
    return array


def write_entries(array: Tensor, slots: Tensor, entries: Tensor) -> Tensor:
    # `ops.slice_update` would copy the array, and so would `scatter_` for bfloat16 on a CPU.
    batch_indices = torch.arange(len(array), dtype=slots.dtype, device=array.device)[:, None]
    array[batch_indices, :, slots] = entries.to(array.dtype)
    return array


def copy_sequence(array: Tensor, index: Tensor, source: Tensor, origin: Tensor) -> Tensor:
    return array.index_copy_(0, index.long()[None], source.index_select(0, origin[None]))


def compute_cached_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if query.shape[1] == 1 and (query.is_cuda or keys.dtype == torch.bfloat16):
        # The fused kernels are made for many queries. For one, plain matmuls are faster.
        scores = query.reshape(*keys.shape[:2], -1, keys.shape[3]) @ keys.mT
        weights = torch.where(mask[:, None], scores, -torch.inf).softmax(-1)
        return (weights @ values).reshape(query.shape)
    options = {"attn_mask": mask[:, None], "enable_gqa": query.shape[2] != keys.shape[1]}
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return sdpa(query.transpose(1, 2), keys, values, scale=1.0, **options).transpose(1, 2)
