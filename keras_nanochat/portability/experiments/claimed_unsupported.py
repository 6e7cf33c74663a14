"""Experiments on code commonly claimed to fail on a TPU, and its workarounds."""

import numpy as np

from keras_nanochat.portability.experiments.registry import experiment
from keras_nanochat.portability.experiments.runtimes import NotRun, Runtime


@experiment()
def cuda_kernel(on: Runtime) -> object:
    """An attention kernel written for CUDA: FlashAttention 3 on torch, and cuDNN's on XLA.

    Cause: A custom kernel is machine code for NVIDIA's GPUs, and XLA has no graph of it to compile.
        FlashAttention 3 cannot be installed without CUDA, so the XLA runtimes try the CUDA
        attention kernels that come with torch and with JAX.
    Portable: Use the device's own kernel: Splash on a TPU (see `splash_attention`), or explicit
        matmuls, which XLA compiles for any device.
    Here: backends/jax/attention.py: `select_attention_kernel` selects a kernel for the platform.
    """
    x = on.generate_tensor(1, 128, 2, 64)
    if on.jax:
        x = x.astype("bfloat16")
        return on.jax.nn.dot_product_attention(x, x, x, implementation="cudnn")
    if on.xla:
        x = x.bfloat16()
        return on.torch.ops.aten._scaled_dot_product_cudnn_attention(x, x, x, None, False)[0]
    if not on.torch.cuda.is_available():
        raise NotRun("needs a CUDA GPU")
    x = x.bfloat16().cuda()
    return on.import_module("flash_attn_interface").flash_attn_func(x, x, x)


@experiment(tests_claim=False, tolerance=2**-7)  # On a TPU, the kernel's matmuls are bfloat16.
def splash_attention(on: Runtime) -> object:
    """Attention under a sliding window: Splash on JAX, against torch's SDPA.

    Cause: Splash is JAX's kernel for TPUs. It computes the same attention, and skips the blocks
        outside the window. On other platforms, it runs in Pallas's interpreter.
    Portable: Scale the queries yourself, and pad length and head size to multiples of 128.
    Here: backends/jax/attention.py: `compute_splash_attention` pads the inputs and builds the mask.
    """
    query, key, value = (on.generate_tensor(1, 128, 1, 128) for _ in range(3))
    if on.jax:
        from keras_nanochat.backends.jax import attention, devices

        with devices.override_platform("tpu", interpret=on.record_emulation()):
            attend = on.jit(lambda q, k, v: attention.compute_splash_attention(q, k, v, 32))
            return attend(query / 8, key, value)
    distance = np.subtract.outer(np.arange(128), np.arange(128))
    mask = on.make_tensor((distance >= 0) & (distance <= 32))
    heads = (x.transpose(1, 2) for x in (query, key, value))
    return on.torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=1 / 8)


@experiment()
def cuda_tensor(on: Runtime) -> object:
    """`torch.cuda.LongTensor`, which like `.cuda()` and `device="cuda"` names the device.

    Cause: These initialize CUDA, which a TPU host does not have.
    Portable: Choose one `device`, and pass it on. JAX and Keras place new tensors themselves.
    Here: backends/torch/train_step.py: `run_step` leaves each batch's placement to Keras.
    """
    return on.torch.cuda.LongTensor([1, 2, 3])


@experiment()
def cuda_synchronize(on: Runtime) -> object:
    """`torch.cuda.synchronize`, like the calls for streams, events and a GPU's properties.

    Cause: These initialize CUDA, which a TPU host does not have.
    Portable: Wait with `torch_xla.sync(wait=True)` or `jax.block_until_ready(result)`.
    Here: trainer/dispatcher.py: `StepDispatcher` times a training step by reading its loss.
    """
    return on.torch.cuda.synchronize()


@experiment(tests_claim=False, expected="torch.float16")
def cuda_autocast(on: Runtime) -> object:
    """Mixed precision through `torch.autocast("cuda")`.

    Cause: Autocast applies to one kind of device. Tensors on any other stay in float32.
    Portable: Pass your device's type to `torch.autocast`, or cast explicitly.
    Here: model/ops.py: `apply_linear` casts each kernel to its input's dtype.
    """
    x = on.generate_tensor(4, 4)
    with on.torch.autocast("cuda"):
        return str((x @ x).dtype)


@experiment(tests_claim=False, expected="nccl")
def nccl_backend(on: Runtime) -> object:
    """A process group with the "nccl" backend.

    Cause: NCCL is NVIDIA's library, and supports only GPUs.
    Portable: On PyTorch/XLA, name the "xla" backend. On JAX, call `jax.distributed.initialize`.
    Here: distribution/mesh.py: `distribute` initializes the distributed runtime.
    """
    distributed = on.torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    backend = distributed.get_backend()
    distributed.destroy_process_group()
    return backend


@experiment()
def dynamic_shapes(on: Runtime) -> object:
    """Inputs of a new length at each step.

    Cause: XLA compiles a program for exact shapes, so each new shape costs a compilation.
    Portable: Pad to a few fixed lengths, and mask the padding (see `padded_shapes`).
    Here: utils/integers.py: `round_up_to_bucket` rounds sizes up to a few buckets.
    """
    compute_sum = on.jit(lambda x: (x * x).sum())
    return [compute_sum(on.generate_tensor(3 + step)) for step in on.iterate_steps()]


