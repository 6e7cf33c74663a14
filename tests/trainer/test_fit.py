import functools
import itertools
import os
import signal
import traceback

import grain
import keras
import numpy as np
import pytest
from helpers import (
    LossRecorder,
    assert_same_weights,
    build_inputs,
    build_tiny_lm,
    compute_loss_and_gradients,
    generate_stories,
    generate_token_ids,
    to_numpy,
)

import keras_nanochat as kn
from keras_nanochat import backends
from keras_nanochat.data.input_adapters import InputAdapter
from keras_nanochat.data.input_checks import read_batch
from keras_nanochat.trainer.fit import build_dataset

# One layer compiles in half the time, and equal models share their compiled steps.
build_lm = functools.partial(build_tiny_lm, num_layers=1)


def compute_reference_loss(lm, inputs, targets, weights):
    logits = lm.predict(inputs, verbose=0).astype("float64")
    target_logits = np.take_along_axis(logits, targets[..., None], -1)[..., 0]
    losses = np.log(np.exp(logits).sum(-1)) - target_logits
    weights = weights * inputs["padding_mask"]
    return (losses * weights).sum() / (weights != 0).sum()


def build_uneven_batch():
    rng = np.random.default_rng(0)
    inputs = build_inputs(generate_token_ids(6, 32))
    inputs["padding_mask"][1, :9] = inputs["padding_mask"][2, 20:] = False
    weights = (rng.random((6, 32)) < np.linspace(0, 1, 6)[:, None]) * rng.random((6, 32))
    return inputs, generate_token_ids(6, 32, seed=1), weights


def test_default_fit_converges_and_second_fit_fine_tunes(capsys):
    lm = build_lm(trained=False, dtype=None)
    texts = generate_stories(400)
    validation_data = generate_stories(40, seed=1)
    history = lm.fit(
        texts, batch_size=8, epochs=2, validation_data=validation_data, verbose=None
    ).history
    precision = "bfloat16" if backends.devices.get_device_info().has_bfloat16 else "float32"
    assert f"Training in {precision}" in capsys.readouterr().err
    frequencies = np.unique(np.concatenate(lm.tokenizer(validation_data)), return_counts=True)[1]
    frequencies = frequencies / frequencies.sum()
    unigram_entropy = -(frequencies * np.log(frequencies)).sum()
    assert history["val_loss"][1] < min(history["val_loss"][0], 0.8 * unigram_entropy)
    assert lm.evaluate(validation_data, batch_size=8, verbose=0) == pytest.approx(
        history["val_loss"][1]
    )
    first = lm.optimizer.schedule
    assert first.steps == int(lm.optimizer.step) and first.weight_decay > 0

    other = [text.replace("ball", "kite") for text in texts[:100]]
    initial_loss = lm.evaluate(other, batch_size=8, verbose=0)
    lm.fit(other, batch_size=8, epochs=2, verbose=0)
    second = lm.optimizer.schedule
    assert second.steps == int(lm.optimizer.step) < first.steps
    assert (second.weight_decay, second.warmup_steps, second.final_lr_frac) == (0, 0, 0)
    assert lm.evaluate(other, batch_size=8, verbose=0) < 0.8 * initial_loss


def test_fit_reaches_the_mlp_in_at_most_14_frames(monkeypatch):
    lm, package = build_tiny_lm(trained=False, num_layers=1), os.path.dirname(kn.__file__)

    def apply_mlp(self, inputs, linear):
        frames[:] = [x.name for x in traceback.extract_stack() if x.filename.startswith(package)]
        if "train_batch" in frames:
            raise InterruptedError
        return inputs  # Keras first calls the model to infer its output shape.

    frames = []
    monkeypatch.setattr(kn.NanochatDecoder, "apply_mlp", apply_mlp)
    with pytest.raises(InterruptedError):
        lm.fit(generate_token_ids(2, 33), verbose=0)
    assert frames[0] == "fit_model" and len([*frames, "apply_mlp"]) <= 14, frames


