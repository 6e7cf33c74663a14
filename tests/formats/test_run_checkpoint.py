"""An unfinished run loads as the model of its latest checkpoint."""

import shutil

import keras
import numpy as np
import pytest
import stored_formats
from helpers import (
    REFERENCE_DIRECTORY,
    TOY_FLAGS,
    assert_same_weights,
    build_tiny_lm,
    generate_token_ids,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat.formats import resolve
from keras_nanochat.run_store import storage

RELEASE_DIRECTORY = REFERENCE_DIRECTORY / "release_0.2.0"


@pytest.mark.parametrize("name", stored_formats.RUN_NAMES["0.2.0"])
def test_interrupted_run_of_release_0_2_0_loads(name, capsys):
    lm = kn.from_preset(RELEASE_DIRECTORY / name)
    assert "Loading step 3 of 6" in capsys.readouterr().err
    assert lm.is_chat_model == (name in ("sft", "rl"))
    assert lm.tokenizer.vocabulary_size() == 300
    assert lm.recipe.matrix_lr == (0.02 if lm.is_chat_model else 0.2)
    expected = kn.from_preset(RELEASE_DIRECTORY / name, load_weights=False)
    expected.optimizer.build(expected.trainable_variables)
    storage.restore_variables(RELEASE_DIRECTORY / name / "checkpoints/step_00000003", expected)
    assert_same_weights(lm, expected)


@pytest.mark.one_backend
def test_run_with_a_built_in_name_is_not_mistaken_for_that_preset(tmp_path, monkeypatch):
    shutil.copytree(RELEASE_DIRECTORY / "sft", tmp_path / "nanochat_d4")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="both a built-in preset and a directory"):
        kn.from_preset("nanochat_d4")
    assert resolve.resolve_preset("./nanochat_d4").step == 3


@pytest.mark.one_backend
@pytest.mark.parametrize("is_quantized", [False, pytest.param(True, marks=pytest.mark.verify)])
def test_lora_checkpoint_loads_with_merged_adapters(tmp_path, is_quantized):
    lm, ids = build_tiny_lm(num_layers=1), generate_token_ids(2, 33)
    original = {weight.path: to_numpy(weight) for weight in lm.backbone.weights}
    if is_quantized:
        lm.quantize("int8")
    lm.backbone.enable_lora(2)
    lm.compile()
    lm.fit(ids, epochs=2, callbacks=[kn.Checkpoint(tmp_path)], verbose=0)
    for path, layer in lm.backbone.get_lora_layers().items():
        update = to_numpy(layer.lora_kernel_a) @ to_numpy(layer.lora_kernel_b)
        assert update.any()
        original[f"{path}/kernel"] += update
    for weight in kn.from_preset(tmp_path).backbone.weights:
        # int8 rounds to half of 1/127 of the largest value.
        tolerance = np.abs(original[weight.path]).max() / 250 if is_quantized else 1e-6
        np.testing.assert_allclose(to_numpy(weight), original[weight.path], atol=tolerance)


@pytest.mark.one_backend
@pytest.mark.verify
def test_killed_run_loads_from_its_own_scratch_directory_only(corpus, tmp_path):
    run, scratch = tmp_path / "run", tmp_path / "scratch"
    kn.pretrain(corpus, run, **TOY_FLAGS, num_iterations=2, scratch=scratch)
    expected = kn.from_preset(run)
    shutil.rmtree(run / "model")
    assert_same_weights(kn.from_preset(run), expected)
    with pytest.raises(ValueError, match="only the checkpoint of step 2"):
        kn.from_preset(run, step=1)
    (scratch / "step_00000002" / "files" / "metrics.jsonl").write_text("another run\n")
    with pytest.raises(ValueError, match="has not saved a checkpoint yet"):
        kn.from_preset(run)


@pytest.mark.one_backend
@pytest.mark.parametrize("pattern", ["run.json", "files/vocabulary.tiktoken", "state/*/d/*"])
def test_truncated_checkpoint_is_named(tmp_path, pattern):
    run = shutil.copytree(RELEASE_DIRECTORY / "sft", tmp_path / "run")
    for path in (run / "checkpoints" / "step_00000003").glob(pattern):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(
        ValueError, match=r"(?s)step_00000003 is corrupt.*Copy the checkpoint again"
    ):
        kn.from_preset(run)


@keras.saving.register_keras_serializable(package="test_run_checkpoint")
class TaggedBackbone(kn.NanochatBackbone):
    def __init__(self, *args, tag="default", **kwargs):
        super().__init__(*args, **kwargs)
        self.tag = tag

    def get_config(self):
        return super().get_config() | {"tag": self.tag}


@pytest.mark.one_backend
@pytest.mark.verify
def test_checkpoint_keeps_a_subclass_and_its_arguments(tmp_path):
    def fit_model(tag):
        lm = kn.NanochatCausalLM(TaggedBackbone(500, 1, 1, 24, max_sequence_length=32, tag=tag))
        lm.fit(generate_token_ids(2, 33), callbacks=[kn.Checkpoint(tmp_path)], verbose=0)

    fit_model("first")
    assert kn.from_preset(tmp_path, preprocessor=None).backbone.tag == "first"
    with pytest.raises(ValueError, match="backbone arguments identity was"):
        fit_model("second")
