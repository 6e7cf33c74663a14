"""Selection of the compute dtype and the micro-batch size of a step."""

import dataclasses

from keras_nanochat import backends
from keras_nanochat.config.execution import PRECISIONS, ExecutionOptions, ExecutionPlan
from keras_nanochat.distribution import estimates
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.model.extensions import low_precision
from keras_nanochat.utils.logging import logger

# On a CPU, larger values are barely faster and take more memory.
CPU_MICRO_BATCH_TOKENS = 1024
CPU_CHUNK_LOGITS = 2**24
# On a GPU, torch compiles a run that would take this long in eager mode, at this MFU.
MIN_SECONDS_TO_COMPILE, EAGER_MFU = 120, 0.15
UNKNOWN_GPU_FLOPS = 50e12


class ExecutionPlanner:
    """Resolves `options` into an `ExecutionPlan`, given the device, the run and any OOM errors."""

    def __init__(self, backbone: NanochatBackbone, options: ExecutionOptions) -> None:
        self.backbone, self.options = backbone, options
        device = backends.devices.get_device_info() if options.matmul_dtype else None
        if device and options.matmul_dtype not in device.matmul_dtypes:
            raise ValueError(
                f"matmul_dtype={options.matmul_dtype!r} needs hardware support, which "
                f"{device.name!r} lacks. --fp8 needs an NVIDIA GPU from Ada or Hopper on, or a "
                "TPU7x. --int8-training needs a TPU v5 or v6, or an NVIDIA GPU. Omit the option."
            )
        self._largest_plan: ExecutionPlan | None = None  # set after a step exceeds device memory
        self._compile_regions, self._skip_masked_tokens = options.eager is False, True

    def plan_run(self, token_count: float, is_masked: bool) -> bool:
        """Adapts to a run of `token_count` tokens. Returns whether the step must be traced again.

        `is_masked` is whether many targets have weight 0, as in conversations.
        """
        if self.options.matmul_dtype and self.backbone.get_int8_paths():
            raise ValueError(
                f"matmul_dtype={self.options.matmul_dtype!r} needs float weights, and this model "
                "is quantized to int8. Leave matmul_dtype unset."
            )
        if self.options.matmul_dtype:
            low_precision.verify_matmuls(self.options.matmul_dtype)
        device = backends.devices.get_device_info()
        if self.options.eager is None and device.platform == "gpu" and device.can_compile:
            flops = EAGER_MFU * (estimates.get_peak_flops(device.name) or UNKNOWN_GPU_FLOPS)
            seconds = token_count * self.backbone.architecture.flops_per_token / flops
            self._compile_regions |= seconds >= MIN_SECONDS_TO_COMPILE
        was_masked, self._skip_masked_tokens = self._skip_masked_tokens, is_masked
        return was_masked != is_masked

    def select_dtype(self) -> tuple[str, str]:
        """Returns the compute dtype of training, and the reason for it."""
        backbone = self.backbone
        if backbone.variable_dtype != "float32" or backbone.compute_dtype not in PRECISIONS:
            raise ValueError(
                f"A model with dtype={backbone.dtype_policy.name!r} cannot be trained: small "
                'updates would be lost to rounding. Use dtype="mixed_bfloat16", "mixed_float16" '
                'or "float32".'
            )
        if self.options.precision or backbone.has_explicit_dtype:
            return self.options.precision or backbone.compute_dtype, "as configured"
        device = backends.devices.get_device_info()
        if device.has_bfloat16:
            return "bfloat16", f"because this {device.platform.upper()} supports it"
        if device.platform == "gpu":
            return "float16", "because this GPU does not support bfloat16"
        return "float32", f"because this {device.platform.upper()} does not support bfloat16"

    def select_decoding_dtype(self) -> str:
        """Returns the dtype for generation during training, which has no float16 form."""
        return "bfloat16" if self.select_dtype()[0] == "bfloat16" else "float32"

    def resume_dtype(self, saved_dtype: str) -> None:
        """Keeps a resumed run in float32 where the default would be float16."""
        is_requested = self.options.precision or self.backbone.has_explicit_dtype
        if not is_requested and (saved_dtype, self.select_dtype()[0]) == ("float32", "float16"):
            self.options = dataclasses.replace(self.options, precision=saved_dtype)
            logger.info("Training continues in float32, as the checkpoint's run did.")

    def resolve_plan(self, shape: tuple[int, int], training: bool = True) -> ExecutionPlan:
        """Returns the plan for a global batch of `shape`. Evaluation uses the model's dtype."""
        backbone, options, sharding = self.backbone, self.options, backends.sharding
        replica_count, device = sharding.get_replica_count(), backends.devices.get_device_info()
        batch_size, length = shape[0] // replica_count, shape[1]
        dtype = self.select_dtype()[0] if training else backbone.compute_dtype
        size = options.micro_batch_size
        if size is None and device.memory_bytes is None:
            size = estimates.list_divisors(batch_size, CPU_MICRO_BATCH_TOKENS // length)[0]
        elif size is not None and not training:
            size = estimates.list_divisors(batch_size, size)[0]
        plans = estimates.list_execution_plans(dtype, batch_size, length, size, options.recompute)
        is_sharded = sharding.is_sharded_over_replicas(backbone.token_embedding.weights[0])
        model_axis_size = sharding.get_device_count() // replica_count
        mesh = estimates.MeshShape(
            replica_count, model_axis_size, is_sharded, device.platform == "gpu"
        )
        plan, _ = estimates.select_execution_plan(
            backbone.architecture, mesh, plans, length, device.memory_bytes or 0, shape[0] * length
        )
        if limit := self._largest_plan:
            max_size = min(plan.micro_batch_size, limit.micro_batch_size)
            plan = plan._replace(micro_batch_size=estimates.list_divisors(batch_size, max_size)[0])
            plan = plan._replace(recompute=limit.recompute, gather_tables=False)
        plan = plan._replace(attention_block_size=options.attention_block_size)
        if device.platform == "cpu":
            plan = plan._replace(chunk_logits=CPU_CHUNK_LOGITS)
        if not training:
            return plan._replace(recompute=False)
        return plan._replace(
            matmul_dtype=options.matmul_dtype,
            skip_masked_tokens=self._skip_masked_tokens,
            compile_regions=self._compile_regions,
        )

    def reduce_memory(self, shape: tuple[int, int], problem: str) -> None:
        """Makes later plans smaller than the current one, which failed because of `problem`."""
        plan = self.resolve_plan(shape)
        size = plan.micro_batch_size
        if plan.gather_tables:
            self._largest_plan = plan
            logger.info(f"The step {problem}, so the embedding tables stay sharded.")
        elif size > 1:
            self._largest_plan = plan._replace(micro_batch_size=size // 2)
            logger.info(f"The step {problem}, so its micro-batch of {size} is halved.")
        elif not plan.recompute and self.options.recompute is None:
            self._largest_plan = plan._replace(recompute=True)
            logger.info(f"The step {problem} with micro_batch_size=1, so it uses recompute=True.")
        else:
            raise MemoryError(
                f"The step {problem} with micro_batch_size=1 and recompute={plan.recompute}. "
                "Reduce depth or max_seq_len, or increase model_parallel. `keras-nanochat plan` "
                "estimates the memory."
            )

    def describe_plan(self, shape: tuple[int, int]) -> str:
        """Returns the log message that explains the training plan for `shape`."""
        plan, head_dim = self.resolve_plan(shape), self.backbone.architecture.head_dim
        dtype_note = "" if plan.dtype == "float32" else " with float32 weights"
        if plan.matmul_dtype:
            dtype_note += f" and {plan.matmul_dtype} matmuls"
        recompute_note = ", with activation checkpointing" if plan.recompute else ""
        kernel = backends.attention.select_attention_kernel(
            plan.dtype, head_dim, self.backbone.architecture.use_document_mask
        )
        return (
            f"Training in {plan.dtype}{dtype_note}, {self.select_dtype()[1]}.\n"
            f"A step is {shape[0]} x {shape[1]} tokens, in micro-batches of "
            f"{plan.micro_batch_size}{recompute_note}.\n"
            f"Attention: {kernel.name}, because {kernel.reason}."
        )
