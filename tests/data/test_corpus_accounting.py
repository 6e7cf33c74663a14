"""Every file, record and token of a corpus is trained on or counted, and is fingerprinted."""

import collections
import csv
import gzip
import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import build_tiny_lm

import keras_nanochat as kn
from keras_nanochat.data import packing
from keras_nanochat.data.discovery import corpus
from keras_nanochat.data.discovery.corpus import (
    check_splits,
    estimate_text_bytes,
    find_corpus_splits,
    load_corpus,
)
from keras_nanochat.data.readers import chunks

pytestmark = pytest.mark.one_backend
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "reference" / "release_0.2.0"
NON_DATA_REASONS = {
    "README.md": "documentation",
    "LICENSE.txt": "documentation",
    "dataset_info.json": "metadata",
    "._a.jsonl": "hidden",
    "table.xlsx": "unsupported_format",
}


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(trained=False)


def write_corpus_file(path, texts):
    """Writes `texts` in the format of the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [{"id": index, "text": text} for index, text in enumerate(texts)]
    table = pa.Table.from_pylist(records, pa.schema({"id": pa.int64(), "text": pa.string()}))
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=3)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, 3)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            dialect = "excel" if path.suffix == ".csv" else "excel-tab"
            csv.writer(file, dialect).writerows([("id", "text"), *enumerate(texts)])
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif path.suffix in (".jsonl", ".gz"):
        content = "\n".join(map(json.dumps, records)).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    else:
        path.write_text("".join(texts), encoding="utf-8")
    return path


def read_documents(corpus_chunks):
    return [text for chunk in corpus_chunks for text in chunk.read_documents()]


def generate_corpus(directory, rng):
    """Returns the documents of each split, and the expected counts."""
    documents, counts = collections.defaultdict(list), collections.Counter()
    suffixes = [".jsonl", ".jsonl.gz", ".json", ".csv", ".tsv", ".txt", ".md"]
    if has_shards := rng.random() < 0.3:
        suffixes = [".parquet", ".arrow"]
        write_corpus_file(directory / "credits.csv", ["A credit"])
        counts["skipped_metadata"] += 1
    splits = ["train", "validation", *rng.choices(["train", "validation", "test"], k=4)]
    for index, split in enumerate(splits):
        suffix = rng.choice(suffixes)
        words = ["cat", " ", ",", ";", '"', "\t", "\n", "é", "語", "7", "\\", "[", "\u2028"]
        texts = [f"a{''.join(rng.choices(words, k=rng.randrange(60)))}z" for _ in range(6)]
        if suffix in (".txt", ".md"):
            texts = [texts[0][:20] + "z"]  # one chunk, so one document
        else:
            texts += rng.choices([None, "", " \n"], k=rng.randrange(3))
            rng.shuffle(texts)
        write_corpus_file(directory / split / f"part{index % 2}" / f"{index}{suffix}", texts)
        documents[split] += (nonempty_texts := [text for text in texts if text and text.strip()])
        counts[f"{split}_files"] += 1
        if split != "test":
            counts[f"{split}_documents"] += len(nonempty_texts)
            counts["empty_documents"] += len(texts) - len(nonempty_texts)
    for name in rng.sample(sorted(NON_DATA_REASONS), rng.randrange(4)):
        (directory / rng.choice(["", "train"]) / name).write_text("Not data")
        counts[f"skipped_{NON_DATA_REASONS[name]}"] += 1
    if not has_shards and rng.random() < 0.5:
        (directory / "train").rename(target := directory.with_name(f"{directory.name}_target"))
        (directory / "train").symlink_to(target)
    return documents, +counts


def test_every_file_record_and_token_is_accounted_for(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    monkeypatch.setattr(packing, "WINDOW_BYTES", 1000)
    for seed in range(40):
        documents, counts = generate_corpus(root := tmp_path / str(seed), random.Random(seed))
        assert check_splits(find_corpus_splits(root)) == counts, seed
        assert sorted(read_documents(load_corpus(root, "validation"))) == sorted(
            documents["validation"]
        )
        dataset, trained_tokens = kn.data.pretraining(root, lm, batch_size=1, seed=seed), []
        for step, (_, targets, weights) in enumerate(dataset, 1):
            if dataset.get_token_usage(step)["epoch"] > 1:
                break
            is_text = (weights > 0) & (targets != lm.tokenizer.start_token_id)
            trained_tokens += targets[is_text].tolist()
        expected = [token for ids in lm.tokenizer(documents["train"]) for token in ids]
        assert sorted(trained_tokens) == sorted(expected), seed


def test_holdout_counts_each_record_once(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300)
    for seed in range(40):
        rng = random.Random(seed)
        texts = [rng.choice([None, "a" * rng.randrange(50, 700)]) for _ in range(rng.randrange(30))]
        path = write_corpus_file(tmp_path / f"{seed}.jsonl", ["b" * 50, *texts])
        counts = collections.Counter(check_splits(find_corpus_splits(path)))
        train, validation = (read_documents(load_corpus(path, s)) for s in ("train", "validation"))
        assert "".join(train + validation) == "b" * 50 + "".join(filter(None, texts))
        assert counts["train_documents"] == len(train)
        assert counts["validation_documents"] == len(validation)
        assert counts["empty_documents"] == texts.count(None), seed


def test_readme_is_not_the_corpus_unless_it_is_the_path(tmp_path):
    for name in ("README.md", "readme_zh.txt", "LICENSE-MIT.txt", "licence.md", "books.epub"):
        (tmp_path / name).write_text("Some text")
    with pytest.raises(ValueError, match=r"README\.md.* \(documentation\); books\.epub \(unsupp"):
        load_corpus(tmp_path)
    assert read_documents(load_corpus(tmp_path / "README.md", "all")) == ["Some text"]
    write_corpus_file(tmp_path / "license_plates.txt", ["Plates"])
    write_corpus_file(tmp_path / "readme.jsonl", ["Readme"])
    assert read_documents(load_corpus(tmp_path, "all")) == ["Plates", "Readme"]


def test_skipped_files_are_printed_and_stored(tmp_path):
    for name in ("a.parquet", "credits.csv", "notes.txt"):
        write_corpus_file(tmp_path / name, ["text"])
    splits = find_corpus_splits(tmp_path)
    assert "skipped: credits.csv, notes.txt (metadata)" in splits.format_summary()
    splits.save_json(tmp_path)
    skipped = json.loads((tmp_path / "splits.json").read_text())["skipped"]
    assert skipped == {str(tmp_path / name): "metadata" for name in ("credits.csv", "notes.txt")}


def test_links_are_followed_once(tmp_path):
    root = tmp_path / "data"
    write_corpus_file(root / "v2" / "a.txt", ["a"])
    write_corpus_file(tmp_path / "other" / "b.txt", ["b"])
    write_corpus_file(tmp_path / "unrelated.txt", ["c"])
    for name, target in {"latest": "v2", "linked": "../other", "up": "..", "v2/loop": ".."}.items():
        (root / name).symlink_to(target)
    splits = find_corpus_splits(root)
    assert splits.train == [root / "linked" / "b.txt", root / "v2" / "a.txt"]
    assert splits.count_files() == {"train_files": 2, "skipped_duplicate_link": 3}
    (root / "c.txt").symlink_to("absent.txt")
    with pytest.raises(FileNotFoundError, match=r"c\.txt is a broken link"):
        find_corpus_splits(root)


def test_run_directories_inside_the_corpus_are_skipped(tmp_path):
    write_corpus_file(tmp_path / "a.txt", [f"Line {index}\n" for index in range(300)])
    for name in ("pretrain_keep", "base"):
        shutil.copytree(FIXTURE_DIRECTORY / name, tmp_path / "runs" / name)
    kn.train_tokenizer(tmp_path, tmp_path / "tokenizer", vocab_size=270)
    assert find_corpus_splits(tmp_path).count_files() == {"train_files": 1, "skipped_run_output": 3}
    shutil.copytree(FIXTURE_DIRECTORY / "pretrain_keep", tmp_path, dirs_exist_ok=True)
    assert find_corpus_splits(tmp_path).train == [tmp_path / "a.txt"]


def compute_fingerprint(path, text_column=None):
    return corpus.compute_corpus_fingerprint(load_corpus(path, "all", text_column))


@pytest.mark.parametrize("suffix", [".txt", ".jsonl.gz", ".csv", ".parquet", ".arrow"])
def test_fingerprint_ignores_a_copy_and_detects_an_edit(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(corpus, "BLOCK_BYTES", 16)
    texts = [f"Document {index}. " for index in range(10, 40)]
    expected = compute_fingerprint(write_corpus_file(tmp_path / f"a{suffix}", texts))
    assert (
        compute_fingerprint(write_corpus_file(tmp_path / "copy" / f"b{suffix}", texts)) == expected
    )
    for index, text in enumerate(texts):
        edited_texts = [*texts[:index], text.replace(".", "!"), *texts[index + 1 :]]
        path = write_corpus_file(tmp_path / f"{index}{suffix}", edited_texts)
        assert compute_fingerprint(path) != expected


def test_fingerprint_is_stable_and_depends_on_the_column(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "body": "b"}')
    assert compute_fingerprint(tmp_path) == "1:737dc789f24ef07e"  # Runs store this value.
    assert compute_fingerprint(tmp_path, "body") != compute_fingerprint(tmp_path)


def test_fingerprint_of_a_large_corpus_reads_a_bounded_sample_of_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_HASHED_BYTES", 2**21)
    paths = [tmp_path / f"{index}.txt" for index in range(4)]
    for path in paths:
        with path.open("wb") as file:
            file.truncate(2**26)  # sparse
    corpus_chunks = [chunks.TextChunk(path, 0, 2**26) for path in paths]
    fingerprints = {corpus.compute_corpus_fingerprint(corpus_chunks)}
    # An edit is certain to be detected at either end, or if it is as long as the sampling stride.
    for path, offset, size in zip(paths, [0, 2**26 - 1, 10**7], [1, 1, 2**26 // 7], strict=False):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(b"a" * size)
        fingerprints.add(corpus.compute_corpus_fingerprint(corpus_chunks))
    assert len(fingerprints) == 4

    hashed_sizes, sha256 = [], corpus.sha256

    class CountingHash:
        def update(self, block):
            hashed_sizes.append(len(block))

        digest = sha256().digest

    monkeypatch.setattr(corpus, "sha256", lambda _: CountingHash())
    corpus.compute_corpus_fingerprint(corpus_chunks)
    assert sum(hashed_sizes) == 2**21


@pytest.mark.parametrize(("repeat_count", "record_count"), [(20, 5000), (100_000, 3)])
def test_text_size_excludes_other_fields_and_escapes(tmp_path, repeat_count, record_count):
    is_short = record_count > 3
    text = ("привет " if is_short else "a long book ") * repeat_count
    line = json.dumps({"text": text, "url": "x" * 100}) + "\n"
    (path := tmp_path / "corpus.jsonl").write_text(line * record_count)
    expected = record_count * len(text.encode())
    assert estimate_text_bytes(load_corpus(path, "all")) == pytest.approx(expected, rel=0.01)
