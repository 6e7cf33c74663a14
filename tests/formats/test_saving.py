import json
import os
import resource
import shutil

import h5py
import keras
import pytest
from helpers import REFERENCE_DIRECTORY, UPSTREAM_CHECKPOINT, assert_same_weights, build_tiny_lm

import keras_nanochat as kn
from keras_nanochat.backends import keras_compat

pytestmark = pytest.mark.one_backend
SHARD_SIZE = 2e-4
WRITERS = {
    "model preset": lambda lm, out: lm.save_to_preset(out),
    "sharded preset": lambda lm, out: lm.save_to_preset(out, SHARD_SIZE),
    "backbone preset": lambda lm, out: lm.backbone.save_to_preset(out),
    "preprocessor preset": lambda lm, out: lm.preprocessor.save_to_preset(out),
    "tokenizer preset": lambda lm, out: lm.tokenizer.save_to_preset(out),
    "keras file": lambda lm, out: lm.save(out / "a.keras"),
    "unzipped": lambda lm, out: lm.save(out, zipped=False),
    "weights": lambda lm, out: lm.backbone.save_weights(out / "a.weights.h5"),
    "shards": lambda lm, out: lm.save_weights(out / "a.weights.json", max_shard_size=SHARD_SIZE),
    "transformers": lambda lm, out: kn.export(lm, out, "transformers"),
    "adapters": lambda lm, out: lm.backbone.save_lora_weights(out / "a.lora.h5"),
}


@pytest.fixture(scope="module")
def lm():
    lm = build_tiny_lm(num_layers=1)
    lm.backbone.enable_lora(2)
    return lm


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_failed_write_changes_nothing(write, directory, max_file_size):
    """The kernel rejects a write past `max_file_size`, as it does on a full disk."""
    expected, limits = read_files(directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
        try:
            write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(directory) == expected


@pytest.mark.parametrize("name", WRITERS)
def test_writer_replaces_only_its_own_files_and_changes_none_on_a_full_disk(lm, tmp_path, name):
    def write_files():
        WRITERS[name](lm, tmp_path)

    write_files()
    write_files()
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    max_size = max(path.stat().st_size for path in paths)
    for max_file_size in (max_size // 2, max_size - 8):
        assert_failed_write_changes_nothing(write_files, tmp_path, max_file_size)
    for path in paths:
        path.write_text('{"model_type": "gpt2"}')
    expected = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="did not write"):
        write_files()
    assert read_files(tmp_path) == expected


def test_keras_file_larger_than_memory_loads_and_is_kept_on_a_full_disk(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(keras_compat, "is_memory_sufficient", lambda model: False)
    lm.save(tmp_path / "a.keras")
    assert_failed_write_changes_nothing(lambda: lm.save(tmp_path / "a.keras"), tmp_path, 50_000)
    copy = keras.saving.load_model(tmp_path / "a.keras")
    assert copy.tokenizer.encode("A café") == lm.tokenizer.encode("A café")
    assert_same_weights(copy.backbone.exit, lm.backbone.exit)


def test_upstream_export_changes_no_file_on_a_full_disk(tmp_path):
    pytest.importorskip("torch")
    lm = kn.from_preset(UPSTREAM_CHECKPOINT)
    assert_failed_write_changes_nothing(lambda: kn.export(lm, tmp_path), tmp_path, 50_000)


def test_preset_keeps_unrelated_files_and_deletes_its_stale_shards(lm, tmp_path):
    names = ("model_20260101.weights.h5", "model_00099.weights.h5", "README.md", "assets/logo.svg")
    (tmp_path / "assets").mkdir()
    for name in names:
        (tmp_path / name).write_text(name)
    lm.save_to_preset(tmp_path, SHARD_SIZE)
    assert (tmp_path / "model_00001.weights.h5").exists()
    lm.save_to_preset(tmp_path)
    assert {path.name for path in tmp_path.glob("model*")} == {"model.weights.h5", *names[:2]}
    assert all((tmp_path / name).read_text() == name for name in names)


@pytest.mark.parametrize("name", ["tokenizer.json", "metadata.json", "model.weights.json"])
def test_one_file_of_another_program_prevents_the_whole_save(lm, tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"version": "1.0"}))
    with pytest.raises(FileExistsError, match=name):
        lm.save_to_preset(tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_files_of_release_0_2_0_are_replaced(lm, tmp_path):
    release = REFERENCE_DIRECTORY / "release_0.2.0"
    lm.save_to_preset(shutil.copytree(release / "base", tmp_path / "base"))
    assert kn.NanochatBackbone.from_preset(tmp_path / "base").vocabulary_size == 500
    lm.save(shutil.copy(release / "model.keras", tmp_path))
    lm.backbone.save_lora_weights(shutil.copy(release / "adapters.lora.h5", tmp_path))
    for name in ("model.keras", "adapters.lora.h5"):
        assert (tmp_path / name).read_bytes() != (release / name).read_bytes()


def test_weights_of_another_model_need_overwrite_true(lm, tmp_path):
    other = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    other.save_weights(path := tmp_path / "a.weights.h5")
    with pytest.raises(FileExistsError):
        lm.save_weights(path)
    lm.save_weights(path, overwrite=True)
    with h5py.File(path) as file:
        assert "nanochat_backbone" in file["layers"]


def test_invalid_paths_are_rejected(lm, tmp_path):
    with pytest.raises(ValueError, match="not a local path"):
        lm.save_to_preset("gs://bucket/model")
    with pytest.raises(ValueError, match=r"must end in `.keras`"):
        lm.save(tmp_path / "model.h5")
    with pytest.raises(ValueError, match=r"must end in `.weights.h5`"):
        lm.save_weights(tmp_path / "model.h5")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("answer", ["y", "n"])
def test_overwrite_false_asks_before_replacing(lm, tmp_path, monkeypatch, answer):
    (path := tmp_path / "a.weights.h5").write_text("notes")
    monkeypatch.setattr("builtins.input", lambda prompt: answer)
    lm.save_weights(path, overwrite=False)
    assert (path.read_bytes() == b"notes") == (answer == "n")
