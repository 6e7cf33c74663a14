"""nanochat for transformers, with every option of keras_nanochat.

`export_to_transformers` copies this file beside the weights. It needs only torch and transformers.

Shape legend: B batch size, T new tokens, S cached and new tokens, C hidden dimension,
H query heads, K key/value heads, D head dimension.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

SMEAR_GATE_CHANNELS = 24
# Exported models outlive releases of transformers, which renamed this argument and output.
CACHE_NAME = (
    "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
)
UNSUPPORTED_INPUTS = (
    *("inputs_embeds", "output_attentions"),  # Value embeddings need ids, and SDPA has no weights.
    *("token_type_ids", "head_mask", "encoder_hidden_states"),
)
PACKING_INPUTS = ("cu_seq_lens_q", "seq_idx")  # They accompany `position_ids`, and are not read.


class KerasNanochatConfig(PretrainedConfig):
    """Holds the entries of `config.json`, which has every field."""

    model_type = "keras_nanochat"
    keys_to_ignore_at_inference: ClassVar[list[str]] = [CACHE_NAME]


class Context(NamedTuple):
    """The inputs that all layers share."""

    input_ids: Tensor
    angles: Tensor  # [B, 1, T, D/2], for the rotary embedding
    masks: dict[str, Tensor]  # [B, 1, T, S], for short ("S") and long ("L") windows
    cache: DynamicCache | None
    token_state: Tensor  # [B, H + 1, T, D]; see `KerasNanochatModel.forward`


def create_linear(input_dim: int, output_dim: int) -> nn.Linear:
    return nn.Linear(input_dim, output_dim, bias=False)


def apply_rms_norm(inputs: Tensor, epsilon: float) -> Tensor:
    """Returns float32."""
    return functional.rms_norm(inputs.float(), inputs.shape[-1:], eps=epsilon)


def find_previous_indices(is_real: Tensor) -> Tensor:
    """Returns the index of the last token before each one that is not padding, or else -1."""
    indices = torch.arange(is_real.shape[1], device=is_real.device)
    return functional.pad(torch.where(is_real, indices, -1).cummax(1).values, (1, -1), value=-1)


def find_restarts(position_ids: Tensor, is_real: Tensor) -> Tensor:
    """Returns where a packed sequence starts: at position 0, or where positions do not increase."""
    previous = find_previous_indices(is_real)
    previous_positions = position_ids.gather(1, previous.clamp(min=0))
    return (position_ids == 0) | ((previous >= 0) & (position_ids <= previous_positions))


def check_inputs(cache: object, has_positions: bool, inputs: dict[str, Any]) -> None:
    """Raises ValueError for a standard input of transformers that would have no effect."""
    for name in UNSUPPORTED_INPUTS if has_positions else UNSUPPORTED_INPUTS + PACKING_INPUTS:
        if inputs.get(name) is not None and inputs[name] is not False:
            raise ValueError(f"{name} is unsupported. Pass input_ids, and position_ids to pack.")
    if inputs.get("is_causal") is False:
        raise ValueError("is_causal=False is unsupported. This model's attention is causal.")
    if not isinstance(cache, DynamicCache | None):
        raise ValueError(f"{type(cache).__name__} is unsupported. Use the default DynamicCache.")


class Norm(nn.Module):
    def __init__(self, config: KerasNanochatConfig, precedes_attention: bool = False) -> None:
        super().__init__()
        self.epsilon = config.rms_norm_eps
        has_scale = config.use_norm_scales or (config.learnable_rmsnorm and not precedes_attention)
        self.weight = nn.Parameter(torch.ones(config.hidden_size)) if has_scale else None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = apply_rms_norm(inputs, self.epsilon)
        return (outputs if self.weight is None else outputs * self.weight).type_as(inputs)


class Attention(nn.Module):
    def __init__(self, config: KerasNanochatConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.head_dim = config.hidden_size // config.num_attention_heads
        layers_above, pattern = config.num_hidden_layers - 1 - index, config.window_pattern
        self.window_kind = pattern[index % len(pattern)] if layers_above else "L"
        key_value_dim = config.num_key_value_heads * self.head_dim
        self.q_proj = create_linear(config.hidden_size, config.hidden_size)
        self.k_proj = create_linear(config.hidden_size, key_value_dim)
        self.v_proj = create_linear(config.hidden_size, key_value_dim)
        self.o_proj = create_linear(config.hidden_size, config.hidden_size)
        self.value_embedding = None
        if config.value_gate_channels and layers_above % config.value_embedding_interval == 0:
            self.value_embedding = nn.Embedding(config.vocab_size, key_value_dim)
            self.value_gate = create_linear(config.value_gate_channels, config.num_key_value_heads)

    def split_heads(self, inputs: Tensor) -> Tensor:
        return inputs.unflatten(2, (-1, self.head_dim)).transpose(1, 2)

    def rotate_and_normalize(self, heads: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles.cos(), angles.sin()
        first, second = heads.float().chunk(2, dim=-1)
        rotated = torch.cat([first * cos + second * sin, second * cos - first * sin], dim=-1)
        normalized = apply_rms_norm(rotated, self.config.rms_norm_eps)
        return (self.config.query_key_scale * normalized).type_as(heads)

    def forward(self, inputs: Tensor, context: Context) -> Tensor:
        config = self.config
        query = self.rotate_and_normalize(self.split_heads(self.q_proj(inputs)), context.angles)
        key = self.rotate_and_normalize(self.split_heads(self.k_proj(inputs)), context.angles)
        value = self.split_heads(self.v_proj(inputs))
        if self.value_embedding is not None:
            gate = self.value_gate(inputs[..., : config.value_gate_channels]).sigmoid()  # [B, T, K]
            embedding = self.split_heads(self.value_embedding(context.input_ids))
            gated_embedding = config.value_gate_scale * gate.mT[..., None] * embedding
            value = value + gated_embedding.type_as(value)
        if context.cache is not None:
            if self.index == 0:
                key = torch.cat([key, context.token_state.type_as(key)], dim=1)
            key, value = context.cache.update(key, value, self.index)
            key = key[:, : config.num_key_value_heads]
        if (group_size := config.num_attention_heads // config.num_key_value_heads) > 1:
            key, value = (x.repeat_interleave(group_size, dim=1) for x in (key, value))
        mask = context.masks[self.window_kind]
        outputs = functional.scaled_dot_product_attention(query, key, value, mask)
        return self.o_proj(outputs.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: KerasNanochatConfig) -> None:
        super().__init__()
        self.activation = config.hidden_act
        self.fc1 = create_linear(config.hidden_size, config.intermediate_size)
        self.fc2 = create_linear(config.intermediate_size, config.hidden_size)
        if self.activation == "swiglu":
            self.gate_proj = create_linear(config.hidden_size, config.intermediate_size)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.fc1(inputs)
        if self.activation == "swiglu":
            return self.fc2(functional.silu(self.gate_proj(inputs)) * hidden)
        is_gelu = self.activation == "gelu"
        return self.fc2(functional.gelu(hidden) if is_gelu else hidden.relu().square())


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: KerasNanochatConfig, index: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config, index), MLP(config)
        self.input_layernorm = Norm(config, precedes_attention=True)
        self.post_attention_layernorm = Norm(config)
        self.use_residual_scalars = config.use_residual_scalars
        if self.use_residual_scalars:
            self.residual_lambda = nn.Parameter(torch.ones(1))
            self.x0_lambda = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor, x0: Tensor, context: Context) -> Tensor:
        if self.use_residual_scalars:
            x = self.residual_lambda * x + self.x0_lambda * x0
        x = x + self.self_attn(self.input_layernorm(x), context)
        return x + self.mlp(self.post_attention_layernorm(x))


class KerasNanochatPreTrainedModel(PreTrainedModel):
    config_class = KerasNanochatConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules: ClassVar[list[str]] = ["DecoderLayer"]

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """Also resizes the value embeddings, in which a new token gets the mean of the others."""
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        size = self.config.vocab_size
        for attention in (layer.self_attn for layer in self.base_model.layers):
            if (table := attention.value_embedding) is not None and table.num_embeddings != size:
                weight, is_frozen = table.weight.detach(), not table.weight.requires_grad
                new_rows = weight.mean(0).expand(max(0, size - len(weight)), -1)
                weight = torch.cat([weight[:size], new_rows])
                attention.value_embedding = nn.Embedding.from_pretrained(weight, is_frozen)
        return embeddings


class KerasNanochatModel(KerasNanochatPreTrainedModel):
    """Maps token ids to normalized hidden states.

    Padding is skipped wherever it is. Sequences that `position_ids` pack into one are independent.
    """

    def __init__(self, config: KerasNanochatConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            DecoderLayer(config, i) for i in range(config.num_hidden_layers)
        )
        self.norm = Norm(config)
        if config.use_smear:
            self.smear_gate = create_linear(SMEAR_GATE_CHANNELS, 1)
            self.smear_lambda = nn.Parameter(torch.zeros(1))
        if config.use_backout:
            self.backout_lambda = nn.Parameter(torch.zeros(1))
        self.post_init()

    def apply_smear(self, x: Tensor, history: Tensor, is_real: Tensor, is_start: Tensor) -> Tensor:
        """Adds a fraction of the previous real token's embedding, from `[B, H, S, D]` `history`."""
        previous = find_previous_indices(is_real)[:, -x.shape[1] :]
        batch_indices = torch.arange(len(x), device=x.device)[:, None]
        embeddings = history.transpose(1, 2)[batch_indices, previous].flatten(2)
        gate = self.smear_gate(x[..., :SMEAR_GATE_CHANNELS]).sigmoid()
        gate = gate * ((previous >= 0) & ~is_start)[..., None]
        return x + self.smear_lambda * gate * embeddings

    def build_masks(self, is_real: Tensor, is_start: Tensor, length: int) -> dict[str, Tensor]:
        """Returns the keys that each of the last `length` tokens sees, for both window sizes."""
        positions, documents = is_real.cumsum(1), (is_start & is_real).cumsum(1)
        indices = torch.arange(is_real.shape[1], device=is_real.device)
        is_visible = is_real[:, None] & (indices[-length:, None] > indices)
        is_visible &= documents[:, -length:, None] == documents[:, None]
        is_self = indices[-length:, None] == indices  # Padding too must see a key, to avoid NaN.
        windows = {"S": self.config.short_window, "L": self.config.max_position_embeddings}
        masks = {}
        for kind, window in windows.items():
            is_in_window = positions[:, -length:, None] - window <= positions[:, None]
            masks[kind] = (is_self | (is_visible & is_in_window))[:, None]
        return masks

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        config, cache = self.config, kwargs.get("past_key_values") if cache is None else cache
        check_inputs(cache, position_ids is not None, kwargs)
        if input_ids is None:
            raise ValueError("input_ids is required.")
        if output_hidden_states is None:
            output_hidden_states = config.output_hidden_states
        if self.training and any(layer.gradient_checkpointing for layer in self.layers):
            cache = None  # Recomputing a layer would update it twice.
        elif cache is None and use_cache is not False:
            cache = DynamicCache()
        length, head_dim = input_ids.shape[1], config.hidden_size // config.num_attention_heads
        x = apply_rms_norm(self.embed_tokens(input_ids), config.rms_norm_eps).to(self.dtype)
        shape = len(input_ids), length + (0 if cache is None else cache.get_seq_length())
        is_real = input_ids.new_ones(shape).bool() if attention_mask is None else attention_mask > 0
        if attention_mask is not None and (is_real.shape != shape or (attention_mask > 1).any()):
            raise ValueError(f"attention_mask must have the shape {shape}, and only 0 and 1.")
        if position_ids is None:
            position_ids = is_real.cumsum(1)[:, -length:] - 1
        is_start = find_restarts(position_ids.expand_as(input_ids), is_real[:, -length:])
        if config.use_document_mask:
            is_start |= input_ids == config.document_start_token_id

        # Later tokens need each token's embedding, and whether it starts a document. Both are
        # cached as further key heads of layer 0, so that beam search and cropping apply to them.
        state = torch.cat([x, is_start[..., None].expand(-1, -1, head_dim).type_as(x)], dim=2)
        history = state = state.unflatten(2, (-1, head_dim)).transpose(1, 2)
        if cache is not None and cache.get_seq_length():
            cached_state = cache.layers[0].keys[:, config.num_key_value_heads :]
            history = torch.cat([cached_state.to(state), state], dim=2)
        all_starts = history[:, -1, :, 0] > 0

        if config.use_smear:
            x = self.apply_smear(x, history[:, :-1], is_real, is_start)
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=x.device) / head_dim
        frequencies = 1 / config.rope_parameters["rope_theta"] ** exponents
        angles = position_ids[:, None, :, None] * frequencies
        masks = self.build_masks(is_real, all_starts, length)
        context = Context(input_ids, angles, masks, cache, state)
        x0, middle, layer_inputs = x, x, []
        for index, layer in enumerate(self.layers):
            if output_hidden_states:
                layer_inputs.append(x)
            x = layer(x, x0, context)
            if index == config.num_hidden_layers // 2:
                middle = x
        x = self.norm(x - self.backout_lambda * middle.to(x) if config.use_backout else x)
        hidden_states = (*layer_inputs, x) if output_hidden_states else None
        return BaseModelOutputWithPast(x, hidden_states=hidden_states, **{CACHE_NAME: cache})


class KerasNanochatForCausalLM(KerasNanochatPreTrainedModel, GenerationMixin):
    """Maps token ids to soft-capped float32 logits."""

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: KerasNanochatConfig) -> None:
        super().__init__(config)
        self.model = KerasNanochatModel(config)
        self.lm_head = create_linear(config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        inputs = input_ids, attention_mask, position_ids, cache, use_cache
        outputs = self.model(*inputs, return_dict=True, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        cap, loss = self.config.final_logit_softcapping, None
        logits = cap * torch.tanh(self.lm_head(outputs.last_hidden_state[:, kept]).float() / cap)
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss,
            logits,
            hidden_states=outputs.hidden_states,
            **{CACHE_NAME: outputs.get(CACHE_NAME)},
        )
