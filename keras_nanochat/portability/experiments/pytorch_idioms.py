"""Experiments on idioms of PyTorch models and training scripts."""

from keras_nanochat.portability.experiments.registry import experiment
from keras_nanochat.portability.experiments.runtimes import Runtime, Tensor


@experiment(expected=True)
def silent_cpu(on: Runtime) -> object:
    """Whether `"cuda" if torch.cuda.is_available() else "cpu"` selects the runtime's device.

    Cause: A TPU host has no CUDA, so the script runs on its CPU, without an error.
    Portable: Add a branch that selects `torch_xla.device()` where torch_xla is installed.
    Here: backends/torch/xla.py: `register_device` raises if the requested device is missing.
    """
    device = "cuda" if on.torch.cuda.is_available() else "cpu"
    return device == on.device.type


@experiment()
def set_device(on: Runtime) -> object:
    """`torch.cuda.set_device`, with which each process selects its GPU.

    Cause: It initializes CUDA, which a TPU host does not have.
    Portable: Remove the call. `torch_xla.launch` starts one process for each device, in which
        `torch_xla.device()` returns that device.
    Here: distribution/mesh.py: `distribute` assigns the devices.
    """
    return on.torch.cuda.set_device(0)


@experiment()
def step_boundary(on: Runtime) -> object:
    """A training loop with no step boundary, which reads its loss every second step.

    Cause: PyTorch/XLA defers operations until `torch_xla.sync()`. Without that, the weights stay
        a graph of all steps so far, and each read compiles and runs a longer one.
    Portable: Call `torch_xla.sync()` after `optimizer.step()` and after each micro-batch, or
        iterate over an `MpDeviceLoader`.
    Here: backends/torch/xla.py: `wrap_step` ends the graph after each step.
    """
    weight, losses = on.torch.nn.Parameter(on.generate_tensor(4)), []
    optimizer = on.torch.optim.SGD([weight], lr=0.125)
    for step in on.iterate_steps():
        optimizer.zero_grad()
        (loss := (weight * weight).sum()).backward()
        optimizer.step()
        losses += [loss.item()] if step % 2 else []
    return losses


@experiment(expected=True)
def tied_weights(on: Runtime) -> object:
    """Whether two layers still share a weight after `model.to(device)`.

    Cause: A move to XLA replaces each layer's parameter with a new one, so the copies train apart.
        An optimizer that was created earlier updates only the old parameters.
    Portable: Call `model.to(device)` first. Then tie any weights, and create the optimizer.
    Here: portability/tracing/tracer.py: `transfer_model` moves a tied weight only once.
    """
    model = on.torch.nn.Sequential(on.torch.nn.Embedding(4, 2), on.torch.nn.Linear(2, 4))
    model[1].weight = model[0].weight
    model.to(on.device)
    return model[1].weight is model[0].weight


@experiment()
def host_operand(on: Runtime) -> object:
    """`torch.cat` of a device tensor and one that was created without a device.

    Cause: The new tensor is on the CPU. PyTorch/XLA transfers such an operand for elementwise
        arithmetic, but not for a concatenation, a matmul or a selection.
    Portable: Create the tensor with `device=x.device`, or register it as a buffer.
    Here: portability/tracing/passes.py: `_compute_loss` creates its tensor on the output's device.
    """
    return on.torch.cat([on.generate_tensor(2), on.torch.zeros(2)])


@experiment()
def packed_sequence(on: Runtime) -> object:
    """`pack_padded_sequence` and `pad_packed_sequence`, as recurrent models use them.

    Cause: The packed shape depends on the lengths. PyTorch/XLA also moves the batch sizes to its
        device, where recurrent layers and `pad_packed_sequence` cannot read them.
    Portable: Run the layer on the padded batch, and mask or gather its outputs by length.
    Here: trainer/losses.py: `compute_fused_cross_entropy` gives padding a weight of 0.
    """
    rnn = on.torch.nn.utils.rnn
    return rnn.pad_packed_sequence(rnn.pack_padded_sequence(on.generate_tensor(3, 2), [3, 2]))[0]


