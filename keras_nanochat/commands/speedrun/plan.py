"""Dividing a time budget among a speedrun's stages, and choosing the model that it trains."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from keras_nanochat.commands.plan import CHARACTERS_PER_TOKEN
from keras_nanochat.config.commands.pretrain import ModelSettings
from keras_nanochat.config.commands.run import format_duration, parse_duration, select_fields
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.config.recipe import RecipeName
from keras_nanochat.data.discovery.climbmix import count_shards
from keras_nanochat.distribution.estimates import estimate_optimizer_bytes
from keras_nanochat.run_store import storage

DEPTHS = (*range(1, 8), *range(8, 66, 2))
# The flags of each size class, by its largest depth. Upstream's sizes would give most of a small
# model's FLOPs to the output head. Deeper models have the recipe's sizes.
SIZE_CLASSES: dict[int, dict[str, Any]] = {
    1: {"vocab_size": 2048, "max_seq_len": 128, "head_dim": 64},
    2: {"vocab_size": 4096, "max_seq_len": 256, "head_dim": 48, "aspect_ratio": 48},
    3: {"vocab_size": 8192, "max_seq_len": 256, "head_dim": 64, "aspect_ratio": 42},
    5: {"vocab_size": 8192, "max_seq_len": 512},
    7: {"vocab_size": 16384, "max_seq_len": 1024},
}
MODEL_FLAGS = ("recipe", "depth", "vocab_size", "max_seq_len", "head_dim", "aspect_ratio")
MAX_SMALL_DEPTH = 5  # Up to this depth, the context is shorter than SmolTalk's conversations.
MIN_VOCABULARY_SIZE, MIN_OCCURRENCES = 512, 200  # of an average token in the corpus
TARGET_STEPS, MIN_STEPS, MIN_BATCH_TOKENS = 600, 50, 2048  # The batch shrinks to reach the first.
# Up to 4 epochs are nearly as good as new text, and later ones add less (arXiv:2305.16264).
TARGET_EPOCHS, MAX_EPOCHS, MAX_PARAMETERS_PER_TOKEN = 4, 8, 4
MAX_STEP_FACTOR = 3  # Pretraining may take this multiple of the planned steps if it is faster.
CHAT_EPOCHS, MAX_CHAT_EPOCHS = 2, 3  # Upstream's entire mixture gets one.
# Fractions of the budget. Fine-tuning takes less if it runs out of conversations.
TOKENIZER_FRACTION, TASK_FRACTION = 0.01, 0.05
FINETUNING_FRACTION, SMALL_FINETUNING_FRACTION = 0.2, 0.05
MAX_LOADING_FRACTION = 1 / 3  # of fine-tuning's time, for tokenizing a subset of SmolTalk
FULL_TASKS_MIN_SECONDS = 3600
MIN_EVAL_TOKENS, MAX_EVAL_TOKENS = 49_152, 2**22
# During pretraining, validation reads up to this fraction as many tokens as training does.
VALIDATION_FRACTION, MAX_VALIDATION_COUNT = 0.04, 8
# Learning to keep to a topic takes GENERATED_TOKENS. They get this fraction of the tokens that
# the budget allows beyond MIN_PRETRAINING_TOKENS, which a model needs to write words.
GENERATED_TOKENS, GENERATED_FRACTION, MIN_PRETRAINING_TOKENS = 1.6e6, 0.4, 3e6

# Assumed sizes and speeds. An error in one shifts time between stages, and not the total.
TOKENIZER_CHARACTERS_PER_SECOND, MAX_TOKENIZER_CHARACTERS = 5e6, 2_000_000_000
MIN_TOKENIZER_CHARACTERS, MIN_CONVERSATIONS = 10_000_000, 100
MIXTURE_TOKENS, MIXTURE_CONVERSATIONS, SMOLTALK_CONVERSATIONS = 500e6, 600_000, 460_000
TOKENS_PER_CONVERSATION, TOKENS_PER_GENERATED_CONVERSATION = 900, 100
CONVERSATIONS_PER_SECOND = 1000
TASK_TOKENS_PER_EXAMPLE = 20_000  # one example of every task, in training tokens of equal time
STAGE_END_SECONDS, SAVED_BYTES_PER_SECOND = 3, 5e7  # saving a model, and writing a report
FIXED_STARTUP_LAYERS = 2  # Compiling the rest of a step takes as long as this many layers.

type ChatSource = Literal["user", "generated", "smoltalk", "mixture"]


class Throughput(NamedTuple):
    """Training speed, and the time to build a model and compile its step, at `depth`."""

    flops_per_second: float
    startup_seconds: float
    device_count: int
    depth: int | None = None

    def estimate_startup_seconds(self, depth: int) -> float:
        """Returns `startup_seconds` for another depth. Each layer is compiled separately."""
        measured_layers = (self.depth or depth) + FIXED_STARTUP_LAYERS
        return self.startup_seconds * (depth + FIXED_STARTUP_LAYERS) / measured_layers


class DataSizes(NamedTuple):
    """Estimated tokens of the user's corpus and conversations. None means downloaded data."""

    corpus_tokens: float | None = None
    chat_tokens: float | None = None


