"""The data loader alone, with the built-in tokenizer. Dropped tokens do not count."""

import itertools
import os
import time
from collections.abc import Iterator

import models
from harness import Job, Measurements

BATCH_SIZE, EPOCH_COUNT = 32, 3
CASES = {
    "sequence length 2,048": (2048, None),
    "sequence length 2,048, one core": (2048, 1),
    "sequence length 512": (512, None),
}
VARIANTS = ("upstream", "jax-keep", "jax-crop")


def _iterate_upstream_epochs(job: Job, length: int) -> Iterator[int]:
    base_directory = models.prepare_model_directory(job, 4)
    if not (base_directory / "base_data_climbmix").exists():
        (base_directory / "base_data_climbmix").symlink_to(job.data_directory / "pretrain")
    from nanochat.dataloader import tokenizing_distributed_data_loader_with_state_bos_bestfit
    from nanochat.tokenizer import get_tokenizer

    batches = tokenizing_distributed_data_loader_with_state_bos_bestfit(
        get_tokenizer(), BATCH_SIZE, length, "train", device="cpu"
    )
    return (state["epoch"] for *_, state in batches)


def _iterate_keras_epochs(job: Job, length: int) -> Iterator[int]:
    import keras_nanochat as kn

    lm, flags = models.load_keras_model(job, 4, "float32"), {"packing": job.variant, "check": False}
    data = kn.data.pretraining(
        job.data_directory / "pretrain", lm, batch_size=BATCH_SIZE, sequence_length=length, **flags
    )
    return (data.get_token_usage(step)["epoch"] for step, _ in enumerate(data, 1))


def run_workload(job: Job) -> Measurements:
    length, core_count = job.case
    if core_count:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    is_upstream = job.runtime == "upstream"
    epochs = (_iterate_upstream_epochs if is_upstream else _iterate_keras_epochs)(job, length)
    speeds = []
    start = time.perf_counter()
    for _, batches in itertools.islice(itertools.groupby(epochs), EPOCH_COUNT):
        token_count = sum(BATCH_SIZE * length for _ in batches)
        speeds.append(token_count / (time.perf_counter() - start))
        start = time.perf_counter()
    return {"first epoch, tokens/s": speeds[:1], "later epochs, tokens/s": speeds[1:]}
