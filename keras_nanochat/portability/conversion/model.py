"""The Keras model that runs a PyTorch module."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import keras
import numpy as np
import torch
from jax.experimental import multihost_utils
from keras.distribution import LayoutMap
from torch.utils import _pytree as pytree
from torchax.ops import mappings

from keras_nanochat.backends import keras_compat
from keras_nanochat.backends.common import call_directly
from keras_nanochat.backends.jax import devices, sharding, train_step
from keras_nanochat.distribution.mesh import DivisibleModelParallel
from keras_nanochat.model import base
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.portability.conversion import graph as graphs
from keras_nanochat.portability.conversion import training
from keras_nanochat.portability.conversion.attention import is_random
from keras_nanochat.run_store.fingerprint import INITIAL_MODEL_KEY
from keras_nanochat.trainer import loop
from keras_nanochat.trainer.fit import evaluate_model, fit_model
from keras_nanochat.trainer.objective import Objective
from keras_nanochat.trainer.state import TrainerState
from keras_nanochat.utils.hashing import compute_code_hash, compute_fingerprint

MIN_SHARDED_SIZE = 2**12  # Gathering a smaller weight costs more than replicating it.


class NamedOutputs(dict):
    """A dictionary whose keys are also attributes, as in transformers' outputs."""

    def __init__(self, outputs: Mapping[str, Any]) -> None:
        super().__init__(outputs)
        self.__dict__ = self


@keras_compat.patch_trainer
class ConvertedModel(keras.Model):
    """The result of `convert`. Each new input shape is traced once.

    Attributes:
        example_inputs: The batch that gives the inputs' structure, dtypes and constant options.
        example_graph: The training graph for `example_inputs`.
        report: The errors of the verification, and what became of each attention call.
    """

    fit = fit_model
    evaluate = evaluate_model
    train_step = train_step.adapt_step(training.train_batch)
    make_train_function = loop.make_train_function
    make_test_function = loop.make_test_function
    make_predict_function = base.make_predict_function
    _build_dataset = training.ModuleDataset

    def __init__(
        self, module: torch.nn.Module, dtype: str, layout_map: LayoutMap | None, **attributes: Any
    ) -> None:
        policy = "mixed_bfloat16" if dtype == "bfloat16" else dtype
        super().__init__(name=type(module).__name__, dtype=policy, autocast=False)
        # Keras would wrap a module, and copy a dictionary, that is assigned as an attribute.
        examples = dict(pytree.tree_flatten_with_path(attributes["example_inputs"])[0])
        self.__dict__.update(attributes, module=module, _graphs={}, _examples=examples)
        self.trainer_state = TrainerState(Objective(), call_directly, loss_scaler=None)
        self.seed_generator = keras.random.SeedGenerator(torch.initial_seed() % 2**31, "random")
        tensors = graphs.get_tensors(module)
        self.tensor_variables = [_create_variable(*item, layout_map) for item in tensors.items()]
        self.built = True

    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(self.convert_inputs(inputs), **kwargs)
        return NamedOutputs(outputs) if isinstance(outputs, dict) else outputs

    def convert_inputs(self, inputs: Any) -> Any:
        """Returns `inputs` with arrays for tensors, and None for options such as `use_cache`."""

        def convert_leaf(path: tuple, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return graphs.convert_to_array(value)
            if value is None or hasattr(value, "shape"):
                return value
            if isinstance(example := self._examples.get(path), torch.Tensor) or value != example:
                raise ValueError(
                    f"inputs{pytree.keystr(path)} is {value!r:.80}. An input must be a tensor, an "
                    "array, or the value that it has in `example_inputs`."
                )
            return None

        return pytree.tree_map_with_path(convert_leaf, inputs)

    check_inputs = convert_inputs  # `predict` calls it for each batch.

    def _trace_graph(self, inputs: Any, training: bool) -> graphs.Graph:
        """Returns the module's graph for the shapes and dtypes of the arrays in `inputs`."""

        def describe_leaf(path: tuple, value: Any) -> Any:
            example = self._examples.get(path)
            if value is None:
                return None if isinstance(example, torch.Tensor) else example
            dtype = torch.int64 if value.dtype == np.int32 else mappings.j2t_dtype(value.dtype)
            return torch.empty(value.shape, dtype=getattr(example, "dtype", dtype), device="meta")

        specs = pytree.tree_map_with_path(describe_leaf, inputs)
        options = training, self.replace_attention, self.compute_dtype
        if (key := (repr(specs), options)) not in self._graphs:
            self._graphs[key] = graphs.trace_module(self.module, specs, *options)
        return self._graphs[key]

    def call(self, inputs: Any, training: bool | None = False) -> Any:
        graph = self._trace_graph(inputs, bool(training))
        weights = list(map(_gather_weight, self.tensor_variables))
        arrays = [x for x in pytree.tree_leaves(inputs) if x is not None]
        has_randomness = any(map(is_random, graph.module.graph.nodes))
        key = self.seed_generator.next() if has_randomness else self.seed_generator.state.value
        results = graphs.run_graph(graph, [*weights, *arrays], key, self.compute_dtype)
        for variable, value in zip(self.tensor_variables, weights, strict=True):
            if (new_value := results.buffers.get(variable.name, value)) is not value:
                variable.assign(jax.lax.stop_gradient(new_value))
        return results.outputs

    def _prepare_fit(self, *_: object) -> None:
        if isinstance(self.optimizer, MuonAdamW):
            self.optimizer.matmul_dtype = self.compute_dtype
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)

    def save(self, *args: object, **kwargs: object) -> None:
        """Raises ValueError, because a `.keras` file cannot hold the module's code."""
        raise ValueError("A converted model has no `.keras` format. Use `save_weights`.")

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *args: Any, **kwargs: Any
    ) -> jax.Array:
        if self.loss is not None:
            return super().compute_loss(x, y, _select_predictions(y, y_pred), *args, **kwargs)
        if (loss := _find_loss(y_pred)) is None:
            raise ValueError(
                'The module returns neither one scalar nor a "loss" key. Pass it the targets that '
                "it needs, or compile with a `loss`."
            )
        return loss

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict:
        return super().compute_metrics(x, y, _select_predictions(y, y_pred), sample_weight)

    def get_resume_config(self) -> dict[str, object]:
        """Identifies the model in a checkpoint by its graph, as initial weights may be random."""
        return {
            INITIAL_MODEL_KEY: compute_fingerprint([self.example_graph.module.code.encode()]),
            "pretrained model": getattr(self.module, "name_or_path", None),  # of transformers
            "precision": self.compute_dtype,
            "loss code": compute_code_hash(self.loss),
        }

    def copy_to_torch(self, module: torch.nn.Module) -> None:
        """Copies the parameters and buffers into `module`, in its dtypes. All processes call it."""
        tensors = graphs.get_tensors(module)
        expected = {(variable.name, variable.shape) for variable in self.tensor_variables}
        if unmatched := expected ^ {(name, tuple(x.shape)) for name, x in tensors.items()}:
            name, shape = min(unmatched)
            raise ValueError(
                f"Only one of `module` and the converted module has {name!r} with shape {shape}. "
                "Pass a module of the same architecture."
            )
        for variable in self.tensor_variables:
            value = variable.value
            if not value.is_fully_addressable:
                value = multihost_utils.process_allgather(value, tiled=True)
            tensors[variable.name].detach().copy_(torch.tensor(np.asarray(value)))


