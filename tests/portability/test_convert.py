import copy
import itertools
import json
import re
import runpy
import sys
from pathlib import Path

import jax
import keras
import numpy as np
import pytest
from helpers import UPSTREAM_CHECKPOINT, LossRecorder

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.cli.main import main
from keras_nanochat.portability import convert

pytestmark = pytest.mark.one_backend
MODELS_PATH = Path(__file__).with_name("convert_models.py")


@pytest.fixture(scope="module")
def torch():
    """Imported here, so that collecting the other tests does not load it."""
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def models(torch):
    import convert_models

    return convert_models


@pytest.fixture(autouse=True)
def set_seed(torch):
    torch.manual_seed(0)


def train_eagerly(module, optimizer, batches, compute_loss):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        (loss := compute_loss(module, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def fit_losses(model, *args, callbacks=(), **options):
    model.fit(*args, callbacks=[recorder := LossRecorder(), *callbacks], verbose=0, **options)
    return recorder.values


@pytest.mark.parametrize("device_count", [1, 8])
def test_training_matches_eager_torch(torch, models, device_count):
    kn.distribute(num_devices=device_count)
    module, batches = models.build_language_model()
    reference = copy.deepcopy(module)
    model = convert(module, tuple(x[:1] for x in batches[0]))
    weights = {weight.path: weight.value for weight in model.weights}
    assert list(weights) == ["embedding.weight", "qkv.weight", "qkv.bias"]
    assert weights["embedding.weight"].addressable_shards[0].data.shape == (512 // device_count, 16)
    assert [call["window"] for call in model.report["attention"]] == [models.WINDOW]

    model.compile(keras.optimizers.SGD(0.5))
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    expected = train_eagerly(reference, optimizer, batches, lambda m, batch: m(*batch))
    np.testing.assert_allclose(fit_losses(model, batches), expected, atol=1e-5)
    assert not torch.equal(module.qkv.weight, reference.qkv.weight)
    model.copy_to_torch(module)
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="Only one of `module` and the converted module has"):
        model.copy_to_torch(torch.nn.Linear(2, 2))


def test_buffers_and_modes_match_eager_torch(torch):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()
    module[0].bias.requires_grad_(False)
    reference, (x, y) = copy.deepcopy(module).train(), torch.randn(2, 6, 4)
    model = convert(module, x)
    assert not module.training and module[1].num_batches_tracked == 0
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    history = model.fit(x, y, 3, shuffle=False, validation_data=(x, y), verbose=0).history
    batches, optimizer = (
        zip(x.split(3), y.split(3), strict=True),
        torch.optim.SGD(reference.parameters(), 0.1),
    )
    train_eagerly(reference, optimizer, batches, lambda m, b: (m(b[0]) - b[1]).square().mean())
    expected = reference.eval()(x).detach()
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-5)
    assert history["val_mae"] == pytest.approx([(expected - y).abs().mean().item()], abs=1e-5)
    model.copy_to_torch(module)
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)


def test_dropout_draws_new_masks_only_in_training(torch):
    model = convert(torch.nn.Dropout(0.25), x := torch.ones(4000))
    first, second = (np.asarray(model(x, training=True)) for _ in range(2))
    assert set(first.round(3)) == {0, np.float32(1.333)} and (first != second).any()
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(model(x), x)


def test_views_in_place_updates_and_no_grad_match_eager_torch(torch, models):
    def compute_outputs(module, x):
        x[:, 0] += 1
        x[x > 1] = 0
        with torch.no_grad():
            largest = x.abs().max()
        return {"scaled": x / largest, "parts": [x.detach() * x, None], "cache": object()}

    module, x = models.Expression(compute_outputs), torch.randn(3, 4)
    outputs = convert(module, x)(x)
    assert set(outputs) == {"scaled", "parts"} and outputs.parts[1] is None
    np.testing.assert_allclose(outputs.scaled, module(x)["scaled"].detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("branch_on_data", "a branch on a tensor.* Fix: Compute both branches"),
        ("select_by_mask", "a shape that depends on a tensor's values.* Fix: Keep the shape"),
        ("call_missing_operator", "torchax cannot run `aten.special_airy_ai"),
        ("update_attribute", "the module changes a parameter or a tensor attribute in place"),
    ],
)
def test_untraceable_line_is_named(torch, models, name, message):
    lines = MODELS_PATH.read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if text.endswith(f"# {name}"))
    with pytest.raises(ValueError, match=rf"convert_models.py:{line}: {message}"):
        convert(models.Expression(getattr(models, name)), torch.ones(3, 4))


