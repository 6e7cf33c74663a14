"""Code that reads and assigns Keras variables. On torch that is plain Python."""

from typing import Any

import keras
import torch
from torch.distributed.tensor.experimental import implicit_replication

from keras_nanochat.backends.common import CallRegion, Function, Tensor, Variables, call_directly
from keras_nanochat.backends.torch import compiler, sharding, xla


def adapt_step(step: Function) -> Function:
    def run_step(model: keras.Model, data: tuple) -> dict:
        return step(model, _convert_to_tensors(data))

    return run_step


def _convert_to_tensors(tree: Any) -> Any:
    convert = keras.ops.convert_to_tensor
    return keras.tree.map_structure(lambda x: None if x is None else convert(x), tree)


def get_state(model: keras.Model) -> None:
    return None


def set_state(model: keras.Model, state: None) -> None:
    pass


def compile_train_step(model: keras.Model, state: None, data: tuple) -> Function:
    """Compiles nothing yet: the step compiles each of its regions on first use."""
    sharding.replicate_weights(model)

    def run_train_step(state: None, data: tuple) -> tuple[dict, None]:
        with implicit_replication():  # Sharded optimizer state meets replicated gradients.
            return xla.wrap_step(model.train_step)(data), None

    return run_train_step


def call_predict_function(model: keras.Model, function: Function, data: Any) -> Any:
    return function([data])


def make_test_function(model: keras.Model) -> Function:
    return xla.wrap_step(torch.no_grad()(lambda batches: model.test_step(batches[0])))


def is_concrete(value: object) -> bool:
    symbolic = isinstance(value, keras.KerasTensor) or getattr(value, "is_meta", False)
    return not (symbolic or torch.compiler.is_compiling())


def create_region_compiler() -> CallRegion:
    return call_directly if xla.is_active() else compiler.RegionCompiler()


def apply_gradients_if(
    condition: Tensor, optimizer: keras.Optimizer, gradients: list, weights: list, call: CallRegion
) -> None:
    if xla.is_active():
        return xla.apply_gradients_if(condition, optimizer, gradients, weights)
    if not condition:
        return
    variables = [*weights, *optimizer.variables]

    def update_in_place(values: list[Tensor], gradients: list[Tensor]) -> None:
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            optimizer.apply(gradients, weights)
        for variable, value in zip(variables, values, strict=True):
            if (new := scope.get_current_value(variable)) is not value:
                value.copy_(new)

    with torch.no_grad():
        # Keras's own optimizers use torch's fused operations, and cannot be traced. Neither can
        # the collectives of sharded state.
        is_traceable = getattr(optimizer, "traceable", False) and sharding.get_replica_count() == 1
        if call is not call_directly and is_traceable:
            call("update", update_in_place, [v.value.detach() for v in variables], gradients)
        else:
            optimizer.apply(gradients, weights)


def scan_prefix(step_count: Tensor, function: Function, carry: Any, inputs: list) -> tuple:
    length, outputs = len(inputs[0]), []
    is_static = step_count is None or xla.is_active()
    for index in range(length if is_static else max(1, int(step_count))):
        carry, output = function(carry, [x[index] for x in inputs])
        outputs.append(output)
    outputs += [torch.zeros_like(output) for _ in range(length - len(outputs))]
    return carry, torch.stack(outputs)


def compile_stateless(function: Function, variables: Variables) -> Function:
    return xla.wrap_step(torch.no_grad()(lambda *args: function(*_convert_to_tensors(args))))


def sync_model_state(model: keras.Model) -> None:
    """On torch the variables never leave the model. PyTorch/XLA may have deferred updates."""
    xla.end_step()
