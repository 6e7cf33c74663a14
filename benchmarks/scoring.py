"""CORE and GSM8K through each implementation's own evaluation. The first call compiles."""

import json
from collections.abc import Callable
from pathlib import Path

import models
import pyarrow.json
import pyarrow.parquet
from harness import UPSTREAM_VARIANTS, Job, Measurements, measure_seconds

NEW_TOKENS = 64
CASES = {
    "CORE, d4, 16 examples per task": ("core", 4, 16),
    "GSM8K, d4, 64 problems": ("gsm8k", 4, 64),
    "GSM8K, d12, 16 problems": ("gsm8k", 12, 16),
}
VARIANTS = (*UPSTREAM_VARIANTS, "jax-float32", "jax-bfloat16", "torch-bfloat16")


def write_upstream_gsm8k_cache(job: Job, base_directory: Path) -> None:
    """Fills upstream's dataset cache, so that it downloads nothing."""
    for split in ("train", "test"):
        directory = base_directory / "task_data" / "openai--gsm8k" / "main" / split
        directory.mkdir(parents=True, exist_ok=True)
        table = pyarrow.json.read_json(job.data_directory / "tasks" / "gsm8k" / f"{split}.jsonl")
        pyarrow.parquet.write_table(table, directory / "0.parquet")
        (directory / "manifest.json").write_text(json.dumps(["0.parquet"]))


def _make_upstream_evaluator(
    job: Job, task: str, depth: int, example_count: int
) -> Callable[[], object]:
    model, tokenizer = models.load_upstream_model(job, depth)
    base_directory = models.prepare_model_directory(job, depth)
    if task == "core":
        from scripts.base_eval import evaluate_core

        if not (base_directory / "eval_bundle").exists():
            (base_directory / "eval_bundle").symlink_to(job.data_directory / "core" / "eval_bundle")
        return lambda: evaluate_core(model, tokenizer, model.get_device(), example_count)
    from nanochat.engine import Engine
    from scripts.chat_eval import run_generative_eval
    from tasks.gsm8k import GSM8K

    write_upstream_gsm8k_cache(job, base_directory)
    arguments = GSM8K("main", "test"), tokenizer, model, Engine(model, tokenizer)
    return lambda: run_generative_eval(*arguments, 1, NEW_TOKENS, 0.0, 50, example_count)


def run_workload(job: Job) -> Measurements:
    task, depth, example_count = job.case
    if job.runtime == "upstream":
        # Upstream compiles nothing, so one call gives both measurements.
        durations = 2 * measure_seconds(_make_upstream_evaluator(job, *job.case), 1, untimed=0)
    else:
        import keras_nanochat as kn

        lm = models.load_keras_model(job, depth)
        data = job.data_directory / ("core" if task == "core" else "tasks")
        flags = {"data": data, "max_per_task": example_count, "max_new_tokens": NEW_TOKENS}
        durations = measure_seconds(lambda: kn.evaluate(lm, task, **flags), 2, untimed=0)
    return {"seconds": durations[1:], "seconds, first call": durations[:1]}
