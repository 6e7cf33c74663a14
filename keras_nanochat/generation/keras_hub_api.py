"""keras-hub's `generate`, `score` and `call_with_cache`, as methods of `NanochatCausalLM`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import keras_hub
import numpy as np
from keras import ops

from keras_nanochat.backends import Tensor
from keras_nanochat.generation.detokenizer import detokenize_reply
from keras_nanochat.generation.engine import Engine, resolve_stop_ids
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.model import kv_cache
from keras_nanochat.model.kv_cache import KVCache
from keras_nanochat.model.ops import compute_padding_permutation, reorder_ids
from keras_nanochat.tokenizer.tokenizer import convert_to_python


def _get_sampling_settings(sampler: keras_hub.samplers.Sampler) -> dict[str, Any] | None:
    """Returns the equivalent `Engine` arguments, or None for other sampler classes."""
    samplers = keras_hub.samplers
    if type(sampler) is samplers.GreedySampler:
        return {"temperature": 0.0}
    if type(sampler) not in (samplers.RandomSampler, samplers.TopKSampler, samplers.TopPSampler):
        return None
    return {
        "temperature": sampler.temperature,
        "top_k": getattr(sampler, "k", None),
        "top_p": getattr(sampler, "p", None),
        "seed": ops.convert_to_numpy(sampler.seed_generator.next()).astype("uint32"),
    }


def _pad_sequences(
    sequences: Sequence[Sequence[int]], length: int, pad_id: int
) -> dict[str, np.ndarray]:
    return {
        "token_ids": np.array([[*x, *[pad_id] * (length - len(x))] for x in sequences], "int32"),
        "padding_mask": np.arange(length) < np.array([len(ids) for ids in sequences])[:, None],
    }


def _unpad_sequences(batch: Mapping[str, Any]) -> list[list[int]]:
    token_ids = np.atleast_2d(ops.convert_to_numpy(batch["token_ids"]))
    mask = np.atleast_2d(ops.convert_to_numpy(batch.get("padding_mask", np.ones(token_ids.shape))))
    return [
        ids[is_real.astype(bool)].tolist() for ids, is_real in zip(token_ids, mask, strict=True)
    ]


def generate_text(
    lm: LanguageModel,
    inputs: Any,
    max_length: int | None = None,
    stop_token_ids: Sequence[int] | str | None = "auto",
    strip_prompt: bool = False,
) -> Any:
    """Continues texts as in keras-hub, with the `sampler` passed to `compile`.

    Args:
        inputs: A text, a list of texts, a `tf.data.Dataset` of batches, or a dictionary of
            `"token_ids"` and `"padding_mask"`.
        max_length: The maximum number of tokens, including the prompt. Defaults to the
            preprocessor's `sequence_length`, or to the length of the token ids.
        stop_token_ids: Defaults to BOS and `<|assistant_end|>`. None never stops early.
        strip_prompt: Whether to return only the continuation.

    Returns:
        Texts or token ids, in the form of `inputs`.

    Example:
    ```python
    print(kn.from_preset().generate(["Python is", "A list"], max_length=16))
    ```
    """
    stop_ids = resolve_stop_ids(lm, stop_token_ids)
    batches = list(inputs.as_numpy_iterator()) if hasattr(inputs, "element_spec") else [inputs]
    if returns_ids := bool(batches) and isinstance(batches[0], Mapping):
        prompts = [ids for batch in batches for ids in _unpad_sequences(batch)]
        shape = np.shape(batches[0]["token_ids"])
        is_single_input = len(shape) == 1
        length = shape[-1] if max_length is None else max_length
    else:
        batches = [convert_to_python(batch) for batch in batches]
        is_single_input = len(batches) == 1 and not isinstance(batches[0], list)
        texts = [t for b in batches for t in (b if isinstance(b, list) else [b])]
        tokenizer, preprocessor = lm.tokenizer, lm.preprocessor
        assert preprocessor  # `lm.tokenizer` raises without one.
        start = [tokenizer.start_token_id] if preprocessor.add_start_token else []
        prompts = [start + tokenizer.encode(text) for text in texts]
        length = preprocessor.sequence_length if max_length is None else max_length
    if (max_prompt_length := max(map(len, prompts), default=0)) > length:
        raise ValueError(
            f"A prompt of {max_prompt_length:,} tokens is too long for max_length={length:,}, "
            "which includes the prompt. Shorten the prompt, or increase max_length."
        )
    sequences = _generate_continuations(lm, prompts, length, stop_ids)
    if not strip_prompt:
        sequences = [prompt + ids for prompt, ids in zip(prompts, sequences, strict=True)]
    if returns_ids:
        pad_id = lm.tokenizer.pad_token_id if lm.preprocessor else 0
        outputs = _pad_sequences(sequences, length, pad_id)
        return {name: x[0] if is_single_input else x for name, x in outputs.items()}
    texts = [str(detokenize_reply(lm.tokenizer, ids)) for ids in sequences]
    return texts[0] if is_single_input else texts


def _generate_continuations(
    lm: LanguageModel, prompts: list, length: int, stop_ids: tuple
) -> list[list[int]]:
    """Returns each prompt's new token ids, including its stop token."""
    sampler = getattr(lm, "sampler", None) or keras_hub.samplers.TopKSampler()
    if (settings := _get_sampling_settings(sampler)) or not prompts:
        limits = [length - len(prompt) for prompt in prompts]
        results = Engine(lm).complete(prompts, limits, stop_token_ids=stop_ids, **settings or {})
        return [[token.id for token in tokens] for tokens in results]
    batch = _pad_sequences(prompts, length, 0)
    lm.backbone.check_ids(batch["token_ids"])
    batch = {name: ops.convert_to_tensor(array) for name, array in batch.items()}
    outputs = lm.make_generate_function()(batch, stop_token_ids=stop_ids or None)
    sequences = _unpad_sequences(outputs)
    return [ids[len(prompt) :] for prompt, ids in zip(prompts, sequences, strict=True)]


