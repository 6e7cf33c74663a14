"""The run for which upstream's result is known: 1.887 bits per byte."""

import numpy as np
import pytest
from helpers import SHARED_DATA_DIRECTORY, format_flags, needs_shared, run_cli

import keras_nanochat as kn
from keras_nanochat.data.discovery.corpus import load_corpus

FLAGS = format_flags(
    vocab_size=4096,
    depth=4,
    head_dim=64,
    max_seq_len=256,
    device_batch_size=16,
    total_batch_size=4096,
    num_iterations=500,
)
FLAGS.append("--no-scale-smear-lr")  # as upstream


def measure_bits_per_byte(run_directory):
    """On the first 256 tokens, after BOS, of each validation document that has that many."""
    lm = kn.from_preset(run_directory, dtype="float32")
    texts = [
        t
        for chunk in load_corpus(SHARED_DATA_DIRECTORY / "pretrain", "validation")
        for t in chunk.read_documents()
    ]
    bos = lm.tokenizer.start_token_id
    sequences = np.array([[bos, *ids[:256]] for ids in lm.tokenizer(texts) if len(ids) >= 256])
    assert len(sequences) == 311
    return kn.bits_per_byte(lm, sequences)


@needs_shared
@pytest.mark.verify
@pytest.mark.one_backend
@pytest.mark.parametrize("packing", ["keep", "crop"])
@pytest.mark.xla_optimized
def test_within_two_percent_of_upstream(packing, tmp_path):
    result = run_cli(
        "pretrain",
        *FLAGS,
        *format_flags(data=SHARED_DATA_DIRECTORY / "pretrain", out=tmp_path, packing=packing),
    )
    bits = measure_bits_per_byte(tmp_path)
    print(result.stdout, f"{packing}: {bits:.4f} bits per byte")
    assert bits <= 1.925
