"""Accelerators' specifications, and estimates of a step's memory and communication."""

import functools
import re
from typing import NamedTuple

from keras_nanochat.config.architecture import Architecture
from keras_nanochat.config.execution import ExecutionPlan

# Stored for the backward pass, for each token, layer and channel, as fitted to XLA's analysis. Its
# GPU compiler keeps the compute dtype. Its CPU compiler, which stands in for a TPU's, uses float32.
ACTIVATION_COUNT = 19.5
SHARDED_FRACTION = 0.7  # Tensor parallelism shards the heads and the MLP, not the residual stream.
CHECKPOINTED_ACTIVATION_COUNT = 2.5  # only each layer's input and embeddings
GPU_CHUNK_LOGITS = 2**27  # Each chunk reads and writes the head's full float32 gradient.
USABLE_MEMORY_FRACTION = 0.9  # of the backend's memory pool, which leaves room for fragmentation
MAX_MICRO_BATCH_TOKENS = 2**15  # A larger micro-batch has little overhead left to save.


class AcceleratorSpec(NamedTuple):
    """One accelerator. `names` are lower-case whole words of its name in JAX or torch."""

    names: tuple[str, ...]
    peak_flops: float  # FLOP/s in dense bfloat16, or float16 where it has no bfloat16
    memory_bytes: float

    @property
    def is_gpu(self) -> bool:
        """Whether this is a GPU, and not a TPU."""
        return not self.names[0].startswith("tpu")


# The first match counts, so a name comes before any that it contains. A TPU's memory is
# that of `pallas.tpu.get_tpu_info`.
ACCELERATORS = {
    "v5e": AcceleratorSpec(("tpu v5 lite", "tpu v5e"), 197e12, 17.2e9),
    "v6e": AcceleratorSpec(("tpu v6 lite", "tpu v6e"), 918e12, 34.4e9),
    "v5p": AcceleratorSpec(("tpu v5", "tpu v5p"), 459e12, 103e9),
    "tpu7x": AcceleratorSpec(("tpu7x",), 1155e12, 103e9),  # a core, which JAX calls a device
    "v4": AcceleratorSpec(("tpu v4",), 275e12, 34.4e9),
    "gb200": AcceleratorSpec(("gb200",), 2500e12, 186e9),
    "b200": AcceleratorSpec(("b200",), 2250e12, 180e9),
    "h100-pcie": AcceleratorSpec(("h100 pcie",), 756e12, 80e9),
    "h100-nvl": AcceleratorSpec(("h100 nvl",), 835e12, 94e9),
    "h100": AcceleratorSpec(("h100",), 989e12, 80e9),
    "h200-nvl": AcceleratorSpec(("h200 nvl",), 836e12, 141e9),
    "h200": AcceleratorSpec(("h200", "gh200"), 989e12, 141e9),
    "a100-80gb": AcceleratorSpec(("a100-sxm4-80gb", "a100 80gb"), 312e12, 80e9),
    "a100": AcceleratorSpec(("a100",), 312e12, 40e9),
    "l40s": AcceleratorSpec(("l40s",), 362e12, 48e9),
    "l4": AcceleratorSpec(("l4",), 121e12, 24e9),
    "t4": AcceleratorSpec(("t4",), 65e12, 16e9),
    "rtx4090": AcceleratorSpec(("rtx 4090",), 165.2e12, 24e9),
}


def get_peak_flops(device_name: str) -> float | None:
    """Returns a device's peak FLOP/s, or None for an unknown device."""
    matches = (
        accelerator
        for accelerator in ACCELERATORS.values()
        if re.search(rf"\b({'|'.join(accelerator.names)})\b", device_name.lower())
    )
    return next((accelerator.peak_flops for accelerator in matches), None)


