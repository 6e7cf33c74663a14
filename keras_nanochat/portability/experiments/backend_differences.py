"""Experiments in which identical Keras code gives backend-dependent results."""

from collections.abc import Callable

from keras_nanochat.portability.experiments.registry import experiment
from keras_nanochat.portability.experiments.runtimes import Runtime, Tensor


@experiment()
def wide_dtypes(on: Runtime) -> object:
    """Creating float64 and int64 tensors, and adding them.

    Cause: JAX downcasts both to 32 bits. torch creates them, but `ops.add` downcasts them too.
    Portable: Use float32 and int32.
    Here: model/ops.py: `reorder_ids` casts ids to int32.
    """
    tensors = [on.ops.ones(1, "float64"), on.ops.ones(1, "int64")]
    return " ".join(on.ops.dtype(x) for x in [*tensors, *(on.ops.add(x, x) for x in tensors)])


@experiment(expects_error=True)
def embedding_out_of_range(on: Runtime) -> object:
    """An out-of-range id in an embedding lookup.

    Cause: A compiled XLA program cannot raise, so a lookup has to return something.
    Portable: Check ids on the host, before they reach the device.
    Here: model/base.py: `check_ids` rejects out-of-range ids.
    """
    return on.import_module("keras").layers.Embedding(4, 1, "ones")(on.ops.array([9]))


@experiment(expects_error=True)
def index_past_end(on: Runtime) -> object:
    """An out-of-range index.

    Cause: JAX clamps the index, and returns the last element.
    Portable: Check lengths on the host, or make indices that cannot be out of range.
    Here: model/kv_cache.py: `KVCacheWriter` takes each position modulo the ring buffer's size.
    """
    return on.ops.arange(4)[9]


@experiment(expects_error=True)
def take_out_of_range(on: Runtime) -> object:
    """`take_along_axis` with an index out of range.

    Cause: JAX fills with NaN. On torch, Keras wraps the index around.
    Portable: Make indices that cannot be out of range, or clip them.
    Here: model/ops.py: `compute_padding_permutation` gets its indices from a sort.
    """
    return on.ops.take_along_axis(on.ops.arange(4.0), on.ops.array([5]), axis=0)


@experiment(expects_error=True)
def label_out_of_range(on: Runtime) -> object:
    """An out-of-range class label.

    Cause: On JAX the label becomes a one-hot row of zeros, whose loss is 0.
    Portable: Check labels on the host, and mask with weights, never with a special label.
    Here: data/input_checks.py: `read_batch` checks the targets.
    """
    labels, logits = on.ops.array([9]), on.ops.ones((1, 4))
    return on.ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)


@experiment(expects_error=True)
def update_past_end(on: Runtime) -> object:
    """`slice_update` at the end of a full cache.

    Cause: XLA clamps the start index so that the update fits, and overwrites the last slot. torch
        assigns to an empty slice.
    Portable: Stop before the cache is full, or use a ring buffer.
    Here: model/kv_cache.py: `KVCacheWriter` takes each position modulo the ring buffer's size.
    """
    return on.ops.slice_update(on.ops.zeros(4), [4], on.ops.ones(1))


@experiment(expects_error=True)
def slice_past_end(on: Runtime) -> object:
    """`slice` with an out-of-range end index.

    Cause: XLA keeps the size and clamps the start index. torch keeps the start index and truncates
        the result.
    Portable: Pad first, so that every slice fits.
    Here: trainer/losses.py: `compute_fused_cross_entropy` pads the tokens to a multiple of the
        chunk size.
    """
    return on.ops.slice(on.ops.arange(4), [3], [2])


@experiment(expected=[3, 2, 1, 0])
def negative_stride(on: Runtime) -> object:
    """Reversing with `[::-1]`.

    Cause: torch's tensors have no negative strides.
    Portable: Use `keras.ops.flip`, or gather by an explicit order.
    Here: model/ops.py: `reorder_ids` gathers by an explicit order.
    """
    return on.ops.arange(4)[::-1]


