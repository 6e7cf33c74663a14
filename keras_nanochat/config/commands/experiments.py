"""The flags of `sweep` and `compare`, and the expansion of a sweep into its configurations."""

import ast
import dataclasses
import inspect
import itertools
import re
import shlex
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

from keras_nanochat.config.commands.pretrain import PretrainSettings
from keras_nanochat.config.commands.run import Settings
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.integers import check_range

type Flags = dict[str, Any]
BASELINE_NAME = "baseline"
MAX_NAME_LENGTH = 120
# The arguments of `pretrain` that have no flag.
PYTHON_ARGUMENTS = ("loss", "optimizer", "parameter_groups", "backbone_arguments")
FLAG_TYPES = typing.get_type_hints(PretrainSettings)
SWEEP_WIDE_FLAGS = ("out", "seed", "time_limit", "resume_from", "scratch")


class CompareSettings(Settings):
    """Compare runs: their settings, final metrics with standard errors, and curves.

    Attributes:
        runs: Run or sweep directories. The first is the baseline.
        out: The HTML page to write.
        metric: The metric to compare (default: val_bpb, or else val_reward, or else loss).
    """

    runs: Positional[tuple[Path, ...]]
    out: Path = Path("comparison.html")
    metric: str | None = None

    def __post_init__(self) -> None:
        if not self.runs:
            raise ValueError("Pass at least one run or sweep directory to compare.")


class SweepSettings(PretrainSettings):
    """Pretrain a grid of flags and seeds, and compare the runs. Rerunning the command resumes.

    Attributes:
        out: The sweep's directory, with a run directory for each configuration and seed.
        grid: Flags and their values, as in depth=4,6 matrix_lr=0.01,0.02. All combinations run.
            A name may also be a constructor argument of --backbone.
        variants: Changes that each run beside the baseline at every grid point, as in
            tie_embeddings=true "mlp_activation=swiglu mlp_ratio=2.667".
        seeds: The seeds of each configuration (default: only --seed).
        jobs: Runs at a time, in processes that share the device (0: one, in this process).
        time_limit: Save and stop the sweep after this duration, as in 8h30m.
        resume_from: An earlier sweep directory, whose runs are copied to --out.
    """

    grid: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    jobs: int = 1

    def __post_init__(self) -> None:
        check_range("jobs", self.jobs, 0, integer=True)
        for seed in self.seeds:
            check_range("seeds", seed, 0, integer=True)
        if len(set(self.seeds)) < len(self.seeds) or (self.seeds and self.seed):
            raise ValueError(f"seeds={self.seeds} must have no duplicates, and replaces `seed`.")
        if self.coordinator or any(str(x).startswith("gs:/") for x in (self.out, self.resume_from)):
            raise ValueError("A sweep needs one host and a local `out`. Use `pretrain` otherwise.")
        for name, changes in self.list_configurations().items():
            try:
                settings = build_pretrain_settings(self.get_base_flags() | changes)
                if settings.model is None:
                    settings.compute_batch_tokens(settings.build_architecture())
            except ValueError as error:
                raise ValueError(f"In the configuration {name}: {error}") from error

    def get_base_flags(self) -> Flags:
        """Returns the flags of `pretrain`, before any configuration's changes."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(PretrainSettings)}

    def list_configurations(self) -> dict[str, Flags]:
        """Returns each configuration's changed flags, by a name that is valid for a directory."""
        grid, variants = _parse_grid(self.grid), _parse_variants(self.variants)
        for flags in (grid, *variants.values()):
            for name in flags:
                if name in SWEEP_WIDE_FLAGS:
                    raise ValueError(f"{name} cannot vary in a sweep. For seeds, use `seeds`.")
                if flags is not grid and name in grid:
                    raise ValueError(f"{name} is in both grid and variants. Keep it in one.")
        configurations: dict[str, Flags] = {}
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            for variant_name, changes in [("", {}), *variants.items()]:
                name = _build_directory_name([*_format_assignments(point), variant_name])
                if name.casefold() in map(str.casefold, configurations):
                    raise ValueError(
                        f"Two configurations are named {name}. Remove the duplicate, or name "
                        "them with a dictionary of `variants`."
                    )
                configurations[name] = _nest_backbone_arguments(point | changes)
        return configurations


def build_pretrain_settings(flags: Flags) -> PretrainSettings:
    """Returns the settings for the arguments `flags` of `pretrain`."""
    if not flags["backbone"] and (name := next(iter(flags.get("backbone_arguments", ())), None)):
        raise ValueError(f"{name!r} is not a flag of `pretrain`, and there is no `backbone`.")
    return PretrainSettings(**{k: v for k, v in flags.items() if k not in PYTHON_ARGUMENTS})


def _nest_backbone_arguments(changes: Flags) -> Flags:
    """Moves the names that `pretrain` does not have into its `backbone_arguments`."""
    flags = {k: v for k, v in changes.items() if k in (*FLAG_TYPES, *PYTHON_ARGUMENTS)}
    if arguments := {name: value for name, value in changes.items() if name not in flags}:
        flags["backbone_arguments"] = flags.get("backbone_arguments", {}) | arguments
    return flags


def _split_assignment(assignment: str) -> tuple[str, str]:
    name, _, text = assignment.partition("=")
    if not text:
        raise ValueError(f"{assignment!r} must be NAME=VALUE, as in depth=4 or use_smear=false.")
    return name.replace("-", "_"), text


def _parse_value(name: str, text: str) -> object:
    """Parses a flag's value by its type, and any other value as a Python literal or a string."""
    constant = text.capitalize() if text.lower() in ("true", "false", "none") else text
    try:
        if name not in FLAG_TYPES:
            return ast.literal_eval(constant)
        return tyro.cli(FLAG_TYPES[name], args=["--", constant], console_outputs=False)
    except (ValueError, SyntaxError):
        return text
    except SystemExit:
        type_name = inspect.formatannotation(FLAG_TYPES[name])
        raise ValueError(f"{name}={text} must be of type {type_name}.") from None


def _parse_grid(grid: Sequence[str] | Mapping[str, Sequence]) -> dict[str, Sequence]:
    if isinstance(grid, Mapping):
        for name, values in grid.items():
            if isinstance(values, str) or not (isinstance(values, Sequence) and values):
                raise ValueError(f"grid[{name!r}]={values!r} must be a list of values.")
        return dict(grid)
    assignments = [_split_assignment(assignment) for assignment in grid]
    if len(dict(assignments)) < len(assignments):
        raise ValueError(f"grid={grid} repeats a flag. List its values once, as in depth=4,6.")
    return {k: [_parse_value(k, value) for value in text.split(",")] for k, text in assignments}


def _parse_variants(variants: Sequence[str] | Mapping[str, Flags]) -> dict[str, Flags]:
    if isinstance(variants, Mapping):
        return dict(variants)
    parsed = [
        {k: _parse_value(k, text) for k, text in map(_split_assignment, shlex.split(variant))}
        for variant in variants
    ]
    return {",".join(_format_assignments(flags)): flags for flags in parsed}


def _format_assignments(flags: Flags) -> Iterable[str]:
    for name, value in flags.items():
        is_plain = value is None or isinstance(value, str | int | float | Path)
        text = str(value) if is_plain else getattr(value, "__name__", type(value).__name__)
        yield f"{name}={text}"


def _build_directory_name(parts: Sequence[str]) -> str:
    name = re.sub(r"[^\w=,.+-]+", "_", ",".join(filter(None, parts))).lstrip(".") or BASELINE_NAME
    if len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[:MAX_NAME_LENGTH]}_{compute_fingerprint([name.encode()])}"
