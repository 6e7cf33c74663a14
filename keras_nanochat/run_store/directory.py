"""A run directory: `model/`, `checkpoints/`, `metrics.jsonl` and `report.html`."""

import contextlib
import dataclasses
import json
import math
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import keras

from keras_nanochat import backends
from keras_nanochat.callbacks import loggers
from keras_nanochat.callbacks.deadline import DeadlineCallback
from keras_nanochat.callbacks.metrics import NON_SCALAR_FIELDS, MetricsLogger
from keras_nanochat.callbacks.profiler import ProfilerCallback
from keras_nanochat.callbacks.progress import ProgressCallback
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.fields import parse_duration
from keras_nanochat.config.commands.run import RunSettings
from keras_nanochat.data.dataset import BatchDataset
from keras_nanochat.data.discovery.splits import SPLITS_FILE, DataSplits
from keras_nanochat.distribution.mesh import use_mesh
from keras_nanochat.formats.run_checkpoint import RunCheckpoint
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.run_store import fingerprint, mirror, model_loading, report, run_files, storage
from keras_nanochat.run_store.checkpoint import Checkpoint
from keras_nanochat.run_store.layout import read_marker
from keras_nanochat.run_store.save_check import check_shared_directory
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.logging import logger
from keras_nanochat.utils.versions import get_versions

MESH_FLAGS = ("num_devices", "coordinator", "num_processes", "process_id")
COUNTS_KEY = "input counts identity"
# Flags whose default is resolved during the run, and the resume config's key for the result.
RESOLVED_FLAGS = {"dtype": "precision", "streams": "streams"}


@contextlib.contextmanager
def set_up_run(settings: RunSettings) -> Iterator[None]:
    """Checks `settings`, and sets up the processes, the mesh and the copies of any buckets."""
    _ = settings.start_time
    for duration in (settings.save_interval, settings.time_limit, settings.finish_in):
        parse_duration(0 if duration is None else duration)
    loggers.check_logger_dependencies(settings)
    model = getattr(settings, "model", None)
    source = model and model_loading.find_run_directory(model)
    if source and source.resolve() == settings.out.resolve():
        raise ValueError(f"out={settings.out} is the model's own run directory. Use another.")
    hosts = {name: getattr(settings, name) for name in MESH_FLAGS}
    is_in_memory = model == model_loading.IN_MEMORY
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            use_mesh(settings.layout, settings.model_parallel, is_in_memory, **hosts)
        )
        run_files.open_buckets(stack, [settings.out, settings.resume_from])
        run_files.check_output_directory(mirror.get_local_path(settings.out))
        yield