@experiment()
def keras_seed(on: Runtime) -> object:
    """`keras.random` with the same seed.

    Cause: Keras passes the seed to the backend's own generator. On PyTorch/XLA it cannot create
        one.
    Portable: To compare backends, copy the weights and disable dropout, as `diff` does.
    Here: portability/comparison/recorder.py: `disable_random_layers` disables dropout.
    """
    return on.import_module("keras").random.uniform((3,), seed=0)


@experiment()
def int32_overflow(on: Runtime) -> object:
    """An int32 `.sum()` that exceeds 2**31.

    Cause: torch sums integers in int64. JAX stays in int32, and wraps around.
    Portable: Count tokens and bytes in Python, on the host.
    Here: evaluation/likelihood.py: `make_bpb_evaluator` counts bytes in Python.
    """
    return on.ops.array([2**30] * 3, "int32").sum()


@experiment(expects_error=True)
def division_by_zero(on: Runtime) -> object:
    """Integer division by zero.

    Cause: A compiled XLA program cannot raise, so the division returns a number.
    Portable: Divide by `maximum(count, 1)`.
    Here: trainer/objective.py: `normalize_weights` replaces a divisor of 0 with 1.
    """
    return on.ops.array([7]) // on.ops.array([0])


def _run_as_layer(on: Runtime, function: Callable[[Tensor], Tensor]) -> list:
    """Returns the outputs of `function`, run as a Keras layer in a jitted step."""
    keras = on.import_module("keras")
    keras.config.disable_traceback_filtering()  # The filter replaces JAX's errors with its own.
    step = on.jit(keras.layers.Lambda(function))
    return [step(on.make_tensor([1.0, -2.0, 3.0])) for _ in on.iterate_steps()]


@experiment()
def keras_mask(on: Runtime) -> object:
    """A boolean mask in a layer, under jit.

    Cause: Keras compiles its steps on JAX, where shapes cannot depend on data. On torch it runs
        them eagerly.
    Portable: Keep the shape: `keras.ops.where(mask, x, 0)`.
    Here: model/ops.py: `reorder_ids` masks the padding with `where`.
    """
    return _run_as_layer(on, lambda x: x * x[x > 0].sum())


@experiment()
def keras_branch(on: Runtime) -> object:
    """`if` on a tensor in a layer, under jit.

    Cause: Keras compiles its steps on JAX, where a traced tensor has no concrete value. On torch it
        runs them eagerly.
    Portable: Use `keras.ops.where` or `keras.ops.cond`.
    Here: trainer/step.py: `_build_train_logs` selects the reported loss with `where`.
    """
    return _run_as_layer(on, lambda x: x if x.sum() > 0 else -x)


@experiment()
def augmented_assignment(on: Runtime) -> object:
    """The caller's tensor after a function has done `x += 1`.

    Cause: On torch `+=` mutates the tensor. On JAX it rebinds the name to a new array.
    Portable: Write `x = x + 1`, and return it.
    Here: model/decoder.py: `NanochatDecoder` updates the residual stream out of place.
    """

    def increment(x: Tensor) -> None:
        x += 1

    x = on.ops.zeros(2)
    increment(x)
    return x


@experiment(expected="float32")
def mixed_product(on: Runtime) -> object:
    """bfloat16 `@` float32.

    Cause: JAX promotes to float32. torch's matmul requires equal dtypes. PyTorch/XLA reports the
        left operand's dtype for the result.
    Portable: Cast the weight to its input's dtype.
    Here: model/ops.py: `apply_linear` casts each kernel to its input's dtype.
    """
    return on.ops.dtype(on.ops.ones((2, 2), "bfloat16") @ on.ops.ones((2, 2), "float32"))


@experiment()
def bfloat16_sum(on: Runtime) -> object:
    """The last element of a bfloat16 cumulative sum of 5,000 times 0.1.

    Cause: torch accumulates in float32. XLA rounds its partial sums to bfloat16.
    Portable: Cast to float32 before you sum.
    Here: model/ops.py: `apply_rms_norm` sums in float32.
    """
    return on.ops.cumsum(on.ops.full((5000,), 0.1, "bfloat16"))[-1]
