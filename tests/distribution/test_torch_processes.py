"""torch in several processes, with gloo on loopback."""

import json
import os
import signal
import socket
import time

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    TOY_FLAGS,
    assert_same_update,
    build_inputs,
    build_tiny_lm,
    format_flags,
    generate_token_ids,
    read_jsonl,
    run_cli,
    run_python,
    write_tasks,
)

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.distribution.launcher import run_in_processes

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="about torch's processes")


class TargetSum(keras.metrics.Sum):
    def update_state(self, targets, logits, sample_weight=None):
        super().update_state(targets, sample_weight)


def train_tiny_lm(optimizer="auto", seed_offset=0):
    """Trains on batches of 5 sequences, which two replicas do not divide."""
    kn.distribute()
    lm = build_tiny_lm(num_layers=3)  # With fewer, AdamW amplifies a backout gradient of zero.
    lm.compile(optimizer, precision="float32", metrics=[TargetSum()])
    if not backends.distributed.is_primary_process():
        lm.weights[0].assign(lm.weights[0] + 1)
        lm.predict(build_inputs(generate_token_ids(1, 4)), verbose=0)  # needs no other process
    history = lm.fit(generate_token_ids(10, 33, seed_offset), batch_size=5, epochs=2, verbose=0)
    values = [v.value for v in lm.optimizer.variables]
    return {
        "losses": history.history["loss"],
        "validation": lm.evaluate(generate_token_ids(3, 33, 1), verbose=0),
        "weights": lm.get_weights(),
        "state": [v.numpy() for v in lm.optimizer.variables],
        "local state size": sum(getattr(x, "_local_tensor", x).numel() for x in values),
    }


def run_all_cases():
    results = [train_tiny_lm(optimizer) for optimizer in ("auto", "sgd")]
    with pytest.raises(ValueError, match="different batches"):
        train_tiny_lm(seed_offset=backends.distributed.get_process_index())
    return results


def test_two_processes_match_one_with_half_of_the_state_each():
    before = build_tiny_lm(num_layers=3).get_weights()
    expected = [train_tiny_lm(optimizer) for optimizer in ("auto", "sgd")]
    actual = run_in_processes(run_all_cases, 2)
    for two, one in zip(actual, expected, strict=True):
        np.testing.assert_allclose(two["losses"], one["losses"], atol=1e-5)
        assert two["validation"] == pytest.approx(one["validation"], abs=1e-5)
        assert_same_update(before, two["weights"], one["weights"], 1e-3)
        assert [x.shape for x in two["state"]] == [x.shape for x in one["state"]]
    assert actual[0]["local state size"] < 0.51 * expected[0]["local state size"]


def test_a_model_in_memory_is_not_sent_to_new_processes(tmp_path):
    with pytest.raises(ValueError, match="save_to_preset"):
        kn.sft(build_tiny_lm(), tmp_path, num_devices=2)


def kill_second_process():
    kn.distribute()
    if backends.distributed.get_process_index() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600)


@pytest.mark.verify
def test_a_killed_process_ends_the_others():
    with pytest.raises(ChildProcessError, match="Process 1 of 2 ended with exit code -9"):
        run_in_processes(kill_second_process, 2)


@pytest.mark.verify
def test_a_run_resumes_on_other_device_counts_and_on_jax(corpus, tmp_path):
    settings = TOY_FLAGS | {"num_iterations": 24, "dtype": "float32", "sample_every": 24}
    one = kn.pretrain(corpus, tmp_path / "one", **settings)
    flags = format_flags(**settings, data=corpus)
    for _ in range(2):  # Processes stop at every tenth step.
        result = run_cli(
            "pretrain", *flags, "--out", tmp_path / "two", "--num-devices=2", "--time-limit=0s"
        )
    assert result.stderr.count("Resuming after step 10") == 1
    kn.pretrain(corpus, tmp_path / "torch", **settings, resume_from=tmp_path / "two")
    resume_flags = format_flags(out=tmp_path / "jax", resume_from=tmp_path / "two")
    run_cli("pretrain", *flags, *resume_flags, KERAS_BACKEND="jax")
    assert kn.pretrain(corpus, tmp_path / "two", **settings, num_devices=2)["finished"]
    expected = [record["loss"] for record in read_jsonl(tmp_path / "one" / "metrics.jsonl")]
    for name in ("two", "torch", "jax"):
        records = read_jsonl(tmp_path / name / "metrics.jsonl")
        np.testing.assert_allclose([record["loss"] for record in records], expected, atol=1e-3)
        assert records[-1]["val_bpb"] == pytest.approx(one["val_bpb"], abs=1e-3)


@pytest.mark.verify
def test_sft_and_rl_run_in_two_processes(tmp_path):
    tasks, flags = write_tasks(tmp_path / "tasks"), {"num_iterations": 2, "dtype": "float32"}
    chat_flags = flags | {"task_data": tasks, "chatcore_every": -1, "sample_every": -1}
    one = kn.sft("nanochat_demo", tmp_path / "one", **chat_flags)
    two = kn.sft("nanochat_demo", tmp_path / "two", **chat_flags, num_devices=2)
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-4)
    flags |= {"data": tasks, "examples_per_step": 2, "max_new_tokens": 4, "num_devices": 2}
    assert kn.rl(tmp_path / "two", tmp_path / "rl", **flags)["finished"]
    with pytest.raises(ValueError, match="other settings"):
        kn.rl(tmp_path / "two", tmp_path / "rl", **flags, seed=1)


@pytest.mark.verify
def test_distribute_works_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    (script := tmp_path / "train.py").write_text(f"""
import json, sys
sys.path.insert(0, {os.path.dirname(__file__)!r})
sys.path.insert(0, {os.path.dirname(os.path.dirname(__file__))!r})
from test_torch_processes import backends, train_tiny_lm
losses = train_tiny_lm()["losses"]
if backends.distributed.is_primary_process():
    print(json.dumps([backends.sharding.get_replica_count(), losses]))
""")
    result = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
        *(f"--master-port={port}", script),
        GLOO_SOCKET_IFNAME="lo",
    )
    replica_count, losses = json.loads(result.stdout.splitlines()[-1])
    assert replica_count == 2
    np.testing.assert_allclose(losses, train_tiny_lm()["losses"], atol=1e-5)
