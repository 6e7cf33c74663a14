"""A speedrun of the smallest model, stopped, copied and killed."""

import json
import shutil
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_hub import connect_to_hub
from helpers import (
    SHARED_DATA_DIRECTORY,
    format_flags,
    generate_conversations,
    generate_stories,
    generate_task_records,
    needs_shared,
    read_jsonl,
    run_cli,
    write_jsonl,
    write_tasks,
)
from mock_bucket import serve_bucket  # noqa: F401

import keras_nanochat as kn
from keras_nanochat.commands.speedrun import Speedrun, hardware, plan
from keras_nanochat.commands.speedrun.plan import Throughput
from keras_nanochat.data.discovery.climbmix import CORPORA
from keras_nanochat.data.tasks import toy
from keras_nanochat.run_store import storage
from keras_nanochat.run_store.layout import find_latest_checkpoint, read_marker


@pytest.fixture
def flags(corpus, tmp_path, monkeypatch):
    """The budget is ample, so that the amount of data sets the steps, and not the clock."""
    speed = Throughput(1e12, 1.0, 1)
    monkeypatch.setattr(hardware, "measure_throughput", lambda **flags: speed)
    chats = write_jsonl(tmp_path / "chats.jsonl", generate_conversations(200))
    data = corpus / "shard_00000.parquet"
    return {"budget": "1h", "data": data, "chat_data": chats, "depth": 1, "dtype": "float32"}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.one_backend
def test_errors_precede_training_and_keep_existing_files(flags, tmp_path, capsys, monkeypatch):
    out = tmp_path / "out"
    invalid = write_jsonl(tmp_path / "invalid.jsonl", [{"messages": [{"role": "robot"}]}])
    with pytest.raises(ValueError, match=r"invalid\.jsonl, line 1"):
        kn.speedrun(out, **flags | {"chat_data": invalid})
    with pytest.raises(FileNotFoundError, match="no test split of mmlu"):
        kn.speedrun(out, **flags, tasks="mmlu", task_data=tmp_path / "absent")
    assert "there is no GPU or TPU" in capsys.readouterr().err
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"The speedrun's output needs .* GB free"):
        kn.speedrun(out, **flags)
    with pytest.raises(FileNotFoundError, match="no complete speedrun in"):
        kn.speedrun(out, **flags, resume_from=tmp_path / "absent")
    path = write_jsonl(out / "tokenizer" / "notes.jsonl", ["the user's own"])
    with pytest.raises(FileExistsError, match="holds tokenizer"):
        kn.speedrun(out, **flags)
    assert [p for p in read_files(out) if p.suffix != ".lock"] == [path]


@pytest.mark.one_backend
def test_evaluation_that_would_exceed_time_limit_is_left_to_the_next_call(
    flags, tmp_path, monkeypatch
):
    for name in ("_train_tokenizer", "_run_pretraining", "_run_finetuning"):
        monkeypatch.setattr(Speedrun, name, lambda self: True)
    flags |= {"tasks": "arc_easy", "task_data": write_tasks(tmp_path / "tasks")}
    result = kn.speedrun(tmp_path / "out", **flags, time_limit="2m")
    assert result["plan"]["stage_seconds"]["evaluation"] > 120
    assert (result["stage"], result["scores"]) == ("evaluation", {})


@pytest.mark.one_backend
def test_tiny_speedrun_ends_in_a_model_that_chats(flags, tmp_path, monkeypatch, capsys):
    """It runs on a mock Drive, which completes the base model's upload during fine-tuning."""
    run_finetuning, base_checkpoints = Speedrun._run_finetuning, tmp_path / "out/base/checkpoints"

    def upload_and_finetune(self):
        assert find_latest_checkpoint([base_checkpoints])
        monkeypatch.setattr(storage, "DRIVE_UPLOAD_SECONDS", 0)
        is_finished = run_finetuning(self)
        assert not find_latest_checkpoint([base_checkpoints])
        return is_finished

    monkeypatch.setattr(storage, "DRIVE_DIRECTORIES", [tmp_path.resolve()])
    monkeypatch.setattr(Speedrun, "_run_finetuning", upload_and_finetune)
    monkeypatch.setattr(plan, "GENERATED_TOKENS", 7500)
    monkeypatch.setattr(plan, "MIN_BATCH_TOKENS", 512)
    del flags["chat_data"], flags["dtype"]
    result = kn.speedrun(tmp_path / "out", **flags)
    assert "Training in float32" in capsys.readouterr().err
    assert result["finished"] and result["scores"].keys() == {"arithmetic"}
    assert result["pretraining_val_bpb"] < 1 and all(result["base_samples"].values())
    lm = kn.from_preset(result["model"])
    assert lm.is_chat_model and lm.recipe.recipe == "fast"
    assert lm.chat("Hello!", max_new_tokens=192, seed=0) == result["replies"]["Hello!"] != ""


