"""Buckets, Hub datasets, planned shards and retries, against a mock and a loopback server."""

import collections
import io
import itertools
import shutil
import socket
import threading
import zipfile
import zlib
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_hub import connect_to_hub
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from helpers import build_tiny_lm, generate_stories, run_script, write_bundle

import keras_nanochat as kn
from keras_nanochat.data.conversations.records import check_conversations
from keras_nanochat.data.discovery import climbmix, resolve
from keras_nanochat.data.discovery.corpus import find_corpus_splits, load_corpus
from keras_nanochat.evaluation import core
from keras_nanochat.run_store import mirror
from keras_nanochat.utils import downloads

pytestmark = pytest.mark.one_backend
SHARD_NAMES = [f"shard_{index:05d}.parquet" for index in (*range(8), 6542)]


@pytest.fixture(autouse=True)
def connect_client(hub, monkeypatch):
    connect_to_hub(hub, monkeypatch)


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    """Replaces gcsfs by a file system in memory, which records its downloads."""

    class MockBucket(MemoryFileSystem):
        protocol, cachable = "gs", False
        store, pseudo_dirs, downloaded_names = {}, [""], []

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def find(self, path, detail=False):
            """Adds a checksum, as GCS does. Nothing else changes when an object is replaced."""
            entries = super().find(path, detail=True)
            for name, info in entries.items():
                info["crc32c"] = zlib.crc32(self.cat_file(name))
            return entries if detail else list(entries)

        def get_file(self, name, path):
            self.downloaded_names.append(name)
            super().get_file(name, path)

    monkeypatch.setitem(_registry, "gs", MockBucket)
    return fsspec.filesystem("gs")


@pytest.fixture
def shards(hub):
    shards = {
        name: format_parquet(generate_stories(64, seed), row_group_size=2)
        for seed, name in enumerate(SHARD_NAMES)
    }
    hub.repositories[f"datasets/{climbmix.CLIMBMIX}"] = shards
    return shards


def format_parquet(texts, **options):
    pq.write_table(pa.table({"text": texts}), sink := io.BytesIO(), **options)
    return sink.getvalue()


def read_documents(data, split="train"):
    return [text for chunk in load_corpus(data, split) for text in chunk.read_documents()]


def get_fetched_names(hub):
    for thread in threading.enumerate():
        if thread.name.startswith("prefetch "):
            thread.join()
    return sorted(filter(None, hub.fetched))


def limit_free_space(monkeypatch, byte_count):
    usage = collections.namedtuple("Usage", "free")(byte_count)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_bucket_is_mirrored_and_kept_up_to_date(bucket):
    contents = {"train/a.txt": b"aaa", "train/b.txt": b"bbb", "val.csv": b"text\nccc"}
    unused = ["README.md", "run/settings.json", "run/metrics.jsonl", "model.bin"]
    bucket.pipe(
        {f"gs://b/data/{k}": v for k, v in (contents | dict.fromkeys(unused, b"x")).items()}
    )
    assert read_documents("gs://b/data/") == ["aaa", "bbb"]
    assert read_documents("gs://b/data", "validation") == ["ccc"]
    assert sorted(bucket.downloaded_names) == [f"/b/data/{name}" for name in contents]
    bucket.pipe("gs://b/data/train/a.txt", b"zzz")
    bucket.rm("gs://b/data/train/b.txt")
    assert read_documents("gs://b/data") == ["zzz"]
    assert read_documents("gs://b/data/val.csv", "all") == ["ccc"]
    with pytest.raises(FileNotFoundError, match="gs://b/absent has no data files"):
        load_corpus("gs://b/absent")


def test_metadata_of_a_saved_dataset_in_a_bucket_is_not_a_conversation(bucket):
    contents = {"chats.jsonl": b'{"prompt": "Q", "answer": "A"}', "dataset_info.json": b"{}"}
    contents["state.json"] = b'{"_fingerprint": "a"}'
    bucket.pipe({f"gs://b/saved/{name}": content for name, content in contents.items()})
    assert check_conversations("gs://b/saved") == 1


