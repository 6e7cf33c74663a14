"""The flags that set a model's architecture and recipe."""

import dataclasses
from typing import Any

from keras_nanochat.config.architecture import ARCHITECTURE_FIELDS, Architecture, MLPActivation
from keras_nanochat.config.commands.data import TokenizerSettings
from keras_nanochat.config.commands.step import StepSettings
from keras_nanochat.config.recipe import Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(StepSettings, Recipe):
    """A model's size and its recipe.

    Attributes:
        depth: Number of layers, which sets the width, batch size, total steps and optimizer.
        head_dim: Dimension of an attention head.
        max_seq_len: Context length in tokens.
        window_pattern: Attention windows, tiled over the layers: S (quarter context) or L (full).
        vocab_size: Tokens in the vocabulary (default: those of --tokenizer, or 32768).
        num_key_value_heads: Key/value heads, for grouped-query attention (0: one per query head).
        short_window: Tokens in a short window (0: a quarter of the context, rounded up to 128).
        rope_max_wavelength: Base of the rotary frequencies.
        query_key_scale: Factor applied to queries and keys after QK norm.
        value_embedding_interval: Give every Nth layer a value embedding, ending with the last.
        value_gate_channels: Inputs of each value embedding's gate (0: no value embeddings).
        value_gate_scale: Upper bound of that gate's output.
        use_residual_scalars: Scale the residual stream and add the first layer's input.
        use_smear: Add a gated fraction of the previous token's embedding to each.
        use_backout: Subtract the middle layer's output before the final norm.
        logit_soft_cap: Logits are cap * tanh(logits / cap).
        vocabulary_multiple: Pad the embedding tables and the head to a multiple of this.
        mlp_activation: Activation of the MLP. swiglu adds a third kernel.
        mlp_ratio: Hidden dimension of the MLP, divided by the model's.
        use_norm_scales: Learn a scale in the norms before attention, the MLP and the head.
        learnable_rmsnorm: Learn a decayed scale in the norms before the MLP and the head only.
        norm_epsilon: Constant that each RMSNorm adds to the mean square.
        tie_embeddings: Use the token embedding table as the output head.
        use_document_mask: Stop attention at the start of each document in a sequence.
        document_start_token_id: Id that starts a document (default: that of <|bos|>).
    """

    depth: int = 20
    head_dim: int = 128
    max_seq_len: int = 2048
    window_pattern: str = "SSSL"
    vocab_size: int | None = None
    num_key_value_heads: int = Architecture.num_key_value_heads
    short_window: int = Architecture.short_window
    rope_max_wavelength: float = Architecture.rope_max_wavelength
    query_key_scale: float = Architecture.query_key_scale
    value_embedding_interval: int = Architecture.value_embedding_interval
    value_gate_channels: int = Architecture.value_gate_channels
    value_gate_scale: float = Architecture.value_gate_scale
    use_residual_scalars: bool = Architecture.use_residual_scalars
    use_smear: bool = Architecture.use_smear
    use_backout: bool = Architecture.use_backout
    logit_soft_cap: float = Architecture.logit_soft_cap
    vocabulary_multiple: int = Architecture.vocabulary_multiple
    mlp_activation: MLPActivation = Architecture.mlp_activation
    mlp_ratio: float = Architecture.mlp_ratio
    use_norm_scales: bool = Architecture.use_norm_scales
    learnable_rmsnorm: bool = Architecture.learnable_rmsnorm
    norm_epsilon: float = Architecture.norm_epsilon
    tie_embeddings: bool = Architecture.tie_embeddings
    use_document_mask: bool = Architecture.use_document_mask
    document_start_token_id: int | None = Architecture.document_start_token_id

    def get_architecture_flags(self) -> dict[str, Any]:
        """Returns the flags that have the name of an `Architecture` field."""
        return {name: getattr(self, name) for name in ARCHITECTURE_FIELDS if hasattr(self, name)}

    def get_changed_architecture_flags(self) -> dict[str, Any]:
        """Returns those of `get_architecture_flags` that differ from their defaults."""
        flags = self.get_architecture_flags().items()
        return {name: value for name, value in flags if value != getattr(Architecture, name)}

    def build_architecture(self, vocabulary_size: int | None = None) -> Architecture:
        """Returns the architecture that these settings describe."""
        return Architecture.from_depth(
            self.depth,
            vocabulary_size or self.vocab_size or TokenizerSettings.vocab_size,
            aspect_ratio=self.aspect_ratio,
            head_dim=self.head_dim,
            max_sequence_length=self.max_seq_len,
            **self.get_architecture_flags(),
        )

    def build_recipe(self) -> Recipe:
        """Returns the `Recipe` fields, which a preset stores."""
        return Recipe(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Recipe)})
