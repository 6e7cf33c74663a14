"""Every corpus format and its variants give the same documents, or an error with the cause."""

import csv
import errno
import gzip
import io
import itertools
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import build_tiny_lm, generate_stories

import keras_nanochat as kn
from keras_nanochat.data.discovery.corpus import compute_corpus_fingerprint, load_corpus, load_split
from keras_nanochat.data.discovery.splits import DataSplits
from keras_nanochat.data.readers import chunks, files, json_reader
from keras_nanochat.data.readers.records import read_records

pytestmark = pytest.mark.one_backend
CORPORA_DIRECTORY = Path(__file__).parents[3] / "shared" / "cases" / "corpora"
TEXTS = [
    'She said, "no"; then\tleft.',
    "two\nlines",
    "007",
    "Привет, 語 🙂",
    '"Quoted" start',
    "NA",
]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
TABLE = pa.Table.from_pylist(RECORDS)
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def format_csv(rows, **options):
    csv.writer(output := io.StringIO(), **options).writerows(rows)
    return output.getvalue()


def format_arrow(table, open_writer=pa.ipc.new_stream, batch_size=2, **options):
    sink = pa.BufferOutputStream()
    with open_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, batch_size)
    return sink.getvalue().to_pybytes()


def format_parquet(table):
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()


