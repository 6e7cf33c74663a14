"""The `pretrain` command: training a new model on a corpus, or continuing one."""

import collections
import copy
import dataclasses
import functools
import inspect
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.callbacks.deadline import MAX_WARMUP_FRACTION
from keras_nanochat.callbacks.evaluation import EvaluationCallback
from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
from keras_nanochat.commands.tokenizer import train_on_corpus
from keras_nanochat.config.commands.pretrain import CONTINUED_LR_FRAC, PretrainSettings
from keras_nanochat.config.recipe import Recipe, Schedule
from keras_nanochat.data import pretraining_dataset
from keras_nanochat.data.discovery import corpus
from keras_nanochat.data.discovery.resolve import DataSource, get_source_name, resolve_source
from keras_nanochat.data.discovery.splits import DataSplits
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.distribution.estimates import compute_mfu
from keras_nanochat.distribution.launcher import launch_per_device
from keras_nanochat.evaluation.core import evaluate_core, read_bundle
from keras_nanochat.formats.run_checkpoint import RunCheckpoint
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.optimizer.muon_adamw import MuonAdamW
from keras_nanochat.optimizer.parameter_groups import ParameterGroup
from keras_nanochat.run_store import fingerprint, layout
from keras_nanochat.run_store.directory import RunDirectory, open_run
from keras_nanochat.run_store.model_loading import get_sequence_length
from keras_nanochat.tokenizer.preprocessor import NanochatCausalLMPreprocessor
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils import imports
from keras_nanochat.utils.hashing import compute_code_hash
from keras_nanochat.utils.logging import logger

TRAINED_TOKENIZER = "trained on the data"
RECIPE_FIELDS = {field.name for field in dataclasses.fields(Recipe)}
INHERITED_FIELDS = ("embedding_lr", "unembedding_lr", "matrix_lr", "scalar_lr", "aspect_ratio")
LENGTH_FLAGS = {"num_iterations", "target_flops", "target_param_data_ratio"}
# An inherited batch is halved until an epoch has this many steps, or it has this few sequences.
MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE = 100, 8
# The token count is estimated from evenly spaced chunks, and evenly spaced excerpts of each.
SAMPLE_COUNT, EXCERPT_CHARACTERS = 64, 256


