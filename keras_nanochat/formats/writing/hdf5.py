"""An HDF5 writer that survives a full disk.

After a failed write, the HDF5 library cannot close its file, and later ends the process with a
segmentation fault. It therefore never sees the error, which is raised once the file is closed.
"""

import contextlib
import io
from collections.abc import Buffer
from pathlib import Path

import h5py


class _DeferredErrorIO(io.FileIO):
    """Stores the first write error in `error`, and discards all later writes."""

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
