"""The flags that all training commands share."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar

from keras_nanochat.config.commands.step import StepSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(StepSettings):
    """Flags that all training commands share.

    Attributes:
        out: The run directory, which may be a gs:// URL.
        seed: Random seed for weight initialization, data order and sampling.
        run: Also log to Weights & Biases, under this name (dummy: disabled).
        tensorboard: Also log to TensorBoard, in the run directory.
        profile: Record three steps with the backend's profiler, in profile/ of the run directory.
        save_interval: Time between checkpoints.
        save_every: Also save a checkpoint every N steps (-1: disabled).
        time_limit: Save and stop after this duration, as in 8h30m.
        finish_in: Start the learning rate decay early if needed, to finish within this duration.
        resume_from: An earlier run directory to resume from. It is not modified.
        scratch: A larger directory for every checkpoint except the one at an early stop.
        num_devices: Devices to use, on torch with a process each (default: JAX all, torch one).
        coordinator: For several hosts: the first one's ADDRESS:PORT, or auto on Cloud TPU.
        num_processes: The number of hosts.
        process_id: This host's index.
    """

    stage: ClassVar[str]
    out: Path
    seed: int = 0
    run: str = "dummy"
    tensorboard: bool = False
    profile: bool = False
    save_interval: str = "15m"
    save_every: int = -1
    time_limit: str | None = None
    finish_in: str | None = None
    resume_from: Path | None = None
    scratch: Path | None = None
    num_devices: int | None = None
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None

    def get_fingerprint(self) -> dict[str, Any]:
        """Returns the flags that determine a run's result, and so must not change on resume."""
        raise NotImplementedError
