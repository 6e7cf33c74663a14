"""The hyperparameters that define a model, and the sizes derived from them."""

import copy
import dataclasses
import math
import numbers
from typing import Any, Literal, Self, get_args

from keras_nanochat.utils.integers import check_range, round_up

SMEAR_GATE_CHANNELS = 24
WINDOW_TILE = 128  # upstream rounds short windows up to FlashAttention's tile size
MAX_LOGIT_SOFT_CAP = 64  # the loss computes exp(logit) unshifted, which must stay finite
NORM_EPSILON = 2.0**-23  # float32's epsilon, which torch uses. Keras's default is 1e-7.
SPECIAL_TOKEN_COUNT = 9  # A vocabulary ends with these, and the first of them is `<|bos|>`.
NORM_NAMES = ("attention_norm", "feedforward_norm", "final_norm")

MLPActivation = Literal["relu_squared", "gelu", "swiglu"]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The hyperparameters of `NanochatBackbone`. The defaults are upstream's current version.

    Args:
        vocabulary_size: The number of token ids, including special tokens.
        num_layers: The number of transformer layers.
        num_query_heads: The number of query heads, which must divide `hidden_dim`.
        hidden_dim: The dimension of the residual stream.
        num_key_value_heads: The number of key/value heads. Defaults to `num_query_heads`.
        max_sequence_length: The context length, which is also the window of long layers.
        window_pattern: `S` (short) and `L` (long), repeated over the layers. The last is long.
        short_window: Defaults to a quarter of the context length, rounded up to a multiple of 128.
        rope_max_wavelength: The base of the rotary frequencies.
        query_key_scale: The factor applied to both queries and keys after QK norm.
        value_gate_channels: The input size of each value embedding's gate. 0 disables them.
        value_gate_scale: The upper bound of that gate's output.
        use_residual_scalars: Whether each layer scales the residual stream and adds the first
            layer's input.
        use_smear: Whether a gated fraction of the previous token's embedding is added to each.
        use_backout: Whether the middle layer's output is subtracted before the final norm.
        logit_soft_cap: Logits are `cap * tanh(logits / cap)`.
        vocabulary_multiple: The embedding tables and the head are padded to a multiple of this.
        mlp_activation: "relu_squared", "gelu", or "swiglu", which adds a third kernel to the MLP.
        mlp_ratio: The MLP's hidden dimension divided by `hidden_dim`.
        use_norm_scales: Whether the norms before attention, the MLP and the head have a learned
            scale for each channel.
        tie_embeddings: Whether the token embedding table is also the output head.
        use_document_mask: Whether attention and the smear stop at the start of each document.
        document_start_token_id: The id that starts a document, for `use_document_mask`. Defaults
            to that of `<|bos|>` in a vocabulary that ends with nanochat's special tokens.
        value_embedding_interval: Every layer at this interval has a value embedding, counting
            back from the last.
        norm_epsilon: The constant that each RMSNorm adds to the mean square.
        learnable_rmsnorm: Like `use_norm_scales`, but not before attention, and with weight decay,
            as in pull request 830 of karpathy/nanochat.

    Example:
    ```python
    architecture = kn.Architecture(500, num_layers=2, num_query_heads=2, hidden_dim=64)
    print(architecture.parameters, architecture.flops_per_token)
    ```
    """

    vocabulary_size: int
    num_layers: int
    num_query_heads: int
    hidden_dim: int
    num_key_value_heads: int = 0
    max_sequence_length: int = 2048
    window_pattern: str = "SSSL"
    short_window: int = 0
    rope_max_wavelength: float = 100_000.0
    query_key_scale: float = 1.2
    value_gate_channels: int = 12
    value_gate_scale: float = 3.0
    use_residual_scalars: bool = True
    use_smear: bool = True
    use_backout: bool = True
    logit_soft_cap: float = 15.0
    vocabulary_multiple: int = 64
    mlp_activation: MLPActivation = "relu_squared"
    mlp_ratio: float = 4.0
    use_norm_scales: bool = False
    tie_embeddings: bool = False
    use_document_mask: bool = False
    document_start_token_id: int | None = None
    value_embedding_interval: int = 2
    norm_epsilon: float = NORM_EPSILON
    learnable_rmsnorm: bool = False

    # What a subclass of the backbone adds to the formulas below. These are not fields.
    _added_kernel_parameters = 0
    _added_other_parameters = 0
    _added_flops = 0

    def __post_init__(self) -> None:
        default_window = round_up(math.ceil(self.max_sequence_length / 4), WINDOW_TILE)
        vars(self).update(
            num_key_value_heads=self.num_key_value_heads or self.num_query_heads,
            short_window=self.short_window or default_window,
            window_pattern=self.window_pattern.upper(),
        )
        self._check_fields()

    def _check_fields(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                check_range(name, value, 0 if name == "value_gate_channels" else 1, integer=True)
            elif field.type is float:
                check_range(name, value, 0)
            elif field.type is bool and value not in (True, False):
                raise ValueError(f"{name}={value!r} must be True or False.")
            if field.type in (int, float, bool):
                vars(self)[name] = field.type(value)  # JSON has no NumPy types.
        hidden_dim, num_query_heads = self.hidden_dim, self.num_query_heads
        if hidden_dim % (2 * num_query_heads):
            raise ValueError(f"{num_query_heads=} must divide {hidden_dim=} into even-sized heads.")
        if num_query_heads % (num_key_value_heads := self.num_key_value_heads):
            raise ValueError(f"{num_key_value_heads=} must divide {num_query_heads=}.")
        if not (window_pattern := self.window_pattern) or set(window_pattern) - set("SL"):
            raise ValueError(f"{window_pattern=} must consist of S (short) and L (long).")
        channels = max(self.value_gate_channels, SMEAR_GATE_CHANNELS if self.use_smear else 0)
        if hidden_dim < channels:
            raise ValueError(f"{hidden_dim=} must be at least {channels}, the gates' input size.")
        if not 0 < (logit_soft_cap := self.logit_soft_cap) <= MAX_LOGIT_SOFT_CAP:
            raise ValueError(f"{logit_soft_cap=} must be above 0 and at most {MAX_LOGIT_SOFT_CAP}.")
        for name in ("rope_max_wavelength", "norm_epsilon"):
            if not getattr(self, name):
                raise ValueError(f"{name}=0 must be above 0.")
        if (mlp_activation := self.mlp_activation) not in get_args(MLPActivation):
            raise ValueError(f"{mlp_activation=} must be one of {get_args(MLPActivation)}.")
        if self.intermediate_dim < 1:
            raise ValueError(f"mlp_ratio={self.mlp_ratio} times {hidden_dim=} must be at least 1.")
        if self.use_norm_scales and self.learnable_rmsnorm:
            raise ValueError("Set only one of use_norm_scales and learnable_rmsnorm.")
        if self.use_document_mask:
            token_id, max_id = self.bos_token_id, self.vocabulary_size - 1
            check_range("document_start_token_id", token_id, 0, max_id, integer=True)
        if isinstance(self.document_start_token_id, numbers.Integral):
            vars(self)["document_start_token_id"] = int(self.document_start_token_id)

    @classmethod
    def from_depth(
        cls,
        depth: int,
        vocabulary_size: int = 32768,
        *,
        aspect_ratio: int = 64,
        head_dim: int = 128,
        **fields: Any,
    ) -> "Architecture":
        """Derives the sizes from `depth`, as upstream does.

        Args:
            depth: The number of transformer layers.
            vocabulary_size: The number of token ids.
            aspect_ratio: `hidden_dim` is `depth * aspect_ratio`, rounded up to a multiple of
                `head_dim`.
            head_dim: The dimension of each attention head.
            **fields: Any other field, such as `max_sequence_length` or `window_pattern`.

        Returns:
            An `Architecture`.

        Example:
        ```python
        assert kn.Architecture.from_depth(12).hidden_dim == 768
        ```
        """
        if min(depth, aspect_ratio, head_dim) < 1:
            raise ValueError(f"{depth=}, {aspect_ratio=} and {head_dim=} must all be at least 1.")
        hidden_dim = round_up(depth * aspect_ratio, head_dim)
        return cls(vocabulary_size, depth, hidden_dim // head_dim, hidden_dim, **fields)

    def with_measured_sizes(
        self, parameters: int, layer_kernel_parameters: int, added_flops: int = 0
    ) -> Self:
        """Returns a copy whose sizes and FLOPs follow the counted weights of a custom model.

        Args:
            parameters: The total parameter count.
            layer_kernel_parameters: The parameter count of the transformer layers' kernels.
            added_flops: A correction to `flops_per_token`, negative for a mixture of experts.
        """
        measured = copy.copy(self)
        added_kernels = layer_kernel_parameters - self.scaling_parameters + self.head_parameters
        added_others = parameters - self.parameters - added_kernels
        vars(measured).update(
            _added_kernel_parameters=self._added_kernel_parameters + added_kernels,
            _added_other_parameters=self._added_other_parameters + added_others,
            _added_flops=added_flops,
        )
        return measured

    @property
    def bos_token_id(self) -> int:
        """The id at which `use_document_mask` starts a document."""
        token_id = self.document_start_token_id
        return self.vocabulary_size - SPECIAL_TOKEN_COUNT if token_id is None else token_id

    @property
    def head_dim(self) -> int:
        """The dimension of one attention head."""
        return self.hidden_dim // self.num_query_heads

    @property
    def key_value_dim(self) -> int:
        """The total dimension of the key heads, and of a value embedding."""
        return self.num_key_value_heads * self.head_dim

    @property
    def intermediate_dim(self) -> int:
        """The hidden dimension of the MLP."""
        return round(self.mlp_ratio * self.hidden_dim)

    @property
    def padded_vocabulary_size(self) -> int:
        """The row count of each embedding table, and the column count of the head."""
        return round_up(self.vocabulary_size, self.vocabulary_multiple)

    @property
    def windows(self) -> list[int]:
        """For each layer, the number of previous tokens that a token attends to."""
        sizes = {"S": self.short_window, "L": self.max_sequence_length}
        pattern = self.window_pattern * self.num_layers
        return [sizes[kind] for kind in pattern[: self.num_layers - 1] + "L"]

    @property
    def value_embedding_layers(self) -> range:
        """The indices of the layers that have a value embedding, ending with the last."""
        interval = self.value_embedding_interval
        stop = self.num_layers if self.value_gate_channels else 0
        return range((self.num_layers - 1) % interval, stop, interval)

    @property
    def norm_scale_names(self) -> dict[str, str]:
        """The name of the weight of each norm that has a scale. It selects the parameter group."""
        if self.use_norm_scales:
            return {name: f"{name}_scale" for name in NORM_NAMES}
        if self.learnable_rmsnorm:
            return {name: f"{name}_gamma" for name in ("feedforward_norm", "final_norm")}
        return {}

    @property
    def embedding_parameters(self) -> int:
        """The parameter count of the embedding tables. A tied table counts as the head."""
        token_dim = 0 if self.tie_embeddings else self.hidden_dim
        value_dim = len(self.value_embedding_layers) * self.key_value_dim
        return self.padded_vocabulary_size * (token_dim + value_dim)

    @property
    def head_parameters(self) -> int:
        """The parameter count of the output head."""
        return self.padded_vocabulary_size * self.hidden_dim

    @property
    def scaling_parameters(self) -> int:
        """The parameter count of the layers' kernels and the head, used by scaling laws."""
        attention = 2 * self.hidden_dim * (self.hidden_dim + self.key_value_dim)
        mlp_kernel_count = 3 if self.mlp_activation == "swiglu" else 2
        layer = attention + mlp_kernel_count * self.hidden_dim * self.intermediate_dim
        gate = self.value_gate_channels * self.num_key_value_heads
        gates = len(self.value_embedding_layers) * gate
        return (
            self.num_layers * layer + gates + self._added_kernel_parameters + self.head_parameters
        )

    @property
    def parameters(self) -> int:
        """The total parameter count."""
        count = self.embedding_parameters + self.scaling_parameters + self._added_other_parameters
        if self.use_residual_scalars:
            count += 2 * self.num_layers
        if self.use_smear:
            count += SMEAR_GATE_CHANNELS + 1
        if self.use_backout:
            count += 1
        for name in self.norm_scale_names:
            count += self.hidden_dim * (1 if name == "final_norm" else self.num_layers)
        return count

    @property
    def flops_per_token(self) -> int:
        """Forward and backward FLOPs, counted as in PaLM (arXiv:2204.02311) and upstream."""
        matmul_parameters = self.scaling_parameters + (SMEAR_GATE_CHANNELS if self.use_smear else 0)
        attended_tokens = sum(min(window, self.max_sequence_length) for window in self.windows)
        return 6 * matmul_parameters + 12 * self.hidden_dim * attended_tokens + self._added_flops


ARCHITECTURE_FIELDS = tuple(field.name for field in dataclasses.fields(Architecture))
