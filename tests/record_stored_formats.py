"""Writes release 0.3.0's fixtures into an empty directory. See `reference/README.md`."""

import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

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
    Path("files").mkdir()  # These are not numbered shards, and 0.3.0 validates on the last.
    for index, name in enumerate(("books", "news", "web")):
        pq.write_table(pa.table({"text": generate_texts(30, 5 + index)}), f"files/{name}.parquet")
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
    options = {"max_sequence_length": 32, "short_window": 8, "use_norm_scales": True}
    backbone = kn.NanochatBackbone(300, 2, 2, 24, **options)
    backbone.set_weights([w + rng.normal(0, 0.1, w.shape) for w in backbone.get_weights()])
    preprocessor = kn.NanochatCausalLMPreprocessor(tokenizer, 32)
    kn.NanochatCausalLM(backbone, preprocessor).save_to_preset("base")


def record_models():
    lm = kn.from_preset("base")
    kn.export(lm, "transformers", "transformers")
    np.savez("expected/base.npz", **formats.compute_outputs(lm))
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
    lm.backbone.load_lora_weights("adapters.lora.h5")
    lm.save_to_preset("int8")
    np.savez("expected/int8.npz", **formats.compute_outputs(lm))


def save_expected_run(name, run_directory):
    metric = "reward" if name == "rl" else "val_bpb"
    np.savez(
        f"expected/{name}.npz",
        **formats.compute_outputs(kn.from_preset(run_directory)),
        **{metric: formats.read_metric(run_directory, metric)},
        losses=formats.read_metric(run_directory, "loss"),
    )


def record_run(name, scratch_directory):
    for _ in range(formats.INTERRUPTED_STEP):  # With time_limit="0s", a call trains one step.
        formats.train_run(name, ".", name, time_limit="0s")
    formats.train_run(name, ".", scratch_directory / name)
    save_expected_run(name, scratch_directory / name)


def record_speedrun(scratch_directory):
    """Replaces the hardware measurement with a plan of a few small steps."""
    hardware = sys.modules["keras_nanochat.commands.speedrun_hardware"]

    def build_small_plan(settings, sizes, start_time):
        plan = hardware.build_plan(settings, sizes, hardware.Throughput(1e12, 1.0, 1))
        steps = {"steps": formats.TOTAL_STEPS, "max_steps": formats.TOTAL_STEPS, "chat_epochs": 1}
        sizes = {"vocab_size": 300, "max_seq_len": 32, "head_dim": 32, "total_batch_size": 256}
        return dataclasses.replace(plan, **steps, **sizes, eval_tokens=256)

    with mock.patch.object(hardware, "measure_and_plan", build_small_plan):
        for _ in range(1 + formats.INTERRUPTED_STEP):  # The first call trains the tokenizer.
            formats.run_speedrun(".", "speedrun", time_limit="0s")
        formats.run_speedrun(".", scratch_directory / "speedrun")
    save_expected_run("speedrun", scratch_directory / "speedrun" / "base")


def record_sweep(scratch_directory):
    """The run with matrix_lr=0.2 is finished, and the other is interrupted after one step."""
    formats.run_sweep(".", "sweep", [0.2])
    formats.run_sweep(".", "sweep", time_limit="0s")
    formats.run_sweep(".", scratch_directory / "sweep", [0.1])
    save_expected_run("sweep", scratch_directory / "sweep" / "matrix_lr=0.1" / "seed_0")


def remove_machine_details():
    """Deletes pages and locks, and makes the paths in Orbax's markers relative."""
    for path in (*Path().rglob("report.html"), *Path().rglob("*.lock")):
        path.unlink()
    for path in Path().rglob("commit_success.txt"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def record_fixtures(output_directory):
    (output_directory / "expected").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(output_directory):
        scratch_directory = Path(name)  # Stored settings hold only relative paths.
        write_data()
        write_base_preset()
        record_models()
        for run_name in formats.RUN_NAMES["0.3.0"]:
            record_run(run_name, scratch_directory)
        record_speedrun(scratch_directory)
        record_sweep(scratch_directory)
        remove_machine_details()


if __name__ == "__main__":
    record_fixtures(Path(sys.argv[1]))
