"""One RL step: sampling, rewards, gradients and the optimizer.

Random weights solve no problem, so the reward is a reply's length modulo 7. Then every reply has
a gradient, and neither implementation can drop any.
"""

import contextlib
import runpy
import sys
import time

import models
import numpy as np
from harness import UPSTREAM_VARIANTS, Job, Measurements
from scoring import write_upstream_gsm8k_cache

STEP_COUNT = 4  # A duration is from the end of one step to the end of the next.
SAMPLE_COUNT = 16
CASES = {
    "d4, 4 problems x 16 replies of 128 tokens": (4, 4, 128),
    "d6, 1 problem x 16 replies of 200 tokens": (6, 1, 200),
}
VARIANTS = (*UPSTREAM_VARIANTS, "jax", "torch")


def _compute_reward(*arguments: object) -> float:
    return float(len(str(arguments[-1])) % 7)


def _time_upstream(job: Job, depth: int, problem_count: int, token_count: int) -> list[float]:
    write_upstream_gsm8k_cache(job, models.prepare_model_directory(job, depth))
    from nanochat.common import DummyWandb
    from tasks.gsm8k import GSM8K

    end_times = []

    def record_step(_: object, record: dict) -> None:
        if "lrm" in record:  # the last record that a step logs
            end_times.append(time.perf_counter())
        if len(end_times) == STEP_COUNT:
            sys.exit()

    DummyWandb.log, GSM8K.reward = record_step, _compute_reward
    flags = f"--examples-per-step={problem_count} --max-new-tokens={token_count} --eval-examples=1"
    sys.argv = ["chat_rl", *flags.split(), f"--device-batch-size={SAMPLE_COUNT}"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("scripts.chat_rl")
    return end_times


def _time_keras(job: Job, depth: int, problem_count: int, token_count: int) -> list[float]:
    import keras_nanochat as kn
    from keras_nanochat.callbacks.metrics import ProgressCallback

    end_times = []
    show_progress = ProgressCallback.on_update

    def on_update(*arguments: object) -> None:
        end_times.append(time.perf_counter())
        show_progress(*arguments)

    ProgressCallback.on_update = on_update
    flags = {"examples_per_step": problem_count, "max_new_tokens": token_count, "eval_every": -1}
    flags |= {
        "num_samples": SAMPLE_COUNT,
        "num_iterations": STEP_COUNT,
        "data": job.data_directory / "tasks",
    }
    model = models.prepare_model_directory(job, depth) / "model"
    kn.rl(model, job.output_directory, None, _compute_reward, **flags)
    return end_times


def run_workload(job: Job) -> Measurements:
    end_times = (_time_upstream if job.runtime == "upstream" else _time_keras)(job, *job.case)
    return {"seconds": np.diff(end_times).tolist()}
