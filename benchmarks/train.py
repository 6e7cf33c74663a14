"""Complete training steps, including the optimizer, against upstream's compiled step."""

import json
import time
from typing import NamedTuple

import numpy as np
from harness import (
    UPSTREAM_VARIANTS,
    Job,
    Measurements,
    get_peak_gigabytes,
    initialize_upstream_model,
)

WARMUP_STEPS = 1  # the step that compiles is not timed
VOCABULARY_SIZE = 32768


class Shape(NamedTuple):
    depth: int
    head_dim: int
    batch_size: int
    sequence_length: int
    window_pattern: str
    vocabulary_size: int = VOCABULARY_SIZE

    @property
    def step_count(self) -> int:
        return WARMUP_STEPS + (3 if self.depth < 6 else 2)


CASES = {
    "d4, 16 x 512, L": Shape(4, 64, 16, 512, "L"),
    "d4, 4 x 2,048, SSSL": Shape(4, 128, 4, 2048, "SSSL"),
    "d6, 32 x 512, L": Shape(6, 64, 32, 512, "L"),
    "d6, 4 x 2,048, SSSL": Shape(6, 128, 4, 2048, "SSSL"),
    "d12, 16 x 512, L": Shape(12, 128, 16, 512, "L"),
    "d12, 4 x 2,048, SSSL": Shape(12, 128, 4, 2048, "SSSL"),
    "d5, 9 x 768, SL, vocabulary 10,000": Shape(5, 64, 9, 768, "SL", 10_000),
}
VARIANTS = (*UPSTREAM_VARIANTS, "jax", "torch", "jax-command", "torch-command")


def _generate_batches(shape: Shape) -> np.ndarray:
    size = (shape.step_count, shape.batch_size, shape.sequence_length + 1)
    return np.random.default_rng(0).integers(0, shape.vocabulary_size, size, dtype="int32")


def _time_fit(shape: Shape) -> list[float]:
    import keras_nanochat as kn

    speeds = []

    class SpeedRecorder(kn.UpdateCallback):
        def on_update(self, record: dict, paused: bool) -> None:
            speeds.append(record["tokens_per_second"])

    architecture = kn.Architecture.from_depth(
        shape.depth,
        shape.vocabulary_size,
        head_dim=shape.head_dim,
        max_sequence_length=shape.sequence_length,
        window_pattern=shape.window_pattern,
    )
    lm = kn.NanochatCausalLM(kn.NanochatBackbone(**vars(architecture)))
    lm.compile(jit_compile=True)
    lm.fit(list(_generate_batches(shape)), callbacks=[SpeedRecorder()], verbose=0)
    return speeds


def _time_command(job: Job, shape: Shape) -> list[float]:
    import runpy
    import sys

    flags = {
        "data": job.data_directory / "pretrain",
        "out": job.output_directory,
        "depth": shape.depth,
        "head-dim": shape.head_dim,
        "max-seq-len": shape.sequence_length,
        "window-pattern": shape.window_pattern,
        "vocab-size": shape.vocabulary_size,
        "total-batch-size": shape.batch_size * shape.sequence_length,
        "num-iterations": shape.step_count,
        "eval-every": -1,
        "sample-every": -1,
    }
    if shape.vocabulary_size == VOCABULARY_SIZE:
        flags["tokenizer"] = "nanochat_d4"
    sys.argv = ["keras-nanochat", "pretrain", *(f"--{k}={v}" for k, v in flags.items())]
    runpy.run_module("keras_nanochat")
    lines = (job.output_directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["tokens_per_second"] for line in lines]


def _time_upstream(shape: Shape) -> list[float]:
    import torch

    model = initialize_upstream_model(
        shape.depth,
        shape.head_dim,
        sequence_len=shape.sequence_length,
        vocab_size=shape.vocabulary_size,
        window_pattern=shape.window_pattern,
    )
    optimizer, compiled = model.setup_optimizer(), torch.compile(model, dynamic=False)
    speeds = []
    for batch in torch.from_numpy(_generate_batches(shape)).long().to(model.get_device()):
        start = time.perf_counter()
        loss = compiled(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        loss.backward()
        optimizer.step()
        model.zero_grad(set_to_none=True)
        loss.item()
        speeds.append(shape.batch_size * shape.sequence_length / (time.perf_counter() - start))
    return speeds


def run_workload(job: Job) -> Measurements:
    if job.variant == "command":
        speeds = _time_command(job, job.case)
    else:
        speeds = (_time_upstream if job.runtime == "upstream" else _time_fit)(job.case)
    return {"tokens/s": speeds[WARMUP_STEPS:], "peak GB": [get_peak_gigabytes()]}
