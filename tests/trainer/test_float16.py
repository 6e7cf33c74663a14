import dataclasses
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import (
    SHARED_DATA_DIRECTORY,
    assert_same_update,
    build_tiny_lm,
    generate_token_ids,
    needs_shared,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.backends.common import DeviceInfo
from keras_nanochat.trainer.state import GROWTH_INTERVAL_STEPS, LossScaler


@pytest.mark.one_backend
def test_scale_halves_on_overflow_and_grows_after_finite_steps(monkeypatch):
    lm, attempts, max_scale = build_tiny_lm(trained=False, num_layers=1), [], 4
    lm.compile("sgd", precision="float16")
    lm.optimizer.build(lm.trainable_weights)
    lm.trainer_state.loss_scaler = scaler = LossScaler(scale=16.0)
    lm.trainer_state.dispatcher = dispatcher = mock.Mock()

    def run_fake_step(state, batch):
        attempts.append(scale := batch[0]["loss_scale"])
        return {"loss": 1, "learning_rate": 2, "overflow": scale > max_scale}, state

    monkeypatch.setattr(backends.train_step, "compile_train_step", lambda *_: run_fake_step)
    lm.make_train_function()
    batches = [({}, np.zeros((1, 1)), None)]
    for _ in range(GROWTH_INTERVAL_STEPS + 1):
        lm.train_function(batches)
        assert dispatcher.enqueue_result.call_args.args[0]["loss_scale"] == 4
    assert attempts == [16, 8, *[4] * GROWTH_INTERVAL_STEPS, 8, 4]
    max_scale = 0
    lm.train_function(batches)
    assert dataclasses.asdict(scaler) == {"scale": 4, "finite_steps": 1}


def test_float16_step_equals_float32_step_with_tiny_gradients():
    """At weights of 1e-6, gradients underflow unless the scale precedes the backward pass."""
    ids, results = generate_token_ids(4, 17), []
    for precision in ("float16", "float32"):
        lm = build_tiny_lm(num_layers=1)
        initial_weights = [to_numpy(weight).copy() for weight in lm.weights]
        lm.compile(keras.optimizers.SGD(1e5), precision=precision, micro_batch_size=2)
        lm.trainer_state.loss_scaler.scale = 2.0**48
        loss = lm.fit(ids, sample_weight=np.full(4, 1e-6), verbose=0).history["loss"][0]
        assert int(lm.optimizer.iterations) == 1
        assert (lm.trainer_state.loss_scaler.scale < 2.0**48) == (precision == "float16")
        results.append((loss, [to_numpy(weight) for weight in lm.weights]))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-3)
    assert_same_update(initial_weights, results[0][1], results[1][1], 0.02)


@pytest.mark.one_backend
def test_float16_is_the_default_on_a_gpu_without_bfloat16(monkeypatch):
    lm = build_tiny_lm(trained=False, dtype=None, num_layers=1)
    device = DeviceInfo("gpu", "Tesla T4", 1, 15 * 10**9, has_bfloat16=False)
    monkeypatch.setattr(backends.devices, "get_device_info", lambda: device)
    assert lm.get_execution_plan((4, 32)).dtype == "float16"
    assert lm.planner.select_decoding_dtype() == "float32"
    lm.planner.resume_dtype("float32")
    assert lm.get_execution_plan((4, 32)).dtype == "float32"


@pytest.mark.verify
@pytest.mark.xla_optimized
@needs_shared
def test_float16_bits_per_byte_are_within_one_percent_of_float32(tmp_path):
    flags = {"depth": 2, "head_dim": 64, "max_seq_len": 64, "total_batch_size": 512}
    flags |= {"vocab_size": 512, "num_iterations": 150, "eval_tokens": 2**14, "sample_every": -1}
    data = SHARED_DATA_DIRECTORY / "demo"
    actual, expected = (
        kn.pretrain(data, tmp_path / dtype, dtype=dtype, eager=True, **flags)["val_bpb"]
        for dtype in ("float16", "float32")
    )
    print(f"float16: {actual:.4f}, float32: {expected:.4f}")
    assert actual == pytest.approx(expected, rel=0.01)