def test_custom_function_with_an_exact_backward_pass_converts(torch, models):
    report = convert(
        models.Expression(lambda _, x: models.Square.apply(x)), torch.ones(3, 4)
    ).report
    assert max(row["error"] for row in report["gradients"]) < 1e-6


def test_first_differing_module_is_named(torch, models):
    for function, message in (
        (models.count_calls, r"`1` is the first module .*: the evaluation output has an error"),
        (lambda _, x: models.DoubleGradient.apply(x), r"`1.linear` is the first .*: the gradient"),
    ):
        layers = torch.nn.Linear(4, 4), models.Expression(function), torch.nn.Linear(4, 4)
        torch.nn.init.zeros_(layers[2].weight)  # It would hide the difference.
        with pytest.raises(ValueError, match=message):
            convert(torch.nn.Sequential(*layers), torch.ones(3, 4))


@pytest.mark.parametrize(
    ("options", "window", "reason"),
    [
        ({"is_causal": True}, 3, None),
        (
            {
                "attn_mask": [
                    [0, -1e9, -1e9, -1e9],
                    [0, 0, -1e9, -1e9],
                    [-1e9, 0, 0, -1e9],
                    [-1e9, -1e9, 0, 0],
                ]
            },
            1,
            None,
        ),
        ({"attn_mask": [0, 0, 0, -1e9]}, None, "its mask is not a causal window"),
        ({}, None, "it is not causal"),
        ({"is_causal": True, "dropout_p": 0.5}, None, "it has dropout"),
    ],
)
def test_only_causal_attention_is_replaced(torch, models, options, window, reason):
    if "attn_mask" in options:
        options = {"attn_mask": torch.tensor(options["attn_mask"]).expand(4, 4)}
    attend = torch.nn.functional.scaled_dot_product_attention
    module = models.Expression(lambda _, x: attend(x, x, x[..., :2], scale=0.7, **options))
    (call,) = convert(module, torch.randn(1, 2, 4, 4)).report["attention"]
    assert (call["window"], call["reason"]) == (window, reason)


@pytest.mark.parametrize(("dropout", "window"), [(0.0, 3), (0.1, None)])
def test_torch_encoder_converts_with_a_causal_mask(torch, models, dropout, window):
    mask = torch.nn.Transformer.generate_square_subsequent_mask(4)
    module = models.Expression(lambda module, x: module.encoder(x, mask))
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True)
    module.encoder = torch.nn.TransformerEncoder(layer, 1)
    (call,) = convert(module, torch.randn(2, 4, 4)).report["attention"]
    assert call["window"] == window


def test_bfloat16_embeddings_with_float32_matrices_run_under_autocast(torch):
    module = torch.nn.Sequential(torch.nn.Embedding(8, 4).bfloat16(), torch.nn.Linear(4, 4))
    outputs = convert(module, ids := torch.arange(8))(ids)
    with torch.autocast("cpu"):
        expected = module(ids).detach().float()
    np.testing.assert_allclose(outputs.astype("float32"), expected, atol=2**-7)


def test_rounding_at_a_relu_does_not_fail_the_gradients(torch, models):
    """Each input of the ReLU is a rounding error, whose sign depends on the order of a sum."""

    def subtract_sums(module, x):
        terms = x[..., None] * torch.linspace(1, 2, 1000)
        return terms.sum(-1) - terms.detach().flip(-1).sum(-1)

    module = torch.nn.Sequential(models.Expression(subtract_sums), torch.nn.ReLU())
    module.append(models.Expression(lambda _, x: x + 1000))
    report = convert(module, torch.randn(16, 4)).report
    assert max(row["error"] for row in report["gradients"]) < 1e-5


def test_layout_map_overrides_default_rule(models):
    layout_map = keras.distribution.LayoutMap(kn.distribute("data", 2).device_mesh)
    layout_map[r"qkv\.weight"] = ("model", None)
    module, batches = models.build_language_model()
    model = convert(module, batches[0], layout_map=layout_map)
    shapes = [weight.value.addressable_shards[0].data.shape for weight in model.weights]
    assert shapes == [(512, 16), (24, 16), (48,)]


def test_muon_updates_a_weight_as_its_transposed_kernel(torch):
    for shape in ((4, 12), (6, 6)):
        module = torch.nn.Linear(*shape, bias=False)
        (weight,) = convert(module, torch.ones(1, shape[0])).weights
        kernel, gradient = (
            keras.Variable(weight.value.T, name="weight"),
            torch.randn(weight.shape).numpy(),
        )
        for variable, value in ((weight, gradient), (kernel, gradient.T)):
            groups = [kn.ParameterGroup("weight", algorithm="muon")]
            kn.MuonAdamW(parameter_groups=groups).apply([value], [variable])
        np.testing.assert_allclose(weight.numpy().T, kernel.numpy(), atol=1e-6)


