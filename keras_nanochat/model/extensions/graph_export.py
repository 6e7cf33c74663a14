"""`keras.Model.export`: the forward pass as a SavedModel on JAX, or as ONNX on torch.

The backends' attention kernels need a static sequence length and a particular device. The exported
graph therefore uses plain operations, in float32, and takes any batch size and sequence length.
"""

import errno
import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import ops

from keras_nanochat.backends import Tensor
from keras_nanochat.backends.verification import compute_reference_attention
from keras_nanochat.formats.writing import ownership
from keras_nanochat.model.ops import INPUT_NAMES, cast_to_float32, compute_float32_kernel
from keras_nanochat.utils.logging import logger

# The backend that each format needs, and the modules that write it.
FORMATS = {"tf_saved_model": ("jax", ["tensorflow"]), "onnx": ("torch", ["onnx", "onnxscript"])}
AXIS_NAMES = ("batch_size", "sequence_length")
ONNX_PRODUCER = "keras_nanochat"

type InputSpecs = Mapping[str, keras.InputSpec]


def _apply_dense(dense: keras.layers.Dense, inputs: Tensor) -> Tensor:
    if dense.quantization_mode:
        return cast_to_float32(dense(inputs))
    return ops.matmul(inputs, compute_float32_kernel(dense))


def _gather_rows(table: keras.layers.Embedding, token_ids: Tensor) -> Tensor:
    """Uses `take`, because indexing with int32 ids gives an invalid ONNX graph."""
    if table.quantization_mode:
        return cast_to_float32(table(token_ids))
    return cast_to_float32(ops.take(table.embeddings, token_ids, axis=0))


class _InferenceGraph(keras.Model):
    """Computes the outputs of `model`, which is a backbone or a causal language model."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(dtype="float32")
        self.backbone = getattr(model, "backbone", model)
        self.returns_logits = self.backbone is not model
        self.built = True

    def call(self, inputs: Mapping[str, Tensor]) -> Tensor:
        backbone, token_ids, mask = self.backbone, *(inputs[name] for name in INPUT_NAMES)
        positions = ops.arange(token_ids.shape[1], dtype="int32")
        # This moves padding last without `argsort` and `take_along_axis`, which torch cannot export
        # for a dynamic shape. A padding token's output is that of the preceding real token.
        is_real = ops.cast(mask, "bool")
        ranks = ops.cumsum(ops.cast(is_real, "int32"), axis=1) - 1
        is_source = is_real[:, :, None] & (ranks[:, :, None] == positions)
        token_ids = ops.sum(ops.where(is_source, token_ids[:, :, None], 0), axis=1)

        def call_layer(layer: keras.Layer, *tensors: Tensor, **options: Any) -> Tensor:
            if layer is backbone.rotary:  # Without positions, it builds a table of static length.
                return layer(tensors[0], positions[None])
            return layer(*tensors, **options)

        embeddings = [_gather_rows(table, token_ids) for table in backbone.embedding_tables]
        hidden = backbone.compute_hidden_states(
            embeddings,
            linear=_apply_dense,
            attend=compute_reference_attention,
            call_layer=call_layer,
            token_ids=token_ids,
        )
        offsets = ops.arange(token_ids.shape[0], dtype="int32")[:, None] * token_ids.shape[1]
        hidden = ops.reshape(hidden, (-1, hidden.shape[2]))
        hidden = ops.take(hidden, offsets + ops.maximum(ranks, 0), axis=0)
        if not self.returns_logits:
            return hidden
        if backbone.architecture.tie_embeddings:  # Its head would use the backend's own matmul.
            kernel = backbone.exit.get_head_kernel(hidden)
            return backbone.exit.cap_logits(ops.matmul(hidden, kernel))
        return backbone.exit.compute_logits(hidden, _apply_dense)


def _resolve_input_specs(input_signature: Sequence[Mapping[str, Any]] | None) -> InputSpecs:
    default = dict.fromkeys(INPUT_NAMES, keras.InputSpec("int32", (None, None)))
    specs, *others = input_signature or [default]
    if others or not isinstance(specs, Mapping) or specs.keys() != set(INPUT_NAMES):
        raise ValueError(f"input_signature must be a list of one dictionary with {INPUT_NAMES}.")
    if len(shapes := {tuple(spec.shape) for spec in specs.values()}) > 1 or len(*shapes) != 2:
        raise ValueError(f"input_signature has the shapes {shapes}. Use one shape, {AXIS_NAMES}.")
    (shape,) = shapes
    return {name: keras.InputSpec(specs[name].dtype, shape, name=name) for name in INPUT_NAMES}


def _write_saved_model(graph: keras.Model, path: Path, specs: InputSpecs, **options: Any) -> None:
    import tensorflow as tf

    sizes = zip(specs["token_ids"].shape, AXIS_NAMES, strict=True)
    shape = f"({', '.join(str(size or name) for size, name in sizes)})"
    options["jax2tf_kwargs"] = {
        "polymorphic_shapes": [dict.fromkeys(INPUT_NAMES, shape)],
        "native_serialization_platforms": ("cpu", "cuda", "tpu"),
    } | options.get("jax2tf_kwargs", {})
    with ownership.stage_export(path) as directory:
        try:
            graph.export(str(directory), verbose=False, input_signature=[specs], **options)
        except (tf.errors.ResourceExhaustedError, tf.errors.OutOfRangeError) as error:
            raise OSError(errno.EIO, error.message) from error


def _find_onnx_files(path: Path) -> set[Path]:
    """Returns `path` and the file of its external weights, if this package wrote them."""
    import onnx

    try:
        is_own = onnx.load(path, load_external_data=False).producer_name == ONNX_PRODUCER
    except Exception:  # It is absent, or protobuf cannot parse it.
        return set()
    return {path, path.with_name(f"{path.name}.data")} if is_own else set()


def _write_onnx(graph: keras.Model, path: Path, specs: InputSpecs, **options: Any) -> None:
    """Calls torch's exporter itself, because Keras traces dynamic axes at a fixed size of 1."""
    import torch

    if graph.backbone.get_int8_paths():
        raise ValueError("Keras's int8 layers have no ONNX form. Export the unquantized model.")
    shape = specs["token_ids"].shape
    example_shape = [size or 3 + axis for axis, size in enumerate(shape)]
    examples = {name: ops.ones(example_shape, spec.dtype) for name, spec in specs.items()}
    axes = {axis: AXIS_NAMES[axis] for axis, size in enumerate(shape) if size is None}

    class FlatInputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = graph

        def forward(self, token_ids: Tensor, padding_mask: Tensor) -> Tensor:
            return self.model({"token_ids": token_ids, "padding_mask": padding_mask})

    program = torch.onnx.export(
        FlatInputs().eval(),
        tuple(examples.values()),
        input_names=INPUT_NAMES,
        output_names=["logits" if graph.returns_logits else "hidden_states"],
        dynamic_shapes=(axes, axes),
        verbose=False,
        **options,
    )
    program.model.producer_name = ONNX_PRODUCER
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with local paths.
    own_paths = _find_onnx_files(path)
    with ownership.stage_files(path.parent, own_paths, own_paths) as directory:
        program.save(directory / path.name)


