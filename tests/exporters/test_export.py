import os

import numpy as np
import pytest
from helpers import (
    REFERENCE_DIRECTORY,
    UPSTREAM_CHECKPOINT,
    build_inputs,
    build_tiny_lm,
    generate_token_ids,
    run_python,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat.cli.main import main

UPSTREAM_CHECKOUT = os.environ.get("NANOCHAT_CHECKOUT")


def build_lora_lm():
    lm = kn.from_preset(UPSTREAM_CHECKPOINT, is_chat_model=True)
    lm.backbone.enable_lora(2)
    for weight in lm.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    return lm


def test_upstream_checkpoint_round_trips(tmp_path):
    torch = pytest.importorskip("torch")
    main(["export", str(UPSTREAM_CHECKPOINT), "--out", str(tmp_path)])
    actual = torch.load(tmp_path / "base_checkpoints/d4/model_000000.pt")
    expected = torch.load(UPSTREAM_CHECKPOINT / "base_checkpoints/d4/model_000400.pt")
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[key], expected[key].float()) for key in expected)
    with pytest.raises(FileExistsError, match="already exists"):
        kn.export(UPSTREAM_CHECKPOINT, tmp_path)
    lm, batch = build_lora_lm(), build_inputs(generate_token_ids(1, 9))
    reloaded = kn.from_preset(kn.export(lm, tmp_path)["checkpoint"])
    assert reloaded.is_chat_model and reloaded.tokenizer.encode("a cat") == lm.tokenizer.encode(
        "a cat"
    )
    np.testing.assert_allclose(to_numpy(reloaded(batch)), to_numpy(lm(batch)), atol=1e-4)


def test_export_rejects_unsupported_architecture(tmp_path):
    with pytest.raises(ValueError, match="use_smear is False and not True"):
        kn.export(REFERENCE_DIRECTORY / "2026-01", tmp_path)
    with pytest.raises(ValueError, match=r"windows is \[8, 32\]"):
        kn.export(build_tiny_lm(), tmp_path)
    with pytest.raises(ValueError, match="mlp_activation is gelu and not relu_squared"):
        kn.export(kn.from_preset(UPSTREAM_CHECKPOINT, mlp_activation="gelu"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_export_rejects_cache_with_another_tokenizer(tmp_path):
    pytest.importorskip("torch")
    kn.export(UPSTREAM_CHECKPOINT, tmp_path)
    lm = kn.from_preset(UPSTREAM_CHECKPOINT, is_chat_model=True)
    lm.tokenizer.set_vocabulary(lm.tokenizer.get_ordinary_tokens()[::-1])
    with pytest.raises(FileExistsError, match="another tokenizer"):
        kn.export(lm, tmp_path)


@pytest.mark.verify
@pytest.mark.skipif(not UPSTREAM_CHECKOUT, reason="NANOCHAT_CHECKOUT is not set")
def test_upstream_loader_computes_same_logits(tmp_path):
    lm, ids = build_lora_lm(), generate_token_ids(2, 200)
    kn.export(lm, tmp_path)
    script = f"""
import numpy, torch
from nanochat.checkpoint_manager import load_model
from nanochat.tokenizer import get_token_bytes
model, tokenizer, _ = load_model("sft", torch.device("cpu"), phase="eval")
assert tokenizer.encode("a café") == {lm.tokenizer.encode("a café")}
assert get_token_bytes().tolist() == {lm.tokenizer.get_token_byte_counts().tolist()}
numpy.save("logits.npy", model(torch.tensor({ids.tolist()})).detach())
"""
    run_python(
        "-c", script, cwd=tmp_path, PYTHONPATH=UPSTREAM_CHECKOUT, NANOCHAT_BASE_DIR=str(tmp_path)
    )
    expected = to_numpy(lm(build_inputs(ids)))
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, rtol=0, atol=1e-4)