def test_tokenizer_trains_from_a_bucket(bucket):
    bucket.pipe("gs://b/a.csv", b"title,body\n" + b"dog dog,cat cat\n" * 100)
    bucket.pipe("gs://b/README.md", b"dog dog")
    summary = kn.train_tokenizer("gs://b", "gs://b/t", vocab_size=300, text_column="body")
    assert summary["tokenizer"] == "gs://b/t" and summary["skipped_documentation"] == 1
    with pytest.raises(FileExistsError, match=r"gs://b/t holds tokenizer\.json"):
        kn.train_tokenizer("gs://b", "gs://b/t")
    assert find_corpus_splits(Path("gs://b")).count_files()["skipped_run_output"] == 1
    with pytest.raises(ValueError, match="Use a local directory"):
        kn.download("gs://b/shards")
    tokenizer = kn.NanochatTokenizer.from_preset(mirror.download_run_model("gs://b/t"))
    assert [len(tokenizer(word)) for word in (" cat", " dog")] == [1, 4]
    assert (summary["train_documents"], summary["validation_documents"]) == (95, 5)


def test_download_that_does_not_fit_is_rejected_first(bucket, hub, shards, tmp_path, monkeypatch):
    bucket.pipe("gs://b/a.txt", b"a" * 100)
    limit_free_space(monkeypatch, 99)
    with pytest.raises(OSError, match="XDG_CACHE_HOME"):
        load_corpus("gs://b/a.txt")
    limit_free_space(monkeypatch, 3 * 10**8)
    for function in (kn.download, climbmix.plan_shards):
        with pytest.raises(OSError, match=r"4 shards needs 0\.40 GB .* has 0\.30 GB free"):
            function(tmp_path / "data", 3)
    assert not bucket.downloaded_names and not hub.fetched


def test_hub_dataset_downloads_only_its_shards(hub):
    shards = {f"data/{s}-00000-of-00001.parquet": format_parquet([s]) for s in ("test", "train")}
    hub.repositories["datasets/me/stories"] = shards | {"README.md": b"a", "raw.txt": b"b"}
    assert read_documents("me/stories") == ["train"]
    assert read_documents("me/stories", "validation") == ["test"]
    assert get_fetched_names(hub) == list(shards)
    assert sorted(find_corpus_splits("me/stories").skipped.values()) == [
        "documentation",
        "metadata",
    ]
    with pytest.raises(OSError, match=r"Hub dataset me/absent.*\n.*no file or directory .*absent"):
        load_corpus("me/absent")


def test_hub_configurations_are_not_mixed(hub):
    names = ["en/a.txt", "en/b.txt", "fr/a.txt"]
    hub.repositories["datasets/me/stories"] = {name: name.encode() for name in names}
    english_files = [{"split": "train", "path": "en/a*"}, {"split": "test", "path": ["en/b*"]}]
    configs = [{"config_name": "en", "data_files": english_files}]
    configs.append({"config_name": "fr", "data_dir": "fr"})
    hub.cards["me/stories"] = {"configs": configs}
    with pytest.raises(ValueError, match=r"2 configurations .* hf://datasets/.*/PATH"):
        load_corpus("me/stories")
    assert read_documents("hf://datasets/me/stories/fr", "all") == ["fr/a.txt"]
    configs[0]["default"] = True
    assert read_documents("me/stories") == ["en/a.txt"]
    assert read_documents("me/stories", "validation") == ["en/b.txt"]


@pytest.mark.parametrize(
    ("pattern", "expected"), [("*.txt", ["a.txt", "ba.txt"]), ("**/a.txt", ["a.txt", "x/y/a.txt"])]
)
def test_card_patterns_have_the_meaning_of_globs(hub, pattern, expected):
    names = ["a.txt", "ba.txt", "reserved/c.txt", "x/y/a.txt"]
    hub.repositories["datasets/me/stories"] = {name: name.encode() for name in names}
    files = [{"split": "train", "path": pattern}, {"split": "test", "path": "reserved/*"}]
    hub.cards["me/stories"] = {"configs": [{"config_name": "default", "data_files": files}]}
    assert read_documents("me/stories") == expected
    assert read_documents("me/stories", "validation") == ["reserved/c.txt"]


