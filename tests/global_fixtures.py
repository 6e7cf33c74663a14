"""The fixtures and hooks that every test has. `conftest.py` loads them."""

import os
import sys

import keras_nanochat  # noqa: F401  (first, so that keras-hub does not import TensorFlow)

# isort: split
import jax
import keras
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_hub import hub  # noqa: F401
from helpers import generate_stories

# In this process alone, and used only by tests that set up a mesh.
jax.config.update("jax_num_cpu_devices", 8)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Disables LLVM's optimizations, here and in subprocesses, unless marked `xla_optimized`.

    They take half of the compilation time, which dominates for tiny models. XLA's own passes
    (partitioning, fusion, kernel selection and buffer assignment) run either way.
    """
    disabled = item.get_closest_marker("xla_optimized") is None
    jax.config.update("jax_disable_most_optimizations", disabled)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(disabled))


@pytest.fixture(autouse=True)
def reset_distribution():
    yield
    keras.distribution.set_distribution(None)


@pytest.fixture(autouse=True)
def unhide_tensorflow():
    """The command line's `main` hides TensorFlow from its process."""
    yield
    if sys.modules.get("tensorflow") is None:
        sys.modules.pop("tensorflow", None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Three parquet shards, of which the last is for validation."""
    directory = tmp_path_factory.mktemp("corpus")
    for shard in range(3):
        table = pa.table({"text": generate_stories(120, seed=shard)})
        pq.write_table(table, directory / f"shard_{shard:05d}.parquet", row_group_size=30)
    return directory
