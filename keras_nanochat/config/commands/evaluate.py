"""The flags of `eval`."""

import dataclasses
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from keras_nanochat.config.commands.fields import check_field_ranges
from keras_nanochat.utils.integers import check_range


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalSettings:
    """Score a model: bits per byte, CORE, or the chat tasks.

    Attributes:
        model: A run directory, preset or upstream checkpoint. For CORE, also a keras-hub preset.
        tasks: Some of bpb,core,arc_easy,arc_challenge,mmlu,gsm8k,humaneval,chatcore.
        data: A corpus for bpb, an eval bundle, or a directory of chat tasks (default: download).
            It may be a gs:// URL or a Hub dataset id.
        text_column: The column or JSON field that holds the corpus's documents.
        max_per_task: Maximum examples of each task, or sequences for bpb (-1: all).
        split: The corpus split for bpb.
        eval_tokens: Maximum number of tokens for bpb.
        max_new_tokens: Maximum number of tokens in a generated answer.
        temperature: Sampling temperature for generated answers.
        top_k: Sample from the k most probable tokens (0: all).
        num_samples: Samples per problem. A problem passes if any sample is correct.
        seed: Random seed for sampling.
        allow_code_execution: Let HumanEval run the code that the model writes.
        dtype: Compute dtype (default: bfloat16 on an accelerator that supports it, else float32).
        step: The step of a checkpoint to load (default: the latest).
        model_parallel: Devices per replica, for tensor parallelism.
    """

    model: Positional[str]
    tasks: str
    data: str | None = None
    text_column: str | None = None
    max_per_task: int = -1
    split: Literal["validation", "train", "all"] = "validation"
    eval_tokens: int = 8 * 2**19
    max_new_tokens: Annotated[int, arg(aliases=["-m"])] = 512
    temperature: Annotated[float, arg(aliases=["-t"])] = 0.0
    top_k: Annotated[int, arg(aliases=["-k"])] = 50
    num_samples: Annotated[int, arg(aliases=["-n"])] = 1
    seed: int = 0
    allow_code_execution: bool = False
    dtype: Literal["float32", "bfloat16", "int8"] | None = None
    step: int | None = None
    model_parallel: int = 1

    def __post_init__(self) -> None:
        check_field_ranges(self, ["eval_tokens", "num_samples"], 1)
        check_field_ranges(self, ["max_new_tokens", "temperature", "top_k", "seed"], 0)
        if self.max_per_task != -1:
            check_range("max_per_task", self.max_per_task, 1)
