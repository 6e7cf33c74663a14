"""Estimates the package's default path on a GPU, by compiling it without one.

    python benchmarks/gpu_estimate.py train --gpu h100 --depth 12 --batch-size 256 --hlo step.hlo

It needs the `cuda` extra. The figures are a roofline over XLA's optimized kernels, and are not
measurements. `gpu_roofline.py` has the model and its limits.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import gpu_roofline
import jax
from gpu_compiler import GPUS, GpuSpec, compile_for_gpu, configure_xla, simulate_gpu
from gpu_decode import estimate_decoding

sys.path.append(str(Path(__file__).parents[1] / "tests"))


def get_precision(gpu: GpuSpec) -> str:
    return "bfloat16" if gpu.capability >= (8, 0) else "float16"


def compile_train_step(
    gpu: GpuSpec, architecture: Any, batch_size: int, **compile_options: Any
) -> tuple[jax.stages.Compiled, Any]:
    """Returns the step that `pretrain` would run on `gpu`, and its `ExecutionPlan`."""
    from abstract import build_abstract_step

    from keras_nanochat.backends.jax import devices, train_step

    precision = get_precision(gpu)
    with simulate_gpu(gpu):
        lm, state, data = build_abstract_step(
            architecture, batch_size, precision, **compile_options
        )
        if precision == "float16":
            data[0]["loss_scale"] = jax.ShapeDtypeStruct((), "float32")
        lm.planner.plan_run(token_count=0, is_masked=False)
        step, options = train_step.jit_train_step(lm, state), devices.get_compiler_options()
        compiled = compile_for_gpu(gpu, step, state, data, options=options)
        return compiled, lm.get_execution_plan((batch_size, architecture.max_sequence_length))


def estimate_training(gpu: GpuSpec, architecture: Any, arguments: argparse.Namespace) -> str:
    """Prints the estimate of one training step, and returns its optimized HLO."""
    from keras_nanochat.backends.jax.train_step import get_compiled_memory_bytes

    matmul_dtype = "float8" if arguments.fp8 else None
    compiled, plan = compile_train_step(
        gpu,
        architecture,
        arguments.batch_size,
        matmul_dtype=matmul_dtype,
        micro_batch_size=arguments.micro_batch_size,
    )
    hlo_text = compiled.as_text()
    seconds = gpu_roofline.print_estimate(hlo_text, gpu)
    token_count = arguments.batch_size * architecture.max_sequence_length
    print(
        f"Estimate: {seconds * 1e3:.0f} ms, {token_count / seconds:,.0f} tokens/s, "
        f"{get_compiled_memory_bytes(compiled) / 1e9:.1f} GB, "
        f"in {plan.dtype} micro-batches of {plan.micro_batch_size}"
    )
    return hlo_text


ESTIMATORS = {"train": estimate_training, "decode": estimate_decoding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=ESTIMATORS)
    parser.add_argument("--gpu", choices=GPUS, default="h100")
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--batch-size", type=int, required=True, help="in sequences")
    parser.add_argument("--micro-batch-size", type=int, help="default: the planner's choice")
    parser.add_argument("--fp8", action="store_true", help="train with FP8 matmuls")
    parser.add_argument("--temperature", type=float, default=1.0, help="for decode")
    parser.add_argument("--top-k", type=int, help="for decode")
    parser.add_argument("--hlo", type=Path, help="write the optimized HLO to this file")
    arguments = parser.parse_args()
    configure_xla()
    import keras_nanochat as kn

    architecture = kn.Architecture.from_depth(arguments.depth)
    hlo_text = ESTIMATORS[arguments.workload](GPUS[arguments.gpu], architecture, arguments)
    if arguments.hlo:
        arguments.hlo.write_text(hlo_text)


if __name__ == "__main__":
    main()
