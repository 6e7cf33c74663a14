import itertools

import keras
import numpy as np
import pytest
from helpers import (
    TOY_FLAGS,
    assert_same_update,
    assert_same_weights,
    build_inputs,
    build_tiny_lm,
    generate_conversations,
    generate_stories,
    generate_token_ids,
    read_jsonl,
    to_numpy,
)
from keras import ops

import keras_nanochat as kn
from keras_nanochat.data.input_adapters import InputAdapter
from keras_nanochat.trainer.dispatcher import StopFit
from keras_nanochat.trainer.fit import build_dataset

OPTIMIZER_NAMES = (
    "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Muon Nadam RMSprop SGD"
)
IDS = generate_token_ids(6, 33)


class Recorder(kn.UpdateCallback):
    def __init__(self, stop_step=None):
        super().__init__()
        self.records, self.stop_step = [], stop_step

    def on_update(self, record, paused):
        self.records.append(record)
        if record["step"] == self.stop_step:
            raise StopFit


def record_fit(lm, data, key="loss", callbacks=(), **options):
    recorder = Recorder()
    lm.fit(data, callbacks=[recorder, *callbacks], verbose=0, **options)
    return [record[key] for record in recorder.records]


@pytest.fixture(scope="module")
def frozen_lm():
    """A model that steps do not change, so that a loss identifies its batch."""
    lm = build_tiny_lm(num_layers=1)
    lm.compile(keras.optimizers.SGD(0.0))
    return lm


def test_initial_epoch_continues_the_data(frozen_lm, corpus):
    def make_corpus():
        return kn.data.pretraining(corpus, frozen_lm, batch_size=2)

    options, batches = (
        {"steps_per_epoch": 2, "epochs": 2},
        list(generate_token_ids(8, 33).reshape(4, 2, 33)),
    )
    for make_data in (make_corpus, lambda: batches, lambda: IDS):
        arguments = options | {"batch_size": 2}
        expected = record_fit(frozen_lm, data := make_data(), **arguments)
        assert expected[:2] != expected[2:]
        for other_data in (data, make_data()):
            assert record_fit(frozen_lm, other_data, initial_epoch=1, **arguments) == expected[2:]
    # As in Keras, a generator continues from where it is.
    expected = record_fit(frozen_lm, batches[2:])
    assert record_fit(frozen_lm, iter(batches[2:]), initial_epoch=1, **options) == expected


def test_backup_and_restore_continues_the_data(frozen_lm, tmp_path):
    def raise_interrupt(epoch, logs):
        if epoch == 1:
            raise RuntimeError("interrupted")

    options = {"batch_size": 2, "epochs": 2}
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    expected = record_fit(frozen_lm, IDS, **options)
    with pytest.raises(RuntimeError, match="interrupted"):
        callbacks = [backup, keras.callbacks.LambdaCallback(on_epoch_begin=raise_interrupt)]
        record_fit(frozen_lm, IDS, callbacks=callbacks, **options)
    assert record_fit(frozen_lm, IDS, callbacks=[backup], **options) == expected[3:]
    assert record_fit(frozen_lm, IDS, **options) == expected


def test_terminate_on_nan_stops_without_an_error(frozen_lm):
    batches = [(IDS[:2, 1:], IDS[:2, 1:], np.full(2, weight)) for weight in (1, np.inf, 1)]
    losses = record_fit(frozen_lm, batches, callbacks=[keras.callbacks.TerminateOnNaN()])
    assert np.isfinite(losses).tolist() == [True, False]


def test_predict_takes_token_ids_without_a_mask(frozen_lm):
    expected = frozen_lm.predict(build_inputs(IDS), verbose=0)
    for x in (IDS.tolist(), {"token_ids": IDS}):
        np.testing.assert_array_equal(frozen_lm.predict(x, verbose=0), expected)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_weight": {0: 2.0}}, "class_weight"),
        ({"epochs": -1}, "epochs"),
        ({"validation_data": [build_inputs(IDS), IDS]}, "as a tuple"),
        ({"callbacks": [keras.callbacks.BackupAndRestore("unused", save_freq=5)]}, "save_freq=5"),
    ],
)
def test_unsupported_fit_argument_is_rejected(frozen_lm, arguments, message):
    with pytest.raises(ValueError, match=message):
        frozen_lm.fit(IDS, **arguments)


@pytest.mark.one_backend
def test_evaluation_never_repeats_data(frozen_lm):
    adapter = InputAdapter(frozen_lm, 2, steps=9)
    assert build_dataset(adapter, IDS).steps_per_epoch == 3
    assert build_dataset(adapter, [IDS[:2], IDS[2:4]]).steps_per_epoch == 2
    with pytest.raises(ValueError, match="fewer than `steps` batches"):
        list(itertools.islice(build_dataset(adapter, iter([IDS[:2]])).iterate_batches(), 9))


@pytest.mark.one_backend
def test_py_dataset_hooks_run_between_epochs(frozen_lm):
    class EpochDataset(keras.utils.PyDataset):
        epoch = 0

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return np.full((1, 4), self.epoch)

        def on_epoch_end(self):
            self.epoch += 1

    batches = InputAdapter(frozen_lm, repeat=True)(EpochDataset()).iterate_batches()
    assert [next(batches)[1][0, 0] for _ in range(3)] == [0, 1, 2]


