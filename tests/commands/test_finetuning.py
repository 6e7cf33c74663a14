"""SFT, RL and the report."""

import json
import re

import keras
import numpy as np
import pytest
from helpers import (
    SHARED_DATA_DIRECTORY,
    TOY_FLAGS,
    assert_same_update,
    assert_same_weights,
    build_inputs,
    build_tiny_lm,
    format_flags,
    generate_conversations,
    jax_only,
    needs_shared,
    read_jsonl,
    run_cli,
    to_numpy,
    write_bundle,
    write_jsonl,
    write_tasks,
)

import keras_nanochat as kn
from keras_nanochat.cli.main import main
from keras_nanochat.config.commands.finetuning import RLSettings
from keras_nanochat.run_store import layout, report, storage
from keras_nanochat.trainer.rollouts import RolloutDataset

NO_EVALUATION = {"sample_every": -1, "eval_every": -1}
ROLLOUT_FLAGS = {"examples_per_step": 2, "num_samples": 8, "max_new_tokens": 6, "top_k": 0}


def compute_space_reward(problem, reply):
    return reply.count(" ") / 4


def test_fit_on_conversations_learns_replies_and_makes_a_chat_model():
    """Conversations longer than the context must leave the loss finite."""
    lm = build_tiny_lm(num_layers=1)
    long_conversations = [
        [{"role": "user", "content": "a " * n}, {"role": "assistant", "content": "b " * 99}]
        for n in (1, 99)
    ]
    ids, mask = lm.tokenizer.render_conversation(generate_conversations(1)[0])
    losses = to_numpy(lm.score([ids[:-1]], scoring_mode="loss", target_ids=[ids[1:]]))[0]
    before = lm.evaluate(iter(generate_conversations(1)), verbose=0)
    assert before == pytest.approx(np.average(losses, weights=mask[1:]), abs=1e-4)
    history = lm.fit(
        [*long_conversations, *generate_conversations(30)], batch_size=4, epochs=3, verbose=0
    ).history
    assert np.isfinite(history["loss"]).all() and lm.is_chat_model
    assert lm.evaluate(generate_conversations(1), verbose=0) < before


def test_sft_restores_optimizer_resumes_exactly_and_reports(corpus, tmp_path, capsys):
    base = tmp_path / "base"
    kn.pretrain(corpus, base, **TOY_FLAGS | NO_EVALUATION, num_iterations=3)
    data = write_jsonl(tmp_path / "chats.jsonl", generate_conversations(60))
    flags = {
        "num_iterations": 9,
        "total_batch_size": 256,
        "device_batch_size": 2,
        "sample_every": -1,
    }
    uninterrupted = kn.sft(base, tmp_path / "uninterrupted", data, **flags)
    assert "optimizer starts from its state" in capsys.readouterr().err
    assert (
        uninterrupted["step"] == 9 and uninterrupted["val_bpb"] < uninterrupted["initial_val_bpb"]
    )
    assert not kn.sft(base, tmp_path / "resumed", data, time_limit="0s", **flags)["finished"]
    with pytest.raises(ValueError, match="matrix_lr was None"):
        kn.sft(base, tmp_path / "resumed", data, matrix_lr=0.1, **flags)
    assert kn.sft(base, tmp_path / "resumed", data, **flags)["val_bpb"] == uninterrupted["val_bpb"]
    lm = kn.from_preset(tmp_path / "uninterrupted")
    assert_same_weights(lm, kn.from_preset(tmp_path / "resumed"))
    lm.optimizer.build(lm.trainable_variables)
    storage.restore_variables(
        layout.find_latest_checkpoint([tmp_path / "uninterrupted" / "checkpoints"]), lm
    )
    assert lm.is_chat_model and int(to_numpy(lm.optimizer.iterations)) == 3 + 9
    assert (lm.optimizer.schedule.warmdown_steps, lm.optimizer.schedule.final_lr_frac) == (4, 0)
    with pytest.raises(ValueError, match="own run directory"):
        kn.sft(base, base, data)
    assert (
        "fine-tuning with keras_nanochat, finished"
        in (tmp_path / "resumed/report.html").read_text()
    )


