"""Parity with upstream's recorded results."""

import shutil

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    REFERENCE_DIRECTORY,
    UPSTREAM_CHECKPOINT,
    LossRecorder,
    build_inputs,
    compute_loss_and_gradients,
    read_jsonl,
    run_script,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat.data.input_checks import read_batch
from keras_nanochat.formats.upstream import build_weight_mappings


@pytest.mark.parametrize("version", ["2025-10", "2026-01", "2026-07", "pr-830"])
def test_logits(version):
    expected = np.load(REFERENCE_DIRECTORY / version / "forward.npz")
    lm = kn.from_preset(REFERENCE_DIRECTORY / version, preprocessor=None)
    logits = to_numpy(lm(build_inputs(expected["token_ids"])))
    assert logits.dtype == "float32"
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)


def test_development_branch_loads_with_its_own_window():
    expected = np.load(REFERENCE_DIRECTORY / "2026-09" / "forward.npz")
    lm = kn.from_preset(REFERENCE_DIRECTORY / "2026-09")
    assert lm.backbone.architecture.windows == [256, 512] and not lm.is_chat_model
    logits = to_numpy(lm(build_inputs(expected["token_ids"])))
    np.testing.assert_allclose(logits[:, -8:], expected["last_logits"], rtol=0, atol=1e-4)


@pytest.mark.one_backend
def test_development_branch_cache_gives_its_chat_model_and_dataset_tokenizer(tmp_path):
    source, experiment = REFERENCE_DIRECTORY / "2026-09", tmp_path / "experiments" / "first"
    for stage in ("base", "chat"):
        shutil.copytree(source / "d2" / "base", experiment / "d2" / stage)
    shutil.copytree(source / "tokenizer", tmp_path / "datasets" / "stories" / "tokenizer")
    (experiment / "meta.json").write_text('{"dataset": "stories"}')
    assert kn.from_preset(tmp_path).is_chat_model
    assert not kn.from_preset(experiment / "d2" / "base").is_chat_model


@pytest.mark.parametrize(
    ("micro_batch_size", "recompute", "chunk_logits"), [(3, False, 2**25), (1, True, 50_000)]
)
def test_gradients(micro_batch_size, recompute, chunk_logits):
    expected = np.load(UPSTREAM_CHECKPOINT / "gradients.npz")
    backbone = kn.NanochatBackbone.from_preset(UPSTREAM_CHECKPOINT)
    batch = read_batch(backbone, expected["token_ids"], expected["targets"], None)
    value, _, gradients = compute_loss_and_gradients(
        backbone, batch, micro_batch_size, recompute, chunk_logits
    )
    assert float(value) == pytest.approx(expected["loss"], abs=1e-4)
    mappings = build_weight_mappings(backbone.architecture)
    assert {f"grad/{p.key}" for p in mappings.values()} == {k for k in expected if "grad/" in k}
    errors = {}
    for weight, gradient in zip(backbone.weights, gradients, strict=True):
        mapping = mappings[weight.path]
        error = to_numpy(gradient) - mapping.extract_weight(expected[f"grad/{mapping.key}"])
        errors[mapping.key] = errors.get(mapping.key, 0) + np.sum(error**2)
    for key, error in errors.items():
        assert error**0.5 <= 1e-4 * np.linalg.norm(expected[f"grad/{key}"]), key


TEN_STEP_CASES = [("2026-07", "auto"), ("pr-830", "auto")]
if BACKEND == "torch":
    TEN_STEP_CASES.append(("2026-07", True))


@pytest.mark.parametrize(("version", "jit_compile"), TEN_STEP_CASES)
@pytest.mark.xla_optimized
def test_ten_steps_match_upstream(version, jit_compile):
    expected = np.load(REFERENCE_DIRECTORY / version / "updates.npz")
    names = ("lr_multiplier", "muon_momentum", "muon_weight_decay")
    table = np.stack([expected[name] for name in names], axis=1).astype("float32")

    class RecordedScheduleOptimizer(kn.MuonAdamW):
        def hyperparameters(self, schedule, step):
            return keras.ops.unstack(keras.ops.take(table, step, axis=0))

    lm = kn.from_preset(REFERENCE_DIRECTORY / version, dtype="float32", preprocessor=None)
    initial_weights = [to_numpy(weight) for weight in lm.weights]
    schedule = kn.Recipe().build_pretraining_schedule(lm.backbone.architecture, 2**19, 10)
    lm.compile(
        RecordedScheduleOptimizer(schedule=schedule), micro_batch_size=2, jit_compile=jit_compile
    )
    losses = LossRecorder()
    batches = zip(expected["token_ids"], expected["targets"], strict=True)
    lm.fit(batches, callbacks=[losses], verbose=None)
    np.testing.assert_allclose(losses.values, expected["losses"], rtol=0, atol=1e-4)
    for weight, start in zip(lm.weights, initial_weights, strict=True):
        mapping = build_weight_mappings(lm.backbone.architecture)[weight.path]
        final = mapping.extract_weight(expected[f"final/{mapping.key}"])
        assert np.linalg.norm(to_numpy(weight) - final) <= 0.01 * np.linalg.norm(final - start), (
            mapping
        )


@pytest.mark.verify
@pytest.mark.skipif(BACKEND != "torch", reason="JAX always compiles")
def test_ten_steps_through_inductor():
    script = """
import test_parity
test_parity.test_ten_steps_match_upstream("2026-07", True)
lm = test_parity.kn.from_preset(test_parity.UPSTREAM_CHECKPOINT)
eager = lm.evaluate(["some text"]), lm.predict(["some text"])
lm.compile(jit_compile=True)
assert lm.evaluate(["some text"]) == eager[0]
assert abs(lm.predict(["some text"]) - eager[1]).max() < 1e-4
"""
    result = run_script(script, cwd=REFERENCE_DIRECTORY.parent, TORCH_COMPILE_DISABLE="0")
    assert "Training in float32" in result.stderr


def test_token_ids_and_masks():
    tokenizer = kn.NanochatTokenizer.from_preset(UPSTREAM_CHECKPOINT)
    for record in read_jsonl(UPSTREAM_CHECKPOINT / "texts.jsonl"):
        assert tokenizer(record["text"]) == record["ids"]
        assert tokenizer.detokenize(record["ids"]) == record["text"]
        assert tokenizer.get_token_byte_counts()[record["ids"]].sum() == len(
            record["text"].encode()
        )
    for record in read_jsonl(UPSTREAM_CHECKPOINT / "conversations.jsonl"):
        assert tokenizer.render_conversation(record) == (record["ids"], record["mask"])


@pytest.mark.parametrize(
    "record", read_jsonl(REFERENCE_DIRECTORY / "sizing.jsonl"), ids=lambda r: r["depth"]
)
def test_sizing(record):
    architecture = kn.Architecture.from_depth(record["depth"])
    recipe = kn.Recipe(target_param_data_ratio=record["tokens_per_parameter"])
    batch = recipe.compute_batch_tokens(architecture)
    steps = recipe.compute_total_steps(architecture)
    schedule = recipe.build_pretraining_schedule(architecture, batch, steps)
    assert record == record | {
        "width": architecture.hidden_dim,
        "heads": architecture.num_query_heads,
        "parameters": architecture.parameters,
        "scaling_parameters": architecture.scaling_parameters,
        "flops_per_token": architecture.flops_per_token,
        "batch_tokens": batch,
        "steps": steps,
        "lr_scale": round(schedule.matrix_lr / recipe.matrix_lr, 6),
        "weight_decay": round(schedule.weight_decay, 6),
    }
