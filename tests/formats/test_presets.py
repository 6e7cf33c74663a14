import dataclasses
import json
import os
import pickle
import shutil

import keras
import keras_hub
import numpy as np
import pytest
from helpers import (
    OTHER_BACKEND,
    REFERENCE_DIRECTORY,
    SHARED_DATA_DIRECTORY,
    UPSTREAM_CHECKPOINT,
    assert_same_weights,
    build_inputs,
    build_tiny_lm,
    generate_stories,
    generate_token_ids,
    needs_shared,
    run_script,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat.formats import resolve

RUN_DIRECTORY = UPSTREAM_CHECKPOINT / "base_checkpoints" / "d4"


@pytest.fixture
def flat_checkpoint(tmp_path):
    """The reference checkpoint, with its three files in one directory."""
    shutil.copytree(RUN_DIRECTORY, tmp_path / "flat")
    shutil.copy(UPSTREAM_CHECKPOINT / "tokenizer" / "tokenizer.pkl", tmp_path / "flat")
    return tmp_path / "flat"


def edit_state(directory, edit, step="000400"):
    torch = pytest.importorskip("torch")
    state = torch.load(directory / "model_000400.pt")
    edit(state)
    torch.save(state, directory / f"model_{step}.pt")


def test_built_in_presets_match_from_depth():
    depths = (4, 6, 12, 16, 20, 24, 26, 32)
    assert list(kn.NanochatCausalLM.presets) == [
        "nanochat_demo",
        *map("nanochat_d{}".format, depths),
    ]
    for depth in depths:
        source = resolve.resolve_preset(f"nanochat_d{depth}")
        architecture = kn.Architecture.from_depth(depth)
        assert source.read_architecture() == architecture
        assert source.read_recipe() == kn.Recipe(
            num_iterations=kn.Recipe().compute_total_steps(architecture),
            total_batch_size=kn.Recipe().compute_batch_tokens(architecture),
        )
        assert "untrained" in kn.NanochatCausalLM.presets[source.name]["metadata"]["description"]


def test_initialize_weights_false_creates_zero_matrices_and_is_not_saved():
    backbone = kn.NanochatBackbone(500, 1, 2, 32, initialize_weights=False)
    matrices = [to_numpy(weight) for weight in backbone.weights if weight.shape]
    assert len(matrices) == 11 and not any(matrix.any() for matrix in matrices)
    copy = kn.NanochatBackbone.from_config(backbone.get_config())
    assert to_numpy(copy.token_embedding.embeddings).any()


def test_from_preset_of_each_class_applies_overrides():
    preset = REFERENCE_DIRECTORY / "release_0.2.0" / "base"
    backbone = kn.NanochatBackbone.from_preset(preset, load_weights=False, dtype="bfloat16")
    assert backbone.is_untrained() and backbone.dtype_policy.name == "mixed_bfloat16"
    assert not kn.NanochatBackbone.from_preset(preset).is_untrained()
    assert len(kn.NanochatTokenizer.from_preset(preset, sequence_length=7)("Tom")) == 7
    preprocessor = kn.NanochatCausalLMPreprocessor.from_preset(preset, add_end_token=True)
    assert (preprocessor.sequence_length, preprocessor.add_end_token) == (32, True)


@pytest.mark.xla_optimized
def test_untrained_preset_logs_notice(capsys):
    lm = kn.from_preset("nanochat_d4", max_sequence_length=64)
    assert "untrained weights" in capsys.readouterr().err
    assert (lm.tokenizer.vocabulary_size(), lm.preprocessor.sequence_length) == (32768, 64)
    assert lm.count_params() == 36_700_242


def test_bfloat16_model_loads_with_every_loader_and_backend(tmp_path):
    lm = build_tiny_lm(dtype="mixed_bfloat16", num_key_value_heads=1)
    lm.recipe = kn.Recipe(matrix_lr=0.03)
    lm.fit(generate_stories(20), verbose=0)
    lm.save_to_preset(tmp_path / "preset")
    lm.save(tmp_path / "model.keras")
    loaded_models = [
        kn.from_preset(tmp_path / "preset"),
        keras_hub.models.CausalLM.from_preset(str(tmp_path / "preset")),
        keras.saving.load_model(tmp_path / "model.keras"),
    ]
    for copy in loaded_models:
        assert_same_weights(lm, copy)
        assert (copy.recipe, copy.tokenizer("A café")) == (lm.recipe, lm.tokenizer("A café"))
    assert [copy.compute_dtype for copy in loaded_models] == ["float32", "float32", "bfloat16"]
    assert_same_weights(lm, keras_hub.models.Backbone.from_preset(str(tmp_path / "preset")))

    script = """
import keras, keras_hub, numpy as np
import keras_nanochat as kn
models = kn.from_preset("preset"), keras_hub.models.CausalLM.from_preset("preset")
restored = keras.saving.load_model("model.keras")
assert all(np.array_equal(a, b) for a, b in zip(restored.get_weights(), models[0].get_weights()))
np.savez("slots", **{v.name: v.numpy() for v in restored.optimizer.variables})
np.save("logits", [lm.predict(["Tom saw a ball."], verbose=0) for lm in models])
"""
    run_script("import keras_nanochat" + script, cwd=tmp_path, KERAS_BACKEND=OTHER_BACKEND)
    for variable in lm.optimizer.variables:
        np.testing.assert_array_equal(
            np.load(tmp_path / "slots.npz")[variable.name], to_numpy(variable)
        )
    for logits in np.load(tmp_path / "logits.npy"):
        np.testing.assert_allclose(logits, loaded_models[0].predict(["Tom saw a ball."]), atol=1e-5)


def test_sharded_preset_and_untrained_keras_file_load(tmp_path, recwarn):
    lm = build_tiny_lm()
    lm.save_to_preset(tmp_path / "preset")
    untrained_lm = build_tiny_lm(trained=False)
    untrained_lm.save_to_preset(tmp_path / "preset", max_shard_size=2e-4)
    assert_same_weights(
        untrained_lm, keras_hub.models.CausalLM.from_preset(str(tmp_path / "preset"))
    )
    assert_same_weights(untrained_lm, kn.from_preset(tmp_path / "preset"))
    lm.save_to_preset(tmp_path / "preset")
    assert_same_weights(lm, kn.from_preset(tmp_path / "preset"))
    assert json.loads((tmp_path / "preset" / "metadata.json").read_text())["tasks"] == ["CausalLM"]
    lm.save(tmp_path / "model.keras")
    assert_same_weights(lm, keras.saving.load_model(tmp_path / "model.keras"))
    assert not [warning for warning in recwarn if "Skipping variable" in str(warning.message)]


def test_format_1_preset_loads():
    lm = kn.from_preset(REFERENCE_DIRECTORY / "preset_v1")
    expected = np.load(REFERENCE_DIRECTORY / "preset_v1" / "logits.npy")
    np.testing.assert_allclose(
        to_numpy(lm(build_inputs(generate_token_ids(1, 12)))), expected, atol=1e-5
    )


def test_from_preset_rejects_corrupt_and_newer_presets(tmp_path):
    build_tiny_lm().save_to_preset(tmp_path)
    os.truncate(tmp_path / "model.weights.h5", 5000)
    with pytest.raises(ValueError, match=r"model.weights.h5 is missing, corrupt"):
        kn.from_preset(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["config"]["format_version"] = 99
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format 99"):
        kn.from_preset(tmp_path)


def test_from_preset_rejects_unknown_presets(tmp_path):
    with pytest.raises(ValueError, match=r"Unknown preset 'nanochat-d12'.*nanochat_d12"):
        kn.from_preset("nanochat-d12")
    with pytest.raises(ValueError, match="contains no model"):
        kn.from_preset(tmp_path)


def test_every_upstream_layout_loads(flat_checkpoint, monkeypatch):
    monkeypatch.setattr(
        resolve.kagglehub, "model_download", {"me/chat/keras/d4": flat_checkpoint}.get
    )
    expected = kn.from_preset(UPSTREAM_CHECKPOINT)
    for preset in (
        RUN_DIRECTORY.parent,
        RUN_DIRECTORY,
        RUN_DIRECTORY / "model_000400.pt",
        flat_checkpoint,
        "kaggle://me/chat/keras/d4",
    ):
        assert_same_weights(expected, kn.from_preset(preset))
    assert kn.NanochatCausalLMPreprocessor.from_preset(flat_checkpoint).sequence_length == 256


def test_step_defaults_to_latest(flat_checkpoint):
    metadata = json.loads((flat_checkpoint / "meta_000400.json").read_text())
    real_metadata = json.loads((REFERENCE_DIRECTORY / "meta_from_base_train.json").read_text())
    metadata["user_config"] = real_metadata["user_config"] | {"matrix_lr": 0.05}
    (flat_checkpoint / "meta_001000.json").write_text(json.dumps(metadata))
    edit_state(flat_checkpoint, lambda state: state["smear_lambda"].fill_(7), step="001000")
    latest = kn.from_preset(flat_checkpoint, logit_soft_cap=20)
    assert float(latest.backbone.entry.smear_lambda) == 7
    assert (latest.recipe.matrix_lr, latest.backbone.logit_soft_cap) == (0.05, 20)
    assert float(kn.from_preset(flat_checkpoint, step=400).backbone.entry.smear_lambda) != 7
    with pytest.raises(ValueError, match=r"no step 5. Its steps are \[400, 1000\]"):
        kn.from_preset(flat_checkpoint, step=5)
    with pytest.raises(ValueError, match="only the checkpoint of step 400"):
        kn.from_preset(flat_checkpoint / "model_000400.pt", step=1000)
    with pytest.raises(ValueError, match=r"step=400 is not in nanochat_demo"):
        kn.from_preset("nanochat_demo", step=400)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "preset", [UPSTREAM_CHECKPOINT, REFERENCE_DIRECTORY / "release_0.3.0" / "transformers"]
)
def test_override_that_removes_weights_loads_the_others(preset, capsys):
    expected = {w.path: to_numpy(w) for w in kn.NanochatBackbone.from_preset(preset).weights}
    backbone = kn.NanochatBackbone.from_preset(
        preset, use_smear=False, num_layers=1, value_gate_channels=0
    )
    assert "trained parameters unused" in capsys.readouterr().err
    assert 0 < len(backbone.weights) < len(expected)
    for weight in backbone.weights:
        np.testing.assert_array_equal(to_numpy(weight), expected[weight.path])


@pytest.mark.parametrize(
    ("dropped_keys", "expected"),
    [
        (("smear", "backout"), (100_000, 1.15, 12, 768, True)),
        (("smear", "backout", "ve_gate", "value_embeds"), (10_000, 1.0, 0, 1024, True)),
    ],
)
def test_intermediate_architecture_versions_are_inferred(flat_checkpoint, dropped_keys, expected):
    edit_state(
        flat_checkpoint,
        lambda s: [s.pop(k) for k in list(s) if any(word in k for word in dropped_keys)],
    )
    metadata = json.loads((flat_checkpoint / "meta_000400.json").read_text())
    metadata["model_config"]["sequence_len"] = 2048
    (flat_checkpoint / "meta_000400.json").write_text(json.dumps(metadata))
    fields = dataclasses.asdict(kn.from_preset(flat_checkpoint).backbone.architecture)
    names = (
        "rope_max_wavelength query_key_scale value_gate_channels short_window use_residual_scalars"
    )
    assert tuple(fields[name] for name in names.split()) == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.update(bigram=state["x0_lambdas"]), r"missing weights: \['bigram'\]"),
        (lambda state: state.pop("x0_lambdas"), r"missing weights: \['x0_lambdas'\]"),
        (lambda state: state.update(x0_lambdas=state["x0_lambdas"][:2]), r"has shape \(2,\)"),
    ],
)
def test_mismatched_weights_are_rejected_by_name(flat_checkpoint, edit, message):
    edit_state(flat_checkpoint, edit)
    with pytest.raises(ValueError, match=message):
        kn.from_preset(flat_checkpoint)


