import json

import pytest
from fake_hub import connect_to_hub
from helpers import REFERENCE_DIRECTORY, UPSTREAM_CHECKPOINT, assert_same_weights

import keras_nanochat as kn
from keras_nanochat.formats import resolve, upstream

pytestmark = pytest.mark.one_backend
PRESET = REFERENCE_DIRECTORY / "release_0.2.0" / "base"
CHECKPOINT = UPSTREAM_CHECKPOINT / "base_checkpoints" / "d4"


def read_files(directory, prefix=""):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {prefix + path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


TOKENIZER_FILES = read_files(UPSTREAM_CHECKPOINT / "tokenizer", "tokenizer/")


@pytest.fixture(autouse=True)
def connect(hub, monkeypatch):
    connect_to_hub(hub, monkeypatch)


@pytest.mark.parametrize(
    ("base", "sft"), [("base_checkpoints/d4", "chatsft_checkpoints/d4"), ("base", "sft")]
)
def test_repository_with_two_stages_loads_sft_or_a_subdirectory(hub, base, sft, capsys):
    stages = read_files(CHECKPOINT, f"{base}/") | read_files(CHECKPOINT, f"{sft}/")
    hub.repositories["me/chat"] = stages | TOKENIZER_FILES
    for subpath in (base, f"{base}/", f"{base}/model_000400.pt"):
        source = resolve.resolve_preset(f"hf://me/chat/{subpath}")
        assert source.directory.match(base) and source.read_tokenizer().config["vocabulary"]
    assert kn.from_preset("hf://me/chat").is_chat_model
    assert f"For another stage, pass hf://me/chat/{base}." in capsys.readouterr().err
    assert [name for name in hub.fetched if name.endswith(".pt")] == [f"{sft}/model_000400.pt"]


def test_ambiguous_repository_lists_handles_and_downloads_one_preset(hub):
    hub.repositories["me/chat"] = read_files(PRESET, "a/") | read_files(PRESET, "b/model/")
    with pytest.raises(ValueError, match="Pass one of hf://me/chat/a, hf://me/chat/b/model"):
        kn.from_preset("hf://me/chat")
    with pytest.raises(ValueError, match="hf://me/chat/c contains no model"):
        kn.from_preset("hf://me/chat/c")
    assert not kn.NanochatBackbone.from_preset("hf://me/chat/b").is_untrained()
    assert [name for name in hub.fetched if name.endswith(".h5")] == ["b/model/model.weights.h5"]


def test_repository_with_an_unfinished_run_loads_its_checkpoint(hub):
    run = PRESET.with_name("pretrain_keep")
    hub.repositories["me/run"] = read_files(run)
    assert_same_weights(kn.from_preset("hf://me/run"), kn.from_preset(run))


def test_repository_with_only_a_tokenizer(hub):
    saved = {name: content for name, content in read_files(PRESET).items() if "tokenizer" in name}
    hub.repositories |= {"me/saved": saved, "me/pickled": TOKENIZER_FILES}
    for name, size in (("saved", 300), ("pickled", 500)):
        assert kn.NanochatTokenizer.from_preset(f"hf://me/{name}").vocabulary_size() == size
        with pytest.raises(ValueError, match="only a tokenizer"):
            kn.from_preset(f"hf://me/{name}")


def test_failed_weights_download_is_retried_and_then_named(hub):
    hub.repositories["me/chat"] = read_files(CHECKPOINT)
    hub.failures["model_000400.pt"] = [403]
    with pytest.raises(OSError, match=r"Could not fetch hf://me/chat/model_000400\.pt.*403"):
        resolve.resolve_preset("hf://me/chat").read_architecture()
    hub.failures["model_000400.pt"] = [503]
    assert resolve.resolve_preset("hf://me/chat").read_architecture().num_layers == 4


@pytest.mark.parametrize("prefix", ["", "chatsft_checkpoints/gaggle/"])
def test_gaggle_checkpoint_loads_beside_its_transformers_port(hub, tmp_path, prefix):
    torch = pytest.importorskip("torch")
    state = torch.load(CHECKPOINT / "model_000400.pt")
    del state["value_embeds.1.weight"], state["transformer.h.1.attn.ve_gate.weight"]
    torch.save(state, tmp_path / "model_000400.pt")
    metadata = json.loads((CHECKPOINT / "meta_000400.json").read_text())
    metadata["model_config"]["ve_every"] = 4
    (tmp_path / "meta_000400.json").write_text(json.dumps(metadata))
    port = {"config.json": b'{"model_type": "gaggle"}', "model.safetensors": b"unused"}
    hub.repositories["me/gaggle"] = read_files(tmp_path, prefix) | TOKENIZER_FILES | port
    lm = kn.from_preset("hf://me/gaggle")
    assert list(lm.backbone.architecture.value_embedding_layers) == [3]
    assert "model.safetensors" not in hub.fetched


def test_gaggle_metadata_gives_the_published_parameter_count():
    """Its reranker has 520,096,210 parameters, with a head of two rows."""
    config = {"n_layer": 28, "n_embd": 1024, "n_head": 8, "n_kv_head": 8, "ve_every": 7}
    config |= {"sequence_len": 2048, "vocab_size": 32768, "window_pattern": "SSSL"}
    architecture = upstream.infer_architecture(config, {"smear_lambda": (1,)})
    assert list(architecture.value_embedding_layers) == [6, 13, 20, 27]
    assert architecture.parameters - architecture.head_parameters + 2 * 1024 == 520_096_210
