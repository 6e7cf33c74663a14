"""Writing, restoring and deleting the checkpoints that `layout` describes."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.data.dataset import DatasetState
from keras_nanochat.formats.keras_preset import VOCABULARY_FILE
from keras_nanochat.run_store.fingerprint import get_tokenizer
from keras_nanochat.run_store.layout import (
    ENTRY_PATTERN,
    FORMAT_VERSION,
    MARKER_FILE,
    STEP_DIRECTORY_PATTERN,
    find_latest_checkpoint,
    is_own_checkpoint,
    wrap_checkpoint_errors,
)
from keras_nanochat.utils.files import count_file_bytes, delete_path, write_atomically

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

SAVE_TIMEOUT_SECONDS = 6 * 3600  # Orbax's default is too short for a mounted cloud drive.


@contextlib.contextmanager
def lock_directory(directory: Path, lock_name: str = ".lock") -> Iterator[None]:
    """Creates `directory` and locks it against other runs. The primary process holds the lock."""
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            if backends.distributed.is_primary_process():
                stack.enter_context(filelock.FileLock(directory / lock_name, timeout=0))
        except filelock.Timeout:
            message = f"Another run is using {directory}. Stop it, or use another directory."
            raise OSError(message) from None
        yield


def is_final_checkpoint(marker: Mapping[str, Any]) -> bool:
    """Returns whether `marker` is that of a run's last step, which `finish_in` may have moved."""
    return marker["step"] == marker["total_steps"]


def check_step_directories(directory: Path, steps: range) -> None:
    """Raises `FileExistsError` if a save at one of `steps` would replace someone else's files."""
    for path in directory.glob(STEP_DIRECTORY_PATTERN):
        if int(path.name.removeprefix("step_")) in steps and not is_own_checkpoint(path):
            raise FileExistsError(
                f"{path} is not a checkpoint of keras_nanochat, and a save could replace it. "
                "Move it, or use another directory."
            )


def get_checkpoint_variables(lm: keras.Model) -> dict[str, keras.Variable]:
    """Returns the model and optimizer variables, keyed independently of automatic layer names."""
    weights = {f"weights.{v.path.replace('/', '.')}": v for v in lm.weights}
    optimizer_variables = enumerate(lm.optimizer.variables)
    return weights | {f"optimizer.{i:04d}.{v.name}": v for i, v in optimizer_variables}


def get_checkpoint_bytes(directory: Path) -> int:
    """Returns the total size of the checkpoints in `directory`."""
    return count_file_bytes(directory, f"{STEP_DIRECTORY_PATTERN}/**/*")


def _delete_checkpoint(checkpoint: Path) -> None:
    """Deletes the entries that a save writes, and then the directory if it is empty."""
    if not is_own_checkpoint(checkpoint):
        return
    (checkpoint / MARKER_FILE).unlink(missing_ok=True)
    for path in sorted(checkpoint.iterdir(), key=lambda path: path.name == "files"):
        if ENTRY_PATTERN.fullmatch(path.name):
            delete_path(path)
    with contextlib.suppress(OSError):
        checkpoint.rmdir()


def prune_checkpoints(directory: Path, keep: Path | None) -> None:
    """Deletes all checkpoints in `directory` except `keep`, including incomplete ones."""
    if backends.distributed.is_primary_process():
        for checkpoint in list(directory.glob(STEP_DIRECTORY_PATTERN)):
            if keep is None or checkpoint.resolve() != keep.resolve():
                _delete_checkpoint(checkpoint)


def synchronize_processes() -> None:
    """Blocks until every process has called it."""
    backends.distributed.all_reduce_max([0])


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
            "checkpoint is intact. Free disk space, and repeat the call."
        ) from error


def _write_dataset_state(path: Path, fields: dict[str, Any]) -> None:
    buffer = fields.get("buffer", [])
    arrays = fields | {"buffer": np.concatenate(buffer)} if buffer else fields
    np.savez(path, **arrays, buffer_sizes=[len(tokens) for tokens in buffer])
    _flush_file(path)


def create_writer() -> "ocp.AsyncCheckpointer":
    """Returns Orbax's writer. Orbax is imported on first use, which takes a second."""
    import orbax.checkpoint as ocp

    return ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), SAVE_TIMEOUT_SECONDS)


def start_async_save(
    directory: Path,
    lm: keras.Model,
    marker: Mapping[str, object],
    dataset_state: DatasetState,
    files: Sequence[Path],
    is_training: bool = True,
) -> Callable[[], Path]:
    """Copies the state of `marker["step"]` to host memory, after which training may continue.

    Returns a function that completes the checkpoint and may run in any thread. A failure leaves
    earlier checkpoints intact. If `is_training` is false, state that is already in host memory is
    not copied, and must not change until the checkpoint is complete.
    """
    checkpoint = directory.resolve() / f"step_{marker['step']:08d}"
    is_primary_process = backends.distributed.is_primary_process()
    writer = create_writer()
    with _wrap_save_errors(checkpoint):
        prune_checkpoints(directory.resolve(), keep=find_latest_checkpoint([directory.resolve()]))
        if is_primary_process:
            _delete_checkpoint(checkpoint)
            (checkpoint / "files").mkdir(parents=True)
            if tokenizer := get_tokenizer(lm):
                tokenizer.save_assets(checkpoint / "files")
                _flush_file(checkpoint / "files" / VOCABULARY_FILE)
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

    def finish_save() -> Path:
        with _wrap_save_errors(checkpoint):
            writer.wait_until_finished()  # on every process
            if is_primary_process:
                sizes = {f.name: (checkpoint / "files" / f.name).stat().st_size for f in files}
                contents = {"format_version": FORMAT_VERSION, **marker, "file_sizes": sizes}
                with write_atomically(checkpoint / MARKER_FILE) as temporary_path:
                    temporary_path.write_text(json.dumps(contents, indent=2))
                    _flush_file(temporary_path)
        return checkpoint

    return finish_save


def restore_variables(checkpoint: Path, lm: keras.Model, name_prefix: str = "") -> None:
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
        filename = f"stream_{stream}.npz"
        with wrap_checkpoint_errors(checkpoint, filename), np.load(checkpoint / filename) as arrays:
            fields = {name: arrays[name].tolist() for name in arrays if name != "buffer"}
            ends = np.cumsum(fields.pop("buffer_sizes"))
            if "buffer" in arrays:
                fields["buffer"] = np.split(arrays["buffer"], ends[:-1]) if len(ends) else []
        dataset_state[stream] = fields
    return dataset_state
