"""Checks before the first training step that several processes will be able to save together."""

import math
import secrets
from pathlib import Path

import keras

from keras_nanochat import backends
from keras_nanochat.run_store import storage
from keras_nanochat.utils.files import delete_path


def _create_shared_name() -> str:
    """Returns a new filename that is the same in all processes."""
    return f".save_check_{backends.distributed.all_reduce_max([secrets.randbits(30)])[0]}"


def check_shared_directory(directory: Path) -> None:
    """Raises `OSError` in every process unless each can read what the others write there."""
    if (process_count := backends.distributed.get_process_count()) == 1:
        return
    name = _create_shared_name()
    paths = [directory / f"{name}_{index}" for index in range(process_count)]
    own_path, cause = paths[backends.distributed.get_process_index()], None
    try:
        directory.mkdir(parents=True, exist_ok=True)
        own_path.touch()
    except OSError as error:  # The other processes are waiting for this one.
        cause = error
    storage.synchronize_processes()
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


def check_distributed_save(directory: Path, lm: keras.Model) -> None:
    """With several processes, saves the smallest weight as a checkpoint would, and deletes it."""
    if backends.distributed.get_process_count() == 1:
        return
    path = directory.resolve() / _create_shared_name()
    variable = min(lm.weights, key=lambda weight: math.prod(weight.shape))
    try:
        writer, value = storage.create_writer(), backends.distributed.get_checkpoint_value(variable)
        if backends.distributed.is_shard_writer():
            writer.save(path, {"weight": value})
        writer.wait_until_finished()
    except (OSError, ValueError, RuntimeError) as error:
        raise OSError(
            f"A test save in {directory} failed, so no checkpoint could be saved: {error!s:.300}\n"
            "Start every process with a `coordinator`, or call `keras_nanochat.distribute()` "
            "before any other JAX operation."
        ) from error
    storage.synchronize_processes()
    if backends.distributed.is_primary_process():
        delete_path(path)
