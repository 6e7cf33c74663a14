"""Estimates of a training step's memory and communication, from sizes alone."""

import functools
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
    activation_bytes = item_bytes if mesh.is_gpu else 4
    layer_bytes = (
        ACTIVATION_COUNT * activation_bytes * (1 - SHARDED_FRACTION * (1 - 1 / mesh.model_parallel))
    )
    channel_bytes = layer_bytes * model.num_layers
    if plan.recompute:
        channel_bytes = (
            layer_bytes + CHECKPOINTED_ACTIVATION_COUNT * activation_bytes * model.num_layers
        )
    logit_count = token_count * model.padded_vocabulary_size
    head = (4 + item_bytes) * min(logit_count, plan.chunk_logits)
    if logit_count > plan.chunk_logits:  # the loop's accumulator, and one chunk's gradient
        head += 8 * model.head_parameters
    passes = token_count * model.hidden_dim * channel_bytes
    # One layer's banded attention scores. The CPU's fit includes them, except with checkpointing.
    is_banded = plan.dtype != "bfloat16" or model.use_document_mask
    if is_banded if mesh.is_gpu else plan.recompute:
        passes += (
            (4 if plan.dtype == "float16" else 8) * token_count * model.num_query_heads * length
        )
    passes += item_bytes * matrices if is_copied else 0
    muon = 12 * model.scaling_parameters / mesh.device_count
    return round(state + gradients + max(passes + head / mesh.model_parallel, muon))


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
