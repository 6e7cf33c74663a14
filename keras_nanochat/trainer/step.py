"""The training step, shared by both backends. Read `train_batch`, then `compute_gradients`."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, keras_compat
from keras_nanochat.backends.common import CallRegion, Variables, call_directly
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.data.dataset import TrainingBatch
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.model.decoder import NanochatDecoder
from keras_nanochat.model.extensions.low_precision import select_linear
from keras_nanochat.model.ops import cast_to_float32, compute_padding_permutation, reorder_ids
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.trainer.losses import compute_fused_cross_entropy
from keras_nanochat.trainer.objective import (
    LossFunction,
    MicroBatch,
    Objective,
    add_penalties,
    scale_loss,
)
from keras_nanochat.trainer.state import TrainableModel

MAX_GRADIENT_SUM = 1e19  # optimizers square gradients, and float32 overflows at 3e38

type Logs = dict[str, Tensor]


class TokenBatch(NamedTuple):
    """The `[B, T]` arrays of a complete batch, with any padding at the end of each sequence."""

    token_ids: Tensor
    targets: Tensor
    weights: Tensor  # `sample_weights`, normalized so that a weighted sum is the batch's loss
    sample_weights: Tensor
    seeds: Tensor  # `[B]`: a different number for each sequence of a run
    batch_weight: Tensor  # in the mean over batches: by default, the number of unmasked tokens


def train_batch(lm: TrainableModel, batch: TrainingBatch) -> Logs:
    """Runs one training step. If the loss or a gradient is not finite, no weight changes."""
    backbone, optimizer, objective = lm.backbone, lm.optimizer, lm.trainer_state.objective
    plan, trainable = lm.get_execution_plan(batch[1].shape), backbone.trainable_weights
    call_region = lm.trainer_state.call_region if plan.compile_regions else call_directly
    tokens = _prepare_tokens(batch, objective, optimizer.iterations)
    state = [*keras_compat.get_state_weights(backbone), *backbone.metrics_variables]
    initial_state = [ops.copy(variable.value) for variable in state]

    compute_loss = add_penalties(objective.compute_loss, backbone, tokens.weights)
    if (scale := batch[0].get("loss_scale")) is not None:  # in float16
        compute_loss = scale_loss(compute_loss, scale)
    needs_hidden = keras_compat.has_compiled_metrics(lm)
    loss, gradients, hidden = compute_gradients(
        backbone, tokens, plan, trainable, compute_loss, call_region, needs_hidden, state
    )
    if scale is not None:
        loss = loss / scale
        for index in range(len(gradients)):  # A new list would hold two copies of the gradients.
            gradients[index] = gradients[index] / scale

    is_finite = are_finite(loss, *gradients)
    for variable, initial_value in zip(state, initial_state, strict=True):
        variable.assign(ops.where(is_finite, variable.value, initial_value))
    logs = _build_train_logs(lm, tokens, loss, hidden, is_finite, is_scaled=scale is not None)
    if optimizer.loss_scale_factor:  # The optimizer divides by this factor.
        gradients = [optimizer.scale_loss(gradient) for gradient in gradients]
    backends.train_step.apply_gradients_if(is_finite, optimizer, gradients, trainable, call_region)
    return logs


def compute_gradients(
    backbone: NanochatBackbone,
    tokens: TokenBatch,
    plan: ExecutionPlan,
    trainable: list[keras.Variable],
    compute_loss: LossFunction,
    call_region: CallRegion = call_directly,
    needs_hidden: bool = False,
    state: Variables = (),
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Returns the loss, the gradients of `trainable`, and the hidden states if `needs_hidden`.

    Layers may update the `state` variables. Their updates of other variables are discarded.
    """
    hooks = _select_hooks(plan, call_region, training=bool(trainable))
    seed_generators = keras_compat.get_seed_generators(backbone)
    fused_options = backbone.architecture, plan, bool(trainable), call_region

    def compute_micro_batch_loss(
        embeddings: list[Tensor], token_ids: Tensor, targets: Tensor, weights: Tensor, seeds: Tensor
    ) -> Tensor:
        def compute_cross_entropy(hidden: Tensor, kernel: Tensor, weights: Tensor = weights) -> Any:
            return compute_fused_cross_entropy(hidden, kernel, targets, weights, *fused_options)

        keras_compat.clear_added_losses(backbone)
        keras_compat.reseed_generators(seed_generators, seeds[0])
        embeddings = _add_dense_embeddings(backbone, embeddings, token_ids, plan.dtype)
        hidden = backbone.compute_hidden_states(embeddings, token_ids=token_ids, **hooks)
        compute_logits = functools.partial(_compute_logits, backbone)
        batch = MicroBatch(token_ids, targets, weights, compute_logits, compute_cross_entropy)
        loss = compute_loss(hidden, backbone.exit.get_head_kernel(hidden), batch)
        return (loss, hidden) if needs_hidden else loss

    result, gradients = backends.gradients.accumulate_gradients(
        compute_micro_batch_loss,
        [tokens.token_ids, tokens.targets, tokens.weights, tokens.seeds],
        weights=backbone.weights,
        embedding_tables=[table.embeddings for table in _select_sparse_tables(backbone)],
        trainable=trainable,
        plan=plan,
        call_region=call_region,
        has_outputs=needs_hidden,
        state=state,
    )
    loss, hidden = result if needs_hidden else (result, None)
    return loss, gradients, hidden


