"""The training step, shared by both backends."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from keras_nanochat import backends
from keras_nanochat.backends import Tensor
from keras_nanochat.backends.common import CallRegion, call_directly
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.data.dataset import TrainingBatch
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.model.decoder import NanochatDecoder
from keras_nanochat.model.extensions.low_precision import select_linear
from keras_nanochat.model.ops import cast_to_float32
from keras_nanochat.model.padding import compute_padding_permutation, reorder_ids
from keras_nanochat.trainer.losses import compute_fused_cross_entropy
from keras_nanochat.trainer.objective import MicroBatch, Objective

MAX_GRADIENT_SUM = 1e19  # optimizers square gradients, and float32 overflows at 3e38


class StepResult(NamedTuple):
    """The results of a batch's forward and backward passes."""

    loss: Tensor
    batch_weight: Tensor  # in the mean over batches: by default, the number of unmasked tokens
    gradients: list[Tensor]
    metric_inputs: tuple[Tensor, Tensor, Tensor] | None  # targets, logits and sample weights


def _call_layer(
    plan: ExecutionPlan,
    call_region: CallRegion,
    penalties: list[Tensor],
    layer: keras.Layer,
    *inputs: Tensor,
    **options: object,
) -> Tensor:
    """Calls `layer` as a pure function of its weights, which can be compiled and checkpointed.

    Appends to `penalties` what the layer passes to `add_loss`.
    """
    variables = layer.weights

    def apply_layer(values: list[Tensor], *inputs: Tensor) -> Tensor:
        with keras.StatelessScope(collect_losses=True) as scope:
            for update in zip(variables, values, strict=True):
                scope.add_update(update)
            outputs = layer(*inputs, **options)
        return {"outputs": outputs, "losses": scope.losses} if scope.losses else outputs

    region: Callable[..., Tensor] = functools.partial(
        call_region, (layer.name, plan.matmul_dtype), apply_layer
    )
    if plan.recompute and isinstance(layer, NanochatDecoder):
        region = backends.gradients.checkpoint_activations(region)
    result = region([variable.value for variable in variables], *inputs)
    if not isinstance(result, dict):
        return result
    penalties += result["losses"]
    return result["outputs"]


def _select_sparse_tables(backbone: NanochatBackbone) -> list[keras.layers.Embedding]:
    """Returns the float tables whose gradients come only from their lookups."""
    is_tied = backbone.architecture.tie_embeddings
    return [
        table
        for table in backbone.embedding_tables[int(is_tied) :]
        if not (table.lora_enabled or table.quantization_mode or table.embeddings.regularizer)
    ]


def _gather_dense_embeddings(table: keras.layers.Embedding, ids: Tensor, dtype: str) -> Tensor:
    """Looks up `ids` inside the differentiated function. Gradients are summed in float32."""
    if table.lora_enabled or table.quantization_mode:
        return ops.cast(table(ids), dtype)
    return ops.cast(cast_to_float32(table.embeddings.value)[ids], dtype)


def _compute_logits(backbone: NanochatBackbone, hidden: Tensor, kernel: Tensor) -> Tensor:
    return backbone.exit.cap_logits(backends.matmul.compute_linear(hidden, kernel))


