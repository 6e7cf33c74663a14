import gzip
import hashlib
import itertools
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import TOY_FLAGS, build_tiny_lm, generate_stories, run_python

import keras_nanochat as kn
from keras_nanochat.data import packing
from keras_nanochat.data.discovery.corpus import get_corpus_resume_config, load_corpus
from keras_nanochat.data.readers import chunks, files

pytestmark = pytest.mark.one_backend
BOS = 491


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(trained=False)


def read_documents(path, split):
    return [text for chunk in load_corpus(path, split) for text in chunk.read_documents()]


def take_batches(data, count):
    return list(itertools.islice(data, count))


def test_keep_trains_on_every_token_once_an_epoch(lm, corpus, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW_BYTES", 8000)
    data = kn.data.pretraining(corpus, lm, batch_size=1)
    epochs = {1: [], 2: [], 3: []}
    for step, (inputs, targets, weights) in enumerate(data, 1):
        if (epoch := data.get_token_usage(step)["epoch"]) > 3:
            break
        assert inputs["token_ids"].shape == (1, 32) and inputs["token_ids"][0, 0] == BOS
        assert np.array_equal(inputs["token_ids"][:, 1:], targets[:, :-1])
        epochs[epoch] += targets[(weights > 0) & (targets != BOS)].tolist()
    expected = sorted(
        itertools.chain(*lm.tokenizer(generate_stories(120, 0) + generate_stories(120, 1)))
    )
    assert [sorted(tokens) for tokens in epochs.values()] == [expected] * 3
    assert epochs[1] != epochs[2]
    assert data.get_token_usage(step - 1) == {
        "epoch": 3,
        "tokens_packed": 3 * len(expected),
        "tokens_dropped": 0,
    }


def test_seed_determines_the_order(lm, corpus):
    first, repeated, other = (
        take_batches(kn.data.pretraining(corpus, lm, batch_size=8, seed=seed), 1)[0][1]
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_crop_is_best_fit_and_accounts_for_every_token(lm, corpus):
    groups = itertools.cycle([chunk.read_documents() for chunk in load_corpus(corpus)])
    buffer, sequences, read_count = [], [], 0
    for _ in range(600):
        sequence = []
        while capacity := 33 - len(sequence):
            while len(buffer) < 1000:
                buffer += [[BOS, *ids] for ids in lm.tokenizer(next(groups))]
            candidates = [ids for ids in buffer if len(ids) <= capacity]
            document = max(candidates, key=len) if candidates else min(buffer, key=len)
            buffer.remove(document)
            sequence += document[:capacity]
            read_count += len(document) - 1
        sequences.append(sequence)
    data = kn.data.pretraining(corpus, lm, batch_size=100, packing="crop")
    targets = np.concatenate([targets for _, targets, _ in take_batches(data, 6)])
    np.testing.assert_array_equal(targets, np.array(sequences)[:, 1:])
    usage = data.get_token_usage(6)
    assert usage["tokens_packed"] == (targets != BOS).sum()
    assert usage["tokens_packed"] + usage["tokens_dropped"] == read_count > usage["tokens_packed"]


@pytest.mark.parametrize("packing_name", ["keep", "crop"])
def test_state_resumes_exactly_across_epochs(lm, corpus, packing_name):
    data, resumed = (
        kn.data.pretraining(corpus, lm, batch_size=64, packing=packing_name, streams=2)
        for _ in "ab"
    )
    iterator = iter(data)
    batches = take_batches(iterator, 12)
    resumed = resumed.iterate_batches(9, data.get_state(9))
    batches += take_batches(iterator, 20)
    assert data.get_token_usage(32)["epoch"] >= 3
    for expected, batch in zip(batches[9:], resumed, strict=False):
        np.testing.assert_array_equal(batch[1], expected[1])


def test_formats_give_the_same_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)
    texts = generate_stories(40)
    pq.write_table(pa.table({"text": [*texts, None, ""], "id": range(42)}), tmp_path / "a.parquet")
    lines = [json.dumps({"text": text, "id": 1}, ensure_ascii=False) for text in texts]
    (tmp_path / "b.JSONL").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    (tmp_path / "c.txt").write_text("\n".join(texts))
    assert (
        read_documents(tmp_path / "a.parquet", "all")
        == read_documents(tmp_path / "b.JSONL", "all")
        == texts
    )
    assert "".join(read_documents(tmp_path / "c.txt", "all")) == "\n".join(texts)
    for name in ("a.parquet", "b.JSONL", "c.txt"):
        train, validation, full_text = (
            "".join(read_documents(tmp_path / name, s)) for s in ("train", "validation", "all")
        )
        assert train + validation == full_text and 0 < len(validation) < len(full_text) / 4


def test_a_text_file_gives_the_same_documents_however_it_starts_and_ends(tmp_path):
    documents, fingerprints = [], []
    for text in (" a\n\nb", " a\n\nb\n", "\ufeff\r\n \r\n a\r\n\r\nb\r\n\r\n"):
        (tmp_path / "a.txt").write_bytes(text.encode())
        documents.append(read_documents(tmp_path, "all"))
        fingerprints.append(get_corpus_resume_config(load_corpus(tmp_path, "all"))["data"])
    assert documents == [[" a\n\nb"]] * 3
    # Checkpoints of format 1 store this fingerprint.
    assert fingerprints[1] == hashlib.sha256(b"[(6, (0.0, 1.0))]\0 a\n\nb\n").hexdigest()[:16]


@pytest.mark.verify
def test_a_gigabyte_on_one_line_trains_in_little_memory(tmp_path):
    with (tmp_path / "a.txt").open("w") as file:
        file.writelines([" ".join(generate_stories(9000))[: 2**19]] * 2**11)
    assert (tmp_path / "a.txt").stat().st_size >= 2**30
    script = f"""
import re, keras_nanochat as kn
summary = kn.pretrain("a.txt", "run", **{TOY_FLAGS | {"vocab_size": None}}, num_iterations=2,
    tokenizer="nanochat_demo")
# ru_maxrss would include the parent's peak.
print(summary["step"], re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""
    steps, kilobytes = map(int, run_python("-c", script, cwd=tmp_path).stdout.split())
    (tmp_path / "a.txt").unlink()
    assert steps == 2 and kilobytes < 2_000_000


def test_validation_is_the_last_shard_in_order(lm, corpus):
    batches = kn.data.validation(corpus, lm)
    targets = np.concatenate([targets[weights > 0] for _, targets, weights in batches])
    assert lm.tokenizer.detokenize(targets[targets != BOS]) == "".join(generate_stories(120, 2))
    assert sum(w.sum() for *_, w in kn.data.validation(corpus, lm, max_tokens=100)) == 96


def test_memory_does_not_grow_with_the_corpus(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW_BYTES", 30_000)
    peaks = []
    for count in (2_000, 20_000):
        path = tmp_path / f"{count}.parquet"
        pq.write_table(
            pa.table({"text": generate_stories(2000) * (count // 2000)}), path, row_group_size=100
        )
        data = kn.data.pretraining(path, lm, batch_size=64)
        tracemalloc.start()
        for step, _ in enumerate(data, 1):
            if data.get_token_usage(step)["epoch"] > 1:
                break
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b" \n\n", "is empty"),
        ("a.csv", b"text", "is empty"),
        ("a.txt", b"fine\ncaf\xe9", r"a.txt, line 2, is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n' * 30 + b'{"body": "b"}\n', r"a.jsonl, line 31, is not"),
        ("a.parquet", b"PAR1 cut off", "is a corrupt parquet file"),
        ("a.txt", "wide".encode("utf-16-le"), r"a.txt, line 1, is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"some text")[:-6], "is a corrupt gzip file"),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 900, "line 2, is not a JSON object"),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 2000, "line 2, is longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_corpora_are_rejected(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    monkeypatch.setattr(files, "MAX_RECORD_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_documents(tmp_path, "all")


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no corpus at"):
        load_corpus(tmp_path / "nothing")


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_gzip_gives_the_same_batches(lm, tmp_path, monkeypatch, name):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    content = "\n".join(json.dumps({"text": text}) for text in generate_stories(50)).encode()
    (tmp_path / name).write_bytes(content)
    (tmp_path / f"é {name}.GZ").write_bytes(gzip.compress(content))
    uncompressed, compressed = (
        take_batches(kn.data.pretraining(path, lm, batch_size=99), 1)[0][1]
        for path in tmp_path.iterdir()
    )
    np.testing.assert_array_equal(uncompressed, compressed)


@pytest.mark.parametrize("word", ["café ", "語"])
def test_long_line_is_split_into_short_documents(tmp_path, monkeypatch, word):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    (tmp_path / "a.txt").write_text(text := f"{word * 999}\n{word * 99}.")
    documents = read_documents(tmp_path, "all")
    assert "".join(documents) == text and max(len(part.encode()) for part in documents) <= 200


def test_corpus_is_validated_before_training_and_empty_documents_are_counted(lm, tmp_path, capsys):
    lines = ['{"text": null}', '{"text": " "}', *['{"text": "%s"}' % ("a " * 500)] * 4000]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    kn.data.pretraining(tmp_path, lm)
    assert "Skipped 2 null or empty documents" in capsys.readouterr().err
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:3000], "{", *lines[3000:]]))
    with pytest.raises(ValueError, match="line 3001, is not"):
        kn.data.pretraining(tmp_path, lm)
    with pytest.raises(ValueError, match="line 3001, is not"):
        kn.pretrain(tmp_path / "a.jsonl", tmp_path / "run")
    assert "tokenizer" not in capsys.readouterr().err