@pytest.mark.one_backend
def test_generated_requests_name_a_topic_of_their_reply():
    texts = [
        f"Once there was a {x}. The {x} was there. It ran <<away" for x in ("dog", "cat", "fox")
    ]
    generator = toy.CorpusQuestionGenerator(texts, max_reply_characters=100)
    pairs = {generator.generate_text() for _ in range(500)}
    assert ("Tell me a story about a dog.", "Once there was a dog. The dog was there.") in pairs
    assert all("fox" in reply for request, reply in pairs if "fox" in request)


@pytest.mark.verify
def test_time_limit_and_resume_from_end_in_a_chat_model(flags, tmp_path):
    flags |= {"tasks": "arc_easy", "task_data": write_tasks(tmp_path / "tasks")}
    directories = (tmp_path / f"session_{index}" for index in range(10))
    previous = None

    def run_session(**options):
        """Continues from a read-only directory, which must not change and is then deleted."""
        nonlocal previous
        before = previous and read_files(previous)
        for path in before or ():
            path.chmod(0o444)
        result = kn.speedrun(out := next(directories), **flags, **options, resume_from=previous)
        if previous:
            assert read_files(previous) == before
            shutil.rmtree(previous)
        previous = out
        return result

    assert run_session(time_limit="0s")["stage"] == "pretraining"
    with pytest.raises(ValueError, match="has not saved a checkpoint yet"):
        kn.from_preset(previous)
    assert run_session(time_limit="0s")["stage"] == "pretraining"
    assert not kn.from_preset(previous).is_chat_model
    with pytest.raises(ValueError, match="seed was 0 and is 1"):
        kn.speedrun(previous, **flags, seed=1)
    result = run_session()
    assert result["finished"] and result["scores"].keys() == {"arc_easy"} and result["replies"]
    copied = run_session()
    assert copied["replies"] == result["replies"] and copied["val_bpb"] == result["val_bpb"]

    assert isinstance(kn.from_preset(previous).chat("Tom", temperature=0), str)
    assert kn.from_preset(previous).is_chat_model and not list(previous.rglob("step_*"))
    steps = [record["step"] for record in read_jsonl(previous / "base" / "metrics.jsonl")]
    assert steps == list(range(1, result["plan"]["max_steps"] + 1))
    page = (previous / "report.html").read_text()
    assert all(text in page for text in ("Pretraining", "Fine-tuning", "arc_easy", "Hello!"))


def serialize_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), buffer := pa.BufferOutputStream())
    return buffer.getvalue().to_pybytes()


@pytest.mark.verify
@pytest.mark.one_backend
def test_default_data_is_downloaded_as_needed_into_a_bucket_run(hub, bucket, tmp_path, monkeypatch):
    connect_to_hub(hub, monkeypatch)
    shard = serialize_parquet([{"text": text} for text in generate_stories(300)])
    chats = serialize_parquet([{"messages": chat} for chat in generate_conversations(150)])
    problems = serialize_parquet(generate_task_records()["arc_easy"]["test"])
    shard_names = [f"shard_{index:05d}.parquet" for index in (0, 1, 6542)]
    chat_names = [f"data/train-0000{index}.parquet" for index in (0, 1)]
    hub.repositories |= {
        "datasets/karpathy/climbmix-400b-shuffle": dict.fromkeys(shard_names, shard),
        "datasets/HuggingFaceTB/smol-smoltalk": dict.fromkeys(chat_names, chats),
        "datasets/allenai/ai2_arc": {"ARC-Easy/test-00000.parquet": problems},
    }
    # So low a speed plans a few steps, of which the real speed completes the maximum.
    speed = Throughput(1e7, 1.0, 1)
    monkeypatch.setattr(hardware, "measure_throughput", lambda **flags: speed)
    monkeypatch.setattr(plan, "MIN_STEPS", 1)
    monkeypatch.setattr(plan, "MAX_SMALL_DEPTH", 0)
    flags = {"budget": "30m", "download_directory": tmp_path / "shards", "dtype": "float32"}
    for _ in range(2):
        result = kn.speedrun("gs://bucket/first", **flags, time_limit="0s")
    assert not kn.from_preset(result["model"]).is_chat_model
    result = kn.speedrun("gs://bucket/second", **flags, resume_from="gs://bucket/first")
    assert result["finished"] and result["scores"].keys() == {"arc_easy"}
    fetched_names = {name for name in hub.fetched if name.endswith(".parquet")}
    assert fetched_names == {*shard_names[::2], chat_names[0], "ARC-Easy/test-00000.parquet"}
    assert kn.from_preset("gs://bucket/second").is_chat_model
    assert not [path for path in bucket.store if "second" in path and "step_" in path]