def compute_step_result(
    backbone: NanochatBackbone,
    batch: TrainingBatch,
    plan: ExecutionPlan,
    trainable: list[keras.Variable],
    call_region: CallRegion = call_directly,
    objective: Objective | None = None,
    needs_logits: bool = False,
) -> StepResult:
    """Computes the loss of `batch` and the gradients of `trainable`, over micro-batches.

    Without `objective`, the loss is the cross-entropy alone, without regularizers or `add_loss`.
    If the inputs have a "loss_scale", the backward pass runs at that scale.
    """
    has_penalties, objective = objective is not None, objective or Objective()
    inputs, targets, sample_weights = batch
    order = compute_padding_permutation(inputs["padding_mask"])
    token_ids = reorder_ids(inputs["token_ids"], inputs["padding_mask"], order)
    targets, sample_weights = (
        ops.take_along_axis(x, order, axis=1) for x in (targets, sample_weights)
    )
    weights, batch_weight = objective.normalize_weights(targets, sample_weights)
    # A penalty is averaged over the micro-batches, by each sequence's fraction of the targets.
    target_counts = ops.sum(cast_to_float32(weights != 0), axis=1)
    fractions = target_counts / ops.maximum(ops.sum(target_counts), 1.0)
    arrays = [token_ids, targets, weights, fractions]
    if (loss_scale := inputs.get("loss_scale")) is not None:
        arrays.append(ops.broadcast_to(loss_scale, fractions.shape))
    sparse_tables = _select_sparse_tables(backbone)
    regularized_weights = [w for w in backbone.trainable_weights if w.regularizer]
    block_size = plan.attention_block_size
    attend = functools.partial(backends.attention.compute_attention, block_size=block_size)

    def compute_micro_batch_loss(
        embeddings: list[Tensor],
        ids: Tensor,
        targets: Tensor,
        weights: Tensor,
        fractions: Tensor,
        scales: Tensor = None,
    ) -> Tensor:
        gathered = iter(embeddings)
        embeddings = [
            next(gathered) if t in sparse_tables else _gather_dense_embeddings(t, ids, plan.dtype)
            for t in backbone.embedding_tables
        ]
        penalties = [w.regularizer(cast_to_float32(w.value)) for w in regularized_weights]
        hidden = backbone.compute_hidden_states(
            embeddings,
            linear=select_linear(plan.matmul_dtype),
            attend=attend,
            call_layer=functools.partial(_call_layer, plan, call_region, penalties),
            token_ids=ids,
        )

        def compute_cross_entropy(
            hidden: Tensor, kernel: Tensor, weights: Tensor = weights
        ) -> Tensor:
            options = backbone.architecture, plan, bool(trainable), call_region
            if scales is None:
                return compute_fused_cross_entropy(hidden, kernel, targets, weights, *options)
            # The fused loss computes its gradients in the forward pass, which needs the scale too.
            weights = weights * scales[0]
            return (
                compute_fused_cross_entropy(hidden, kernel, targets, weights, *options) / scales[0]
            )

        compute_logits = functools.partial(_compute_logits, backbone)
        micro_batch = MicroBatch(ids, targets, weights, compute_logits, compute_cross_entropy)
        kernel = backbone.exit.get_head_kernel(hidden)
        loss = cast_to_float32(objective.token_loss.compute_loss(hidden, kernel, micro_batch))
        if shape := tuple(loss.shape):
            raise ValueError(f"`compute_loss` must return a scalar, and returned shape {shape}.")
        if objective.loss_weight != 1:
            loss = loss * objective.loss_weight
        if has_penalties and penalties:
            loss = loss + ops.sum(fractions) * sum(ops.sum(cast_to_float32(x)) for x in penalties)
        loss = loss if scales is None else loss * scales[0]
        return (loss, hidden) if needs_logits else loss

    loss, gradients = backends.gradients.accumulate_gradients(
        compute_micro_batch_loss,
        arrays,
        weights=backbone.weights,
        embedding_tables=[table.embeddings for table in sparse_tables],
        trainable=trainable,
        plan=plan,
        call_region=call_region,
        has_outputs=needs_logits,
    )
    metric_inputs = None
    if needs_logits:
        loss, hidden = loss
        logits = _compute_logits(backbone, hidden, backbone.exit.get_head_kernel(hidden))
        sample_weights = ops.where(weights != 0, sample_weights, 0.0)
        metric_inputs = targets, ops.stop_gradient(logits), sample_weights
    if loss_scale is not None:
        loss = loss / loss_scale
        for index in range(len(gradients)):  # A new list would hold two copies of the gradients.
            gradients[index] = gradients[index] / loss_scale
    return StepResult(loss, batch_weight, gradients, metric_inputs)


def compute_loss_and_gradients(
    backbone: NanochatBackbone,
    batch: TrainingBatch,
    plan: ExecutionPlan,
    trainable: list[keras.Variable],
    call_region: CallRegion = call_directly,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the mean cross-entropy of unmasked tokens, their count, and the gradients."""
    return compute_step_result(backbone, batch, plan, trainable, call_region)[:3]


def run_train_step(
    backbone: NanochatBackbone,
    optimizer: keras.Optimizer,
    batch: TrainingBatch,
    plan: ExecutionPlan,
    call_region: CallRegion,
    objective: Objective,
    needs_logits: bool,
) -> tuple[StepResult, Tensor]:
    """Trains on `batch`. Returns its result, and whether the loss and all gradients were finite.

    If they were not, no variable changes.
    """
    trainable = backbone.trainable_weights
    result = compute_step_result(
        backbone, batch, plan, trainable, call_region, objective, needs_logits
    )
    gradients = result.gradients
    # XLA would copy a sum of these into each weight's update, making compile time quadratic.
    l1_norms = ops.stack([ops.sum(ops.abs(value)) for value in (result.loss, *gradients)])
    is_finite = ops.all(l1_norms < MAX_GRADIENT_SUM / l1_norms.shape[0])
    if optimizer.loss_scale_factor:
        gradients = [optimizer.scale_loss(gradient) for gradient in gradients]
    backends.train_step.apply_gradients_if(is_finite, optimizer, gradients, trainable, call_region)
    return result, is_finite
