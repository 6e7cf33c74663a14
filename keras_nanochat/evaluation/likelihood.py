"""Log-likelihoods of continuations, and bits per byte, which compares across tokenizers."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras_hub.models import CausalLM

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.data.dataset import TrainingBatch, pad_batch
from keras_nanochat.data.input_adapters import InputAdapter
from keras_nanochat.evaluation.results import EvaluationResult
from keras_nanochat.generation import sampling
from keras_nanochat.generation.model_runner import SHORT_CHUNK_SIZE, ModelRunner, get_model_runner
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE
from keras_nanochat.trainer.fit import build_dataset
from keras_nanochat.trainer.step import compute_loss_and_gradients
from keras_nanochat.utils.integers import round_up, round_up_to_bucket

REPLICA_BATCH_SIZE = 8  # prefix groups per replica in one batch
SCORING_CHUNK_SIZE = 64  # positions per call of the output head
FULL_LOGITS_BATCH_TOKENS = 1024  # tokens per batch, which bounds the size of the logits
EMPTY_BRANCH: tuple[tuple[int, ...], list[int]] = ((), [])


class ScoringRequest(NamedTuple):
    """A sequence of token ids, of which `ids[start:]` are scored."""

    ids: list[int]
    start: int


class ScoringResult(NamedTuple):
    """The mean loss of the scored tokens, and whether every one of them was the argmax."""

    loss: float
    greedy: bool


class PrefixGroup(NamedTuple):
    """A prefix that is prefilled once, and its branches, longest first.

    A branch is a tuple of input ids after the prefix, with the indices of the requests that use it.
    """

    prefix: list[int]
    branches: list[tuple[tuple[int, ...], list[int]]]


def get_common_prefix_length(sequences: Sequence[list[int]]) -> int:
    """Returns the length of the longest prefix that all `sequences` share."""
    low, high = min(sequences), max(sequences)
    return next((i for i, (a, b) in enumerate(zip(low, high, strict=False)) if a != b), len(low))


def score_continuations(
    lm: CausalLM, examples: Sequence[Sequence[ScoringRequest]], dtype: str | None = None
) -> list[list[ScoringResult]]:
    """Returns a result for each request of each example."""
    requests, counter = list(itertools.chain(*examples)), itertools.count()
    example_indices = [[next(counter) for _ in example] for example in examples]
    if isinstance(lm, NanochatCausalLM):
        runner, results = get_model_runner(lm, dtype), {}
        groups = [group for x in example_indices for group in _group_by_prefix(requests, x)]
        groups.sort(key=lambda group: len(group.prefix))
        batch_size = REPLICA_BATCH_SIZE * backends.sharding.get_replica_count()
        for batch in itertools.batched(groups, batch_size):
            results.update(_score_with_cache(runner, requests, batch, batch_size))
    else:
        results = _score_with_full_logits(lm, requests)
    return [[results[index] for index in indices] for indices in example_indices]


def _group_by_prefix(requests: list[ScoringRequest], indices: list[int]) -> list[PrefixGroup]:
    prefix_length = get_common_prefix_length([requests[index].ids for index in indices])
    prefix_length = min(prefix_length, *(requests[index].start - 1 for index in indices))
    branches: dict[tuple[int, ...], list[int]] = {}
    for index in indices:
        branches.setdefault(tuple(requests[index].ids[prefix_length:-1]), []).append(index)
    # A longer branch would overwrite ring buffer entries that the next branch needs.
    if len(branches) > 1 and max(map(len, branches)) > PREFILL_CHUNK_SIZE - SHORT_CHUNK_SIZE:
        return [group for index in indices for group in _group_by_prefix(requests, [index])]
    longest_first = sorted(branches.items(), key=lambda branch: -len(branch[0]))
    return [PrefixGroup(requests[indices[0]].ids[:prefix_length], longest_first)]


def _score_with_cache(
    runner: ModelRunner,
    requests: list[ScoringRequest],
    groups: Sequence[PrefixGroup],
    batch_size: int,
) -> dict[int, ScoringResult]:
    weights, prefixes = runner.get_packed_weights(), [group.prefix for group in groups]
    starts = list(map(len, prefixes))
    max_length = max(starts) + max(len(group.branches[0][0]) for group in groups)
    capacity = round_up_to_bucket(max_length + PREFILL_CHUNK_SIZE, 2 * PREFILL_CHUNK_SIZE)
    cache = runner.allocate_cache(batch_size, capacity)
    cache = runner.prefill(weights, cache, prefixes)
    states, targets = [], {}
    for branches in itertools.zip_longest(*(x.branches for x in groups), fillvalue=EMPTY_BRANCH):
        hidden, cache = runner.extend_sequences(weights, cache, [x for x, _ in branches], starts)
        for slot, (input_ids, indices) in enumerate(branches):
            for index in indices:
                ids, start = requests[index]
                states.append(hidden[slot, start - 1 - starts[slot] : len(input_ids)])
                targets[index] = ids[start:]
    ends = np.cumsum([len(ids) for ids in targets.values()])
    padding = (0, -ends[-1] % SCORING_CHUNK_SIZE)
    flat_states = np.pad(np.concatenate(states), [padding, (0, 0)])
    flat_targets = np.pad(np.concatenate([*targets.values()]), padding).astype("int32")
    chunks = (slice(i, i + SCORING_CHUNK_SIZE) for i in range(0, ends[-1], SCORING_CHUNK_SIZE))
    scores = [runner.score_targets(weights, flat_states[x], flat_targets[x]) for x in chunks]
    losses, greedy = (
        np.split(np.concatenate([keras.ops.convert_to_numpy(x) for x in arrays]), ends)
        for arrays in zip(*scores, strict=True)
    )
    return {index: _build_result(losses[i], greedy[i]) for i, index in enumerate(targets)}


def _build_result(losses: np.ndarray, greedy: np.ndarray) -> ScoringResult:
    if not np.isfinite(losses).all():
        raise FloatingPointError("The model's logits are not finite. Load an earlier checkpoint.")
    return ScoringResult(float(losses.mean()), bool(greedy.all()))


def _score_with_full_logits(
    lm: CausalLM, requests: list[ScoringRequest]
) -> dict[int, ScoringResult]:
    """Sequences longer than the model's context length are truncated on the left."""
    context_length = getattr(lm.backbone, "max_sequence_length", None) or 2**20

    def score_tokens(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        logits = keras.ops.cast(lm({"token_ids": ids, "padding_mask": mask}), "float32")
        targets = keras.ops.reshape(keras.ops.roll(ids, -1, axis=1), [-1])
        return sampling.score_targets(keras.ops.reshape(logits, (-1, logits.shape[-1])), targets)

    compiled, results = backends.train_step.compile_stateless(score_tokens, lm.variables), {}
    pending = sorted(range(len(requests)), key=lambda index: -len(requests[index].ids))
    while pending:
        sequence_length = min(round_up_to_bucket(len(requests[pending[0]].ids), 32), context_length)
        batch_size = max(1, FULL_LOGITS_BATCH_TOKENS // sequence_length)
        ids, mask = (np.zeros((batch_size, sequence_length), dtype) for dtype in ("int32", "bool"))
        batch, pending = pending[:batch_size], pending[batch_size:]
        for slot, sequence in enumerate(requests[index].ids[-sequence_length:] for index in batch):
            ids[slot, : len(sequence)], mask[slot, : len(sequence)] = sequence, True
        scores = [keras.ops.convert_to_numpy(x).reshape(ids.shape) for x in compiled(ids, mask)]
        for slot, index in enumerate(batch):
            end = mask[slot].sum() - 1
            start = max(0, end - len(requests[index].ids) + requests[index].start)
            results[index] = _build_result(*(x[slot, start:end] for x in scores))
    return results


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