@experiment(tests_claim=False)
def padded_shapes(on: Runtime) -> object:
    """The same inputs, padded on the host to one length.

    Cause: Every step has the same shapes, so all steps reuse one compiled function.
    Portable: No change is needed.
    Here: data/dataset.py: `pad_batch` pads a partial batch with masked sequences.
    """
    compute_sum = on.jit(lambda x: (x * x).sum())
    inputs = (on.generate_array(3 + step) for step in on.iterate_steps())
    return [compute_sum(on.make_tensor(np.pad(x, (0, 16 - len(x))))) for x in inputs]


@experiment()
def boolean_mask(on: Runtime) -> object:
    """`x[mask]`, whose shape depends on the data, as those of `nonzero` and `unique` do.

    Cause: The result's size is unknown until the mask has been computed. JAX raises an error in a
        compiled step. PyTorch/XLA copies the mask to the host, and compiles for the resulting size.
    Portable: Keep the shape: `where(mask, x, 0)`.
    Here: trainer/losses.py: `compute_fused_cross_entropy` gives masked tokens a weight of 0.
    """
    compute_sum = on.jit(lambda x: x[x > 0].sum())
    values = np.arange(-8, 0, dtype="float32")
    return [compute_sum(on.make_tensor(values + step)) for step in on.iterate_steps()]


@experiment()
def data_branch(on: Runtime) -> object:
    """`if` on a tensor's value.

    Cause: Python needs a concrete value to select a branch, and a `jax.jit` tracer has none.
        PyTorch/XLA executes the pending graph and blocks on the result.
    Portable: Compute both branches, and select with `where` (see `where_select`).
    Here: backends/jax/train_step.py: `apply_gradients_if` reverts an invalid update with `where`.
    """
    flip_sign = on.jit(lambda x: x if x.sum() > 0 else -x)
    return [flip_sign(on.make_tensor([(-1.0) ** step, 0.0])) for step in on.iterate_steps()]


@experiment(tests_claim=False)
def where_select(on: Runtime) -> object:
    """The same selection, with `where`.

    Cause: The selection is an operation in the compiled graph, so the host never needs the value.
    Portable: No change is needed.
    Here: backends/jax/train_step.py: `apply_gradients_if` reverts an invalid update with `where`.
    """
    flip_sign = on.jit(lambda x: on.xp.where(x.sum() > 0, x, -x))
    return [flip_sign(on.make_tensor([(-1.0) ** step, 0.0])) for step in on.iterate_steps()]


@experiment(expected={"rows in each call": [4, 4]})
def data_parallel(on: Runtime) -> object:
    """`nn.DataParallel`, sharding a batch of eight over two devices.

    Cause: It does not support XLA devices. Without a GPU, it silently calls the module once, on one
        device.
    Portable: Annotate how tensors are sharded, and let XLA partition the computation (see `spmd`).
    Here: distribution/mesh.py: `distribute` creates the device mesh.
    """
    batch_sizes, module = [], on.torch.nn.Identity()
    module.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    on.torch.nn.DataParallel(module, device_ids=[0, 1])(on.generate_tensor(8, 4))
    return {"rows in each call": batch_sizes}


@experiment(tests_claim=False, needs_own_process=True, expected={"rows on each device": [4, 4]})
def spmd(on: Runtime) -> object:
    """The same sharding with SPMD: a Keras layout map on JAX, and `mark_sharding` on PyTorch/XLA.

    Cause: The function is written for one device, and XLA partitions it according to its inputs'
        shardings.
    Portable: Create a device mesh, and give each large tensor a layout.
    Here: distribution/mesh.py: `build_layout_map` has the rule for each weight.
    """
    if on.jax:
        distribution = on.import_module("keras").distribution
        mesh = distribution.DeviceMesh((2,), ["batch"], on.get_two_devices())
        layouts = distribution.LayoutMap(mesh)
        layouts["inputs"] = ("batch", None)
        x = distribution.distribute_tensor(on.generate_tensor(8, 4), layouts["inputs"])
        shards = on.jit(lambda x: x * 2)(x).addressable_shards
    else:
        spmd, device_count = on.start_spmd()
        mesh = spmd.Mesh(np.arange(device_count), (2, device_count // 2), ("batch", "unused"))
        x = on.generate_tensor(8, 4)
        spmd.mark_sharding(x, mesh, ("batch", None))
        doubled = x * 2
        on.xla.sync(wait=True)
        shards = spmd.XLAShardedTensor(doubled).local_shards
    return {"rows on each device": [len(shard.data) for shard in shards[:2]]}


@experiment()
def script_control_flow(on: Runtime) -> object:
    """A Python loop on a tensor's value under `torch.jit.script`.

    Cause: TorchScript keeps the loop, but its interpreter runs on the host and reads the condition
        at each iteration. XLA sees only the subgraphs between the reads.
    Portable: Use a loop of fixed length with `where`, or `keras.ops.while_loop`.
    Here: backends/jax/gradients.py: `accumulate_gradients` loops over micro-batches with a scan.
    """
    script = on.get_torchscript_function("script")
    import torch

    def halve_repeatedly(x: torch.Tensor) -> torch.Tensor:
        while x.sum() > 1:
            x = x / 2
        return x

    scripted = on.jit(script(halve_repeatedly))
    return [scripted(on.make_tensor([1.0, 2.0])) for _ in on.iterate_steps()]
