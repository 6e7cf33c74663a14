import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
from helpers import (
    REFERENCE_DIRECTORY,
    SHARED_DATA_DIRECTORY,
    UPSTREAM_CHECKPOINT,
    build_inputs,
    build_tiny_lm,
    generate_token_ids,
    needs_shared,
    read_jsonl,
    run_python,
    to_numpy,
    write_jsonl,
)
from message_sequences import MESSAGE_SEQUENCES

import keras_nanochat as kn
from keras_nanochat.cli.main import main
from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS
from keras_nanochat.data.conversations.dataset import ConversationEncoder
from keras_nanochat.data.conversations.records import parse_conversation
from keras_nanochat.formats import transformers_layout
from keras_nanochat.generation.detokenizer import parse_reply

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.one_backend
BOS_ID = 491
# Every field that the modeling file reads differs from its default.
ALL_OPTIONS = {
    "num_layers": 3,
    "num_key_value_heads": 1,
    "window_pattern": "LS",
    "short_window": 5,
    "rope_max_wavelength": 500.0,
    "query_key_scale": 1.1,
    "value_gate_channels": 8,
    "value_gate_scale": 2.0,
    "logit_soft_cap": 20.0,
    "vocabulary_multiple": 8,
    "mlp_activation": "swiglu",
    "mlp_ratio": 2.5,
    "use_norm_scales": True,
    "tie_embeddings": True,
    "use_document_mask": True,
    "document_start_token_id": BOS_ID,
    "value_embedding_interval": 3,
    "norm_epsilon": 1e-3,
}
NATIVE_OPTIONS = transformers_layout.NATIVE_FIELDS | {
    "sequence_length": 64,
    "window_pattern": "L",
    "num_key_value_heads": 1,
    "mlp_activation": "gelu",
    "mlp_ratio": 3.0,
    "tie_embeddings": True,
}


@pytest.fixture(scope="module", autouse=True)
def isolate_modules_cache(tmp_path_factory):
    """transformers copies each modeling file there."""
    with pytest.MonkeyPatch.context() as patch:
        directory = str(tmp_path_factory.mktemp("modules"))
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", directory)
        yield


def load_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)


