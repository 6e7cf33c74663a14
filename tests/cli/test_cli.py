import gzip
import importlib.util
import json
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
from helpers import BACKEND, TOY_FLAGS, format_flags, read_jsonl, run_cli, run_python

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.cli.main import COMMANDS, main
from keras_nanochat.distribution import estimates


@pytest.mark.one_backend
def test_help_does_not_import_keras():
    """Covers `-m`, and every command under the console script's name."""
    script = """
import runpy, sys
for arguments in [[], *([name] for name in sys.argv[1:])]:
    sys.argv = ["keras-nanochat", *arguments, "--help"]
    try:
        runpy.run_module("keras_nanochat", run_name="__main__")
    except SystemExit as error:
        assert not error.code, arguments
"""
    results = [
        run_python("-X", "importtime", "-m", "keras_nanochat", "--help"),
        run_python("-X", "importtime", "-c", script, *COMMANDS),
    ]
    for result in results:
        imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
        assert "usage: keras-nanochat COMMAND" in result.stdout
        assert "tyro" in imported and not imported & {"keras", "jax", "torch"}
    assert all(f"usage: keras-nanochat {name} " in results[1].stdout for name in COMMANDS)
    assert results[1].stdout.count("Print the traceback of an error.") == len(COMMANDS)


@pytest.mark.one_backend
@pytest.mark.parametrize("command", ["plan --hardware=v9-8", "unknown"])
def test_debug_adds_the_traceback_to_an_error(command, capsys):
    def get_stderr(*arguments):
        with pytest.raises(SystemExit, match=r"^2$"):
            main(list(arguments))
        return capsys.readouterr().err

    (message,) = get_stderr(*command.split()).splitlines()
    for stderr in (
        get_stderr(*command.split(), "--debug"),
        get_stderr("--debug", *command.split()),
    ):
        assert stderr.startswith(f"{message}\nTraceback") and "raise ValueError" in stderr


@pytest.mark.one_backend
def test_unexpected_exception_propagates_without_debug(monkeypatch):
    monkeypatch.setattr(kn, "plan", mock.Mock(side_effect=KeyError("unexpected")))
    with pytest.raises(KeyError, match="unexpected"):
        main(["plan"])


@pytest.mark.one_backend
@pytest.mark.parametrize("command", ["plan", "compare a b", "speedrun --out a", "demo", "serve"])
def test_messages_printed_by_libraries_stay_out_of_json(command, monkeypatch, capsys):
    server = mock.MagicMock(url="url", base_url="base_url", model_name="name")

    def print_and_return(*arguments, **flags):
        print("library message")
        return server if command == "serve" else {"model": "name"}

    monkeypatch.setattr(kn, command.split()[0], print_and_return)
    monkeypatch.setattr(kn, "from_preset", lambda model: mock.Mock(**{"chat.return_value": ""}))
    main([*command.split(), "--json"])
    captured = capsys.readouterr()
    assert json.loads(captured.out)["model"] == "name" and "library message" in captured.err


@pytest.mark.one_backend
def test_int8_chat_prints_only_its_reply(tmp_path):
    (path := tmp_path / "layers.py").write_text(
        'import logging; logging.getLogger("kagglehub").warning("from kagglehub"); print("from me")'
    )
    flags = format_flags(dtype="int8", prompt="Hello", max_new_tokens=2, import_file=path)
    result = run_cli("chat", *flags, "--json")
    assert json.loads(result.stdout)["reply"]
    assert "from kagglehub" in result.stderr and "from me" in result.stderr
    assert "Quantization report" not in result.stderr