def test_step_is_independent_of_micro_batch_size():
    inputs, targets, weights = build_uneven_batch()
    expected = compute_reference_loss(build_lm(), inputs, targets, weights)
    models = [build_lm() for _ in range(3)]
    for lm, micro_batch_size in zip(models, (1, 3, None), strict=True):
        # The last has a Keras loss with another reduction.
        loss = (
            "auto"
            if micro_batch_size
            else keras.losses.SparseCategoricalCrossentropy(True, reduction="sum")
        )
        token_count = 1 if micro_batch_size else (weights * inputs["padding_mask"] != 0).sum()
        lm.compile(keras.optimizers.SGD(0.5), loss, micro_batch_size=micro_batch_size)
        history = lm.fit(inputs, targets, sample_weight=weights / token_count, verbose=0)
        assert history.history["loss"][0] == pytest.approx(expected, abs=1e-5)
    assert_same_weights(models[0], models[1], atol=1e-6)
    assert_same_weights(models[0], models[2], atol=1e-6)
    assert np.abs(to_numpy(models[0].weights[0]) - to_numpy(build_lm().weights[0])).max() > 1e-4


def test_skipping_masked_chunks_preserves_gradients():
    backbone, ids = build_tiny_lm(num_layers=1).backbone, generate_token_ids(3, 21)
    weights = np.random.default_rng(0).normal(size=ids.shape) * (ids % 3 == 0)
    batch = read_batch(backbone, ids, ids[::-1], weights)
    results = (
        compute_loss_and_gradients(backbone, batch, 3, False, chunk_logits)
        for chunk_logits in (2**20, 2**12)
    )
    for expected, actual in zip(*map(keras.tree.flatten, results), strict=True):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), rtol=1e-4, atol=1e-6)


def test_evaluate_weights_batches_by_token_count():
    lm, batch = build_lm(), build_uneven_batch()
    loss = lm.evaluate(*batch[:2], sample_weight=batch[2], batch_size=4, verbose=0)
    assert loss == pytest.approx(compute_reference_loss(lm, *batch), abs=1e-5)


def test_fully_masked_batch_gives_a_zero_gradient():
    lm = build_lm()
    lm.compile(keras.optimizers.SGD(1.0))
    assert lm.train_on_batch(generate_token_ids(2, 32), np.full((2, 32), -1)) == 0
    assert_same_weights(lm, build_lm())


def test_non_finite_step_is_skipped_and_raises():
    lm, reference_lm = build_lm(), build_lm()
    finite_batch = (generate_token_ids(2, 32), generate_token_ids(2, 32, seed=1), np.ones((2, 32)))
    for model in (lm, reference_lm):
        model.compile(kn.MuonAdamW(schedule=kn.Schedule()))
    reference_lm.fit([finite_batch], verbose=0)
    with pytest.raises(FloatingPointError, match=r"Step 2 .* not finite"):
        lm.fit(
            [finite_batch, (*finite_batch[:2], np.full((2, 32), np.inf)), finite_batch], verbose=0
        )
    assert_same_weights(lm, reference_lm)
    for actual, expected in zip(
        lm.optimizer.variables, reference_lm.optimizer.variables, strict=True
    ):
        np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected))


def test_keras_callbacks_metrics_and_optimizers(tmp_path):
    lm = build_lm()
    lm.compile("adam", weighted_metrics=["sparse_categorical_accuracy"])
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.EarlyStopping(min_delta=100, patience=1),
    ]
    history = lm.fit(
        generate_stories(30), epochs=9, validation_split=0.2, callbacks=callbacks, verbose=0
    )
    assert len(history.history["val_sparse_categorical_accuracy"]) == 2
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3


def test_initial_epoch_continues_from_a_keras_checkpoint(tmp_path):
    ids, uninterrupted = generate_token_ids(4, 33), build_lm(trained=False)
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    uninterrupted.fit(ids, batch_size=2, epochs=3, shuffle=False, callbacks=[saver], verbose=0)
    resumed = keras.saving.load_model(tmp_path / "1.keras")
    resumed.fit(ids, batch_size=2, epochs=3, shuffle=False, initial_epoch=1, verbose=0)
    assert_same_weights(uninterrupted, resumed)


