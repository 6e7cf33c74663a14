"""The split rule, and its use by each command."""

import dataclasses
import gzip
import itertools
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import stored_formats as formats
from helpers import write_jsonl, write_tasks

import keras_nanochat as kn
from keras_nanochat.commands.sft import SFTDataLoader
from keras_nanochat.config.commands.finetuning import SFTSettings
from keras_nanochat.data.discovery.corpus import (
    check_splits,
    find_corpus_splits,
    load_corpus,
    load_split,
)
from keras_nanochat.data.tasks.problems import load_problems
from keras_nanochat.data.tasks.tasks import find_task_files

pytestmark = pytest.mark.one_backend
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "reference" / "release_0.2.0"
BASE_PRESET = FIXTURE_DIRECTORY / "base"
CORPORA_DIRECTORY = Path(__file__).parents[3] / "shared" / "cases" / "corpora"
# The shapes are those of `formats/test_stored_formats.py`, so that compiled functions are shared.
PRETRAIN_FLAGS = formats.COMMON_FLAGS | formats.PRETRAIN_FLAGS | {"num_iterations": 1}
SFT_FLAGS = formats.COMMON_FLAGS | formats.SFT_FLAGS | {"num_iterations": 1}
RL_FLAGS = formats.COMMON_FLAGS | formats.RL_FLAGS | {"num_iterations": 1}

requires_cases = pytest.mark.skipif(
    not CORPORA_DIRECTORY.exists(), reason="../shared/cases is absent"
)


@pytest.fixture(scope="module")
def lm():
    return kn.from_preset(BASE_PRESET)


def write_texts(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def write_conversations(path, conversation_count):
    records = [
        [{"role": "user", "content": path.stem[:3]}, {"role": "assistant", "content": str(index)}]
        for index in range(conversation_count)
    ]
    return write_jsonl(path, records)


def write_problems(path, indices):
    return write_jsonl(path, [{"question": f"{i}+1", "answer": f"#### {i + 1}"} for i in indices])


def get_relative_names(files, root):
    return [Path(file).relative_to(root).as_posix() for file in files]


def get_questions(problems):
    return [problem["messages"][0]["content"] for problem in problems]


def read_stored_splits(run_directory):
    splits = json.loads((run_directory / "splits.json").read_text())
    keys = ("train", "validation", "test", "excluded")
    return {key: [Path(file).name for file in splits[key]] for key in keys if splits[key]}


def load_sft_data(lm, *sources, **flags):
    """Returns the data of `sft` for its `data`, `val_data` and `task_data`."""
    return SFTDataLoader(lm.tokenizer, SFTSettings(model="", out="", **flags), 32).load_data(
        *sources
    )


def write_documents(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, compression="none")
    else:
        write_jsonl(path, [{"text": text} for text in texts])


def read_documents(path, split):
    return [text for chunk in load_corpus(path, split) for text in chunk.read_documents()]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def decode_targets(lm, batches):
    ids = np.concatenate([targets[weights > 0] for _, targets, weights in batches])
    return lm.tokenizer.detokenize(ids[ids != lm.tokenizer.start_token_id])


def decode_first_epoch(lm, path, **options):
    dataset = kn.data.pretraining(path, lm, batch_size=1, **options)
    batches = itertools.takewhile(
        lambda item: dataset.get_token_usage(item[0])["epoch"] == 1, enumerate(dataset, 1)
    )
    return decode_targets(lm, [batch for _, batch in batches])


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("train.txt", "validation.txt", "test.txt"),
        ("TRAIN.TXT", "Valid.txt", "Test.md"),
        ("train_0.txt train_1.txt", "dev_part2.txt val7.txt", "test.003.txt"),
        ("a.txt", "val-shard-1.txt", "test-00000-of-00001-8c7c51afc6d45980.txt"),
        ("Train/a.txt", "val/en/a.txt", "en/test/a.txt"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("c4-train.00007-of-01024.txt", "c4-validation.00000-of-00008.txt", ""),
        ("train_sft-0-a1b2c3d4e5.txt", "val_sft-0-ffeeddccbb.txt", "test_sft.txt"),
        ("en_train/a.txt", "en_dev/a.txt", "en_test/a.txt"),
        ("web_dev_train.txt", "web_dev_val.txt", "web_dev_test.txt"),
        ("train/web_dev.txt web_dev/train.txt", "train/val.txt", "test/train.txt train/test.txt"),
        ("chats_train.txt device.txt latest.txt values.txt", "val.txt", ""),
        ("training.txt", "devset.txt", "eval.txt evaluation/a.txt testing.txt testset.txt"),
        ("TrainData.txt sunset.txt", "val_split.txt", "held-out.txt test_set.txt tests/a.txt"),
        ("wikiTraining.txt", "wikiValid.txt", "wiki_eval.txt"),
    ],
)
def test_names_assign_files_to_splits(tmp_path, train, validation, test):
    expected = [names.split() for names in (train, validation, test)]
    write_texts(tmp_path, dict.fromkeys(itertools.chain(*expected), "text"))
    splits = find_corpus_splits(tmp_path)
    actual = (splits.train, splits.validation, splits.test)
    assert [get_relative_names(files, tmp_path) for files in actual] == expected
    assert not splits.excluded and not splits.holdout


