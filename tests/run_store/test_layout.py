"""Recognizing, copying and deleting the files of a run, without a model."""

import json
import os
import shutil
import time

import pytest
from helpers import REFERENCE_DIRECTORY

from keras_nanochat.config.commands.pretrain import PretrainSettings
from keras_nanochat.run_store import layout, storage
from keras_nanochat.run_store.directory import open_run

pytestmark = pytest.mark.one_backend
STORED_RUN = REFERENCE_DIRECTORY / "release_0.2.0" / "sft"


def read_files(directory):
    paths = filter(os.path.isfile, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_file(path, text="the user's own"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_checkpoint(directory, step, age_seconds=0):
    checkpoint = directory / f"step_{step:08d}"
    write_file(checkpoint / "state" / "array", "12345")
    write_file(checkpoint / "files" / "log")
    marker = {"format_version": 1, "step": step, "settings": {"updates": 9}}
    path = write_file(checkpoint / "run.json", json.dumps(marker | {"sizes": {"state/array": 5}}))
    os.utime(path, (time.time() - age_seconds,) * 2)
    return checkpoint


@pytest.mark.parametrize("name", [*layout.RUN_ENTRIES[:-2], "model/a.bin", "model.partial/a.bin"])
def test_users_file_in_out_is_rejected_and_kept(tmp_path, name):
    write_file(tmp_path / name, '{"versions": {"other": "1"}}')
    before, message = read_files(tmp_path), f"holds {name.split('/')[0]}, which this run did not"
    settings = PretrainSettings(data="", out=tmp_path)
    with pytest.raises(FileExistsError, match=message), open_run(settings, tmp_path):
        pass
    assert read_files(tmp_path) == before and not layout.is_run_directory(tmp_path)


@pytest.mark.parametrize("name", ["", "model", "checkpoints", "checkpoints/step_00000003"])
def test_run_directory_is_found_from_its_parts(name):
    assert layout.find_run_directory(STORED_RUN / name) == STORED_RUN
    assert layout.find_run_directory(STORED_RUN.parent / name) is None


def test_pruning_deletes_only_entries_that_a_save_wrote(tmp_path):
    shutil.copytree(STORED_RUN / "checkpoints", tmp_path, dirs_exist_ok=True)
    write_file(tmp_path / "step_00000001" / "files" / "metrics.jsonl")  # a killed save
    write_file(tmp_path / "step_00000001" / "state.orbax-checkpoint-tmp" / "data")
    kept_names = {
        "step_00000003/notes.txt",
        "step_00001000/state/another_librarys_array",
        "step_00002000/run.json",
        "step_00003000",
    }
    for name in kept_names:
        write_file(tmp_path / name, "{}")
    (tmp_path / "step_00000003" / "files" / "link").symlink_to(tmp_path / "step_00003000")
    assert layout.find_latest_checkpoint([tmp_path]).name == "step_00000003"
    storage.prune_checkpoints(tmp_path, keep=None)
    assert read_files(tmp_path) == dict.fromkeys(kept_names, b"{}")
    storage.check_step_directories(tmp_path, range(4, 1000))
    with pytest.raises(FileExistsError, match="step_00001000 is not a checkpoint"):
        storage.check_step_directories(tmp_path, range(4, 1001))


def test_pruned_files_take_no_space_in_a_trash(tmp_path):
    (trash_path := tmp_path / "trash").hardlink_to(write_checkpoint(tmp_path, 1) / "state/array")
    storage.prune_checkpoints(tmp_path, keep=None)
    assert trash_path.stat().st_size == 0


@pytest.mark.parametrize("name", ["state/array", "run.json"])
def test_latest_intact_checkpoint_is_preferred(tmp_path, name):
    previous, latest = write_checkpoint(tmp_path, 1), write_checkpoint(tmp_path, 2)
    assert layout.find_latest_checkpoint([tmp_path]) == latest
    write_file(latest / name, "")
    assert layout.find_latest_checkpoint([tmp_path]) == previous
    (previous / "state/array").unlink()
    with pytest.raises(ValueError, match=f"step_00000002 is corrupt: {name}"):
        layout.check_file_sizes(layout.find_latest_checkpoint([tmp_path]))


def test_drive_keeps_a_checkpoint_until_its_successor_is_uploaded(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "DRIVE_DIRECTORIES", [tmp_path.resolve()])
    directory, ages = tmp_path / "checkpoints", {1: 1800, 2: 900, 3: 60, 4: 0}
    checkpoints = [write_checkpoint(directory, step, age) for step, age in ages.items()]
    model_marker = write_file(tmp_path / "model" / "training.json")
    for keep in (checkpoints[-1], None):
        storage.prune_checkpoints(directory, keep)
        assert sorted(directory.iterdir()) == checkpoints[1:]
    os.utime(model_marker, (0, 0))
    storage.prune_checkpoints(directory, keep=None)
    assert not list(directory.iterdir())


def test_copy_is_writable_and_replaces_nothing(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    for name in ("a", "b/c/d", "b/c/.lock", "b/c/model.partial/e", "f/g"):
        write_file(source / name, "source").chmod(0o400)
    write_file(target / "f" / "h", "target")
    write_file(target / "b" / "c.partial" / "left by a killed copy")
    layout.copy_entries(source, target, ["a", "b/c", "f", "absent"])
    assert read_files(target) == {"a": b"source", "b/c/d": b"source", "f/h": b"target"}
    assert (target / "a").stat().st_mode & 0o200
