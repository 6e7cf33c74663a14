"""`out="gs://..."`, against an in-memory file system."""

import pytest
from helpers import TOY_FLAGS, assert_same_weights
from mock_bucket import serve_bucket  # noqa: F401

import keras_nanochat as kn
from keras_nanochat.run_store import mirror

pytestmark = pytest.mark.one_backend
FLAGS = TOY_FLAGS | {"num_iterations": 4, "eval_every": -1}


def list_steps(bucket):
    return {part for path in bucket.store for part in path.split("/") if part.startswith("step_")}


@pytest.mark.verify
def test_run_in_a_bucket_resumes_exactly_after_failed_uploads(corpus, tmp_path, bucket):
    url = "gs://bucket/run"
    assert kn.pretrain(corpus, url, **FLAGS, time_limit="0s")["report"] == f"{url}/report.html"
    assert not list(tmp_path.glob("cache/keras_nanochat/remote/*"))
    bucket.failing_suffix = "step_00000002/run.json"
    with pytest.raises(OSError, match=r"(?s)Could not write to gs://bucket/run.*as resume_from"):
        kn.pretrain(corpus, url, **FLAGS, time_limit="0s")
    assert list_steps(bucket) == {"step_00000001", "step_00000002"}
    assert list(tmp_path.glob("cache/*/remote/*/run/checkpoints/step_00000002/run.json"))
    bucket.failing_suffix = "model/training.json"
    with pytest.raises(OSError, match="Could not write"):
        kn.pretrain(corpus, url, **FLAGS)
    assert list_steps(bucket) == {"step_00000004"}
    bucket.failing_suffix = None
    assert kn.pretrain(corpus, url, **FLAGS)["model"] == f"{url}/model"
    assert not (tmp_path / "gs:").exists()

    kn.pretrain(corpus, tmp_path / "local", **FLAGS)
    directory = mirror.download_run_model(url)
    assert [path.name for path in directory.iterdir()] == ["model"]
    assert_same_weights(kn.from_preset(url), kn.from_preset(tmp_path / "local"))


def test_foreign_objects_in_a_bucket_are_kept(corpus, bucket):
    bucket().pipe("gs://bucket/run/model/weights.bin", b"the user's own")
    with pytest.raises(FileExistsError, match="out=gs://bucket/run holds model"):
        kn.pretrain(corpus, "gs://bucket/run", **FLAGS)
    assert list(bucket.store) == ["/bucket/run/model/weights.bin"]


def test_unwritable_bucket_fails_before_training(corpus, tmp_path, bucket):
    bucket.failing_suffix = "settings.json"
    with pytest.raises(OSError, match="Could not write to gs://bucket/run"):
        kn.pretrain(corpus, "gs://bucket/run", **FLAGS)
    assert not list(tmp_path.rglob("metrics.jsonl"))


def test_checkpoint_callback_rejects_a_bucket():
    with pytest.raises(ValueError, match="must be a local directory"):
        kn.Checkpoint("gs://bucket/checkpoints")