def test_data_path_itself_is_training_data(tmp_path, monkeypatch):
    write_texts(tmp_path, {"test/a.txt": "a" * 100, "test.txt": "b" * 100})
    assert read_documents(tmp_path / "test", "train") == ["a" * 95]
    assert read_documents(tmp_path / "test.txt", "train") == ["b" * 95]
    monkeypatch.chdir(tmp_path / "test")
    assert read_documents(".", "train") == ["a" * 95]


def test_test_split_is_fallback_for_validation(lm, tmp_path):
    write_texts(tmp_path, {"train.txt": "aaa", "test.txt": "ccc"})
    assert decode_targets(lm, kn.data.validation(tmp_path, lm)) == "ccc"
    assert decode_first_epoch(lm, tmp_path, split="all") == "aaa"
    with pytest.raises(ValueError, match=r"would train on test data .*test\.txt"):
        kn.data.pretraining(tmp_path, lm, split="validation")
    write_texts(tmp_path, {"valid.txt": "bbb"})
    assert decode_targets(lm, kn.data.validation(tmp_path, lm)) == "bbb"
    assert decode_first_epoch(lm, tmp_path) == "aaa"
    assert sorted(decode_first_epoch(lm, tmp_path, split="all")) == list("aaabbb")
    assert decode_targets(lm, kn.data.validation(tmp_path, lm, split="all")) == "cccaaabbb"


def test_directory_without_training_files_can_only_be_evaluated(lm, tmp_path):
    write_texts(tmp_path, {"test.txt": "ccc"})
    with pytest.raises(ValueError, match=r"no training data.*\(test\.txt\)"):
        kn.pretrain(tmp_path, tmp_path / "run")
    assert decode_targets(lm, kn.data.validation(tmp_path, lm)) == "ccc"


def test_tokenizer_learns_only_from_train_split(tmp_path, capsys):
    texts = {"train.txt": "cat " * 50, "val.txt": "dog " * 500, "test.txt": "zebra " * 500}
    corpus = write_texts(tmp_path / "corpus", texts)
    kn.train_tokenizer(corpus, tmp_path / "tokenizer", vocab_size=300)
    tokenizer = kn.NanochatTokenizer.from_preset(tmp_path / "tokenizer")
    assert [len(tokenizer(word)) for word in (" cat", " dog", " zebra")] == [1, 4, 6]
    expected = {"train": ["train.txt"], "validation": ["val.txt"], "test": ["test.txt"]}
    assert read_stored_splits(tmp_path / "tokenizer") == expected
    assert "train: train.txt\n  validation: val.txt\n  test: test.txt" in capsys.readouterr().err


