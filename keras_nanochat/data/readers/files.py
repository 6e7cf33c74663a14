"""Opening data files: decompression, decoding and temporary copies."""

import atexit
import contextlib
import errno
import functools
import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from keras_nanochat.data.discovery.data_files import get_file_suffix

MAX_RECORD_BYTES = 2**26  # The maximum size of a JSON value or a CSV field.
# UTF-16 without a byte-order mark can be valid UTF-8, with a control byte in most characters.
_CONTROL_BYTES = bytes([*range(0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
MAX_CONTROL_BYTE_FRACTION = 1 / 16


@contextlib.contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    """Converts the errors for a corrupt parquet, Arrow or gzip file at `path` to `ValueError`."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # An error of the file system, such as a full disk.
            raise
        format_name = "gzip" if path.suffix.lower() == ".gz" else get_file_suffix(path)[1:]
        raise ValueError(
            f"{path} is a corrupt {format_name} file ({error}). Copy or download it again."
        ) from None


def make_encoding_error(location: str) -> ValueError:
    """Returns the error for text at `location` that is not UTF-8."""
    return ValueError(f"{location}, is not UTF-8. Save the file as UTF-8.")


def is_binary(content: bytes) -> bool:
    """Returns whether `content` has too many control bytes to be UTF-8 text."""
    control_count = len(content) - len(content.translate(None, _CONTROL_BYTES))
    return control_count > max(1, MAX_CONTROL_BYTE_FRACTION * len(content))


def open_text(path: Path) -> TextIO:
    """Opens UTF-8 text with any line endings. `has_invalid_bytes` detects other bytes in it."""
    with decompress_file(path).open("rb") as file:
        if is_binary(file.read(2**16)):
            raise make_encoding_error(f"{path}, line 1")
    return decompress_file(path).open(encoding="utf-8-sig", errors="surrogateescape")


def has_invalid_bytes(text: str) -> bool:
    """Returns whether `text`, which was read with `open_text`, was not valid UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:  # `surrogateescape` decodes each invalid byte to a surrogate.
        return True
    return False


@contextlib.contextmanager
def create_temporary_file(name: str, source: object) -> Iterator[Path]:
    """Yields a new path for a copy of `source`, which is deleted at process exit or on an error."""
    directory = Path(tempfile.mkdtemp(prefix="keras_nanochat_"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    try:
        yield directory / name
    except BaseException as error:
        shutil.rmtree(directory, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(
                error.errno,
                f"Could not write a temporary copy of {source} into {directory}, which is full. "
                "Set TMPDIR to a directory with enough free space, or pass parquet or uncompressed "
                "JSONL files, which are read in place.",
            ) from None
        raise


def get_uncompressed_size(path: Path) -> int:
    """Returns the size in bytes of a file's contents, without gzip or parquet compression."""
    if get_file_suffix(path) != ".parquet":
        return decompress_file(path).stat().st_size
    with report_corruption(path):
        metadata = pq.read_metadata(decompress_file(path))
    return sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))


def decompress_file(path: Path) -> Path:
    """Returns `path`, or for gzip a seekable decompressed copy that is deleted at process exit."""
    if path.suffix.lower() != ".gz":
        return path
    return _decompress_gzip(path.resolve(), get_file_version(path))


def get_file_version(path: Path) -> tuple[int, ...]:
    """Returns a key for caching what is derived from a file, which changes with the file."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _decompress_gzip(path: Path, version: tuple[int, ...]) -> Path:
    with (
        report_corruption(path),
        create_temporary_file("contents", path) as copy_path,
        gzip.open(path) as source,
        copy_path.open("wb") as copy,
    ):
        shutil.copyfileobj(source, copy)
    return copy_path
