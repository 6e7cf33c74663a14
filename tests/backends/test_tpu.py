"""What can be shown of the TPU's step without a TPU."""

import collections
import re

import jax
import numpy as np
import pytest
from helpers import (
    LossRecorder,
    build_inputs,
    build_tiny_lm,
    generate_token_ids,
    jax_only,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.backends.common import DeviceInfo
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.data.input_checks import read_batch
from keras_nanochat.trainer import planner, step

pytestmark = jax_only
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")


def compute_outputs_and_gradients(lm, ids):
    batch = read_batch(lm.backbone, ids, None, None)

    def run(batch):
        gradients = step.compute_loss_and_gradients(
            lm.backbone, batch, ExecutionPlan("float32", 1), lm.weights
        )
        return lm(batch[0]), gradients[2]

    return jax.tree.map(to_numpy, backends.train_step.compile_stateless(run, lm.weights)(batch))


@pytest.mark.parametrize(("length", "mesh"), [(600, None), (100, ("fsdp", 2))])
def test_interpreted_splash_matches_reference_attention_in_the_model(length, mesh):
    sizes = {"length": length, "hidden_dim": 64, "num_key_value_heads": 1, "short_window": 70}
    sizes["num_layers"] = 3  # with fewer, the backout has no gradient to compare
    ids = generate_token_ids(4 if mesh else 1, length + 1)
    logits, gradients = compute_outputs_and_gradients(build_tiny_lm(**sizes), ids)
    if mesh:
        kn.distribute(*mesh)
    with backends.devices.override_platform("tpu", interpret=True):
        splash_logits, splash_gradients = compute_outputs_and_gradients(build_tiny_lm(**sizes), ids)
    assert 0 < np.abs(splash_logits - logits).max() < 1e-4
    for actual, expected in zip(splash_gradients, gradients, strict=True):
        assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)


def export_train_step(architecture, rows, **choices):
    """The step's module for a TPU, as an object that can be walked."""
    from abstract import build_abstract_step

    lm, state, data = build_abstract_step(architecture, rows, **choices)
    with backends.devices.override_platform("tpu"):
        jitted = backends.train_step.jit_train_step(lm, state)
        text = jax.export.export(jitted, platforms=["tpu"])(state, data).mlir_module()
        return text, jitted.trace(state, data).jaxpr


def count_collectives(jaxpr, in_loop=False):
    """Collectives by name, and whether they are inside a loop."""
    counts = collections.Counter()
    for equation in jaxpr.eqns:
        name = equation.primitive.name.replace("psum", "all_reduce")
        if name in COLLECTIVES and equation.invars[0].aval.size > 0:
            counts[name, in_loop] += 1
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            counts += count_collectives(inner, in_loop or name in ("scan", "while"))
    return counts


SMALL = kn.Architecture(1024, 2, 2, 256, max_sequence_length=1024)


@pytest.mark.parametrize(("layout", "model_parallel"), [("fsdp", 1), ("data", 1), ("fsdp", 2)])
def test_the_sharded_step_exports_with_splash(layout, model_parallel):
    kn.distribute(layout, model_parallel)
    text, jaxpr = export_train_step(SMALL, 32, micro_batch_size=1)
    kernels = re.findall(r'kernel_name = "splash_mha_(fwd|dq|dkv)', text)
    assert collections.Counter(kernels) == {"fwd": 2, "dkv": 2}  # The backward pass is fused.
    assert not re.search(r"tensor<[\dx]*(f64|ui64)>|callback|infeed|outfeed", text)
    assert not re.search(r"\b[fiu]64\[", str(jaxpr))

    counts = count_collectives(jaxpr.jaxpr)
    matrices, tables = 2 * 6 + 1, 2
    in_loop = {name: number for (name, inside), number in counts.items() if inside}
    if layout == "data":
        assert in_loop == {}
        assert counts["reduce_scatter", False] == matrices + tables
    else:  # Each micro-batch exchanges only the embeddings, and their gradients.
        assert in_loop == {"all_to_all": 2}
        assert counts["reduce_scatter", False] == matrices
    assert text.count("stablehlo.reduce_scatter") == counts["reduce_scatter", False]
    assert (
        text.count("stablehlo.all_to_all")
        == counts["all_to_all", False] + counts["all_to_all", True]
    )


