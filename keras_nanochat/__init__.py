"""Karpathy's nanochat as a Keras 3 and keras-hub package, on JAX and torch."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Type checkers and editors cannot follow `__getattr__`.
    from keras_nanochat import data, portability
    from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
    from keras_nanochat.commands.ablation.compare import compare
    from keras_nanochat.commands.ablation.sweep import sweep
    from keras_nanochat.commands.bench import bench
    from keras_nanochat.commands.demo import demo
    from keras_nanochat.commands.doctor import doctor
    from keras_nanochat.commands.evaluate import evaluate
    from keras_nanochat.commands.export import export
    from keras_nanochat.commands.plan import plan
    from keras_nanochat.commands.pretrain import pretrain
    from keras_nanochat.commands.rl import rl
    from keras_nanochat.commands.serve import serve
    from keras_nanochat.commands.sft import sft
    from keras_nanochat.commands.speedrun import speedrun
    from keras_nanochat.commands.tokenizer import train_tokenizer
    from keras_nanochat.config.architecture import Architecture
    from keras_nanochat.config.recipe import Recipe, Schedule
    from keras_nanochat.data.discovery.climbmix import download
    from keras_nanochat.distribution.mesh import distribute
    from keras_nanochat.evaluation.bits_per_byte import bits_per_byte
    from keras_nanochat.generation.engine import Engine
    from keras_nanochat.model.attention import NanochatAttention
    from keras_nanochat.model.backbone import NanochatBackbone
    from keras_nanochat.model.boundary_layers import NanochatExit
    from keras_nanochat.model.decoder import NanochatDecoder
    from keras_nanochat.optimizer.muon_adamw import MuonAdamW
    from keras_nanochat.optimizer.parameter_groups import ParameterGroup
    from keras_nanochat.run_store.checkpoint import Checkpoint
    from keras_nanochat.tokenizer.preprocessor import NanochatCausalLMPreprocessor
    from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
    from keras_nanochat.trainer.dispatcher import UpdateCallback
    from keras_nanochat.trainer.objective import TokenLoss

# The module that defines each public name. A subpackage maps to itself.
_API_MODULES = {
    "Architecture": "config.architecture",
    "Checkpoint": "run_store.checkpoint",
    "Engine": "generation.engine",
    "MuonAdamW": "optimizer.muon_adamw",
    "NanochatAttention": "model.attention",
    "NanochatBackbone": "model.backbone",
    "NanochatCausalLM": "causal_lm",
    "NanochatCausalLMPreprocessor": "tokenizer.preprocessor",
    "NanochatDecoder": "model.decoder",
    "NanochatExit": "model.boundary_layers",
    "NanochatTokenizer": "tokenizer.tokenizer",
    "ParameterGroup": "optimizer.parameter_groups",
    "Recipe": "config.recipe",
    "Schedule": "config.recipe",
    "TokenLoss": "trainer.objective",
    "UpdateCallback": "trainer.dispatcher",
    "bench": "commands.bench",
    "bits_per_byte": "evaluation.bits_per_byte",
    "compare": "commands.ablation.compare",
    "data": "data",
    "demo": "commands.demo",
    "distribute": "distribution.mesh",
    "doctor": "commands.doctor",
    "download": "data.discovery.climbmix",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "from_preset": "causal_lm",
    "plan": "commands.plan",
    "portability": "portability",
    "pretrain": "commands.pretrain",
    "rl": "commands.rl",
    "serve": "commands.serve",
    "sft": "commands.sft",
    "speedrun": "commands.speedrun",
    "sweep": "commands.ablation.sweep",
    "train_tokenizer": "commands.tokenizer",
}
if not TYPE_CHECKING:  # Type checkers cannot evaluate this, and use the imports above.
    __all__ = list(_API_MODULES)

# Keras reads this variable once, on import, and defaults to TensorFlow.
if "keras" not in sys.modules and not os.environ.get("KERAS_BACKEND"):
    os.environ["KERAS_BACKEND"] = "jax"
# keras-hub imports TensorFlow only for `tf.data`. With oneDNN enabled, that logs four lines.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def __getattr__(name: str) -> object:
    """Imports the public object `name` on first access."""
    if name not in _API_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_API_MODULES[name]}")
    return module if _API_MODULES[name] == name else getattr(module, name)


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


# Importing the package registers its classes, so that Keras's and keras-hub's loaders find them.
# Only the CLI defers that, so that `--help` and argument errors do not import Keras.
_program = Path(sys.argv[0]).stem if sys.argv else ""
if not (_program == "keras-nanochat" or (_program == "-m" and __name__ in sys.orig_argv)):
    check_backend()
    globals().update({name: __getattr__(name) for name in _API_MODULES})
    from keras_nanochat.backends.jax import compile_tracker

    compile_tracker.register_listener()  # `no_recompiles` needs the history, on either backend.