def parse_hardware(hardware: str) -> tuple[AcceleratorSpec, int]:
    """Returns the accelerator and count in a name such as "v5e-8". The default count is 1."""
    name, _, count = hardware.lower().rpartition("-")
    name, count = (name, count) if count.isdigit() else (hardware.lower(), "1")
    # Google names v4 and v5p slices by their cores, of which a TPU has two.
    device_count = -(-int(count) // 2) if name in ("v4", "v5p") else int(count)
    if name not in ACCELERATORS or device_count < 1:
        raise ValueError(
            f"Unknown hardware {hardware!r}. Write NAME-COUNT, as in v5e-8, with one of the names "
            f"{', '.join(ACCELERATORS)}."
        )
    return ACCELERATORS[name], device_count


def compute_mfu(flops_per_second: float, device_name: str, device_count: int) -> dict[str, float]:
    """Returns `{"mfu": ...}`, or an empty dictionary for an unknown device."""
    peak = get_peak_flops(device_name)
    return {"mfu": round(flops_per_second / (peak * device_count), 4)} if peak else {}


class MeshShape(NamedTuple):
    """The shape of a mesh, and whether weights are sharded over its replicas."""

    replica_count: int = 1
    model_parallel: int = 1
    fully_sharded: bool = True
    is_gpu: bool = False

    @property
    def device_count(self) -> int:
        """The number of devices."""
        return self.replica_count * self.model_parallel


def estimate_optimizer_bytes(model: Architecture) -> int:
    """Counts one moment for the layers' matrices, and two for the embeddings and the head."""
    return 4 * (model.parameters + model.embedding_parameters + model.head_parameters)


def estimate_device_bytes(
    model: Architecture, mesh: MeshShape, plan: ExecutionPlan, length: int
) -> int:
    """Returns the peak memory of a compiled training step on each device."""
    item_bytes = 4 if plan.dtype == "float32" else 2
    shard_count = mesh.device_count if mesh.fully_sharded else mesh.model_parallel
    state = 4 * model.parameters / shard_count + estimate_optimizer_bytes(model) / mesh.device_count
    matrices = model.scaling_parameters / mesh.model_parallel
    # A gathered table has a copy in the compute dtype, and an unsharded gradient.
    table_bytes = (item_bytes + 4) / mesh.model_parallel if plan.gather_tables else 4 / shard_count
    gradients = 4 * matrices + table_bytes * model.embedding_parameters
    is_copied = item_bytes == 2 or shard_count > mesh.model_parallel  # cast, gathered or both
    token_count = plan.micro_batch_size * length
    stream_bytes = token_count * model.hidden_dim * (item_bytes if mesh.is_gpu else 4)
    layer = ACTIVATION_COUNT * stream_bytes * (1 - SHARDED_FRACTION * (1 - 1 / mesh.model_parallel))
    logit_count = token_count * model.padded_vocabulary_size
    head = (4 + item_bytes) * min(logit_count, plan.chunk_logits) / mesh.model_parallel
    if logit_count > plan.chunk_logits:  # the loop's accumulator, and one chunk's gradient
        head += 8 * model.head_parameters / mesh.model_parallel
    # One layer's banded attention scores. The CPU's fit includes them, except with checkpointing.
    is_banded = plan.dtype != "bfloat16" or model.use_document_mask
    scores = (4 if plan.dtype == "float16" else 8) * token_count * model.num_query_heads * length
    scores = scores if (is_banded if mesh.is_gpu else plan.recompute) else 0
    if plan.recompute:  # A GPU frees the logits before it recomputes a layer.
        passes = max(layer + scores, head) if mesh.is_gpu else layer + scores + head
        passes += CHECKPOINTED_ACTIVATION_COUNT * stream_bytes * model.num_layers
    else:
        passes = layer * model.num_layers + scores + head
    passes += item_bytes * matrices if is_copied else 0
    muon = 12 * model.scaling_parameters / mesh.device_count
    return round(state + gradients + max(passes, muon))


def list_divisors(batch_size: int, maximum: int) -> list[int]:
    """Returns the micro-batch sizes that divide `batch_size`, from `maximum` (or 1) down."""
    sizes = range(max(1, min(maximum, batch_size)), 0, -1)
    return [size for size in sizes if batch_size % size == 0]


def select_execution_plan(
    model: Architecture,
    mesh: MeshShape,
    candidates: list[ExecutionPlan],
    length: int,
    memory_bytes: float,
    batch_tokens: int,
) -> tuple[ExecutionPlan, bool]:
    """Returns the first candidate that should fit and True, or the last and False.

    It gathers the embedding tables once a step, if that fits too and needs less communication.
    """
    cost = functools.partial(estimate_communication_bytes, model, mesh, batch_tokens=batch_tokens)
    budget = USABLE_MEMORY_FRACTION * memory_bytes
    if mesh.is_gpu:
        candidates = [plan._replace(chunk_logits=GPU_CHUNK_LOGITS) for plan in candidates]
    for candidate in candidates:
        for plan in sorted([candidate, candidate._replace(gather_tables=True)], key=cost):
            if estimate_device_bytes(model, mesh, plan, length) <= budget:
                return plan, True
    return candidates[-1], False


def list_execution_plans(
    dtype: str, batch_size: int, length: int, micro_batch_size: int | None, recompute: bool | None
) -> list[ExecutionPlan]:
    """Returns plans for one replica's `batch_size`, fastest first. None leaves a choice open."""
    if micro_batch_size is None:
        # float16 is for GPUs as slow as a T4, on which half as many tokens hide the overhead.
        max_tokens = MAX_MICRO_BATCH_TOKENS // (2 if dtype == "float16" else 1)
        sizes = list_divisors(batch_size, max_tokens // length)
    elif micro_batch_size >= batch_size or batch_size % micro_batch_size == 0:
        sizes, recompute = [min(micro_batch_size, batch_size)], bool(recompute)
    else:
        raise ValueError(
            f"micro_batch_size={micro_batch_size} does not divide the {batch_size} sequences that "
            f"each replica gets from a batch. Use a divisor of {batch_size}, or leave it unset."
        )
    options = (False, True) if recompute is None else (recompute,)
    return [ExecutionPlan(dtype, size, option) for option in options for size in sizes]


def estimate_communication_bytes(
    model: Architecture, mesh: MeshShape, plan: ExecutionPlan, batch_tokens: int
) -> int:
    """Returns what each device sends in one training step, with ring collectives."""
    item_bytes = 4 if plan.dtype == "float32" else 2
    token_count = batch_tokens / mesh.replica_count
    if not mesh.fully_sharded:  # Gradients are scattered, and updated weights gathered.
        data_parallel: float = 8 * model.parameters
    elif plan.gather_tables:  # Weights are gathered, and gradients scattered.
        data_parallel = (item_bytes + 4) * model.parameters
    else:  # The same without the tables, whose embeddings go both ways.
        embedding_dim = model.embedding_parameters / model.padded_vocabulary_size
        data_parallel = (item_bytes + 4) * model.scaling_parameters
        data_parallel += 2 * item_bytes * token_count * embedding_dim
    data_parallel *= (1 - 1 / mesh.replica_count) / mesh.model_parallel
    muon_parameters = model.scaling_parameters - model.head_parameters
    muon = (item_bytes + 4) * muon_parameters / mesh.device_count * (1 - 1 / mesh.device_count)
    # Each layer all-reduces the residual stream over the model axis twice in each direction.
    tensor_parallel = 8 * item_bytes * token_count * model.hidden_dim * model.num_layers
    return round(data_parallel + muon + tensor_parallel * (1 - 1 / mesh.model_parallel))
