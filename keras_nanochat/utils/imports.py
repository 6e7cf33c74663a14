"""Importing Keras without TensorFlow and users' files, and the versions of packages."""

import atexit
import contextlib
import gc
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

# Keras and keras-hub import these if installed, for plots, data frames, grain's checkpoints and a
# metric.
OPTIONAL_MODULES = ("matplotlib", "pandas", "orbax", "rouge_score")
TF_DATA_MODULES = (
    "utils.tensor_utils",
    "utils.pipeline_model",
    "layers.preprocessing.start_end_packer",
)
PACKAGES = ("keras-nanochat", "keras", "keras-hub", "jax", "jaxlib", "libtpu", "torch")


def check_backend() -> None:
    """Raises ImportError unless the Keras backend is JAX or torch, and can be imported."""
    keras = sys.modules.get("keras")
    backend = keras.backend.backend() if keras else os.environ["KERAS_BACKEND"]
    if backend not in ("jax", "torch"):
        raise ImportError(
            f"keras_nanochat runs on the jax and torch backends, and Keras is set to {backend!r}. "
            "Set the environment variable KERAS_BACKEND=jax or KERAS_BACKEND=torch before Keras "
            "is first imported. In a notebook, restart the kernel first."
        )
    if backend == "torch" and not importlib.util.find_spec("torch"):
        raise ImportError(
            "KERAS_BACKEND is torch, and torch is not installed. Install this package's `torch` "
            "extra, or set KERAS_BACKEND=jax."
        )
    if backend == "torch" and not keras and importlib.util.find_spec("torch_xla"):
        # Left to choose, Keras 3.16.0 calls a function that torch_xla 2.9 lacks, and fails.
        has_gpu = importlib.import_module("torch").cuda.is_available()
        os.environ.setdefault("KERAS_TORCH_DEVICE", "cuda" if has_gpu else "cpu")


def import_keras_hub(hidden_modules: Sequence[str] = ()) -> None:
    """Imports Keras and keras-hub, which then use TensorFlow only if the program imports it.

    By default both import TensorFlow wherever it is installed. That costs seconds and 0.5 GB, and
    fails on an image that mixes two builds of it, as Kaggle's TPU image does.

    Args:
        hidden_modules: Further modules that appear to be absent during the import.
    """
    check_backend()
    names = [name for name in ("tensorflow", *hidden_modules) if name not in sys.modules]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        importlib.import_module("keras_hub")
    finally:
        for name in names:
            del sys.modules[name]
    from keras.src.utils import module_utils

    # Keras reads `available`, which would import TensorFlow, to serialize a config or set a seed.
    class LazyTensorFlow(module_utils.LazyModule):
        available = property(lambda self: sys.modules.get("tensorflow") is not None)

    module_utils.tensorflow.__class__ = LazyTensorFlow


def enable_tf_data() -> None:
    """Gives keras-hub's `tf.data` support the TensorFlow that the program has imported, if any."""
    for name in TF_DATA_MODULES:
        vars(sys.modules[f"keras_hub.src.{name}"])["tf"] = sys.modules.get("tensorflow")


def prepare_process(import_keras: bool) -> None:
    """Silences XLA's C++ logging, hides TensorFlow, and optionally imports Keras and keras-hub.

    These changes affect the entire process, so only its entry point may call this function.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.modules.setdefault("tensorflow", None)  # type: ignore[arg-type]
    if not import_keras or "keras" in sys.modules:
        return
    gc.disable()  # Imports create no garbage, and scanning for it takes a quarter of their time.
    try:
        import_keras_hub(OPTIONAL_MODULES)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """Lets the interpreter's final garbage collection free Triton's nanobind objects.

    `gc.freeze` exempts objects from that collection too, and nanobind reports each survivor as
    leaked. Without Triton, they stay frozen, which shortens the exit.
    """
    if "triton" in sys.modules:
        gc.unfreeze()


def import_file(path: str | Path) -> ModuleType:
    """Imports a `.py` file under its own name, so that it can import the files beside it."""
    path = Path(path).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise FileNotFoundError(f"{path} is not a Python file. Pass the path of a .py file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it shadows no installed package
    importlib.invalidate_caches()
    module = None if "." in path.stem else importlib.import_module(path.stem)
    if module is None or Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise ImportError(f"{path} has a dot in its name, or another module's name. Rename it.")
    return module


def import_class[T](reference: str, base_class: type[T]) -> type[T]:
    """Returns the subclass of `base_class` that "FILE.py:NAME" or "MODULE:NAME" refers to."""
    source, _, name = reference.rpartition(":")
    if not source:
        raise ValueError(f"{reference!r} must be FILE.py:CLASS or MODULE:CLASS.")
    module = import_file(source) if source.endswith(".py") else importlib.import_module(source)
    value = getattr(module, name, None)
    if not (isinstance(value, type) and issubclass(value, base_class)):
        raise ValueError(f"{source} defines no subclass of {base_class.__name__} named {name!r}.")
    return value


def get_versions() -> dict[str, str]:
    """Returns the versions of Python and of each installed package in `PACKAGES`."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