def test_sigint_preserves_weights():
    def send_interrupt(batch, logs):
        if batch == 2:
            os.kill(os.getpid(), signal.SIGINT)

    lm = build_lm()
    with pytest.raises(KeyboardInterrupt):
        callback = keras.callbacks.LambdaCallback(on_train_batch_begin=send_interrupt)
        lm.fit(generate_token_ids(20, 33), batch_size=2, callbacks=[callback], verbose=0)
    assert int(lm.optimizer.iterations) == 3
    assert all(np.isfinite(weight).all() for weight in lm.get_weights())


def test_callback_freezes_and_unfreezes_a_layer_silently(capfd, caplog):
    lm, ids, snapshots = build_lm(), generate_token_ids(2, 33), []
    layer = lm.backbone.transformer_layers[0]

    def toggle_trainable(batch, logs):
        layer.trainable = not layer.trainable
        snapshots.append(np.concatenate([x.ravel() for x in layer.get_weights()]))

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=toggle_trainable)
    lm.compile(keras.optimizers.SGD(0.1, use_ema=True))
    lm.fit([ids], steps_per_epoch=3, callbacks=[callback], verbose=0)
    assert [np.array_equal(*pair) for pair in itertools.pairwise(snapshots)] == [True, False]
    lm.compile("sgd")  # Its slots will not cover the frozen layer.
    with pytest.raises(ValueError, match="became trainable after the optimizer was built"):
        lm.fit([ids], steps_per_epoch=3, callbacks=[callback], verbose=0)
    assert np.isfinite(lm.predict(["Tom"], verbose=0)).all()
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_data_error_is_raised_after_the_callbacks_get_every_step():
    class Recorder(LossRecorder):
        def on_data_error(self, step):
            self.counts = step, len(self.values), int(self.model.optimizer.iterations)

    def iterate_batches():
        yield from generate_token_ids(16, 33).reshape(8, 2, 33)
        raise ConnectionError

    recorder = Recorder()
    with pytest.raises(ConnectionError):
        build_lm().fit(iterate_batches(), steps_per_epoch=20, callbacks=[recorder], verbose=0)
    assert len(set(recorder.counts)) == 1 and recorder.counts[0] >= 4


def build_tf_dataset(elements):
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(elements)


TEXTS = [*generate_stories(20), "long " * 500]
TEXT_SOURCES = {
    "list": lambda: TEXTS,
    "array": lambda: np.array(TEXTS),
    "generator": lambda: iter(TEXTS),
    "batches": lambda: [TEXTS[:7], TEXTS[7:]],
    "grain": lambda: grain.MapDataset.source(TEXTS).batch(4),
    "grain iterator": lambda: grain.MapDataset.source(TEXTS).to_iter_dataset(),
    "tf.data": lambda: build_tf_dataset(TEXTS).batch(4),
}


@pytest.mark.parametrize("source", TEXT_SOURCES)
@pytest.mark.parametrize("stream", [False, True])
def test_every_token_of_every_text_is_a_target_once(source, stream):
    lm = build_lm(trained=False)
    steps = InputAdapter(lm, 4, None, "steps", seed=0)(TEXTS).steps_per_epoch
    adapter = InputAdapter(lm, 4, steps if stream else None, seed=0)
    dataset = build_dataset(adapter, TEXT_SOURCES[source]())
    batches = list(itertools.islice(dataset.iterate_batches(), dataset.steps_per_epoch))
    assert {targets.shape for _, targets, _ in batches} == {(4, 32)}
    targets = np.concatenate([targets[weights > 0] for _, targets, weights in batches])
    assert sorted(targets[targets != 491]) == sorted(itertools.chain(*lm.tokenizer(TEXTS)))


def test_texts_are_shuffled_by_seed_and_keep_their_weights():
    lm = build_lm(trained=False)
    first, repeated, other = (
        next(InputAdapter(lm, 4, None, "", s)(TEXTS).iterate_batches())[1] for s in (0, 0, 1)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)
    _, targets, weights = next(
        InputAdapter(lm, 4, None, "", 0)(["1 1", "2 2"], None, [3, 0.5]).iterate_batches()
    )
    assert (set(weights[targets == 49]), set(weights[targets == 50])) == ({3}, {0.5})


