"""Writers of presets, `.keras` files, weight files and adapter files.

They replace only this package's own files, and a full disk raises OSError and changes no file.
"""

import contextlib
import contextvars
import io
import os
import tempfile
import zipfile
from collections.abc import Buffer, Iterator
from pathlib import Path

import h5py
import keras

from keras_nanochat.backends import keras_compat
from keras_nanochat.formats.keras_preset import VOCABULARY_FILE
from keras_nanochat.formats.writing import ownership


class _DeferredErrorIO(io.FileIO):
    """Stores the first write error in `error`, and discards all later writes.

    After a failed write, the HDF5 library cannot close its file, and later ends the process with a
    segmentation fault, so it must never see the error.
    """

    error: OSError | None = None

    def write(self, data: Buffer) -> int:
        remaining = view = memoryview(data).cast("B")
        try:
            while remaining and not self.error:  # A system call may write only a part.
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
            return size or 0


class HDF5Writer(h5py.File):
    """An `h5py.File` in mode "w" or "a", whose `close` raises the OSError of any failed write."""

    def __init__(self, path: Path, mode: str = "w") -> None:
        self._stream = _DeferredErrorIO(path, {"w": "w+", "a": "r+"}[mode])
        super().__init__(self._stream, mode)

    @property
    def filename(self) -> str:
        return str(self._stream.name)

    def close(self) -> None:
        with contextlib.closing(self._stream):
            super().close()
        if self._stream.error:
            raise self._stream.error


# Keras passes no option to `get_config` and `save_own_variables`. In a preset or a weights file,
# they merge LoRA adapters and omit which weights are frozen, which a `.keras` file needs to resume.
IS_SAVING_FOR_INFERENCE = contextvars.ContextVar("is_saving_for_inference", default=False)


@contextlib.contextmanager
def _save_for_inference() -> Iterator[None]:
    token = IS_SAVING_FOR_INFERENCE.set(True)
    try:
        yield
    finally:
        IS_SAVING_FOR_INFERENCE.reset(token)


@contextlib.contextmanager
def stage_preset(preset_dir: str | os.PathLike) -> Iterator[Path]:
    """Yields a directory for keras-hub's `save_to_preset`, whose files move to `preset_dir`."""
    directory = ownership.resolve_output_path(preset_dir)
    groups = {name: ownership.find_own_files(directory / name) for name in ownership.PRESET_FILES}
    own_paths, superseded_paths = set[Path]().union(*groups.values()), set[Path]()
    with ownership.stage_files(directory, own_paths, superseded_paths) as staging_directory:
        with _save_for_inference():
            yield staging_directory
        if (staging_directory / "config.json").exists():
            # Weights with different sharding would be loaded instead of the new ones.
            weight_paths = [directory / f"model.weights.{suffix}" for suffix in ("h5", "json")]
            ownership.check_replaceable(weight_paths, own_paths)
            superseded_paths |= groups["config.json"]


def _stage_file(path: Path, overwrite: bool | None) -> contextlib.AbstractContextManager[Path]:
    """Unless `overwrite` is None, the file at `path` is replaced whoever wrote it."""
    own_paths = ownership.find_own_files(path) | (set() if overwrite is None else {path})
    return ownership.stage_files(path.parent, own_paths, own_paths)


@contextlib.contextmanager
def create_lora_file(path: Path) -> Iterator[h5py.File]:
    """Yields an HDF5 file to write, which then replaces any adapters at `path`."""
    with _stage_file(path, None) as directory, HDF5Writer(directory / path.name) as file:
        yield file


def _is_declined(path: Path, overwrite: bool | None) -> bool:
    return overwrite is False and path.exists() and not keras_compat.confirm_overwrite(path)


@_save_for_inference()
def save_weights(
    model: keras.Model,
    filepath: str | os.PathLike,
    overwrite: bool | None = None,
    max_shard_size: float | None = None,
) -> None:
    """Saves the weights as `keras.Model.save_weights` does. A failed save changes no file.

    Args:
        filepath: A path that ends in `.weights.h5`, or in `.weights.json` with `max_shard_size`.
        overwrite: By default only a nanochat model's file is replaced. True replaces any file at
            `filepath`, and False asks first.
        max_shard_size: If set, the maximum size of each file, in gigabytes.

    Example:
    ```python
    kn.from_preset().save_weights("model.weights.h5")
    ```
    """
    suffixes = (".weights.h5",) if max_shard_size is None else ("weights.h5", "weights.json")
    if "://" in str(filepath) or not str(filepath).endswith(suffixes):  # Keras uploads or raises.
        return keras.saving.save_weights(model, filepath, overwrite is not False, max_shard_size)
    path = ownership.resolve_output_path(filepath)
    path = path if max_shard_size is None else path.with_suffix(".json")
    if _is_declined(path, overwrite):
        return None
    with _stage_file(path, overwrite) as directory:
        keras_compat.write_state(model, directory / path.name, HDF5Writer, max_shard_size)
    return None


def _write_unzipped(model: keras.Model, directory: Path) -> None:
    config, metadata = keras_compat.serialize_model(model)
    (directory / "config.json").write_text(config)
    (directory / "metadata.json").write_text(metadata)
    weights_path, assets = directory / "model.weights.h5", directory / "assets"
    keras_compat.write_state(model, weights_path, HDF5Writer, assets_directory=assets)


def _write_zipped(model: keras.Model, path: Path) -> None:
    if keras_compat.is_memory_sufficient(model):  # Keras then builds the HDF5 file in memory.
        keras.saving.save_model(model, path)
        return
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as name,
        zipfile.ZipFile(path, "w") as archive,
    ):
        _write_unzipped(model, Path(name))
        for member in ownership.list_files(Path(name)):
            archive.write(name / member, member)


def save_model(
    model: keras.Model,
    filepath: str | os.PathLike,
    overwrite: bool | None = None,
    zipped: bool | None = None,
    include_optimizer: bool = True,
) -> None:
    """Saves a `.keras` file as `keras.Model.save` does. A failed save changes no file.

    Args:
        filepath: A path that ends in `.keras`, or a directory if `zipped` is False.
        overwrite: By default only a nanochat model's file is replaced. True replaces any file at
            `filepath`, and False asks first.
        zipped: Whether to write one archive, which is the default, or a directory.
        include_optimizer: Has no effect on a `.keras` file, as in Keras.

    Example:
    ```python
    kn.from_preset().save("model.keras")
    ```
    """
    if "://" in str(filepath):
        return keras.saving.save_model(model, filepath, overwrite is not False, zipped)
    path, zipped = ownership.resolve_output_path(filepath), zipped is not False
    if zipped != (path.suffix == ".keras"):
        raise ValueError(f"filepath={path} must end in `.keras`, except with zipped=False.")
    if _is_declined(path, overwrite):
        return None
    if zipped:
        with _stage_file(path, overwrite) as directory:
            _write_zipped(model, directory / path.name)
        return None
    # A preset has the same file names, and is not replaced by this other format.
    is_preset = (path / "task.json").exists() or (path / "tokenizer.json").exists()
    if own_paths := set() if is_preset else ownership.find_own_files(path / "config.json"):
        own_paths |= set(path.glob(f"assets/**/{VOCABULARY_FILE}"))
    with ownership.stage_files(path, own_paths) as directory:
        _write_unzipped(model, directory)
    return None