def test_sft_with_lora_trains_only_adapters(tmp_path):
    lm, before = build_tiny_lm(num_layers=1), build_tiny_lm(num_layers=1)
    summary = kn.sft(lm, tmp_path, generate_conversations(30), lora_rank=2, **NO_EVALUATION)
    assert summary["step"] >= 20
    merged, batch = kn.from_preset(tmp_path), build_inputs([[1, 2, 3]])
    pairs = zip(merged.weights, before.weights, strict=True)
    changed = {a.path.split("/")[-2] for a, b in pairs if (to_numpy(a) != to_numpy(b)).any()}
    assert changed == {"query", "value"}
    before.backbone.load_lora_weights(tmp_path / "model" / "adapters.lora.h5")
    np.testing.assert_allclose(to_numpy(before(batch)), to_numpy(merged(batch)), atol=1e-4)


@pytest.mark.verify
def test_commands_evaluate_and_sample_during_training(corpus, tmp_path):
    evaluation_flags = {
        "core_metric_every": 2,
        "core_data": write_bundle(tmp_path / "b"),
        "sample_every": 2,
    }
    kn.pretrain(corpus, tmp_path / "base", **TOY_FLAGS | evaluation_flags, num_iterations=3)
    records = read_jsonl(tmp_path / "base" / "metrics.jsonl")
    assert [r["step"] for r in records if "core_partial" in r and "samples" in r] == [2, 3]
    flags = {"task_data": write_tasks(tmp_path / "tasks"), "max_seq_len": 160, "num_iterations": 2}
    summary = kn.sft(tmp_path / "base", tmp_path / "sft", **flags, allow_code_execution=True)
    assert summary["conversations"] == 16 + 3 * 8 + 4 * 8 and "chatcore" in summary
    main(["eval", str(tmp_path / "sft"), "--tasks=bpb", f"--data={corpus}"])
    page = (tmp_path / "sft" / "report.html").read_text()
    names = (f"bpb (data={corpus.name})", "chatcore", "humaneval")
    assert all(f"<td>{name}</td>" in page for name in names)
    flags = [f"--data={tmp_path / 'tasks'}", "--examples-per-step=4", "--max-new-tokens=4"]
    main(["rl", str(tmp_path / "sft"), f"--out={tmp_path / 'rl'}", *flags])
    assert read_jsonl(tmp_path / "rl" / "metrics.jsonl")[-1].keys() >= {"reward", "pass@8"}


@needs_shared
@pytest.mark.verify
@pytest.mark.xla_optimized
def test_sft_on_real_conversations_lowers_validation_loss(tmp_path):
    model = format_flags(
        depth=2, head_dim=64, max_seq_len=256, vocab_size=2048, total_batch_size=2048
    )
    short_run_flags = format_flags(num_iterations=60, sample_every=-1)
    run_cli(
        "pretrain",
        *model,
        *short_run_flags,
        *format_flags(data=SHARED_DATA_DIRECTORY / "demo", out=tmp_path, eval_every=-1),
    )
    paths = format_flags(data=SHARED_DATA_DIRECTORY / "chat", out=tmp_path / "chat")
    summary = json.loads(run_cli("sft", tmp_path, *short_run_flags, *paths, "--json").stdout)
    print(summary)
    assert summary["conversations"] == 6000 and summary["conversations_too_long"] > 0
    assert summary["val_bpb"] < 0.9 * summary["initial_val_bpb"]


