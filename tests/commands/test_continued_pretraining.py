"""`pretrain --model`."""

import pytest
from helpers import (
    REFERENCE_DIRECTORY,
    UPSTREAM_CHECKPOINT,
    generate_stories,
    read_jsonl,
    write_jsonl,
)

import keras_nanochat as kn
from keras_nanochat.commands import pretrain
from keras_nanochat.config.commands.pretrain import PretrainSettings
from keras_nanochat.data.discovery.corpus import find_corpus_splits, load_split

pytestmark = pytest.mark.one_backend
PRESET = REFERENCE_DIRECTORY / "release_0.2.0" / "base"


@pytest.mark.verify
def test_preset_continues_for_one_epoch_from_its_own_loss(corpus, tmp_path):
    flags = {"model": PRESET, "sample_every": -1, "dtype": "float32", "total_batch_size": 2048}
    summary = kn.pretrain(corpus, tmp_path, **flags)
    original, continued = kn.from_preset(PRESET), kn.from_preset(tmp_path)
    expected = kn.bits_per_byte(original, kn.data.validation(corpus, original))
    assert summary["initial_val_bpb"] == pytest.approx(expected, abs=1e-4)
    assert summary["val_bpb"] < summary["initial_val_bpb"]
    assert continued.backbone.architecture == original.backbone.architecture
    assert continued.tokenizer.get_vocabulary() == original.tokenizer.get_vocabulary()
    records = read_jsonl(tmp_path / "metrics.jsonl")
    assert records[-2]["epoch"] == 1 or records[-3]["epoch"] == 1
    peak_rate = 0.3 * original.recipe.matrix_lr * (2048 / 2**19) ** 0.5
    assert max(record["learning_rate"] for record in records) == pytest.approx(peak_rate)
    assert kn.pretrain(corpus, tmp_path, **flags)["loss"] == summary["loss"]
    with pytest.raises(ValueError, match="model was"):
        kn.pretrain(corpus, tmp_path, **flags | {"model": UPSTREAM_CHECKPOINT})


@pytest.mark.parametrize("names", ["ab", "ba", "aa"])
def test_default_length_is_one_epoch_of_a_corpus_in_two_languages(tmp_path, names):
    texts = generate_stories(300), ["的一是不了人我在有" * (1 + index % 9) for index in range(300)]
    for name in names:
        parts = (part for part, part_name in zip(texts, names, strict=True) if part_name == name)
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text} for part in parts for text in part])
    chunks = load_split(find_corpus_splits(tmp_path), "train")
    settings = PretrainSettings(data="", out="", model=PRESET, total_batch_size=64)
    lm = pretrain.load_model(settings, {})
    documents = (text for chunk in chunks for text in chunk.read_documents())
    token_count = sum(1 + len(lm.tokenizer.encode(text)) for text in documents)
    steps = pretrain.plan_training(lm, settings, chunks, {})[1].steps
    assert 64 * steps == pytest.approx(token_count, rel=0.05)


def test_flags_apply_even_if_they_equal_their_defaults():
    flags = {"max_seq_len": 2048, "total_batch_size": 2048, "weight_decay": 0.28}
    settings = PretrainSettings(data="", out="", model=PRESET, num_iterations=1, **flags)
    lm = pretrain.load_model(settings, {})
    assert lm.backbone.max_sequence_length == 2048
    saved = {"batch_size": 1, "updates": 1}
    assert pretrain.plan_training(lm, settings, [], saved)[1].weight_decay > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": PRESET, "depth": 7}, "depth=7 conflicts with model="),
        ({"model": PRESET, "depth": 20}, "depth=20 conflicts with model="),
        ({"model": PRESET, "tokenizer": "nanochat_demo"}, "has its own tokenizer"),
        ({"init_lr_frac": 0.1}, "need `model`"),
        ({"finish_in": "soon"}, "not a duration"),
    ],
)
def test_conflicting_flags_are_rejected(corpus, tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        kn.pretrain(corpus, tmp_path, **flags)
    assert not list(tmp_path.iterdir())