@needs_shared
@pytest.mark.parametrize("fork", ["seqaeon-nanochat", "historical-nanochat"])
def test_extra_metadata_of_forks_is_accepted(flat_checkpoint, fork):
    metadata = json.loads(
        next((SHARED_DATA_DIRECTORY / "upstream" / fork).glob("meta_*.json")).read_text()
    )
    metadata["model_config"] |= json.loads((flat_checkpoint / "meta_000400.json").read_text())[
        "model_config"
    ]
    (flat_checkpoint / "meta_000400.json").write_text(json.dumps(metadata))
    assert_same_weights(kn.from_preset(flat_checkpoint), kn.from_preset(UPSTREAM_CHECKPOINT))


@pytest.mark.one_backend
def test_truncated_or_mismatched_preset_files_are_rejected(tmp_path):
    build_tiny_lm(num_layers=1).save_to_preset(tmp_path / "a")
    build_tiny_lm(hidden_dim=32).save_to_preset(tmp_path / "b")
    for path in (tmp_path / "a").rglob("*.*"):
        original, other = path.read_bytes(), tmp_path / "b" / path.name
        mismatched = (
            [other.read_bytes()] if path.name in ("config.json", "model.weights.h5") else []
        )
        for content in (original[: len(original) // 2], b"{}", b"[]", *mismatched):
            path.write_bytes(content)
            if path.name != "metadata.json":  # `from_preset` does not read it.
                with pytest.raises(ValueError, match=r"corrupt|another kind|does not match"):
                    kn.from_preset(tmp_path / "a")
        path.write_bytes(original)


def test_pickled_code_is_not_executed(flat_checkpoint):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(flat_checkpoint / "ran"),)

    (flat_checkpoint / "tokenizer.pkl").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match="mkdir, which was not executed"):
        kn.from_preset(flat_checkpoint)
    edit_state(flat_checkpoint, lambda state: state.update(extra=Marker()))
    with pytest.raises(ValueError, match="more than tensors"):
        kn.from_preset(flat_checkpoint, preprocessor=None)
    assert not (flat_checkpoint / "ran").exists()


@pytest.mark.one_backend
def test_stored_config_constructs_no_object_and_selects_no_output_path(tmp_path):
    @keras.saving.register_keras_serializable(package="test_presets")
    class UnexpectedObject(keras.Regularizer):
        def __init__(self, name):
            pytest.fail("Loading constructed a class that the preset names.")

    serialized = {"class_name": "UnexpectedObject", "config": {"name": "int32"}}
    serialized["registered_name"] = "test_presets>UnexpectedObject"
    objects = dict.fromkeys(("dtype", "activity_regularizer"), serialized)
    preset = shutil.copytree(REFERENCE_DIRECTORY / "release_0.2.0" / "base", tmp_path / "preset")
    for name, changes in {
        "config.json": objects,
        "tokenizer.json": objects | {"config_file": str(tmp_path / "notes.json")},
    }.items():
        saved = json.loads((preset / name).read_text())
        (preset / name).write_text(json.dumps(saved | {"config": saved["config"] | changes}))
    (tmp_path / "notes.json").write_text("notes")
    kn.from_preset(preset).save_to_preset(tmp_path / "copy")
    assert (tmp_path / "notes.json").read_text() == "notes"
    assert (tmp_path / "copy" / "tokenizer.json").exists()
