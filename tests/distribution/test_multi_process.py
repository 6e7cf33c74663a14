"""Two processes with a loopback coordinator."""

import concurrent.futures
import itertools
import signal
import socket

import jax
import numpy as np
import pytest
from helpers import (
    TOY_FLAGS,
    build_tiny_lm,
    format_flags,
    jax_only,
    read_jsonl,
    run_cli,
    run_script,
    write_tasks,
)

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.data.readers.chunks import CorpusChunk

pytestmark = jax_only


def run_two_processes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"

    def host(index):
        hosts = format_flags(coordinator=coordinator, num_processes=2, process_id=index)
        return run_cli(*arguments, *hosts, JAX_NUM_CPU_DEVICES="2")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(host, range(2)))


@pytest.mark.verify
def test_two_processes_match_one_and_resume(corpus, tmp_path):
    settings = TOY_FLAGS | {"num_iterations": 14, "dtype": "float32", "packing": "crop"}
    one = kn.pretrain(corpus, tmp_path / "one", **settings, streams=2)
    arguments = ["pretrain", *format_flags(**settings, data=corpus, out=tmp_path / "two")]
    assert "Saved step 10 of 14" in run_two_processes(*arguments, "--time-limit=0s")[0].stderr
    moved = kn.pretrain(corpus, tmp_path / "moved", **settings, resume_from=tmp_path / "two")
    assert "Resuming after step 10" in run_two_processes(*arguments)[1].stderr

    expected = [record["loss"] for record in read_jsonl(tmp_path / "one" / "metrics.jsonl")]
    weights = kn.from_preset(tmp_path / "one").get_weights()
    for run in (tmp_path / "two", tmp_path / "moved"):
        records = read_jsonl(run / "metrics.jsonl")
        np.testing.assert_allclose([record["loss"] for record in records], expected, atol=1e-5)
        assert records[-1]["val_bpb"] == pytest.approx(one["val_bpb"], abs=1e-5)
        for actual, reference in zip(kn.from_preset(run).get_weights(), weights, strict=True):
            # Untrained scalars have a true gradient of zero, whose rounding AdamW amplifies.
            if actual.ndim:
                np.testing.assert_allclose(actual, reference, rtol=0, atol=1e-4)
    assert moved["tokens_dropped"] == one["tokens_dropped"]


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_processes_read_disjoint_shards_of_the_same_batches(corpus, monkeypatch, packing):
    lm, read, documents = build_tiny_lm(trained=False), [], CorpusChunk.read_documents

    def batches(host, hosts):
        monkeypatch.setattr(jax, "process_index", lambda: host)
        monkeypatch.setattr(jax, "process_count", lambda: hosts)
        data = kn.data.pretraining(corpus, lm, batch_size=64, packing=packing, streams=2)
        read.append(chunks := set())
        for chunk in data.chunks:
            vars(chunk)["read_documents"] = lambda chunk=chunk: (
                chunks.add(chunk) or documents(chunk)
            )
        return np.array([targets for _, targets, _ in itertools.islice(data, 20)])

    complete, first, second = batches(0, 1), batches(0, 2), batches(1, 2)
    np.testing.assert_array_equal(np.concatenate([first, second], axis=1), complete)
    assert not read[1] & read[2] and read[1] | read[2] == read[0]


@pytest.mark.verify
def test_every_stage_and_its_samples_run_on_two_hosts(corpus, tmp_path):
    tasks, base, chat = write_tasks(tmp_path / "tasks"), tmp_path / "base", tmp_path / "chat"
    short = format_flags(num_iterations=2, dtype="float32")
    run_two_processes(
        "pretrain", *format_flags(**TOY_FLAGS | {"sample_every": 1}, data=corpus, out=base), *short
    )
    assert len(read_jsonl(base / "metrics.jsonl")[0]["samples"]) == 4
    run_two_processes(
        "sft", base, *format_flags(task_data=tasks, chatcore_max_sample=1, out=chat), *short
    )
    rollouts = format_flags(data=tasks, examples_per_step=2, max_new_tokens=4, out=tmp_path / "rl")
    run_two_processes("rl", chat, *rollouts, *short)
    assert "pass@8" in read_jsonl(tmp_path / "rl" / "metrics.jsonl")[-1]
    given = {"task_data": tasks, "num_iterations": 2, "dtype": "float32", "sample_every": -1}
    one = kn.sft(base, tmp_path / "one", **given, chatcore_every=-1)
    two = read_jsonl(chat / "metrics.jsonl")[-1]
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-4) and "chatcore_partial" in two


@pytest.mark.verify
def test_sigterm_ends_a_host_that_is_not_training():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    script = f"""
import signal, keras_nanochat as kn
kn.distribute(coordinator="127.0.0.1:{port}", num_processes=1, process_id=0)
signal.raise_signal(signal.SIGTERM)
"""
    assert run_script(script, check=False).returncode == -signal.SIGTERM


def test_a_coordinator_needs_a_port():
    with pytest.raises(ValueError, match="ADDRESS:PORT"):
        kn.distribute(coordinator="127.0.0.1", num_processes=1, process_id=0)


def test_hosts_of_a_slice_start_the_coordination_service(monkeypatch):
    calls = []
    monkeypatch.setattr(jax._src.distributed.State, "initialize", lambda self: calls.append(self))
    monkeypatch.setattr(backends.distributed, "all_reduce_max", list)
    backends.distributed.join_launched_processes()
    assert not calls
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    backends.distributed.join_launched_processes()
    assert calls == [jax._src.distributed.global_state]