def test_rollouts_give_upstreams_objective():
    lm = build_tiny_lm(num_layers=1)
    settings = RLSettings(model="", out="", **ROLLOUT_FLAGS)
    rollouts = RolloutDataset(
        lm, ["a", "b c"], lambda p, reply: compute_space_reward(p, reply) * (p != "a"), settings
    )
    completions, _, rewards = rollouts.sample_completions(
        rollouts.problems, rollouts.prompts, 8, [0, 0]
    )
    prompt, expected = rollouts.prompts[1], 0.0
    for completion, reward in zip(completions[8:], rewards[1], strict=True):
        ids = np.pad(prompt + [token.id for token in completion], (0, 6 - len(completion)))[None]
        losses = to_numpy(lm.score(ids[:, :-1], scoring_mode="loss", target_ids=ids[:, 1:]))[0]
        expected += (reward - rewards[1].mean()) * losses[len(prompt) - 1 :][
            : len(completion)
        ].sum()
    batch = rollouts.get_batch(0)
    assert len(batch[1]) == 8  # The first problem's replies all have the same reward.
    expected /= 2 * sum(map(len, completions[8:]))
    assert lm.test_on_batch(*batch) == pytest.approx(expected, abs=1e-5)


@pytest.mark.one_backend
def test_rollouts_are_padded_for_their_own_prompts():
    settings = RLSettings(model="", out="", **ROLLOUT_FLAGS)
    rollouts = RolloutDataset(
        build_tiny_lm(num_layers=1), ["a", "b", "c", "d " * 99], compute_space_reward, settings
    )
    assert [rollouts.get_batch(index)[1].shape[1] for index in (0, 1)] == [
        16,
        rollouts.batch_shape[1],
    ]


def test_rl_raises_the_reward_and_resumes_exactly(tmp_path):
    """A resumed run samples from the weights that it saved, so this also shows it is on-policy."""

    def train_model(name, **flags):
        flags |= ROLLOUT_FLAGS | {"num_iterations": 60, "init_lr_frac": 0.5, "examples_per_step": 8}
        problems = ["a", "b"] * 4
        return kn.rl(
            build_tiny_lm(num_layers=1),
            tmp_path / name,
            problems,
            compute_space_reward,
            problems,
            **flags,
        )

    uninterrupted = train_model("uninterrupted")
    assert uninterrupted["val_reward"] > 2 * uninterrupted["initial_val_reward"]
    assert uninterrupted["pass@1"] <= uninterrupted["pass@8"] == 1
    assert train_model("resumed", time_limit="0s")["step"] == 1
    assert train_model("resumed")["val_reward"] == uninterrupted["val_reward"]
    assert_same_weights(*(kn.from_preset(tmp_path / name) for name in ("uninterrupted", "resumed")))


@jax_only
@pytest.mark.verify
@pytest.mark.parametrize("stage", ["sft", "rl"])
def test_a_mesh_gives_the_same_run(tmp_path, stage):
    def train_model(name):
        lm, flags = build_tiny_lm(num_layers=3), {"num_iterations": 3}
        if stage == "sft":
            kn.sft(
                lm, tmp_path / name, generate_conversations(60), total_batch_size=6 * 32, **flags
            )
        else:
            kn.rl(lm, tmp_path / name, ["a", "b"], compute_space_reward, **ROLLOUT_FLAGS, **flags)
        return lm.get_weights()

    before, expected = build_tiny_lm(num_layers=3).get_weights(), train_model("one")
    kn.distribute(model_parallel=2)
    assert_same_update(before, train_model("mesh"), expected, 0.01)
    assert keras.distribution.distribution() is not None


@pytest.mark.one_backend
def test_report_is_self_contained_and_escapes_html(tmp_path):
    sample = {"prompt": "<script>alert(1)</script>", "reply": "<<1+1=2>> \ud800"}
    records = [{"step": step, "loss": 1 / step} for step in range(1, 1000)]
    write_jsonl(tmp_path / "metrics.jsonl", [*records, {"step": 1000, "samples": [sample]}])
    report.write_run_settings(tmp_path, "pretraining", {"out": "<b>"}, {"python": "3"})
    result = {"score": 0.5, "standard_error": 0.1, "examples": 25, "partial": True}
    report.add_scores(tmp_path, {"core": result})
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;&lt;1+1=2&gt;&gt;" in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] and "partial" in page
    assert json.loads((tmp_path / "scores.json").read_text()) == {"core": result}
