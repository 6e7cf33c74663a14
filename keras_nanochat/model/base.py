"""The base class of the backbone: access to its layers, and checks of its inputs.

The modules in `extensions` depend on this class, so that `backbone` can import them.
"""

from typing import Any

import keras
import keras_hub
import numpy as np

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, keras_compat
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.model.ops import INPUT_NAMES


class BaseBackbone(keras_hub.models.Backbone):
    """The methods of `NanochatBackbone` that do not depend on its forward pass."""

    architecture: Architecture
    token_embedding: keras.layers.Embedding
    value_embeddings: list[keras.layers.Embedding]
    supports_kv_cache = True  # False if a custom layer mixes positions outside `attend`

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        self.check_inputs(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def check_inputs(self, inputs: object) -> None:
        """Applies `check_ids` to the unpadded tokens of a dictionary of concrete inputs."""
        if isinstance(inputs, dict) and all(map(backends.train_step.is_concrete, inputs.values())):
            arrays = {name: keras.ops.convert_to_numpy(x) for name, x in inputs.items()}
            if arrays.keys() == set(INPUT_NAMES):
                self.check_ids(np.where(arrays["padding_mask"], arrays["token_ids"], 0))

    def check_ids(self, ids: Tensor, name: str = "token_ids") -> None:
        """Rejects ids outside the vocabulary, for which JAX returns NaN or a wrong embedding."""
        if not backends.train_step.is_concrete(ids):
            return
        max_id, ids = self.architecture.vocabulary_size - 1, keras.ops.convert_to_numpy(ids)
        if (invalid_ids := ids[(ids < 0) | (ids > max_id)]).size:
            raise ValueError(
                f"{name} holds the id {invalid_ids[0]}, which is out of range: the vocabulary "
                f"has ids 0 to {max_id}. Encode the text with the model's tokenizer."
            )

    # Keras's order depends on the backend, but optimizer variables are stored by index.
    @property
    def variables(self) -> list[keras.Variable]:
        return sorted(super().variables, key=lambda variable: variable.path)

    @property
    def weights(self) -> list[keras.Variable]:
        return sorted(super().weights, key=lambda variable: variable.path)

    @property
    def embedding_tables(self) -> list[keras.layers.Embedding]:
        """The token embedding, followed by the value embeddings."""
        return [self.token_embedding, *self.value_embeddings]

    def get_dense_layers(self) -> list[keras.layers.Dense]:
        """Returns every `Dense` sublayer."""
        layers = keras_compat.flatten_layers(self)
        return [layer for layer in layers if isinstance(layer, keras.layers.Dense)]

    def get_layers_by_path(self) -> dict[str, keras.Layer]:
        """Returns every `Embedding` and `Dense` sublayer, sorted by path."""
        return dict(sorted((x.path, x) for x in (*self.embedding_tables, *self.get_dense_layers())))

    def get_int8_paths(self) -> list[str]:
        """Returns the paths of the int8 layers."""
        return [p for p, x in self.get_layers_by_path().items() if x.quantization_mode == "int8"]

    def get_lora_layers(self) -> dict[str, keras.layers.Dense]:
        """Returns the layers that have LoRA adapters, by path."""
        return {path: x for path, x in self.get_layers_by_path().items() if x.lora_enabled}

    def check_distribution(self) -> None:
        """Raises ValueError unless the weights are on the active mesh."""
        if not backends.sharding.is_on_current_mesh(self.token_embedding.weights[0]):
            raise ValueError(
                "The model was created under another distribution than the active one. Call "
                "`keras_nanochat.distribute()` first, and then create or load the model."
            )

    def is_untrained(self) -> bool:
        """Returns whether the last layer's output projections still have their initial zeros."""
        layers = keras_compat.flatten_layers(self.transformer_layers[-1])
        kernels = [layer.kernel for layer in layers if getattr(layer, "starts_at_zero", False)]
        return bool(kernels) and not any(keras.ops.any(keras.ops.not_equal(x, 0)) for x in kernels)


def make_predict_function(model: keras.Model, force: bool = False) -> None:
    """Wraps Keras's function, to check the token ids of each batch before the compiled call."""
    if model.predict_function is not None and not force:
        return
    keras.Model.make_predict_function(model, force)
    predict_function, backbone = model.predict_function, getattr(model, "backbone", model)

    def predict_checked_batch(*args: Any) -> Any:
        batch = keras_compat.get_next_batch(args)
        backbone.check_inputs(keras.utils.unpack_x_y_sample_weight(batch)[0])
        outputs = backends.train_step.call_predict_function(model, predict_function, batch)
        return keras_compat.pack_batch_result(outputs, args)

    model.predict_function = predict_checked_batch
