"""The keras-hub task, which combines the backbone, the preprocessor and the optimizer."""

import dataclasses
import logging
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import keras_hub
import numpy as np

from keras_nanochat import backends
from keras_nanochat.backends import keras_compat
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS
from keras_nanochat.config.execution import ExecutionOptions, ExecutionPlan
from keras_nanochat.config.recipe import Recipe, get_named_defaults
from keras_nanochat.data.input_checks import complete_model_inputs
from keras_nanochat.exporters.transformers import export_transformers
from keras_nanochat.formats.keras_preset import UntrainedPreset
from keras_nanochat.formats.resolve import resolve_preset
from keras_nanochat.formats.writing import saving
from keras_nanochat.generation import keras_hub_api
from keras_nanochat.generation.chat import generate_reply, stream_reply
from keras_nanochat.model import base
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.model.boundary_layers import NanochatLogits
from keras_nanochat.model.extensions.graph_export import export_graph
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.tokenizer.preprocessor import NanochatCausalLMPreprocessor
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.trainer import fit as training
from keras_nanochat.trainer import loop, step
from keras_nanochat.trainer.objective import Objective, TokenLoss
from keras_nanochat.trainer.planner import ExecutionPlanner
from keras_nanochat.trainer.state import LossScaler, TrainerState
from keras_nanochat.utils.imports import enable_tf_data


