"""Tools that find code that fails, recompiles or diverges when ported from PyTorch to TPU.

Importing this package requires only NumPy, because the lab's PyTorch/XLA worker imports it.
"""

from keras_nanochat.portability.comparison.runner import assert_same, diff
from keras_nanochat.portability.conversion.runner import convert
from keras_nanochat.portability.experiments.runner import lab
from keras_nanochat.portability.guard import RecompileError, no_recompiles
from keras_nanochat.portability.source.checker import check
from keras_nanochat.portability.tracing.runner import port

__all__ = [
    "RecompileError",
    "assert_same",
    "check",
    "convert",
    "diff",
    "lab",
    "no_recompiles",
    "port",
]
