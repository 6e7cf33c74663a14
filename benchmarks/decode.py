"""Streamed samples from one prompt, with upstream's chat settings. Includes prefill."""

import functools
import itertools
from collections.abc import Callable

import models
import numpy as np
from harness import UPSTREAM_VARIANTS, Job, Measurements, measure_seconds

SAMPLING = {"temperature": 0.6, "top_k": 50, "seed": 0}
NEW_TOKENS = 128
CASES = {
    f"d{depth}, prompt of {prompt_length:,}": (depth, prompt_length)
    for depth, prompt_length in itertools.product((6, 12), (32, 1900))
}
VARIANTS = (
    *UPSTREAM_VARIANTS,
    *(f"{b}-{d}" for b in ("jax", "torch") for d in ("float32", "bfloat16", "int8")),
)


class NoSpecialTokens:
    def encode_special(self, name: str = "") -> int:
        return -1

    get_bos_token_id = encode_special


def build_decoder(job: Job, depth: int, prompt_length: int) -> Callable[[int, int], object]:
    """Returns a function of a sample count and a token count, which decodes from one prompt."""
    prompt = np.random.default_rng(0).integers(0, 32000, prompt_length).tolist()
    if job.runtime == "upstream":
        model, _ = models.load_upstream_model(job, depth)
        from nanochat.engine import Engine

        generate = functools.partial(Engine(model, NoSpecialTokens()).generate, **SAMPLING)
        list(generate(prompt[:32], 16, 4))  # Nothing is compiled, so a short warmup is enough.
        return lambda sample_count, token_count: list(generate(prompt, sample_count, token_count))
    import keras_nanochat as kn

    engine = kn.Engine(models.load_keras_model(job, depth))
    stream = functools.partial(engine.stream, [prompt], stop_token_ids=None, **SAMPLING)
    return lambda sample_count, token_count: list(stream(token_count, num_samples=sample_count))


def run_workload(job: Job) -> Measurements:
    decode_tokens, warmup_count = build_decoder(job, *job.case), int(job.runtime != "upstream")

    def measure_speeds(batch_size: int) -> list[float]:
        durations = measure_seconds(lambda: decode_tokens(batch_size, NEW_TOKENS), 2, warmup_count)
        return [batch_size * NEW_TOKENS / seconds for seconds in durations]

    return {f"batch of {size}, tokens/s": measure_speeds(size) for size in (1, 16)}
