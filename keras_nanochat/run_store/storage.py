"""Writing, restoring and deleting the checkpoints that `layout` describes, in all processes."""

import contextlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.data.dataset import DatasetState
from keras_nanochat.run_store import layout
from keras_nanochat.utils.files import count_file_bytes, delete_path, write_atomically

SAVE_TIMEOUT_SECONDS = 6 * 3600  # Orbax's default is too short for a mounted cloud drive.
# Colab's Google Drive uploads in the background, and does not report when a file is stored.
DRIVE_DIRECTORIES = (Path("/content/drive"), Path("/content/gdrive"))
DRIVE_UPLOAD_SECONDS = 600


def lock_directory(directory: Path, lock_name: str = ".lock") -> contextlib.AbstractContextManager:
    """Creates `directory`, and locks it against other runs until the returned context exits."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(directory / lock_name).acquire(timeout=0)
    except filelock.Timeout:
        message = f"Another run is using {directory}. Stop it, or use another directory."
        raise OSError(message) from None


def synchronize_processes() -> None:
    """Blocks until every process has called it."""
    backends.distributed.all_reduce_max([0])


def check_shared_directory(directory: Path) -> None:
    """Raises `OSError` in every process unless each can read what the others write there."""
    if (process_count := backends.distributed.get_process_count()) == 1:
        return
    name = f".save_check_{backends.distributed.all_reduce_max([secrets.randbits(30)])[0]}"
    paths = [directory / f"{name}_{index}" for index in range(process_count)]
    own_path, cause = paths[backends.distributed.get_process_index()], None
    try:
        directory.mkdir(parents=True, exist_ok=True)
        own_path.touch()
    except OSError as error:  # The other processes are waiting for this one.
        cause = error
    synchronize_processes()
    is_missing = backends.distributed.all_reduce_max([int(not path.exists()) for path in paths])
    if cause is None:
        own_path.unlink()
    if any(is_missing):
        indices = [index for index, missing in enumerate(is_missing) if missing]
        raise OSError(
            f"The processes do not share a writable {directory}: not all of them see the test "
            f"files of processes {indices}. A checkpoint needs one file system that every host "
            "mounts, such as NFS or a bucket through gcsfuse. Put `out` and `scratch` there."
        ) from cause


def check_step_directories(directory: Path, steps: range) -> None:
    """Raises `FileExistsError` if a save at one of `steps` would replace someone else's files."""
    for path in directory.glob(layout.STEP_DIRECTORY_PATTERN):
        if int(path.name.removeprefix("step_")) in steps and not layout.is_own_checkpoint(path):
            raise FileExistsError(
                f"{path} is not a checkpoint of keras_nanochat, and a save could replace it. "
                "Move it, or use another directory."
            )


def get_checkpoint_variables(lm: NanochatCausalLM) -> dict[str, keras.Variable]:
    """Returns the model and optimizer variables, keyed independently of automatic layer names."""
    weight_ids = set(map(id, lm.weights))
    seed_states = [variable for variable in lm.variables if id(variable) not in weight_ids]
    return {
        **{f"weights.{v.path.replace('/', '.')}": v for v in lm.weights},
        **{f"seeds.{index}": v for index, v in enumerate(seed_states)},
        **{f"optimizer.{index:04d}.{v.name}": v for index, v in enumerate(lm.optimizer.variables)},
    }


def _delete_checkpoint(checkpoint: Path) -> None:
    """Deletes the entries that a save writes, and then the directory if it is empty."""
    if not layout.is_own_checkpoint(checkpoint):
        return
    (checkpoint / layout.MARKER_FILE).unlink(missing_ok=True)
    for entry in sorted(checkpoint.iterdir(), key=lambda path: path.name == "files"):
        if not layout.ENTRY_PATTERN.fullmatch(entry.name):
            continue
        for path in () if entry.is_symlink() else (entry, *entry.rglob("*")):
            if path.is_file() and not path.is_symlink():
                with contextlib.suppress(OSError):
                    os.truncate(path, 0)  # A file in Drive's trash counts against the quota.
        delete_path(entry)
    with contextlib.suppress(OSError):
        checkpoint.rmdir()


def is_on_drive(directory: Path) -> bool:
    """Returns whether `directory` is in Colab's Google Drive."""
    return any(map(directory.resolve().is_relative_to, DRIVE_DIRECTORIES))


def _list_drive_fallbacks(directory: Path) -> list[Path]:
    """Returns the checkpoints whose successor, or the run's model, may not be uploaded yet."""
    checkpoints = filter(layout.is_intact, layout.list_checkpoints([directory]))
    model_marker = directory.parent / layout.MODEL_DIRECTORY / layout.TRAINING_FILE
    markers = [model_marker, *(checkpoint / layout.MARKER_FILE for checkpoint in checkpoints)]
    fallbacks = []
    for marker in filter(Path.exists, markers):
        fallbacks.append(marker.parent)
        if time.time() - marker.stat().st_mtime > DRIVE_UPLOAD_SECONDS:
            break
    return fallbacks


def prune_checkpoints(directory: Path, keep: Path | None) -> None:
    """Deletes the checkpoints in `directory`, except `keep` and those that Drive still needs."""
    if not backends.distributed.is_primary_process():
        return
    fallbacks = _list_drive_fallbacks(directory) if is_on_drive(directory) else []
    kept = {path.resolve() for path in (keep, *fallbacks) if path}
    for checkpoint in list(directory.glob(layout.STEP_DIRECTORY_PATTERN)):
        if checkpoint.resolve() not in kept:
            _delete_checkpoint(checkpoint)


