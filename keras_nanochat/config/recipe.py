"""Upstream's scaling laws: from model size to batch size, steps, learning rates and decay."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, get_args

from keras_nanochat.config.architecture import Architecture
from keras_nanochat.utils.integers import check_range

# Upstream tuned its settings on d12, and scales them from there.
REFERENCE_DEPTH = 12
REFERENCE_HIDDEN_DIM = 768
REFERENCE_BATCH_TOKENS = 2**19
BATCH_EXPONENT = 0.383  # the optimal batch size grows as tokens ** 0.383 (arXiv:2505.13738)
FINETUNING_LR_FRAC = 0.8

# The changes of `fast` to the defaults, below REFERENCE_DEPTH. See docs/recipes.md.
SMALL_FAST_RECIPE = {
    "small_batch_exponent": 0.125,
    "embedding_batch_exponent": 0.3,
    "weight_decay": 0.1,  # Each step decays by this times the learning rate, which is higher here.
    "head_beta_2": 0.999,  # On small batches, most tokens are many steps apart.
    "batch_scale": 0.5,  # karpathy/nanochat's pull requests 516 and 850
    "adamw_warmdown_scale": 0.5,  # KellerJordan/modded-nanogpt's 292
}
# From REFERENCE_DEPTH, `fast` is karpathy/nanochat's pull request 830, which was measured at d22.
LARGE_FAST_RECIPE = {
    "learnable_rmsnorm": True,
    "vocab_size": 49152,
    "target_param_data_ratio": 9.4,
    "batch_scale": 0.5,
}
RecipeName = Literal["upstream", "fast"]


def get_named_defaults(recipe: str, depth: int) -> dict[str, Any]:
    """Returns the `pretrain` flags whose defaults `recipe` changes for a model of `depth`."""
    if recipe not in get_args(RecipeName):
        raise ValueError(f"{recipe=} must be one of {get_args(RecipeName)}.")
    if recipe == "upstream":
        return {}
    return dict(SMALL_FAST_RECIPE if depth < REFERENCE_DEPTH else LARGE_FAST_RECIPE)


def _default_to(value: float) -> Any:
    """Returns a field that defaults to the named recipe's value, or else to `value`."""
    return dataclasses.field(default=None, metadata={"default": value})


def check_batch_divisibility(total_batch_size: int, length: int) -> None:
    """Raises `ValueError` unless the sequence length `length` divides `total_batch_size`."""
    if total_batch_size % length:
        raise ValueError(
            f"total_batch_size={total_batch_size} tokens does not divide into sequences of "
            f"{length} tokens. Use a multiple of {length}."
        )


class Schedule(NamedTuple):
    """The hyperparameters of one run, already scaled. The defaults give constant learning rates.

    Args:
        steps: Total training steps.
        matrix_lr: Peak learning rate of Muon.
        embedding_lr: Peak learning rate of the token embedding. Value embeddings get half.
        unembedding_lr: Peak learning rate of the output head.
        scalar_lr: Peak learning rate of the x0 scalars. Residual scalars get a hundredth.
        smear_lr: Peak learning rate of the smear and backout weights.
        weight_decay: Initial weight decay of Muon, which follows a cosine to zero.
        warmup_steps: Steps of linear learning rate warmup.
        warmdown_steps: Final steps, over which learning rates and momentum decay linearly.
        final_lr_frac: Final learning rates, as a fraction of their peaks.
        momentum_warmup_steps: Steps over which Muon's momentum increases from 0.85.
        peak_momentum: Muon's momentum after its warmup.
        final_momentum: Muon's momentum at the last step.

    Example:
    ```python
    schedule = kn.Schedule(steps=1000, warmup_steps=40, warmdown_steps=650, final_lr_frac=0.05)
    optimizer = kn.MuonAdamW(schedule=schedule)
    ```
    """

    steps: int = 2**24  # the largest count that float32 holds exactly
    matrix_lr: float = 0.02
    embedding_lr: float = 0.3
    unembedding_lr: float = 0.008
    scalar_lr: float = 0.5
    smear_lr: float = 0.2
    weight_decay: float = 0.0
    warmup_steps: int = 0
    warmdown_steps: int = 0
    final_lr_frac: float = 1.0
    momentum_warmup_steps: int = 0
    peak_momentum: float = 0.95
    final_momentum: float = 0.95


