"""The flags of `plan`, `bench`, `doctor` and the portability commands."""

from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional

from keras_nanochat.config.commands.pretrain import ModelSettings
from keras_nanochat.config.commands.run import Range, Settings

Backend = Literal["torch", "jax", "torch_xla"]
Dtype = Literal["float32", "bfloat16", "float16"]


class PlanSettings(ModelSettings):
    """Estimate a run's memory, communication, disk use and duration.

    Attributes:
        hardware: Accelerators, as in v5e-8 (Kaggle), v5e-1 (Colab), v6e-8 or h100-8.
        mfu: Assumed model FLOPs utilization, as a fraction of peak FLOP/s.
    """

    hardware: str = "v5e-8"
    mfu: float = 0.24


class BenchSettings(ModelSettings):
    """Measure training throughput and MFU on this machine, on random tokens.

    Attributes:
        depth: Number of layers (default: 12; on a CPU, 4 with a short context and a small batch).
        num_iterations: Training steps to time.
        tune: Time micro-batch sizes, layouts and attention block sizes, and print the best flags.
        profile: Also record three steps with the backend's profiler, in ./profile.
    """

    depth: int | None = None  # type: ignore[assignment]
    num_iterations: Annotated[int, Range(1)] = 5
    tune: bool = False
    profile: bool = False


class DoctorSettings(Settings):
    """Check this machine's versions, devices, attention kernel and training step."""


class LabSettings(Settings):
    """Run experiments on what carries over from PyTorch to XLA, and what breaks.

    Attributes:
        name: One experiment, shown with its code, cause and fix (default: a summary of all).
        torch_xla: A Python interpreter that has PyTorch/XLA, to run them there too.
        write: A Markdown page, in which the table between the lab's markers is replaced.
    """

    name: Positional[str | None] = None
    torch_xla: str | None = None
    write: Path | None = None


class DiffSettings(Settings):
    """Run a model on two backends, or in two precisions, and find the first layer that differs.

    Attributes:
        model: A preset, a run or a checkpoint. Or module:function or file.py:function, which
            returns any Keras 3 model, (model, x) or (model, x, y).
        backends: Each side's backend (default: torch jax, or KERAS_BACKEND twice for two dtypes).
        dtypes: Each side's compute dtype. Weights stay in float32.
        steps: Optimizer steps to compare.
        batch_size: Sequences in the random batch.
        length: Sequence length, and the size of any other unspecified dimension.
        num_layers: Use this many untrained layers of a preset, so that a large one fits in memory.
        tolerance: For outputs and losses (default: 1e-4, or 0.05 with a 16-bit side).
        gradient_tolerance: For gradients (default: 1e-3, or 0.2 with a 16-bit side).
        step_tolerance: For weight updates (default: 0.01, or none with a 16-bit side).
    """

    model: Positional[str]
    backends: tuple[Backend, Backend] | None = None
    dtypes: tuple[Dtype, Dtype] = ("float32", "float32")
    steps: int = 3
    batch_size: int = 2
    length: int = 64
    num_layers: int | None = None
    tolerance: float | None = None
    gradient_tolerance: float | None = None
    step_tolerance: float | None = None


class CheckSettings(Settings):
    """Read PyTorch code, without running it, for what will break or recompile under XLA.

    The comment `# portability: ignore` silences a line. The exit status is 1 if there are
    findings, and 2 if something could not be read.

    Attributes:
        path: A Python file, a notebook, or a directory of them.
    """

    path: Positional[Path]


class PortSettings(Settings):
    """Run a PyTorch model as XLA would, and locate what stalls, recompiles or differs.

    It uses PyTorch/XLA where that is installed, and otherwise emulates XLA on the CPU. The exit
    status is 1 if there are findings, and 2 if the function or its model fails in eager torch.

    Attributes:
        function: FILE.py:FUNCTION or MODULE:FUNCTION, which returns a torch.nn.Module and a list
            of batches. Each is a tensor, a tuple of arguments or a dictionary of keywords.
        tolerance: For outputs (default: 0.05 at a TPU's precision or in 16 bits, or else 1e-4).
        gradient_tolerance: For gradients (default: 0.2 or 1e-3).
    """

    function: Positional[str]
    tolerance: float | None = None
    gradient_tolerance: float | None = None


class ConvertSettings(PortSettings):
    """Convert a PyTorch model to Keras on JAX, verify it, and lower its training step for a TPU.

    Attributes:
        function: As for `port`: it returns a torch.nn.Module and a list of batches.
        tolerance: For outputs (default: 1e-4, or 0.05 with 16-bit weights).
        gradient_tolerance: For gradients (default: 1e-3 or 0.2).
        out: A new directory for the weights and a training script.
    """

    out: Path | None = None
