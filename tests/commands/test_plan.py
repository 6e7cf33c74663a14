import math

import pytest

import keras_nanochat as kn
from keras_nanochat.data.discovery.climbmix import SHARD_TEXT_BYTES


@pytest.mark.one_backend
def test_download_is_sized_for_the_default_packing_which_drops_no_text():
    estimate = kn.plan(depth=24)
    character_count = 4.8 * estimate["steps"] * estimate["total_batch_size"]
    assert estimate["shards"] == math.ceil(character_count / SHARD_TEXT_BYTES)
