"""What an unattended run reports, and what it proves before it trains."""

import concurrent.futures
import socket
import statistics
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import jax
import pytest
from helpers import BACKEND, TOY_FLAGS, build_tiny_lm, format_flags, jax_only, read_jsonl, run_cli

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.callbacks.metrics import ProgressCallback
from keras_nanochat.run_store import storage

PROGRESS_SCRIPT = """
from keras_nanochat.callbacks.metrics import ProgressCallback
callback = ProgressCallback(100)
callback.on_train_begin()
for step in (1, 2, 3):
    record = {"step": step, "loss": 2.5, "tokens_per_second": 10.0, "step_seconds": 2.0}
    callback.on_update(record, False)
callback.on_fit_end()
"""
PROGRESS_LINE = "3/100 | loss 2.500 | 10 tokens/s | 0:03:14 left"


@pytest.mark.one_backend
def test_progress_is_plain_text_in_a_notebook(monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")  # as ipykernel sets it
    callback = ProgressCallback(100)
    for step in (1, 2, 3):
        record = {"step": step, "loss": 2.5, "tokens_per_second": 10.0, "step_seconds": 2.0}
        callback.on_update(record, False)
    assert capsys.readouterr().err.splitlines()[-1] == PROGRESS_LINE


@pytest.mark.verify
@pytest.mark.one_backend
def test_progress_reaches_the_saved_output_of_a_kernel():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(PROGRESS_SCRIPT)])
    outputs = nbclient.execute(notebook).cells[0].outputs
    assert PROGRESS_LINE in "".join(o.text for o in outputs if o.output_type == "stream")


@pytest.mark.one_backend
@pytest.mark.verify
def test_resumed_run_continues_its_logs_with_the_scheduled_rate(corpus, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    wandb = mock.MagicMock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    flags = TOY_FLAGS | {"num_iterations": 11, "eval_every": -1, "tensorboard": True, "run": "a"}
    kn.pretrain(corpus, tmp_path / "first", **flags, time_limit="0s")
    summary = kn.pretrain(corpus, tmp_path / "second", **flags, resume_from=tmp_path / "first")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and second["resume"] == "allow"

    peak_rate = 0.02 * (256 / 2**19) ** 0.5
    expected = pytest.approx([peak_rate / 40, peak_rate * 10 / 40], rel=1e-5)  # in the warmup
    assert [call.args[0]["learning_rate"] for call in wandb.log.call_args_list] == expected
    logs = (
        EventAccumulator(str(tmp_path / n / "tensorboard")).Reload() for n in ("first", "second")
    )
    assert [event.value for log in logs for event in log.Scalars("learning_rate")] == expected
    speeds = [r["tokens_per_second"] for r in read_jsonl(tmp_path / "second" / "metrics.jsonl")]
    assert summary["tokens_per_second"] == statistics.median(speeds)


@pytest.mark.skipif(BACKEND != "torch", reason="on JAX, Orbax uses the model's own platform")
def test_jax_is_restricted_to_the_cpu_before_orbax_starts(monkeypatch, tmp_path):
    platforms, start_save = [], storage.start_async_save
    monkeypatch.setattr(
        storage,
        "start_async_save",
        lambda *args: platforms.append(jax.config.jax_platforms) or start_save(*args),
    )
    jax.config.update("jax_platforms", None)
    build_tiny_lm(num_layers=1).fit(["text"], callbacks=[kn.Checkpoint(tmp_path)], verbose=0)
    assert platforms == ["cpu"]


@pytest.mark.one_backend
def test_directory_that_another_process_cannot_see_is_rejected(monkeypatch, tmp_path):
    monkeypatch.setattr(backends.distributed, "get_process_count", lambda: 2)
    monkeypatch.setattr(backends.distributed, "all_reduce_max", list)
    monkeypatch.setattr(backends.distributed, "get_process_index", lambda: 0)
    with pytest.raises(OSError, match=r"do not share a writable .* processes \[1\]"):
        storage.check_shared_directory(tmp_path)
    assert not list(tmp_path.iterdir())


@jax_only
@pytest.mark.verify
def test_hosts_without_a_shared_disk_fail_before_training(corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"

    def run_host(index):
        (directory := tmp_path / str(index)).mkdir()
        hosts = {"coordinator": coordinator, "num_processes": 2, "process_id": index}
        flags = format_flags(**TOY_FLAGS, **hosts, data=corpus, out="run")
        return run_cli("pretrain", *flags, cwd=directory, check=False)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for result in pool.map(run_host, range(2)):
            assert result.returncode == 2 and "do not share a writable run" in result.stderr
    assert not list(tmp_path.rglob("metrics.jsonl"))
