"""XLA picks CPU kernels by shape, and has none for some bfloat16 matmuls: try awkward sizes."""

import numpy as np
import pytest
from helpers import build_inputs, build_tiny_lm, generate_token_ids, to_numpy

# Batch size, length, hidden size, query heads, key-value heads.
SHAPES = [
    (1, 1, 24, 1, 1),
    (1, 128, 128, 1, 1),
    (2, 2, 32, 16, 1),
    (3, 257, 64, 2, 2),
    (1, 64, 64, 4, 2),
    (8, 32, 48, 2, 2),
]


@pytest.mark.verify
@pytest.mark.parametrize(("rows", "length", "width", "heads", "kv_heads"), SHAPES)
@pytest.mark.xla_optimized
def test_bfloat16_follows_float32(rows, length, width, heads, kv_heads):
    sizes = {"hidden_dim": width, "num_query_heads": heads, "num_key_value_heads": kv_heads}
    lm = build_tiny_lm(dtype="mixed_bfloat16", sequence_length=length, **sizes)
    ids = generate_token_ids(rows, length + 1)
    expected = build_tiny_lm(sequence_length=length, **sizes).evaluate(ids, verbose=0)
    history = lm.fit(ids, epochs=2, validation_data=ids, verbose=0).history
    assert history["loss"][0] == pytest.approx(expected, rel=0.02)
    assert history["val_loss"][1] < history["loss"][0]
    assert np.isfinite(to_numpy(lm.predict(build_inputs(ids), verbose=0))).all()
