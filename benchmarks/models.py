"""One chat model with random weights for all variants, as a preset and in upstream's format."""

import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import Job

if TYPE_CHECKING:  # Upstream's processes must not import Keras.
    from keras_nanochat import NanochatCausalLM


def _write_model(depth: str, directory: str) -> None:
    import keras

    import keras_nanochat as kn

    lm = kn.from_preset(f"nanochat_d{depth}", is_chat_model=True)
    for index, dense in enumerate(lm.backbone.get_dense_layers()):  # Many are initialized to 0.
        dense.kernel.assign(keras.random.normal(dense.kernel.shape, stddev=0.02, seed=index))
    kn.export(lm, directory)
    lm.save_to_preset(Path(directory, "model"))


def prepare_model_directory(job: Job, depth: int) -> Path:
    """Writes the model if it is missing, and sets `NANOCHAT_BASE_DIR` to its directory."""
    path = job.models_directory / f"d{depth}"
    if not path.exists():
        subprocess.run([sys.executable, __file__, str(depth), path], check=True)
    os.environ["NANOCHAT_BASE_DIR"] = str(path)
    return path


def load_keras_model(job: Job, depth: int, dtype: str | None = None) -> "NanochatCausalLM":
    """Returns the `NanochatCausalLM`, by default with `job.variant` as its dtype."""
    from keras_nanochat.run_store.model_loading import load_for_inference

    preset_directory = prepare_model_directory(job, depth) / "model"
    return load_for_inference(preset_directory, dtype or job.variant or None)


def load_upstream_model(job: Job, depth: int) -> tuple[Any, Any]:
    """Returns upstream's model and tokenizer."""
    import torch

    prepare_model_directory(job, depth)
    from nanochat.checkpoint_manager import load_model

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return load_model("sft", device, phase="eval")[:2]


if __name__ == "__main__":
    _write_model(*sys.argv[1:])
