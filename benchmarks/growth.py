"""How time and memory scale with depth, corpus size and sequence length."""

import itertools
import tracemalloc

import numpy as np
from harness import Job, Measurements, measure_seconds

CASES = {
    **{f"compiling d{depth}": ("compiling", depth) for depth in (4, 8, 16)},
    **{f"corpus x {copy_count}": ("corpus", copy_count) for copy_count in (1, 10)},
    **{f"{length:,} tokens, window 512": ("attention", length) for length in (2048, 4096, 8192)},
}
VARIANTS = ("jax",)


def _measure_compilation(job: Job, depth: int) -> Measurements:
    """`hidden_dim` is fixed at 128, so that compilation dominates the first step."""
    import jax

    import keras_nanochat as kn

    def time_first_step() -> list[float]:
        jax.clear_caches()
        lm = kn.NanochatCausalLM(kn.NanochatBackbone(512, depth, 1, 128))
        return measure_seconds(lambda: lm.fit(np.ones((2, 129), "int32"), verbose=0), 1, untimed=0)

    jax.config.update("jax_compilation_cache_dir", str(job.output_directory))
    return {f"seconds, {cache} cache": time_first_step() for cache in ("cold", "warm")}


def _measure_corpus(job: Job, copy_count: int) -> Measurements:
    import keras_nanochat as kn

    shards = (job.data_directory / "pretrain").glob("*.parquet")
    for copy_index, shard in itertools.product(range(copy_count), shards):
        (job.output_directory / f"{copy_index}_{shard.name}").symlink_to(shard)
    lm = kn.from_preset("nanochat_d4")

    def create_dataset() -> kn.data.Pretraining:
        return kn.data.pretraining(job.output_directory, lm, batch_size=32, check=False)

    tracemalloc.start()
    data = create_dataset()
    step = next(n for n, _ in enumerate(data, 1) if n > 0.9 * 150 * copy_count)  # 90% of an epoch
    peak_gigabytes, state = tracemalloc.get_traced_memory()[1] / 1e9, data.get_state(step)
    tracemalloc.stop()
    resume_seconds = measure_seconds(
        lambda: next(create_dataset().iterate_batches(step, state)), 1, untimed=0
    )
    return {"peak GB": [peak_gigabytes], "seconds to resume": resume_seconds}


def _measure_attention(job: Job, length: int) -> Measurements:
    import jax

    from keras_nanochat import backends

    operand = jax.ShapeDtypeStruct((1, length, 6, 128), "bfloat16")
    gradient = jax.grad(lambda *x: backends.attention.compute_attention(*x, 512).sum(), (0, 1, 2))
    compiled = jax.jit(gradient).lower(operand, operand, operand).compile()
    return {"attention's GB": [backends.train_step.get_compiled_memory_bytes(compiled) / 1e9]}


MEASURE_FUNCTIONS = {
    "compiling": _measure_compilation,
    "corpus": _measure_corpus,
    "attention": _measure_attention,
}


def run_workload(job: Job) -> Measurements:
    kind, size = job.case
    return MEASURE_FUNCTIONS[kind](job, size)
