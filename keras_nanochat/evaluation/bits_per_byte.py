"""Bits per byte: a loss that is comparable across tokenizers."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_nanochat import backends
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.data.dataset import TrainingBatch, pad_batch
from keras_nanochat.data.input_adapters import InputAdapter
from keras_nanochat.evaluation.results import EvaluationResult
from keras_nanochat.trainer.fit import build_dataset
from keras_nanochat.trainer.step import compute_loss_and_gradients
from keras_nanochat.utils.integers import round_up


def make_bpb_evaluator(
    lm: NanochatCausalLM, training: bool = False
) -> Callable[[Iterable[TrainingBatch]], EvaluationResult]:
    """Returns a function from batches to bits per byte. It compiles once and may run during `fit`.

    If `training` is True, it computes in the training dtype instead of the model's dtype.
    """
    token_bytes = lm.tokenizer.get_token_byte_counts()

    def compute_loss_sum(batch: TrainingBatch) -> backends.Tensor:
        plan = lm.get_execution_plan(batch[1].shape, training=False)
        if training:
            plan = plan._replace(dtype=lm.planner.select_dtype()[0])
        loss, token_count, _ = compute_loss_and_gradients(lm.backbone, batch, plan, [])
        return loss * token_count

    compiled = backends.train_step.compile_stateless(compute_loss_sum, lm.backbone.weights)

    def evaluate_bpb(batches: Iterable[TrainingBatch]) -> EvaluationResult:
        losses, byte_counts, token_count = [], [], 0
        for inputs, targets, sample_weights in batches:
            # Special tokens have no bytes, so they are excluded from both the loss and the bytes.
            target_bytes = np.where(sample_weights != 0, token_bytes[targets], 0)
            batch = inputs, targets, (target_bytes > 0).astype("float32")
            batch_size = round_up(len(targets), backends.sharding.get_replica_count())
            losses.append(compiled(pad_batch(batch, batch_size)))
            byte_counts.append(int(target_bytes.sum()))
            token_count += int(np.count_nonzero(target_bytes))
        if not token_count:
            raise ValueError("Bits per byte needs some text: every target is masked or special.")
        bits = np.array([float(loss) for loss in losses]) / math.log(2)
        bpb, error = float(bits.sum() / sum(byte_counts)), None
        if len(bits) > 1:  # The standard error of a ratio of sums, with each batch as one sample.
            residual_stddev = np.std(bits - bpb * np.array(byte_counts), ddof=1)
            error = float(residual_stddev * math.sqrt(len(bits)) / sum(byte_counts))
        return {"score": bpb, "standard_error": error, "examples": token_count, "partial": False}

    return evaluate_bpb


def bits_per_byte(
    lm: NanochatCausalLM, data: Any, batch_size: int | None = None, steps: int | None = None
) -> float:
    """Computes the model's cross-entropy loss in bits per byte of text.

    Args:
        lm: The model, which must have a tokenizer.
        data: Any input that `lm.evaluate` accepts.
        batch_size: The number of sequences per batch, as in `lm.evaluate`.
        steps: The number of batches to evaluate. Defaults to all.

    Returns:
        The total loss in bits, divided by the number of bytes in the targets.

    Example:
    ```python
    print(kn.bits_per_byte(kn.from_preset(), ["Tom saw a ball.", "Mia found a cat."]))
    ```
    """
    dataset = build_dataset(InputAdapter(lm, batch_size, steps), data)
    batches = itertools.islice(dataset.iterate_batches(), dataset.steps_per_epoch)
    return make_bpb_evaluator(lm)(batches)["score"]
