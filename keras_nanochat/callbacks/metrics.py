"""Callbacks that add metrics to each step's record and write it to a file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_nanochat.trainer.dispatcher import UpdateCallback

NON_SCALAR_FIELDS = ("samples", "scores")  # the fields of a record that are not numbers
METRIC_TITLES = {
    "val_bpb": "validation bits per byte",
    "val_reward": "validation reward",
    "pass@1": "pass@1",
    "core": "CORE",
    "core_partial": "CORE (partial)",
    "chatcore": "ChatCORE",
    "chatcore_partial": "ChatCORE (partial)",
}


class MetricsCallback(UpdateCallback):
    """Calls `compute_metrics` on each step's record, and adds any metrics that it returns."""

    def __init__(self, compute_metrics: Callable[[dict[str, Any]], dict[str, Any] | None]) -> None:
        super().__init__()
        self.compute_metrics = compute_metrics

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        record.update(self.compute_metrics(record) or {})


class MetricsLogger(UpdateCallback):
    """Writes each step's record to `path` as one line of JSON."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def on_update(self, record: dict[str, Any], paused: bool) -> None:
        with self.path.open("w" if record["step"] == 1 else "a") as file:
            file.write(json.dumps(record) + "\n")
