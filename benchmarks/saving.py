"""How long a checkpoint of the weights and the optimizer state blocks training."""

import time
from typing import Any

import numpy as np
from harness import UPSTREAM_VARIANTS, Job, Measurements, initialize_upstream_model, measure_seconds

SAVE_COUNT = 3
CASES = {"d4": 4, "d12": 12}
VARIANTS = (*UPSTREAM_VARIANTS, "jax", "torch")
TOKEN_IDS = np.random.default_rng(0).integers(0, 32000, (2, 65))


def _time_upstream(job: Job) -> list[float]:
    import torch
    from nanochat.checkpoint_manager import save_checkpoint

    model = initialize_upstream_model(job.case)
    optimizer, ids = model.setup_optimizer(), torch.from_numpy(TOKEN_IDS).to(model.get_device())
    model(ids, ids).backward()
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    steps = iter(range(1 + SAVE_COUNT))
    return measure_seconds(
        lambda: save_checkpoint(
            job.output_directory, next(steps), model.state_dict(), optimizer.state_dict(), {}
        ),
        SAVE_COUNT,
    )


def _time_keras(job: Job) -> list[float]:
    import keras_nanochat as kn

    durations = []

    class TimedCheckpoint(kn.Checkpoint):
        def on_update(self, record: dict[str, Any], paused: bool) -> None:
            self.wait()  # In a real run, the previous save finished minutes ago.
            start = time.perf_counter()
            super().on_update(record, paused)
            durations.append(time.perf_counter() - start)

    lm = kn.from_preset(f"nanochat_d{job.case}")
    lm.fit(
        TOKEN_IDS,
        epochs=2 + SAVE_COUNT,
        callbacks=[TimedCheckpoint(job.output_directory, save_every=1)],
        verbose=0,
    )
    return durations[1:-1]  # The first save is a warmup, and the last is synchronous.


def run_workload(job: Job) -> Measurements:
    return {"seconds": (_time_upstream if job.runtime == "upstream" else _time_keras)(job)}