@dataclasses.dataclass(frozen=True)
class SpeedrunPlan:
    """What a speedrun trains, and for how long. `speedrun.json` stores these fields."""

    recipe: RecipeName
    depth: int
    vocab_size: int
    max_seq_len: int
    head_dim: int
    aspect_ratio: int
    parameters: int
    total_batch_size: int
    steps: int
    max_steps: int
    tokens: int
    tokens_per_second: int
    limited_by: str  # "budget", "max_output_gb" or "corpus"
    tokenizer_characters: int
    corpus_source: str  # "user", "tinystories" or "climbmix"
    shards: int  # to download
    chat_source: ChatSource
    conversations: int  # to generate, or to take from SmolTalk
    chat_epochs: int
    eval_tokens: int
    eval_every: int
    tasks: list[str]
    max_per_task: int
    model_bytes: int
    checkpoint_bytes: int
    startup_seconds: float
    stage_seconds: dict[str, float]

    def get_model_flags(self) -> dict[str, Any]:
        """Returns the size flags of `bench` and `pretrain`."""
        return select_fields(self, *MODEL_FLAGS, "total_batch_size")

    def estimate_save_seconds(self) -> float:
        """Returns the time from a stage's last step to its end."""
        return _estimate_save_seconds(self.model_bytes + self.checkpoint_bytes)

    def format_summary(self) -> str:
        """Returns the lines that a speedrun logs first."""
        stages = ", ".join(f"{k} {format_duration(v)}" for k, v in self.stage_seconds.items())
        return (
            f"Plan: depth {self.depth}, {self.parameters:,} parameters, context "
            f"{self.max_seq_len:,}, vocabulary {self.vocab_size:,}, recipe {self.recipe}.\n"
            f"  Data: corpus={self.corpus_source}, conversations={self.chat_source}.\n"
            f"  Pretraining: about {self.tokens:,} tokens in {self.steps:,} steps at "
            f"{self.tokens_per_second:,} tokens/s, limited by {self.limited_by}.\n"
            f"  Time: {stages}.\n"
            f"  Scores: {', '.join(['bits per byte', *self.tasks])}."
        )


def _select_model(recipe: RecipeName, depth: int, corpus_tokens: float) -> ModelSettings:
    """Returns the settings of the size class of `depth`, with a vocabulary that fits the corpus."""
    sizes = next((flags for limit, flags in SIZE_CLASSES.items() if depth <= limit), {})
    model = ModelSettings(recipe=recipe, depth=depth, **sizes)
    vocab_size = model.build_architecture().vocabulary_size
    if corpus_tokens < MIN_OCCURRENCES * vocab_size:
        vocab_size = _round_down_to_power_of_two(corpus_tokens / MIN_OCCURRENCES)
    return dataclasses.replace(model, vocab_size=max(vocab_size, MIN_VOCABULARY_SIZE))


def _round_down_to_power_of_two(value: float) -> int:
    return 2 ** int(math.log2(max(value, 1)))


def _estimate_save_seconds(byte_count: int) -> float:
    return STAGE_END_SECONDS + byte_count / SAVED_BYTES_PER_SECOND


