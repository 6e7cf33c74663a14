"""Muon's update direction, as pure functions on stacks of Keras kernels, `[N, in, out]`.

Upstream's matrices are transposed: `[out, in]`.
"""

from keras import ops

from keras_nanochat.backends import Tensor, matmul
from keras_nanochat.model.ops import cast_to_dtype_of, cast_to_float32

# (a, b, c) for five steps of the Polar Express (arXiv:2505.16932), with upstream's margins.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
SPECTRAL_MARGIN = 1.01
VARIANCE_BETA = 0.9
INPUT_AXIS, OUTPUT_AXIS, MATRIX_AXES = -2, -1, (-2, -1)


def compute_direction(momenta: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Returns float32 update directions and new variances. Matmuls use the dtype of `momenta`."""
    orthogonal = orthogonalize_matrices(equilibrate_norms(cast_to_float32(momenta)), momenta.dtype)
    return reduce_variance(renormalize_matrices(orthogonal), variances)


def equilibrate_norms(x: Tensor) -> Tensor:
    """Gives every output the same norm, which conditions the spectrum (arXiv:2603.28254)."""
    target = _compute_norm(x, MATRIX_AXES) / x.shape[OUTPUT_AXIS] ** 0.5
    return x * (target / ops.maximum(_compute_norm(x, INPUT_AXIS), 1e-6))


def orthogonalize_matrices(x: Tensor, dtype: str) -> Tensor:
    """Moves every singular value towards 1."""
    x = ops.cast(x / (_compute_norm(x, MATRIX_AXES) * SPECTRAL_MARGIN + 1e-6), dtype)
    is_tall = x.shape[-2] > x.shape[-1]
    if is_tall:  # The Gram matrix of the shorter axis is cheaper.
        x = ops.swapaxes(x, -1, -2)
    for a, b, c in POLAR_EXPRESS:
        gram = cast_to_dtype_of(matmul.compute_matmul(x, x, transpose_right=True), x)
        quadratic_term = c * matmul.compute_matmul(gram, gram)
        polynomial = cast_to_dtype_of(b * cast_to_float32(gram) + quadratic_term, x)
        x = cast_to_dtype_of(a * cast_to_float32(x) + matmul.compute_matmul(polynomial, x), x)
    return cast_to_float32(ops.swapaxes(x, -1, -2) if is_tall else x)


def renormalize_matrices(x: Tensor) -> Tensor:
    """Sets the norm to that of an exactly orthogonal matrix (arXiv:2602.21545)."""
    return x * (min(x.shape[-2:]) ** 0.5 / ops.maximum(_compute_norm(x, MATRIX_AXES), 1e-6))


def get_variance_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns a shape with one variance per unit of the longer axis, or per output if square."""
    *experts, inputs, outputs = shape
    return (*experts, 1, outputs) if outputs >= inputs else (*experts, inputs, 1)


def reduce_variance(x: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Equalizes the running variances and preserves the norm (NorMuon, arXiv:2510.05491)."""
    axis = INPUT_AXIS if variances.shape[INPUT_AXIS] == 1 else OUTPUT_AXIS
    squares = ops.sum(x * x, axis=axis, keepdims=True)
    variances = variances + (1 - VARIANCE_BETA) * (squares / x.shape[axis] - variances)
    scales = ops.rsqrt(ops.maximum(variances, 1e-10))
    original_norm = ops.sqrt(ops.sum(squares, axis=MATRIX_AXES, keepdims=True))
    scaled_norm = ops.sqrt(ops.sum(squares * scales * scales, axis=MATRIX_AXES, keepdims=True))
    return x * (scales * (original_norm / ops.maximum(scaled_norm, 1e-10))), variances


def _compute_norm(x: Tensor, axis: int | tuple[int, int]) -> Tensor:
    return ops.sqrt(ops.sum(x * x, axis=axis, keepdims=True))
