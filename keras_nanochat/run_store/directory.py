"""One invocation of a training command in its run directory."""

import contextlib
import dataclasses
import json
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from keras_nanochat import backends
from keras_nanochat.callbacks import metrics
from keras_nanochat.callbacks.deadline import DeadlineCallback
from keras_nanochat.callbacks.evaluation import EvaluationCallback
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.run import RunSettings, select_fields
from keras_nanochat.data.dataset import BatchDataset
from keras_nanochat.data.discovery.splits import DataSplits
from keras_nanochat.distribution.mesh import use_mesh
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.run_store import fingerprint, layout, model_loading, report, storage
from keras_nanochat.run_store.checkpoint import Checkpoint
from keras_nanochat.run_store.mirror import Location, get_remote_url, open_location
from keras_nanochat.utils.files import delete_path
from keras_nanochat.utils.imports import get_versions
from keras_nanochat.utils.logging import logger

# Flags whose default is resolved during the run, and the fingerprint's key for the result.
RESOLVED_FLAGS = {"dtype": "precision", "streams": "streams"}


@contextlib.contextmanager
def open_run(settings: RunSettings, out: str | os.PathLike) -> Iterator["RunDirectory"]:
    """Sets up the processes, the mesh and any copies of buckets, and yields the run in `out`."""
    start_time = time.monotonic()  # from which `time_limit` and `finish_in` count
    model = getattr(settings, "model", None)
    source = model and layout.find_run_directory(model)
    if source and source.resolve() == settings.out.resolve():
        raise ValueError(f"out={settings.out} is the model's own run directory. Use another.")
    hosts = select_fields(settings, "num_devices", "coordinator", "num_processes", "process_id")
    is_in_memory = model == model_loading.IN_MEMORY
    mesh = use_mesh(settings.layout, settings.model_parallel, is_in_memory, **hosts)
    with mesh, contextlib.ExitStack() as stack:
        paths = [path for path in (out, settings.resume_from) if path]
        url = next(filter(None, map(get_remote_url, paths)), None)
        if url and backends.distributed.get_process_count() > 1:
            raise ValueError(
                f"Several processes cannot use {url}, because each would have its own working "
                "copy. Mount the bucket on every host with gcsfuse, and pass that directory."
            )
        locations = [stack.enter_context(open_location(path)) for path in paths]
        entries = set(layout.RUN_ENTRIES)
        if (locations[0].path / "assets" / "tokenizer" / layout.VOCABULARY_FILE).exists():
            entries.remove(layout.SPLITS_FILE)  # The `tokenizer` command wrote it.
        try:
            locations[0].reject_existing_entries(sorted(entries))
        except FileExistsError:  # Checked second, because another process may be starting the run.
            if not layout.is_run_directory(locations[0].path):
                raise
        yield RunDirectory(settings, start_time, stack, *locations)