def estimate_output_bytes(settings: SpeedrunSettings, plan: SpeedrunPlan) -> int:
    """Returns the peak size of `out`: the base model, and fine-tuning's checkpoints."""
    if not storage.is_on_drive(settings.out):
        return plan.model_bytes + (1 if settings.scratch else 2) * plan.checkpoint_bytes
    # Drive also keeps what each stage saved during the last upload time, and so both models.
    interval = math.inf if settings.scratch else max(parse_duration(settings.save_interval), 1)
    checkpoint_count = 2 + 2 * math.ceil(storage.DRIVE_UPLOAD_SECONDS / interval)
    return 2 * plan.model_bytes + checkpoint_count * plan.checkpoint_bytes


def _select_tasks(settings: SpeedrunSettings, sizes: DataSizes, is_small: bool) -> list[str]:
    if (tasks := settings.list_named_tasks()) is not None:
        return tasks
    if is_small and sizes.chat_tokens is None:
        return ["arithmetic"]
    if is_small or None not in sizes:
        return []
    is_long = settings.budget_seconds >= FULL_TASKS_MIN_SECONDS
    return ["core", "chatcore"] if is_long else ["arc_easy"]


def _plan_finetuning(
    sizes: DataSizes, budget_seconds: float, tokens_per_second: float, is_small: bool
) -> tuple[ChatSource, float, int]:
    """Returns the source, the seconds for loading and training, and the number of conversations."""
    max_seconds = budget_seconds * (SMALL_FINETUNING_FRACTION if is_small else FINETUNING_FRACTION)
    if sizes.chat_tokens is not None:
        loading_seconds = sizes.chat_tokens / TOKENS_PER_CONVERSATION / CONVERSATIONS_PER_SECOND
        training_seconds = min(max_seconds, CHAT_EPOCHS * sizes.chat_tokens / tokens_per_second)
        return "user", loading_seconds + training_seconds, 0
    if is_small:
        spare_tokens = budget_seconds * tokens_per_second - MIN_PRETRAINING_TOKENS
        tokens = max(max_seconds * tokens_per_second, GENERATED_FRACTION * spare_tokens)
        tokens = min(tokens, GENERATED_TOKENS)
        count = max(round(tokens / TOKENS_PER_GENERATED_CONVERSATION), MIN_CONVERSATIONS)
        return "generated", tokens / tokens_per_second, count
    seconds = MIXTURE_TOKENS / tokens_per_second + MIXTURE_CONVERSATIONS / CONVERSATIONS_PER_SECOND
    if seconds <= max_seconds:
        return "mixture", seconds, 0
    # Both times are for one conversation.
    loading_seconds = 1 / CONVERSATIONS_PER_SECOND
    training_seconds = TOKENS_PER_CONVERSATION / tokens_per_second
    rate = min(1 / (loading_seconds + training_seconds), MAX_LOADING_FRACTION / loading_seconds)
    count = min(max(round(max_seconds * rate), MIN_CONVERSATIONS), SMOLTALK_CONVERSATIONS)
    seconds = min(max_seconds, count * (loading_seconds + CHAT_EPOCHS * training_seconds))
    return "smoltalk", seconds, count


