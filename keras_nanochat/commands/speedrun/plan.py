"""Dividing a time budget among a speedrun's stages, and choosing the model that it trains."""

import dataclasses
import math
from typing import Any, NamedTuple

from keras_nanochat.commands.plan import CHARACTERS_PER_TOKEN
from keras_nanochat.config.architecture import Architecture
from keras_nanochat.config.commands.fields import format_duration
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.config.recipe import Recipe
from keras_nanochat.data.discovery.climbmix import SHARD_TEXT_BYTES, VALIDATION_SHARD
from keras_nanochat.distribution.estimates import estimate_optimizer_bytes

DEPTHS = (*range(1, 8), *range(8, 66, 2))
# The largest depth of each size class: its vocab_size, max_seq_len and head_dim. Upstream's sizes
# would give most of a small model's FLOPs to the output head.
SIZE_CLASSES = {
    1: (2048, 256, 128),
    3: (4096, 256, 64),
    5: (8192, 512, 128),
    7: (16384, 1024, 128),
    math.inf: (32768, 2048, 128),
}
TARGET_STEPS, MIN_STEPS, MIN_BATCH_SIZE = 500, 50, 4  # The batch shrinks to reach TARGET_STEPS.
# Up to 4 epochs are nearly as good as new text, and later ones add less (arXiv:2305.16264).
TARGET_EPOCHS, MAX_EPOCHS, MAX_PARAMETERS_PER_TOKEN = 4, 8, 4
MAX_STEP_FACTOR = 3  # Pretraining may take this multiple of the planned steps if it is faster.
CHAT_EPOCHS, MAX_CHAT_EPOCHS = 2, 3  # Upstream's entire mixture gets one.
# Fractions of the budget. Fine-tuning takes less if it runs out of conversations.
TOKENIZER_FRACTION, FINETUNING_FRACTION, TASK_FRACTION = 0.01, 0.2, 0.05
MAX_LOADING_FRACTION = 1 / 3  # of fine-tuning's time, for tokenizing a subset of SmolTalk
FULL_TASKS_MIN_SECONDS = 3600

# Assumed sizes and speeds. An error in one shifts time between stages, and not the total.
TOKENIZER_CHARACTERS_PER_SECOND, MAX_TOKENIZER_CHARACTERS = 5e6, 2_000_000_000
MIN_TOKENIZER_CHARACTERS, MIN_CONVERSATIONS = 10_000_000, 100
MIXTURE_TOKENS, MIXTURE_CONVERSATIONS, SMOLTALK_CONVERSATIONS = 500e6, 600_000, 460_000
TOKENS_PER_CONVERSATION, CONVERSATIONS_PER_SECOND = 900, 1000
TASK_TOKENS_PER_EXAMPLE = 20_000  # one example of every task, in training tokens of equal time
STAGE_END_SECONDS = 3  # saving a small model and writing a report


class Throughput(NamedTuple):
    """Training speed, and the time to build a model and compile its step."""

    flops_per_second: float
    startup_seconds: float
    device_count: int


class DataSizes(NamedTuple):
    """Estimated tokens of the user's corpus and conversations. None means downloaded data."""

    corpus_tokens: float | None = None
    chat_tokens: float | None = None


@dataclasses.dataclass(frozen=True)
class SpeedrunPlan:
    """What a speedrun trains, and for how long. `speedrun.json` stores these fields."""

    depth: int
    vocab_size: int
    max_seq_len: int
    head_dim: int
    parameters: int
    total_batch_size: int
    steps: int
    max_steps: int
    tokens: int
    tokens_per_second: int
    limited_by: str  # "budget", "max_output_gb" or "corpus"
    tokenizer_characters: int
    shards: int  # of ClimbMix, or 0 for the user's corpus
    conversations: int  # of SmolTalk, or 0 for the user's data or upstream's entire mixture
    chat_epochs: int
    eval_tokens: int
    tasks: list[str]
    max_per_task: int
    model_bytes: int
    checkpoint_bytes: int
    startup_seconds: float
    stage_seconds: dict[str, float]

    def get_model_flags(self) -> dict[str, Any]:
        """Returns the size flags of `bench` and `pretrain`."""
        names = ("depth", "vocab_size", "max_seq_len", "head_dim", "total_batch_size")
        return {name: getattr(self, name) for name in names}

    def format_summary(self) -> str:
        """Returns the lines that a speedrun logs first."""
        stages = ", ".join(f"{k} {format_duration(v)}" for k, v in self.stage_seconds.items())
        source = f"up to {self.shards} shards of ClimbMix" if self.shards else "the corpus"
        limits = {
            "max_output_gb": "\n  max_output_gb limits the depth. A larger value, or `scratch`, "
            "allows a better model.",
            "corpus": f"\n  The corpus is too small to fill the budget in {MAX_EPOCHS} epochs, so "
            "the run ends early. More text gives a better model.",
        }
        return (
            f"Plan: depth {self.depth}, {self.parameters:,} parameters, context "
            f"{self.max_seq_len:,}, vocabulary {self.vocab_size:,}.\n"
            f"  Pretraining: about {self.tokens:,} tokens of {source}, in {self.steps:,} steps at "
            f"{self.tokens_per_second:,} tokens/s.\n"
            f"  Time: {stages}.\n"
            f"  Scores: {', '.join(['bits per byte', *self.tasks])}."
            f"{limits.get(self.limited_by, '')}"
        )


