import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.trainer import step

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
UPSTREAM_CHECKPOINT = REFERENCE_DIRECTORY / "2026-07"
SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
BACKEND = keras.backend.backend()
OTHER_BACKEND = {"jax": "torch", "torch": "jax"}[BACKEND]
TOY_FLAGS = {
    "depth": 1,
    "head_dim": 32,
    "max_seq_len": 32,
    "total_batch_size": 256,
    "vocab_size": 300,
    "eval_tokens": 256,
    "sample_every": -1,
}

needs_shared = pytest.mark.skipif(
    not SHARED_DATA_DIRECTORY.exists(), reason="../shared/data is absent"
)
jax_only = pytest.mark.skipif(BACKEND != "jax", reason="meshes and TPU kernels are JAX's")
to_numpy = keras.ops.convert_to_numpy


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def generate_stories(count, seed=0):
    """Generated prose that a tiny model can learn, in documents of very different lengths."""
    rng = np.random.default_rng(seed)
    words = ("Tom", "Mia", "The cat", "A bird"), ("saw", "found", "lost"), ("a ball", "the café")

    def generate_sentence():
        return " ".join(options[rng.integers(len(options))] for options in words) + "."

    return [" ".join(generate_sentence() for _ in range(rng.geometric(0.2))) for _ in range(count)]


def build_tiny_lm(trained=True, dtype="float32", sequence_length=32, **changes):
    """Returns a tiny model. With `trained`, no projection is zero, so none can hide a bug."""
    keras.utils.set_random_seed(0)
    sizes = {"vocabulary_size": 500, "num_layers": 2, "num_query_heads": 2, "hidden_dim": 48}
    config = sizes | {"max_sequence_length": sequence_length, "short_window": 8} | changes
    backbone = kn.NanochatBackbone(**config, dtype=dtype)
    if trained:
        rng = np.random.default_rng(0)
        for weight in backbone.weights:
            weight.assign(to_numpy(weight) + rng.normal(0, 0.05, weight.shape))
    tokenizer = kn.NanochatTokenizer.from_preset(UPSTREAM_CHECKPOINT)
    return kn.NanochatCausalLM(
        backbone, kn.NanochatCausalLMPreprocessor(tokenizer, sequence_length)
    )


def build_inputs(ids):
    return {"token_ids": np.asarray(ids, "int32"), "padding_mask": np.ones(np.shape(ids), bool)}


def generate_token_ids(batch_size, length, seed=0):
    return np.random.default_rng(seed).integers(0, 491, (batch_size, length), dtype="int32")


def assert_same_weights(left, right, atol=0.0):
    for a, b in zip(left.weights, right.weights, strict=True):
        np.testing.assert_allclose(to_numpy(a), to_numpy(b), rtol=0, atol=atol, err_msg=a.path)


def assert_same_update(before, left, right, tolerance):
    """Asserts that weights differ by at most `tolerance` times the norm of their update."""
    for start, a, b in zip(before, left, right, strict=True):
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b - start) + 1e-6, a.shape


class LossRecorder(kn.UpdateCallback):
    def __init__(self):
        super().__init__()
        self.values = []

    def on_update(self, record, paused):
        self.values.append(record["loss"])


def format_flags(**keywords):
    return [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]


def run_python(*arguments, check=True, cwd=None, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stderr[-4000:]
    return result


def run_script(script, **options):
    """Runs Python source in a subprocess without TensorFlow, which keras-hub would import."""
    return run_python("-c", f"import sys; sys.modules['tensorflow'] = None\n{script}", **options)


def run_cli(*arguments, **options):
    return run_python("-m", "keras_nanochat", *arguments, **options)


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def generate_conversations(count, seed=0):
    """Generated conversations of one exchange."""
    return [
        [{"role": "user", "content": text[:3]}, {"role": "assistant", "content": text[:20]}]
        for text in generate_stories(count, seed)
    ]


def write_bundle(directory):
    """An eval bundle with a generated task of each kind."""
    words = ["Tom", "Mia", "Ann", "Bob", "Eve"]
    tasks = {
        "multiple_choice": [{"query": w, "choices": ["a", "a b", w], "gold": 2} for w in words],
        "schema": [{"context_options": [w, "x"], "continuation": "ran", "gold": 0} for w in words],
        "language_modeling": [{"context": f"{w} ", "continuation": w} for w in words],
    }
    for kind, examples in tasks.items():
        write_jsonl(directory / "eval_data" / f"{kind}.jsonl", examples)
    entries = [
        {"label": k, "icl_task_type": k, "dataset_uri": f"{k}.jsonl", "num_fewshot": [shots]}
        for k, shots in zip(tasks, (3, 0, 10), strict=True)
    ]
    (directory / "core.yaml").write_text(json.dumps({"icl_tasks": entries}))
    baseline_lines = "".join(f"{kind},25\n" for kind in tasks)
    (directory / "eval_meta_data.csv").write_text(f"Eval Task,Random baseline\n{baseline_lines}")
    return directory


def generate_task_records():
    """Generated records with the fields of each chat task, by task and split."""
    options = {"text": ["a", "b"], "label": ["A", "B"]}
    arc = [{"question": f"{i}?", "choices": options, "answerKey": "AB"[i % 2]} for i in range(4)]
    mmlu = [{"question": f"{i}?", "choices": list("abcd"), "answer": i % 4} for i in range(8)]
    gsm8k = [{"question": f"{i}+1", "answer": f"<<{i}+1={i + 1}>>\n#### {i + 1}"} for i in range(8)]
    code = {"prompt": "def f():", "canonical_solution": " pass", "test": "", "entry_point": "f"}
    chats = [{"messages": messages} for messages in generate_conversations(16)]
    return {
        "arc_easy": {"test": arc},
        "arc_challenge": {"test": arc},
        "mmlu": {"test": mmlu, "auxiliary_train": mmlu},
        "gsm8k": {"test": gsm8k, "train": gsm8k},
        "humaneval": {"test": [code]},
        "smoltalk": {"test": chats, "train": chats},
    }


def write_tasks(directory):
    for name, splits in generate_task_records().items():
        for split, records in splits.items():
            write_jsonl(directory / name / f"{split}.jsonl", records)
    return directory


def compute_loss_and_gradients(backbone, batch, *settings):
    """A batch's loss, its tokens and every weight's gradient, in float32."""
    execution = ExecutionPlan("float32", *settings)
    return backends.train_step.compile_stateless(
        lambda batch: step.compute_loss_and_gradients(backbone, batch, execution, backbone.weights),
        backbone.weights,
    )(batch)


def assert_greedy(lm, prompt, new_ids):
    """Checks `new_ids` against a forward pass without a KV cache."""
    logits = to_numpy(lm(build_inputs([prompt + new_ids])))[0]
    assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == new_ids