@experiment()
def fused_optimizer(on: Runtime) -> object:
    """`AdamW(fused=True)`.

    Cause: The fused kernels exist for CUDA and a few other devices, and not for XLA.
    Portable: Omit `fused`. XLA fuses the update itself.
    Here: optimizer/muon_adamw.py: `MuonAdamW` is written in plain operations.
    """
    weight = on.torch.nn.Parameter(on.generate_tensor(4))
    weight.grad = on.generate_tensor(4)
    on.torch.optim.AdamW([weight], fused=True).step()
    return weight.detach()


@experiment()
def grad_scaler(on: Runtime) -> object:
    """Loss scaling for float16 with `GradScaler`.

    Cause: At each step, the scaler reads from the device whether a gradient overflowed.
    Portable: Compute in bfloat16, which has float32's range and needs no scaling.
    Here: trainer/planner.py: `select_dtype` selects bfloat16 where the device has it.
    """
    weight = on.torch.nn.Parameter(on.generate_tensor(4))
    optimizer = on.torch.optim.SGD([weight], lr=0.125)
    scaler = on.torch.amp.GradScaler(on.device.type)
    for _ in on.iterate_steps():
        optimizer.zero_grad()
        scaler.scale((weight * weight).sum()).backward()
        on.jit(lambda: (scaler.step(optimizer), scaler.update()))()
    return weight.detach()


@experiment()
def dynamic_slice(on: Runtime) -> object:
    """A slice whose bound is a Python number that changes at each step.

    Cause: The bound is part of the compiled graph, so each value costs a compilation. That also
        holds for an offset that leaves the shape unchanged.
    Portable: Keep the full size and mask with `arange(size) < bound`. For an offset, pass a tensor
        of indices to `index_select` or `index_copy_`.
    Here: model/kv_cache.py: `KVCacheWriter` reads the whole buffer under a mask.
    """
    x = on.generate_tensor(8)
    return [on.jit(lambda x, n=1 + step: x[:n].sum())(x) for step in on.iterate_steps()]


@experiment()
def python_branch(on: Runtime) -> object:
    """Layers that Python skips in some steps, as LayerDrop does.

    Cause: Each combination of layers is another graph. `jax.jit` traces one, and repeats it.
    Portable: Run every layer, and multiply its output by a random 0 or 1 that is a tensor.
    Here: backends/torch/xla.py: `apply_gradients_if` selects with `where` instead of branching.
    """
    skipped_layers: set[int] = set()

    def forward(x: Tensor) -> Tensor:
        for index, layer in enumerate((on.xp.sin, on.xp.cos, on.xp.tanh)):
            x = x if index in skipped_layers else x + layer(x)
        return x

    step, x, outputs = on.jit(forward), on.generate_tensor(4), []
    for index in on.iterate_steps():
        skipped_layers = {layer for layer in range(3) if index >> layer & 1}
        outputs.append(step(x))
    return outputs


@experiment()
def cpu_fallback(on: Runtime) -> object:
    """`median`, one of the operators that PyTorch/XLA cannot lower.

    Cause: PyTorch/XLA ends its graph, copies the operands to the host, and runs the CPU's kernel.
    Portable: Compose it from operators that XLA has, such as `sort` for `median`, or compute it in
        the data loader.
    Here: generation/sampling.py: `sample_tokens` draws with `cumsum` and a comparison.
    """
    compute_median = on.jit(lambda x: on.xp.median(x))
    return [compute_median(on.generate_tensor(7)) for _ in on.iterate_steps()]


@experiment()
def unsupported_operator(on: Runtime) -> object:
    """A sparse matmul, one of the operators that cannot fall back to the CPU either.

    Cause: An XLA device has only dense tensors.
    Portable: Express it with dense tensors and common operators, or compute it on the host.
    Here: backends/torch/gradients.py: `accumulate_gradients` scatters into a dense gradient.
    """
    return on.torch.sparse.mm(on.generate_tensor(4, 4).to_sparse(), on.generate_tensor(4, 2))
