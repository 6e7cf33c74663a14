"""The `sweep` command: pretraining runs over a grid of flags and seeds, and their comparison."""

import contextlib
import functools
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import keras

from keras_nanochat.commands.ablation import compare_runs, page
from keras_nanochat.commands.ablation.compare import compare
from keras_nanochat.commands.ablation.jobs import Job, run_jobs
from keras_nanochat.commands.pretrain import pretrain
from keras_nanochat.commands.tokenizer import train_tokenizer
from keras_nanochat.config.commands.data import TokenizerSettings
from keras_nanochat.config.commands.experiments import PYTHON_ARGUMENTS, Flags, SweepSettings
from keras_nanochat.config.commands.fields import parse_duration
from keras_nanochat.data.discovery.resolve import DataSource, is_table, resolve_source
from keras_nanochat.utils.files import delete_path, write_atomically
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger

PAGE_FILE, LOG_FILE = "comparison.html", "log.txt"
TOKENIZER_DIRECTORY = "tokenizers"


def sweep(
    data: DataSource,
    out: str | os.PathLike,
    grid: Mapping[str, Sequence] | Sequence[str] = (),
    variants: Mapping[str, Flags] | Sequence[str] = (),
    **flags: Any,
) -> dict[str, Any]:
    """Pretrains every configuration with every seed and compares them, as `sweep` does.

    Finished runs are kept, and stopped ones are resumed. A failed run does not stop the others.

    Args:
        data: The corpus, as for `pretrain`.
        out: The sweep's directory. Each run is in `out/CONFIGURATION/seed_N`.
        grid: Lists of values, by flag. All combinations run.
        variants: Dictionaries of changed flags, by name. At every grid point, each runs beside the
            unchanged baseline.
        **flags: `seeds`, `jobs`, and any argument of `pretrain`. `time_limit` covers the sweep.

    Returns:
        The result of `compare`, with `finished`, `failed` (each failed run's error) and `ok`.

    Example:
    ```python
    with open("corpus.txt", "w") as file:
        file.writelines(f"The square of {n} is {n * n}.\\n" for n in range(2000))
    sizes = {"depth": 1, "max_seq_len": 32, "total_batch_size": 256, "vocab_size": 300}
    grid = {"matrix_lr": [0.02, 0.04]}
    result = kn.sweep("corpus.txt", "sweep", grid, **sizes, num_iterations=3, eager=True, jobs=0)
    print(result["groups"]["matrix_lr=0.04"]["metrics"]["val_bpb"]["mean"])
    ```
    """
    arguments = {name: flags.pop(name) for name in PYTHON_ARGUMENTS if name in flags}
    source = str(resolve_source(data) if is_table(data) else data)
    flags |= {"grid": grid, "variants": variants}
    settings = SweepSettings(data=source, out=Path(out).expanduser(), **flags)
    limit = math.inf if settings.time_limit is None else parse_duration(settings.time_limit)
    deadline = time.monotonic() + limit
    configurations = {
        name: settings.get_base_flags() | arguments | changes
        for name, changes in settings.list_configurations().items()
    }
    # Seeds come last, so that a sweep that stops early has complete pairs.
    runs = {
        f"{name}/seed_{seed}": (name, seed)
        for seed in settings.seeds or [settings.seed]
        for name in configurations
    }
    page.check_page_path(settings.out / PAGE_FILE)
    with _lock_sweep(settings.out):
        if settings.resume_from:
            _copy_earlier_sweep(Path(settings.resume_from).expanduser(), settings.out)
        _write_manifest(settings, list(runs))
        _share_tokenizers(list(configurations.values()), settings)

        def iterate_jobs() -> Iterator[Job]:
            for index, (path, (name, seed)) in enumerate(runs.items(), 1):
                remaining_seconds = max(0.0, deadline - time.monotonic())
                if index > 1 and not remaining_seconds:
                    return
                logger.info(f"Run {index} of {len(runs)}: {path}")
                run_flags = _build_run_flags(configurations[name], path, remaining_seconds)
                run_flags["seed"] = seed
                function = functools.partial(_run_pretraining, **run_flags)
                yield Job(path, function, settings.out / path / LOG_FILE)

        results = run_jobs(iterate_jobs(), settings.jobs)
    failed = {result.name: result.error for result in results if result.error}
    summaries = {result.name: result.summary for result in results if result.summary}
    if not summaries:
        raise ValueError(f"Every run failed. The first error was {next(iter(failed.values()))}")
    finished_count = sum(summary["finished"] for summary in summaries.values())
    if finished_count + len(failed) < len(runs):
        logger.info(
            f"{finished_count} of {len(runs)} runs are finished. Repeat the call to resume."
        )
    # The directory of a failed run may hold the results of other settings.
    _write_manifest(settings, [path for path in runs if path not in failed])
    status = {"finished": finished_count == len(runs), "failed": failed, "ok": not failed}
    return compare(settings.out, out=settings.out / PAGE_FILE) | status


