"""Downloads, through the real Hub client, from a loopback server."""

import json

import pytest
from helpers import UPSTREAM_CHECKPOINT, build_tiny_lm, run_cli, run_script

pytestmark = pytest.mark.one_backend


def test_download_resumes_after_failure(hub, tmp_path):
    names = [f"shard_{index:05d}.parquet" for index in (0, 1, 2, 6542)]
    shards = {name: name.encode() * 1000 for name in names}
    served_files = hub.repositories["datasets/karpathy/climbmix-400b-shuffle"] = dict(shards)
    del served_files[names[2]]
    arguments = ("download", "-n", 3, "-w", 1, "--out", tmp_path / "data", "--json")
    failed_result = run_cli(*arguments, check=False, **hub.environment)
    assert failed_result.returncode == 2 and f"Could not fetch {names[2]}" in failed_result.stderr
    served_files.update(shards)
    assert json.loads(run_cli(*arguments, **hub.environment).stdout)["fetched"] == 1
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
    script = """
import keras_nanochat as kn
for name in ("preset", "upstream"):
    lm = kn.from_preset(f"hf://me/{name}")
    print(lm.backbone.num_layers, lm.backbone.is_untrained(), lm.tokenizer("Hi"))
kn.from_preset("hf://me/absent")
"""
    result = run_script(script, check=False, **hub.environment)
    assert result.stdout.splitlines() == ["2 False [72, 105]", "4 False [72, 105]"], result.stderr
    assert "Could not fetch hf://me/absent" in result.stderr
    assert [name for name in hub.fetched if name.endswith(".pt")] == ["model_000400.pt"]
