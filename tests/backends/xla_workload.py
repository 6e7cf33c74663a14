"""Trains and decodes a tiny model on the active backend, and prints the results as JSON."""

import contextlib
import json
import sys
from pathlib import Path

sys.modules["tensorflow"] = None
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np  # noqa: E402
from helpers import LossRecorder, build_inputs, build_tiny_lm, generate_token_ids  # noqa: E402

import keras_nanochat as kn  # noqa: E402


def get_xla_counts():
    """Returns PyTorch/XLA's totals of compilations and graph launches, or zeros without it."""
    if "torch_xla" not in sys.modules:
        return np.zeros(2, int)
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics

    xla_model.wait_device_ops()  # A launch is counted when it completes.
    names = "CompileTime", "ExecuteTime"
    return np.array([(metrics.metric_data(name) or [0])[0] for name in names])


class CountRecorder(LossRecorder):
    def __init__(self):
        super().__init__()
        self.counts = []

    def on_update(self, record, paused):
        super().on_update(record, paused)
        self.counts.append(get_xla_counts())


def run_workload():
    lm, rng = build_tiny_lm(trained=False), np.random.default_rng(0)
    for weight in lm.weights:  # Each backend has its own random generator.
        weight.assign(rng.normal(1 if weight.ndim == 0 else 0, 0.1, weight.shape))
    ids, recorder = generate_token_ids(40, 33), CountRecorder()
    sample_weight = (rng.random((40, 32)) < rng.random((40, 1))).astype("float32")
    lm.compile(micro_batch_size=2, recompute=True)
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, "callbacks": [recorder]}
    lm.preprocessor, preprocessor = None, lm.preprocessor
    lm.fit(build_inputs(ids[:, :-1]), ids[:, 1:], sample_weight=sample_weight, **options)
    lm.preprocessor = preprocessor
    engine, tokens, decode_counts = kn.Engine(lm), [], []
    for index in range(4):
        prompts = [ids[index, : 5 + index].tolist(), ids[index + 4, : 9 - index].tolist()]
        settings = {"temperature": 0.5 + 0.1 * index, "top_p": 0.9, "seed": index}
        tokens += engine.generate(prompts, 12, stop_token_ids=None, **settings)
        decode_counts.append(get_xla_counts())
    weights = lm.get_weights()
    with contextlib.suppress(FloatingPointError):
        lm.preprocessor, sample_weight = None, np.full((4, 32), 1e30, "float32")
        lm.fit(build_inputs(ids[:4, :-1]), ids[:4, 1:], sample_weight=sample_weight, verbose=0)
    return {
        "skips_overflow": all(map(np.array_equal, weights, lm.get_weights())),
        "losses": recorder.values,
        "tokens": tokens,
        "train_counts": np.diff(recorder.counts, axis=0).tolist(),
        "decode_counts": np.diff(decode_counts, axis=0).tolist(),
    }


if __name__ == "__main__":
    print(json.dumps(run_workload()))
