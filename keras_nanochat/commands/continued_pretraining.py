"""The batch size, length and schedule of `pretrain`, and the model that `--model` continues."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_nanochat.callbacks.deadline import MAX_WARMUP_FRACTION
from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
from keras_nanochat.config.commands.pretrain import CONTINUED_LR_FRAC, PretrainSettings
from keras_nanochat.config.recipe import Recipe, Schedule
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.run_store import fingerprint
from keras_nanochat.run_store.model_loading import get_sequence_length
from keras_nanochat.utils.logging import logger

RECIPE_FIELDS = {field.name for field in dataclasses.fields(Recipe)}
INHERITED_FIELDS = ("embedding_lr", "unembedding_lr", "matrix_lr", "scalar_lr", "aspect_ratio")
LENGTH_FLAGS = {"num_iterations", "target_flops", "target_param_data_ratio"}
# An inherited batch is halved until an epoch has this many steps, or it has this few sequences.
MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE = 100, 8
# The token count is estimated from evenly spaced chunks, and evenly spaced excerpts of each.
SAMPLE_COUNT, EXCERPT_CHARACTERS = 64, 256


def load_model(settings: PretrainSettings, saved: fingerprint.Fingerprint) -> NanochatCausalLM:
    """Loads `settings.model` for the run `saved`, and gives its recipe the flags that are set."""
    given = settings.given_flags
    overrides = {"max_sequence_length": given["max_seq_len"]} if "max_seq_len" in given else {}
    lm = from_preset(str(settings.model), step=settings.model_step, **overrides)
    architecture = lm.backbone.architecture
    fixed_values = dataclasses.asdict(architecture) | {
        "depth": architecture.num_layers,
        "head_dim": architecture.head_dim,
        "vocab_size": architecture.vocabulary_size,
        "aspect_ratio": lm.recipe.aspect_ratio,
    }
    for name, value in given.items():
        if value != fixed_values.get(name, value):
            raise ValueError(
                f"{name}={value!r} conflicts with model={settings.model!r}, which has "
                f"{name}={fixed_values[name]!r}. Leave {name} unset."
            )
    inherited = {name: getattr(lm.recipe, name) for name in INHERITED_FIELDS}
    if (batch_tokens := lm.recipe.total_batch_size) > 0:  # `max_seq_len` may not divide it.
        length = get_sequence_length(lm)
        inherited["total_batch_size"] = max(1, batch_tokens // length) * length
    flags = fingerprint.get_flag_defaults(saved, settings.recipe, architecture.num_layers) | given
    changes = inherited | {name: flags[name] for name in flags.keys() & RECIPE_FIELDS}
    base_recipe = lm.recipe if lm.backbone.is_untrained() else Recipe()
    lm.recipe = dataclasses.replace(base_recipe, **changes)
    return lm


def build_fingerprint(lm: NanochatCausalLM, settings: PretrainSettings) -> dict[str, Any]:
    """Returns the values that identify the initial model and what the flags change in it."""
    fields = dataclasses.asdict(lm.backbone.architecture)  # Untrained models differ only in these.
    return {
        "model": fingerprint.compute_model_hash(lm),
        **{f"model {name} identity": value for name, value in fields.items()},
        "given recipe flags": sorted(settings.given_flags.keys() & RECIPE_FIELDS),
    }


def _estimate_token_count(lm: NanochatCausalLM, chunks: Sequence[CorpusChunk]) -> float:
    sizes = [chunk.byte_count * (chunk.text_range[1] - chunk.text_range[0]) for chunk in chunks]
    fractions = (np.arange(SAMPLE_COUNT) + 0.5) / SAMPLE_COUNT
    indices = np.searchsorted(np.cumsum(sizes), fractions * sum(sizes))
    tokens_per_byte = 0.0
    for index, count in collections.Counter(indices).items():
        text = "".join(documents := chunks[index].read_documents())
        starts = (fractions * len(text)).astype(int)
        sample = "".join(text[start : start + EXCERPT_CHARACTERS] for start in starts)
        text_tokens = len(text) * len(lm.tokenizer.encode(sample)) / max(len(sample), 1)
        tokens_per_byte += count / SAMPLE_COUNT * (text_tokens + len(documents)) / sizes[index]
    return max(1.0, tokens_per_byte * sum(sizes))


def _plan_length(
    lm: NanochatCausalLM, settings: PretrainSettings, chunks: Sequence[CorpusChunk]
) -> tuple[int, int]:
    """Returns the sequences per step and the total steps, which by default are one epoch."""
    architecture, length = lm.backbone.architecture, get_sequence_length(lm)
    token_count = _estimate_token_count(lm, chunks)
    batch_size = max(1, lm.recipe.compute_batch_tokens(architecture) // length)
    if settings.total_batch_size == -1:
        while batch_size >= 2 * MIN_BATCH_SIZE and batch_size % 2 == 0:
            if token_count >= MIN_STEPS_PER_EPOCH * batch_size * length:
                break
            batch_size //= 2
    batch_tokens = batch_size * length
    steps = math.ceil(token_count / batch_tokens)
    if any(settings.given_flags.get(name, -1) > 0 for name in LENGTH_FLAGS):
        recipe = dataclasses.replace(lm.recipe, total_batch_size=batch_tokens)
        steps = recipe.compute_total_steps(architecture)
    logger.info(
        f"Continuing {settings.model} on about {steps * batch_tokens / token_count:.2g} epochs, "
        f"with total_batch_size={batch_tokens}."
    )
    return batch_size, steps


def plan_training(
    lm: NanochatCausalLM,
    settings: PretrainSettings,
    chunks: Sequence[CorpusChunk],
    saved: fingerprint.Fingerprint,
) -> tuple[int, Schedule]:
    """Returns the sequences per step and the schedule. The run `saved` keeps its own estimate."""
    architecture, given = lm.backbone.architecture, settings.given_flags
    if settings.model is None or lm.backbone.is_untrained():
        batch_tokens = lm.recipe.compute_batch_tokens(architecture)
        steps = lm.recipe.compute_total_steps(architecture)
        schedule = lm.recipe.build_pretraining_schedule(architecture, batch_tokens, steps)
        return max(1, batch_tokens // get_sequence_length(lm)), schedule
    if saved:
        batch_size, steps = saved["batch_size"], saved["updates"]
    else:
        batch_size, steps = _plan_length(lm, settings, chunks)
    batch_tokens = batch_size * get_sequence_length(lm)
    lr_frac = CONTINUED_LR_FRAC if settings.init_lr_frac is None else settings.init_lr_frac
    from_scratch = lm.recipe.build_pretraining_schedule(architecture, batch_tokens, steps)
    warmup_limit = math.inf if "warmup_steps" in given else math.ceil(MAX_WARMUP_FRACTION * steps)
    schedule = lm.recipe.build_finetuning_schedule(architecture, batch_tokens, steps, lr_frac)
    return batch_size, schedule._replace(
        warmup_steps=int(min(from_scratch.warmup_steps, warmup_limit)),
        warmdown_steps=from_scratch.warmdown_steps,
        final_lr_frac=from_scratch.final_lr_frac,
        weight_decay=from_scratch.weight_decay if "weight_decay" in given else 0.0,
    )