def test_checkpoint_resumes_pretraining_exactly(torch, models, corpus, tmp_path):
    class Interrupt(kn.UpdateCallback):
        def on_update(self, record, paused):
            if record["step"] == 3:
                raise KeyboardInterrupt

    def train(seed, directory, *callbacks):
        torch.manual_seed(seed)
        tokenizer = kn.NanochatTokenizer.from_preset(UPSTREAM_CHECKPOINT)
        module, batch = models.LanguageModel(dropout=0.1), models.generate_batches()[0]
        model = convert(module, batch, dtype="bfloat16", tokenizer=tokenizer)
        groups = [kn.ParameterGroup(r"qkv\.weight", algorithm="muon")]
        model.compile(kn.MuonAdamW(parameter_groups=groups))
        data = kn.data.pretraining(corpus, model, batch_size=8)
        checkpoint = kn.Checkpoint(tmp_path / directory, save_every=2)
        return fit_losses(model, data, steps_per_epoch=5, callbacks=[*callbacks, checkpoint])

    expected = train(0, "complete")
    with pytest.raises(KeyboardInterrupt):
        train(0, "resumed", Interrupt())
    assert train(1, "resumed") == expected[2:] and expected[-1] < expected[0]


def test_bfloat16_computes_matmuls_in_16_bits(models):
    module, batches = models.build_language_model()
    model = convert(module, batches[0], dtype="bfloat16")
    assert {weight.dtype for weight in model.weights} == {"float32"}
    logits = jax.jit(model)(batches[0][0].numpy())
    assert logits.dtype == "bfloat16"
    np.testing.assert_allclose(logits.astype("float32"), module(batches[0][0]).detach(), atol=0.1)


def test_gradient_of_a_16_bit_scalar_is_summed_in_float32(torch, models):
    module = models.Expression(lambda module, x: module.scale * x.abs())
    module.scale = torch.nn.Parameter(torch.ones(1))
    report = convert(module.bfloat16(), torch.randn(2000, 4).bfloat16()).report
    assert next(row["error"] for row in report["gradients"] if row["name"] == "scale") < 2**-7


def test_invalid_use_raises(torch, models):
    module, x = torch.nn.Linear(4, 4), torch.ones(3, 4)
    for arguments, options, message in (
        ((len, x), {}, "module must be a `torch.nn.Module`"),
        ((module, 3), {}, "example_inputs must be a tensor"),
        ((module, x), {"dtype": "float16"}, "dtype='float16' must be"),
        ((module, x.T), {}, "fails in eager torch.*mat1"),
    ):
        with pytest.raises(ValueError, match=message):
            convert(*arguments, **options)
    model = convert(module, x)
    model.compile("sgd")
    with pytest.raises(ValueError, match="returns neither one scalar"):
        model.fit(x, verbose=0)
    with pytest.raises(ValueError, match="Pass `steps_per_epoch`"):
        model.fit(itertools.repeat(torch.ones(2**20, 4)), verbose=0)
    with pytest.raises(ValueError, match=r"one row count, and have \[2, 3\]"):
        model.fit(x, x[:2], verbose=0)
    with pytest.raises(ValueError, match="Use `save_weights`"):
        model.save("model.keras")
    kn.distribute(num_devices=2)
    with pytest.raises(ValueError, match=r"has 3 rows\. Use a multiple of the mesh's 2 replicas"):
        model.fit(x, verbose=0)


def test_a_step_that_exceeds_the_memory_names_the_fix(torch, monkeypatch):
    model = convert(torch.nn.Linear(4, 4), x := torch.ones(3, 4))
    model.compile("sgd", "mse")
    device = backends.devices.get_device_info()._replace(memory_bytes=1)
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)
    with pytest.raises(MemoryError, match="gradient_accumulation_steps"):
        model.fit(x, x, verbose=0)


@pytest.mark.parametrize("function", ["build_language_model", "build_flash_attention"])
def test_command_lowers_splash_and_writes_a_script_that_trains(function, tmp_path, capsys, request):
    for name in ("flash_attn", "flash_attn_interface"):
        request.addfinalizer(lambda name=name: sys.modules.pop(name))
    arguments = ["convert", f"{MODELS_PATH}:{function}", "--out", str(tmp_path)]
    main([*arguments, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["splash_kernels"] == 2 and report["gradients"]
    assert re.search(r"convert_models.py:\d+$", report["attention"][0]["location"])
    first, last = runpy.run_path(str(tmp_path / "train.py"))["model"].history.history["loss"]
    assert last < first and (tmp_path / "trained.pt").exists()
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "is not empty" in capsys.readouterr().err