def test_tokenizer_then_pretrain(corpus, tmp_path):
    report = kn.train_tokenizer(corpus, tmp_path / "tokenizer", vocab_size=300)
    assert report["vocab_size"] == 300 and report["validation_bytes_per_token"] > 2
    with pytest.raises(FileExistsError):
        kn.train_tokenizer(corpus, tmp_path / "tokenizer")
    run = tmp_path / "run"
    settings = TOY_FLAGS | {"data": corpus, "out": run, "tokenizer": tmp_path / "tokenizer"}
    settings |= {"num_iterations": 25, "eval_every": 10, "warmup_steps": 2, "device_batch_size": 2}
    result = run_cli("pretrain", *format_flags(**settings), "--packing", "crop", "--json")
    assert "tokens/s" in result.stderr and "left" in result.stderr
    assert "tensorflow" not in result.stderr.lower()
    records = read_jsonl(run / "metrics.jsonl")
    assert [record["step"] for record in records] == list(range(1, 26))
    assert all(record["tokens_per_second"] > 0 for record in records)
    scores = {record["step"]: record["val_bpb"] for record in records if "val_bpb" in record}
    assert list(scores) == [10, 20, 25] and scores[25] < scores[10]
    summary = json.loads(result.stdout)
    assert summary["val_bpb"] == scores[25] and summary["tokens_dropped"] > 0
    lm = kn.from_preset(run)
    assert (lm.recipe.num_iterations, lm.recipe.warmup_steps) == (25, 2)
    validation_data = kn.data.validation(corpus, lm, max_tokens=256)
    assert kn.bits_per_byte(lm, validation_data) == pytest.approx(scores[25], rel=0.01)


def test_profile_flag_writes_a_trace(corpus, tmp_path, capsys):
    kn.pretrain(corpus, tmp_path, **TOY_FLAGS, num_iterations=3, eval_every=-1, profile=True)
    traces = list((tmp_path / "profile").rglob("*.json.gz"))
    assert traces and all(
        json.loads(gzip.decompress(p.read_bytes()))["traceEvents"] for p in traces
    )
    assert f"Wrote a profile to {tmp_path / 'profile'}" in capsys.readouterr().err


def test_metrics_reach_tensorboard_and_wandb(corpus, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    wandb = mock.MagicMock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(estimates, "get_peak_flops", lambda name: 1e9)
    flags = TOY_FLAGS | {"num_iterations": 3, "tensorboard": True, "run": "name"}
    summary = kn.pretrain(corpus, tmp_path, **flags)
    assert wandb.init.call_args.kwargs["name"] == "name"
    wandb.init.return_value.__exit__.assert_called_once()
    assert [call.kwargs["step"] for call in wandb.log.call_args_list] == [1, 3]
    assert wandb.log.call_args.args[0]["val_bpb"] == summary["val_bpb"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 3]
    (event,) = events.Scalars("val_bpb")
    assert (event.step, event.value) == (3, pytest.approx(summary["val_bpb"]))
    device_count = backends.devices.get_device_info().device_count
    flops = kn.from_preset(tmp_path).backbone.architecture.flops_per_token
    assert summary["mfu"] == pytest.approx(
        summary["tokens_per_second"] * flops / (1e9 * device_count), abs=1e-4
    )


@pytest.mark.parametrize(
    ("extra_flags", "message"),
    [
        (["--fp8"], "matmul_dtype='float8' needs hardware support"),
        (["--total-batch-size=100"], "total_batch_size=100 tokens does not divide"),
        (["--device-batch-size=3", "--total-batch-size=1024"], "micro_batch_size=3 does not"),
        (["--tokenizer=nanochat_d4"], "vocab_size=300 does not match the tokenizer"),
        (["--data=/no/such/corpus"], "no corpus at"),
        (["--depth=0"], "depth=0"),
        (["--matrix-lr=-1"], "matrix_lr=-1.0"),
        (["--matrix-lr=1e30", "--num-iterations=9"], "not finite"),
    ],
)
def test_invalid_flags_print_one_error(corpus, tmp_path, capsys, extra_flags, message):
    with pytest.raises(SystemExit) as exit_info:
        main(["pretrain", *format_flags(**TOY_FLAGS, data=corpus, out=tmp_path), *extra_flags])
    assert exit_info.value.code == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "model").exists()


@pytest.mark.skipif(
    BACKEND != "torch" or not importlib.util.find_spec("triton"), reason="needs torch and Triton"
)
def test_exit_reports_no_nanobind_leaks():
    result = run_cli("chat", "-p", "What is 347 * 12?", "-t", "0")
    assert "4164" in result.stdout and "nanobind" not in result.stderr