def _plan_depth(
    settings: SpeedrunSettings,
    sizes: DataSizes,
    speed: Throughput,
    spent_seconds: float,
    depth: int,
) -> SpeedrunPlan:
    budget, is_small = settings.budget_seconds, depth <= MAX_SMALL_DEPTH
    corpus_tokens = sizes.corpus_tokens or math.inf
    model = _select_model(settings.recipe or "fast", depth, corpus_tokens)
    architecture = model.build_architecture()
    tokens_per_second = speed.flops_per_second / architecture.flops_per_token
    model_bytes = 4 * architecture.parameters
    checkpoint_bytes = model_bytes + estimate_optimizer_bytes(architecture)

    tasks = _select_tasks(settings, sizes, is_small)
    characters = TOKENIZER_FRACTION * budget * TOKENIZER_CHARACTERS_PER_SECOND
    characters = min(max(characters, MIN_TOKENIZER_CHARACTERS), MAX_TOKENIZER_CHARACTERS)
    characters_read = min(characters, corpus_tokens * CHARACTERS_PER_TOKEN)
    chat_source, chat_seconds, conversations = _plan_finetuning(
        sizes, budget, tokens_per_second, is_small
    )
    startup_seconds = speed.estimate_startup_seconds(depth)
    overhead = startup_seconds + _estimate_save_seconds(model_bytes + checkpoint_bytes)
    task_seconds = TASK_FRACTION * budget if set(tasks) - {"arithmetic"} else 0.0
    stage_seconds = {
        "tokenizer": characters_read / TOKENIZER_CHARACTERS_PER_SECOND,
        "pretraining": 0.0,
        "fine-tuning": overhead + chat_seconds,
        "evaluation": startup_seconds + task_seconds,
    }
    available_seconds = max(0.0, budget - spent_seconds - sum(stage_seconds.values()) - overhead)
    affordable_tokens = available_seconds * tokens_per_second
    tokens = min(affordable_tokens, MAX_EPOCHS * corpus_tokens)
    stage_seconds["pretraining"] = overhead + tokens / tokens_per_second

    max_batch_tokens = _round_down_to_power_of_two(tokens / TARGET_STEPS)
    batch_tokens = min(model.compute_batch_tokens(architecture), max_batch_tokens)
    min_batch_tokens = max(MIN_BATCH_TOKENS, architecture.max_sequence_length * speed.device_count)
    batch_tokens = max(batch_tokens, min_batch_tokens)
    max_tokens = min(MAX_STEP_FACTOR * tokens, MAX_EPOCHS * corpus_tokens)
    eval_tokens = min(max(round(tokens / 100), MIN_EVAL_TOKENS), MAX_EVAL_TOKENS)
    validation_count = int(VALIDATION_FRACTION * tokens / eval_tokens)
    validation_count = min(max(validation_count, 1), MAX_VALIDATION_COUNT)
    corpus_source, shards = "user", 0
    if sizes.corpus_tokens is None:
        corpus_source = "tinystories" if is_small else "climbmix"
        # A faster run than planned repeats some shards, and a slower one skips some downloads.
        shards = count_shards(corpus_source, 1.25 * tokens * CHARACTERS_PER_TOKEN)
    return SpeedrunPlan(
        **select_fields(model, *MODEL_FLAGS),
        parameters=architecture.parameters,
        total_batch_size=batch_tokens,
        steps=int(tokens // batch_tokens),
        max_steps=max(int(max_tokens // batch_tokens), 1),
        tokens=round(tokens),
        tokens_per_second=round(tokens_per_second),
        limited_by="corpus" if tokens < affordable_tokens else "budget",
        tokenizer_characters=round(characters),
        corpus_source=corpus_source,
        shards=shards,
        chat_source=chat_source,
        conversations=conversations,
        chat_epochs=1 if chat_source == "mixture" else MAX_CHAT_EPOCHS,
        eval_tokens=eval_tokens,
        eval_every=max(int(tokens // batch_tokens) // validation_count, 1),
        tasks=tasks,
        max_per_task=max(round(task_seconds * tokens_per_second / TASK_TOKENS_PER_EXAMPLE), 16),
        model_bytes=model_bytes,
        checkpoint_bytes=checkpoint_bytes,
        startup_seconds=round(startup_seconds, 1),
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
        return ModelSettings(**plan.get_model_flags()).build_architecture().scaling_parameters

    def compute_distance(plan: SpeedrunPlan) -> float:
        ratio = ModelSettings(**plan.get_model_flags()).target_param_data_ratio
        # The shallowest models need fewer tokens, since the head has most of their parameters.
        optimal_tokens = min(ratio, 2 * plan.depth) * count_parameters(plan)
        target_tokens = min(optimal_tokens, TARGET_EPOCHS * corpus_tokens)
        tokens = math.inf if plan.limited_by == "corpus" else max(plan.tokens, 1)
        return abs(math.log(tokens / target_tokens))

    def get_output_gb(plan: SpeedrunPlan) -> float:
        return estimate_output_bytes(settings, plan) / 1e9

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
    """Returns the plan, or raises `ValueError` if the budget allows fewer than `MIN_STEPS`."""
    plan = build_plan(settings, sizes, speed, spent_seconds)
    if plan.steps < MIN_STEPS and plan.limited_by != "corpus":
        raise ValueError(
            f"A budget of {format_duration(settings.budget_seconds)} is too short for this "
            f"machine: depth {plan.depth} trains at {plan.tokens_per_second:,} tokens/s, and each "
            f"stage takes {plan.startup_seconds:.0f} s to start. Raise budget, or lower depth."
        )
    return plan