def export_graph(
    model: keras.Model,
    filepath: str | os.PathLike,
    format: str = "tf_saved_model",
    verbose: bool | None = None,
    input_signature: Sequence[Mapping[str, Any]] | None = None,
    **kwargs: Any,
) -> None:
    """Exports the forward pass in float32, without the tokenizer and without a KV cache.

    Args:
        filepath: The SavedModel's directory, or the ONNX file. Only an earlier export is replaced.
        format: "tf_saved_model" on JAX, or "onnx" on torch.
        verbose: Whether to log the path.
        input_signature: `[{"token_ids": spec, "padding_mask": spec}]`, to fix the shape or the
            dtypes. By default both are int32, of any batch size and sequence length.
        **kwargs: `jax2tf_kwargs` for a SavedModel, or `opset_version` for ONNX.

    Example:
    ```python
    import keras

    if keras.backend.backend() == "torch":
        kn.from_preset().export("model.onnx", format="onnx")
    ```
    """
    backend = keras.backend.backend()
    required_backend, modules = FORMATS.get(format, (None, []))
    if backend != required_backend:
        raise ValueError(
            f'{format=} cannot be exported with KERAS_BACKEND={backend}. Use "tf_saved_model" with '
            'KERAS_BACKEND=jax, "onnx" with KERAS_BACKEND=torch, or `export_to_transformers`.'
        )
    if not all(map(importlib.util.find_spec, modules)):
        raise ImportError(f"{format=} needs `pip install {' '.join(modules)}`.")
    path, specs = ownership.resolve_output_path(filepath), _resolve_input_specs(input_signature)
    write = _write_onnx if format == "onnx" else _write_saved_model
    write(_InferenceGraph(model), path, specs, **kwargs)
    if verbose is not False:
        logger.info(f"Exported the model to {path}.")