def write_file(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def read_documents(path, text_column=None):
    corpus_chunks = load_corpus(path, "all", text_column)
    return [text for chunk in corpus_chunks for text in chunk.read_documents()]


def take_targets(lm, data, **options):
    batches = itertools.islice(kn.data.pretraining(data, lm, batch_size=4, **options), 5)
    return np.concatenate([targets for _, targets, _ in batches]).tolist()


ROWS = [["id", "text"], *enumerate(TEXTS)]
CSV = format_csv(ROWS)
VARIANTS = {
    "comma.csv": CSV,
    "excel_utf8.CSV": "\ufeff" + CSV.replace("two\n", "two\r\n"),
    "classic_mac.csv": CSV.replace("\r\n", "\r"),
    "semicolon.csv": format_csv(ROWS, delimiter=";"),
    "delimiter_line.csv": "\ufeffsep=;\r\n" + format_csv(ROWS, delimiter=";"),
    "spaced.csv": format_csv(ROWS).replace(",", ", ").replace(",  ", ", "),
    "tab.csv": format_csv(ROWS, delimiter="\t"),
    "all_quoted.csv": format_csv(ROWS, quoting=csv.QUOTE_ALL),
    "empty_rows.csv": format_csv([[], ["", ""], *ROWS[:3], ["", ""], [], *ROWS[3:], ["", ""]]),
    "padded_columns.csv": format_csv([[*row, "", ""] for row in ROWS]),
    "header_case.csv": format_csv([["ID", " Text "], *ROWS[1:]]),
    "pandas_index.csv": pd.DataFrame({"body": TEXTS}).to_csv(),
    "one_column.csv": format_csv([["text"], *zip(TEXTS)]),
    "gzip.csv.gz": gzip.compress(CSV.encode()),
    "quoted.tsv": format_csv(ROWS, delimiter="\t"),
    "one_column.tsv": format_csv([["text"], *zip(TEXTS)], delimiter="\t"),
    "all_quoted.tsv": format_csv(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "array.json": json.dumps(RECORDS),
    "indented_array.json": "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "strings.json": json.dumps(TEXTS),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "concatenated.jsonl": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "other_key.jsonl": JSONL.replace('"text"', '"content"'),
    "nan.jsonl": '{"id": 9, "text": NaN}\n' + JSONL,
    "stream.arrow": format_arrow(TABLE),
    "feather.arrow": format_arrow(TABLE, pa.ipc.new_file, compression="lz4"),
    "one_batch.arrow": format_arrow(TABLE, batch_size=None),
    "dictionary.arrow": format_arrow(pa.table({"text": pa.array(TEXTS).dictionary_encode()})),
    "other_column.parquet": format_parquet(TABLE.rename_columns(["id", "body"])),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_same_documents(tmp_path, monkeypatch, name):
    path = write_file(tmp_path, name, VARIANTS[name])
    assert read_documents(path) == TEXTS
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 16)
    monkeypatch.setattr(chunks, "MAX_ARROW_CHUNK_BYTES", 16)
    monkeypatch.setattr(json_reader, "BLOCK_LENGTH", 3)
    assert read_documents(path) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.tsv", 'id\ttext\n1\t"A" b\n2\tc, d"\n'), ("a.csv", 'text\n"""A"" b"\nc, d"\n')],
)
def test_unquoted_fields_keep_quotes_and_commas(tmp_path, name, content):
    assert read_documents(write_file(tmp_path, name, content)) == ['"A" b', 'c, d"']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title,body\nA,B\n", r"'title' \(string\), 'body' \(string\).*--text-column"),
        ("a.csv", "1,Hello\n2,World\n", "first row must be a header"),
        ("a.csv", "It was a dark night.\nIt rained.\n", "first row must be a header"),
        ("a.csv", "Export\nid,text\n1,a\n", "line 2, has 2 fields, and the header on line 1"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4, has 3 fields"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3, has 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3, starts a row that is not valid CSV"),
        ("a.tsv", 'text\n"a\nb\nc\nd"\n', "4 of its 5 lines between two quotes"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "id,text\n1,a\n2,café\n".encode("cp1252"), "line 3, is not UTF-8"),
        ("a.tsv", "id\ttext\n1\ta\n".encode("utf-16"), "line 1, is not UTF-8"),
        ("a.txt", "Съешь ещё этих мягких булок".encode("utf-16-le"), "line 1, is not UTF-8"),
        ("a.txt", "Достопримечательности".encode("utf-16-be"), "line 1, is not UTF-8"),
        ("a.jsonl", '{"text": "Привет"}'.encode("utf-16-le"), "line 1, is not UTF-8"),
        ("a.json", '[\n{"text": "a"},\n{"text": 1}\n]', "item 2, line 3, is not a JSON object"),
        ("a.json", '[{"text": "a"},\n{"text": "b', "item 2, line 2, starts a record"),
        ("a.json", '[{"text": "a"}', "item 2, line 1, starts a record"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2, follows the end"),
        ("a.json", '{"version": "1", "data": [{"text": "a"}]}', r"'data' \(nested\)"),
        ("a.jsonl", '{"id": "x", "conversations": [{"from": "gpt"}]}', "`sft` trains on"),
        ("a.parquet", format_parquet(pa.table({"text": [1]})), r"'text' \(number\)"),
        ("a.arrow", format_arrow(TABLE)[:-40], "is a corrupt arrow file"),
        ("a.xlsx", "PK", r"no data files. Skipped: a.xlsx \(unsupported format\)"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_documents(write_file(tmp_path, name, content))


@pytest.mark.parametrize(
    ("header", "middle_text"),
    [("id\ttext", "plain"), ("text\tid", "plain"), ("text", 'a "quoted" word'), ("body", '"A" b')],
)
def test_quotes_in_different_rows_of_a_tsv_do_not_merge_them(tmp_path, header, middle_text):
    texts = ['"It begins', *[middle_text] * 600, 'and it ends."']
    lines = [re.sub("text|body", text, header.replace("id", "7")) for text in texts]
    assert read_documents(write_file(tmp_path, "a.tsv", "\n".join([header, *lines]))) == texts


def test_quoted_tsv_keeps_tabs_and_line_breaks_in_a_field(tmp_path):
    texts = ["def f():\n\treturn 1\n\nprint(f())", 'a\n"b"\nc']
    content = format_csv([["id", "text"], *enumerate(texts)], delimiter="\t")
    assert read_documents(write_file(tmp_path, "a.tsv", content)) == texts


def test_memory_does_not_depend_on_the_size_of_a_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**16)
    monkeypatch.setattr(chunks, "MAX_ROW_GROUP_BYTES", 2**16)
    peaks = []
    for count in (2000, 20_000):
        texts = [f"{index:01000d}" for index in range(count)]
        pq.write_table(
            pa.table({"text": texts}),
            path := tmp_path / f"{count}.parquet",
            compression="none",
            write_batch_size=64,
        )
        arrow_peak = max(pa.total_allocated_bytes() for _ in read_records(path))
        tracemalloc.start()
        documents = (text for chunk in load_corpus(path, "all") for text in chunk.read_documents())
        assert all(actual == text for actual, text in zip(documents, texts, strict=True))
        peaks.append((arrow_peak, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    assert peaks[1][0] < 2 * peaks[0][0] and peaks[1][1] < 1.5 * peaks[0][1]


def test_older_run_keeps_its_row_groups_and_fingerprint(tmp_path):
    path = write_file(tmp_path, "a.parquet", format_parquet(pa.table({"text": ["a"] * 40_000})))
    new, older = (
        load_split(DataSplits(path, [path], is_from_older_run=x), "all") for x in (False, True)
    )
    assert {type(chunk) for chunk in new} == {chunks.JsonLinesChunk}
    assert [type(chunk) for chunk in older] == [chunks.ParquetChunk]
    assert compute_corpus_fingerprint(new) == compute_corpus_fingerprint(older)


def test_text_with_a_few_control_characters_is_accepted(tmp_path):
    text = (
        "\x1b[1mBold\x1b[0m page\x0c" + "and a null\0 in a sentence of ordinary length. " * 3 + "."
    )
    assert read_documents(write_file(tmp_path, "a.txt", text)) == [text]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.arrow"])
def test_text_column_selects_among_several(tmp_path, name):
    table = pa.table({"text": ["a"], "Body": ["b"]})
    contents = {
        "a.csv": "text,Body\na,b",
        "a.jsonl": '{"text": "a", "Body": "b"}',
        "a.parquet": format_parquet(table),
        "a.arrow": format_arrow(table),
    }
    path = write_file(tmp_path, name, contents[name])
    assert [read_documents(path, column) for column in (None, "body")] == [["a"], ["b"]]
    with pytest.raises(ValueError, match=r"named 'title'. Its columns are: 'text' .*'Body'"):
        read_documents(path, "title")


def test_files_with_different_inferred_columns_are_rejected(tmp_path):
    write_file(tmp_path, "a.jsonl", JSONL)
    write_file(tmp_path, "index.csv", "id,author\n1,Austen\n")
    with pytest.raises(ValueError, match=r"different columns: .*'author' in .*index\.csv"):
        read_documents(tmp_path)


def test_tables_and_converted_files_give_the_batches_of_jsonl(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**12)
    lm, texts = build_tiny_lm(trained=False), generate_stories(200)
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    expected = take_targets(lm, write_file(tmp_path, "a.jsonl", lines))
    rows = [["id", "text"], *enumerate(texts)]
    assert take_targets(lm, write_file(tmp_path, "a.csv", format_csv(rows))) == expected
    assert take_targets(lm, write_file(tmp_path, "a.json", json.dumps(texts))) == expected

    monkeypatch.undo()
    expected = take_targets(lm, tmp_path / "a.jsonl")
    frame = pd.DataFrame({"title": "a", "body": [*texts, float("nan")]})
    assert take_targets(lm, frame, text_column="body") == expected
    # A selection is a view of the table, and must be read through its indices.
    dataset = datasets.Dataset.from_dict({"text": ["unused", *texts]}).select(range(1, 201))
    assert take_targets(lm, dataset.with_format("numpy")) == expected
    splits = datasets.DatasetDict(train=dataset, test=datasets.Dataset.from_dict({"text": ["b"]}))
    splits.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})
    for source in (splits, tmp_path / "saved"):
        assert [t for chunk in load_corpus(source) for t in chunk.read_documents()] == texts
        assert load_corpus(source, "validation")[0].read_documents() == ["b"]
    with pytest.raises(ValueError, match="type IterableDataset"):
        load_corpus(dataset.to_iterable_dataset())


def test_long_jsonl_line_is_read_a_constant_number_of_times(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    texts = ["first", "a" * 48_000, "last"]
    path = write_file(tmp_path, "a.jsonl", "\n".join(json.dumps({"text": t}) for t in texts))
    corpus_chunks, read_sizes = load_corpus(path, "all"), []

    class CountingFile(io.FileIO):
        def readinto(self, buffer):
            read_sizes.append(super().readinto(buffer))
            return read_sizes[-1]

    monkeypatch.setattr(Path, "open", lambda self, _: io.BufferedReader(CountingFile(self), 100))
    assert [text for chunk in corpus_chunks for text in chunk.read_documents()] == texts
    assert 48_000 < sum(read_sizes) < 3 * 48_000


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json", "a.jsonl", "a.arrow"])
def test_memory_is_constant_at_ten_times_the_size(tmp_path, monkeypatch, name):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**16)
    peaks = []
    for count in (400, 4000):
        texts = ["word " * 200] * count
        rows, table = [["id", "text"], *enumerate(texts)], pa.table({"text": texts})
        contents = {
            "a.csv": format_csv(rows),
            "a.tsv": format_csv(rows, delimiter="\t"),
            "a.json": json.dumps(texts),
            "a.jsonl": "\n".join(map(json.dumps, texts)),
            "a.arrow": format_arrow(table, batch_size=100),
        }
        path = write_file(tmp_path, name, contents[name])
        tracemalloc.start()
        assert sum(len(chunk.read_documents()) for chunk in load_corpus(path, "all")) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("name", ["a.parquet.gz", "a.arrow.gz", "a.txt.gz"])
def test_full_temporary_directory_is_not_reported_as_corruption(tmp_path, monkeypatch, name):
    def raise_disk_full(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files.shutil, "copyfileobj", raise_disk_full)
    with pytest.raises(OSError, match="Set TMPDIR"):
        read_documents(write_file(tmp_path, name, gzip.compress(b"a")))


def test_record_over_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_BYTES", 10**5)
    for name, content in (("a.json", f'["{"a" * 10**6}"]'), ("a.csv", f"text\n{'a' * 120_000}")):
        with pytest.raises(ValueError, match="is longer than the limit"):
            read_documents(write_file(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "content", "valid_lines", "invalid_lines"),
    [
        ("a.jsonl", b'{"a": \n{"a": 1}\n\n{"a": "\xe9"}\n{"a": 1}\n{', [2, 5], [1, 4, 6]),
        ("a.jsonl", b'[{"role": "us\n[{"role": "user"}]\n', [2], [1]),
        ("a.csv", b"a,b\n1,2,3\n1,2\n\xe9,2\n1,2", [3, 5], [2, 4]),
    ],
)
def test_on_invalid_receives_each_invalid_line(tmp_path, name, content, valid_lines, invalid_lines):
    path, errors = write_file(tmp_path, name, content), []
    locations = [location for location, _ in read_records(path, errors.append)]
    assert locations == [f"{path}, line {line}" for line in valid_lines]
    assert [str(error).split(", ")[1] for error in errors] == [f"line {n}" for n in invalid_lines]


@pytest.mark.skipif(not CORPORA_DIRECTORY.exists(), reason="../shared/cases is absent")
@pytest.mark.parametrize("name", ["news.csv", "array.json"])
def test_case_gives_the_tokens_of_jsonl(tmp_path, name):
    path, lm = CORPORA_DIRECTORY / name, build_tiny_lm(trained=False)
    frame = pd.read_csv(path) if name == "news.csv" else pd.read_json(path)
    frame[["text"]].to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    assert read_documents(path) == frame["text"].tolist()
    assert take_targets(lm, path) == take_targets(lm, tmp_path / "a.jsonl")
