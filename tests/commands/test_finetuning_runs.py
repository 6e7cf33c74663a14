"""The data sources, summaries and run identity of `sft` and `rl`."""

import json
import shutil
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import stored_formats
from fsspec.implementations.memory import MemoryFileSystem
from helpers import (
    BACKEND,
    assert_same_weights,
    build_tiny_lm,
    format_flags,
    generate_conversations,
    run_cli,
    run_script,
    to_numpy,
    write_jsonl,
)

import keras_nanochat as kn
from keras_nanochat.cli.main import main
from keras_nanochat.commands.sft import SFTDataLoader
from keras_nanochat.config.commands.finetuning import RLSettings, SFTSettings
from keras_nanochat.data.conversations.records import SkippedRecords
from keras_nanochat.data.discovery.splits import select_holdout_indices
from keras_nanochat.data.tasks.problems import load_prompts

RELEASE_DIRECTORY = Path(__file__).parents[1] / "reference" / "release_0.2.0"
CHATS = generate_conversations(40)
SFT_FLAGS = {"num_iterations": 2, "total_batch_size": 64, "sample_every": -1, "eager": True}
RL_FLAGS = {"examples_per_step": 2, "num_samples": 2, "max_new_tokens": 2, "eager": True}
PROBLEMS = [{"question": f"{index}+1", "answer": index + 1} for index in range(6)]
# These do not depend on the backend, and compilation makes them several times slower on JAX.
pytestmark = [pytest.mark.verify] if BACKEND == "jax" else []


