import numpy as np
import pytest
from helpers import build_inputs, build_tiny_lm, generate_token_ids, to_numpy


@pytest.fixture(scope="module")
def lm():
    return build_tiny_lm(num_layers=1)


@pytest.mark.parametrize("invalid_id", [-1, 500])
def test_out_of_range_ids_are_rejected(lm, invalid_id):
    backbone, valid, invalid = lm.backbone, build_inputs([[1, 2]]), build_inputs([[1, invalid_id]])
    expected = backbone.predict(valid, verbose=0)
    for call in (
        lambda: backbone.predict(invalid, verbose=0),
        lambda: backbone.predict(((x,) for x in (valid, valid, valid, invalid)), verbose=0),
        lambda: backbone.predict_on_batch(invalid),
        lambda: lm.call_with_cache(invalid["token_ids"], lm.allocate_cache(1, 8), 0),
    ):
        with pytest.raises(ValueError, match=f"id {invalid_id}, which is out of range"):
            call()
    padded = invalid | {"padding_mask": np.array([[True, False]])}
    np.testing.assert_allclose(backbone.predict(padded, verbose=0)[:, 0], expected[:, 0], atol=1e-6)


@pytest.mark.parametrize(("index", "token_count"), [(8, 1), (5, 4), (0, 9), (-1, 1)])
def test_write_outside_the_cache_is_rejected(lm, index, token_count):
    cache = lm.allocate_cache(1, 8)
    with pytest.raises(ValueError, match=f"cache index {index}"):
        lm.call_with_cache(generate_token_ids(1, token_count), cache, index)
    assert not any(to_numpy(array).any() for array in cache)


def test_write_can_fill_the_cache(lm):
    ids = generate_token_ids(1, 8)
    hidden = lm.call_with_cache(ids, lm.allocate_cache(1, 8), 0)[1]
    expected = lm.backbone.predict(build_inputs(ids), verbose=0)
    np.testing.assert_allclose(to_numpy(hidden), expected, atol=1e-5)
