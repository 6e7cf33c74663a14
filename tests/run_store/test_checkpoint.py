import copy
import functools
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    REFERENCE_DIRECTORY,
    TOY_FLAGS,
    LossRecorder,
    assert_same_weights,
    build_tiny_lm,
    format_flags,
    generate_stories,
    jax_only,
    read_jsonl,
    run_cli,
)

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.config.commands.run import parse_duration
from keras_nanochat.run_store import layout, storage
from keras_nanochat.utils.files import count_file_bytes


class StepActionCallback(kn.UpdateCallback):
    """Calls `action` after training step `step`."""

    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def on_update(self, record, paused):
        if record["step"] == self.step:
            self.action()


def raise_crash():
    raise RuntimeError("crash")


def list_steps(directory):
    return sorted(int(path.name.removeprefix("step_")) for path in directory.glob("step_*"))


def make_signal_sender(signal_number):
    return lambda: os.kill(os.getpid(), signal_number)


def fit_on_corpus(corpus, *callbacks, packing="crop", trained=False, **options):
    lm = build_tiny_lm(trained, num_layers=1)
    lm.compile(**options)
    data = kn.data.pretraining(corpus, lm, batch_size=8, packing=packing)
    lm.fit(data, steps_per_epoch=4, epochs=3, callbacks=list(callbacks), verbose=0)
    return lm


@pytest.fixture(scope="module")
def get_reference(corpus):
    """Returns the model and the losses of an uninterrupted run, by packing."""

    @functools.cache
    def fit_reference(packing):
        losses = LossRecorder()
        return fit_on_corpus(corpus, losses, packing=packing), losses

    return fit_reference


@pytest.mark.parametrize("packing", [pytest.param("keep", marks=pytest.mark.one_backend), "crop"])
def test_resume_is_exact_after_time_limit_signals_and_crash(
    corpus, get_reference, tmp_path, packing
):
    (uninterrupted, expected), losses = get_reference(packing), LossRecorder()
    handler = signal.getsignal(signal.SIGINT)

    def run_invocation(*callbacks, **options):
        return fit_on_corpus(
            corpus, *callbacks, losses, kn.Checkpoint(tmp_path, **options), packing=packing
        )

    run_invocation(time_limit="0s")
    with pytest.raises(KeyboardInterrupt):
        run_invocation(StepActionCallback(2, make_signal_sender(signal.SIGINT)))
    with pytest.raises(SystemExit, match="143"):
        run_invocation(StepActionCallback(5, make_signal_sender(signal.SIGTERM)))
    with pytest.raises(RuntimeError, match="crash"):
        run_invocation(StepActionCallback(10, raise_crash), save_interval=0)
    assert list_steps(tmp_path) == [8, 9]
    assert_same_weights(uninterrupted, run_invocation())
    assert_same_weights(uninterrupted, run_invocation())
    assert losses.values == expected.values
    assert signal.getsignal(signal.SIGINT) is handler


def test_texts_and_other_optimizers_resume_exactly(tmp_path):
    def run_invocation(*callbacks, texts=None):
        lm = build_tiny_lm(num_layers=1)
        lm.compile(keras.optimizers.Adam())
        lm.fit(
            texts or generate_stories(20),
            batch_size=8,
            epochs=2,
            callbacks=list(callbacks),
            verbose=0,
        )
        return lm

    with pytest.raises(RuntimeError):
        run_invocation(StepActionCallback(3, raise_crash), kn.Checkpoint(tmp_path, save_every=2))
    with pytest.raises(ValueError, match="data was"):
        run_invocation(kn.Checkpoint(tmp_path), texts=generate_stories(20)[::-1])
    assert_same_weights(run_invocation(), run_invocation(kn.Checkpoint(tmp_path)))