def build_lm():
    return build_tiny_lm(num_layers=1)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A run that was stopped, and then resumed without validation on its partly trained model."""
    directory, lm = tmp_path_factory.mktemp("sft"), build_lm()
    assert not kn.sft(lm, directory, CHATS, time_limit="0s", **SFT_FLAGS)["finished"]
    return directory, lm, kn.sft(lm, directory, CHATS, eval_every=-1, **SFT_FLAGS)


def test_resuming_without_validation_keeps_the_holdout(finished_run):
    summary = finished_run[2]
    assert summary["finished"] and summary["tokens_not_reached"] > 0
    assert (summary["conversations"], summary["validation_conversations"]) == (38, 2)


def test_finished_run_gives_its_weights_to_a_model_in_memory(finished_run):
    directory, trained_lm, _ = finished_run
    for lm in (build_lm(), trained_lm):
        assert kn.sft(lm, directory, CHATS, **SFT_FLAGS)["finished"] and lm.is_chat_model
        assert_same_weights(lm, kn.from_preset(directory))


def test_finished_run_rejects_other_data_and_other_weights(finished_run):
    directory, lm = finished_run[0], build_lm()
    weighted_chats = [[*chat, chat[0], chat[1] | {"weight": 0}] for chat in CHATS]
    with pytest.raises(ValueError, match="data was"):
        kn.sft(lm, directory, weighted_chats, **SFT_FLAGS)
    value = to_numpy(weight := lm.backbone.weights[0]).copy()
    value.flat[value.argmin()] -= 1  # Every maximum stays the same.
    weight.assign(value)
    with pytest.raises(ValueError, match="model identity was"):
        kn.sft(lm, directory, CHATS, **SFT_FLAGS)


@pytest.mark.verify
def test_finished_lora_run_gives_its_adapters_to_a_model_in_memory(tmp_path):
    trained_lm, lm = build_lm(), build_lm()
    for model in (trained_lm, trained_lm, lm):
        kn.sft(model, tmp_path, CHATS, lora_rank=2, eval_every=-1, **SFT_FLAGS)
    assert lm.backbone.get_lora_layers()
    assert_same_weights(lm, trained_lm)


def test_sft_skips_invalid_records_and_starts_from_an_unfinished_run(tmp_path, capsys):
    records = [{"messages": chat, "id": 1} for chat in CHATS[:4]]
    path = write_jsonl(tmp_path / "chats.jsonl", [*records, {"text": "a"}, None])
    base = shutil.copytree(RELEASE_DIRECTORY / "pretrain_crop", tmp_path / "base")
    arguments = ["sft", str(base), f"--data={path}", f"--out={tmp_path / 'run'}", "--eager"]
    arguments += ["--num-iterations=1", "--sample-every=-1", "--json"]
    with pytest.raises(SystemExit):
        main(arguments)
    assert "chats.jsonl, line 5: Its fields are ['text']" in capsys.readouterr().err
    main([*arguments, "--skip-invalid"])
    output = capsys.readouterr()
    summary = json.loads(output.out)
    assert [summary[key] for key in ("conversations", "records_invalid", "records_empty")] == [
        4,
        1,
        1,
    ]
    assert summary["unused_fields"] == {"id": 4} and summary["train_files"] == 1
    assert "step 3 of 6" in output.err and "optimizer starts from its state" in output.err


@pytest.mark.parametrize("has_usable_training_data", [True, False])
def test_holdout_has_a_target_and_leaves_one_for_training(has_usable_training_data):
    long_chat = [{"role": "user", "content": "a " * 99}, CHATS[0][1]]
    [holdout_index] = select_holdout_indices(20)
    chats = [
        long_chat if (index == holdout_index) == has_usable_training_data else CHATS[index]
        for index in range(20)
    ]
    loader = SFTDataLoader(build_lm().tokenizer, SFTSettings(model="", out=""), 32)
    data = loader.load_data(chats)
    assert any(record.has_target(32) for record in data.training)
    assert [record.has_target(32) for record in data.validation] == [
        True
    ] * has_usable_training_data


def test_data_and_validation_data_may_be_tables_lists_and_urls(tmp_path, monkeypatch):
    pandas = pytest.importorskip("pandas")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    records = [{"messages": chat} for chat in CHATS]
    with fsspec.open("memory://finetuning/chats.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records[:3])
    loader = SFTDataLoader(build_lm().tokenizer, SFTSettings(model="", out=""), 32)
    for val_data in ("memory://finetuning/chats.jsonl", CHATS[:3], pandas.DataFrame(records[:3])):
        data = loader.load_data(pandas.DataFrame(records), val_data)
        assert (len(data.training), len(data.validation)) == (40, 3)


def test_release_run_whose_batches_changed_is_explained(tmp_path):
    """Release 0.2.0 ignored `weight`, so it stored the same fingerprint for these records."""
    directory = shutil.copytree(RELEASE_DIRECTORY / "sft", tmp_path / "run")
    records = [json.loads(x) for x in (RELEASE_DIRECTORY / "chats.jsonl").read_text().splitlines()]
    for record in records:
        (record["messages"] if isinstance(record, dict) else record)[-1]["weight"] = 0.5
    path = write_jsonl(tmp_path / "chats.jsonl", records)
    flags = stored_formats.COMMON_FLAGS | stored_formats.SFT_FLAGS
    with pytest.raises(ValueError, match=r"release 0\.2\.0 read them into other splits or batches"):
        kn.sft(RELEASE_DIRECTORY / "base", directory, path, **flags)
    assert kn.from_preset(directory).is_chat_model


def test_rl_epoch_reaches_every_problem():
    settings = RLSettings(model="", out="", examples_per_step=4)
    assert [settings.compute_steps_per_epoch(count) for count in (1, 4, 5, 9)] == [1, 1, 2, 3]


def test_rl_resumes_with_its_holdout_and_rejects_other_answers(tmp_path):
    pandas = pytest.importorskip("pandas")
    table, lm = pandas.DataFrame(PROBLEMS), build_lm()
    summary = kn.rl(lm, tmp_path, table, time_limit="0s", eval_samples=1, **RL_FLAGS)
    assert (summary["problems"], summary["problems_not_reached"]) == (5, 3)
    generated_tokens = summary["reply_tokens"] * 4
    speed = generated_tokens / summary["step_seconds"]
    assert summary["tokens_per_second"] == pytest.approx(speed, abs=0.06, rel=1e-3)
    summary = kn.rl(lm, tmp_path, data=table, eval_every=-1, **RL_FLAGS)
    assert summary["finished"] and summary["step"] == 3 and "problems_not_reached" not in summary
    assert kn.rl(new_lm := build_lm(), tmp_path, table, **RL_FLAGS)["finished"]
    assert new_lm.is_chat_model
    with pytest.raises(ValueError, match="problems identity was"):
        kn.rl(build_lm(), tmp_path, table.assign(answer=0), **RL_FLAGS)
    with pytest.raises(ValueError, match="reward code was None"):
        kn.rl(build_lm(), tmp_path, data=table, reward=lambda problem, reply: 0, **RL_FLAGS)


def test_release_rl_run_keeps_its_step_count(tmp_path):
    """The stored run's 6 steps are also 3 epochs of 5 problems, in full batches of 2."""
    directory = shutil.copytree(RELEASE_DIRECTORY / "rl", tmp_path / "rl")
    [path] = directory.glob("checkpoints/*/run.json")
    marker, flags = json.loads(path.read_text()), {"num_epochs": 3, "num_iterations": -1}
    path.write_text(json.dumps(marker | {"settings": marker["settings"] | flags}))
    summary = stored_formats.train_run("rl", RELEASE_DIRECTORY, directory, **flags)
    assert summary["finished"] and summary["step"] == 6


