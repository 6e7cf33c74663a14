"""The flags of `plan`, `bench` and `doctor`."""

import dataclasses

from keras_nanochat.config.commands.model import ModelSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings(ModelSettings):
    """Estimate a run's memory, communication, disk use and duration.

    Attributes:
        hardware: Accelerators, as in v5e-8 (Kaggle), v5e-1 (Colab), v6e-8 or h100-8.
        mfu: Assumed model FLOPs utilization, as a fraction of peak FLOP/s.
    """

    hardware: str = "v5e-8"
    mfu: float = 0.24


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchSettings(ModelSettings):
    """Measure training throughput and MFU on this machine, on random tokens.

    Attributes:
        depth: Number of layers (default: 12; on a CPU, 4 with a short context and a small batch).
        num_iterations: Training steps to time.
        tune: Time micro-batch sizes, layouts and attention block sizes, and print the best flags.
        profile: Also record three steps with the backend's profiler, in ./profile.
    """

    depth: int | None = None  # type: ignore[assignment]
    num_iterations: int = 5
    tune: bool = False
    profile: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class DoctorSettings:
    """Check this machine's versions, devices, attention kernel and training step."""