@pytest.mark.parametrize("layout", ["data", "fsdp"])
def test_compiled_collectives_and_muon_sharding(layout, monkeypatch):
    """After XLA's own partitioning, which could add collectives that the trace does not show."""
    from abstract import build_abstract_step

    kn.distribute(layout)
    model, counts = kn.Architecture(512, 2, 2, 64, max_sequence_length=16), []
    for rows, chunk in ((16, 2**12), (64, 2**10)):
        monkeypatch.setattr(planner, "CPU_CHUNK_LOGITS", chunk)
        lm, *arguments = build_abstract_step(model, rows, "float32", micro_batch_size=1)
        text = backends.train_step.compile_train_step(lm, *arguments).as_text()
        entry = text.index("\nENTRY")
        pattern = r" (all-reduce|reduce-scatter|all-gather|all-to-all)(?:-start)?\("
        counts.append(
            [collections.Counter(re.findall(pattern, t)) for t in (text[:entry], text[entry:])]
        )
    assert counts[0] == counts[1]
    in_loops, once = counts[0]
    assert set(in_loops) == (set() if layout == "data" else {"all-to-all"})
    assert once["reduce-scatter"] > 0
    # Eight square matrices on eight devices: each device's matmuls are of one matrix.
    assert not re.search(r"f32\[[2-8],64,64\]\S* dot\(", text)
    assert re.search(r"f32\[(1,)?64,64\]\S* dot\(", text[text.index("dot(") - 100 :])


@pytest.mark.verify
def test_d24_exports_for_eight_devices():
    kn.distribute()
    text, _ = export_train_step(kn.Architecture.from_depth(24), 512, micro_batch_size=1)
    assert set(re.findall(r'kernel_name = "splash_mha_(fwd|dq|dkv)', text)) == {"fwd", "dkv"}


def mock_device(monkeypatch, platform, memory=None, has_bfloat16=True):
    device = DeviceInfo(platform, "pretend", 8, memory, has_bfloat16)
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)