def test_local_path_is_never_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for source in ("data/typo", "absent/a.jsonl", "absent", "./a/b", "~/a", "/a/b", "a/b/c"):
        assert not resolve.is_remote(source)
    assert resolve.is_remote("owner/name")


def test_download_retries_server_errors(hub, shards, tmp_path, capsys):
    hub.failures[SHARD_NAMES[0]] = [503, 500]
    assert kn.download(tmp_path / "data", 1)["fetched"] == 2
    assert (tmp_path / "data" / SHARD_NAMES[0]).read_bytes() == shards[SHARD_NAMES[0]]
    log = capsys.readouterr().err
    assert "Attempt 2 of 8 to fetch shard_00000" in log and "(2 of 2)" in log

    hub.failures[SHARD_NAMES[2]] = [503] * 9
    with pytest.raises(OSError, match=r"Could not fetch shard_00002.* '?503"):
        kn.download(tmp_path / "data", 3, num_workers=1)
    assert hub.failures[SHARD_NAMES[2]] == [503]
    assert kn.download(tmp_path / "data", 3)["fetched"] == 1


def test_backoff_is_exponential_and_only_for_transient_errors(monkeypatch):
    monkeypatch.setattr(downloads, "INITIAL_BACKOFF_SECONDS", 1)
    monkeypatch.setattr(downloads, "_sleep_unless_exiting", (delays := []).append)

    def raise_error(error):
        raise error

    for error in (OSError(28, "No space left on device"), ConnectionResetError()):
        with pytest.raises(OSError, match="Could not fetch a file"):
            downloads.retry_download(lambda error=error: raise_error(error), "a file")
    assert delays == [1, 2, 4, 8, 16, 32, 60]


def test_server_errors_of_xet_are_transient():
    # What hf_xet 1.9 raises after a 503.
    message = (
        "Task error: File reconstruction error: CAS Client Error: Request error: HTTP status "
        "server error (503 Service Unavailable), domain: http://127.0.0.1/v2/reconstructions/a"
    )
    assert downloads.is_transient_error(RuntimeError(message))
    not_found = message.replace("server error (503 Service Unavailable", "client error (404 Not")
    for text in (not_found, "I/O error: No space left on device"):
        assert not downloads.is_transient_error(RuntimeError(text))