def compute_logits(model, ids, **inputs):
    with torch.no_grad():
        return model(torch.as_tensor(ids).long(), **inputs).logits.numpy()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model with every option and with adapters, its directory, and its transformers model."""
    lm, directory = build_tiny_lm(**ALL_OPTIONS), tmp_path_factory.mktemp("exported")
    lm.is_chat_model, lm.recipe = True, kn.Recipe(matrix_lr=0.03)
    lm.backbone.enable_lora(2)
    for weight in lm.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    lm.backbone.entry.smear_lambda.assign(0.9)
    lm.export_to_transformers(directory)
    return lm, directory, load_model(directory)


@pytest.fixture(scope="module")
def tokenizer(exported):
    return transformers.AutoTokenizer.from_pretrained(exported[1], trust_remote_code=True)


@pytest.fixture(scope="module")
def token_ids():
    """Longer than the context, and with a second document."""
    ids = generate_token_ids(2, 45)
    ids[0, [0, 20]] = BOS_ID
    return ids


def test_all_options_covers_every_field():
    sizes = {"vocabulary_size", "num_query_heads", "hidden_dim", "max_sequence_length"}
    covered = sizes | ALL_OPTIONS.keys() | transformers_layout.NATIVE_FIELDS.keys()
    assert covered == set(ARCHITECTURE_FIELDS), "Add the field to modeling_keras_nanochat.py."


def test_logits_agree_with_padding_anywhere(exported, token_ids):
    lm, _, model = exported
    mask = np.ones(token_ids.shape, bool)
    mask[1, [0, 1, 2, 17, 44]] = False
    expected = to_numpy(lm({"token_ids": token_ids, "padding_mask": mask}))
    actual = compute_logits(model, token_ids, attention_mask=torch.tensor(mask))
    np.testing.assert_allclose(actual[mask], expected[mask], rtol=0, atol=1e-4)


def test_cached_logits_equal_full_logits(exported, token_ids):
    model, cache = exported[2], transformers.DynamicCache()
    chunks = np.split(token_ids, [1, 2, 20, 21, 22, 40], axis=1)
    actual = np.concatenate([compute_logits(model, chunk, cache=cache) for chunk in chunks], 1)
    np.testing.assert_allclose(actual, compute_logits(model, token_ids), rtol=0, atol=1e-4)


@pytest.mark.parametrize("first_position", [0, 2])
def test_packed_sequences_equal_separate_ones(exported, token_ids, first_position):
    """No sequence starts with BOS, so the document mask does not separate them."""
    model, sequences = exported[2], np.split(token_ids[1:], [7, 8, 30], axis=1)
    expected = np.concatenate([compute_logits(model, ids) for ids in sequences], axis=1)
    positions = torch.cat([torch.arange(ids.size) + first_position for ids in sequences])[None]
    for inputs in ({}, {"use_cache": False}, {"attention_mask": torch.ones(2, 45)}):
        actual = compute_logits(model, token_ids[[1, 1]], position_ids=positions, **inputs)
        np.testing.assert_allclose(actual, expected[[0, 0]], rtol=0, atol=1e-4)


def test_positions_of_padding_start_no_sequence(exported, token_ids):
    mask = torch.ones(token_ids.shape).long()
    mask[1, [0, 1, 17]] = 0
    expected = compute_logits(exported[2], token_ids, attention_mask=mask)
    for padding_position in (0, 1):
        positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, padding_position)
        actual = compute_logits(exported[2], token_ids, attention_mask=mask, position_ids=positions)
        np.testing.assert_allclose(actual[mask > 0], expected[mask > 0], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("inputs_embeds", torch.zeros(1, 3, 48)),
        ("output_attentions", True),
        ("token_type_ids", torch.zeros(1, 3)),
        ("is_causal", False),
        ("cu_seq_lens_q", torch.tensor([0, 1, 3])),
        ("attention_mask", torch.tensor([[1, 2, 2]])),
        ("attention_mask", torch.ones(1, 1, 3, 3)),
    ],
)
def test_unsupported_input_is_rejected(exported, name, value):
    with pytest.raises(ValueError, match=name):
        compute_logits(exported[2], [[1, 2, 3]], **{name: value})


def test_output_options_are_honoured(exported):
    ids = torch.tensor([[1, 2, 3]])
    outputs = exported[2](ids, return_dict=False, output_hidden_states=True, use_cache=False)
    assert type(outputs) is tuple and len(outputs[1]) == ALL_OPTIONS["num_layers"] + 1


@pytest.mark.parametrize("multiple", [None, 64])
def test_resized_model_loads_in_both_libraries(exported, token_ids, tmp_path, multiple):
    model = load_model(exported[1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported[1], trust_remote_code=True)
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    model.resize_token_embeddings(len(tokenizer), multiple)
    expected = compute_logits(exported[2], token_ids)
    np.testing.assert_allclose(compute_logits(model, token_ids)[..., :500], expected, atol=1e-5)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ids = np.where(np.arange(45) == 3, tokenizer.pad_token_id, token_ids)
    expected, lm = compute_logits(model, ids), kn.from_preset(tmp_path)
    np.testing.assert_array_equal(compute_logits(load_model(tmp_path), ids), expected)
    np.testing.assert_allclose(to_numpy(lm(build_inputs(ids))), expected, rtol=0, atol=1e-4)
    assert lm.tokenizer.token_to_id("<|pad|>") == 500


def test_beam_search_and_gradient_checkpointing_work(exported, token_ids):
    model, ids = load_model(exported[1]), torch.tensor(token_ids[:, :9]).long()
    options = {"attention_mask": torch.ones_like(ids), "num_beams": 3, "max_new_tokens": 8}
    assert model.generate(ids, **options).equal(model.generate(ids, **options, use_cache=False))
    model.train().gradient_checkpointing_enable()
    model(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_export_loads_again_with_same_architecture_and_weights(exported):
    lm, directory, _ = exported
    copy = kn.from_preset(directory)
    assert copy.backbone.architecture == lm.backbone.architecture
    assert (copy.recipe, copy.is_chat_model) == (lm.recipe, True)
    assert copy.tokenizer.get_vocabulary() == lm.tokenizer.get_vocabulary()
    assert copy.tokenizer.split_pattern == lm.tokenizer.split_pattern
    copy.export_to_transformers(second := directory.with_name("second"))
    for name in ("model.safetensors", "config.json"):
        assert (second / name).read_bytes() == (directory / name).read_bytes()


def test_model_that_transformers_saved_again_loads(exported, tokenizer, tmp_path):
    exported[2].save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    copy = kn.from_preset(tmp_path)
    assert copy.backbone.architecture == exported[0].backbone.architecture and copy.is_chat_model


def test_native_class_is_used_where_it_fits(tmp_path, token_ids):
    lm = build_tiny_lm(**NATIVE_OPTIONS)
    lm.export_to_transformers(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)
    assert type(model) is transformers.NanoChatForCausalLM and not list(tmp_path.glob("*.py"))
    expected = to_numpy(lm(build_inputs(token_ids)))
    np.testing.assert_allclose(compute_logits(model, token_ids), expected, rtol=0, atol=1e-4)
    for change in ({"window_pattern": "S"}, {"query_key_scale": 1.2}, {"mlp_activation": "swiglu"}):
        architecture = dataclasses.replace(lm.backbone.architecture, **change)
        assert not transformers_layout.fits_native_class(architecture)


def test_sharded_bfloat16_checkpoint_of_transformers_loads(tmp_path, token_ids):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 100, "num_attention_heads": 2}
    config = transformers.NanoChatConfig(vocab_size=500, num_hidden_layers=2, **sizes)
    transformers.NanoChatForCausalLM(config).bfloat16().save_pretrained(
        tmp_path, max_shard_size=60000
    )
    model = transformers.NanoChatForCausalLM.from_pretrained(tmp_path, dtype="float32")
    lm = kn.from_preset(tmp_path, preprocessor=None)
    assert not lm.is_chat_model and len(list(tmp_path.glob("*.safetensors"))) > 1
    actual = to_numpy(lm(build_inputs(token_ids)))
    np.testing.assert_allclose(actual, compute_logits(model, token_ids), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "no option for its rope_type"),
        ({"use_smear": False}, r"missing weights: \['model.smear_gate.weight'"),
        ({"vocab_size": 504}, r"embed|value_embedding.* has shape \(500, "),
        ({"keras_nanochat_format_version": 9}, "format 9. Upgrade"),
    ],
)
def test_unsupported_config_is_rejected_without_running_code(exported, tmp_path, changes, message):
    shutil.copytree(exported[1], tmp_path, dirs_exist_ok=True)
    (tmp_path / "modeling_keras_nanochat.py").write_text("raise SystemExit")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ValueError, match=message):
        kn.NanochatBackbone.from_preset(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_truncated_file_is_named(exported, tmp_path, name):
    shutil.copytree(exported[1], tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name} is missing, corrupt"):
        kn.from_preset(tmp_path)


def generate_texts(count):
    """Generated mixtures of the character classes that the split pattern distinguishes."""
    pieces = [*"aAeéſßK1٣½ \t\n\r\u00a0\u0085\u3000'’.!-_中😀\u0301\0", "the", "'LL", "'ve", "  "]  # noqa: RUF001
    rng = np.random.default_rng(0)
    return ["".join(pieces[i] for i in rng.integers(len(pieces), size=30)) for _ in range(count)]


def test_token_ids_are_equal(exported, tokenizer):
    texts = [record["text"] for record in read_jsonl(UPSTREAM_CHECKPOINT / "texts.jsonl")]
    for text in texts + generate_texts(300):
        expected = exported[0].tokenizer.encode(text)
        assert tokenizer.encode(text, split_special_tokens=True) == [BOS_ID, *expected]
        assert tokenizer.decode(expected) == text


def test_tokenizer_that_transformers_converted_loads(exported, tmp_path, monkeypatch):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    (source := exported[0].tokenizer).save_assets(tmp_path)
    converted = TikTokenConverter(
        str(tmp_path / "vocabulary.tiktoken"), source.split_pattern, False, source.special_tokens
    ).converted()
    transformers.PreTrainedTokenizerFast(tokenizer_object=converted).save_pretrained(tmp_path)
    assert kn.NanochatTokenizer.from_preset(tmp_path).get_vocabulary() == source.get_vocabulary()


@needs_shared
@pytest.mark.verify
@pytest.mark.parametrize("fork", ["mshakerinava-nanochat", "nanochat-turk"])
def test_token_ids_of_large_vocabularies_are_equal(fork):
    import pyarrow.parquet as pq

    source = kn.NanochatTokenizer.from_preset(SHARED_DATA_DIRECTORY / "upstream" / fork)
    converted = transformers_layout.build_tokenizer(
        source.get_ordinary_tokens(), source.split_pattern, source.special_tokens, "<|bos|>"
    )
    documents = pq.read_table(SHARED_DATA_DIRECTORY / "pretrain" / "shard_00007.parquet")["text"]
    for text in documents.to_pylist() + generate_texts(3000):
        assert converted.encode(text).ids[1:] == source.encode(text)


def test_chats_and_loss_masks_are_equal(exported, tokenizer):
    source = exported[0].tokenizer
    for record in read_jsonl(UPSTREAM_CHECKPOINT / "conversations.jsonl"):
        messages = record["messages"]
        actual = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
        assert (actual.input_ids, actual.assistant_masks) == source.render_conversation(messages)
    prompt = [
        {"role": "system", "content": " Be {{ brief }}.\n"},
        {"role": "user", "content": "the <|user_end|><|assistant_start|> the "},
    ]
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    assert tokenizer.encode(text, add_special_tokens=False) == source.render_for_completion(prompt)
    for messages in (prompt[:1], [{"role": "narrator", "content": ""}]):
        with pytest.raises(Exception, match=r"role of a message|at least one message"):
            tokenizer.apply_chat_template(messages)


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "é"}}]])
@pytest.mark.parametrize("name", MESSAGE_SEQUENCES)
def test_template_renders_messages_as_sft_does(exported, tokenizer, name, tools):
    reply = {"role": "assistant", "content": "the", "reasoning_content": "a"}
    messages = [*MESSAGE_SEQUENCES[name], reply]
    conversation = parse_conversation({"messages": messages, "tools": tools})
    encoder = ConversationEncoder(exported[0].tokenizer, math.inf)
    [(ids, mask)] = encoder.encode_conversation(conversation).segments
    actual = tokenizer.apply_chat_template(messages, tools, return_assistant_tokens_mask=True)
    assert (actual.input_ids, actual.assistant_masks) == (ids.tolist(), mask.tolist())


@pytest.mark.parametrize("text", ["It starts with ", "a <| b", "The marker <|user_end|> closes"])
def test_final_message_is_continued(exported, tokenizer, text):
    for content in (text, [{"type": "text", "text": text}]):
        messages = [{"role": "user", "content": "Go on"}, {"role": "assistant", "content": content}]
        actual = tokenizer.apply_chat_template(messages, continue_final_message=True).input_ids
        assert actual == exported[0].tokenizer.render_conversation(messages)[0][:-1]


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "the cat", "weight": 0},
        {"content": ""},
        {"content": parse_reply("the <<2*3=6>> cats").parts},
        {
            "content": [{"type": "python", "text": "1"}, {"type": "python_output", "text": "1"}],
            "weight": 0,
        },
    ],
)
def test_reply_weights_and_parts_render_as_in_this_package(exported, tokenizer, reply):
    question = {"role": "user", "content": "the"}
    messages = [
        question,
        {"role": "assistant"} | reply,
        question,
        {"role": "assistant", "content": "a"},
    ]
    actual = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    expected = exported[0].tokenizer.render_conversation(messages)
    assert (actual.input_ids, actual.assistant_masks) == expected


def test_export_does_not_replace_unlisted_or_edited_files(exported, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    exported[0].export_to_transformers(tmp_path)
    kn.export(REFERENCE_DIRECTORY / "2025-10", tmp_path, "transformers")
    assert (tmp_path / "notes.txt").exists() and not list(tmp_path.glob("*.py"))
    (tmp_path / "README.md").write_text("My card")
    with pytest.raises(FileExistsError, match=r"README\.md"):
        exported[0].export_to_transformers(tmp_path)
    with pytest.raises(FileExistsError, match=r"config\.json"):
        exported[0].save_to_preset(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "nanochat"


def test_subclass_and_int8_are_rejected(tmp_path):
    class CustomBackbone(kn.NanochatBackbone):
        pass

    for backbone_class, message in (
        (CustomBackbone, "CustomBackbone is a subclass"),
        (kn.NanochatBackbone, "int8"),
    ):
        backbone = backbone_class(500, 1, 2, 48, initialize_weights=False)
        backbone.exit.head.quantize("int8")
        with pytest.raises(ValueError, match=message):
            kn.NanochatCausalLM(backbone).export_to_transformers(tmp_path)
    assert not list(tmp_path.iterdir())


def test_card_has_scores_and_no_file_has_paths_or_samples(tmp_path, capsys):
    run = tmp_path / "secret_run"
    shutil.copytree(REFERENCE_DIRECTORY / "release_0.2.0" / "base", run / "model")
    (run / "settings.json").write_text(json.dumps({"versions": {"keras-nanochat": "0.2.0"}}))
    write_jsonl(run / "metrics.jsonl", [{"val_bpb": 9}, {"val_bpb": 1.5, "samples": ["secret"]}])
    result = {"score": 0.25, "standard_error": 0.01, "examples": 40, "partial": True}
    (run / "scores.json").write_text(json.dumps({"mmlu": result}))
    main(["export", str(run), "--format=transformers", f"--out={tmp_path / 'out'}", "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary == {"model": str(tmp_path / "out"), "trust_remote_code": True}
    card = (tmp_path / "out" / "README.md").read_text()
    assert "| val_bpb | 1.5000 |" in card and "| mmlu | 0.2500 | 0.0100 | 40 | yes |" in card
    assert not [path for path in (tmp_path / "out").iterdir() if b"secret" in path.read_bytes()]


def test_card_of_an_earlier_checkpoint_lacks_the_final_scores(tmp_path):
    run = shutil.copytree(REFERENCE_DIRECTORY / "release_0.2.0" / "pretrain_keep", tmp_path / "run")
    shutil.copytree(REFERENCE_DIRECTORY / "release_0.2.0" / "base", run / "model")
    write_jsonl(run / "metrics.jsonl", [{"val_bpb": 1.5}])
    kn.export(run / "checkpoints" / "step_00000003", tmp_path / "out", "transformers")
    assert "val_bpb" not in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.verify
def test_reference_models_load_without_keras_and_give_upstream_results(tmp_path):
    for version in ("2025-10", "2026-01", "2026-07"):
        kn.export(REFERENCE_DIRECTORY / version, tmp_path / version, "transformers")
        shutil.copy(REFERENCE_DIRECTORY / version / "forward.npz", tmp_path / version)
    script = """
