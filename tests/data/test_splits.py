"""The split rule, and its use by each command."""

import gzip
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import stored_formats as formats
from helpers import write_jsonl, write_tasks

import keras_nanochat as kn
from keras_nanochat.data.discovery.corpus import find_corpus_splits, load_corpus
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
def test_val_data_inside_data_is_not_trained_on(tmp_path, monkeypatch, name):
    write_conversations(tmp_path / "data" / "chats.jsonl", 30)
    write_conversations(tmp_path / "data" / name, 20)
    monkeypatch.chdir(tmp_path)  # `data` is an absolute path and `val_data` a relative one.
    summary = kn.sft(BASE_PRESET, "run", tmp_path / "data", val_data=f"data/{name}", **SFT_FLAGS)
    assert summary["conversations"] == 30 and "val_bpb" in summary
    assert read_stored_splits(tmp_path / "run") == {"train": ["chats.jsonl"], "validation": [name]}


def test_sft_rejects_val_data_equal_to_data(tmp_path):
    path = write_conversations(tmp_path / "chats.jsonl", 30)
    with pytest.raises(ValueError, match=r"no training data.*chats\.jsonl"):
        kn.sft(BASE_PRESET, tmp_path / "run", path, val_data=path)


def test_builtin_tasks_validate_on_test_split(tmp_path):
    directory = write_tasks(tmp_path) / "gsm8k"
    for name in ("validation", "train_socratic", "test_socratic"):
        write_problems(directory / f"{name}.jsonl", [100])
    for path in (tmp_path, directory):
        splits = load_problems(path, validate=True)[2]
        assert splits.train == [directory / "train.jsonl"]
        assert splits.validation == [directory / "test.jsonl"]
    assert find_task_files("gsm8k", "test", tmp_path) == [directory / "test.jsonl"]


def test_sft_mixture_stores_task_splits(tmp_path):
    task_directory = write_tasks(tmp_path / "tasks")
    flags = SFT_FLAGS | {"mmlu_epochs": 0, "chatcore_every": -1, "eval_every": -1}
    kn.sft(BASE_PRESET, tmp_path / "run", task_data=task_directory, **flags)
    splits = json.loads((tmp_path / "run" / "splits.json").read_text())
    for key, split in (("train", "train"), ("validation", "test")):
        expected = [f"{task}/{split}.jsonl" for task in ("smoltalk", "gsm8k")]
        assert get_relative_names(splits[key], task_directory) == expected
    with pytest.raises(ValueError, match="both the train and the test split"):
        kn.sft(BASE_PRESET, tmp_path / "new", task_data=splits["train"][0], **flags)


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


def test_pretrain_accepts_five_long_documents(tmp_path):
    documents = [{"text": f"Tom saw {index} " * 45_000} for index in range(5)]
    path = write_jsonl(tmp_path / "books.jsonl", documents)
    summary = kn.pretrain(path, tmp_path / "run", tokenizer=str(BASE_PRESET), **PRETRAIN_FLAGS)
    assert summary["finished"] and np.isfinite(summary["val_bpb"])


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