class RunDirectory(contextlib.ExitStack):
    """A context manager that locks a run directory, and resumes, trains and saves its run.

    Create it inside `set_up_run`.

    Attributes:
        directory: The local directory of the run, which is `resume_from` if that had finished.
        saved_settings: The resume config of the checkpoint that the run resumes from, or {}.
        counts: Counts of the input for the summary, which are stored with the run.
    """

    def __init__(
        self,
        settings: RunSettings,
        sources: Mapping[str, object],
        splits: DataSplits | None = None,
        compute_legacy_fingerprint: Callable[[], str] | None = None,
    ) -> None:
        """`sources` are fingerprints of what the run starts from and trains on.

        One whose key ends in " identity" is compared only if the stored run has it. `splits` is
        stored with the run. `compute_legacy_fingerprint` returns `sources["data"]` as release
        0.2.0 would have computed it, and is called only to explain a mismatch.
        """
        super().__init__()
        self.splits, self._compute_legacy_fingerprint = splits, compute_legacy_fingerprint
        self.resume_config = settings.get_resume_config() | dict(sources)
        self.settings = settings
        output_directory, self._resume_directory = run_files.get_local_directories(settings)
        self.directory = run_files.find_finished_directory(settings) or output_directory
        # Only the primary process writes files.
        self.is_primary_process = backends.distributed.is_primary_process()
        self.metrics_path = self.directory / "metrics.jsonl"
        self.saved_settings: dict[str, Any] = {}
        self.counts: dict[str, int] = {}
        self._latest_checkpoint: Path | None = None
        if not self.is_finished:
            self.checkpoint = Checkpoint(
                self.directory / "checkpoints",
                save_interval=settings.save_interval,
                save_every=settings.save_every,
                time_limit=settings.time_limit,
                resume_from=self._resume_directory and self._resume_directory / "checkpoints",
                scratch=settings.scratch,
                settings=self.resume_config,
            )
            self.checkpoint.start_time = settings.start_time
            self.checkpoint.after_save = self._upload_files

    def __enter__(self) -> Self:
        if backends.distributed.all_reduce_max([int(not self.is_finished)])[0]:
            check_shared_directory(self.directory)
        if saved := run_files.read_saved_settings(self.settings):
            self.counts = saved.get(COUNTS_KEY, {})
            self._check_legacy_split(saved)
            flags = {
                key: getattr(self.settings, name, None) for name, key in RESOLVED_FLAGS.items()
            }
            flags = {key: value for key, value in flags.items() if value and key in saved}
            if not self.is_finished:
                self._latest_checkpoint = self.checkpoint.find_latest_checkpoint()
                self.saved_settings = saved
            location = self._latest_checkpoint.parent if self._latest_checkpoint else self.directory
            fingerprint.check_resume_config(saved, self.resume_config | flags, location)
        if self.is_finished:
            logger.info(f"The run in {mirror.format_path(self.directory)} is already finished.")
        else:
            self.checkpoint.check_stored_runs(self.resume_config)
            self.enter_context(storage.lock_directory(self.directory))
        return self

    def _check_legacy_split(self, saved_settings: Mapping[str, Any]) -> None:
        """Raises `ValueError` if release 0.2.0 started this run on other data from these files."""
        saved_fingerprint = saved_settings.get("data")
        if not self._compute_legacy_fingerprint or saved_fingerprint == self.resume_config["data"]:
            return
        directories = [self.directory, *filter(None, [self._resume_directory])]
        if any((directory / SPLITS_FILE).exists() for directory in directories):
            return  # Release 0.2.0 did not write that file.
        try:
            legacy_fingerprint = self._compute_legacy_fingerprint()
        except (ValueError, FileNotFoundError):  # The run used other files: 0.2.0 rejected these.
            return
        if saved_fingerprint == legacy_fingerprint:
            raise ValueError(
                f"The run in {directories[-1]} was training on the wrong split: release 0.2.0 "
                "selected other files or other training text than the current rules do, "
                "so its validation and test scores are unreliable. Its checkpoints and any model "
                "are unchanged. Start a new run with another `out` and no `resume_from`, or see "
                "0.3.0 in CHANGELOG.md to finish this one on its original data."
            )

    @property
    def is_finished(self) -> bool:
        """Whether `model/` exists. It is renamed from `model.partial/` only once it is complete."""
        return (self.directory / "model").exists()

    @property
    def is_resuming(self) -> bool:
        """Whether there is a checkpoint to resume from."""
        return bool(self.saved_settings)

    def load_tokenizer(self) -> NanochatTokenizer | None:
        """Returns the tokenizer of the checkpoint that the run resumes from, if there is one."""
        if self._latest_checkpoint is None:
            return None
        return NanochatTokenizer.from_stored(
            RunCheckpoint(self._latest_checkpoint).read_tokenizer()
        )

    def train_model(
        self, lm: NanochatCausalLM, data: BatchDataset, steps: int, callbacks: list
    ) -> None:
        """Trains for `steps` or until stopped. `callbacks` run before each record is logged."""
        callbacks = list(callbacks)
        if self.is_primary_process:
            self._write_settings(lm, data)  # first: it marks the directory as a run's
            lm.tokenizer.save_assets(self.directory)
            if self.splits:
                self.splits.save_json(self.directory)
            self._upload_files()  # fails now if the bucket is not writable
            callbacks += [MetricsLogger(self.metrics_path), ProgressCallback(steps)]
            callbacks.append(self._open_external_loggers())
        if self.settings.profile:  # Every process must pause at the same steps.
            callbacks.append(ProfilerCallback(self.directory / "profile"))
        self.checkpoint.settings[COUNTS_KEY] = self.counts
        self.checkpoint.files = [self.metrics_path]
        callbacks.append(self.checkpoint)
        with contextlib.ExitStack() as stack:
            if isinstance(lm.optimizer, MuonAdamW):
                listeners = [c.set_total_steps for c in callbacks if hasattr(c, "set_total_steps")]
                timing = self.settings.start_time, self.settings.finish_in
                callbacks.insert(0, DeadlineCallback(*timing, listeners))
                # A later `lm.fit` starts its own schedule, since this one ends at zero.
                stack.callback(setattr, lm.optimizer, "fixed_schedule", None)
            lm.fit(data, steps_per_epoch=steps, callbacks=callbacks, verbose=0)
        if not self.checkpoint.stopped:
            self._save_final_model(lm)
        if self.is_primary_process:
            report.write_report(self.directory)
            self._upload_files()
        storage.synchronize_processes()  # so that every process sees the saved model

    def _upload_files(self) -> None:
        mirror.upload_directory(self.directory)

    def _open_external_loggers(self) -> keras.callbacks.Callback:
        marker = read_marker(self._latest_checkpoint) if self._latest_checkpoint else {}
        run_id = self.checkpoint.marker_fields["run_id"] = marker.get("run_id") or uuid.uuid4().hex
        arguments = self.settings, self.directory, run_id, marker.get("step", 0)
        return self.enter_context(loggers.open_external_loggers(*arguments))

    def _write_settings(self, lm: NanochatCausalLM, data: BatchDataset) -> None:
        device = backends.devices.get_device_info()
        settings = {
            "parameters": lm.backbone.architecture.parameters,
            "batch_tokens": math.prod(data.batch_shape),
            **dataclasses.asdict(self.settings),
        }
        settings = {name: value for name, value in settings.items() if value is not None}
        devices = f"{device.device_count} x {device.name}"
        versions = get_versions() | {"backend": keras.backend.backend(), "devices": devices}
        report.write_run_settings(self.directory, self.settings.stage, settings, versions)

    def _save_final_model(self, lm: NanochatCausalLM) -> None:
        temporary_directory = self.directory / "model.partial"
        if self.is_primary_process:
            shutil.rmtree(temporary_directory, ignore_errors=True)
            # Frees disk space for the preset if the scratch directory has a later checkpoint.
            latest_checkpoint = self.checkpoint.find_latest_checkpoint()
            storage.prune_checkpoints(self.checkpoint.directory, keep=latest_checkpoint)
        lm.save_to_preset(temporary_directory)
        if lm.backbone.get_lora_layers():
            lm.backbone.save_lora_weights(temporary_directory / model_loading.ADAPTERS_FILE)
        if self.is_primary_process:
            used = self.checkpoint.resume_config
            keys = [*RESOLVED_FLAGS.values(), fingerprint.INITIAL_MODEL_KEY, COUNTS_KEY]
            config = {key: used[key] for key in keys if key in used} | self.resume_config
            (temporary_directory / run_files.TRAINING_FILE).write_text(json.dumps(config, indent=2))
            temporary_directory.rename(self.directory / "model")

    def build_summary(self, start_time: float, **fields: object) -> dict[str, Any]:
        """Returns the output paths, the last record, `fields` and the time since `start_time`."""
        records = report.read_records(self.directory)
        initial = {k: v for k, v in records[0].items() if k.startswith("initial_")}
        last = {k: v for k, v in records[-1].items() if k not in NON_SCALAR_FIELDS}
        last |= report.compute_median_speeds(records)
        paths = {"model": self.directory / "model", "report": self.directory / "report.html"}
        existing_paths = {k: mirror.format_path(p) for k, p in paths.items() if p.exists()}
        summary = {"finished": self.is_finished, **existing_paths, **initial, **last}
        summary |= {**self.counts, **fields}
        return summary | {"seconds": round(time.perf_counter() - start_time, 1)}
