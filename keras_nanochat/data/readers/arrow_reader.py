"""Reads Arrow IPC files: the stream format of `datasets`, and the file format of Feather."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from keras_nanochat.data.readers import files

FILE_FORMAT_MAGIC = b"ARROW1"


@contextlib.contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    """Converts pyarrow's errors for the parquet or Arrow file at `path` to `ValueError`."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise files.make_corrupt_file_error(path, error) from None


def read_batches(path: Path, start: int = 0) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields each memory-mapped record batch with its position, which is a valid `start`."""
    with report_corruption(path), pa.memory_map(str(files.decompress_file(path))) as source:
        is_file_format = source.read(len(FILE_FORMAT_MAGIC)) == FILE_FORMAT_MAGIC
        source.seek(0)
        if is_file_format:
            reader = pa.ipc.open_file(source)
            yield from ((i, reader.get_batch(i)) for i in range(start, reader.num_record_batches))
            return
        reader = pa.ipc.open_stream(source)
        if start > source.tell():
            reader.read_next_batch()  # This loads any dictionaries, which precede the first batch.
            source.seek(start)
        positions = (source.tell() for _ in itertools.count())
        yield from zip(positions, reader, strict=False)