@pytest.mark.one_backend
def test_data_frame_trains_only_on_its_text_column(frozen_lm):
    texts = generate_stories(4)
    frame = pytest.importorskip("pandas").DataFrame({"url": list("abcd"), "text": texts})
    actual, expected = (next(InputAdapter(frozen_lm)(x).iterate_batches()) for x in (frame, texts))
    np.testing.assert_array_equal(actual[1], expected[1])


@pytest.mark.one_backend
def test_untrained_preset_derives_its_short_window():
    sizes = {"vocabulary_size": 64, "num_layers": 2, "hidden_dim": 32, "max_sequence_length": 256}
    assert kn.NanochatBackbone.from_preset("nanochat_d4", **sizes).architecture.short_window == 128


def test_schedule_counts_accumulated_updates_and_is_recorded():
    lm = build_tiny_lm(num_layers=1)
    lm.compile(kn.MuonAdamW(0.5, gradient_accumulation_steps=2))
    rates = record_fit(lm, IDS[:4], "learning_rate", batch_size=1, epochs=2)
    peak_rate = 0.5 * lm.optimizer.schedule.matrix_lr
    assert rates == pytest.approx(peak_rate * np.repeat([1, 1, 1, 0.5], 2))
    lm.compile(kn.MuonAdamW(schedule=lm.optimizer.schedule))
    with pytest.raises(ValueError, match="decays to 0 after 4"):
        lm.fit(IDS, epochs=5)


@pytest.mark.verify
def test_fit_after_sft_has_its_own_schedule(tmp_path):
    lm, flags = build_tiny_lm(num_layers=1), {"eval_every": -1, "sample_every": -1, "eager": True}
    kn.sft(lm, tmp_path, generate_conversations(20), num_iterations=2, **flags)
    assert min(record_fit(lm, IDS, "learning_rate", epochs=6)) > 0


@pytest.mark.verify
def test_resume_in_mid_epoch_is_exact_with_loss_scale_ema_and_lookahead(tmp_path):
    def train_model(*callbacks):
        lm = build_tiny_lm(num_layers=1)
        lm.recipe = kn.Recipe(recipe="fast")
        lm.compile(kn.MuonAdamW(use_ema=True), precision="float16")
        lm.fit(IDS, batch_size=2, epochs=2, callbacks=callbacks, verbose=0)
        return lm

    expected = train_model()
    train_model(kn.Checkpoint(tmp_path / "run", time_limit=0))
    actual = train_model(
        keras.callbacks.CSVLogger(tmp_path / "log.csv"), kn.Checkpoint(tmp_path / "run")
    )
    assert_same_weights(actual, expected)
    assert actual.trainer_state.loss_scaler == expected.trainer_state.loss_scaler
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3


@pytest.mark.verify
def test_pretrain_takes_a_loss_and_a_stock_optimizer(corpus, tmp_path):
    class OffsetLoss(kn.TokenLoss):
        def compute_loss(self, hidden_states, head_kernel, batch):
            offset = 100 * ops.sum(batch.weights)
            return super().compute_loss(hidden_states, head_kernel, batch) + offset

    def run_pretraining(**options):
        optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 4))
        flags = TOY_FLAGS | {"num_iterations": 4, "eager": True, "optimizer": optimizer}
        return kn.pretrain(corpus, tmp_path, **flags, **options)

    assert not run_pretraining(loss=OffsetLoss(), time_limit="0s")["finished"]
    with pytest.raises(ValueError, match="other settings: loss"):
        run_pretraining()
    assert run_pretraining(loss=OffsetLoss())["val_bpb"] < 10
    records = read_jsonl(tmp_path / "metrics.jsonl")
    assert records[0]["loss"] > records[-1]["loss"] > 100
    expected_rates = 0.005 * (1 + np.cos(np.pi * np.arange(4) / 4))
    assert [record["learning_rate"] for record in records] == pytest.approx(expected_rates, 1e-5)


@pytest.mark.verify
@pytest.mark.parametrize("name", OPTIMIZER_NAMES.split())
def test_stock_optimizer_gives_the_update_of_a_plain_keras_model(name):
    # With fewer layers, backout_lambda's gradient is rounding error, which Adam amplifies.
    lm, backbone_lm = build_tiny_lm(num_layers=3), build_tiny_lm(num_layers=3)
    reference = keras.Model(backbone_lm.input, backbone_lm.output)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    initial_weights = [to_numpy(weight).copy() for weight in lm.weights]
    for model in (lm, reference):
        model.compile(getattr(keras.optimizers, name)(0.01, global_clipnorm=0.5), loss)
        for _ in range(2):
            model.train_on_batch(build_inputs(IDS[:, :-1]), IDS[:, 1:])
    actual, expected = ([to_numpy(w) for w in model.weights] for model in (lm, backbone_lm))
    assert_same_update(initial_weights, actual, expected, 0.02)