def test_pretrain_and_eval_use_and_report_splits(tmp_path, capsys):
    texts = {"train.txt": "cat " * 200, "val.txt": "dog " * 200, "test.txt": "zebra " * 200}
    corpus = write_texts(tmp_path / "corpus", texts | {"old_dev.txt": "fox " * 50})
    summary = kn.pretrain(corpus, tmp_path / "run", **PRETRAIN_FLAGS)
    assert "test: test.txt\n  excluded: old_dev.txt" in capsys.readouterr().err
    assert read_stored_splits(tmp_path / "run") == {
        "train": ["train.txt"],
        "validation": ["val.txt"],
        "test": ["test.txt"],
        "excluded": ["old_dev.txt"],
    }
    tokenizer = kn.NanochatTokenizer.from_preset(tmp_path / "run")
    assert [len(tokenizer(word)) for word in (" cat", " dog", " zebra", " fox")] == [1, 4, 6, 4]
    scores = kn.evaluate(tmp_path / "run", "bpb", data=corpus, eval_tokens=256, dtype="float32")
    assert scores["bpb"]["score"] == pytest.approx(summary["val_bpb"], abs=1e-4)
    assert "validation: val.txt" in capsys.readouterr().err


def test_ambiguous_files_are_printed_and_not_trained_on(lm, tmp_path, capsys):
    write_texts(tmp_path, {"chats.txt": "a" * 80, "chats_test.txt": "b" * 20})
    assert decode_first_epoch(lm, tmp_path, split="all") == "a" * 80
    assert "validation: chats_test.txt" in capsys.readouterr().err
    assert read_documents(tmp_path, "validation") == ["b" * 20]


def test_ambiguous_files_over_one_fifth_are_rejected(tmp_path):
    # Neither compression nor `train` in another name may hide the ambiguity.
    write_texts(tmp_path, {"chats_train.txt": "a" * 7999})
    (tmp_path / "web_dev.txt.gz").write_bytes(gzip.compress(b"b" * 2000))
    with pytest.raises(ValueError, match=r"ambiguous: web_dev\.txt\.gz\. .*named train"):
        find_corpus_splits(tmp_path)


def test_sft_rejects_ambiguous_majority(tmp_path):
    write_conversations(tmp_path / "data" / "web_dev.jsonl", 400)
    write_conversations(tmp_path / "data" / "cooking.jsonl", 30)
    with pytest.raises(ValueError, match=r"ambiguous: web_dev\.jsonl\. .*--val-data"):
        kn.sft(BASE_PRESET, tmp_path / "run", tmp_path / "data", **SFT_FLAGS)
    assert not (tmp_path / "run").exists()


