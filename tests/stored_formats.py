"""The calls that wrote `reference/release_*`, which the tests repeat. Public API only."""

import json
from pathlib import Path

import keras
import numpy as np

import keras_nanochat as kn

RUN_NAMES = {
    "0.2.0": ("pretrain_keep", "pretrain_crop", "sft", "rl"),
    "0.3.0": ("pretrain_fast", "pretrain_subclass", "pretrain_files", "sft", "rl"),
}
INTERRUPTED_STEP, TOTAL_STEPS = 3, 6
COMMON_FLAGS = {"num_iterations": TOTAL_STEPS, "dtype": "float32", "eager": True}
PRETRAIN_FLAGS = {
    "depth": 1,
    "aspect_ratio": 24,
    "head_dim": 12,
    "max_seq_len": 32,
    "total_batch_size": 256,
    "vocab_size": 300,
    # With the default schedule, six steps would leave the loss almost independent of the batch.
    "warmup_steps": 0,
    "unembedding_lr": 0.2,
    "matrix_lr": 0.2,
    "eval_tokens": 256,
    "sample_every": -1,
}
SFT_FLAGS = {"total_batch_size": 256, "sample_every": -1}
RL_FLAGS = {"examples_per_step": 2, "num_samples": 4, "max_new_tokens": 6, "top_k": 0}
RL_PROBLEMS = ["Tom", "Mia", "The cat", "A bird", "a ball"]
TOKEN_IDS = np.random.default_rng(0).integers(0, 291, (2, 33), dtype="int32")


def compute_length_reward(problem, reply):
    """Counts the ">>" with which 0.2.0, which recorded the rewards, closed a truncated call."""
    return (len(reply) + 2 * (reply.rfind("<<") > reply.rfind(">>"))) / 16


# `pretrain_subclass` stores a hash of these classes and of the loss, so they must not be edited.
class StoredDecoder(kn.NanochatDecoder):
    def apply_mlp(self, inputs, linear):
        return 0.5 * super().apply_mlp(inputs, linear)


class StoredBackbone(kn.NanochatBackbone):
    decoder_cls = StoredDecoder


def compute_doubled_loss(y_true, y_pred):
    return 2 * keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)


PRETRAIN_RUNS = {
    "pretrain_keep": ("shards", {"streams": 2}),
    "pretrain_crop": ("corpus.jsonl", {"packing": "crop"}),
    "pretrain_fast": ("shards", {"recipe": "fast"}),
    "pretrain_subclass": (
        "corpus.jsonl",
        {"backbone": StoredBackbone, "loss": compute_doubled_loss},
    ),
    "pretrain_files": ("files", {}),
}


def train_run(name, fixture_directory, output_directory, **flags):
    """Starts or resumes the run `name` in `output_directory`, and returns its summary."""
    root, flags = Path(fixture_directory), COMMON_FLAGS | flags
    if name in PRETRAIN_RUNS:
        data, changes = PRETRAIN_RUNS[name]
        return kn.pretrain(root / data, output_directory, **PRETRAIN_FLAGS, **changes, **flags)
    if name == "sft":
        return kn.sft(root / "base", output_directory, root / "chats.jsonl", **SFT_FLAGS, **flags)
    flags |= RL_FLAGS
    return kn.rl(root / "base", output_directory, RL_PROBLEMS, compute_length_reward, **flags)


def run_speedrun(fixture_directory, output_directory, **flags):
    """The budget is ample, so that the plan sets the steps, and not the clock."""
    data, chat_data = (Path(fixture_directory, name) for name in ("corpus.jsonl", "chats.jsonl"))
    flags |= {"depth": 1, "dtype": "float32", "eager": True}
    return kn.speedrun(output_directory, "1h", data, chat_data, **flags)


def run_sweep(fixture_directory, output_directory, matrix_lrs=(0.1, 0.2), **flags):
    flags |= COMMON_FLAGS | PRETRAIN_FLAGS | {"jobs": 0}
    del flags["matrix_lr"]
    data = Path(fixture_directory, "shards")
    return kn.sweep(data, output_directory, {"matrix_lr": matrix_lrs}, **flags)


def read_metric(run_directory, key):
    """Returns every value of `key` in the run's `metrics.jsonl`."""
    records = map(json.loads, Path(run_directory, "metrics.jsonl").read_text().splitlines())
    return [record[key] for record in records if key in record]


def compute_outputs(lm):
    """Returns the logits and per-token losses of `TOKEN_IDS`, and a greedy continuation."""
    inputs, targets = TOKEN_IDS[:1, :16], TOKEN_IDS[:1, 1:17]
    logits = lm.score(inputs)
    token_losses = lm.score(inputs, scoring_mode="loss", target_ids=targets)
    [tokens] = kn.Engine(lm, "float32").complete([lm.tokenizer("Tom saw")], 12, temperature=0)
    return {
        "logits": keras.ops.convert_to_numpy(logits),
        "token_losses": keras.ops.convert_to_numpy(token_losses),
        "greedy_tokens": np.array([token.id for token in tokens]),
    }


def fit_token_ids(lm, step_count):
    """Trains on `TOKEN_IDS` for `step_count` steps, and returns their losses."""
    return lm.fit(TOKEN_IDS, batch_size=2, epochs=step_count, verbose=0).history["loss"]
