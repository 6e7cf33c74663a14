"""A run resumes or is skipped only if it is the same run, and keeps files that it did not write."""

import json
import shutil

import pytest
import stored_formats
from helpers import (
    REFERENCE_DIRECTORY,
    TOY_FLAGS,
    UPSTREAM_CHECKPOINT,
    LossRecorder,
    assert_same_weights,
    build_tiny_lm,
    generate_conversations,
    generate_stories,
    generate_token_ids,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat.run_store import fingerprint

pytestmark = pytest.mark.one_backend
RELEASE_DIRECTORY = REFERENCE_DIRECTORY / "release_0.2.0"
FLAGS = TOY_FLAGS | {"num_iterations": 2, "eval_every": -1}


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def write_file(path, text="the user's own"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("identity")
    write_file(directory / "corpus.txt", "\n".join(generate_stories(200)))
    write_file(directory / "run" / "checkpoints" / "step_00001000" / "weights.bin")
    flags = FLAGS | {"vocab_size": None, "tokenizer": str(UPSTREAM_CHECKPOINT)}
    return directory, flags, kn.pretrain(directory / "corpus.txt", directory / "run", **flags)


def test_run_keeps_a_foreign_step_directory(finished_run):
    path = finished_run[0] / "run" / "checkpoints" / "step_00001000" / "weights.bin"
    assert path.read_text() == "the user's own"


def test_finished_run_accepts_copies_of_its_inputs(finished_run, tmp_path):
    directory, flags, summary = finished_run
    data = shutil.copyfile(directory / "corpus.txt", tmp_path / "renamed.txt")
    again = kn.pretrain(data, directory / "run", **flags | {"tokenizer": str(directory / "run")})
    assert again | {"seconds": 0} == summary | {"seconds": 0}
    assert summary["train_files"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer": "nanochat_demo"}, "tokenizer identity was"),
        ({"tokenizer": None}, "tokenizer identity was"),
        ({"streams": 2}, "streams was 1 and is 2"),
        ({"loss": "sparse_categorical_crossentropy"}, "loss code was None"),
        ({"tokenizer": None, "model": "nanochat_demo", "depth": 3}, "model was None"),
    ],
)
def test_finished_run_rejects_other_inputs(finished_run, change, message):
    directory, flags, _ = finished_run
    with pytest.raises(ValueError, match=message):
        kn.pretrain(directory / "corpus.txt", directory / "run", **flags | change)


def test_finished_run_rejects_edited_text_of_the_same_size(finished_run, tmp_path):
    directory, flags, _ = finished_run
    text = (directory / "corpus.txt").read_text()
    edited = write_file(tmp_path / "corpus.txt", text[:-1] + "!")
    with pytest.raises(ValueError, match="data identity was"):
        kn.pretrain(edited, directory / "run", **flags)


def test_finished_run_of_release_0_2_0_rejects_another_tokenizer(finished_run, tmp_path):
    directory, flags, _ = finished_run
    run = shutil.copytree(directory / "run", tmp_path / "run")
    saved = json.loads((path := run / "model" / "training.json").read_text())
    new_suffixes = (" identity", " code", fingerprint.VERSION_KEY)
    path.write_text(json.dumps({k: v for k, v in saved.items() if not k.endswith(new_suffixes)}))
    flags = flags | {"scale_smear_lr": True}
    assert kn.pretrain(directory / "corpus.txt", run, **flags)["finished"]
    with pytest.raises(ValueError, match="tokenizer was"):
        kn.pretrain(directory / "corpus.txt", run, **flags | {"tokenizer": "nanochat_demo"})


@pytest.mark.parametrize("name", ["run.json", "stream_0.npz", "files/vocabulary.tiktoken"])
@pytest.mark.parametrize("size", [0, 100])
def test_truncated_checkpoint_file_is_named_and_kept(tmp_path, name, size):
    run = shutil.copytree(RELEASE_DIRECTORY / "pretrain_crop", tmp_path / "run")
    path = run / "checkpoints" / "step_00000003" / name
    path.write_bytes(path.read_bytes()[:size].rstrip(b"\n"))
    before = read_files(run / "checkpoints")
    message = rf"(?s)step_00000003 is corrupt: {path.name} is.*Copy the checkpoint again"
    with pytest.raises(ValueError, match=message):
        stored_formats.train_run("pretrain_crop", RELEASE_DIRECTORY, run)
    assert read_files(run / "checkpoints") == before


def test_checkpoint_resumes_only_the_same_model_on_the_same_batches(tmp_path):
    def fit_model(lm, seed=0, **options):
        batches, losses = (generate_token_ids(2, 33, seed + i) for i in range(3)), LossRecorder()
        callbacks = [losses, kn.Checkpoint(tmp_path, **options)]
        lm.fit(batches, steps_per_epoch=3, callbacks=callbacks, verbose=0)
        return len(losses.values)

    lm, other, same = (build_tiny_lm(num_layers=1) for _ in range(3))
    value = to_numpy(weight := other.backbone.token_embedding.embeddings)
    value[0, 0] /= 2
    weight.assign(value)
    assert fit_model(lm, time_limit=0) == 1
    with pytest.raises(ValueError, match="initial model identity was"):
        fit_model(other)
    assert (to_numpy(weight) == value).all()
    with pytest.raises(ValueError, match="data identity was"):
        fit_model(same, seed=1)
    assert fit_model(lm) == 2  # A notebook repeats the call on the partly trained model.
    assert fit_model(same) == 0
    assert_same_weights(lm, same)


@pytest.mark.parametrize("flag", ["out", "scratch"])
def test_earlier_checkpoint_of_another_run_is_kept(tmp_path, flag):
    resumed = shutil.copytree(RELEASE_DIRECTORY / "pretrain_keep", tmp_path / "resumed")
    other = shutil.copytree(RELEASE_DIRECTORY / "pretrain_crop", tmp_path / "other")
    (other / "checkpoints" / "step_00000003").rename(other / "checkpoints" / "step_00000001")
    before = read_files(other)
    flags = {"scratch": other / "checkpoints"} if flag == "scratch" else {"resume_from": resumed}
    out = resumed if flag == "scratch" else other
    with pytest.raises(ValueError, match=r"other.checkpoints has other settings.*packing was"):
        stored_formats.train_run("pretrain_keep", RELEASE_DIRECTORY, out, **flags)
    assert read_files(other) == before


@pytest.mark.verify
def test_finished_run_rejects_another_untrained_model(corpus, tmp_path):
    for name, layer_count in (("first", 1), ("second", 2)):
        build_tiny_lm(trained=False, num_layers=layer_count).save_to_preset(tmp_path / name)
    flags = {"num_iterations": 1, "total_batch_size": 64, "eval_every": -1, "sample_every": -1}
    kn.pretrain(corpus, tmp_path / "run", model=str(tmp_path / "first"), **flags)
    with pytest.raises(ValueError, match="num_layers identity was 1 and is 2"):
        kn.pretrain(corpus, tmp_path / "run", model=str(tmp_path / "second"), **flags)


def test_pretrain_copies_its_optimizer_and_sft_starts_another(corpus, tmp_path, capsys):
    groups = [kn.ParameterGroup("feedforward_output/kernel", "scalar_lr", 0.1)]
    optimizer = kn.MuonAdamW(schedule=kn.Schedule(steps=2), parameter_groups=groups)
    config, flags = optimizer.get_config(), FLAGS | {"optimizer": optimizer}
    assert not kn.pretrain(corpus, tmp_path / "base", **flags, time_limit=0)["finished"]
    assert kn.pretrain(corpus, tmp_path / "base", **flags)["finished"]
    assert optimizer.get_config() == config and not optimizer.built
    with pytest.raises(ValueError, match="optimizer code was"):
        kn.pretrain(corpus, tmp_path / "base", **flags | {"optimizer": kn.MuonAdamW(0.5)})
    flags = {"num_iterations": 1, "eval_every": -1, "sample_every": -1, "total_batch_size": 64}
    assert kn.sft(tmp_path / "base", tmp_path / "sft", generate_conversations(8), **flags)[
        "finished"
    ]
    assert "optimizer starts from its state" not in capsys.readouterr().err
