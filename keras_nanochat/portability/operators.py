"""torch functions that XLA handles badly, by `__name__`. `check` and `port` share these tables."""

# The shape of the result depends on the values of the input.
DYNAMIC_SHAPE_FUNCTIONS = frozenset(
    ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount")
)
# torch_xla 2.9 has no lowering for these or for their gradients. A test runs each of them there.
FALLBACK_FUNCTIONS = frozenset(
    """bucketize cdist ctc_loss cummin digamma embedding_bag fft_fft fft_fft2 fft_fftn fft_ifft
    fft_irfft fft_rfft fft_rfft2 fft_rfftn fold glu grid_sample histc huber_loss hypot index_reduce
    isin lgamma linalg_cholesky linalg_det linalg_lstsq linalg_matrix_exp linalg_qr linalg_solve
    linalg_solve_triangular logcumsumexp logit masked_scatter median mode multi_margin_loss
    nanmedian nansum pdist poisson renorm searchsorted sinc stft unfold""".split()  # noqa: SIM905
)
# The classes in `torch.nn` that call one of them.
FALLBACK_LAYERS = {
    "CTCLoss": "ctc_loss",
    "EmbeddingBag": "embedding_bag",
    "Fold": "fold",
    "GLU": "glu",
    "HuberLoss": "huber_loss",
    "MultiMarginLoss": "multi_margin_loss",
    "Unfold": "unfold",
}
# PyTorch/XLA transfers the CPU operands of elementwise arithmetic, but not those of these.
SINGLE_DEVICE_FUNCTIONS = frozenset(
    """cat stack matmul __matmul__ mm bmm linear where masked_fill embedding gather
    index_select""".split()  # noqa: SIM905
)
PACKING_FUNCTIONS = ("pack_padded_sequence", "pack_sequence", "pad_packed_sequence")