@launch_per_device
def pretrain(
    data: DataSource,
    out: str | os.PathLike,
    *,
    backbone: type[NanochatBackbone] | str | None = None,
    backbone_arguments: Mapping[str, Any] | None = None,
    loss: object = None,
    optimizer: keras.Optimizer | None = None,
    parameter_groups: Sequence[ParameterGroup] = (),
    **flags: Any,
) -> dict[str, Any]:
    """Pretrains a new model, or continues `model`, as the `pretrain` command does.

    If `out` holds an unfinished run, it is resumed.

    Args:
        data: A file, a directory, a gs:// URL, a Hub dataset id, a `datasets.Dataset` or a
            DataFrame.
        out: The run directory, which may be a gs:// URL.
        backbone: A subclass of `NanochatBackbone` to train, or "FILE.py:CLASS".
        backbone_arguments: Arguments of its constructor, which its `get_config` must return.
        loss: The `loss` argument of `compile`.
        optimizer: A Keras optimizer, of which a copy trains. Defaults to `MuonAdamW`, with the
            recipe's schedule.
        parameter_groups: The `parameter_groups` argument of the default optimizer.
        **flags: The command's flags as keywords, such as `depth=12`.

    Returns:
        The last step's metrics, the median `tokens_per_second`, counts of files and documents, and
        `finished`, which is whether `out/model` holds the preset.

    Example:
    ```python
    with open("corpus.txt", "w") as file:
        file.writelines(f"The square of {n} is {n * n}.\\n" for n in range(2000))
    sizes = {"depth": 1, "max_seq_len": 32, "total_batch_size": 256, "vocab_size": 300}
    summary = kn.pretrain("corpus.txt", "run", **sizes, num_iterations=3, eager=True)
    print(summary["val_bpb"])
    ```
    """
    if isinstance(flags.get("model"), keras.Model):
        raise ValueError("`model` must be a name or a path. Call `save_to_preset`, and pass that.")
    arguments = dict(backbone_arguments or {})
    backbone_cls = resolve_backbone_class(backbone, arguments)
    flags["backbone"] = keras.saving.get_registered_name(backbone_cls) if backbone else None
    settings = PretrainSettings(data=get_source_name(data), out=Path(out).expanduser(), **flags)
    if optimizer is not None and parameter_groups:
        raise ValueError("Pass parameter_groups to your `MuonAdamW`, or leave optimizer unset.")
    if settings.finish_in is not None and not isinstance(optimizer, MuonAdamW | None):
        raise ValueError("finish_in changes MuonAdamW's schedule. Leave optimizer unset.")
    if settings.model is None:
        settings.compute_batch_tokens(settings.build_architecture())
    with open_run(settings, out) as run:
        root = resolve_source(data)
        splits = run.restore_splits(root) or corpus.find_corpus_splits(root, settings.text_column)
        version = run.saved.get(fingerprint.VERSION_KEY, fingerprint.VERSION)
        splits = dataclasses.replace(splits, is_from_older_run=version < fingerprint.VERSION)
        logger.info(splits.format_summary())
        chunks = corpus.load_split(splits, "train")
        keras.utils.set_random_seed(settings.seed)  # `model` may be an untrained preset.
        lm = load_model(settings, run.saved) if settings.model else None
        tokenizer = lm.tokenizer if lm else _load_tokenizer(settings)
        depth = lm.backbone.architecture.num_layers if lm else settings.depth
        defaults = fingerprint.get_flag_defaults(run.saved, settings.recipe, depth)
        settings.apply_defaults(defaults | ({"vocab_size": None} if tokenizer else {}))
        tokenizer_hash = tokenizer and fingerprint.compute_tokenizer_hash(tokenizer)
        inputs = {
            **corpus.get_corpus_resume_config(chunks),
            **(build_fingerprint(lm, settings) if lm else {"model": None}),
            "given tokenizer identity": tokenizer_hash or TRAINED_TOKENIZER,
            "backbone": settings.backbone,
            "backbone code": compute_code_hash(type(lm.backbone) if lm else backbone_cls),
            "backbone arguments code": compute_code_hash(arguments or None),
            "loss code": compute_code_hash(loss),
            "optimizer code": compute_code_hash(optimizer),
            "parameter_groups code": compute_code_hash(parameter_groups or None),
        }
        run.claim_run(inputs)
        counts = (
            run.saved.get(fingerprint.COUNTS_KEY, {}) if run.saved else corpus.check_splits(splits)
        )
        if not run.is_finished:
            lm = lm or _build_model(backbone_cls, arguments, settings, tokenizer, run, chunks)
            batch_size, schedule = plan_training(lm, settings, chunks, run.saved)
            optimizer = _build_optimizer(optimizer, parameter_groups, schedule)
            lm.compile(optimizer, loss or "auto", **settings.get_compile_arguments())
            stream_count = settings.streams or run.saved.get("streams")
            dataset = pretraining_dataset.build_pretraining_dataset(
                chunks, lm, settings.packing, settings.seed, stream_count, batch_size
            )
            _run_pretraining(lm, dataset, schedule.steps, settings, run, splits, counts)
        elif tokenizer:  # Release 0.2.0 stored no hash of it.
            stored = NanochatTokenizer.from_preset(run.directory / layout.MODEL_DIRECTORY)
            saved = {"tokenizer": fingerprint.compute_tokenizer_hash(stored)}
            fingerprint.check_fingerprint(saved, {"tokenizer": tokenizer_hash}, run.location)
        return run.build_summary(**counts)


def _build_optimizer(
    optimizer: keras.Optimizer | None, groups: Sequence[ParameterGroup], schedule: Schedule
) -> keras.Optimizer:
    """Returns a copy of `optimizer`. A `MuonAdamW` that has no schedule gets `schedule`."""
    if optimizer is None:
        return MuonAdamW(schedule=schedule, parameter_groups=groups)
    # Keras copies an optimizer through its config, which may lack the arguments of a subclass.
    clone = object.__new__(type(optimizer))
    copies = {id(optimizer): clone}
    for variable in optimizer.variables:  # New variables are placed on the run's mesh.
        options = {"dtype": variable.dtype, "name": variable.name, "trainable": False}
        copies[id(variable)] = keras.Variable(variable.numpy(), **options)
    vars(clone).update(copy.deepcopy(vars(optimizer), copies))
    if isinstance(clone, MuonAdamW) and clone.fixed_schedule is None:
        clone.fixed_schedule = schedule._asdict()
    return clone


