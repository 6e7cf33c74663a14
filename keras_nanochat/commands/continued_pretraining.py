"""`pretrain --model`: the model, batch size, length and schedule for continued pretraining."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from keras_nanochat.callbacks.deadline import MAX_WARMUP_FRACTION
from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
from keras_nanochat.config.commands.model import ModelSettings
from keras_nanochat.config.commands.pretrain import CONTINUED_LR_FRAC, PretrainSettings
from keras_nanochat.config.commands.step import StepSettings
from keras_nanochat.config.recipe import Recipe, Schedule
from keras_nanochat.data.discovery.corpus import estimate_text_bytes
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.run_store.model_loading import get_sequence_length
from keras_nanochat.utils.logging import logger

INHERITED_FIELDS = "embedding_lr unembedding_lr matrix_lr scalar_lr total_batch_size aspect_ratio"
# An inherited batch is halved until an epoch has this many steps, or it has this few sequences.
MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE = 100, 8
SAMPLE_CHARACTERS = 2**18  # from which the corpus's token count is estimated


def _get_changed_flags(settings: PretrainSettings, flags_class: type) -> dict[str, Any]:
    fields = dataclasses.fields(flags_class)
    return {f.name: value for f in fields if (value := getattr(settings, f.name)) != f.default}


def load_model(settings: PretrainSettings) -> NanochatCausalLM:
    """Loads `settings.model`. Its recipe gets the flags that differ from their defaults."""
    changed = _get_changed_flags(settings, ModelSettings)
    overrides = {"max_sequence_length": settings.max_seq_len} if "max_seq_len" in changed else {}
    lm = from_preset(str(settings.model), step=settings.model_step, **overrides)
    architecture = lm.backbone.architecture
    actual_values = {
        "depth": architecture.num_layers,
        "head_dim": architecture.head_dim,
        "window_pattern": architecture.window_pattern,
        "vocab_size": architecture.vocabulary_size,
        "aspect_ratio": lm.recipe.aspect_ratio,
    }
    free_flags = {
        *_get_changed_flags(settings, Recipe),
        *_get_changed_flags(settings, StepSettings),
    }
    for name in sorted(changed.keys() - (free_flags - {"aspect_ratio"}) - {"max_seq_len"}):
        actual = actual_values.get(name, getattr(architecture, name, None))
        if changed[name] != actual:
            raise ValueError(
                f"{name}={changed[name]!r} conflicts with model={settings.model!r}, which sets "
                f"the architecture. Leave {name} unset."
            )
    inherited = {name: getattr(lm.recipe, name) for name in INHERITED_FIELDS.split()}
    if (batch_tokens := inherited["total_batch_size"]) > 0:  # `max_seq_len` may not divide it.
        length = get_sequence_length(lm)
        inherited["total_batch_size"] = max(1, batch_tokens // length) * length
    base_recipe = lm.recipe if lm.backbone.is_untrained() else Recipe()
    changes = inherited | _get_changed_flags(settings, Recipe)
    lm.recipe = dataclasses.replace(base_recipe, **changes)
    return lm


def _estimate_token_count(lm: NanochatCausalLM, chunks: Sequence[CorpusChunk]) -> float:
    documents = next(filter(None, (chunk.read_documents() for chunk in chunks)))
    sample = "\n".join(documents)[:SAMPLE_CHARACTERS]
    tokens_per_byte = len(lm.tokenizer.encode(sample)) / len(sample.encode(errors="replace"))
    return tokens_per_byte * estimate_text_bytes(chunks)


def plan_training(
    lm: NanochatCausalLM, settings: PretrainSettings, chunks: Sequence[CorpusChunk]
) -> tuple[int, Schedule]:
    """Returns the tokens per step and the schedule for trained weights: by default one epoch."""
    architecture, length = lm.backbone.architecture, get_sequence_length(lm)
    changed, token_count = _get_changed_flags(settings, Recipe), _estimate_token_count(lm, chunks)
    batch_size = max(1, lm.recipe.compute_batch_tokens(architecture) // length)
    if "total_batch_size" not in changed:
        while batch_size >= 2 * MIN_BATCH_SIZE and batch_size % 2 == 0:
            if token_count >= MIN_STEPS_PER_EPOCH * batch_size * length:
                break
            batch_size //= 2
    batch_tokens = batch_size * length
    steps = math.ceil(token_count / batch_tokens)
    if changed.keys() & {"num_iterations", "target_flops", "target_param_data_ratio"}:
        recipe = dataclasses.replace(lm.recipe, total_batch_size=batch_tokens)
        steps = recipe.compute_total_steps(architecture)
    lr_frac = CONTINUED_LR_FRAC if settings.init_lr_frac is None else settings.init_lr_frac
    from_scratch = lm.recipe.build_pretraining_schedule(architecture, batch_tokens, steps)
    warmup_limit = math.inf if "warmup_steps" in changed else math.ceil(MAX_WARMUP_FRACTION * steps)
    schedule = lm.recipe.build_finetuning_schedule(architecture, batch_tokens, steps, lr_frac)
    logger.info(
        f"Continuing {settings.model} on about {steps * batch_tokens / token_count:.2g} epochs, "
        f"with total_batch_size={batch_tokens} and init_lr_frac={lr_frac}."
    )
    return batch_tokens, schedule._replace(
        warmup_steps=int(min(from_scratch.warmup_steps, warmup_limit)),
        warmdown_steps=from_scratch.warmdown_steps,
        final_lr_frac=from_scratch.final_lr_frac,
        weight_decay=from_scratch.weight_decay if "weight_decay" in changed else 0.0,
    )