def allocate_cache(lm: LanguageModel, batch_size: int, length: int) -> KVCache:
    """Returns a KV cache for `call_with_cache`, for sequences of up to `length` tokens."""
    backbone = lm.backbone
    sizes = kv_cache.compute_buffer_sizes(backbone.architecture, length, length)
    sizes = sizes if backbone.supports_kv_cache else sizes[:1]
    return kv_cache.allocate_cache(backbone.architecture, batch_size, sizes, backbone.compute_dtype)


def call_with_cache(
    lm: LanguageModel, token_ids: Tensor, cache: KVCache, cache_update_index: Tensor
) -> tuple[Tensor, Tensor, KVCache]:
    """Returns logits, hidden states and the cache, for tokens from `cache_update_index` on."""
    token_ids = ops.cast(token_ids, "int32")
    starts = ops.broadcast_to(ops.cast(cache_update_index, "int32"), token_ids.shape[:1])
    hidden, cache = lm.backbone.call_with_cache(token_ids, cache, starts)
    return lm.backbone.exit.compute_logits(hidden), hidden, cache


def generate_step(
    lm: LanguageModel, inputs: Mapping, stop_token_ids: Sequence[int] | None = None
) -> dict[str, Tensor]:
    """Runs keras-hub's loop, for samplers that `Engine` does not implement. It calls no tools."""
    token_ids, prompt_mask = inputs["token_ids"], ops.cast(inputs["padding_mask"], "bool")
    starts = ops.zeros(token_ids.shape[:1], "int32")
    cache = allocate_cache(lm, *token_ids.shape)
    hidden, cache = lm.backbone.call_with_cache(token_ids, cache, starts)

    def compute_next_logits(
        prompt: Tensor, cache: KVCache, index: Tensor
    ) -> tuple[Tensor, Tensor, KVCache]:
        last_ids = ops.slice(prompt, [0, index - 1], [prompt.shape[0], 1])
        logits, hidden, cache = call_with_cache(lm, last_ids, cache, index - 1)
        return logits[:, 0], hidden[:, 0], cache

    token_ids = lm.sampler(
        next=compute_next_logits,
        prompt=token_ids,
        cache=cache,
        index=ops.min(ops.sum(prompt_mask, axis=1)),
        mask=prompt_mask,
        stop_token_ids=stop_token_ids,
        hidden_states=hidden,
        model=lm,
    )
    is_stop = ops.zeros_like(token_ids)
    for token in stop_token_ids or ():
        is_stop = is_stop + ops.cast((token_ids == token) & ~prompt_mask, is_stop.dtype)
    return {"token_ids": token_ids, "padding_mask": ops.cumsum(is_stop, axis=1) == is_stop}


def score_tokens(
    lm: LanguageModel,
    token_ids: Tensor,
    padding_mask: Tensor = None,
    scoring_mode: str = "logits",
    layer_intercept_fn: Callable[[Tensor, int], Tensor] | None = None,
    target_ids: Tensor = None,
) -> Tensor:
    """Computes logits or per-token losses, as in keras-hub.

    Args:
        token_ids: Integers of shape `[batch_size, sequence_length]`.
        padding_mask: True at real tokens. Defaults to all true.
        scoring_mode: "logits" or "loss".
        layer_intercept_fn: Called as `(x, index)` with the token embeddings at index -1 and then
            with each layer's output, with padding moved to the end. Its result replaces `x`.
        target_ids: The targets, for `scoring_mode="loss"`.

    Returns:
        Logits of shape `[batch_size, sequence_length, vocabulary_size]`, or each target's loss.

    Example:
    ```python
    lm = kn.from_preset()
    logits = lm.score([lm.tokenizer("Python is")])
    ```
    """
    if scoring_mode not in ("logits", "loss"):
        raise ValueError(f'scoring_mode={scoring_mode!r} must be "logits" or "loss".')
    if scoring_mode == "loss" and target_ids is None:
        raise ValueError('scoring_mode="loss" needs `target_ids`.')
    token_ids = ops.convert_to_tensor(token_ids)
    mask = ops.convert_to_tensor(ops.ones_like(token_ids) if padding_mask is None else padding_mask)
    order = compute_padding_permutation(mask)
    token_ids = reorder_ids(token_ids, mask, order)
    lm.backbone.check_ids(token_ids)
    hidden = lm.backbone.compute_hidden_states(
        [table(token_ids) for table in lm.backbone.embedding_tables],
        intercept=layer_intercept_fn or (lambda x, index: x),
        token_ids=token_ids,
    )
    hidden = ops.take_along_axis(hidden, ops.argsort(order)[..., None], axis=1)
    logits = lm.backbone.exit.compute_logits(hidden)
    if scoring_mode == "logits":
        return logits
    lm.backbone.check_ids(target_ids := ops.convert_to_tensor(target_ids), "target_ids")
    return keras.losses.sparse_categorical_crossentropy(target_ids, logits, from_logits=True)
