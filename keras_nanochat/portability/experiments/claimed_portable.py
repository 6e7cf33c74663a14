"""Experiments on code commonly claimed to run unchanged on a TPU."""

import numpy as np

from keras_nanochat.portability.experiments.registry import experiment
from keras_nanochat.portability.experiments.runtimes import Runtime, Tensor


@experiment()
def matmul(on: Runtime) -> object:
    """A matmul in a loop.

    Cause: XLA compiles the function once for these shapes and reuses it. The inputs are exact in
        bfloat16; `tpu_precision` covers rounding.
    Portable: No change is needed.
    Here: backends/jax/matmul.py: `compute_linear` is the matmul of every linear layer.
    """
    multiply = on.jit(lambda left, right: left @ right)
    generate = on.generate_tensor
    return [multiply(generate(8, 16), generate(16, 4)) for _ in on.iterate_steps()]


@experiment()
def linear_relu(on: Runtime) -> object:
    """A linear layer and a ReLU.

    Cause: The computation is the same. Only the weight's layout differs: torch stores [out, in],
        and Keras [in, out].
    Portable: Transpose each weight as you copy it.
    Here: formats/upstream.py: `build_weight_mappings` specifies which upstream weights are
        transposed.
    """
    weight, bias, x = on.generate_tensor(4, 16), on.generate_tensor(4), on.generate_tensor(8, 16)
    if on.jax:
        dense = on.import_module("keras").layers.Dense(4, activation="relu")
        dense.build(x.shape)
        dense.set_weights([weight.T, bias])
        return on.jit(dense)(x)
    linear = on.torch.nn.Linear(16, 4).to(on.device)
    linear.load_state_dict({"weight": weight, "bias": bias})
    return linear(x).relu()


@experiment()
def jit_trace(on: Runtime) -> object:
    """A static graph from `torch.jit.trace`, against `jax.jit`.

    Cause: Both record the operations of one call, which fully describe a function without branches.
    Portable: Keep shapes static and avoid data-dependent branches.
    Here: backends/jax/train_step.py: `jit_train_step` traces a complete training step.
    """

    def forward(x: Tensor) -> Tensor:
        return on.xp.tanh(x) * 2 + 1

    example = on.generate_tensor(8)
    if on.jax:
        traced = on.jit(forward)
    elif hasattr(on.torch.jit, "trace"):
        traced = on.jit(on.torch.jit.trace(forward, example))
    else:  # torch 2.16 has no TorchScript. FX records the same graph.
        make_fx = on.import_module("torch.fx.experimental.proxy_tensor").make_fx
        traced = on.jit(make_fx(forward)(example))
    return [traced(on.generate_tensor(8)) for _ in on.iterate_steps()]


@experiment(tests_claim=False, expected=[1.0, 2.0])
def traced_branch(on: Runtime) -> object:
    """A branch on data under `torch.jit.trace`, against `jax.jit`.

    Cause: torch's tracer warns, and keeps the branch that its example took. JAX's tracer has no
        concrete values, and raises an error.
    Portable: Compute both branches, and select with `where`.
    Here: backends/jax/train_step.py: `apply_gradients_if` reverts an invalid update with `where`.
    """

    def flip_sign(x: Tensor) -> Tensor:
        return x if x.sum() > 0 else -x

    example = on.make_tensor([1.0, 2.0])
    traced = flip_sign if on.jax else on.get_torchscript_function("trace")(flip_sign, example)
    return on.jit(traced)(-example)


@experiment()
def torch_compile(on: Runtime) -> object:
    """A static graph from `torch.compile`, against `jax.jit`.

    Cause: Dynamo captures the graph once. On PyTorch/XLA the `openxla` backend hands it to XLA.
    Portable: Keep shapes fixed, and name the backend on PyTorch/XLA.
    Here: backends/torch/compiler.py: `RegionCompiler` compiles one graph for each set of shapes.
    """

    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return on.xp.tanh(x @ weight)

    backend = "openxla" if on.xla else "eager"  # Inductor would need a C++ compiler.
    compiled = on.jit(forward if on.jax else on.torch.compile(forward, backend=backend))
    return [
        compiled(on.generate_tensor(8, 16), on.generate_tensor(16, 4)) for _ in on.iterate_steps()
    ]


@experiment(needs_own_process=True)
def collectives(on: Runtime) -> object:
    """`all_reduce` and `all_gather` over two replicas.

    Cause: XLA has the same collectives, as operations inside the compiled program.
    Portable: On PyTorch/XLA, start the process group with the "xla" backend. On JAX, use `psum` and
        `all_gather` inside `shard_map`, or let layouts imply them.
    Here: backends/jax/gradients.py: `accumulate_gradients` sums over the replicas once per training
        step.
    """

    def gather_and_reduce(x: Tensor, group: object) -> Tensor:
        if on.jax:
            return on.jax.lax.all_gather(x, group) * on.jax.lax.psum(x, group)
        gathered, total = [x * 0, x * 0], x.clone()
        on.torch.distributed.all_gather(gathered, x, group=group)
        on.torch.distributed.all_reduce(total, group=group)
        return on.torch.stack(gathered) * total

    return on.run_on_two_replicas(gather_and_reduce, on.generate_array(2, 4))


@experiment(needs_own_process=True, expected=[[2.0], [2.0]])
def average_collective(on: Runtime) -> object:
    """`all_reduce` with `ReduceOp.AVG`, as upstream averages its gradients.

    Cause: PyTorch/XLA's process group has sums, products, minima and maxima, and no average.
    Portable: Sum, and divide by the number of replicas.
    Here: trainer/objective.py: `normalize_weights` divides first, so that the replicas only sum.
    """

    def average_replicas(x: Tensor, group: object) -> Tensor:
        if on.jax:
            return on.jax.lax.pmean(x, group)
        on.torch.distributed.all_reduce(x, on.torch.distributed.ReduceOp.AVG, group=group)
        return x

    return on.run_on_two_replicas(average_replicas, np.array([[1.0], [3.0]], "float32"))
