"""Comparing and migrating fingerprints, and resolving the flags that they contain."""

import pytest
from helpers import REFERENCE_DIRECTORY

from keras_nanochat.cli.main import parse_arguments
from keras_nanochat.config.commands.pretrain import PretrainSettings
from keras_nanochat.run_store import fingerprint
from keras_nanochat.run_store.fingerprint import check_fingerprint, find_differences
from keras_nanochat.utils.hashing import PYTHON_TAG

pytestmark = pytest.mark.one_backend
CURRENT = {fingerprint.VERSION_KEY: fingerprint.VERSION}
RELEASE_0_3_0 = {fingerprint.INITIAL_MODEL_KEY: "untrained", "depth": 12, "updates": 6}


def build_settings(**flags):
    return PretrainSettings(data="", out="", **flags)


def test_fields_that_a_stored_run_lacks_compare_as_their_old_values():
    saved = fingerprint.read_fingerprint(REFERENCE_DIRECTORY / "release_0.2.0" / "pretrain_keep")
    unchanged = {"lookahead": 0, "scale_smear_lr": False, "data identity": "a", "loss code": None}
    check_fingerprint(saved, unchanged, "run")
    for name, value in {"lookahead": 0.3, "scale_smear_lr": True, "loss code": "a"}.items():
        with pytest.raises(ValueError, match=f"{name} was .* and is {value!r}"):
            check_fingerprint(saved, {name: value}, "run")
    with pytest.raises(ValueError, match="read them into other splits or batches"):
        check_fingerprint(saved, {"data": "b"}, "run")


def test_missing_key_is_none_unless_an_older_release_omitted_it():
    assert find_differences(CURRENT, CURRENT | {"a": 1, "b": None}) == ["a"]
    assert not find_differences({fingerprint.VERSION_KEY: 2}, CURRENT | {"a": 1})


def test_validation_data_and_total_steps_distinguish_runs_and_may_change_on_resume():
    first, second = (CURRENT | {"validation data": x, "total steps": x} for x in (1, 2))
    assert find_differences(first, second) == ["validation data", "total steps"]
    check_fingerprint(first, second, "run")


def test_unidentified_code_is_reported_and_differs_from_itself(capsys):
    run = CURRENT | {"loss code": "unidentified (cannot pickle a lock)"}
    fingerprint.log_unidentified_code(run)
    assert "cannot pickle a lock), so this run equals no other" in capsys.readouterr().err
    assert find_differences(run, run) == ["loss code"]


def test_older_run_with_a_custom_loss_needs_one_and_then_stores_its_hash():
    saved = fingerprint.migrate_fingerprint(RELEASE_0_3_0 | {"loss argument": "a"})
    current = {"loss code": f"{PYTHON_TAG}:b"}
    check_fingerprint(saved, current, "run")
    with pytest.raises(ValueError, match="loss code was 'unrecorded' and is None"):
        check_fingerprint(saved, {"loss code": None}, "run")
    resumed = fingerprint.migrate_fingerprint(saved | current)
    assert find_differences(resumed, {"loss code": f"{PYTHON_TAG}:c"}) == ["loss code"]


def test_older_run_keeps_the_defaults_of_its_release():
    saved = fingerprint.migrate_fingerprint(RELEASE_0_3_0)
    old = build_settings(depth=12, recipe="fast", lookahead=0.1)
    assert old.learnable_rmsnorm and old.scale_smear_lr
    old.apply_defaults(fingerprint.get_flag_defaults(saved, "fast", 12))
    assert (old.learnable_rmsnorm, old.scale_smear_lr, old.vocab_size) == (False, False, None)
    assert (old.small_batch_exponent, old.lookahead) == (0.25, 0.1)


def test_flag_at_its_default_value_overrides_a_named_recipe():
    flags = ["--data=a", "--out=b", "--recipe=fast", "--batch-scale=1", "--no-learnable-rmsnorm"]
    settings = PretrainSettings(**parse_arguments("pretrain", flags)[0])
    assert settings.given_flags == {"recipe": "fast", "batch_scale": 1, "learnable_rmsnorm": False}
    assert (settings.depth, settings.batch_scale, settings.vocab_size) == (20, 1, 49152)
