"""Short hashes that detect changed inputs."""

import hashlib
from collections.abc import Iterable


def compute_fingerprint(parts: Iterable[bytes], separator: bytes = b"\0") -> str:
    """Returns a short hash of `parts`. Checkpoints store it, so it must not change."""
    digest = hashlib.sha256()
    for index, part in enumerate(parts):
        digest.update(separator + part if index else part)
    return digest.hexdigest()[:16]
