"""Experiments on patterns that nanochat uses."""

from keras_nanochat.portability.experiments.registry import experiment
from keras_nanochat.portability.experiments.runtimes import Runtime, Tensor


@experiment()
def growing_cache(on: Runtime) -> object:
    """A KV cache that grows by one token at each step.

    Cause: The cache has a new shape for every token, so every token costs a compilation. Slicing a
        fixed buffer up to the position, as upstream does without FlashAttention, is the same.
    Portable: Allocate the cache once, write at a position held in a tensor, and mask the rest (see
        `fixed_cache`).
    Here: model/kv_cache.py: `allocate_cache` allocates fixed-size ring buffers.
    """
    append = on.jit(lambda cache, key: on.xp.concatenate([cache, key]))
    cache = on.generate_tensor(1, 4)
    for _ in on.iterate_steps():
        cache = append(cache, on.generate_tensor(1, 4))
    return cache


@experiment()
def fixed_cache(on: Runtime) -> object:
    """A fixed-size KV cache, written at a position that is a tensor.

    Cause: The position is a runtime input, so every token reuses one compiled function.
    Portable: No change is needed.
    Here: model/kv_cache.py: `KVCacheWriter` writes at each sequence's position, and masks the other
        slots.
    """

    def write_entry(cache: Tensor, position: Tensor, key: Tensor) -> Tensor:
        return cache.at[position].set(key) if on.jax else cache.index_copy_(0, position, key)

    step, cache = on.jit(write_entry), on.generate_tensor(8, 4)
    for position in on.iterate_steps():
        cache = step(cache, on.make_tensor([position]), on.generate_tensor(1, 4))
    return cache


@experiment()
def item_in_loop(on: Runtime) -> object:
    """`.item()` at each step of a loop.

    Cause: The host blocks on the device's result before it can dispatch more work, so the device
        idles. This also applies to GPUs. PyTorch/XLA also has to end its graph at each read.
    Portable: Keep totals and positions on the device, and read them rarely, or one step late.
    Here: trainer/dispatcher.py: `StepDispatcher` reads each loss one step late on an accelerator.
    """
    loss = on.jit(lambda x: (x * x).mean())
    return [loss(on.generate_tensor(8)).item() for _ in on.iterate_steps()]


@experiment()
def in_place_update(on: Runtime) -> object:
    """Assigning to a slice of a tensor.

    Cause: JAX arrays are immutable. PyTorch/XLA rewrites the assignment as a new tensor.
    Portable: Return the new value, from `x.at[0].set(...)` or `keras.ops.slice_update`, and donate
        the old one so that XLA reuses its memory.
    Here: backends/jax/kv_cache.py: `write_entries` returns the new cache, and its caller donates
        the old buffers.
    """
    x = on.generate_tensor(4)
    x[0] = 5.0
    return x


@experiment()
def baked_rate(on: Runtime) -> object:
    """A compiled step that reads its learning rate from a Python variable.

    Cause: `jax.jit` reads the variable once, at trace time, so the schedule has no effect.
        `torch.compile` with static shapes recompiles for each learning rate. PyTorch/XLA traces
        every step, and passes the learning rate as an input.
    Portable: Pass the learning rate as a tensor, or compute it from a step counter on the device.
    Here: optimizer/schedule.py: `compute_hyperparameters` computes the learning rates from the
        step, on the device.
    """
    settings, weight = {"learning_rate": 0.0}, on.make_tensor([1.0])

    def update_weight(weight: Tensor) -> Tensor:
        return weight - settings["learning_rate"] * weight

    if on.jax or on.xla:
        step = on.jit(update_weight)
    else:
        step = on.torch.compile(update_weight, backend="eager", dynamic=False)
    for index in on.iterate_steps():
        settings["learning_rate"] = 0.3 / (1 + index)
        weight = step(weight)
    return weight


@experiment()
def tpu_precision(on: Runtime) -> object:
    """A float32 matmul at the TPU's default precision.

    Cause: By default a TPU rounds float32 operands to bfloat16, and accumulates in float32. On
        other platforms, the experiment emulates that rounding.
    Portable: Pass `precision="highest"` where float32 accuracy is required.
    Here: backends/jax/matmul.py: `compute_matmul` requests the highest precision for float32.
    """
    x = on.generate_tensor(16, 16) / 3
    if on.record_emulation():
        x = on.make_tensor(on.convert_to_python(x.astype("bfloat16") if on.jax else x.bfloat16()))
    return x @ x


@experiment()
def norm_epsilon(on: Runtime) -> object:
    """RMS norm of small values, with each library's default epsilon.

    Cause: torch's default is float32's epsilon, 2**-23, and Keras's is 1e-7.
    Portable: Set the epsilon explicitly.
    Here: config/architecture.py: `NORM_EPSILON` is torch's default.
    """
    x = on.generate_tensor(4) / 1024
    return on.ops.rms_normalization(x) if on.jax else on.torch.nn.functional.rms_norm(x, (4,))


@experiment()
def muon_transposed(on: Runtime) -> object:
    """Muon's row norms and learning rate scale, applied unchanged to each library's weight layout.

    Cause: torch's weights are [out, in] and Keras's kernels [in, out]. Orthogonalization commutes
        with transposition, but per-row operations then act on the wrong axis.
    Portable: Name the axes "input" and "output", and never "rows" and "columns".
    Here: optimizer/muon.py: `INPUT_AXIS` and `OUTPUT_AXIS` name the axes.
    """

    def compute_update(gradient: Tensor) -> Tensor:
        row_count, column_count = gradient.shape
        row_norms = (gradient * gradient).sum(1)[:, None] ** 0.5
        return gradient / row_norms * max(1, row_count / column_count) ** 0.5

    gradient = on.generate_tensor(16, 4)  # of a layer with 4 inputs and 16 outputs
    return compute_update(gradient.T).T if on.jax else compute_update(gradient)
