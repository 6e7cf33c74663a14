"""An in-memory file system that stands in for gs://."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem


@pytest.fixture(name="bucket")
def serve_bucket(monkeypatch, tmp_path):
    """Serves gs:// from memory. An upload of a path that ends in `failing_suffix` fails."""

    class MockBucket(MemoryFileSystem):
        store, pseudo_dirs, cachable, failing_suffix = {}, [""], False, None

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def _open(self, path, mode="rb", **options):
            if "w" in mode and self.failing_suffix and path.endswith(self.failing_suffix):
                raise ConnectionError("503")
            return super()._open(path, mode, **options)

    original = fsspec.url_to_fs

    def resolve_url(url, **options):
        is_bucket = url.startswith("gs://")
        return (MockBucket(), MockBucket._strip_protocol(url)) if is_bucket else original(url)

    monkeypatch.setattr(fsspec, "url_to_fs", resolve_url)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return MockBucket
