"""Downloads, through the real Hub client, from a loopback server."""

import json

import pytest
from fake_hub import connect_to_hub
from helpers import UPSTREAM_CHECKPOINT, build_tiny_lm

import keras_nanochat as kn
from keras_nanochat.cli.main import main

pytestmark = pytest.mark.one_backend


@pytest.fixture(autouse=True)
def connect_client(hub, monkeypatch):
    connect_to_hub(hub, monkeypatch)


def test_download_resumes_after_failure(hub, tmp_path, capsys):
    names = [f"shard_{index:05d}.parquet" for index in (0, 1, 2, 6542)]
    shards = {name: name.encode() * 1000 for name in names}
    served_files = hub.repositories["datasets/karpathy/climbmix-400b-shuffle"] = dict(shards)
    del served_files[names[2]]
    arguments = ["download", "-n", "3", "-w", "1", "--out", str(tmp_path / "data"), "--json"]
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert f"Could not fetch {names[2]}" in capsys.readouterr().err
    served_files.update(shards)
    main(arguments)
    assert json.loads(capsys.readouterr().out)["fetched"] == 1
    assert {p.name: p.read_bytes() for p in (tmp_path / "data").glob("*.parquet")} == shards
    assert sorted(name for name in hub.fetched if name) == names


def test_hf_handles_download_only_required_files(hub, tmp_path):
    preset = tmp_path / "preset"
    build_tiny_lm().save_to_preset(preset)
    files = [path for path in preset.rglob("*") if path.is_file()]
    hub.repositories["me/preset"] = {str(p.relative_to(preset)): p.read_bytes() for p in files}
    files = list(UPSTREAM_CHECKPOINT.glob("base_checkpoints/d4/*"))
    files.append(UPSTREAM_CHECKPOINT / "tokenizer" / "tokenizer.pkl")
    unused = {"model_000100.pt": b"old", "meta_000100.json": b"{}", "optim_000400_rank0.pt": b"big"}
    hub.repositories["me/upstream"] = {path.name: path.read_bytes() for path in files} | unused
    for name, layer_count in (("preset", 2), ("upstream", 4)):
        lm = kn.from_preset(f"hf://me/{name}")
        assert lm.backbone.num_layers == layer_count and not lm.backbone.is_untrained()
        assert lm.tokenizer("Hi") == [72, 105]
    with pytest.raises(OSError, match="Could not fetch hf://me/absent"):
        kn.from_preset("hf://me/absent")
    assert [name for name in hub.fetched if name.endswith(".pt")] == ["model_000400.pt"]