def evaluate_batch(lm: TrainableModel, batch: TrainingBatch) -> Logs:
    """Computes the loss of one batch, and updates the metrics."""
    plan = lm.get_execution_plan(batch[1].shape, training=False)
    objective, needs_hidden = lm.trainer_state.objective, keras_compat.has_compiled_metrics(lm)
    tokens = _prepare_tokens(batch, objective)
    compute_loss = add_penalties(objective.compute_loss, lm.backbone, tokens.weights)
    state = lm.backbone.metrics_variables
    loss, _, hidden = compute_gradients(
        lm.backbone, tokens, plan, [], compute_loss, call_directly, needs_hidden, state
    )
    return _update_metrics(lm, tokens, loss, hidden)


def compute_loss_and_gradients(
    backbone: NanochatBackbone,
    batch: TrainingBatch,
    plan: ExecutionPlan,
    trainable: list[keras.Variable],
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the mean cross-entropy of unmasked tokens, their count, and the gradients."""
    objective = Objective()
    tokens = _prepare_tokens(batch, objective)
    results = compute_gradients(backbone, tokens, plan, trainable, objective.compute_loss)
    return results[0], tokens.batch_weight, results[1]


def _prepare_tokens(batch: TrainingBatch, objective: Objective, step: Tensor = 0) -> TokenBatch:
    inputs, *labels = batch
    order = compute_padding_permutation(inputs["padding_mask"])
    token_ids = reorder_ids(inputs["token_ids"], inputs["padding_mask"], order)
    targets, sample_weights = (ops.take_along_axis(x, order, axis=1) for x in labels)
    weights, batch_weight = objective.normalize_weights(targets, sample_weights)
    # Random layers are seeded from the step, so a resumed run needs no stored random state.
    seeds = ops.cast(step, "int32") * len(targets) + ops.arange(len(targets), dtype="int32")
    return TokenBatch(token_ids, targets, weights, sample_weights, seeds, batch_weight)


def are_finite(*values: Tensor) -> Tensor:
    """Returns whether `values` are finite, and small enough for an optimizer to square."""
    # XLA would copy a sum of the norms into each weight's update, making compile time quadratic.
    l1_norms = ops.stack([ops.sum(ops.abs(value)) for value in values])
    return ops.all(l1_norms < MAX_GRADIENT_SUM / len(values))


def _select_sparse_tables(backbone: NanochatBackbone) -> list[keras.layers.Embedding]:
    """Returns the float tables whose gradients come only from their lookups."""
    is_tied = backbone.architecture.tie_embeddings
    return [
        table
        for table in (backbone.value_embeddings if is_tied else backbone.embedding_tables)
        if not (table.lora_enabled or table.quantization_mode or table.embeddings.regularizer)
    ]


def _add_dense_embeddings(
    backbone: NanochatBackbone, sparse_embeddings: list[Tensor], token_ids: Tensor, dtype: str
) -> list[Tensor]:
    """Returns the embeddings of every table, given those of `_select_sparse_tables`."""
    sparse_tables, embeddings = _select_sparse_tables(backbone), []
    for table in backbone.embedding_tables:
        if table in sparse_tables:
            embeddings.append(sparse_embeddings[sparse_tables.index(table)])
        elif table.lora_enabled or table.quantization_mode:
            embeddings.append(ops.cast(table(token_ids), dtype))
        else:  # The cast makes the backward pass sum the rows' gradients in float32.
            embeddings.append(ops.cast(cast_to_float32(table.embeddings.value)[token_ids], dtype))
    return embeddings


def _select_hooks(plan: ExecutionPlan, call_region: CallRegion, training: bool) -> dict[str, Any]:
    """Returns the arguments of `compute_hidden_states` that implement `plan`."""
    block_size = plan.attention_block_size
    has_regions = plan.recompute or call_region is not call_directly
    call = functools.partial(_call_as_region, plan, call_region) if has_regions else operator.call
    return {
        "linear": select_linear(plan.matmul_dtype),
        "attend": functools.partial(backends.attention.compute_attention, block_size=block_size),
        "call_layer": functools.partial(call, training=training),
    }


def _call_as_region(
    plan: ExecutionPlan, call_region: CallRegion, layer: keras.Layer, *inputs: Any, **options: Any
) -> Tensor:
    """Calls `layer` as a pure function of its weights, which can be compiled and checkpointed."""
    variables = [*layer.variables, *layer.metrics_variables]
    if keras_compat.get_seed_generators(layer):  # torch cannot compile Keras's seeded operations.
        call_region = call_directly

    def apply_layer(values: list[Tensor], *inputs: Tensor) -> Tensor:
        with keras.StatelessScope(collect_losses=True) as scope:
            for update in zip(variables, values, strict=True):
                scope.add_update(update)
            outputs = layer(*inputs, **options)
        new_values = map(scope.get_current_value, variables)
        updates = {index: x for index, x in enumerate(new_values) if x is not values[index]}
        return (outputs, scope.losses, updates) if scope.losses or updates else outputs

    region: Callable = functools.partial(call_region, (layer.name, plan.matmul_dtype), apply_layer)
    if plan.recompute and isinstance(layer, NanochatDecoder):
        region = backends.gradients.checkpoint_activations(region)
    result = region([variable.value for variable in variables], *inputs)
    outputs, losses, updates = result if isinstance(result, tuple) else (result, [], {})
    layer.add_loss(losses)
    for index, value in updates.items():
        variables[index].assign(value)
    return outputs


def _compute_logits(backbone: NanochatBackbone, hidden: Tensor, kernel: Tensor) -> Tensor:
    return backbone.exit.cap_logits(backends.matmul.compute_linear(hidden, kernel))


def get_learning_rate(optimizer: keras.Optimizer) -> Tensor:
    """Returns the next step's learning rate: with `MuonAdamW`, Muon's scheduled rate."""
    if isinstance(optimizer, MuonAdamW):
        return optimizer.compute_matrix_learning_rate()
    return ops.multiply(optimizer.learning_rate, 1.0)  # a copy, which the update does not change


def _build_train_logs(
    lm: TrainableModel,
    tokens: TokenBatch,
    loss: Tensor,
    hidden: Tensor,
    is_finite: Tensor,
    is_scaled: bool,
) -> Logs:
    """Updates the metrics, and adds the learning rate. A skipped step logs a loss of NaN."""
    learning_rate = get_learning_rate(lm.optimizer)
    logs = {"learning_rate": learning_rate, "loss": ops.where(is_finite, loss, float("nan"))}
    if not is_scaled:
        return _update_metrics(lm, tokens, logs["loss"], hidden) | logs
    # An attempt that overflows is repeated, so metrics must not count it.
    logs["overflow"] = ops.logical_and(ops.isfinite(loss), ops.logical_not(is_finite))
    return _update_metrics(lm, tokens, loss, hidden, ops.where(logs["overflow"], 0.0, 1.0)) | logs


def _update_metrics(
    lm: TrainableModel, tokens: TokenBatch, loss: Tensor, hidden: Tensor, weight: Tensor = 1.0
) -> Logs:
    """A batch logs its own loss. An epoch logs the mean over all its tokens."""
    lm.metrics[0].update_state(loss, sample_weight=tokens.batch_weight * weight)
    if hidden is not None:
        logits = _compute_logits(lm.backbone, hidden, lm.backbone.exit.get_head_kernel(hidden))
        weights = ops.where(tokens.weights != 0, tokens.sample_weights * weight, 0.0)
        keras_compat.update_compiled_metrics(lm, tokens.targets, ops.stop_gradient(logits), weights)
    return lm.get_metrics_result() | {"loss": loss}