def test_gpus_get_cudnn_with_the_right_window(monkeypatch):
    mock_device(monkeypatch, "gpu")
    original, calls = jax.nn.dot_product_attention, []

    def by_xla(*operands, implementation, **options):
        calls.append(implementation)
        float32_value = (x.astype("float32") for x in operands)
        return original(*float32_value, implementation="xla", **options).astype(operands[0].dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", by_xla)
    lm = build_tiny_lm(dtype="mixed_bfloat16", num_key_value_heads=1)
    inputs = build_inputs(generate_token_ids(1, 32))
    expected = to_numpy(lm(inputs))
    with backends.devices.override_platform("gpu"):
        np.testing.assert_allclose(to_numpy(lm(inputs)), expected, atol=0.03)
        assert "float32" in backends.attention.select_attention_kernel("float32", 128).reason
    assert calls == ["cudnn"] * 2


def test_banded_attention_costs_what_its_window_does():
    def flops(length, window):
        x = jax.ShapeDtypeStruct((1, length, 1, 64), "float32")
        attend = jax.jit(lambda *operands: backends.attention.compute_attention(*operands, window))
        return attend.lower(x, x, x).cost_analysis()["flops"]

    assert flops(4096, 128) < 2.1 * flops(2048, 128) < 0.5 * flops(2048, 2048)


def test_on_an_accelerator_losses_are_read_one_step_late(monkeypatch):
    mock_device(monkeypatch, "tpu", memory=10**10)
    lm, sent = build_tiny_lm(), []

    class Watch(LossRecorder):
        def on_update(self, record, paused):
            sent.append((record["step"], lm.trainer_state.dispatcher.step))

    lm.fit(generate_token_ids(8, 33), batch_size=2, callbacks=[Watch()], verbose=0)
    assert sent == [(1, 2), (2, 3), (3, 4), (4, 4)]


@pytest.mark.verify
def test_the_micro_batch_is_halved_until_the_compiled_step_fits(monkeypatch, capsys):
    lm, ids = build_tiny_lm(sequence_length=128), generate_token_ids(8, 129)
    needed, measure = [], backends.train_step.get_compiled_memory_bytes
    monkeypatch.setattr(
        backends.train_step,
        "get_compiled_memory_bytes",
        lambda c: needed.append(measure(c)) or needed[-1],
    )
    mock_device(monkeypatch, "cpu", memory=7_000_000)
    lm.compile(micro_batch_size=8)
    lm.fit(ids, batch_size=8, verbose=0)
    assert "micro-batch of 8 is halved" in capsys.readouterr().err
    assert min(needed[:-1]) > 7_000_000 >= needed[-1]
    assert lm.get_execution_plan((8, 128)).micro_batch_size == 8 >> (len(needed) - 1)

    before = lm.get_weights()
    mock_device(monkeypatch, "cpu", memory=1000)
    lm.compile(micro_batch_size=1)
    with pytest.raises(MemoryError, match="micro_batch_size=1"):
        lm.fit(ids, batch_size=8, verbose=0)
    assert "recompute" in capsys.readouterr().err
    assert all(map(np.array_equal, before, lm.get_weights()))


def test_a_busy_tpu_error_names_the_fix(monkeypatch):
    def busy(*arguments):
        raise RuntimeError("Backend 'tpu' failed to initialize: The TPU is already in use by pid 7")

    for name in ("devices", "default_backend"):
        monkeypatch.setattr(jax, name, busy)
        with pytest.raises(OSError, match=r"TPU is busy.*Python form"):
            kn.from_preset("nanochat_d4")


def test_tables_are_gathered_once_a_step_where_they_fit(monkeypatch):
    kn.distribute()
    mock_device(monkeypatch, "tpu", memory=10**10)
    _, jaxpr = export_train_step(SMALL, 32, micro_batch_size=1)
    assert not [name for name, in_loop in count_collectives(jaxpr.jaxpr) if in_loop]


def test_gathered_and_exchanged_tables_give_equal_gradients():
    kn.distribute()
    lm = build_tiny_lm(num_layers=1, hidden_dim=64)
    batch = read_batch(lm.backbone, generate_token_ids(16, 9), None, None)

    def compute_gradients(gather_tables):
        plan = ExecutionPlan("float32", 1, gather_tables=gather_tables)
        return backends.train_step.compile_stateless(
            lambda batch: step.compute_loss_and_gradients(lm.backbone, batch, plan, lm.weights)[2],
            lm.weights,
        )(batch)

    for gathered, exchanged in zip(*map(compute_gradients, (True, False)), strict=True):
        np.testing.assert_allclose(gathered, exchanged, rtol=0, atol=1e-6)


def test_splash_keeps_float32_precision_in_both_passes():
    operand = jax.ShapeDtypeStruct((1, 256, 1, 128), "float32")
    with backends.devices.override_platform("tpu"):
        gradient = jax.grad(lambda x: backends.attention.compute_attention(x, x, x, 70).sum())
        text = str(jax.make_jaxpr(gradient)(operand))
    precisions = re.findall(r"dot_general\[.*?(?:precision=\((\S+),.*?)?preferred_", text, re.S)
    assert len(precisions) >= 7 and set(precisions) == {"Precision.HIGHEST"}


def test_a_vmem_overflow_does_not_shrink_the_micro_batch(monkeypatch, capsys):
    def fail_compilation(*arguments):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: E1001: CompileTimeScopedVmemOom:\n"
            "Ran out of memory in memory space vmem while allocating on stack"
        )

    monkeypatch.setattr(jax.stages.Lowered, "compile", fail_compilation)
    with pytest.raises(MemoryError, match="attention_block_size"):
        build_tiny_lm(num_layers=1).fit(generate_token_ids(8, 33), verbose=0)
    assert "halved" not in capsys.readouterr().err


def test_tpus_get_a_vmem_limit_unless_the_user_set_one(monkeypatch):
    device = DeviceInfo("tpu", "TPU v6 lite", 8, None, True)
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)
    assert backends.devices.get_compiler_options() == {"xla_tpu_scoped_vmem_limit_kib": "98304"}
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=65536")
    assert backends.devices.get_compiler_options() == {}


def test_evaluation_uses_the_requested_attention_block_size():
    lm = build_tiny_lm(trained=False)
    lm.compile(attention_block_size=256)
    assert lm.get_execution_plan((1, 32), training=False).attention_block_size == 256


def test_evaluation_compiles_with_the_devices_options(monkeypatch):
    monkeypatch.setattr(backends.devices, "get_compiler_options", lambda: {"unknown_option": 1})
    lm, ids = build_tiny_lm(trained=False, num_layers=1), generate_token_ids(1, 9)
    for evaluate in (
        lambda: lm.evaluate(ids, verbose=0),
        lambda: backends.train_step.compile_stateless(lambda x: x + 1, [])(ids),
    ):
        with pytest.raises(jax.errors.JaxRuntimeError, match="unknown_option"):
            evaluate()