@dataclasses.dataclass(frozen=True)
class UpdateOptions:
    """The fields of `Recipe` that change `MuonAdamW` itself. The defaults are upstream's update."""

    lookahead: float = 0.0
    warmdown_power: float = 1.0
    adamw_warmdown_scale: float = 1.0
    head_beta_2: float = 0.96


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model's training settings, with the names and defaults of upstream's `base_train` flags.

    Learning rates and weight decay are given for d12 at 524,288 tokens per step, and are scaled to
    the actual model and batch size.

    Args:
        recipe: The named set of defaults for the other fields: upstream, or fast.
        num_iterations: Total training steps (-1: use target_flops or target_param_data_ratio).
        target_flops: Total training FLOPs (-1: use target_param_data_ratio).
        target_param_data_ratio: Training tokens per parameter.
        total_batch_size: Tokens per step (-1: derive from the model size).
        embedding_lr: AdamW learning rate of the embeddings.
        unembedding_lr: AdamW learning rate of the output head.
        matrix_lr: Muon learning rate.
        scalar_lr: AdamW learning rate of the residual and x0 scalars.
        weight_decay: Muon's cautious weight decay.
        warmup_steps: Steps of linear learning rate warmup.
        warmdown_ratio: Final fraction of the run, over which learning rates decay.
        final_lr_frac: Final learning rates, as a fraction of their peaks.
        aspect_ratio: Hidden dimension divided by depth.
        batch_scale: Multiplier of the derived total_batch_size.
        small_batch_exponent: Below 524,288 tokens per step, matrix_lr and unembedding_lr scale
            with this power of the batch size.
        embedding_batch_exponent: The same for embedding_lr.
        lookahead: Fraction of the average recent update by which weights are moved ahead.
        warmdown_power: Exponent of the learning rate decay (1: linear).
        adamw_warmdown_scale: Length of AdamW's warmdown, as a fraction of Muon's.
        head_beta_2: AdamW's decay of the second moment of the output head.
        scale_smear_lr: Below 524,288 tokens per step, scale the smear's and backout's learning
            rate with the batch size too. Upstream does not, which makes short runs unstable.

    Example:
    ```python
    recipe = kn.Recipe(target_param_data_ratio=20)
    print(recipe.compute_total_steps(kn.Architecture.from_depth(12)))
    ```
    """

    recipe: RecipeName = "upstream"
    num_iterations: int = -1
    target_flops: float = -1.0
    target_param_data_ratio: float = _default_to(12.0)
    total_batch_size: int = -1
    embedding_lr: float = _default_to(0.3)
    unembedding_lr: float = _default_to(0.008)
    matrix_lr: float = _default_to(0.02)
    scalar_lr: float = _default_to(0.5)
    weight_decay: float = _default_to(0.28)
    warmup_steps: int = 40
    warmdown_ratio: float = _default_to(0.65)
    final_lr_frac: float = _default_to(0.05)
    aspect_ratio: int = 64
    batch_scale: float = _default_to(1.0)
    small_batch_exponent: float = _default_to(0.5)
    embedding_batch_exponent: float = _default_to(0.5)
    lookahead: float = _default_to(0.0)
    warmdown_power: float = _default_to(1.0)
    adamw_warmdown_scale: float = _default_to(1.0)
    head_beta_2: float = _default_to(0.96)
    scale_smear_lr: bool = True

    def __post_init__(self) -> None:
        defaults = get_named_defaults(self.recipe, depth=1)  # `from_name` takes another depth.
        for field in dataclasses.fields(Recipe):
            if field.metadata and getattr(self, field.name) is None:
                vars(self)[field.name] = defaults.get(field.name, field.metadata["default"])
        names = [field.name for field in dataclasses.fields(Recipe) if field.type in (int, float)]
        optional = ("num_iterations", "target_flops", "target_param_data_ratio", "total_batch_size")
        for name in names:
            value = getattr(self, name)
            if name not in optional:
                is_fraction = name in ("warmdown_ratio", "adamw_warmdown_scale")
                check_range(name, value, 0, 1 if is_fraction else math.inf)
            elif not (value == -1 or 0 < value < math.inf):
                raise ValueError(f"{name}={value} must be positive, or -1 to leave it unset.")
        for name in ("batch_scale", "warmdown_power"):
            if not getattr(self, name):
                raise ValueError(f"{name}=0 must be positive.")
        for name in ("lookahead", "head_beta_2"):
            if (value := getattr(self, name)) >= 1:
                raise ValueError(f"{name}={value} must be less than 1, or updates diverge.")
        if max(self.num_iterations, self.target_flops, self.target_param_data_ratio) < 0:
            raise ValueError("Set one of num_iterations, target_flops and target_param_data_ratio.")

    @staticmethod
    def from_name(recipe: str, depth: int) -> "Recipe":
        """Returns the named recipe for a model of `depth` layers."""
        names = {field.name for field in dataclasses.fields(Recipe)}
        defaults = dataclasses.asdict(Recipe()) | get_named_defaults(recipe, depth)
        defaults["recipe"] = recipe
        return Recipe(**{name: defaults[name] for name in names})

    def get_update_options(self) -> UpdateOptions:
        """Returns the fields that `MuonAdamW` takes from the model that it is compiled with."""
        names = (field.name for field in dataclasses.fields(UpdateOptions))
        return UpdateOptions(**{name: getattr(self, name) for name in names})

    def _compute_relative_size(self, architecture: Architecture) -> float:
        """Returns the model's size divided by that of d12 with the same vocabulary and head_dim."""
        vocabulary_size, head_dim = architecture.vocabulary_size, architecture.head_dim
        d12 = Architecture.from_depth(
            REFERENCE_DEPTH, vocabulary_size, aspect_ratio=self.aspect_ratio, head_dim=head_dim
        )
        return architecture.scaling_parameters / d12.scaling_parameters

    def compute_batch_tokens(self, architecture: Architecture) -> int:
        """Returns tokens per step. A derived size is a power of 2, rounded down to sequences."""
        length = architecture.max_sequence_length
        if self.total_batch_size == -1:
            scale = self._compute_relative_size(architecture) ** BATCH_EXPONENT
            tokens = 2 ** round(math.log2(REFERENCE_BATCH_TOKENS * scale * self.batch_scale))
            return max(1, int(tokens) // length) * length
        check_batch_divisibility(self.total_batch_size, length)
        return self.total_batch_size

    def compute_total_steps(self, architecture: Architecture) -> int:
        """Returns `num_iterations`, or else the steps for the target FLOPs or token ratio."""
        if self.num_iterations > 0:
            return self.num_iterations
        batch = self.compute_batch_tokens(architecture)
        if self.target_flops > 0:
            return max(1, round(self.target_flops / (architecture.flops_per_token * batch)))
        return max(1, int(self.target_param_data_ratio * architecture.scaling_parameters) // batch)

    def build_pretraining_schedule(
        self, architecture: Architecture, batch_tokens: int, steps: int
    ) -> Schedule:
        """Returns the schedule for untrained weights."""
        scale = math.sqrt(batch_tokens / REFERENCE_BATCH_TOKENS)
        base_schedule = self._scale_learning_rates(architecture, scale)
        small_batch_factor = min(1.0, scale) ** (2 * self.small_batch_exponent - 1)
        embedding_factor = min(1.0, scale) ** (2 * self.embedding_batch_exponent - 1)
        return base_schedule._replace(
            steps=steps,
            embedding_lr=base_schedule.embedding_lr * embedding_factor,
            matrix_lr=base_schedule.matrix_lr * small_batch_factor,
            unembedding_lr=base_schedule.unembedding_lr * small_batch_factor,
            smear_lr=base_schedule.smear_lr * (min(1.0, scale) if self.scale_smear_lr else 1.0),
            # Holds batch / (rate * decay * tokens) at d12's value (arXiv:2405.13698).
            weight_decay=self.weight_decay * scale / self._compute_relative_size(architecture),
            warmup_steps=self.warmup_steps,
            warmdown_steps=round(self.warmdown_ratio * steps),
            final_lr_frac=self.final_lr_frac,
            momentum_warmup_steps=400,
            peak_momentum=0.97,
            final_momentum=0.90,
        )

    def build_finetuning_schedule(
        self,
        architecture: Architecture,
        batch_tokens: int,
        steps: int,
        lr_frac: float = FINETUNING_LR_FRAC,
    ) -> Schedule:
        """Returns the schedule of upstream's `chat_sft`, for trained weights.

        Upstream fine-tunes on batches of 524,288 tokens or more, with unscaled learning rates.
        Those degrade a model on small batches, so they are scaled down below that size.
        """
        scale = lr_frac * math.sqrt(min(1, batch_tokens / REFERENCE_BATCH_TOKENS))
        base_schedule = self._scale_learning_rates(architecture, scale)
        return base_schedule._replace(
            steps=steps,
            smear_lr=base_schedule.smear_lr * scale,
            warmdown_steps=round(steps / 2),
            final_lr_frac=0.0,
            momentum_warmup_steps=300,
        )

    def build_rl_schedule(self, architecture: Architecture, steps: int, lr_frac: float) -> Schedule:
        """Returns the schedule of upstream's `chat_rl`: linear decay to zero."""
        base_schedule = self._scale_learning_rates(architecture, lr_frac)
        return base_schedule._replace(
            steps=steps,
            smear_lr=base_schedule.smear_lr * lr_frac,
            weight_decay=self.weight_decay,
            warmdown_steps=steps,
            final_lr_frac=0.0,
        )

    def _scale_learning_rates(self, architecture: Architecture, scale: float) -> Schedule:
        width_scale = math.sqrt(REFERENCE_HIDDEN_DIM / architecture.hidden_dim)
        return Schedule(
            matrix_lr=self.matrix_lr * scale,
            embedding_lr=self.embedding_lr * scale * width_scale,
            unembedding_lr=self.unembedding_lr * scale * width_scale,
            scalar_lr=self.scalar_lr * scale,
        )
