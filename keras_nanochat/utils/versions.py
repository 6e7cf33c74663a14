"""The versions that runs and reports record."""

import contextlib
import importlib.metadata
import platform

PACKAGES = ("keras-nanochat", "keras", "keras-hub", "jax", "jaxlib", "libtpu", "torch")


def get_versions() -> dict[str, str]:
    """Returns the versions of Python and of each installed package in `PACKAGES`."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
