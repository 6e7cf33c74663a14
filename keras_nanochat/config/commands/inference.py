"""The flags of `eval`, `chat` and `export`."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Literal, get_args

from tyro.conf import Positional, arg

from keras_nanochat.config.commands.fields import check_field_ranges
from keras_nanochat.utils.integers import check_range

ExportFormat = Literal["nanochat", "transformers", "keras"]
_NAME = r"\w[\w.-]*"
HANDLE_PATTERN = re.compile(rf"(hf://)?{_NAME}/{_NAME}|kaggle://{_NAME}(/{_NAME}){{3}}", re.ASCII)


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatSettings:
    """Chat with a model. From a pipe, each line is a turn, and only replies are printed.

    Attributes:
        model: A preset's name or directory, a run directory, or an upstream checkpoint.
        prompt: Print the reply to this one message, and exit.
        temperature: Sampling temperature (0: greedy decoding).
        top_k: Sample from the k most probable tokens (0: all).
        top_p: Sample from the most probable tokens with this cumulative probability.
        max_new_tokens: Maximum number of tokens in a reply.
        seed: Random seed, for reproducible replies.
        dtype: Compute dtype (default: bfloat16 on an accelerator that supports it, else float32).
        step: The step of an upstream checkpoint to load (default: the latest).
    """

    model: Positional[str] = "nanochat_demo"
    prompt: Annotated[str | None, arg(aliases=["-p"])] = None
    temperature: Annotated[float, arg(aliases=["-t"])] = 0.6
    top_k: Annotated[int, arg(aliases=["-k"])] = 50
    top_p: float = 1.0
    max_new_tokens: int = 256
    seed: int | None = None
    dtype: Literal["float32", "bfloat16", "int8"] | None = None
    step: Annotated[int | None, arg(aliases=["-s"])] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Write a model for transformers, upstream's code or keras-hub, or upload it.

    Attributes:
        model: A preset's name or directory, or a run directory.
        out: The output directory. For the format nanochat, upstream's NANOCHAT_BASE_DIR.
        format: The layout: upstream's cache, a transformers model, or a keras-hub preset. Defaults
            to transformers with --push, and otherwise to nanochat.
        push: The repository to upload to: OWNER/NAME on the Hugging Face Hub, or
            kaggle://OWNER/MODEL/FRAMEWORK/VARIATION. A new one is private.
        public: Create a public Hugging Face repository, or allow uploading to any public one.
        step: The step of an upstream checkpoint. Defaults to the latest.
    """

    model: Positional[str]
    out: Path | None = None
    format: ExportFormat | None = None
    push: str | None = None
    public: bool = False
    step: int | None = None

    def __post_init__(self) -> None:
        if self.out is None and self.push is None:
            raise ValueError("Pass --out DIRECTORY, --push REPOSITORY or both.")
        if self.out is not None and re.match(r"\w\w+:/", str(self.out)):
            raise ValueError("--out must be a local directory. To upload the model, use --push.")
        if self.format not in (None, *get_args(ExportFormat)):
            raise ValueError(f"format={self.format!r} must be one of {get_args(ExportFormat)}.")
        if self.public and self.push is None:
            raise ValueError("--public applies to an upload. Add --push REPOSITORY.")
        if self.push is not None and not HANDLE_PATTERN.fullmatch(self.push):
            raise ValueError(
                f"push={self.push!r} must be OWNER/NAME, hf://OWNER/NAME or "
                "kaggle://OWNER/MODEL/FRAMEWORK/VARIATION."
            )
