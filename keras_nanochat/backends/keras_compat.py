"""Wrappers for the private Keras APIs that the package uses, which any Keras release may change."""

import contextlib
import importlib
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.saving import saving_lib
from keras.src.trainers.trainer import BaseTrainer
from keras.src.utils import io_utils

from keras_nanochat.backends.common import Tensor

SEED_STRIDE = 1_000_003  # torch adds the two words of a state, and each draw increments the second.


def patch_trainer[T: keras.Model](cls: type[T]) -> type[T]:
    """Adapts Keras's trainers to the package's steps.

    A base class would not do, because keras-hub names a preset's task after the first one.
    """
    # torch: the step already reduces gradients and metrics, and one process may predict alone.
    cls.get_metrics_result = BaseTrainer.get_metrics_result
    cls._initialize_ddp = lambda self: None
    # JAX: Keras would empty the variables during a loop, and an error would then lose the weights.
    cls._purge_model_variables = lambda self, **groups: None
    # Keras lists a nested layer's metric once for each level, and JAX cannot donate it twice.
    cls.metrics = property(lambda self: list(dict.fromkeys(BaseTrainer.metrics.fget(self))))
    return cls


def get_next_batch(arguments: tuple) -> Any:
    """Returns the batch in a `train_function`'s `(state, iterator)`, or on torch `([batch],)`."""
    return next(iter(arguments[-1]))


def pack_batch_result(result: Any, arguments: tuple) -> Any:
    """Returns `result` as Keras's loop expects it. JAX's loop gets no state to write back."""
    return result if len(arguments) == 1 else (result, tuple([] for _ in arguments[0]))


def get_trainable_paths(model: keras.Model) -> tuple[str, ...]:
    """Returns the paths of the trainable weights, on which a traced step depends."""
    return tuple(weight.path for weight in model.trainable_weights)


def clear_added_losses(model: keras.Model) -> None:
    """Forgets earlier `add_loss` values, as a call of `model` does before it calls its layers."""
    model._clear_losses()


def get_added_losses() -> list[Tensor]:
    """Returns the values that layers passed to `add_loss` in the active `StatelessScope`."""
    return get_stateless_scope().losses


def flatten_layers(layer: keras.Layer, include_self: bool = True) -> list[keras.Layer]:
    """Returns the sublayers of `layer` at every depth, after `layer` itself if `include_self`."""
    return layer._flatten_layers(include_self=include_self)


def has_seed_generator(layer: keras.Layer) -> bool:
    """Returns whether `layer` itself, excluding its sublayers, owns a `SeedGenerator`."""
    return bool(layer._seed_generators)


def get_seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Returns the generators of `layer` and of its sublayers."""
    return [x for sublayer in flatten_layers(layer) for x in sublayer._seed_generators]


def reseed_generators(generators: list[keras.random.SeedGenerator], seed: Tensor) -> None:
    """Sets each generator's state from the scalar `seed`, its own seed and its index."""
    for index, generator in enumerate(generators):
        # Without a seed of its own, torch's dropout would use torch's global generator.
        generator._initial_seed = generator._initial_seed or 0
        offset = zlib.crc32(f"{index} {generator._initial_seed}".encode()) // 2
        generator.state.assign(keras.ops.stack([seed * SEED_STRIDE, seed * 0 + offset]))


def get_default_torch_device() -> str:
    """Returns the device that Keras selected for torch at import, such as "xla"."""
    return importlib.import_module("keras.src.backend.torch.ops.core").DEFAULT_DEVICE


def use_cpu_generators() -> None:
    """Makes Keras's random operations on torch create their generators on the CPU."""
    from keras.src.backend.torch import random

    create_generator = random.torch_seed_generator

    def create_cpu_generator(seed: object) -> Any:
        with keras.device("meta" if random.get_device() == "meta" else "cpu"):
            return create_generator(seed)

    random.torch_seed_generator = create_cpu_generator