def test_training_data_is_held_out_without_split_names(tmp_path):
    for name in ("train-0", "train-1", "train-2"):
        pq.write_table(pa.table({"text": [name]}), tmp_path / f"{name}.parquet")
    assert read_documents(tmp_path, "train") == ["train-0", "train-1"]
    assert read_documents(tmp_path, "validation") == ["train-2"]
    texts = [f"{index:03d}" for index in range(100)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    assert read_documents(path, "train") == texts[:95]
    assert read_documents(path, "validation") == texts[95:]


@pytest.mark.parametrize("name", ["extra.jsonl", "web_dev.jsonl"])
def test_val_data_inside_data_is_not_trained_on(lm, tmp_path, monkeypatch, name):
    write_conversations(tmp_path / "data" / "chats.jsonl", 30)
    write_conversations(tmp_path / "data" / name, 20)
    monkeypatch.chdir(tmp_path)  # `data` is an absolute path and `val_data` a relative one.
    data = load_sft_data(lm, tmp_path / "data", f"data/{name}")
    assert (len(data.training), len(data.validation)) == (30, 20)
    data.splits.save_json(tmp_path)
    assert read_stored_splits(tmp_path) == {"train": ["chats.jsonl"], "validation": [name]}


def test_sft_rejects_val_data_equal_to_data(lm, tmp_path):
    path = write_conversations(tmp_path / "chats.jsonl", 30)
    with pytest.raises(ValueError, match=r"no training data.*chats\.jsonl"):
        load_sft_data(lm, path, path)


def test_builtin_tasks_validate_on_test_split(tmp_path):
    directory = write_tasks(tmp_path) / "gsm8k"
    for name in ("validation", "train_socratic", "test_socratic"):
        write_problems(directory / f"{name}.jsonl", [100])
    for path in (tmp_path, directory):
        splits = load_problems(path, validate=True)[2]
        assert splits.train == [directory / "train.jsonl"]
        assert splits.validation == [directory / "test.jsonl"]
    assert find_task_files("gsm8k", "test", tmp_path) == [directory / "test.jsonl"]


def test_sft_mixture_stores_task_splits(lm, tmp_path):
    task_directory = write_tasks(tmp_path / "tasks")
    load_sft_data(lm, None, None, task_directory, mmlu_epochs=0).splits.save_json(tmp_path)
    splits = json.loads((tmp_path / "splits.json").read_text())
    for key, split in (("train", "train"), ("validation", "test")):
        expected = [f"{task}/{split}.jsonl" for task in ("smoltalk", "gsm8k")]
        assert get_relative_names(splits[key], task_directory) == expected
    with pytest.raises(ValueError, match="both the train and the test split"):
        load_sft_data(lm, None, None, splits["train"][0])


@pytest.mark.parametrize("name", ["Test_0.jsonl", "test/0.jsonl", "math.test.jsonl"])
def test_task_files_follow_split_rule(tmp_path, name):
    write_problems(tmp_path / "math.train.jsonl", [0])
    path = write_problems(tmp_path / name, [1])
    assert find_task_files("gsm8k", "test", tmp_path) == [path]


def test_rl_directory_prefers_validation_split(tmp_path):
    for index, name in enumerate(("train", "val", "test")):
        write_problems(tmp_path / f"math_{name}.jsonl", [index])
    train, validation, _ = load_problems(tmp_path, validate=True)
    assert (get_questions(train), get_questions(validation)) == (["0+1"], ["1+1"])


def test_problem_holdout_has_no_training_question(tmp_path):
    train, validation, splits = load_problems(
        write_problems(tmp_path / "a.jsonl", [*range(5)] * 2), True
    )
    questions = set(get_questions(train)), set(get_questions(validation))
    assert list(map(len, questions)) == [4, 1] and set.isdisjoint(*questions)
    assert "validation: 2 of 10 problems, held out from train" in splits.format_summary()


@pytest.mark.verify
def test_rl_on_single_file_validates_on_unseen_problems(tmp_path, capsys):
    path = write_problems(tmp_path / "math.jsonl", [1, 2, 3, 4, 5] * 2)
    rewarded_questions = []

    def record_question(problem, reply):
        rewarded_questions.extend(get_questions([problem]))
        return len(reply)

    flags = RL_FLAGS | {"num_iterations": 5, "data": path, "eval_samples": 4}
    kn.rl(BASE_PRESET, tmp_path / "run", reward=record_question, **flags)
    # Validation samples four replies to each of two records, before and after training.
    validation = {*rewarded_questions[:8], *rewarded_questions[-8:]}
    train = set(rewarded_questions[8:-8])
    assert (len(train), len(validation)) == (4, 1) and train.isdisjoint(validation)
    assert "validation: 2 of 10 problems, held out from train" in capsys.readouterr().err
    assert json.loads((tmp_path / "run/splits.json").read_text())["holdout"] == "2 of 10 problems"


def test_rl_on_single_problem_requires_disabled_validation(tmp_path):
    path = write_problems(tmp_path / "math.jsonl", [1])
    with pytest.raises(ValueError, match="eval_every=-1"):
        load_problems(path, validate=True)
    assert get_questions(load_problems(path, validate=False)[0]) == ["1+1"]


@pytest.mark.parametrize(
    ("document_count", "document_size"), [(5, 450_000), (1, 2_500_000), (2, 1_500_000)]
)
def test_long_documents_leave_text_in_both_splits(tmp_path, document_count, document_size):
    texts = [letter * document_size for letter in "abcde"[:document_count]]
    path = write_jsonl(tmp_path / "books.jsonl", [{"text": text} for text in texts])
    train, validation = ("".join(read_documents(path, split)) for split in ("train", "validation"))
    assert train + validation == "".join(texts) and 0 < len(validation) <= len(train) / 4


def test_five_long_documents_give_training_and_validation_batches(lm, tmp_path):
    write_documents(path := tmp_path / "a.jsonl", [f"Tom saw {i} " * 45_000 for i in range(5)])
    assert "Tom saw" in decode_targets(
        lm, [next(iter(kn.data.pretraining(path, lm, batch_size=1)))]
    )
    assert decode_targets(lm, kn.data.validation(path, lm, max_tokens=64)).startswith("Tom saw 4")


@pytest.mark.parametrize(
    ("counts", "validation_count"),
    [
        ({"books": 10, "web": 590}, 30),
        ({"a/0": 400, "b/0": 200}, 30),
        ({"part-0": 10, "part-1": 590}, 30),
        ({"part-0": 400, "part-1": 200}, 200),
        ({"shard_00000": 299, "shard_06542": 301}, 301),
    ],
)
def test_last_shard_validates_only_in_a_series_of_which_it_is_not_most(
    tmp_path, counts, validation_count
):
    for name, count in counts.items():
        write_documents(tmp_path / f"{name}.parquet", [f"{index:0100d}" for index in range(count)])
    actual = check_splits(find_corpus_splits(tmp_path))
    assert actual["validation_documents"] == pytest.approx(validation_count, abs=1)
    assert actual["train_documents"] + actual["validation_documents"] == 600


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_long_last_document_is_divided_by_the_holdout(tmp_path, name):
    write_documents(tmp_path / name, ["a" * 100, "b" * 100, "c" * 9800])
    assert read_documents(tmp_path, "train") == ["a" * 100, "b" * 100, "c" * 9300]
    assert read_documents(tmp_path, "validation") == ["c" * 500]
    older_splits = dataclasses.replace(find_corpus_splits(tmp_path), is_from_older_run=True)
    assert load_split(older_splits, "validation")[0].read_documents() == ["c" * 9800]


def test_formats_in_different_directories_are_all_read(tmp_path):
    write_documents(tmp_path / "books" / "books.parquet", ["book"] * 10)
    write_documents(tmp_path / "web" / "web.jsonl", ["page"] * 590)
    (tmp_path / "cover.jpg").write_bytes(bytes(10**5))
    assert read_documents(tmp_path, "all") == ["book"] * 10 + ["page"] * 590


@pytest.mark.parametrize("name", ["web.jsonl", "web/a.jsonl.zst", "wiki_00", "docs/README.md"])
def test_skipping_much_of_a_corpus_is_an_error(tmp_path, name):
    write_documents(tmp_path / "books.parquet", ["book" * 5000])
    write_texts(tmp_path, {name: "a" * 4500})
    assert list(find_corpus_splits(tmp_path).skipped) == [tmp_path / name]
    write_texts(tmp_path, {name: "a" * 9000})
    with pytest.raises(ValueError, match=rf"% of the bytes in .* would be skipped: {name}"):
        find_corpus_splits(tmp_path)


@pytest.mark.parametrize(
    "links",
    [
        {"test": "b"},
        {"test.txt": "b/b.txt"},
        {"test": "b/b.txt"},
        {"eval/x.txt": "../b/b.txt"},
        {"c/x.txt": "../b/b.txt", "test": "c"},
        {"wiki_train": "a", "wiki_test": "b"},
    ],
    ids=str,
)
def test_data_behind_a_test_link_is_not_trained_on(tmp_path, links):
    write_texts(tmp_path, {"a/a.txt": "aaa", "b/b.txt": "bbb"})
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    assert read_documents(tmp_path, "train") == ["aaa"]
    assert set(read_documents(tmp_path, "validation")) == {"bbb"}


def test_link_does_not_move_test_data_to_another_split(tmp_path):
    write_texts(tmp_path, {"train.txt": "aaa", "test/a.txt": "bbb"})
    (tmp_path / "val").symlink_to("test")
    assert find_corpus_splits(tmp_path).test == [tmp_path / "test" / "a.txt"]


def generate_layout(directory, rng):
    """Writes unique documents under random names. Returns them by file, and the reserved files."""
    neutral_names = ["books", "web", "latest", "part-0", "part-1", "train", "wiki.training"]
    reserved_names = ["test", "eval", "Testing", "testset", "val", "dev_0", "wiki.test", "old_dev"]
    documents, reserved_files = {}, set()
    for index in range(rng.randint(1, 6)):
        names = rng.choices(neutral_names, k=rng.randint(1, 2))
        if is_reserved := rng.random() < 0.25:
            names = [
                *rng.choices(neutral_names[:5], k=rng.randrange(2)),
                rng.choice(reserved_names),
            ]
        path = directory / f"{'/'.join(names)}{rng.choice(['.parquet', '.jsonl'])}"
        lengths = rng.choices([50, 50, 50, 5000], k=rng.choice([2, 10, 100]))
        documents[path] = [f"<{index} {i}>".ljust(n, ".") for i, n in enumerate(lengths)]
        write_documents(path, documents[path])
        if is_reserved:
            reserved_files.add(path)
    if rng.random() < 0.3 and not (link := directory / "evaluation").exists():
        link.symlink_to(target := rng.choice(sorted(documents)))
        reserved_files.add(target)
    return documents, reserved_files


def test_each_document_is_in_one_split_or_accounted_for(tmp_path):
    accepted_count = 0
    for seed in range(200):
        documents, reserved_files = generate_layout(
            root := tmp_path / str(seed), random.Random(seed)
        )
        try:
            splits = find_corpus_splits(root)
            splits.check_training_files()
        except ValueError as error:
            assert re.search("would be skipped|is ambiguous|no training data", str(error)), seed
            continue
        accepted_count += 1
        test = set(splits.test) - set(splits.validation)
        skipped = splits.skipped.keys() & documents
        listed_files = [*splits.train, *splits.validation, *test, *splits.excluded, *skipped]
        assert sorted(listed_files) == sorted(documents), seed
        assert reserved_files.isdisjoint(splits.train), seed
        train, validation = ("".join(read_documents(root, s)) for s in ("train", "validation"))
        used_files = [*splits.train, *splits.validation]
        assert train + validation == "".join(text for f in used_files for text in documents[f]), (
            seed
        )
        if reserved_files.isdisjoint(splits.validation):
            assert 0 < len(validation) <= len(train), seed
    assert accepted_count > 80


def copy_shards(directory, names):
    """Copies the shards of the stored `pretrain_keep` run, which trained on the first two."""
    (directory / "shards").mkdir(parents=True)
    for source, name in zip(sorted(FIXTURE_DIRECTORY.glob("shards/*")), names, strict=True):
        shutil.copyfile(source, directory / "shards" / f"{name}.parquet")
    return directory


def test_stored_pretrain_run_resumes_only_on_same_split(tmp_path):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "pretrain_keep", tmp_path / "run")
    stored_files = read_files(run_directory)
    wrong_split = copy_shards(tmp_path / "wrong", ["test-0", "test-1", "train-0"])
    with pytest.raises(ValueError, match=r"other splits.*Its weights still load"):
        formats.train_run("pretrain_keep", wrong_split, run_directory)
    with pytest.raises(ValueError, match="other splits"):
        formats.train_run("pretrain_keep", wrong_split, tmp_path / "new", resume_from=run_directory)
    other_data = copy_shards(tmp_path / "other", ["train-1", "test-0", "train-0"])
    with pytest.raises(ValueError, match="other settings: data was"):
        formats.train_run("pretrain_keep", other_data, run_directory)
    assert read_files(run_directory) == stored_files

    same_split = copy_shards(tmp_path / "same", ["train-0", "train-1", "validation-0"])
    formats.train_run("pretrain_keep", same_split, run_directory)
    with np.load(FIXTURE_DIRECTORY / "expected" / "pretrain_keep.npz") as expected:
        losses = formats.read_metric(run_directory, "loss")
        np.testing.assert_allclose(losses, expected["losses"], rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="other settings: data was"):
        formats.train_run("pretrain_keep", wrong_split, run_directory)


