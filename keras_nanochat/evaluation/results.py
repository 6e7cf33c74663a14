"""Evaluation results: a score with its sample size and standard error."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# The keys are `score`, `standard_error`, `examples` and `partial` (only a subset was evaluated).
# An accuracy also has `baseline` and `centered`, which is 0 at the baseline and 1 at 100%.
type EvaluationResult = dict[str, Any]


def compute_accuracy(
    outcomes: Sequence[bool], baseline: float = 0.0, partial: bool = False
) -> EvaluationResult:
    """Returns the fraction of True `outcomes`. `baseline` is the accuracy of random guessing."""
    accuracy = float(np.mean(outcomes))
    return {
        "score": accuracy,
        "standard_error": math.sqrt(accuracy * (1 - accuracy) / len(outcomes)),
        "examples": len(outcomes),
        "partial": partial,
        "baseline": baseline,
        "centered": (accuracy - baseline) / (1 - baseline),
    }


def compute_centered_mean(results: Sequence[EvaluationResult], task_count: int) -> EvaluationResult:
    """Returns the mean centered accuracy. The complete benchmark has `task_count` tasks."""
    errors = [result["standard_error"] / (1 - result["baseline"]) for result in results]
    return {
        "score": float(np.mean([result["centered"] for result in results])),
        "standard_error": math.hypot(*errors) / len(results),
        "examples": sum(result["examples"] for result in results),
        "partial": len(results) < task_count or any(result["partial"] for result in results),
        "tasks": f"{len(results)} of {task_count}",
    }


def format_result(result: EvaluationResult) -> str:
    """Formats `result` as one line."""
    text, notes = f"{result['score']:.4f}", [f"n = {result['examples']:,}"]
    if result["standard_error"] is not None:
        text += f" ± {result['standard_error']:.4f}"
    if "tasks" in result:
        notes.append(f"{result['tasks']} tasks")
    if result["partial"]:
        notes.append("partial")
    return f"{text} ({', '.join(notes)})"
