"""The `pretrain` command: training a model on a corpus."""

import dataclasses
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_nanochat import backends
from keras_nanochat.callbacks import evaluation
from keras_nanochat.callbacks.evaluation import EvaluationCallback
from keras_nanochat.callbacks.metrics import MetricsCallback
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.commands import continued_pretraining
from keras_nanochat.commands.tokenizer import train_on_corpus
from keras_nanochat.commands.training_overrides import TrainingOverrides
from keras_nanochat.config.commands.data import TokenizerSettings
from keras_nanochat.config.commands.pretrain import PretrainSettings
from keras_nanochat.config.recipe import Schedule
from keras_nanochat.data import pretraining_dataset
from keras_nanochat.data.discovery.corpus import check_splits, find_corpus_splits, load_split
from keras_nanochat.data.discovery.legacy_splits import select_legacy_chunks
from keras_nanochat.data.discovery.resolve import DataSource, get_source_name
from keras_nanochat.data.discovery.splits import DataSplits
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.distribution.accelerators import compute_mfu
from keras_nanochat.distribution.launcher import launch_per_device
from keras_nanochat.evaluation.bundle import read_bundle
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.optimizer.parameter_groups import ParameterGroup
from keras_nanochat.run_store import fingerprint
from keras_nanochat.run_store.directory import RunDirectory, set_up_run
from keras_nanochat.run_store.model_loading import get_sequence_length
from keras_nanochat.tokenizer.preprocessor import NanochatCausalLMPreprocessor
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils import user_code
from keras_nanochat.utils.logging import logger

TRAINED_TOKENIZER = "trained on the data"
# Bytecode differs between Python versions, so only the version that stored a hash compares it.
BACKBONE_CODE_KEY = f"backbone code ({sys.implementation.cache_tag}){fingerprint.IDENTITY_SUFFIX}"