@pytest.mark.one_backend
def test_full_disk_preserves_previous_checkpoint(corpus, get_reference, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoint = kn.Checkpoint(tmp_path, save_every=2)
    limit_file_size = StepActionCallback(
        3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    )
    try:
        with pytest.raises(OSError, match="earlier checkpoint is intact"):
            fit_on_corpus(
                corpus, StepActionCallback(3, checkpoint.wait), limit_file_size, checkpoint
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list_steps(tmp_path) == [2]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="GB free"):
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        fit_on_corpus(corpus, kn.Checkpoint(tmp_path))
    assert_same_weights(get_reference("crop")[0], fit_on_corpus(corpus, kn.Checkpoint(tmp_path)))


@pytest.mark.one_backend
def test_out_has_the_latest_checkpoint_after_an_error(corpus, tmp_path, monkeypatch, capsys):
    out, scratch, losses = tmp_path / "out", tmp_path / "scratch", LossRecorder()
    with pytest.raises(RuntimeError, match="crash"):
        crash = StepActionCallback(6, raise_crash)
        fit_on_corpus(corpus, losses, crash, kn.Checkpoint(out, scratch=scratch, save_every=2))
    assert (list_steps(out), list_steps(scratch)) == ([4], [2, 4])

    checkpoint_bytes = count_file_bytes(out, "**/*")
    # Drive has uploaded only the small files of the latest checkpoint, and `out` is nearly full.
    (out / "step_00000004").rename(tmp_path / "copy")
    (scratch / "step_00000002").rename(out / "step_00000002")
    assert layout.is_intact(tmp_path / "copy")
    files = filter(Path.is_file, scratch.glob("step_00000004/state/**/d/*"))
    max(files, key=lambda path: path.stat().st_size).write_bytes(b"")
    usage = shutil.disk_usage(tmp_path)
    limited_usage = usage._replace(free=0.75 * checkpoint_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: limited_usage if path == out else usage)
    checkpoint, resumed_losses = kn.Checkpoint(out, scratch=scratch), LossRecorder()
    fit_on_corpus(corpus, resumed_losses, checkpoint)
    assert "step_00000004 has missing or truncated files" in capsys.readouterr().err
    assert resumed_losses.values[:4] == losses.values[2:]
    assert checkpoint.find_latest_checkpoint() == scratch / "step_00000012"


@pytest.mark.one_backend
def test_download_outage_saves_the_last_completed_step(
    corpus, get_reference, tmp_path, monkeypatch
):
    iterate_batches, losses = kn.data.Pretraining.iterate_batches, LossRecorder()

    def iterate_until_outage(*args):
        yield from itertools.islice(iterate_batches(*args), 7)
        raise OSError("Could not fetch a shard")

    checkpoint = kn.Checkpoint(tmp_path / "out", scratch=tmp_path / "scratch")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Could not fetch"):
        patch.setattr(kn.data.Pretraining, "iterate_batches", iterate_until_outage)
        fit_on_corpus(corpus, losses, checkpoint)
    assert list_steps(tmp_path / "out") == [len(losses.values)]
    assert_same_weights(fit_on_corpus(corpus, losses, checkpoint), get_reference("crop")[0])


@jax_only
def test_resume_on_fewer_devices(corpus, tmp_path):
    expected, losses = LossRecorder(), LossRecorder()
    kn.distribute()
    fit_on_corpus(corpus, expected, trained=True)
    with pytest.raises(KeyboardInterrupt):
        fit_on_corpus(
            corpus,
            StepActionCallback(4, make_signal_sender(signal.SIGINT)),
            losses,
            kn.Checkpoint(tmp_path),
            trained=True,
        )
    kn.distribute("data", num_devices=4)
    checkpoint = kn.Checkpoint(tmp_path)
    fit_on_corpus(corpus, losses, checkpoint, trained=True, micro_batch_size=1)
    np.testing.assert_allclose(losses.values, expected.values, rtol=0, atol=1e-5)
    uninterrupted = kn.data.pretraining(corpus, build_tiny_lm(False), batch_size=8, packing="crop")
    next(batch for step, batch in enumerate(uninterrupted, 1) if step == 12)
    np.testing.assert_equal(
        storage.read_dataset_state(checkpoint.find_latest_checkpoint(), [0]),
        uninterrupted.get_state(12),
    )


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.one_backend
def test_pretrain_resumes_rejects_changes_and_never_overwrites(corpus, tmp_path):
    settings = TOY_FLAGS | {"num_iterations": 6, "scratch": tmp_path / "scratch"}
    first, second = tmp_path / "first", tmp_path / "second"
    assert not kn.pretrain(corpus, first, **settings, time_limit="0s")["finished"]
    before = read_file_contents(first)
    for change in ({"matrix_lr": 0.01}, {"depth": 2}, {"seed": 1}, {"packing": "crop"}):
        with pytest.raises(ValueError, match=f"other settings: {next(iter(change))} was"):
            kn.pretrain(corpus, first, **settings | change)
    with pytest.raises(ValueError, match="other settings: data was"):
        kn.pretrain(corpus / "shard_00000.parquet", first, **settings)
    with storage.lock_directory(first), pytest.raises(OSError, match="Another run is using"):
        kn.pretrain(corpus, first, **settings)

    moved = shutil.copytree(corpus, tmp_path / "moved")
    summary = kn.pretrain(moved, second, **settings, resume_from=first, device_batch_size=1)
    assert summary["finished"] and read_file_contents(first) == before
    assert [record["step"] for record in read_jsonl(second / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert not list(second.glob("checkpoints/step_*"))
    assert all(record["step_seconds"] > 0 for record in read_jsonl(second / "metrics.jsonl"))

    before = read_file_contents(second)
    assert kn.pretrain(corpus, second, **settings)["loss"] == summary["loss"]
    with pytest.raises(ValueError, match="num_iterations was 6 and is 7"):
        kn.pretrain(corpus, second, **settings | {"num_iterations": 7})
    assert read_file_contents(second) == before
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        kn.pretrain(corpus, tmp_path / "third", **TOY_FLAGS, resume_from=moved)


def make_stored_run():
    lm = build_tiny_lm(
        False, num_layers=1, hidden_dim=24, vocabulary_multiple=1, value_gate_channels=0
    )
    ids = np.arange(66).reshape(2, 33)
    return lambda *callbacks: lm.fit(ids, epochs=4, callbacks=[*callbacks], verbose=0)


def test_a_stored_checkpoint_of_format_1_still_resumes(tmp_path):
    directory, losses = REFERENCE_DIRECTORY / "checkpoint_v1", LossRecorder()
    make_stored_run()(losses, kn.Checkpoint(tmp_path, resume_from=directory))
    expected = json.loads((directory / "losses.json").read_text())
    np.testing.assert_allclose(losses.values, expected[1:], rtol=0, atol=1e-4)


@pytest.mark.one_backend
def test_parse_duration():
    assert [parse_duration(d) for d in ("8h30m", "15m", "90s", "1.5h", 7)] == [
        30600,
        900,
        90,
        5400,
        7,
    ]
    with pytest.raises(ValueError, match="like 8h30m"):
        parse_duration("soon")


@pytest.mark.verify
def test_resume_is_exact_after_ten_sigkills(corpus, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    settings = TOY_FLAGS | {
        "num_iterations": 120,
        "save_every": 4,
        "packing": "crop",
        "data": corpus,
    }
    run_cli("pretrain", *format_flags(**settings, out=tmp_path / "uninterrupted"))
    run = tmp_path / "killed"
    arguments = ["pretrain", *format_flags(**settings, out=run)]

    def count_logged_steps():
        path = run / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def has_incomplete_checkpoint(after):
        steps = [p for p in run.glob("checkpoints/step_*") if int(p.name[5:]) > after]
        return any(not (path / layout.MARKER_FILE).exists() for path in steps)

    kills_during_save = 0
    for kill_index in range(10):
        target_step = 2 + 11 * kill_index
        process = subprocess.Popen([sys.executable, "-m", "keras_nanochat", *arguments])
        while count_logged_steps() < target_step or (
            kill_index % 2 and not has_incomplete_checkpoint(target_step)
        ):
            assert process.poll() is None
            time.sleep(0.001)
        time.sleep(0.004 * kill_index * (kill_index % 2))
        process.kill()
        process.wait()
        kills_during_save += has_incomplete_checkpoint(0)
    run_cli(*arguments)
    assert kills_during_save >= 2
    assert_same_weights(kn.from_preset(tmp_path / "uninterrupted"), kn.from_preset(run))
    actual, expected = (
        read_jsonl(directory / "metrics.jsonl") for directory in (run, tmp_path / "uninterrupted")
    )
    assert [(r["step"], r["loss"]) for r in actual] == [(r["step"], r["loss"]) for r in expected]


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="JAX's arrays never change")
def test_only_a_save_during_training_copies_the_state():
    variable = keras.Variable(np.zeros(8, "float32"))
    copied, shared = (
        copy.deepcopy(backends.distributed.get_checkpoint_value(variable, c)) for c in (True, False)
    )
    variable.assign(np.ones(8, "float32"))
    assert not copied.any()
    assert shared.all()
