"""The flags of the commands that use a trained model."""

import dataclasses
import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Literal, get_args

from tyro.conf import Positional, arg

from keras_nanochat.config.commands.run import Range, Settings

ExportFormat = Literal["nanochat", "transformers", "keras"]
_NAME = r"\w[\w.-]*"
HANDLE_PATTERN = re.compile(rf"(hf://)?{_NAME}/{_NAME}|kaggle://{_NAME}(/{_NAME}){{3}}", re.ASCII)
API_KEY_VARIABLE = "KERAS_NANOCHAT_API_KEY"


class EvalSettings(Settings):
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
    max_per_task: Annotated[int, Range(1, unset=-1)] = -1
    split: Literal["validation", "train", "all"] = "validation"
    eval_tokens: Annotated[int, Range(1)] = 8 * 2**19
    max_new_tokens: Annotated[int, arg(aliases=["-m"]), Range(0)] = 512
    temperature: Annotated[float, arg(aliases=["-t"]), Range(0)] = 0.0
    top_k: Annotated[int, arg(aliases=["-k"]), Range(0)] = 50
    num_samples: Annotated[int, arg(aliases=["-n"]), Range(1)] = 1
    seed: Annotated[int, Range(0)] = 0
    allow_code_execution: bool = False
    dtype: Literal["float32", "bfloat16", "int8"] | None = None
    step: int | None = None
    model_parallel: int = 1


class ChatSettings(Settings):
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


class ExportSettings(Settings):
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


def is_loopback(host: str) -> bool:
    """Returns whether `host` is "localhost" or a loopback address. No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class ServeSettings(Settings):
    """Serve a model through an OpenAI-compatible API and a web chat.

    Attributes:
        model: A preset's name or directory, a run directory, or an upstream checkpoint.
        host: The address to listen on. Any but a loopback address requires an API key.
        port: The port to listen on (0: any free port).
        api_key: The key that clients must send (default: $KERAS_NANOCHAT_API_KEY, or none).
        allowed_hosts: Further names that the Host header may have, such as a proxy's. Shell-style
            wildcards are supported. Requires an API key.
        allowed_origins: Other sites whose pages may call the API, such as http://localhost:3000.
        name: The model's id in the API (default: MODEL).
        batch_size: Maximum number of sequences to decode at once (default: 16, if that fits).
        max_queue_length: Maximum number of sequences that wait for a batch slot.
        dtype: Compute dtype (default: bfloat16 on an accelerator that supports it, else float32).
        step: The step of an upstream checkpoint to load (default: the latest).
    """

    model: Positional[str] = "nanochat_demo"
    host: str = "127.0.0.1"
    port: Annotated[int, Range(0, 65535, integer=True)] = 8000
    api_key: str | None = dataclasses.field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    name: str | None = None
    batch_size: Annotated[int | None, Range(1, integer=True)] = None
    max_queue_length: Annotated[int, Range(0, integer=True)] = 256
    dtype: Literal["float32", "bfloat16", "int8"] | None = None
    step: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        patterns = {
            "allowed_hosts": (r"[\w.*?-]+", "a host name without a scheme or port"),
            "allowed_origins": (
                r"[a-z-]+://[\w.:\[\]-]+",
                "an origin, as in http://localhost:3000",
            ),
        }
        for field, (pattern, description) in patterns.items():
            if isinstance(values := getattr(self, field), str):
                raise ValueError(f"{field}={values!r} must be a list of strings.")
            for value in values:
                if not re.fullmatch(pattern, value):
                    raise ValueError(f"{field} has {value!r}, which must be {description}.")
        api_key = self.get_api_key()
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise ValueError("api_key must be one or more ASCII characters, without whitespace.")
        if api_key is None and (self.allowed_hosts or not is_loopback(self.host)):
            field = "allowed_hosts" if self.allowed_hosts else "host"
            raise ValueError(
                f"{field}={getattr(self, field)!r} exposes the server to other machines, so it "
                f"requires an API key. Set {API_KEY_VARIABLE}, or pass --api-key."
            )

    def get_api_key(self) -> str | None:
        """Returns `api_key`, or else the environment's."""
        return (os.environ.get(API_KEY_VARIABLE) or None) if self.api_key is None else self.api_key