def build_architecture(depth: int) -> Architecture:
    """Returns the architecture that a speedrun trains at `depth`."""
    vocabulary_size, length, head_dim = next(v for k, v in SIZE_CLASSES.items() if depth <= k)
    return Architecture.from_depth(
        depth, vocabulary_size, head_dim=head_dim, max_sequence_length=length
    )


def estimate_output_bytes(model_bytes: int, checkpoint_bytes: int, has_scratch: bool) -> int:
    """Returns the peak size of `out`: the base model, and fine-tuning's checkpoints."""
    return model_bytes + (1 if has_scratch else 2) * checkpoint_bytes


def _select_tasks(settings: SpeedrunSettings, sizes: DataSizes) -> list[str]:
    if (tasks := settings.list_named_tasks()) is not None:
        return tasks
    if None not in sizes:
        return []
    is_long = settings.budget_seconds >= FULL_TASKS_MIN_SECONDS
    return ["core", "chatcore"] if is_long else ["arc_easy"]


def _plan_finetuning(
    sizes: DataSizes, max_seconds: float, tokens_per_second: float
) -> tuple[float, int]:
    """Returns the seconds for loading and training, and the number of SmolTalk conversations."""
    if sizes.chat_tokens is not None:
        loading_seconds = sizes.chat_tokens / TOKENS_PER_CONVERSATION / CONVERSATIONS_PER_SECOND
        training_seconds = min(max_seconds, CHAT_EPOCHS * sizes.chat_tokens / tokens_per_second)
        return loading_seconds + training_seconds, 0
    seconds = MIXTURE_TOKENS / tokens_per_second + MIXTURE_CONVERSATIONS / CONVERSATIONS_PER_SECOND
    if seconds <= max_seconds:
        return seconds, 0
    # Both times are for one conversation.
    loading_seconds = 1 / CONVERSATIONS_PER_SECOND
    training_seconds = TOKENS_PER_CONVERSATION / tokens_per_second
    rate = min(1 / (loading_seconds + training_seconds), MAX_LOADING_FRACTION / loading_seconds)
    count = min(max(round(max_seconds * rate), MIN_CONVERSATIONS), SMOLTALK_CONVERSATIONS)
    return min(max_seconds, count * (loading_seconds + CHAT_EPOCHS * training_seconds)), count


