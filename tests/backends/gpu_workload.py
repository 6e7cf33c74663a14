"""Compiles one of the package's paths for a GPU, and writes its optimized HLO and its memory.

python gpu_workload.py OUTPUT_DIRECTORY GPU CASE...
"""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
sys.path.append(str(Path(__file__).parents[1]))

import gpu_compiler
import gpu_decode
import gpu_estimate
import jax
import keras
from abstract import build_abstract_step

import keras_nanochat as kn
from keras_nanochat.backends.jax import devices, train_step
from keras_nanochat.distribution import estimates, mesh

SIZES = {"vocabulary_size": 1024, "num_layers": 2, "num_query_heads": 2, "hidden_dim": 256}
SMALL = kn.Architecture(**SIZES, max_sequence_length=512, short_window=128)
BATCH_SIZE = 16  # 2**21 activations, so that `materialize_tensor` applies


def compile_training(gpu, architecture=SMALL, **options):
    return gpu_estimate.compile_train_step(gpu, architecture, BATCH_SIZE, **options)[0]


def compile_evaluation(gpu):
    with gpu_compiler.simulate_gpu(gpu):
        lm, (weights, frozen, _, metrics), data = build_abstract_step(SMALL, BATCH_SIZE)
        arguments = jax.jit(lm.test_step), (weights, frozen, metrics), data
        return gpu_compiler.compile_for_gpu(gpu, *arguments, options=devices.get_compiler_options())


def compile_lora(gpu):
    with gpu_compiler.simulate_gpu(gpu):
        backbone = kn.NanochatBackbone(**vars(SMALL))
        backbone.enable_lora(4)
        lm, state, data = build_abstract_step(backbone, BATCH_SIZE, gpu_estimate.get_precision(gpu))
        return gpu_compiler.compile_for_gpu(gpu, train_step.jit_train_step(lm, state), state, data)


def compile_mesh(gpu):
    """The model is built on 8 CPU devices, because a compile-only device holds no array."""
    cpu_mesh = kn.distribute().device_mesh
    lm, *arguments = build_abstract_step(SMALL, BATCH_SIZE, gpu_estimate.get_precision(gpu))
    gpus = gpu_compiler.create_devices(gpu, 8)
    gpu_mesh = keras.distribution.DeviceMesh(cpu_mesh.shape, cpu_mesh.axis_names, gpus)
    layout_map = kn.NanochatBackbone.get_layout_map(gpu_mesh)
    keras.distribution.set_distribution(mesh.DivisibleModelParallel(layout_map=layout_map))
    state, data = jax.tree.map(
        lambda x: x.update(sharding=jax.NamedSharding(gpu_mesh.backend_mesh, x.sharding.spec)),
        arguments,
    )
    with gpu_compiler.simulate_gpu(gpu, 8):
        step = train_step.jit_train_step(lm, state)
        return step.lower(state, data).compile(devices.get_compiler_options())


def compile_generation(gpu, is_int8=False, **options):
    lm = kn.NanochatCausalLM(kn.NanochatBackbone(**vars(SMALL)))
    if is_int8:
        lm.quantize("int8")
    return gpu_decode.compile_generation(gpu, lm, prompt_length=400, **options)


def measure_memory(gpu, depth, **options):
    architecture = kn.Architecture.from_depth(depth)
    compiled, plan = gpu_estimate.compile_train_step(gpu, architecture, 32, **options)
    shape, length = estimates.MeshShape(is_gpu=True), architecture.max_sequence_length
    estimate = estimates.estimate_device_bytes(architecture, shape, plan, length)
    return json.dumps([estimate, train_step.get_compiled_memory_bytes(compiled)])


CASES = {
    "train": compile_training,
    "float8": lambda gpu: compile_training(gpu, matmul_dtype="float8"),
    "int8": lambda gpu: compile_training(gpu, matmul_dtype="int8"),
    "document_mask": lambda gpu: compile_training(
        gpu, kn.Architecture(**vars(SMALL) | {"use_document_mask": True})
    ),
    "evaluate": compile_evaluation,
    "lora": compile_lora,
    "mesh": compile_mesh,
    "prefill": lambda gpu: compile_generation(gpu, batch_size=1, prefill=True),
    "decode": lambda gpu: compile_generation(gpu, batch_size=4, top_p=0.9),
    "int8_decode": lambda gpu: compile_generation(gpu, True, batch_size=1, top_k=50),
    "memory": lambda gpu: measure_memory(gpu, 6),
    "recompute_memory": lambda gpu: measure_memory(gpu, 6, recompute=True),
}

if __name__ == "__main__":
    gpu_compiler.configure_xla()
    jax.config.update("jax_num_cpu_devices", 8)
    output_directory, gpu_name, *names = sys.argv[1:]
    for name in names:
        result = CASES[name](gpu_compiler.GPUS[gpu_name])
        text = result if isinstance(result, str) else result.as_text()
        Path(output_directory, f"{name}.txt").write_text(text)
        keras.distribution.set_distribution(None)