def test_bundle_download_times_out_and_retries(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_ATTEMPTS", 2)
    with monkeypatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as silent_server:
        patch.setattr(downloads, "TIMEOUT_SECONDS", 0.05)
        patch.setattr(core, "BUNDLE_URL", f"http://127.0.0.1:{silent_server.getsockname()[1]}")
        with pytest.raises(OSError, match=r"Could not fetch .*timed out"):
            core.read_bundle()
    directory = write_bundle(tmp_path / "bundle")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path in directory.rglob("*"):
            archive.write(path, path.relative_to(directory))
    hub.repositories["a/b"], hub.failures["b.zip"] = {"b.zip": content.getvalue()}, [503]
    url = f"{hub.environment['HF_ENDPOINT']}/a/b/resolve/main/b.zip"
    monkeypatch.setattr(core, "BUNDLE_URL", url)
    assert core.read_bundle() == core.read_bundle(directory) and not hub.failures["b.zip"]


def test_planned_shards_are_downloaded_as_training_reaches_them(hub, shards, tmp_path):
    lm, plan_path = build_tiny_lm(trained=False), climbmix.plan_shards(tmp_path / "first", 8)
    dataset = kn.data.pretraining(plan_path, lm, batch_size=1)
    resume_config = dataset.get_resume_config()
    assert not hub.fetched
    iterator = iter(dataset)
    batches = [next(iterator)]
    assert get_fetched_names(hub) == SHARD_NAMES[:3]
    while dataset.get_state(len(batches))[0]["position"][1] < 6 * 16:
        batches.append(next(iterator))
    step, state = len(batches), dataset.get_state(len(batches))
    while dataset.get_token_usage(len(batches))["epoch"] == 1:
        batches.append(next(iterator))
    assert get_fetched_names(hub) == SHARD_NAMES[:8]
    tokens = np.concatenate([targets[weights > 0] for _, targets, weights in batches[:-1]])
    texts = [text for seed in range(8) for text in generate_stories(64, seed)]
    expected = sorted(itertools.chain(*lm.tokenizer(texts)))
    assert sorted(tokens[tokens != lm.tokenizer.start_token_id]) == expected

    hub.fetched.clear()
    resumed = kn.data.pretraining(climbmix.plan_shards(tmp_path / "new", 8), lm, batch_size=1)
    assert resumed.get_resume_config() == resume_config
    np.testing.assert_array_equal(next(resumed.iterate_batches(step, state))[1], batches[step][1])
    assert get_fetched_names(hub) == SHARD_NAMES[6:8]
    shorter = kn.data.pretraining(climbmix.plan_shards(tmp_path / "new", 7), lm, batch_size=1)
    assert shorter.get_resume_config()["data identity"] != resume_config["data identity"]
    assert read_documents(plan_path, "validation") == generate_stories(64, 8)


def test_plan_keeps_the_fingerprint_of_release_0_3_0(tmp_path):
    (plan_path := tmp_path / "climbmix_2.shards").write_text(
        '{"format_version": 1, "num_files": 2}'
    )
    chunks = load_corpus(plan_path)
    assert [chunk.byte_count for chunk in chunks] == [15_625_000] * 32
    assert climbmix.compute_plan_fingerprint(chunks) == "ca0ee9deb2c52678"


def test_tinystories_downloads_only_the_required_shards(hub, tmp_path):
    repository, names, *_ = climbmix.CORPORA["tinystories"]
    hub.repositories[f"datasets/{repository}"] = {name: format_parquet([name]) for name in names}
    counts = [climbmix.count_shards("tinystories", size) for size in (0, 1e8, 5e8, 1e12)]
    assert counts == [1, 1, 2, 4]
    plan_path = climbmix.plan_shards(tmp_path / "data", 2, "tinystories")
    assert not hub.fetched
    assert read_documents(plan_path) == names[:2]
    assert read_documents(plan_path, "validation") == names[-1:]
    assert get_fetched_names(hub) == [*names[:2], names[-1]]


def test_outage_is_retried_for_longer_than_a_first_download(hub, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "INITIAL_BACKOFF_SECONDS", 1)
    monkeypatch.setattr(downloads, "_sleep_unless_exiting", (delays := []).append)
    monkeypatch.setattr(climbmix, "PREFETCH_SHARD_COUNT", 0)
    first_chunk, *_, last_chunk = load_corpus(climbmix.plan_shards(tmp_path / "data", 2))
    hub.failures[SHARD_NAMES[0]] = [503] * 8
    with pytest.raises(OSError, match="Could not fetch shard_00000"):
        first_chunk.read_documents()
    assert sum(delays) == 123 and first_chunk.read_documents()

    delays.clear()
    hub.failures[SHARD_NAMES[1]] = [503] * 50
    with pytest.raises(OSError, match=r"Could not fetch shard_00001.*503.*\n.*network connection"):
        last_chunk.read_documents()
    assert sum(delays) == 1803 and last_chunk.read_documents()


@pytest.mark.verify
def test_retrying_thread_does_not_delay_exit():
    script = """
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from keras_nanochat.utils import downloads
def fail_download():
    attempted.set()
    raise ConnectionError
attempted, downloads.INITIAL_BACKOFF_SECONDS = Event(), 60
ThreadPoolExecutor().submit(downloads.retry_download, fail_download, "a file")
attempted.wait()
"""
    log = run_script(script).stderr
    assert "Attempt 1 of 8" in log and "Attempt 2" not in log
