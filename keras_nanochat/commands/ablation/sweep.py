"""The `sweep` command: pretraining runs over a grid of flags and seeds, and their comparison."""

import contextlib
import functools
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_nanochat.commands.ablation import compare_runs, page
from keras_nanochat.commands.ablation.compare import build_comparison
from keras_nanochat.commands.plan import JAX_GPU_POOL_FRACTION, POOL_FRACTION_VARIABLES
from keras_nanochat.commands.pretrain import pretrain, resolve_backbone_class
from keras_nanochat.commands.tokenizer import train_tokenizer
from keras_nanochat.config.commands import experiments
from keras_nanochat.config.commands.experiments import PYTHON_ARGUMENTS, Flags, SweepSettings
from keras_nanochat.config.commands.run import parse_duration
from keras_nanochat.data.discovery.corpus import compute_corpus_fingerprint, load_corpus
from keras_nanochat.data.discovery.resolve import DataSource, is_table, resolve_source
from keras_nanochat.run_store import fingerprint, layout, report, storage
from keras_nanochat.trainer.dispatcher import defer_signal
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.logging import logger
from keras_nanochat.utils.processes import POLL_SECONDS, Worker

PAGE_FILE, LOG_FILE = "comparison.html", "log.txt"
TOKENIZER_DIRECTORY = "tokenizers"

type Job = tuple[str, Callable[[], object]]  # Its name is the relative path of its directory.


def sweep(
    data: DataSource,
    out: str | os.PathLike,
    grid: Mapping[str, Sequence] | Sequence[str] = (),
    variants: Mapping[str, Flags] | Sequence[str] = (),
    **flags: Any,
) -> dict[str, Any]:
    """Pretrains every configuration with every seed and compares them, as `sweep` does.

    Finished runs are kept, and stopped ones are resumed. A failed run does not stop the others.
    The comparison includes the runs of earlier calls.

    Args:
        data: The corpus, as for `pretrain`.
        out: The sweep's directory. Each run is in `out/CONFIGURATION/seed_N`.
        grid: Lists of values, by flag or by constructor argument of `backbone`.
            All combinations run.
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
    configurations = {}
    for name, changes in settings.list_configurations().items():
        configurations[name] = merged = settings.get_base_flags() | arguments | changes
        if "backbone_arguments" in changes:
            common_arguments = arguments.get("backbone_arguments", {})
            merged["backbone_arguments"] = common_arguments | changes["backbone_arguments"]
            resolve_backbone_class(merged["backbone"], merged["backbone_arguments"])
    # Seeds come last, so that a sweep that stops early has complete pairs.
    runs = {
        f"{name}/seed_{seed}": run_flags | {"seed": seed}
        for seed in settings.seeds or [settings.seed]
        for name, run_flags in configurations.items()
    }
    page.check_page_path(settings.out / PAGE_FILE)
    with storage.lock_directory(settings.out, ".sweep.lock"):
        _update_manifest(settings, list(runs))
        _share_tokenizers(runs, settings)

        def iterate_jobs() -> Iterator[Job]:
            for index, (path, run_flags) in enumerate(runs.items(), 1):
                remaining_seconds = max(0.0, deadline - time.monotonic())
                if index > 1 and not remaining_seconds:
                    return
                logger.info(f"Run {index} of {len(runs)}: {path}")
                run_flags = _build_run_flags(run_flags, path, remaining_seconds)
                yield path, functools.partial(pretrain, **run_flags)

        failed = run_jobs(iterate_jobs(), settings.jobs, settings.out)
    if len(failed) == len(runs):
        raise ValueError(f"Every run failed. The first error was {next(iter(failed.values()))}")
    finished_count = sum(layout.is_finished(settings.out / path) for path in runs.keys() - failed)
    logger.info(f"{finished_count} of {len(runs)} runs are finished.")
    # The directory of a failed run may hold the results of other settings.
    failed_directories = [settings.out / path for path in failed]
    stored_runs = compare_runs.iterate_runs(settings.out)
    valid_runs = [run for run in stored_runs if run.directory not in failed_directories]
    status = {"finished": finished_count == len(runs), "failed": failed, "ok": not failed}
    return build_comparison(valid_runs, settings.out / PAGE_FILE) | status


def _update_manifest(settings: SweepSettings, paths: list[str]) -> None:
    """Lists `paths` and then the earlier runs, after copying those that only `resume_from` has."""
    stored_runs, source_runs = compare_runs.read_manifest(settings.out), []
    if settings.resume_from:
        source = Path(settings.resume_from).expanduser()
        if not (source_runs := compare_runs.read_manifest(source)):
            raise FileNotFoundError(f"resume_from={source} holds no sweep. Pass a sweep's `out`.")
        tokenizers = [str(x.relative_to(source)) for x in source.glob(f"{TOKENIZER_DIRECTORY}/*")]
        layout.copy_entries(source, settings.out, [*tokenizers, *source_runs])
    runs: dict[str, Any] = {path: {} for path in (*paths, *source_runs, *stored_runs)}
    manifest = {"format_version": compare_runs.MANIFEST_VERSION, "runs": runs}
    report.write_text(settings.out / compare_runs.MANIFEST_FILE, json.dumps(manifest, indent=2))


def _share_tokenizers(runs: Mapping[str, Flags], settings: SweepSettings) -> None:
    """Sets each run's tokenizer: the one that it started with, or one of its corpus and size."""

    @functools.cache
    def get_tokenizer(data: str, text_column: str | None, vocab_size: int) -> Path:
        corpus = compute_corpus_fingerprint(load_corpus(data, "train", text_column))
        name = f"{vocab_size}_{compute_fingerprint([corpus.encode()])}"
        directory = settings.out / TOKENIZER_DIRECTORY / name
        if not (directory / "tokenizer.json").exists():
            options = {"text_column": text_column, "vocab_size": vocab_size}
            function = functools.partial(train_tokenizer, data, directory, **options)
            if errors := run_jobs([(name, function)], min(settings.jobs, 1), directory.parent):
                raise ValueError(f"The sweep's tokenizer could not be trained. {errors[name]}")
        return directory

    for path, flags in runs.items():
        if flags["tokenizer"] or flags["model"]:
            continue
        vocab_size = experiments.build_pretrain_settings(flags).build_architecture().vocabulary_size
        stored = report.read_json(settings.out / path / layout.SETTINGS_FILE).get("settings", {})
        name = Path(stored.get("tokenizer", "")).name
        directory = settings.out / TOKENIZER_DIRECTORY / name
        # `pretrain` rejects a saved run whose corpus has changed.
        is_saved = directory.exists() and fingerprint.read_fingerprint(settings.out / path)
        if not (is_saved and name.partition("_")[0] == str(vocab_size)):
            directory = get_tokenizer(flags["data"], flags["text_column"], vocab_size)
        flags |= {"tokenizer": str(directory), "vocab_size": None}


