"""The loss that `compile` selects: the fused cross-entropy, a Keras loss or a `TokenLoss`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from keras_nanochat.backends import Tensor, keras_compat
from keras_nanochat.model.ops import cast_to_float32

JSON_SCALAR_TYPES = (bool, int, float, str, type(None))

type LossFunction = Callable[[Tensor, Tensor, MicroBatch], Tensor]  # as `TokenLoss.compute_loss`


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """The `[B, T]` arrays of one micro-batch, with any padding at the end of each sequence.

    Attributes:
        token_ids: The input ids.
        targets: The target ids, which are 0 where the weight is 0.
        weights: The sample weights, divided by the number of target tokens in the complete batch.
        compute_logits: Maps `(hidden_states, head_kernel)` to soft-capped float32 logits.
        compute_cross_entropy: Maps `(hidden_states, head_kernel)` to the default loss, without
            storing the logits. An optional third argument replaces `weights`, as a constant.
    """

    token_ids: Tensor
    targets: Tensor
    weights: Tensor
    compute_logits: Callable[[Tensor, Tensor], Tensor]
    compute_cross_entropy: Callable[..., Tensor]


class TokenLoss:
    """Base class of losses that are computed from the final hidden states.

    Example:
    ```python
    from keras import ops


    class ZLoss(kn.TokenLoss):
        def compute_loss(self, hidden_states, head_kernel, batch):
            normalizers = ops.logsumexp(batch.compute_logits(hidden_states, head_kernel), axis=-1)
            penalty = ops.sum(batch.weights * normalizers**2)
            return batch.compute_cross_entropy(hidden_states, head_kernel) + 1e-4 * penalty


    kn.from_preset().compile(loss=ZLoss())
    ```
    """

    def compute_loss(self, hidden_states: Tensor, head_kernel: Tensor, batch: MicroBatch) -> Tensor:
        """Computes one micro-batch's term of the loss. The terms of a step are added.

        Args:
            hidden_states: The `[B, T, C]` output of the backbone, in the compute dtype.
            head_kernel: The `[C, V]` kernel of the output head, including padding columns.
            batch: The `MicroBatch`.

        Returns:
            A scalar. A sum of per-token losses times `batch.weights` gives a mean over tokens.
        """
        return batch.compute_cross_entropy(hidden_states, head_kernel)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments. Defaults to the public scalar attributes."""
        return _select_scalars({k: x for k, x in vars(self).items() if not k.startswith("_")})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Creates the loss from the result of `get_config`."""
        return cls(**config)


class KerasLossAdapter(TokenLoss):
    """Applies a Keras loss to the logits of each micro-batch."""

    def __init__(self, loss: keras.Loss | Callable[[Tensor, Tensor], Tensor]) -> None:
        self._function = loss.call if isinstance(loss, keras.Loss) else loss

    def compute_loss(self, hidden_states: Tensor, head_kernel: Tensor, batch: MicroBatch) -> Tensor:
        logits = batch.compute_logits(hidden_states, head_kernel)
        losses = self._function(cast_to_float32(batch.targets), logits)  # Keras casts them too.
        if (shape := tuple(losses.shape)) != tuple(batch.targets.shape):
            raise ValueError(
                f"The loss must return one value per token, of shape {tuple(batch.targets.shape)}, "
                f"and returned shape {shape}. Remove its reduction, which would include padding."
            )
        return ops.sum(ops.where(batch.weights != 0, losses * batch.weights, 0.0))


class Objective:
    """The arguments `loss` and `loss_weights` of `compile`, validated.

    Attributes:
        loss: The loss as `compile` received it, or None for the default.
        token_loss: The equivalent `TokenLoss`.
        loss_weight: The multiplier of `token_loss`.
    """

    def __init__(self, loss: Any = None, loss_weights: Any = None) -> None:
        self.loss = loss = None if loss == "auto" else _get_single_value("loss", loss)
        loss_weight = _get_single_value("loss_weights", loss_weights)
        self.loss_weight = 1.0 if loss_weight is None else float(loss_weight)
        self._name, self._config = None, {}
        self.token_loss = TokenLoss()
        if isinstance(loss, TokenLoss):
            self._name, self._config, self.token_loss = type(loss).__name__, loss.get_config(), loss
        elif isinstance(loss, type):
            raise ValueError(f"loss={loss.__name__} is a class. Pass an instance of it.")
        elif loss is not None:
            self._adapt_keras_loss(keras.losses.get(loss))

    def _adapt_keras_loss(self, loss: keras.Loss | Callable[[Tensor, Tensor], Tensor]) -> None:
        self._name = getattr(loss, "__name__", type(loss).__name__)
        if isinstance(loss, keras.Loss):
            self._config = loss.get_config() | {"reduction": loss.reduction or "none"}
        if self._config.get("reduction") == "none":
            raise ValueError("The loss has reduction=None, and a step needs a scalar. Omit it.")
        is_cross_entropy = type(loss) is keras.losses.SparseCategoricalCrossentropy
        if loss is keras.losses.sparse_categorical_crossentropy or (
            is_cross_entropy and not self._config["from_logits"]
        ):
            raise ValueError(
                "The loss expects probabilities, and the model returns logits. Omit `loss`, or "
                "pass keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
            )
        if not is_cross_entropy:
            self.token_loss = KerasLossAdapter(loss)

    def compute_loss(self, hidden_states: Tensor, head_kernel: Tensor, batch: MicroBatch) -> Tensor:
        """Returns one micro-batch's term of `token_loss`, in float32 and times `loss_weight`."""
        loss = cast_to_float32(self.token_loss.compute_loss(hidden_states, head_kernel, batch))
        if shape := tuple(loss.shape):
            raise ValueError(f"`compute_loss` must return a scalar, and returned shape {shape}.")
        return loss if self.loss_weight == 1 else loss * self.loss_weight

    def normalize_weights(self, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weights that reduce a complete batch, and its weight in an epoch's mean.

        Dividing by the complete batch's count makes a step independent of the micro-batch size.
        """
        if (ignored_id := self._config.get("ignore_class")) is not None:
            weights = ops.where(targets == ignored_id, 0.0, weights)
        reduction = self._config.get("reduction")
        if reduction == "sum":  # Keras weights such batches by their number of sequences.
            return weights, ops.sum(cast_to_float32(ops.any(weights != 0, axis=1)))
        is_weighted_mean = reduction == "mean_with_sample_weight"
        divisor = ops.sum(weights if is_weighted_mean else cast_to_float32(weights != 0))
        return weights / ops.where(divisor == 0, 1.0, divisor), divisor

    def get_resume_config(self) -> dict[str, object]:
        """Returns the values that must not change when a run resumes."""
        # Keras numbers the names of losses in order of creation.
        config = {k: x for k, x in _select_scalars(self._config).items() if k != "name"}
        identity = [self._name, config, self.loss_weight]
        return {"loss identity": None if identity == [None, {}, 1.0] else identity}


def add_penalties(compute_loss: LossFunction, model: keras.Model, weights: Tensor) -> LossFunction:
    """Adds the weight regularizers of `model`, and the values that its layers pass to `add_loss`.

    Each micro-batch counts by its fraction of the targets in the complete batch's `weights`.
    """
    regularized_weights = [weight for weight in model.trainable_weights if weight.regularizer]
    target_count = ops.maximum(ops.sum(cast_to_float32(weights != 0)), 1.0)

    def compute_penalized_loss(hidden: Tensor, kernel: Tensor, batch: MicroBatch) -> Tensor:
        loss = compute_loss(hidden, kernel, batch)
        penalties = [w.regularizer(cast_to_float32(w.value)) for w in regularized_weights]
        penalties += keras_compat.get_added_losses()
        if not penalties:
            return loss
        fraction = ops.sum(cast_to_float32(batch.weights != 0)) / target_count
        return loss + fraction * sum(ops.sum(cast_to_float32(x)) for x in penalties)

    return compute_penalized_loss


def scale_loss(compute_loss: LossFunction, scale: Tensor) -> LossFunction:
    """Multiplies the loss by `scale`, so that float16 gradients do not underflow."""

    def compute_scaled_loss(hidden: Tensor, kernel: Tensor, batch: MicroBatch) -> Tensor:
        # The fused loss computes its gradients in the forward pass, which needs the scale too.
        def compute_cross_entropy(hidden: Tensor, kernel: Tensor, weights: Tensor = None) -> Tensor:
            weights = batch.weights if weights is None else weights
            return batch.compute_cross_entropy(hidden, kernel, weights * scale) / scale

        scaled_batch = dataclasses.replace(batch, compute_cross_entropy=compute_cross_entropy)
        return compute_loss(hidden, kernel, scaled_batch) * scale

    return compute_scaled_loss


def _select_scalars(config: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in config.items() if isinstance(x, JSON_SCALAR_TYPES)}


def _get_single_value(name: str, structure: Any) -> Any:
    values = keras.tree.flatten(structure)
    if len(values) != 1:
        raise ValueError(f"`{name}` has {len(values)} values, and the model has one output.")
    return values[0]