def get_state_weights(model: keras.Model) -> list[keras.Variable]:
    """Returns the weights that layers created with `trainable=False`, except int8 kernels."""
    layers = [layer for layer in flatten_layers(model) if not layer.quantization_mode]
    return [x for layer in layers for x in layer._non_trainable_variables]


def get_loss_weights(model: keras.Model) -> float | list | dict | None:
    """Returns the `loss_weights` passed to `model.compile`, or None if `model` has no loss."""
    return getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)


def get_variable_index(optimizer: keras.Optimizer, variable: keras.Variable) -> int:
    """Returns the index of `variable` in the list that was passed to `optimizer.build`."""
    return optimizer._get_variable_index(variable)


def get_trainable_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the model variables that were passed to `optimizer.build`."""
    return optimizer._trainable_variables


def clear_compiled_state(model: keras.Model) -> None:
    """Removes the loss and the metrics, which Keras keeps if a later `compile` has none."""
    model._compile_loss = model._compile_metrics = model.loss = None


def has_compiled_metrics(model: keras.Model) -> bool:
    """Returns whether `model.compile` received `metrics` or `weighted_metrics`."""
    return model._compile_metrics is not None


def update_compiled_metrics(
    model: keras.Model, targets: Tensor, logits: Tensor, sample_weights: Tensor
) -> None:
    """Updates the built metrics. Unweighted ones skip tokens of weight 0, as with a Keras mask."""
    metrics, mask = model._compile_metrics, keras.ops.cast(sample_weights != 0, "float32")
    for (metric_list,), weights in (
        (metrics._flat_metrics, mask),
        (metrics._flat_weighted_metrics, sample_weights),
    ):
        if metric_list:
            metric_list.update_state(targets, logits, weights)


def pop_restored_epoch(model: keras.Model) -> int:
    """Returns and clears the epoch that `BackupAndRestore` restored, which is otherwise 0."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch or 0


@contextlib.contextmanager
def defer_ema_overwrite(model: keras.Model) -> Iterator[None]:
    """Copies moving averages to the weights on exit, and not at the end of each Keras `fit`."""
    optimizer = model.optimizer
    optimizer.finalize_variable_values = lambda variables: None
    try:
        yield
    finally:
        del optimizer.finalize_variable_values
    if int(optimizer.iterations):
        optimizer.finalize_variable_values(get_trainable_variables(optimizer))


def write_state(
    model: keras.Model,
    weights_path: Path,
    open_file: Callable[[Path, str], h5py.File],
    max_shard_size: float | None = None,
    assets_directory: Path | None = None,
) -> None:
    """Writes weights and assets as Keras does, to HDF5 files from `open_file(path, mode)`."""

    class WeightStore(saving_lib.H5IOStore):
        def _get_h5_file(self, path: Path, mode: str | None = None) -> h5py.File:
            return h5py.File(path) if mode == "r" else open_file(path, mode or "w")

    class ShardedWeightStore(WeightStore, saving_lib.ShardedH5IOStore):
        pass

    with contextlib.ExitStack() as stack:
        assets = None
        if assets_directory:
            assets = saving_lib.DiskIOStore(str(assets_directory), mode="w")
            stack.callback(assets.close)
        if max_shard_size is None:
            store = WeightStore(weights_path, mode="w")
        else:
            store = ShardedWeightStore(weights_path, max_shard_size, mode="w")
        stack.callback(store.close)
        saving_lib._save_state(model, store, assets, inner_path="", visited_saveables=set())


def serialize_model(model: keras.Model) -> tuple[str, str]:
    """Returns the `config.json` and the `metadata.json` of a `.keras` file."""
    return saving_lib._serialize_model_as_json(model)


def is_memory_sufficient(model: keras.Model) -> bool:
    """Returns whether Keras would build the weights of a `.keras` file in memory."""
    return saving_lib.is_memory_sufficient(model)


def confirm_overwrite(path: Path) -> bool:
    """Asks on the terminal whether to replace `path`, as Keras does for `overwrite=False`."""
    return io_utils.ask_to_proceed_with_overwrite(str(path))
