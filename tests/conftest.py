import atexit
import gc
import os
import tempfile

os.environ["KERAS_BACKEND"] = os.environ.get("KERAS_BACKEND") or "jax"
os.environ["HF_HUB_OFFLINE"] = "1"  # Tests that download start a loopback server and lift this.
# A value that is meant for a slow mirror can overflow the loopback socket's timeout.
os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)
os.environ["TORCH_COMPILE_DISABLE"] = "1"  # It takes minutes, so only `make verify` lifts this.
os.environ["OMP_NUM_THREADS"] = "1"  # Workers' threads would spin while they wait for a core.
if "PYTEST_XDIST_WORKER" not in os.environ:  # One run's processes share all that they compile.
    CACHE = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = CACHE.name
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", CACHE.name)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

gc.disable()  # Imports create no garbage, and scanning for it takes a quarter of their time.

import keras_nanochat  # noqa: F401  (first, so that keras-hub does not import TensorFlow)

# isort: split
import jax
import keras
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_hub import hub  # noqa: F401
from helpers import generate_stories

# Keras collects garbage after quantizing each layer, which would scan every imported module.
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # nanobind reports frozen objects as leaked.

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


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Three parquet shards, of which the last is for validation."""
    directory = tmp_path_factory.mktemp("corpus")
    for shard in range(3):
        table = pa.table({"text": generate_stories(120, seed=shard)})
        pq.write_table(table, directory / f"shard_{shard:05d}.parquet", row_group_size=30)
    return directory