@pytest.mark.verify
@pytest.mark.one_backend
def test_small_model_downloads_only_tinystories(hub, tmp_path, monkeypatch):
    connect_to_hub(hub, monkeypatch)
    stories = CORPORA["tinystories"]
    shard = serialize_parquet([{"text": text} for text in generate_stories(300)])
    hub.repositories[f"datasets/{stories.repository}"] = dict.fromkeys(stories.file_names, shard)
    monkeypatch.setattr(hardware, "measure_throughput", lambda **flags: Throughput(1e7, 1.0, 1))
    monkeypatch.setattr(plan, "MIN_STEPS", 1)
    result = kn.speedrun(tmp_path / "out", "30m", download_directory=tmp_path / "shards")
    assert result["finished"] and result["scores"].keys() == {"arithmetic"}
    assert set(hub.fetched) == {stories.file_names[0], stories.file_names[-1]}


@pytest.mark.verify
def test_kill_in_each_stage_loses_only_the_work_since_the_last_checkpoint(flags, tmp_path):
    out, log_path = tmp_path / "out", tmp_path / "log"
    command = [sys.executable, "-m", "keras_nanochat", "speedrun", "--save-interval=0s"]
    command += format_flags(**flags, out=out)
    stage_directories = {"pretraining": out / "base", "fine-tuning": out}
    saved_records = {}

    def find_checkpoint(stage):
        return find_latest_checkpoint([stage_directories[stage] / "checkpoints"])

    for stage in ("tokenizer", "pretraining", "fine-tuning", "evaluation"):
        with log_path.open("w") as log, subprocess.Popen(command, stderr=log) as process:
            while f"of 4: {stage}" not in log_path.read_text() or (
                stage in stage_directories and not find_checkpoint(stage)
            ):
                assert process.poll() is None, log_path.read_text()
                time.sleep(0.005)
            process.kill()
        if stage in stage_directories:
            step = read_marker(find_checkpoint(stage))["step"]
            saved_records[stage] = read_jsonl(find_checkpoint(stage) / "files" / "metrics.jsonl")
            assert len(saved_records[stage]) == step
    result = kn.speedrun(out, **flags)
    assert result["finished"] and result["replies"]
    for stage, expected in saved_records.items():  # A repeated step would have another speed.
        records = read_jsonl(stage_directories[stage] / "metrics.jsonl")
        assert records[: len(expected)] == expected
        assert [record["step"] for record in records] == list(range(1, len(records) + 1))


@needs_shared
@pytest.mark.verify
@pytest.mark.xla_optimized
@pytest.mark.one_backend
def test_ten_minutes_give_a_model_that_greets_adds_and_tells_stories(tmp_path):
    flags = format_flags(data=SHARED_DATA_DIRECTORY / "demo", budget="10m", out=tmp_path)
    result = json.loads(run_cli("speedrun", *flags, "--json").stdout)
    assert result["finished"] and result["pretraining_val_bpb"] < 2 and result["val_bpb"] < 4
    greeting, addition, story = result["replies"].values()
    assert greeting.startswith("Hello!") and "<<347+12=359>>" in addition and "dog" in story


@needs_shared
@pytest.mark.verify
@pytest.mark.one_backend
@pytest.mark.xla_optimized
def test_short_runs_are_stable_across_seeds_and_in_float16(tmp_path):
    flags = {"depth": 3, "head_dim": 32, "vocab_size": 700, "max_seq_len": 128, "sample_every": -1}
    flags |= {"total_batch_size": 2048, "num_iterations": 60, "eval_tokens": 65536, "eager": True}

    def measure_bpb(seed, dtype):
        data, out = SHARED_DATA_DIRECTORY / "demo", tmp_path / f"{dtype}_{seed}"
        return kn.pretrain(data, out, seed=seed, dtype=dtype, **flags)["val_bpb"]

    scores = [measure_bpb(seed, "float32") for seed in range(4)]
    print(scores, float16_score := measure_bpb(0, "float16"))
    assert max(scores) < 2.5 and max(scores) - min(scores) < 0.03
    assert float16_score == pytest.approx(scores[0], rel=0.01)
