"""Experiments on code commonly claimed to run on a TPU with caveats."""

import numpy as np

from keras_nanochat.portability.experiments.registry import experiment
from keras_nanochat.portability.experiments.runtimes import Runtime, Tensor


@experiment()
def loader_placement(on: Runtime) -> object:
    """A data loader's host batches, multiplied by weights on the device.

    Cause: PyTorch/XLA requires both operands on its device. JAX transfers NumPy arguments
        automatically.
    Portable: Have the loader yield host arrays, and transfer them in one function, outside its
        workers.
    Here: data/input_adapters.py: `InputAdapter` yields NumPy arrays, which Keras moves.
    """
    weight, inputs = on.generate_tensor(4, 2), on.generate_array(8, 4)
    loader = np.split(inputs, 2) if on.jax else on.torch.utils.data.DataLoader(inputs, batch_size=4)
    return [on.jit(lambda x: x @ weight)(batch) for batch in loader]


@experiment()
def float64(on: Runtime) -> object:
    """A sum that needs float64: 1 + 1e-10 - 1.

    Cause: JAX downcasts float64 to float32 unless `jax_enable_x64` is set. PyTorch/XLA preserves
        the dtype, and its support depends on the device.
    Portable: Compute in float32, and accumulate long sums on the host.
    Here: evaluation/likelihood.py: `make_bpb_evaluator` sums the batch losses in Python.
    """
    return on.make_tensor(np.array([1 + 1e-10])) - 1


@experiment()
def pad_sequence(on: Runtime) -> object:
    """`pad_sequence`, which pads each batch to its longest sequence.

    Cause: The maximum length differs between batches, and each new length costs a compilation.
    Portable: Pad to a fixed length or to a few buckets, or pack documents into fixed-length
        sequences.
    Here: data/packing.py: `pack_documents` packs documents into fixed-length sequences.
    """

    def pad_batch(sequences: list[np.ndarray]) -> Tensor:
        if on.jax:
            keras = on.import_module("keras")
            return keras.utils.pad_sequences(sequences, dtype="float32", padding="post")
        tensors = [on.torch.tensor(sequence) for sequence in sequences]
        return on.torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

    compute_sum = on.jit(lambda batch: batch.sum(1))
    batches = ([on.generate_array(2), on.generate_array(3 + step)] for step in on.iterate_steps())
    return [compute_sum(on.make_tensor(pad_batch(batch))) for batch in batches]


@experiment()
def random_seed(on: Runtime) -> object:
    """Random numbers drawn on the device from the seed 0.

    Cause: Each runtime has its own generator. A seed reproduces a run only on the same runtime.
    Portable: To compare runtimes, copy the weights, and shuffle data with NumPy on the host.
    Here: data/packing.py: `ConcatenatingPacker` shuffles with NumPy.
    """
    if on.jax:
        return on.jax.random.uniform(on.jax.random.key(0), (3,))
    (on.xla or on.torch).manual_seed(0)
    return on.torch.rand(3, device=on.device)