def test_tokenized_inputs_bypass_the_preprocessor():
    lm = build_lm()
    lm.preprocessor = None
    lm.compile("sgd")
    ids = generate_token_ids(6, 33)
    batch = (build_inputs(ids[:, :-1]), ids[:, 1:], np.ones((6, 32), "float32"))
    samples = [keras.tree.map_structure(lambda x, i=i: x[i], batch) for i in range(6)]
    expected = compute_reference_loss(lm, *batch)
    for make_dataset in (
        lambda: iter([ids[:4], ids[4:]]),
        lambda: grain.MapDataset.source(samples).batch(4),
        lambda: build_tf_dataset(batch).batch(4),
    ):
        assert lm.evaluate(make_dataset(), verbose=0) == pytest.approx(expected, abs=1e-5)
        start = int(lm.optimizer.iterations)
        lm.optimizer.learning_rate = 0.0
        history = lm.fit(
            make_dataset(), epochs=2, validation_data=make_dataset(), verbose=0
        ).history
        assert int(lm.optimizer.iterations) == start + 4
        assert history["loss"] + history["val_loss"] == pytest.approx([expected] * 4, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: ([],), "empty"),
        (lambda: (["", ""],), "empty"),
        (lambda: (iter([]),), "empty"),
        (lambda: ("one text",), "Wrap one text in a list"),
        (lambda: (["text", None],), "Item 1"),
        (lambda: (itertools.repeat(generate_token_ids(2, 8)),), "steps_per_epoch"),
        (lambda: (grain.MapDataset.source(TEXTS).repeat(),), "steps_per_epoch"),
        (lambda: (generate_token_ids(2, 8), generate_token_ids(2, 7)), "must share"),
        (
            lambda: (generate_token_ids(2, 8), generate_token_ids(2, 8) + 500),
            "targets holds the id",
        ),
        (lambda: (generate_token_ids(8, 8),), "micro_batch_size=3 does not divide the 8 sequences"),
    ],
)
def test_invalid_data_is_rejected_before_compilation(arguments, message):
    lm = build_lm(trained=False)
    lm.compile(micro_batch_size=3)
    with pytest.raises(ValueError, match=message):
        lm.fit(*arguments())
    assert lm.train_function is None


def test_invalid_later_batch_preserves_weights():
    lm, ids = build_lm(), generate_token_ids(12, 33)
    ids[9, 3] = 500
    lm.optimizer.learning_rate = 0.0
    for call in (lm.evaluate, lm.fit):
        with pytest.raises(ValueError, match="out of range"):
            call(list(ids.reshape(6, 2, 33)), verbose=0)
        assert_same_weights(lm, build_lm())
    with pytest.raises(ValueError, match="out of range"):
        lm.predict(build_inputs(ids), batch_size=2, verbose=0)
    assert_same_weights(lm, build_lm())


def test_train_on_batch_still_learns_after_a_schedule_has_ended():
    lm, ids = build_lm(), generate_token_ids(2, 33)
    lm.fit(ids, verbose=0)
    assert lm.train_on_batch(ids) > lm.train_on_batch(ids) > lm.test_on_batch(ids)


def test_16_bit_weights_are_not_trained():
    with pytest.raises(ValueError, match="mixed_bfloat16"):
        build_tiny_lm(trained=False, dtype="bfloat16").fit(["text"])


def test_bits_per_byte_excludes_special_tokens():
    lm, text = build_lm(), "naïve café"
    ids = np.array([[491, *lm.tokenizer(text), 491]])
    weights = np.array([[1.0] * (ids.shape[1] - 2) + [0]])
    nats = (
        compute_reference_loss(lm, build_inputs(ids[:, :-1]), ids[:, 1:], weights) * weights.sum()
    )
    assert kn.bits_per_byte(lm, ids) == pytest.approx(nats / np.log(2) / 12, rel=1e-5)
