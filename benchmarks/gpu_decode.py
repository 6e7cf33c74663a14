"""Compiles decoding and prefill for a GPU, with the shapes that `Engine` would select for it."""

import argparse
from collections.abc import Callable
from typing import Any
from unittest import mock

import gpu_roofline
import jax
import numpy as np
from gpu_compiler import GpuSpec, create_devices, simulate_gpu

PROMPT_LENGTH = 32


class _Compiled(Exception):
    """Ends a generation with the compiled form of the function that it was about to call."""


def build_abstract_model(architecture: Any) -> Any:
    """Returns a model whose weights are not allocated."""
    import keras

    import keras_nanochat as kn

    with keras.StatelessScope(initialize_variables=False):
        backbone = kn.NanochatBackbone(**vars(architecture))
    # Keras would allocate them all when the next scope ends.
    keras.src.backend.common.global_state.set_global_attribute("uninitialized_variables", [])
    return kn.NanochatCausalLM(backbone, compile=False)


def compile_generation(
    gpu: GpuSpec,
    lm: Any,
    batch_size: int,
    prompt_length: int = PROMPT_LENGTH,
    prefill: bool = False,
    **sampling: Any,
) -> jax.stages.Compiled:
    """Returns the decode call, or the first prefill call, of `Engine.generate(**sampling)`."""
    import keras

    import keras_nanochat as kn
    from keras_nanochat.backends import jit

    sharding = jax.sharding.make_single_device_sharding(create_devices(gpu)[0])

    def describe_array(x: Any) -> Any:
        return (
            x if isinstance(x, int) else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        )

    def compile_in_place_of(function: Any) -> Callable:
        def compile_function(*arguments: Any) -> None:
            raise _Compiled(function.lower(*jax.tree.map(describe_array, arguments)).compile())

        return compile_function

    def generate_tokens(values: list) -> None:
        with keras.StatelessScope(list(zip(lm.backbone.weights, values, strict=True))):
            engine = kn.Engine(lm)
            runner = engine.runner
            runner.get_packed_weights()
            name = "_prefill_chunk" if prefill else "decode_loop"
            with mock.patch.object(runner, name, compile_in_place_of(getattr(runner, name))):
                prompts = [np.zeros(prompt_length, "int32")]
                engine.generate(prompts, num_samples=batch_size, stop_token_ids=None, **sampling)

    values = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in lm.backbone.weights]
    lm.runner_cache.runners.clear()
    with (
        simulate_gpu(gpu),
        mock.patch.object(lm.backbone, "check_distribution"),
        mock.patch.object(jit, "make_unchanged_check"),
    ):
        try:
            jax.eval_shape(generate_tokens, values)
        except _Compiled as result:
            return result.args[0]
    raise RuntimeError("The generation made no compiled call.")


def estimate_decoding(gpu: GpuSpec, architecture: Any, arguments: argparse.Namespace) -> str:
    """Prints the estimate of one decode call, and returns its optimized HLO."""
    from keras_nanochat.generation.decode_step import MAX_STEPS

    sampling = {"temperature": arguments.temperature, "top_k": arguments.top_k}
    lm = build_abstract_model(architecture)
    hlo_text = compile_generation(gpu, lm, arguments.batch_size, **sampling).as_text()
    seconds = gpu_roofline.print_estimate(hlo_text, gpu) / MAX_STEPS
    kernel_count = sum(x.launch_count for x in gpu_roofline.list_kernels(hlo_text, gpu)) / MAX_STEPS
    print(
        f"Estimate for each of the call's {MAX_STEPS} steps: {seconds * 1e3:.3f} ms, "
        f"{kernel_count:.0f} kernels, {arguments.batch_size / seconds:,.0f} tokens/s"
    )
    return hlo_text
