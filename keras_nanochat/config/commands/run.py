"""The base class of every command's flags, and the flags that all training commands share."""

import dataclasses
import importlib.util
import math
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, dataclass_transform

from keras_nanochat.utils.integers import check_range


def parse_duration(duration: str | float) -> float:
    """Returns the seconds in a duration such as "8h30m", "90s" or 90."""
    if isinstance(duration, int | float) and duration >= 0:
        return duration
    decimal = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(f"(?:{decimal}h)?(?:{decimal}m)?(?:{decimal}s?)?", str(duration))
    if not match or not any(match.groups()):
        raise ValueError(f"{duration!r} is not a duration. Write one like 8h30m, 15m or 90s.")
    return sum(float(n or 0) * unit for n, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def format_duration(seconds: float) -> str:
    """Returns a duration in the form that `parse_duration` reads, such as "8h30m" or "1m5s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    counts = {"h": hours, "m": minutes, "s": 0 if hours else seconds}
    return "".join(f"{count}{unit}" for unit, count in counts.items() if count) or "0s"


def select_fields(settings: object, *names: str) -> dict[str, Any]:
    """Returns the fields `names` of `settings`."""
    return {name: getattr(settings, name) for name in names}


class Range(NamedTuple):
    """The inclusive limits of a flag, as `Annotated` metadata. None and `unset` are also valid."""

    minimum: float
    maximum: float = math.inf
    integer: bool = False
    unset: int | None = None


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """A command's flags. Each subclass is a frozen dataclass, which checks its fields' `Range`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            for x in getattr(field.type, "__metadata__", ()):
                if isinstance(x, Range) and value not in (None, x.unset):
                    check_range(field.name, value, x.minimum, x.maximum, integer=x.integer)


class StepSettings(Settings):
    """Flags that control how a training step is executed.

    Attributes:
        dtype: Compute dtype (default: bfloat16 if supported, and float16 on other GPUs).
        device_batch_size: Micro-batch size per device, for gradient accumulation (default: auto).
        recompute: Use activation checkpointing (default: only if the step exceeds device memory).
        layout: fsdp shards the weights across replicas; data replicates them (default: fsdp).
        model_parallel: Devices per replica, for tensor parallelism.
        eager: On torch, disable torch.compile, which can take longer than a short run.
        fp8: Run the layers' and the head's matmuls in float8 (H100, L4 and later GPUs).
        int8_training: Run the transformer layers' matmuls in int8 (TPU v5 and v6).
        attention_block_size: On a TPU, Splash attention's block size (default: 512 or 1024).
    """

    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    device_batch_size: int | None = None
    recompute: bool | None = None
    layout: Literal["fsdp", "data"] | None = None
    model_parallel: int = 1
    eager: bool = False
    fp8: bool = False
    int8_training: bool = False
    attention_block_size: int | None = None

    def get_compile_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments for `NanochatCausalLM.compile`."""
        if self.fp8 and self.int8_training:
            raise ValueError("--fp8 and --int8-training are mutually exclusive. Pass one of them.")
        return {
            "micro_batch_size": self.device_batch_size,
            "precision": self.dtype,
            "recompute": self.recompute,
            "matmul_dtype": "float8" if self.fp8 else "int8" if self.int8_training else None,
            "eager": self.eager,
            "attention_block_size": self.attention_block_size,
        }


class ResumableSettings(StepSettings):
    """Flags that `speedrun` shares with the commands that train one run.

    Attributes:
        out: The output directory, which may be a gs:// URL.
        seed: Random seed for weight initialization, data order and sampling.
        save_interval: Time between checkpoints.
        time_limit: Save and stop this invocation after this duration, as in 8h30m.
        resume_from: An earlier output directory to continue. It is not modified.
        scratch: A larger directory for every checkpoint except the one at an early stop.
        num_devices: Devices to use, on torch with a process each (default: JAX all, torch one).
    """

    out: Path
    seed: Annotated[int, Range(0)] = 0
    save_interval: str = "15m"
    time_limit: str | None = None
    resume_from: Path | None = None
    scratch: Path | None = None
    num_devices: Annotated[int | None, Range(1)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for duration in (self.save_interval, self.time_limit):
            parse_duration(duration or 0)


class RunSettings(ResumableSettings):
    """Flags that `pretrain`, `sft` and `rl` share.

    Attributes:
        run: Also log to Weights & Biases, under this name (dummy: disabled).
        tensorboard: Also log to TensorBoard, in the run directory.
        profile: Record three steps with the backend's profiler, in profile/ of the run directory.
        save_every: Also save a checkpoint every N steps (-1: disabled).
        finish_in: Start the learning rate decay early if needed, to finish within this duration.
        coordinator: For several hosts: the first one's ADDRESS:PORT, or auto on Cloud TPU.
        num_processes: The number of hosts.
        process_id: This host's index.
    """

    stage: ClassVar[str]
    run: str = "dummy"
    tensorboard: bool = False
    profile: bool = False
    save_every: int = -1
    finish_in: str | None = None
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_duration(self.finish_in or 0)
        if self.run != "dummy" and not importlib.util.find_spec("wandb"):
            raise ImportError(f"run={self.run!r} logs to W&B, which needs `pip install wandb`.")

    def get_fingerprint(self) -> dict[str, Any]:
        """Returns the flags that determine a run's result, and so must not change on resume."""
        raise NotImplementedError
