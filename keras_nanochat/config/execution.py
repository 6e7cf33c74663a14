"""The requested and the resolved settings of a training step."""

import dataclasses
from typing import NamedTuple

from keras_nanochat.utils.integers import check_range

PRECISIONS = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class ExecutionOptions:
    """The arguments of `NanochatCausalLM.compile`. The planner resolves those that are None."""

    micro_batch_size: int | None = None
    precision: str | None = None
    recompute: bool | None = None
    matmul_dtype: str | None = None
    eager: bool | None = None
    attention_block_size: int | None = None

    def __post_init__(self) -> None:
        if self.micro_batch_size is not None:
            check_range("micro_batch_size", self.micro_batch_size, 1)
        if self.precision not in (None, *PRECISIONS):
            raise ValueError(f"precision={self.precision!r} must be one of {PRECISIONS}.")
        if (dtype := self.matmul_dtype) not in (None, "float8", "int8"):
            raise ValueError(f'matmul_dtype={dtype!r} must be "float8", "int8" or None.')
        if (size := self.attention_block_size) is not None and (size < 1 or size % 128):
            raise ValueError(f"attention_block_size={size} must be a positive multiple of 128.")


class ExecutionPlan(NamedTuple):
    """How a step is computed. Only the dtypes change its result by more than rounding error."""

    dtype: str
    micro_batch_size: int  # sequences per replica and forward pass
    recompute: bool = False  # activation checkpointing
    chunk_logits: int = 2**26  # maximum number of logits in memory
    matmul_dtype: str | None = None  # "float8" or "int8"
    skip_masked_tokens: bool = True  # whether the loss sorts tokens to skip those of weight 0
    gather_tables: bool = False  # all-gather sharded embedding tables once a step, like kernels
    attention_block_size: int | None = None  # for Splash attention; None takes its defaults
    compile_regions: bool = False  # on torch, whether to use `torch.compile`