def lower_for_tpu(model: ConvertedModel) -> str:
    """Compiles `model` with SGD, and returns its example's training step in StableHLO for a TPU."""
    batch: tuple = (inputs := model.convert_inputs(model.example_inputs),)
    if _find_loss(model.compute_output_spec(inputs, training=True)) is not None:
        model.compile("sgd")
    else:
        model.compile("sgd", lambda targets, outputs: (outputs**2).mean())
        batch += (np.zeros(len(jax.tree.leaves(inputs)[0]), "float32"),)
    model.optimizer.build(model.trainable_variables)
    state = train_step.get_state(model)
    with devices.override_platform("tpu"):
        export = jax.export.export(train_step.jit_train_step(model, state), platforms=["tpu"])
        return export(state, batch).mlir_module()


def _find_loss(outputs: Any) -> Any:
    """Returns the module's own loss: its "loss" key or its only scalar. Otherwise returns None."""
    if isinstance(outputs, dict) and "loss" in outputs:
        return outputs["loss"]
    scalars = [x for x in jax.tree.leaves(outputs) if x.ndim == 0]
    return scalars[0] if len(scalars) == 1 else None


def _select_predictions(targets: Any, outputs: Any) -> Any:
    """Returns the outputs in `targets`. One array of targets goes with the logits."""
    if isinstance(outputs, dict) and isinstance(targets, dict):
        return {key: outputs[key] for key in targets}
    if keras.tree.is_nested(outputs) and not keras.tree.is_nested(targets):
        has_logits = isinstance(outputs, dict) and "logits" in outputs
        return outputs["logits"] if has_logits else jax.tree.leaves(outputs)[0]
    return outputs


def _create_variable(
    name: str, tensor: torch.Tensor, layout_map: LayoutMap | None
) -> keras.Variable:
    value = graphs.convert_to_array(tensor)
    layout = layout_map[name] if layout_map else None
    if layout is None and tensor.requires_grad:
        layout = _get_fsdp_layout(value.shape)
    options = {"trainable": tensor.requires_grad, "autocast": False, "layout": layout}
    variable = keras.Variable(value, dtype=value.dtype.name, name=name, **options)
    variable.is_transposed = True  # tells `MuonAdamW` that a matrix is `[out, in]`
    return variable


def _get_fsdp_layout(shape: tuple[int, ...]) -> keras.distribution.TensorLayout | None:
    """Shards the longest divisible dimension over the replicas of `distribute("fsdp")`."""
    distribution = keras.distribution.distribution()
    if not isinstance(distribution, DivisibleModelParallel) or math.prod(shape) < MIN_SHARDED_SIZE:
        return None
    if sharding.get_batch_axis() not in distribution.get_tensor_layout("exit/head/kernel").axes:
        return None  # The layout is "data", which replicates this package's weights too.
    axes: list[str | None] = [None] * len(shape)
    if sizes := [size for size in shape if size % sharding.get_replica_count() == 0]:
        axes[shape.index(max(sizes))] = sharding.get_batch_axis()
    return keras.distribution.TensorLayout(axes, distribution.device_mesh)


def _gather_weight(variable: keras.Variable) -> jax.Array:
    """Gathers a weight over the replicas. XLA could otherwise shard activations by channel."""
    if not sharding.is_sharded_over_replicas(variable):
        return variable.value
    batch_axis = sharding.get_batch_axis()
    axes = [None if axis == batch_axis else axis for axis in sharding.get_weight_axes(variable)]
    target = jax.NamedSharding(sharding.get_mesh(), jax.P(*axes))
    return jax.lax.with_sharding_constraint(variable.value, target)