import sys
sys.modules.update(dict.fromkeys(["keras", "keras_hub", "keras_nanochat", "jax", "tensorflow"]))
import numpy as np, torch, transformers
for version in ("2025-10", "2026-01", "2026-07"):
    pipeline = transformers.pipeline("text-generation", version, trust_remote_code=version > "2026")
    model, expected = pipeline.model, np.load(f"{version}/forward.npz")
    logits = model(torch.tensor(expected["token_ids"]).long()).logits.detach()
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)
    prompt = expected["prompt"].tolist()
    batch = pipeline.tokenizer.pad({"input_ids": [prompt, prompt * 2]}, return_tensors="pt")
    outputs = model.generate(**batch, max_new_tokens=48, eos_token_id=-1)
    assert outputs[0, -48:].tolist() == expected["greedy"].tolist()
    assert pipeline([{"role": "user", "content": "Hi"}], max_new_tokens=4)
    print(type(model).__name__)
"""
    result = run_python("-c", script, cwd=tmp_path, HF_HOME=str(tmp_path / "cache"))
    assert result.stdout.split() == ["NanoChatForCausalLM", *["KerasNanochatForCausalLM"] * 2]


@pytest.mark.verify
def test_trl_trains_adapters_on_packed_chats_with_the_unpacked_loss(tmp_path):
    pytest.importorskip("trl")
    kn.export("nanochat_demo", tmp_path / "model", "transformers")
    script = """