class RunDirectory:
    """Finds what a run has stored, compares that with a command, and trains and saves the run.

    Attributes:
        location: `out`, or `resume_from` if only that holds the finished run.
        directory: The local path of `location`.
        is_finished: Whether the run had its model before this invocation.
        latest_checkpoint: The checkpoint from which an unfinished run resumes, if any.
        saved: The fingerprint of the finished run or of `latest_checkpoint`, or {} for a new run.
    """

    def __init__(
        self,
        settings: RunSettings,
        start_time: float,
        stack: contextlib.ExitStack,
        out: Location,
        resume_from: Location | None = None,
    ) -> None:
        self.settings, self.start_time, self._stack = settings, start_time, stack
        self._locations = [out, resume_from] if resume_from else [out]
        self.location = next((x for x in self._locations if layout.is_finished(x.path)), out)
        self.directory = self.location.path
        self.is_finished = layout.is_finished(self.directory)
        self.latest_checkpoint: Path | None = None
        if backends.distributed.all_reduce_max([int(not self.is_finished)])[0]:
            storage.check_shared_directory(self.directory)
        if self.is_finished:
            self.saved = fingerprint.read_fingerprint(self.directory)
            return
        self._saver = Checkpoint(
            self.directory / layout.CHECKPOINTS_DIRECTORY,
            **select_fields(settings, "save_interval", "save_every", "time_limit", "scratch"),
            resume_from=resume_from and resume_from / layout.CHECKPOINTS_DIRECTORY,
            files=[self.directory / layout.METRICS_FILE],
            start_time=start_time,
            after_save=self._finish_save,
        )
        self.latest_checkpoint = self._saver.find_latest_checkpoint()
        self.saved = fingerprint.read_checkpoint_fingerprint(self.latest_checkpoint)

    def read_splits(self) -> dict[str, Any] | None:
        """Returns the `splits.json` of the run that is continued, unless it has none."""
        paths = (location.path / layout.SPLITS_FILE for location in self._locations)
        path = next(filter(Path.exists, paths), None)
        return json.loads(path.read_bytes()) if path and self.saved else None

    def restore_splits(self, root: Path | None) -> DataSplits | None:
        """Returns the splits of a run of release 0.3.0, whose split rule was another one.

        Returns None for any other run, and if a data file in `root` has been added or renamed.
        """
        stored = self.read_splits() if self.saved.get(fingerprint.VERSION_KEY) == 2 else None
        if not (stored and stored["root"] and root):
            return None
        files: dict[str, Any] = {
            name: [root / os.path.relpath(path, stored["root"]) for path in stored[name]]
            for name in ("train", "validation", "test", "excluded", "skipped")
        }
        known = {self.directory.resolve(), *(p.resolve() for x in files.values() for p in x)}
        suffixes = {path.suffix for path in files["train"]}
        paths = (path.resolve() for path in root.rglob("*") if path.suffix in suffixes)
        is_extended = any(known.isdisjoint((path, *path.parents)) for path in paths)
        if is_extended or not all(map(Path.exists, files["train"])):
            return None
        files["skipped"] = dict(zip(files["skipped"], stored["skipped"].values(), strict=True))
        text_column = getattr(self.settings, "text_column", None)
        return DataSplits(root, **files, holdout=stored["holdout"], text_column=text_column)

    def claim_run(self, inputs: fingerprint.Fingerprint) -> None:
        """Raises `ValueError` if the stored run has other flags or `inputs`, and takes its lock."""
        settings, self.fingerprint = self.settings, self.settings.get_fingerprint() | dict(inputs)
        flags = {key: getattr(settings, name, None) for name, key in RESOLVED_FLAGS.items()}
        current = self.fingerprint | {key: value for key, value in flags.items() if value}
        if self.is_finished:
            fingerprint.check_fingerprint(self.saved, current, self.location)
            logger.info(f"The run in {self.location} is already finished.")
            return
        self._saver.check_stored_runs(current)
        if backends.distributed.is_primary_process():
            self._stack.enter_context(storage.lock_directory(self.directory))

    def train_model(
        self,
        lm: NanochatCausalLM,
        data: BatchDataset,
        evaluation: EvaluationCallback,
        splits: DataSplits | None,
        metadata: fingerprint.Fingerprint,
        compute_metrics: Callable[[dict[str, Any]], dict[str, Any]] = lambda record: {},
    ) -> None:
        """Trains for `evaluation.total_steps` or until stopped, and saves the model at the end.

        `metadata` is stored with the fingerprint. `compute_metrics` adds to each step's record.
        """
        settings, saver, steps = self.settings, self._saver, evaluation.total_steps
        run_id = self.saved.get(fingerprint.RUN_ID_KEY) or uuid.uuid4().hex
        saver.settings = {**self.fingerprint, **metadata, fingerprint.RUN_ID_KEY: run_id}
        batch_tokens, latest = math.prod(data.batch_shape), self.latest_checkpoint
        step = layout.read_marker(latest)["step"] if latest else 0

        def complete_record(record: dict[str, Any]) -> dict[str, Any]:
            record["step_seconds"] = round(batch_tokens / record["tokens_per_second"], 6)
            return compute_metrics(record)

        callbacks = [metrics.MetricsCallback(complete_record), evaluation]
        if is_primary_process := backends.distributed.is_primary_process():
            self._write_settings(lm, batch_tokens)  # first: it marks the directory as a run's
            lm.tokenizer.save_assets(self.directory)
            if splits:
                splits.save_json(self.directory)
            self.location.upload_changes()  # fails now if the bucket is not writable
            loggers = metrics.open_loggers(settings, self.directory, run_id, step)
            callbacks += [self._stack.enter_context(loggers), metrics.ProgressCallback(steps)]
        if settings.profile:  # Every process must pause at the same steps.
            start_step = max(step + 1, min(step + metrics.UNPROFILED_STEPS, steps - 1))
            callbacks.append(metrics.ProfilerCallback(self.directory / "profile", start_step))
        callbacks.append(saver)
        if isinstance(lm.optimizer, MuonAdamW):
            callbacks.insert(0, DeadlineCallback(self.start_time, settings.finish_in, [*callbacks]))
            # A later `lm.fit` starts its own schedule, since this one ends at zero.
            self._stack.callback(setattr, lm.optimizer, "fixed_schedule", None)
        lm.fit(data, steps_per_epoch=steps, callbacks=callbacks, verbose=None)
        if not saver.stopped:
            try:
                self._save_final_model(lm)
            except BaseException:
                saver.copy_after_error()
                raise
        if is_primary_process:
            report.write_report(self.directory)
            self.location.upload_changes()
        storage.synchronize_processes()  # so that every process sees the saved model

    def _finish_save(self) -> None:
        base_directory = self.directory / layout.SPEEDRUN_BASE_DIRECTORY
        if (self.directory / layout.SPEEDRUN_FILE).exists() and layout.is_finished(base_directory):
            # Drive keeps these until the base model is uploaded, which is during fine-tuning.
            storage.prune_checkpoints(base_directory / layout.CHECKPOINTS_DIRECTORY, keep=None)
        if self.location.mirror:  # A mirror deletes files only after it has uploaded the new ones.
            directory = self._saver.directory
            storage.prune_checkpoints(directory, keep=layout.find_latest_checkpoint([directory]))
            self.location.upload_changes()

    def _write_settings(self, lm: NanochatCausalLM, batch_tokens: int) -> None:
        device = backends.devices.get_device_info()
        sizes = {"parameters": lm.backbone.architecture.parameters, "batch_tokens": batch_tokens}
        flags = {k: v for k, v in dataclasses.asdict(self.settings).items() if v is not None}
        devices = f"{device.device_count} x {device.name}"
        versions = get_versions() | {"backend": keras.backend.backend(), "devices": devices}
        report.write_run_settings(self.directory, self.settings.stage, sizes | flags, versions)

    def _save_final_model(self, lm: NanochatCausalLM) -> None:
        final_checkpoint = self._saver.find_latest_checkpoint()
        for directory in (self._saver.directory, self._saver.scratch):  # Frees space for the model.
            storage.prune_checkpoints(directory, keep=final_checkpoint)
        partial_directory = self.directory / layout.PARTIAL_MODEL_DIRECTORY
        if is_primary_process := backends.distributed.is_primary_process():
            delete_path(partial_directory)
        lm.save_to_preset(partial_directory)
        if lm.backbone.get_lora_layers():
            lm.backbone.save_lora_weights(partial_directory / layout.ADAPTERS_FILE)
        final_hash = fingerprint.compute_model_hash(lm)
        if is_primary_process:
            stored = fingerprint.read_checkpoint_fingerprint(final_checkpoint)
            text = json.dumps(stored | {fingerprint.FINAL_MODEL_KEY: final_hash}, indent=2)
            (partial_directory / layout.TRAINING_FILE).write_text(text)
            partial_directory.rename(self.directory / layout.MODEL_DIRECTORY)

    def build_summary(self, **fields: object) -> dict[str, Any]:
        """Returns the output paths, the last record, `fields` and this invocation's seconds."""
        records = report.read_records(self.directory)
        initial = {k: v for k, v in records[0].items() if k.startswith("initial_")}
        last = {k: v for k, v in records[-1].items() if k not in metrics.NON_SCALAR_FIELDS}
        last |= report.compute_median_speeds(records)
        names = {"model": layout.MODEL_DIRECTORY, "report": layout.REPORT_FILE}
        locations = {key: self.location / name for key, name in names.items()}
        paths = {key: str(x) for key, x in locations.items() if x.path.exists()}
        summary = {"finished": "model" in paths, **paths, **initial, **last, **fields}
        return summary | {"seconds": round(time.monotonic() - self.start_time, 1)}
