import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    TOY_FLAGS,
    assert_greedy,
    assert_same_weights,
    build_inputs,
    build_tiny_lm,
    generate_token_ids,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat.utils import imports

LAYERS_PATH = Path(__file__).with_name("custom_layers.py")
custom_layers = imports.import_file(LAYERS_PATH)
SIZES = 500, 2, 2, 48


def define_backbone(**decoder_members):
    decoder_cls = type("Decoder", (kn.NanochatDecoder,), decoder_members)
    return type("Backbone", (kn.NanochatBackbone,), {"decoder_cls": decoder_cls})


@pytest.mark.verify
def test_subclass_trains_resumes_loads_and_decodes(corpus, tmp_path, monkeypatch):
    flags = TOY_FLAGS | {"depth": 2, "num_iterations": 6, "warmup_steps": 0, "dtype": "float32"}
    flags["backbone"] = custom_layers.CustomBackbone
    summary = kn.pretrain(corpus, tmp_path / "complete", **flags)
    assert not kn.pretrain(corpus, tmp_path / "resumed", **flags, time_limit="0s")["finished"]
    assert type(kn.from_preset(tmp_path / "resumed").backbone) is custom_layers.CustomBackbone
    kn.pretrain(
        corpus, tmp_path / "resumed", **flags | {"backbone": f"{LAYERS_PATH}:CustomBackbone"}
    )
    lm = kn.from_preset(tmp_path / "resumed")
    assert type(lm.backbone) is custom_layers.CustomBackbone
    assert summary["parameters"] == lm.count_params()
    assert_same_weights(lm, kn.from_preset(tmp_path / "complete"))
    assert (to_numpy(lm.backbone.exit.final_norm) != 1).all()
    prompt = list(range(10))
    (tokens,) = kn.Engine(lm).generate([prompt], 8, temperature=0, stop_token_ids=None)
    logits = lm.predict(build_inputs([prompt + tokens]), verbose=0)
    assert logits[0, 9:-1].argmax(-1).tolist() == tokens
    cached = lm.call_with_cache(np.array([prompt]), lm.allocate_cache(1, 10), 0)[0]
    np.testing.assert_allclose(to_numpy(cached), logits[:, :10], atol=1e-5)
    with pytest.raises(ValueError, match="backbone was 'CustomBackbone' and is None"):
        kn.pretrain(corpus, tmp_path / "complete", **flags | {"backbone": None})
    with pytest.raises(ValueError, match="architecture flags"):
        kn.pretrain(corpus, tmp_path / "complete", **flags, tie_embeddings=True)
    monkeypatch.setattr(custom_layers, "NORM_GAIN", 0.7)
    with pytest.raises(ValueError, match="backbone code"):
        kn.pretrain(corpus, tmp_path / "complete", **flags)


def compute_token_losses(targets, logits):
    return keras.losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)


@pytest.mark.verify
def test_int8_subclass_with_options_trains_adapters_in_float16_and_reloads(tmp_path):
    options = {"tie_embeddings": True, "use_document_mask": True, "max_sequence_length": 32}
    lm, rng = (
        kn.NanochatCausalLM(custom_layers.CustomBackbone(*SIZES, **options)),
        np.random.default_rng(0),
    )
    for weight in lm.weights:
        weight.assign(to_numpy(weight) + rng.normal(0, 0.2, weight.shape))
    ids = generate_token_ids(2, 25)
    ids[0, [5, 18]] = lm.backbone.architecture.bos_token_id
    lm.quantize("int8")
    lm.backbone.enable_lora(2, ["up", "value"])
    initial_loss = lm.evaluate(ids, verbose=0)
    lm.compile(keras.optimizers.Adam(0.01), compute_token_losses, precision="float16")
    history = lm.fit(ids, epochs=4, callbacks=[kn.Checkpoint(tmp_path / "run")], verbose=0).history
    assert history["loss"][0] == pytest.approx(initial_loss, abs=0.01)
    assert (loss := lm.evaluate(ids, verbose=0)) < initial_loss - 0.1
    lm.save_to_preset(tmp_path / "preset")
    # A checkpoint loads in float32, so its activations are not rounded to int8.
    for name, tolerance in (("preset", 1e-5), ("run", 0.01)):
        loaded = kn.from_preset(tmp_path / name, preprocessor=None)
        assert loaded.evaluate(ids, verbose=0) == pytest.approx(loss, abs=tolerance)


@pytest.mark.one_backend
def test_sizes_are_counted_from_the_weights():
    backbone, default = custom_layers.CustomBackbone(*SIZES), kn.Architecture(*SIZES)
    added_kernels = 2 * (48 * 48 - 2 * 48 * 2 * 48)  # the output gates, and MLPs of half the size
    architecture = backbone.architecture
    assert architecture.parameters == backbone.count_params()
    assert architecture.scaling_parameters == default.scaling_parameters + added_kernels
    assert architecture.flops_per_token == default.flops_per_token + 6 * added_kernels
    assert backbone.is_untrained() and backbone.supports_kv_cache


@pytest.mark.one_backend
def test_preset_keeps_arguments_and_never_imports_its_module(tmp_path, monkeypatch):
    class ScaledBackbone(custom_layers.CustomBackbone):
        def __init__(self, *args, scale=1, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = scale

        def get_config(self):
            return super().get_config() | {"scale": self.scale}

    backbone = ScaledBackbone(*SIZES, scale=3)
    backbone.save_to_preset(tmp_path)
    loaded = kn.NanochatBackbone.from_preset(tmp_path)
    assert (type(loaded), loaded.scale) == (ScaledBackbone, 3)
    assert_same_weights(loaded, backbone)
    (tmp_path / "preset_module.py").write_text("class Other: pass")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"module": "preset_module", "class_name": "Other", "registered_name": "Other"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="custom subclass, 'Other', which this process has not"):
        kn.NanochatBackbone.from_preset(tmp_path)
    assert "preset_module" not in sys.modules