def test_custom_problems_keep_their_fields_and_validation_split(tmp_path):
    for split, records in (("train", PROBLEMS[:4]), ("test", PROBLEMS[4:])):
        write_jsonl(tmp_path / f"{split}.jsonl", [*records, {"text": "a"}])
    with pytest.raises(ValueError, match=r"train.jsonl, line 5: Its fields are"):
        load_prompts(tmp_path, True, SkippedRecords())
    train, validation, _ = load_prompts(tmp_path, True, skipped := SkippedRecords(True))
    assert (train, validation, skipped.invalid_count) == (PROBLEMS[:4], PROBLEMS[4:], 2)


@pytest.mark.verify
def test_sft_resumes_from_a_bucket(tmp_path, monkeypatch):
    class MockBucket(MemoryFileSystem):
        protocol = "gs"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", MockBucket)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    MockBucket().pipe("gs://sft/chats.json", json.dumps(CHATS).encode())
    arguments = "gs://sft/run", "gs://sft/chats.json"
    assert not kn.sft(build_lm(), *arguments, time_limit="0s", **SFT_FLAGS)["finished"]
    trained_lm, lm = build_lm(), build_lm()
    for model in (trained_lm, lm):
        assert kn.sft(model, *arguments, **SFT_FLAGS)["model"] == "gs://sft/run/model"
    assert_same_weights(lm, trained_lm)


@pytest.mark.verify
def test_hub_tasks_are_streamed_and_dataset_ids_are_read(hub, tmp_path):
    pq.write_table(pa.table({"messages": CHATS[:3]}), tmp_path / "shard")
    names = [f"data/train-0000{index}-of-00002.parquet" for index in range(2)]
    repository = "HuggingFaceTB/smol-smoltalk"
    hub.repositories[f"datasets/{repository}"] = dict.fromkeys(
        names, (tmp_path / "shard").read_bytes()
    )
    script = "from keras_nanochat.data.tasks.tasks import stream_task\n"
    script += "print(next(stream_task('smoltalk', 'train'))['messages'])"
    assert run_script(script, **hub.environment).stdout.strip() == str(CHATS[0])
    assert [name for name in hub.fetched if name] == names[:1]
    flags = format_flags(data=repository, out=tmp_path / "run", num_iterations=1, sample_every=-1)
    result = run_cli("sft", "nanochat_demo", *flags, "--eager", "--json", **hub.environment)
    assert json.loads(result.stdout)["conversations"] == 6