@launch_per_device
def pretrain(
    data: DataSource,
    out: str | os.PathLike,
    *,
    backbone: type[NanochatBackbone] | str | None = None,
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
        loss: The `loss` argument of `compile`.
        optimizer: A Keras optimizer. Defaults to `MuonAdamW`, with the recipe's schedule.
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
    start_time = time.perf_counter()
    if isinstance(flags.get("model"), keras.Model):
        raise ValueError("`model` must be a name or a path. Call `save_to_preset`, and pass that.")
    backbone_cls = _resolve_backbone_class(backbone)
    flags["backbone"] = keras.saving.get_registered_name(backbone_cls) if backbone else None
    settings = PretrainSettings(data=get_source_name(data), out=Path(out).expanduser(), **flags)
    overrides = TrainingOverrides(loss, optimizer, parameter_groups)
    overrides.check_conflicts(settings)
    if settings.model is None:
        settings.compute_batch_tokens(settings.build_architecture())
    with set_up_run(settings):
        splits = find_corpus_splits(data, settings.text_column)
        logger.info(splits.format_summary())
        chunks = load_split(splits, "train")
        keras.utils.set_random_seed(settings.seed)  # `model` may be an untrained preset.
        lm = None if settings.model is None else continued_pretraining.load_model(settings)
        tokenizer = lm.tokenizer if lm else _load_tokenizer(settings)
        _check_batch_size(settings, get_sequence_length(lm) if lm else settings.max_seq_len)
        sources = {
            **pretraining_dataset.get_corpus_resume_config(chunks),
            **overrides.get_resume_config(),
            "backbone": settings.backbone,
            BACKBONE_CODE_KEY: user_code.compute_code_fingerprint(backbone_cls),
            "model": lm and fingerprint.compute_model_identity(lm),
            **(_get_architecture_config(lm) if lm else {}),
            "given tokenizer identity": (
                fingerprint.compute_tokenizer_identity(tokenizer)
                if tokenizer
                else TRAINED_TOKENIZER
            ),
        }

        def compute_legacy_fingerprint() -> str:
            legacy_chunks = select_legacy_chunks(splits.root or Path(settings.data))
            return pretraining_dataset.compute_corpus_fingerprint(legacy_chunks)

        with RunDirectory(settings, sources, splits, compute_legacy_fingerprint) as run:
            if not run.is_finished:
                if not run.is_resuming:
                    run.counts = check_splits(splits)
                lm = lm or _build_model(
                    backbone_cls, settings, tokenizer or _get_tokenizer(settings, run, chunks)
                )
                _run_pretraining(lm, settings, overrides, run, splits, chunks)
            elif tokenizer:
                _check_finished_tokenizer(tokenizer, run.directory)
            return run.build_summary(start_time)


def _get_architecture_config(lm: NanochatCausalLM) -> dict[str, Any]:
    """Distinguishes untrained models, whose identities depend only on their class."""
    fields = dataclasses.asdict(lm.backbone.architecture)
    return {f"model {name}{fingerprint.IDENTITY_SUFFIX}": value for name, value in fields.items()}


def _plan_training(
    lm: NanochatCausalLM, settings: PretrainSettings, chunks: list[CorpusChunk]
) -> tuple[int, Schedule]:
    """Returns the tokens per step and the schedule."""
    if settings.model is not None and not lm.backbone.is_untrained():
        return continued_pretraining.plan_training(lm, settings, chunks)
    recipe, architecture = lm.recipe, lm.backbone.architecture
    batch_tokens = recipe.compute_batch_tokens(architecture)
    steps = recipe.compute_total_steps(architecture)
    return batch_tokens, recipe.build_pretraining_schedule(architecture, batch_tokens, steps)


def _run_pretraining(
    lm: NanochatCausalLM,
    settings: PretrainSettings,
    overrides: TrainingOverrides,
    run: RunDirectory,
    splits: DataSplits,
    chunks: list[CorpusChunk],
) -> None:
    validation_chunks = load_split(splits, "validation") if settings.eval_every > 0 else []
    tasks = read_bundle(settings.core_data) if settings.core_metric_every > 0 else []
    batch_tokens, schedule = _plan_training(lm, settings, chunks)
    overrides.compile_model(lm, schedule, settings)
    architecture, steps = lm.backbone.architecture, schedule.steps
    limit = "" if settings.finish_in is None else "at most "
    logger.info(f"Pretraining {architecture.parameters:,} parameters for {limit}{steps:,} steps.")
    stream_count = settings.streams or run.saved_settings.get("streams")
    batch_size = max(1, batch_tokens // get_sequence_length(lm))
    dataset = pretraining_dataset.build_pretraining_dataset(
        chunks, lm, settings.packing, settings.seed, stream_count, batch_size
    )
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

    callbacks: list[keras.callbacks.Callback] = [MetricsCallback(compute_metrics)]
    if settings.eval_every > 0:
        max_tokens = settings.eval_tokens
        batches = pretraining_dataset.build_validation_batches(validation_chunks, lm, max_tokens)
        evaluator = evaluation.make_validation_evaluator(lm, batches)
        initial = "val_bpb" if settings.model is not None and not run.is_resuming else None
        callbacks.append(EvaluationCallback(evaluator, settings.eval_every, steps, initial))
    if tasks:
        evaluator = evaluation.make_core_evaluator(lm, tasks, settings.core_metric_max_per_task)
        callbacks.append(EvaluationCallback(evaluator, settings.core_metric_every, steps))
    if settings.sample_every > 0:
        evaluator = evaluation.make_text_sampler(lm)
        callbacks.append(EvaluationCallback(evaluator, settings.sample_every, steps))
    run.train_model(lm, dataset, steps, callbacks)


def _check_batch_size(settings: PretrainSettings, length: int) -> None:
    if (batch_size := settings.device_batch_size) is None:
        return
    multiple = batch_size * length * backends.sharding.get_replica_count()
    if batch_size < 1 or (settings.total_batch_size > 0 and settings.total_batch_size % multiple):
        raise ValueError(
            f"total_batch_size={settings.total_batch_size} does not divide into micro-batches of "
            f"device_batch_size={batch_size} sequences of max_seq_len={length} per "
            f"replica. Use a multiple of {multiple}, or leave device_batch_size unset."
        )


def _get_tokenizer(
    settings: PretrainSettings, run: RunDirectory, chunks: list[CorpusChunk]
) -> NanochatTokenizer:
    """Returns the checkpoint's tokenizer, or else trains one."""
    vocab_size = settings.build_architecture().vocabulary_size
    return run.load_tokenizer() or train_on_corpus(
        chunks, TokenizerSettings(data=settings.data, out=settings.out, vocab_size=vocab_size)
    )


def _check_finished_tokenizer(tokenizer: NanochatTokenizer, directory: Path) -> None:
    """Compares with the model's own tokenizer, since release 0.2.0 stored no hash of it."""
    tokenizers = NanochatTokenizer.from_preset(directory / "model"), tokenizer
    saved, given = ({"tokenizer": fingerprint.compute_tokenizer_identity(t)} for t in tokenizers)
    fingerprint.check_resume_config(saved, given, directory)


def _load_tokenizer(settings: PretrainSettings) -> NanochatTokenizer | None:
    if settings.tokenizer is None:
        return None
    tokenizer = NanochatTokenizer.from_preset(settings.tokenizer)
    if settings.vocab_size not in (None, tokenizer.vocabulary_size()):
        raise ValueError(
            f"vocab_size={settings.vocab_size} does not match the tokenizer, which has "
            f"{tokenizer.vocabulary_size()} tokens. Leave vocab_size unset."
        )
    return tokenizer


def _resolve_backbone_class(backbone: object) -> type[NanochatBackbone]:
    if isinstance(backbone, str):
        return user_code.import_class(backbone, NanochatBackbone)
    if backbone is None:
        return NanochatBackbone
    if not (isinstance(backbone, type) and issubclass(backbone, NanochatBackbone)):
        raise ValueError(f"{backbone=} must be a subclass of NanochatBackbone, not an instance.")
    return backbone


def _build_model(
    backbone_cls: type[NanochatBackbone], settings: PretrainSettings, tokenizer: NanochatTokenizer
) -> NanochatCausalLM:
    architecture = settings.build_architecture(tokenizer.vocabulary_size())
    keras.utils.set_random_seed(settings.seed)
    return NanochatCausalLM(
        backbone_cls(**dataclasses.asdict(architecture)),
        NanochatCausalLMPreprocessor(tokenizer, architecture.max_sequence_length),
        settings.build_recipe(),
    )