@pytest.mark.one_backend
def test_subclass_starts_from_a_default_preset(tmp_path):
    backbone = build_tiny_lm().backbone
    backbone.save_to_preset(tmp_path)
    loaded = define_backbone(attention_cls=custom_layers.GatedAttention).from_preset(tmp_path)
    weights = {weight.path: to_numpy(weight) for weight in loaded.weights}
    assert len(weights) == len(backbone.weights) + 2
    assert all(np.array_equal(weights[x.path], to_numpy(x)) for x in backbone.weights)
    with pytest.raises(ValueError, match=r"feedforward_input/kernel .* has no match"):
        custom_layers.CustomBackbone.from_preset(tmp_path)


def build_biased_dense(self):
    self.up = keras.layers.Dense(8, name="up")
    self.up.build((None, 48))


def build_dense_layers_with_one_name(self):
    self.feedforward_input = self.add_dense("projection", 48, 48, "glorot_uniform")
    self.feedforward_output = self.add_dense("projection", 48, 48, "zeros")


def create_unbuilt_norm(self, name):
    self.norm = keras.layers.LayerNormalization(name=name)


def add_small_sequence_mean(self, inputs, linear):
    """The output projection starts at zero, and so hides the leak in a new model."""
    inputs = inputs + 0.01 * keras.ops.mean(inputs, axis=1, keepdims=True)
    return kn.NanochatDecoder.apply_mlp(self, inputs, linear)


def shift_tokens(self, inputs, linear):
    previous = keras.ops.pad(inputs, [(0, 0), (1, 0), (0, 0)])[:, :-1]
    return kn.NanochatDecoder.apply_mlp(self, inputs + previous, linear)


class AttentionWithoutCache(kn.NanochatAttention):
    def call(self, inputs, rotary, value_embedding, attend, linear):
        return keras.ops.cumsum(inputs, axis=1)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"build_mlp": build_biased_dense}, "has a bias or an activation"),
        ({"build_mlp": build_dense_layers_with_one_name}, "2 weights have the path .*/projection"),
        ({"build_norm": create_unbuilt_norm}, "is not built"),
        ({"apply_mlp": lambda self, x, _: self.feedforward_input(x)}, r"Use `linear\(dense, x\)`"),
        ({"apply_mlp": lambda self, x, _: keras.ops.roll(x, -1, 1)}, "reads future tokens"),
        ({"apply_mlp": add_small_sequence_mean}, "reads future tokens"),
    ],
)
def test_layers_that_would_give_wrong_results_are_rejected(members, message):
    with pytest.raises(ValueError, match=message):
        define_backbone(**members)(500, 1, 2, 48)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"apply_mlp": shift_tokens}, "differs from its forward pass"),
        ({"attention_cls": AttentionWithoutCache}, "called `attend` 0 times"),
    ],
)
def test_mixing_outside_attend_disables_the_kv_cache(members, message, capsys):
    backbone, log = define_backbone(**members)(500, 1, 2, 48), capsys.readouterr().err
    assert not backbone.supports_kv_cache and message in log and "decodes without the cache" in log
    if "apply_mlp" in members:
        rng = np.random.default_rng(0)
        backbone.set_weights([rng.normal(0, 0.3, x.shape) for x in backbone.weights])
        lm = kn.NanochatCausalLM(backbone)
        (tokens,) = kn.Engine(lm).generate([[1, 2, 3]], 8, temperature=0, stop_token_ids=None)
        assert_greedy(lm, [1, 2, 3], tokens)


@pytest.mark.one_backend
def test_further_dense_in_the_exit_layer_is_rejected():
    class Exit(kn.NanochatExit):
        def build_norm(self, name):
            self.projection = self.add_dense("projection", 48, 48, "glorot_uniform")

    with pytest.raises(ValueError, match="exit/projection is a Dense in the exit layer"):
        type("Backbone", (kn.NanochatBackbone,), {"exit_cls": Exit})(500, 1, 2, 48)


@pytest.mark.one_backend
def test_int8_and_lora_apply_to_a_custom_dense_named_gate():
    def build_mlp(self):
        self.feedforward_input = self.add_dense("gate", 48, 48, "glorot_uniform")
        self.feedforward_output = self.add_dense("down", 48, 48, "glorot_uniform")

    backbone = define_backbone(build_mlp=build_mlp)(500, 1, 2, 48)
    backbone.quantize("int8")
    backbone.enable_lora(2, ["gate"])
    assert "transformer_layer_0/gate" in backbone.get_lora_layers()
    float_paths = backbone.get_layers_by_path().keys() - backbone.get_int8_paths()
    assert float_paths == {"entry/smear_gate", "transformer_layer_0/attention/gate"}


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (str(LAYERS_PATH), "must be FILE.py:CLASS"),
        (f"{LAYERS_PATH}:CustomDecoder", "defines no subclass of NanochatBackbone"),
        ("missing.py:Backbone", "is not a Python file"),
    ],
)
def test_invalid_class_reference_is_explained(reference, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        imports.import_class(reference, kn.NanochatBackbone)