def test_stored_sft_run_on_wrong_split_is_reported(tmp_path):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "sft", tmp_path / "run")
    lines = (FIXTURE_DIRECTORY / "chats.jsonl").read_text().splitlines(keepends=True)
    # Release 0.2.0 read both files as training data, in this order.
    texts = {"train/a.jsonl": "".join(lines[:50]), "train/test.jsonl": "".join(lines[50:])}
    data = write_texts(tmp_path / "data", texts)
    with pytest.raises(ValueError, match="other splits"):
        kn.sft(BASE_PRESET, run_directory, data, **formats.COMMON_FLAGS, **formats.SFT_FLAGS)


@pytest.mark.verify
def test_stored_rl_run_on_single_file_resumes_only_without_validation(tmp_path):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "rl", tmp_path / "run")
    # In this order, upstream's shuffle gives the problems of the stored run.
    indices = np.argsort(np.random.default_rng(42).permutation(len(formats.RL_PROBLEMS)))
    records = [{"question": formats.RL_PROBLEMS[index], "answer": "#### 1"} for index in indices]
    flags = formats.COMMON_FLAGS | formats.RL_FLAGS | {"reward": formats.compute_length_reward}
    flags["data"] = write_jsonl(tmp_path / "math.jsonl", records)
    with pytest.raises(ValueError, match="other splits"):
        kn.rl(BASE_PRESET, run_directory, **flags)
    kn.rl(BASE_PRESET, run_directory, **flags, eval_every=-1)
    with np.load(FIXTURE_DIRECTORY / "expected" / "rl.npz") as expected:
        assert formats.read_metric(run_directory, "reward") == expected["reward"].tolist()


@requires_cases
def test_splits_parquet_case_trains_on_train_only(lm):
    corpus = CORPORA_DIRECTORY / "splits_parquet"
    train, test = (
        pq.read_table(corpus / f"{split}-00000-of-00001.parquet")["text"].to_pylist()
        for split in ("train", "test")
    )
    assert read_documents(corpus, "train") == train
    assert sorted(decode_first_epoch(lm, corpus)) == sorted("".join(train))
    assert decode_targets(lm, kn.data.validation(corpus, lm)) == "".join(test)


@requires_cases
def test_splits_text_case_trains_on_train_and_validates_on_valid(lm):
    corpus = CORPORA_DIRECTORY / "splits_text"
    train, valid = ((corpus / f"{split}.txt").read_text().strip() for split in ("train", "valid"))
    assert read_documents(corpus, "train") == [train]
    assert sorted(decode_first_epoch(lm, corpus)) == sorted(train)
    assert decode_targets(lm, kn.data.validation(corpus, lm)) == valid
