"""The workloads of `accelerator.py`. This package runs with its defaults, and upstream at its best.

Token ids follow Zipf's law, as in text, because repeated ids slow the embedding gradients down.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from decode import NEW_TOKENS, SAMPLING, NoSpecialTokens
from harness import initialize_upstream_model, measure_seconds

AcquireDevice = Callable[[], None]  # blocks until no other contender is running
WARMUP_STEPS, TIMED_STEPS = 1, 4
PLANNED_STEPS = 2520  # d12's default run, from which `fit` decides whether to compile on torch
UPSTREAM_MICRO_BATCH_SIZE = 16
DECODE_CASES = {"1 sequence": (1, 32), "64 sequences": (64, 32), "1 long prompt": (1, 1900)}


class Size(NamedTuple):
    depth: int
    head_dim: int = 128
    sequence_length: int = 2048
    batch_size: int = 256
    vocabulary_size: int = 32768
    aspect_ratio: int = 64


TINY = Size(2, 32, 2048, 2, 512, 32)


def generate_token_ids(size: Size, *shape: int) -> np.ndarray:
    weights = 1 / np.arange(1, size.vocabulary_size + 1)
    rng = np.random.default_rng(0)
    return rng.choice(size.vocabulary_size, shape, p=weights / weights.sum()).astype("int32")


def build_keras_model(size: Size) -> Any:
    import keras_nanochat as kn

    architecture = kn.Architecture.from_depth(
        size.depth,
        size.vocabulary_size,
        aspect_ratio=size.aspect_ratio,
        head_dim=size.head_dim,
        max_sequence_length=size.sequence_length,
    )
    return kn.NanochatCausalLM(kn.NanochatBackbone(**vars(architecture)))


def build_upstream_model(size: Size) -> Any:
    config = {"sequence_len": size.sequence_length, "vocab_size": size.vocabulary_size}
    return initialize_upstream_model(size.depth, size.head_dim, size.aspect_ratio, **config)


def enable_upstream_flex_attention(model: Any, length: int) -> str:
    """Gives upstream FlexAttention for its sliding windows, unless it has FlashAttention 3."""
    from nanochat import flash_attention
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if flash_attention.USE_FA3 or model.get_device().type != "cuda":
        return "FlashAttention 3" if flash_attention.USE_FA3 else "SDPA"
    window, attend_without_window = min(model.window_sizes)[0], flash_attention._sdpa_attention
    mask = create_block_mask(
        lambda batch, head, query, key: (query >= key) & (query - key <= window),
        *(None, None, length, length),
    )

    def attend(query: Any, key: Any, value: Any, window_size: tuple, enable_gqa: bool) -> Any:
        if window_size[0] != window:
            return attend_without_window(query, key, value, window_size, enable_gqa)
        return flex_attention(query, key, value, block_mask=mask, enable_gqa=enable_gqa)

    flash_attention._sdpa_attention = attend
    return "SDPA and FlexAttention"


def train_upstream(size: Size, acquire_device: AcquireDevice) -> dict[str, Any]:
    import torch

    torch.set_float32_matmul_precision("high")  # as its `compute_init` does
    model = build_upstream_model(size)
    attention = enable_upstream_flex_attention(model, size.sequence_length)
    optimizer, compiled = model.setup_optimizer(), torch.compile(model, dynamic=False)
    batch = torch.from_numpy(generate_token_ids(size, size.batch_size, size.sequence_length + 1))
    micro_batches = batch.long().to(model.get_device()).split(UPSTREAM_MICRO_BATCH_SIZE)

    def run_step() -> None:
        for token_ids in micro_batches:
            loss = compiled(token_ids[:, :-1].contiguous(), token_ids[:, 1:].contiguous())
            (loss / len(micro_batches)).backward()
        optimizer.step()
        model.zero_grad(set_to_none=True)
        loss.item()

    first_seconds = measure_seconds(run_step, WARMUP_STEPS, untimed=0)[0]
    acquire_device()
    step_seconds = measure_seconds(run_step, TIMED_STEPS)
    return {
        "tokens/s": size.batch_size * size.sequence_length / statistics.median(step_seconds),
        "seconds to the first step": first_seconds,
        "attention": attention,
    }


def train_keras(size: Size, variant: str, acquire_device: AcquireDevice) -> dict[str, Any]:
    import keras_nanochat as kn
    from keras_nanochat import backends
    from keras_nanochat.trainer.dispatcher import StopFit

    if variant == "fp8" and "float8" not in backends.devices.get_device_info().matmul_dtypes:
        return {"skipped": "no float8 hardware"}
    lm, records, figures = build_keras_model(size), [], {}
    if variant == "fp8":
        lm.compile(matmul_dtype="float8")

    class Timer(kn.UpdateCallback):
        def pauses_at(self, step: int) -> bool:
            return step in (WARMUP_STEPS, WARMUP_STEPS + 1 + TIMED_STEPS)

        def on_update(self, record: dict, paused: bool) -> None:
            records.append(record | {"time": time.perf_counter()})
            if record["step"] == WARMUP_STEPS:
                figures["seconds to the first step"] = time.perf_counter() - start
                acquire_device()
                records[-1]["time"] = time.perf_counter()
            elif paused:
                raise StopFit

    batch = generate_token_ids(size, size.batch_size, size.sequence_length + 1)
    start = time.perf_counter()
    lm.fit([batch], steps_per_epoch=PLANNED_STEPS, callbacks=[Timer()], verbose=0)
    # Records arrive late and in bursts, so only the times of the two pauses are exact.
    step_seconds = (records[-1]["time"] - records[WARMUP_STEPS - 1]["time"]) / (1 + TIMED_STEPS)
    return figures | {
        "tokens/s": size.batch_size * size.sequence_length / step_seconds,
        "micro-batch size": lm.get_execution_plan(
            (size.batch_size, size.sequence_length)
        ).micro_batch_size,
        "losses": [record["loss"] for record in records],
    }


def build_decoder(size: Size, runtime: str, variant: str) -> Callable[[list[int], int], Any]:
    """Returns a function that streams `NEW_TOKENS` tokens for each sample of a prompt."""
    if runtime == "upstream":
        from nanochat.engine import Engine

        engine = Engine(build_upstream_model(size).eval(), NoSpecialTokens())
        return lambda prompt, count: list(engine.generate(prompt, count, NEW_TOKENS, **SAMPLING))
    import keras_nanochat as kn

    lm = build_keras_model(size)
    if variant == "int8":
        lm.quantize("int8")
    stream = functools.partial(kn.Engine(lm).stream, stop_token_ids=None, **SAMPLING)
    return lambda prompt, count: list(stream([prompt], NEW_TOKENS, num_samples=count))


def measure_decoding(decode: Callable, size: Size, acquire_device: AcquireDevice) -> dict[str, Any]:
    calls = {
        name: functools.partial(decode, generate_token_ids(size, length).tolist(), count)
        for name, (count, length) in DECODE_CASES.items()
    }
    first_seconds = [measure_seconds(call, 1, untimed=0)[0] for call in calls.values()]
    figures = {"seconds to the first reply": first_seconds[0]}
    acquire_device()
    for name, call in calls.items():
        token_count = DECODE_CASES[name][0] * NEW_TOKENS
        figures[f"{name}, tokens/s"] = token_count / statistics.median(measure_seconds(call, 3, 0))
    return figures


def describe_device(runtime: str) -> dict[str, Any]:
    """Returns the device's name, the framework's version and the allocator's peak."""
    if runtime == "jax":
        import jax

        device = jax.local_devices()[0]
        name, version = device.device_kind, jax.__version__
        peak_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    else:
        import torch

        has_gpu = torch.cuda.is_available()
        name, version = torch.cuda.get_device_name() if has_gpu else "cpu", torch.__version__
        peak_bytes = torch.cuda.max_memory_allocated() if has_gpu else 0
    return {"device": name, "version": version, "peak GB": peak_bytes / 1e9}


def measure_contender(
    workload: str,
    runtime: str,
    depth: int,
    variant: str,
    is_tiny: bool,
    acquire_device: AcquireDevice,
) -> dict[str, Any]:
    size = TINY if is_tiny else Size(depth)
    if workload == "decode":
        figures = measure_decoding(build_decoder(size, runtime, variant), size, acquire_device)
    elif runtime == "upstream":
        figures = train_upstream(size, acquire_device)
    else:
        figures = train_keras(size, variant, acquire_device)
    return figures | describe_device(runtime)