@keras.saving.register_keras_serializable(package="keras_nanochat")
@keras_compat.patch_trainer
class NanochatCausalLM(keras_hub.models.CausalLM):
    """nanochat as a causal language model.

    Maps `{"token_ids", "padding_mask"}` to soft-capped float32 logits of shape
    `[batch_size, sequence_length, vocabulary_size]`.

    Args:
        backbone: A `NanochatBackbone`.
        preprocessor: A `NanochatCausalLMPreprocessor`, or None to accept only token ids.
        recipe: The `Recipe` from which `fit` builds its schedules, or a name such as "fast".
        is_chat_model: Whether it was trained on conversations. `fit` on conversations sets it.

    Example:
    ```python
    lm = kn.NanochatCausalLM.from_preset("nanochat_demo")
    print(lm.generate("Python is", max_length=16))
    ```
    """

    backbone_cls = NanochatBackbone
    preprocessor_cls = NanochatCausalLMPreprocessor
    presets = NanochatBackbone.presets
    initial_model_hash: str | None = None  # of the weights before a run; `Checkpoint` sets it

    # These functions take the model as their first argument.
    fit = training.fit_model
    evaluate = training.evaluate_model
    train_on_batch = training.train_on_batch
    test_on_batch = training.test_on_batch
    train_step = backends.train_step.adapt_step(step.train_batch)
    test_step = backends.train_step.adapt_step(step.evaluate_batch)
    make_train_function = loop.make_train_function
    make_test_function = loop.make_test_function
    make_predict_function = base.make_predict_function
    chat = generate_reply
    stream = stream_reply
    generate = keras_hub_api.generate_text
    generate_step = keras_hub_api.generate_step
    score = keras_hub_api.score_tokens
    call_with_cache = keras_hub_api.call_with_cache
    allocate_cache = keras_hub_api.allocate_cache
    export = export_graph
    export_to_transformers = export_transformers
    save = saving.save_model
    save_weights = saving.save_weights
    _prepare_fit = training.prepare_fit
    _build_dataset = staticmethod(training.build_dataset)

    def __init__(
        self,
        backbone: NanochatBackbone,
        preprocessor: NanochatCausalLMPreprocessor | None = None,
        recipe: Recipe | Mapping | str | None = None,
        is_chat_model: bool = False,
        **kwargs: Any,
    ) -> None:
        self.backbone = backbone
        self.preprocessor = preprocessor
        if isinstance(recipe, str):
            recipe = Recipe.from_name(recipe, backbone.architecture.num_layers)
        self.recipe = recipe if isinstance(recipe, Recipe) else Recipe(**(recipe or {}))
        self.is_chat_model = is_chat_model
        self.runner_cache = types.SimpleNamespace(runners={})  # Keras would track a dictionary.
        # While a .keras file is being read, the vocabulary is not loaded yet.
        if preprocessor is not None and preprocessor.tokenizer.has_vocabulary:
            self.check_tokenizer(preprocessor.tokenizer)
        logits = NanochatLogits(backbone.exit, name="logits")(backbone(backbone.input))
        super().__init__(inputs=backbone.input, outputs=logits, **kwargs)

    @classmethod
    def from_preset(
        cls,
        preset: str | os.PathLike,
        load_weights: bool = True,
        step: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """Loads a model. See `keras_nanochat.from_preset` for the arguments."""
        source = resolve_preset(preset, step)
        overrides = {k: kwargs.pop(k) for k in ("dtype", *ARCHITECTURE_FIELDS) if k in kwargs}
        if isinstance(source, UntrainedPreset) and isinstance(name := kwargs.get("recipe"), str):
            depth = overrides.get("num_layers", source.read_architecture().num_layers)
            defaults = get_named_defaults(name, depth)
            overrides = {k: defaults[k] for k in ARCHITECTURE_FIELDS if k in defaults} | overrides
        if "preprocessor" not in kwargs:
            context_length = overrides.get("max_sequence_length")
            kwargs["preprocessor"] = cls.preprocessor_cls.from_source(source, context_length)
        if "backbone" not in kwargs:
            kwargs["backbone"] = cls.backbone_cls.from_source(source, load_weights, **overrides)
        kwargs.setdefault("recipe", source.read_recipe())
        kwargs.setdefault("is_chat_model", source.is_chat_model())
        return cls(**kwargs)

    def compile(
        self,
        optimizer: keras.Optimizer | str = "auto",
        loss: Any = "auto",
        *,
        weighted_metrics: Sequence | str | None = "auto",
        micro_batch_size: int | None = None,
        precision: str | None = None,
        recompute: bool | None = None,
        matmul_dtype: str | None = None,
        eager: bool | None = None,
        attention_block_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Configures training. A new model is already compiled with these defaults.

        Args:
            optimizer: Any Keras optimizer. Defaults to `MuonAdamW`, with the model's recipe.
            loss: A Keras loss or a `TokenLoss`. Defaults to cross-entropy. A mean is over the
                unmasked tokens.
            weighted_metrics: Defaults to no metrics. Any metric needs the logits of a full batch.
            micro_batch_size: Sequences per device and forward pass, for gradient accumulation.
                By default it is selected for the device.
            precision: The compute dtype of training: "float32", "bfloat16", or "float16" with
                dynamic loss scaling. Defaults to the model's dtype if one was given, and otherwise
                to bfloat16 where it is supported and to float16 on other GPUs.
            recompute: Whether to use activation checkpointing. By default it is used only if the
                step exceeds device memory without it.
            matmul_dtype: "float8" or "int8" for 8-bit matmuls in training. The hardware must
                support it.
            eager: On torch, whether to train without `torch.compile`. By default it follows
                `jit_compile`, whose "auto" compiles on a GPU if the run amortizes the cost.
            attention_block_size: On a TPU, the tokens in a block of Splash attention. Defaults to
                1,024 for full attention and 512 for a sliding window.
            **kwargs: The other arguments of `keras_hub.models.CausalLM.compile`.

        Example:
        ```python
        lm = kn.from_preset()
        lm.compile(kn.MuonAdamW(learning_rate=0.5), micro_batch_size=4, precision="float32")
        ```
        """
        if (step_count := kwargs.get("steps_per_execution", 1)) != 1:
            raise ValueError(f"steps_per_execution={step_count} must be 1: steps are asynchronous.")
        if eager is None and kwargs.get("jit_compile", "auto") != "auto":
            eager = not kwargs["jit_compile"]
        eager = True if kwargs.get("run_eagerly") else eager
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            raise ValueError(
                'precision="float16" scales the loss by itself. Replace the LossScaleOptimizer '
                "with its inner optimizer."
            )
        objective = Objective(loss, kwargs.get("loss_weights"))
        options = ExecutionOptions(
            micro_batch_size, precision, recompute, matmul_dtype, eager, attention_block_size
        )
        self.planner = ExecutionPlanner(self.backbone, options)
        loss_scaler = LossScaler() if kwargs.pop("auto_scale_loss", True) else None
        call_region = backends.train_step.create_region_compiler()
        self.trainer_state = TrainerState(objective, call_region, loss_scaler)
        optimizer = MuonAdamW() if optimizer == "auto" else optimizer
        if isinstance(optimizer, MuonAdamW):
            optimizer.inherit_recipe(self.recipe)
        keras_compat.clear_compiled_state(self)
        super().compile(
            optimizer,
            None if isinstance(objective.loss, TokenLoss) else objective.loss,
            weighted_metrics=None if weighted_metrics == "auto" else weighted_metrics or None,
            metrics=kwargs.pop("metrics", None) or None,
            auto_scale_loss=False,
            **kwargs,
        )

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config() | dataclasses.asdict(self.planner.options)
        config["loss"] = keras.saving.serialize_keras_object(self.trainer_state.objective.loss)
        # Keras stores what "auto" resolved to. Like `matmul_dtype`, that depends on the hardware.
        automatic = {"jit_compile": "auto"} if self.planner.options.eager is None else {}
        return config | automatic | {"matmul_dtype": None}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def get_execution_plan(self, shape: tuple[int, int], training: bool = True) -> ExecutionPlan:
        """Returns the plan for a global batch of `shape`, `(batch_size, sequence_length)`."""
        if type(self).compute_loss is not keras.Model.compute_loss:
            raise ValueError(
                f"{type(self).__name__} overrides `compute_loss`, which the step does not call. "
                "Pass a Keras loss or a `keras_nanochat.TokenLoss` to `compile`."
            )
        return self.planner.resolve_plan(shape, training)

    def predict(self, x: Any = None, batch_size: int | None = None, **kwargs: Any) -> np.ndarray:
        """Returns the logits of texts or token ids, as in keras-hub."""
        enable_tf_data()
        logging.getLogger("absl").addFilter(_is_not_prefetch_warning)
        return super().predict(complete_model_inputs(x), batch_size, **kwargs)

    def check_tokenizer(self, tokenizer: NanochatTokenizer) -> None:
        """Raises `ValueError` if the vocabulary size of `tokenizer` is not the model's."""
        expected, actual = self.backbone.architecture.vocabulary_size, tokenizer.vocabulary_size()
        if actual != expected:
            raise ValueError(
                f"The tokenizer has {actual} tokens and does not match the model, which has "
                f"vocabulary_size={expected}. Use the model's own tokenizer."
            )
        architecture, start_id = self.backbone.architecture, tokenizer.start_token_id
        if architecture.use_document_mask and architecture.bos_token_id != start_id:
            raise ValueError(
                f"The document mask starts a document at id {architecture.bos_token_id}, but the "
                f"tokenizer's <|bos|> is {start_id}. Set document_start_token_id={start_id}."
            )

    @property
    def tokenizer(self) -> NanochatTokenizer:
        """The preprocessor's tokenizer."""
        if self.preprocessor is None:
            raise ValueError("Text input needs `lm.preprocessor`. Set it, or pass token ids.")
        self.check_tokenizer(self.preprocessor.tokenizer)
        return self.preprocessor.tokenizer

    def preprocess_samples(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Preprocesses texts for `predict`, and passes token ids through."""
        if not isinstance(x, Mapping):
            return super().preprocess_samples(x, y, sample_weight)
        return keras.utils.pack_x_y_sample_weight(x, y, sample_weight)

    def quantize(self, mode: str | None = None, **kwargs: Any) -> None:
        """Stores kernels and embedding tables in int8. See `NanochatBackbone.quantize`."""
        self.backbone.quantize(mode, **kwargs)
        self.train_function = self.test_function = self.predict_function = None
        self.generate_function = None

    def save_to_preset(self, preset_dir: str | os.PathLike, max_shard_size: float = 10) -> None:
        """Saves the weights, the tokenizer and the recipe for `from_preset`.

        Args:
            preset_dir: The output directory.
            max_shard_size: The maximum size of a weights file, in GB.

        Example:
        ```python
        kn.from_preset().save_to_preset("my_model")
        ```
        """
        if not backends.distributed.is_primary_process():  # Other processes only send shards.
            self.backbone.save_to_preset(preset_dir, max_shard_size)
            return
        with saving.stage_preset(preset_dir) as directory:
            super().save_to_preset(str(directory), max_shard_size)

    def get_config(self) -> dict[str, Any]:
        recipe = dataclasses.asdict(self.recipe)
        return super().get_config() | {"recipe": recipe, "is_chat_model": self.is_chat_model}


def _is_not_prefetch_warning(record: logging.LogRecord) -> bool:
    """grain warns about the read-ahead size that keras-hub's `predict` sets."""
    return not str(record.msg).startswith("prefetch_buffer_size=")


def from_preset(preset: str | os.PathLike = "nanochat_demo", **kwargs: Any) -> NanochatCausalLM:
    """Loads a model, compiled and ready for `fit`.

    Args:
        preset: A built-in name such as "nanochat_d12", a preset or run directory, an upstream or
            transformers checkpoint, or a handle of any of those: `kaggle://...` or
            `hf://owner/name[/subdirectory]`. Defaults to the package's small trained model.
        **kwargs: `dtype` ("float32", or "bfloat16" for mixed precision), `step` (of an upstream
            checkpoint; by default the latest), `load_weights`, any field of `Architecture` such
            as `max_sequence_length`, and the arguments of `NanochatCausalLM`, such as
            `recipe="fast"`, which replaces the preset's recipe.

    Returns:
        A `NanochatCausalLM`.

    Example:
    ```python
    lm = kn.from_preset("nanochat_demo", dtype="float32")
    ```
    """
    return NanochatCausalLM.from_preset(preset, **kwargs)