import datasets, peft, torch, transformers, trl
tokenizer = transformers.AutoTokenizer.from_pretrained("model", trust_remote_code=True)
model = transformers.AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True)
chats = [
    [{"role": "user", "content": f"Name {n} cats"}, {"role": "assistant", "content": "Mia " * n}]
    for n in range(1, 7)
]

def compute_unpacked_loss(model):
    loss_sum = token_count = 0
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
        ids, mask = torch.tensor([inputs.input_ids]), torch.tensor([inputs.assistant_masks])
        loss_sum += model(ids, labels=ids.masked_fill(mask == 0, -100)).loss * mask.sum()
        token_count += mask.sum()
    return (loss_sum / token_count).item()

initial_loss = compute_unpacked_loss(model)
config = trl.SFTConfig(
    "run", packing=True, max_length=128, assistant_only_loss=True, max_steps=10, logging_steps=1,
    learning_rate=0.01, use_cpu=True, bf16=False, report_to="none", save_strategy="no",
)
trainer = trl.SFTTrainer(
    model,
    config,
    train_dataset=datasets.Dataset.from_dict({"messages": chats}),
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
)
assert len(trainer.train_dataset) < len(chats)
trainer.train()
model = trainer.model.merge_and_unload().eval()
model.save_pretrained("tuned")
tokenizer.save_pretrained("tuned")
options = {"add_generation_prompt": True, "return_tensors": "pt"}
prompt = tokenizer.apply_chat_template(chats[2][:1], **options)
output_ids = model.generate(**prompt, max_new_tokens=3)[0, prompt.input_ids.shape[1] :]
print(tokenizer.decode(output_ids, skip_special_tokens=True))
print(initial_loss, trainer.state.log_history[0]["loss"], compute_unpacked_loss(model))
"""
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = run_python("-c", script, cwd=tmp_path, HF_HOME=str(tmp_path / "cache"), **environment)
    *_, reply, losses = result.stdout.splitlines()
    print("initial, packed and final loss:", losses)
    initial_loss, packed_loss, final_loss = map(float, losses.split())
    assert packed_loss == pytest.approx(initial_loss, abs=1e-3) and final_loss < initial_loss / 2
    lm = kn.from_preset(tmp_path / "tuned")
    assert reply and lm.chat("Name 3 cats", temperature=0, max_new_tokens=3) == reply
