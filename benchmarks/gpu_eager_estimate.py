"""Estimates eager torch's training step on a GPU, by running it on fake tensors.

    python benchmarks/gpu_eager_estimate.py --gpu t4 --depth 8 --batch-size 128

Each operator is one kernel in the model of `gpu_roofline.py`. Python's time is not counted, and
neither are the optimizer and attention's FLOPs, so the estimate is a lower bound.
"""

import argparse
import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import gpu_roofline as roofline
import torch
from gpu_compiler import GPUS, GpuSpec
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

# Operators that access only as much of their first operand as their other tensors cover.
INDEXING_OPERATORS = {"index", "gather", "index_add_"}


class KernelRecorder(TorchDispatchMode):
    """Records a `Kernel` for each operator that is not a view. A host read returns 1."""

    def __init__(self, gpu: GpuSpec) -> None:
        super().__init__()
        self.gpu, self.kernels = gpu, list[roofline.Kernel]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None):
        name = operator.overloadpacket.__name__
        if name == "_local_scalar_dense":
            return 1
        outputs = operator(*args, **kwargs or {})
        operands = args[1:] if name in INDEXING_OPERATORS else args
        results = args[-1] if name == "index_add_" else outputs
        tensors = [x for x in pytree.tree_leaves((operands, results)) if torch.is_tensor(x)]
        is_view = operator.is_view or name in ("_unsafe_view", "detach", "empty", "empty_like")
        if operator.namespace != "aten" or is_view or not tensors:
            return outputs
        byte_count = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        group, seconds = "elementwise", 0.0
        if "mm" in name and (count_flops := flop_registry.get(operator.overloadpacket)):
            flops = count_flops(*args, **kwargs or {}, out_val=outputs)
            group, seconds = "matmul", flops / (roofline.MATMUL_EFFICIENCY * self.gpu.flops)
        memory_seconds = byte_count / (roofline.MEMORY_EFFICIENCY * self.gpu.bytes_per_second)
        seconds = max(seconds, memory_seconds, roofline.MIN_KERNEL_SECONDS)
        self.kernels.append(roofline.Kernel(group, name, 1, byte_count, seconds))
        return outputs


@contextlib.contextmanager
def use_fake_gpu(
    gpu: GpuSpec, variables: list, device: str = "cuda"
) -> Iterator[list[roofline.Kernel]]:
    """Moves `variables` to a fake GPU, where mixing devices is an error. Yields the kernels.

    Autograd needs a driver for "cuda", so a backward pass takes `device="cpu"`.
    """
    import keras

    from keras_nanochat.backends import common
    from keras_nanochat.backends.torch import devices

    dtypes = common.get_gpu_dtypes("{}.{}".format(*gpu.capability))
    info = common.DeviceInfo("gpu", gpu.name, 1, int(gpu.memory_bytes), *dtypes, can_compile=False)
    with (
        mock.patch.object(devices, "get_device_info", lambda: info),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: gpu.capability),
        FakeTensorMode(allow_non_fake_inputs=True),
        keras.device(device),
    ):
        values = [torch.empty(v.shape, dtype=v.value.dtype, device=device) for v in variables]
        with (
            keras.StatelessScope(list(zip(variables, values, strict=True))),
            KernelRecorder(gpu) as recorder,
        ):
            yield recorder.kernels


def run_fake_step(lm: Any, batch_size: int, trainable: list, device: str = "cuda") -> torch.Tensor:
    """Computes the gradients of `trainable` with the default plan, and returns the loss."""
    from keras_nanochat.trainer.step import compute_loss_and_gradients

    shape = batch_size, lm.backbone.architecture.max_sequence_length
    token_ids, mask, weights = (
        torch.ones(shape, dtype=dtype, device=device)
        for dtype in (torch.int32, torch.bool, torch.float32)
    )
    batch = {"token_ids": token_ids, "padding_mask": mask}, token_ids, weights
    return compute_loss_and_gradients(lm.backbone, batch, lm.get_execution_plan(shape), trainable)[
        0
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", choices=GPUS, default="t4")
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--batch-size", type=int, required=True, help="in sequences")
    arguments = parser.parse_args()
    os.environ["KERAS_BACKEND"] = "torch"
    import keras_nanochat as kn

    architecture = kn.Architecture.from_depth(arguments.depth)
    lm = kn.NanochatCausalLM(kn.NanochatBackbone(**vars(architecture)))
    with use_fake_gpu(GPUS[arguments.gpu], lm.backbone.weights, "cpu") as kernels:
        lm.planner.plan_run(token_count=0, is_masked=False)
        shape = arguments.batch_size, architecture.max_sequence_length
        micro_batch_size = lm.get_execution_plan(shape).micro_batch_size
        run_fake_step(lm, micro_batch_size, lm.backbone.trainable_weights, "cpu")
    roofline.print_totals(kernels, "group")
    roofline.print_totals([x for x in kernels if x.group == "elementwise"], "label", 10)
    micro_batch_count = arguments.batch_size // micro_batch_size
    seconds = micro_batch_count * math.fsum(kernel.seconds for kernel in kernels)
    print(f"Estimate: {seconds * 1e3:.0f} ms for {micro_batch_count} such micro-batches")


if __name__ == "__main__":
    main()
