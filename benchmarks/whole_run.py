"""A tokenizer and 500 steps of d4 from the command line, with empty compile caches."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import COMMAND, UPSTREAM_VARIANTS, Job, Measurements, measure_seconds

FLAGS = """--depth=4 --head-dim=64 --max-seq-len=256 --device-batch-size=16 --total-batch-size=4096
--num-iterations=500 --eval-every=500 --eval-tokens=65536 --core-metric-every=-1
--sample-every=-1"""
CACHE_VARIABLES = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR")
CASES = {"d4, 500 steps": None}
VARIANTS = (*UPSTREAM_VARIANTS, "jax", "torch")


def measure_bits_per_byte(run: Path, corpus: Path) -> float:
    """Scores the first 256 tokens after BOS of each validation document that has that many."""
    import keras_nanochat as kn
    from keras_nanochat.data.discovery.corpus import load_corpus

    lm = kn.from_preset(run, dtype="float32")
    texts = [text for chunk in load_corpus(corpus, "validation") for text in chunk.read_documents()]
    sequences = [ids[:257] for ids in map(lm.tokenizer.encode_document, texts) if len(ids) > 256]
    return kn.bits_per_byte(lm, np.array(sequences))


def run_workload(job: Job) -> Measurements:
    corpus, run = job.data_directory / "pretrain", job.output_directory / "run"
    commands = [[*COMMAND, "pretrain", f"--data={corpus}", f"--out={run}", "--vocab-size=4096"]]
    if job.runtime == "upstream":
        run.mkdir()
        (run / "base_data_climbmix").symlink_to(corpus)
        commands = [[sys.executable, "-m", "scripts.tok_train", "--vocab-size=4096"]]
        commands.append([sys.executable, "-m", "scripts.base_train"])
    commands[-1] += FLAGS.split()
    caches = {name: str(job.output_directory / name) for name in CACHE_VARIABLES}
    environment = os.environ | caches | {"NANOCHAT_BASE_DIR": str(run)}
    durations = measure_seconds(
        lambda: [subprocess.run(c, env=environment, check=True) for c in commands], 1, 0
    )
    return {"seconds": durations, "bits per byte": [measure_bits_per_byte(run, corpus)]}
