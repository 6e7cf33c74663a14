"""Compares the training step of upstream's converted `GPT` with this package's own layers.

    python benchmarks/convert_upstream.py path/to/nanochat
    python benchmarks/convert_upstream.py path/to/nanochat --gpu h100 --depth 12 --batch-size 16 \
        --length 2048 --vocab-size 32768

All three variants use `MuonAdamW`. Without `--gpu`, they run in float32 and alternate. With it, the
figures are bfloat16 estimates as in `gpu_estimate.py`, which needs the `cuda` extra.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import gpu_estimate
import gpu_roofline
import numpy as np
from gpu_compiler import GPUS, compile_for_gpu, configure_xla, simulate_gpu

VARIANTS = {"converted": True, "converted, without the replacements": False}


def convert_upstream(architecture: Any, dtype: str) -> Any:
    """Returns upstream's model of the same architecture, converted and compiled."""
    os.environ["NANOCHAT_DTYPE"] = dtype
    import torch
    from nanochat.gpt import GPT, GPTConfig

    import keras_nanochat as kn

    sizes = architecture.max_sequence_length, architecture.vocabulary_size, architecture.num_layers
    heads = architecture.num_query_heads
    module = GPT(GPTConfig(*sizes, heads, heads, architecture.hidden_dim))
    module.init_weights()
    ids = torch.randint(architecture.vocabulary_size, (1, 16))
    model = kn.portability.convert(module, (ids, ids.roll(1)), dtype=dtype)
    groups = [kn.ParameterGroup(r"transformer\.h\..+", algorithm="muon")]
    model.compile(kn.MuonAdamW(parameter_groups=groups))
    model.optimizer.build(model.trainable_variables)
    return model


def measure_steps(architecture: Any, batch: tuple, repeats: int) -> dict[str, float]:
    """Returns each variant's median CPU seconds for a step."""
    import jax

    import keras_nanochat as kn
    from keras_nanochat.backends.jax import train_step

    def run_step(model: Any, compiled_step: Any) -> None:
        _, state = compiled_step(train_step.get_state(model), (batch,))
        train_step.set_state(model, jax.block_until_ready(state))

    lm = kn.NanochatCausalLM(kn.NanochatBackbone(**vars(architecture)))
    lm.compile(precision="float32")
    steps = {"own layers": functools.partial(lm.train_on_batch, *batch)}
    model = convert_upstream(architecture, "float32")
    for name, model.replace_attention in VARIANTS.items():
        compiled = train_step.compile_train_step(model, train_step.get_state(model), (batch,))
        steps[name] = functools.partial(run_step, model, compiled)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + repeats):
        for name, step in steps.items():
            start = time.process_time()
            step()
            seconds[name].append(time.process_time() - start)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def estimate_steps(architecture: Any, batch: tuple, gpu: Any) -> dict[str, float]:
    """Returns each variant's estimated seconds for a step on `gpu`."""
    from keras_nanochat.backends.jax import train_step

    steps = {"own layers": gpu_estimate.compile_train_step(gpu, architecture, len(batch[0]))[0]}
    model = convert_upstream(architecture, "bfloat16")
    state = train_step.get_state(model)
    for name, model.replace_attention in VARIANTS.items():
        with simulate_gpu(gpu):
            jitted = train_step.jit_train_step(model, state)
            steps[name] = compile_for_gpu(gpu, jitted, state, (batch,))
    for name, step in steps.items():
        print(f"{name}: {train_step.get_compiled_memory_bytes(step) / 1e9:.1f} GB")
    return {name: gpu_roofline.print_estimate(x.as_text(), gpu, 3) for name, x in steps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--gpu", choices=GPUS)
    defaults = {"depth": 4, "batch-size": 2, "length": 512, "vocab-size": 8192, "repeats": 5}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.checkout))
    if arguments.gpu:
        configure_xla()
    import keras_nanochat as kn

    sizes = {"max_sequence_length": arguments.length, "vocabulary_size": arguments.vocab_size}
    architecture = kn.Architecture.from_depth(arguments.depth, **sizes)
    shape = 2, arguments.batch_size, arguments.length
    batch = tuple(
        np.random.default_rng(0).integers(arguments.vocab_size, size=shape, dtype="int32")
    )
    if arguments.gpu:
        seconds = estimate_steps(architecture, batch, GPUS[arguments.gpu])
    else:
        seconds = measure_steps(architecture, batch, arguments.repeats)
    for name, value in seconds.items():
        print(f"{name}: {value * 1e3:.0f} ms, {value / seconds['own layers']:.2f} times")


if __name__ == "__main__":
    main()
