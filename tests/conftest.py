"""The environment of a test run. `global_fixtures.py` has everything that imports Keras."""

import atexit
import gc
import os
import sys
import tempfile

os.environ["KERAS_BACKEND"] = os.environ.get("KERAS_BACKEND") or "jax"
os.environ["HF_HUB_OFFLINE"] = "1"  # Tests that download start a loopback server and lift this.
# A value that is meant for a slow mirror can overflow the loopback socket's timeout.
os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)
os.environ["TORCH_COMPILE_DISABLE"] = "1"  # It takes minutes, so only `make verify` lifts this.
os.environ["OMP_NUM_THREADS"] = "1"  # Workers' threads would spin while they wait for a core.
# Without bytecode, each worker and subprocess would compile the package and the tests again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
if "PYTEST_XDIST_WORKER" not in os.environ:  # One run's processes share all that they compile.
    CACHE = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = CACHE.name
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", CACHE.name)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def pytest_configure(config):
    """xdist's controller runs no test, and its workers would wait for its imports."""
    if not config.getoption("numprocesses", None):
        gc.disable()  # Imports create no garbage, and scanning takes a quarter of their time.
        config.pluginmanager.import_plugin("global_fixtures")


def pytest_collection_finish():
    gc.freeze()  # Keras collects garbage after quantizing each layer, and would scan modules.
    gc.enable()
    atexit.register(gc.unfreeze)  # nanobind reports frozen objects as leaked.
