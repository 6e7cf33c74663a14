"""Writes the stored-format fixtures into an empty directory. See `reference/README.md`."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import stored_formats as formats

import keras_nanochat as kn


def generate_texts(text_count, seed):
    rng = np.random.default_rng(seed)
    phrases = ("Tom", "Mia", "The cat", "A bird"), ("saw", "found", "lost"), ("a ball", "the café")

    def generate_sentence():
        return " ".join(rng.choice(options) for options in phrases) + "."

    lengths = rng.geometric(0.3, text_count)
    return [" ".join(generate_sentence() for _ in range(length)) for length in lengths]


def write_data():
    Path("shards").mkdir()
    for index in range(3):
        table = pa.table({"text": generate_texts(30, index)})
        pq.write_table(table, f"shards/shard_{index:05d}.parquet", row_group_size=10)
    documents = [{"text": text} for text in generate_texts(100, 3)]
    conversations = [
        [{"role": "user", "content": text[:3]}, {"role": "assistant", "content": text[:20]}]
        for text in generate_texts(60, 4)
    ]
    for name, records in (("corpus.jsonl", documents), ("chats.jsonl", conversations)):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_base_preset():
    """Noise makes every projection nonzero, so that each weight affects the logits."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    tokenizer = kn.NanochatTokenizer.train(generate_texts(100, 3), 300)
    backbone = kn.NanochatBackbone(300, 2, 2, 24, max_sequence_length=32, short_window=8)
    backbone.set_weights([w + rng.normal(0, 0.1, w.shape) for w in backbone.get_weights()])
    preprocessor = kn.NanochatCausalLMPreprocessor(tokenizer, 32)
    kn.NanochatCausalLM(backbone, preprocessor).save_to_preset("base")


def record_models():
    lm = kn.from_preset("base")
    lm.compile(precision="float32")
    formats.fit_token_ids(lm, 2)
    lm.save("model.keras")
    outputs = formats.compute_outputs(lm)
    losses = formats.fit_token_ids(keras.saving.load_model("model.keras"), 3)
    np.savez("expected/keras.npz", **outputs, losses=losses)

    lm = kn.from_preset("base")
    lm.backbone.enable_lora(2)
    lm.compile(keras.optimizers.Adam(0.02), precision="float32")
    formats.fit_token_ids(lm, 5)
    lm.backbone.save_lora_weights("adapters.lora.h5")
    np.savez("expected/lora.npz", **formats.compute_outputs(lm))

    lm = kn.from_preset("base")
    lm.quantize("int8")
    lm.save_to_preset("int8")
    np.savez("expected/int8.npz", **formats.compute_outputs(lm))


def record_run(name, scratch_directory):
    for _ in range(formats.INTERRUPTED_STEP):  # With time_limit="0s", a call trains one step.
        formats.train_run(name, ".", name, time_limit="0s")
    for path in (Path(name, "report.html"), *Path(name).rglob(".lock")):
        path.unlink()
    uninterrupted_directory = scratch_directory / name
    formats.train_run(name, ".", uninterrupted_directory)
    metric = "reward" if name == "rl" else "val_bpb"
    np.savez(
        f"expected/{name}.npz",
        **formats.compute_outputs(kn.from_preset(uninterrupted_directory)),
        **{metric: formats.read_metric(uninterrupted_directory, metric)},
        losses=formats.read_metric(uninterrupted_directory, "loss"),
    )


def record_fixtures(output_directory):
    (output_directory / "expected").mkdir(parents=True)
    scratch_directory = Path(tempfile.mkdtemp())
    with contextlib.chdir(output_directory):  # Stored settings then hold only relative paths.
        write_data()
        write_base_preset()
        record_models()
        for name in formats.RUN_NAMES:
            record_run(name, scratch_directory)
    shutil.rmtree(scratch_directory)


if __name__ == "__main__":
    record_fixtures(Path(sys.argv[1]))