def _run_pretraining(
    lm: NanochatCausalLM,
    dataset: pretraining_dataset.Pretraining,
    steps: int,
    settings: PretrainSettings,
    run: RunDirectory,
    splits: DataSplits,
    counts: dict[str, int],
) -> None:
    evaluation = EvaluationCallback(lm, steps, settings.model is not None and not run.saved)
    metadata: dict[str, Any] = {fingerprint.COUNTS_KEY: counts, "validation data": None}
    if settings.eval_every > 0:
        chunks = corpus.load_split(splits, "validation")
        metadata["validation data"] = corpus.compute_corpus_fingerprint(chunks)
        batches = pretraining_dataset.build_validation_batches(chunks, lm, settings.eval_tokens)
        evaluation.add_bits_per_byte(settings.eval_every, batches)
    if settings.core_metric_every > 0:
        tasks, max_count = read_bundle(settings.core_data), settings.core_metric_max_per_task
        score_tasks = functools.partial(evaluate_core, lm, tasks, max_count)
        evaluation.add_scores(settings.core_metric_every, score_tasks)
    if settings.sample_every > 0:
        evaluation.add_text_samples(settings.sample_every)
    architecture = lm.backbone.architecture
    limit = "" if settings.finish_in is None else "at most "
    logger.info(f"Pretraining {architecture.parameters:,} parameters for {limit}{steps:,} steps.")
    device_name = backends.devices.get_device_info().name
    device_count = backends.sharding.get_device_count()

    def compute_metrics(record: dict[str, Any]) -> dict[str, Any]:
        flops_per_second = record["tokens_per_second"] * architecture.flops_per_token
        token_count = record["step"] * dataset.batch_size * dataset.sequence_length
        return {
            **compute_mfu(flops_per_second, device_name, device_count),
            **dataset.get_token_usage(record["step"]),
            "parameters": architecture.parameters,
            "flops": float(token_count * architecture.flops_per_token),
        }

    run.train_model(lm, dataset, evaluation, splits, metadata, compute_metrics)


def _load_tokenizer(settings: PretrainSettings) -> NanochatTokenizer | None:
    if settings.tokenizer is None:
        return None
    tokenizer = NanochatTokenizer.from_preset(settings.tokenizer)
    if settings.given_flags.get("vocab_size") not in (None, tokenizer.vocabulary_size()):
        raise ValueError(
            f"vocab_size={settings.vocab_size} does not match the tokenizer, which has "
            f"{tokenizer.vocabulary_size()} tokens. Leave vocab_size unset."
        )
    return tokenizer


def resolve_backbone_class(backbone: object, arguments: Mapping) -> type[NanochatBackbone]:
    """Returns the class that `backbone` names, whose own constructors must take `arguments`."""
    cls = backbone or NanochatBackbone
    if isinstance(cls, str):
        cls = imports.import_class(cls, NanochatBackbone)
    if not (isinstance(cls, type) and issubclass(cls, NanochatBackbone)):
        raise ValueError(f"{backbone=} must be a subclass of NanochatBackbone, not an instance.")
    own_classes = cls.__mro__[: cls.__mro__.index(NanochatBackbone)]
    known_names = {name for base in own_classes for name in inspect.signature(base).parameters}
    if names := sorted(arguments.keys() - known_names):
        raise ValueError(f"{names} are neither flags nor parameters of {cls.__name__}.")
    return cls


def _build_model(
    backbone_cls: type[NanochatBackbone],
    arguments: dict[str, Any],
    settings: PretrainSettings,
    tokenizer: NanochatTokenizer | None,
    run: RunDirectory,
    chunks: list[CorpusChunk],
) -> NanochatCausalLM:
    """Returns a new model with `tokenizer`, or the checkpoint's, or one trained on `chunks`."""
    if tokenizer is None and run.latest_checkpoint:
        stored_tokenizer = RunCheckpoint(run.latest_checkpoint).read_tokenizer()
        tokenizer = NanochatTokenizer.from_stored(stored_tokenizer)
    vocab_size = settings.build_architecture().vocabulary_size
    tokenizer = tokenizer or train_on_corpus(chunks, vocab_size)
    architecture = settings.build_architecture(tokenizer.vocabulary_size())
    keras.utils.set_random_seed(settings.seed)
    backbone = backbone_cls(**dataclasses.asdict(architecture), **arguments)
    if names := sorted(arguments.keys() - backbone.get_config().keys()):
        raise ValueError(f"To be reloaded, the backbone's get_config must return {names}.")
    return NanochatCausalLM(
        backbone,
        NanochatCausalLMPreprocessor(tokenizer, architecture.max_sequence_length),
        settings.build_recipe(),
    )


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
        max_size = max(token_count / (MIN_STEPS_PER_EPOCH * length), 2 * MIN_BATCH_SIZE - 1)
        while batch_size > max_size and batch_size % 2 == 0:
            batch_size //= 2
    batch_tokens = batch_size * length
    steps = math.ceil(token_count / batch_tokens)
    if any(settings.given_flags.get(name, -1) > 0 for name in LENGTH_FLAGS):
        recipe = dataclasses.replace(lm.recipe, total_batch_size=batch_tokens)
        steps = recipe.compute_total_steps(architecture)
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
