"""Karpathy's nanochat as a Keras 3 and keras-hub package, on JAX and torch."""

import os
import sys
from pathlib import Path

import lazy_loader

from keras_nanochat.utils.imports import import_keras_hub

# `__init__.pyi` lists the public names, and `__getattr__` imports each on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Keras reads this variable once, on import, and defaults to TensorFlow.
if "keras" not in sys.modules and not os.environ.get("KERAS_BACKEND"):
    os.environ["KERAS_BACKEND"] = "jax"

# Importing the package registers its classes, so that Keras's and keras-hub's loaders find them.
# Only the CLI defers that, so that `--help` and argument errors do not import Keras. Python runs
# this file before any entry point in the package, so only the program's name identifies it.
_program = Path(sys.argv[0]).stem if sys.argv else ""
if not (_program == "keras-nanochat" or (_program == "-m" and __name__ in sys.orig_argv)):
    import_keras_hub()
    globals().update({name: __getattr__(name) for name in __all__})
    from keras_nanochat.backends.jax import compile_tracker

    compile_tracker.register_listener()  # `no_recompiles` needs the history, on either backend.