def _plan_depth(
    settings: SpeedrunSettings,
    sizes: DataSizes,
    speed: Throughput,
    spent_seconds: float,
    depth: int,
) -> SpeedrunPlan:
    architecture, budget = build_architecture(depth), settings.budget_seconds
    tokens_per_second = speed.flops_per_second / architecture.flops_per_token
    tasks, corpus_tokens = _select_tasks(settings, sizes), sizes.corpus_tokens or math.inf
    characters = TOKENIZER_FRACTION * budget * TOKENIZER_CHARACTERS_PER_SECOND
    characters = min(max(characters, MIN_TOKENIZER_CHARACTERS), MAX_TOKENIZER_CHARACTERS)
    characters_read = min(characters, corpus_tokens * CHARACTERS_PER_TOKEN)
    chat_seconds, conversations = _plan_finetuning(
        sizes, FINETUNING_FRACTION * budget, tokens_per_second
    )
    overhead = speed.startup_seconds + STAGE_END_SECONDS
    task_seconds = TASK_FRACTION * budget * bool(tasks)
    stage_seconds = {
        "tokenizer": characters_read / TOKENIZER_CHARACTERS_PER_SECOND,
        "pretraining": 0.0,
        "fine-tuning": overhead + chat_seconds,
        "evaluation": overhead + task_seconds,
    }
    available_seconds = max(0.0, budget - spent_seconds - sum(stage_seconds.values()) - overhead)
    affordable_tokens = available_seconds * tokens_per_second
    tokens = min(affordable_tokens, MAX_EPOCHS * corpus_tokens)
    stage_seconds["pretraining"] = overhead + tokens / tokens_per_second

    length = architecture.max_sequence_length
    batch_limit = 2 ** int(math.log2(max(tokens / TARGET_STEPS, 1)))
    batch_tokens = min(Recipe().compute_batch_tokens(architecture), batch_limit)
    batch_tokens = max(batch_tokens, length * max(speed.device_count, MIN_BATCH_SIZE))
    max_tokens = min(MAX_STEP_FACTOR * tokens, MAX_EPOCHS * corpus_tokens)
    # A faster run than planned repeats some shards, and a slower one does not download them all.
    shard_characters = max(1.25 * tokens * CHARACTERS_PER_TOKEN, 1)
    shards = 0 if sizes.corpus_tokens else math.ceil(shard_characters / SHARD_TEXT_BYTES)
    model_bytes = 4 * architecture.parameters
    return SpeedrunPlan(
        depth=depth,
        vocab_size=architecture.vocabulary_size,
        max_seq_len=length,
        head_dim=architecture.head_dim,
        parameters=architecture.parameters,
        total_batch_size=batch_tokens,
        steps=int(tokens // batch_tokens),
        max_steps=max(int(max_tokens // batch_tokens), 1),
        tokens=round(tokens),
        tokens_per_second=round(tokens_per_second),
        limited_by="corpus" if tokens < affordable_tokens else "budget",
        tokenizer_characters=round(characters),
        shards=min(shards, VALIDATION_SHARD),
        conversations=conversations,
        chat_epochs=MAX_CHAT_EPOCHS if sizes.chat_tokens or conversations else 1,
        eval_tokens=min(max(round(tokens / 100), 32 * length), 2**22),
        tasks=tasks,
        max_per_task=max(round(task_seconds * tokens_per_second / TASK_TOKENS_PER_EXAMPLE), 16),
        model_bytes=model_bytes,
        checkpoint_bytes=model_bytes + estimate_optimizer_bytes(architecture),
        startup_seconds=round(speed.startup_seconds, 1),
        stage_seconds={name: round(seconds, 1) for name, seconds in stage_seconds.items()},
    )


def build_plan(
    settings: SpeedrunSettings, sizes: DataSizes, speed: Throughput, spent_seconds: float = 0.0
) -> SpeedrunPlan:
    """Returns the plan whose tokens per parameter are closest to the recipe's ratio.

    A small corpus lowers the target to `TARGET_EPOCHS`, so that a larger model fills the budget.
    `build_feasible_plan` tells whether the result has enough steps.
    """
    corpus_tokens = sizes.corpus_tokens or math.inf

    def count_parameters(plan: SpeedrunPlan) -> int:
        return build_architecture(plan.depth).scaling_parameters

    def compute_distance(plan: SpeedrunPlan) -> float:
        optimal_tokens = Recipe.target_param_data_ratio * count_parameters(plan)
        target_tokens = min(optimal_tokens, TARGET_EPOCHS * corpus_tokens)
        tokens = math.inf if plan.limited_by == "corpus" else max(plan.tokens, 1)
        return abs(math.log(tokens / target_tokens))

    def get_output_gb(plan: SpeedrunPlan) -> float:
        has_scratch = settings.scratch is not None
        return estimate_output_bytes(plan.model_bytes, plan.checkpoint_bytes, has_scratch) / 1e9

    depths = [settings.depth] if settings.depth else DEPTHS
    plans = [_plan_depth(settings, sizes, speed, spent_seconds, depth) for depth in depths]
    if get_output_gb(smallest := plans[0]) > settings.max_output_gb:
        raise ValueError(
            f"depth={smallest.depth} needs {get_output_gb(smallest):.3g} GB in `out`, and "
            f"max_output_gb={settings.max_output_gb:g}. Raise max_output_gb, or set `scratch`."
        )
    max_parameters = MAX_PARAMETERS_PER_TOKEN * corpus_tokens
    plans = [p for p in plans if count_parameters(p) <= max_parameters and p.steps >= MIN_STEPS]
    plans = plans[::-1] or [smallest]  # Of plans that all exhaust the corpus, the deepest is best.
    best_plan = min(plans, key=compute_distance)
    if get_output_gb(best_plan) <= settings.max_output_gb:
        return best_plan
    plans = [plan for plan in plans if get_output_gb(plan) <= settings.max_output_gb]
    return dataclasses.replace(next(iter(plans), smallest), limited_by="max_output_gb")


def build_feasible_plan(
    settings: SpeedrunSettings, sizes: DataSizes, speed: Throughput, spent_seconds: float
) -> SpeedrunPlan:
    """Returns the plan, or raises `ValueError` with a budget that allows `MIN_STEPS` steps."""

    def build_plan_for_budget(budget_seconds: float) -> SpeedrunPlan:
        changed_settings = dataclasses.replace(settings, budget=f"{budget_seconds:.3f}")
        return build_plan(changed_settings, sizes, speed, spent_seconds)

    def is_feasible(plan: SpeedrunPlan) -> bool:
        return plan.steps >= MIN_STEPS or plan.limited_by == "corpus"

    if is_feasible(plan := build_plan_for_budget(budget_seconds := settings.budget_seconds)):
        return plan
    while not is_feasible(build_plan_for_budget(budget_seconds)):
        budget_seconds *= 1.25
    raise ValueError(
        f"budget={settings.budget!r} is too short for this machine: depth {plan.depth} trains at "
        f"{plan.tokens_per_second:,} tokens/s, and each stage takes {speed.startup_seconds:.0f} s "
        f"to start. Use a budget of at least {format_duration(1.25 * budget_seconds)}"
        f"{', or a smaller depth' if plan.depth > 1 else ''}."
    )