def _build_run_flags(flags: Flags, path: str, remaining_seconds: float) -> Flags:
    """Returns the arguments of `pretrain` for the run at `path` within the sweep."""
    run_flags = flags | {"out": flags["out"] / path, "resume_from": None}
    if flags["time_limit"] is not None:
        run_flags["time_limit"] = f"{remaining_seconds:.1f}s"
    if flags["scratch"]:
        run_flags["scratch"] = Path(flags["scratch"], path)
    if flags["run"] != SweepSettings.run:
        run_flags["run"] = f"{flags['run']}/{path}"
    return run_flags


def build_worker_environment(job_count: int) -> dict[str, str]:
    """Returns the variables with which `job_count` processes share the cores and a GPU."""
    defaults = {}
    if job_count > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // job_count))
        if not os.environ.keys() & POOL_FRACTION_VARIABLES:
            defaults[POOL_FRACTION_VARIABLES[0]] = f"{JAX_GPU_POOL_FRACTION / job_count:.4f}"
    return defaults | dict(os.environ) | {"KERAS_BACKEND": keras.backend.backend()}


def _start_worker(name: str, log_directory: Path, job_count: int) -> Worker:
    log_directory.mkdir(parents=True, exist_ok=True)
    with open(log_directory / LOG_FILE, "a") if job_count > 1 else contextlib.nullcontext(2) as log:
        return Worker(name, build_worker_environment(job_count), log)


def run_jobs(jobs: Iterable[Job], job_count: int, directory: Path) -> dict[str, str]:
    """Runs `job_count` jobs at a time, each in a process, and returns the failed jobs' errors.

    With 0, they run one by one in this process. A job is taken from `jobs` only when it can start.
    On Ctrl-C or SIGTERM, the running jobs save their checkpoints before the exception propagates.
    """
    workers: list[Worker] = []
    errors = {}

    def report_failure(name: str, error: BaseException) -> None:
        errors[name] = f"{type(error).__name__}: {error}"
        notes = getattr(error, "__notes__", [])  # A worker adds the traceback.
        logger.error("\n".join([f"{name} failed. {errors[name]}", *notes]))

    def wait_for_workers(max_running: int) -> None:
        while len(workers) > max_running:
            time.sleep(POLL_SECONDS)
            for worker in [x for x in workers if x.process.poll() is not None]:
                workers.remove(worker)
                with worker:
                    if error := worker.wait_for_outcome().error:
                        report_failure(worker.name, error)

    if job_count == 0:
        for name, function in jobs:
            try:
                function()
            except Exception as error:
                report_failure(name, error)
        return errors
    with defer_signal(signal.SIGTERM, lambda number: sys.exit(128 + number)):
        try:
            for name, function in jobs:
                workers.append(_start_worker(name, directory / name, job_count))
                workers[-1].submit(function)
                wait_for_workers(job_count - 1)
            wait_for_workers(0)
        finally:
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                with worker:
                    worker.process.wait()
    return errors
