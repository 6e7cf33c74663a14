"""For any combination of options, decoding, reloading and export equal the forward pass."""

import random

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, build_tiny_lm, generate_token_ids
from test_options import compute_cached_logits, compute_logits

import keras_nanochat as kn
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS

BOS_ID, PROMPT_LENGTH = 491, 19
SEED_COUNT, FAST_SEEDS = 24, (0,)
BOOLEAN = (False, True)
CHOICES = {
    "num_layers": (1, 2, 3, 4),
    "num_query_heads": (2, 4),
    "hidden_dim": (24, 40, 48),
    "num_key_value_heads": (0, 1, 2),
    "max_sequence_length": (21, 32, 64),
    "window_pattern": ("L", "S", "SL", "LSS"),
    "short_window": (1, 3, 8, 0),
    "rope_max_wavelength": (50.0, 100_000.0),
    "query_key_scale": (1.0, 1.2),
    "value_gate_channels": (0, 1, 12, 24),
    "value_gate_scale": (2.0, 3.0),
    "value_embedding_interval": (1, 2, 5),
    "use_residual_scalars": BOOLEAN,
    "use_smear": BOOLEAN,
    "use_backout": BOOLEAN,
    "logit_soft_cap": (2.0, 15.0),
    "vocabulary_multiple": (1, 7, 64),
    "mlp_activation": ("relu_squared", "gelu", "swiglu"),
    "mlp_ratio": (0.7, 8 / 3, 4.0),
    "use_norm_scales": BOOLEAN,
    "learnable_rmsnorm": BOOLEAN,
    "norm_epsilon": (2**-23, 1e-2),
    "tie_embeddings": BOOLEAN,
    "use_document_mask": BOOLEAN,
    "document_start_token_id": (None, BOS_ID),
}


def sample_options(seed):
    rng = random.Random(seed)
    options = {name: rng.choice(values) for name, values in CHOICES.items()}
    options["learnable_rmsnorm"] &= not options["use_norm_scales"]
    return options


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(seed, marks=() if seed in FAST_SEEDS else pytest.mark.verify)
        for seed in range(SEED_COUNT)
    ],
)
def case(request):
    """A random model, two prompts with their greedy continuations, and the logits of those."""
    lm = build_tiny_lm(**sample_options(request.param))
    prompts = generate_token_ids(2, PROMPT_LENGTH, request.param)
    prompts[0, [5, 18]] = prompts[1, [0, 12, 13]] = BOS_ID
    new_ids = kn.Engine(lm).generate(prompts.tolist(), 2, temperature=0, stop_token_ids=None)
    ids = np.concatenate([prompts, new_ids], axis=1, dtype="int32")
    return lm, ids, compute_logits(lm, ids)


@pytest.mark.one_backend
def test_choices_cover_every_field():
    assert {*CHOICES, "vocabulary_size"} == set(ARCHITECTURE_FIELDS)


def test_cached_decoding_equals_the_forward_pass(case):
    lm, ids, expected = case
    assert lm.backbone.count_params() == lm.backbone.architecture.parameters
    np.testing.assert_array_equal(
        expected[:, PROMPT_LENGTH - 1 : -1].argmax(-1), ids[:, PROMPT_LENGTH:]
    )
    np.testing.assert_allclose(compute_cached_logits(lm, ids, 3), expected, atol=5e-5)


def test_preset_and_keras_file_reload_the_same_model(case, tmp_path):
    lm = case[0]
    lm.save_to_preset(tmp_path / "preset")
    lm.save(tmp_path / "model.keras")
    for loaded in (
        kn.from_preset(tmp_path / "preset"),
        keras.saving.load_model(tmp_path / "model.keras"),
    ):
        assert loaded.backbone.architecture == lm.backbone.architecture
        assert_same_weights(loaded, lm)


@pytest.mark.one_backend
def test_transformers_export_equals_the_forward_pass(case, tmp_path, monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    lm, ids, expected = case
    lm.export_to_transformers(directory := tmp_path / "exported")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    with torch.no_grad():
        prefill = model(torch.as_tensor(ids[:, :-2]).long(), use_cache=True)
        rest = model(torch.as_tensor(ids[:, -2:]).long(), past_key_values=prefill.past_key_values)
    np.testing.assert_allclose(torch.cat([prefill.logits, rest.logits], 1), expected, atol=1e-4)
    loaded = kn.from_preset(directory)
    np.testing.assert_allclose(compute_logits(loaded, ids), expected, atol=1e-5)