@contextlib.contextmanager
def _lock_sweep(directory: Path) -> Iterator[None]:
    """Unlike a run's lock, this does not initialize the device, which the workers need."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".sweep.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise OSError(f"Another sweep is using {directory}. Stop it, or use another out.") from None
    with lock:
        yield


def _write_manifest(settings: SweepSettings, paths: Sequence[str]) -> None:
    """Lists the runs for `compare`, each with whether it has trained beside other runs."""
    stored = compare_runs.read_manifest(settings.out)
    runs = {}
    for path in paths:
        will_share_device = settings.jobs > 1 and not (settings.out / path / "model").exists()
        was_shared = stored.get(path, {}).get("shared_device", False)
        runs[path] = {"shared_device": was_shared or will_share_device}
    manifest = {"format_version": compare_runs.MANIFEST_VERSION, "runs": runs}
    with write_atomically(settings.out / compare_runs.MANIFEST_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(manifest, indent=2))


def _copy_earlier_sweep(source: Path, destination: Path) -> None:
    """Copies the runs and tokenizers of `source` that `destination` lacks."""
    if not (manifest := compare_runs.read_manifest(source)):
        raise FileNotFoundError(f"resume_from={source} holds no sweep. Pass a sweep's directory.")
    for path in (TOKENIZER_DIRECTORY, *manifest):
        if (source / path).exists() and not (target := destination / path).exists():
            delete_path(partial_path := target.with_name(f"{target.name}.partial"))
            # `copyfile` and `chmod` make the copy writable, which a Kaggle input is not.
            shutil.copytree(source / path, partial_path, copy_function=shutil.copyfile)
            for directory, _, _ in partial_path.walk():
                directory.chmod(directory.stat().st_mode | 0o200)
            partial_path.rename(target)
    if not (destination / compare_runs.MANIFEST_FILE).exists():
        shutil.copyfile(*(x / compare_runs.MANIFEST_FILE for x in (source, destination)))


def _share_tokenizers(configurations: Sequence[Flags], settings: SweepSettings) -> None:
    """Trains one tokenizer for each corpus and vocabulary size, and sets it in the flags."""
    for flags in configurations:
        if flags["tokenizer"] or flags["model"]:
            continue
        name = str(vocab_size := flags["vocab_size"] or TokenizerSettings.vocab_size)
        corpus = flags["data"], flags["text_column"]
        if corpus != (settings.data, settings.text_column):
            name += f"_{compute_fingerprint([repr(corpus).encode()])}"
        directory = settings.out / TOKENIZER_DIRECTORY / name
        if not (directory / "tokenizer.json").exists():
            options = {"text_column": flags["text_column"], "vocab_size": vocab_size}
            function = functools.partial(train_tokenizer, flags["data"], directory, **options)
            job = Job("Training the tokenizer", function, directory / LOG_FILE)
            if error := run_jobs([job], min(settings.jobs, 1))[0].error:
                raise ValueError(f"The sweep's tokenizer could not be trained. {error}")
        flags |= {"tokenizer": str(directory), "vocab_size": None}


def _run_pretraining(
    optimizer: tuple[type[keras.Optimizer], Flags] | None = None, **flags: Any
) -> dict[str, Any]:
    """Calls `pretrain` with a new optimizer, given as its class and config."""
    return pretrain(**flags, optimizer=optimizer and optimizer[0].from_config(optimizer[1]))


def _build_run_flags(flags: Flags, path: str, remaining_seconds: float) -> Flags:
    """Returns the arguments of `pretrain` for the run at `path` within the sweep."""
    run_flags = flags | {"out": flags["out"] / path, "resume_from": None}
    if optimizer := flags.get("optimizer"):  # An instance holds the state of one run.
        run_flags["optimizer"] = type(optimizer), optimizer.get_config()
    if flags["time_limit"] is not None:
        run_flags["time_limit"] = f"{remaining_seconds:.1f}s"
    if flags["scratch"]:
        run_flags["scratch"] = Path(flags["scratch"], path)
    if flags["run"] != SweepSettings.run:
        run_flags["run"] = f"{flags['run']}/{path}"
    return run_flags