def copy_checkpoint(checkpoint: Path, directory: Path) -> None:
    """Replaces the checkpoints in `directory`, before the copy only if the disk is too full."""
    previous = next(filter(layout.is_intact, layout.list_checkpoints([directory])), None)
    has_space = shutil.disk_usage(directory).free > count_file_bytes(checkpoint, "**/*")
    prune_checkpoints(directory, keep=previous if has_space else None)
    layout.copy_entries(checkpoint.parent, directory, [checkpoint.name])
    prune_checkpoints(directory, keep=directory / checkpoint.name)


def _flush_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def _wrap_save_errors(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError.
        if backends.distributed.is_primary_process():
            _delete_checkpoint(checkpoint)
        raise OSError(
            f"Could not save {checkpoint}: {str(error).splitlines()[0][:300]}\nAny earlier "
            "checkpoint is intact. Fix the cause, such as a full disk, and repeat the call."
        ) from error


def _write_dataset_state(path: Path, fields: dict[str, Any]) -> None:
    buffer = fields.get("buffer", [])
    arrays = fields | {"buffer": np.concatenate(buffer)} if buffer else fields
    np.savez(path, **arrays, buffer_sizes=[len(tokens) for tokens in buffer])
    _flush_file(path)


def start_async_save(
    directory: Path,
    lm: NanochatCausalLM,
    marker: Mapping[str, object],
    dataset_state: DatasetState,
    files: Sequence[Path],
    is_training: bool,
) -> Callable[[Callable[[], None]], None]:
    """Copies the state of `marker["step"]` to host memory, after which training may continue.

    Returns a function for any thread, which completes the checkpoint and then calls its argument. A
    failure leaves earlier checkpoints intact. If `is_training` is false, state that is already in
    host memory is not copied, and must not change until the checkpoint is complete.
    """
    import orbax.checkpoint as ocp  # on first use, because the import takes a second

    checkpoint = directory.resolve() / f"step_{marker['step']:08d}"
    is_primary_process = backends.distributed.is_primary_process()
    writer = ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), SAVE_TIMEOUT_SECONDS)
    with _wrap_save_errors(checkpoint):
        prune_checkpoints(directory, keep=layout.find_latest_checkpoint([directory]))
        if is_primary_process:
            _delete_checkpoint(checkpoint)
            (checkpoint / "files").mkdir(parents=True)
            if lm.preprocessor is not None:
                lm.tokenizer.save_assets(checkpoint / "files")
                _flush_file(checkpoint / "files" / layout.VOCABULARY_FILE)
            for file in files:
                _flush_file(Path(shutil.copyfile(file, checkpoint / "files" / file.name)))
        synchronize_processes()
        state = {
            k: backends.distributed.get_checkpoint_value(v, is_training)
            for k, v in get_checkpoint_variables(lm).items()
        }
        if backends.distributed.is_shard_writer():
            for stream, fields in dataset_state.items():
                _write_dataset_state(checkpoint / f"stream_{stream}.npz", fields)
            writer.save(checkpoint / "state", state)

    def finish_save(after_save: Callable[[], None]) -> None:
        with _wrap_save_errors(checkpoint):
            writer.wait_until_finished()  # on every process
            if is_primary_process:
                paths = filter(Path.is_file, checkpoint.rglob("*"))
                sizes = {p.relative_to(checkpoint).as_posix(): p.stat().st_size for p in paths}
                contents = {"format_version": layout.FORMAT_VERSION, **marker, "sizes": sizes}
                with write_atomically(checkpoint / layout.MARKER_FILE) as temporary_path:
                    temporary_path.write_text(json.dumps(contents, indent=2))
                    _flush_file(temporary_path)
        after_save()

    return finish_save


def restore_variables(checkpoint: Path, lm: NanochatCausalLM, name_prefix: str = "") -> None:
    """Assigns the variables whose names start with `name_prefix`, in their current sharding."""
    import orbax.checkpoint as ocp

    variables = get_checkpoint_variables(lm)
    target = {name: backends.distributed.get_checkpoint_value(v) for name, v in variables.items()}
    try:
        state = ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(
            checkpoint.resolve() / "state", args=ocp.args.StandardRestore(target)
        )
    except Exception as error:
        raise ValueError(
            f"{checkpoint} is corrupt, or belongs to another model or optimizer: "
            f"{str(error)[:300]}\nCopy it again, or use another directory for a new run."
        ) from error
    for name, variable in variables.items():
        if name.startswith(name_prefix):
            variable.assign(state[name])


def read_dataset_state(checkpoint: Path, streams: Iterable[int]) -> DatasetState:
    """Returns the saved packer state of each of `streams`."""
    dataset_state = {}
    for stream in streams:
        path = checkpoint / f"stream_{stream}.npz"
        with layout.wrap_checkpoint_errors(checkpoint, path.name), np.load(path) as arrays:
            fields = {name: arrays[name].tolist() for name in arrays if name != "buffer"}
            ends = np.cumsum(fields.pop("buffer_sizes"))
            if "buffer" in arrays:
                fields["buffer"] = np.split(arrays["buffer"], ends[:-1]) if len(ends) else []
        dataset_state[stream] = fields
    return dataset_state
