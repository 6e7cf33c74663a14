"""nanochat in one file: the forward pass, a training step, and greedy decoding with a KV cache.

The package only supplies the weights and the tokenizer. This is the default architecture, for one
sequence and in float32, with none of the package's optimizations. It runs on JAX and on torch:

    python examples/minimal.py

Shapes: T new tokens, S cached and new tokens, C hidden dimension, H query heads, K key/value heads,
D head dimension, V vocabulary size.
"""

import keras_nanochat as kn  # before Keras, so that the default backend is JAX

# isort: split
import numpy as np
from keras import ops


def read_weights(lm):
    """Returns each weight by its path, such as "transformer_layer_0/attention/query/kernel"."""
    return {weight.path: ops.copy(weight.value) for weight in lm.backbone.weights}


def apply_rms_norm(x, config):
    """Scales each vector to a root mean square of 1. nanochat's norms have no weights."""
    return x * ops.rsqrt(ops.mean(x * x, axis=-1, keepdims=True) + config.norm_epsilon)


def apply_rotary(heads, positions, config):
    """Rotates pairs of channels of `[T, H, D]` heads, so that scores depend on distances."""
    exponents = ops.arange(0, config.head_dim, 2, dtype="float32") / config.head_dim
    angles = positions[:, None, None] / config.rope_max_wavelength**exponents  # [T, 1, D/2]
    cos, sin = ops.cos(angles), ops.sin(angles)
    first, second = ops.split(heads, 2, axis=-1)
    return ops.concatenate([first * cos + second * sin, second * cos - first * sin], axis=-1)


def append_to_cache(cache, name, values):
    """Returns everything that `cache` has received under `name`, ending with `values`."""
    cache[name] = ops.concatenate([cache[name], values]) if name in cache else values
    return cache[name]


def apply_attention(weights, config, index, x, token_ids, cache):
    """Returns layer `index`'s update of the residual stream, for normalized `[T, C]` inputs."""
    prefix = f"transformer_layer_{index}/attention"
    shape = (len(token_ids), -1, config.head_dim)
    query = ops.reshape(x @ weights[f"{prefix}/query/kernel"], shape)  # [T, H, D]
    key = ops.reshape(x @ weights[f"{prefix}/key/kernel"], shape)  # [T, K, D]
    value = ops.reshape(x @ weights[f"{prefix}/value/kernel"], shape)

    # A value embedding gives attention direct access to each token's identity.
    if index in config.value_embedding_layers:
        embedding = ops.take(weights[f"value_embedding_{index}/embeddings"], token_ids, axis=0)
        gate = ops.sigmoid(x[:, : config.value_gate_channels] @ weights[f"{prefix}/gate/kernel"])
        value = value + config.value_gate_scale * gate[:, :, None] * ops.reshape(embedding, shape)

    key_positions = ops.arange(len(cache["token_ids"]), dtype="float32")  # [S]
    positions = key_positions[-len(token_ids) :]  # [T]
    query = config.query_key_scale * apply_rms_norm(apply_rotary(query, positions, config), config)
    key = config.query_key_scale * apply_rms_norm(apply_rotary(key, positions, config), config)

    # The keys and values of earlier tokens never change, so decoding computes them only once.
    key = append_to_cache(cache, f"{prefix}/key", key)  # [S, K, D]
    value = append_to_cache(cache, f"{prefix}/value", value)
    group_size = config.num_query_heads // config.num_key_value_heads
    key, value = ops.repeat(key, group_size, axis=1), ops.repeat(value, group_size, axis=1)

    distances = positions[:, None] - key_positions  # [T, S]
    is_visible = (distances >= 0) & (distances <= config.windows[index])
    scores = ops.einsum("thd,shd->hts", query, key) / config.head_dim**0.5
    probabilities = ops.softmax(ops.where(is_visible, scores, -np.inf))
    outputs = ops.einsum("hts,shd->thd", probabilities, value)
    return ops.reshape(outputs, x.shape) @ weights[f"{prefix}/output/kernel"]


def apply_mlp(weights, index, x):
    """Returns the update of the residual stream from an MLP with a squared ReLU."""
    hidden = ops.relu(x @ weights[f"transformer_layer_{index}/feedforward_input/kernel"]) ** 2
    return hidden @ weights[f"transformer_layer_{index}/feedforward_output/kernel"]


def embed_tokens(weights, config, token_ids, cache):
    """Returns `[T, C]` embeddings, each with a gated fraction of the previous token's (smear)."""
    all_ids = append_to_cache(cache, "token_ids", token_ids)
    table, length = weights["token_embedding/embeddings"], len(token_ids)
    embeddings = apply_rms_norm(ops.take(table, all_ids[-length - 1 :], axis=0), config)
    x = embeddings[-length:]
    previous = ops.pad(embeddings, [(1, 0), (0, 0)])[-length - 1 : -1]  # zeros at position 0
    gate_kernel = weights["entry/smear_gate/kernel"]
    gate = ops.sigmoid(x[:, : len(gate_kernel)] @ gate_kernel)
    return x + weights["entry/smear_lambda"] * gate * previous


def compute_logits(weights, config, token_ids, cache):
    """Returns the `[T, V]` logits of tokens that follow those in `cache`, and updates `cache`."""
    token_ids = ops.convert_to_tensor(token_ids, "int32")
    x = x0 = embed_tokens(weights, config, token_ids, cache)
    for index in range(config.num_layers):
        prefix = f"transformer_layer_{index}"
        x = weights[f"{prefix}/residual_lambda"] * x + weights[f"{prefix}/x0_lambda"] * x0
        x = x + apply_attention(weights, config, index, apply_rms_norm(x, config), token_ids, cache)
        x = x + apply_mlp(weights, index, apply_rms_norm(x, config))
        if index == config.num_layers // 2:
            middle = x
    # Backout removes low-level features, which the later layers need and the head does not.
    x = apply_rms_norm(x - weights["exit/backout_lambda"] * middle, config)
    logits = (x @ weights["exit/head/kernel"])[:, : config.vocabulary_size]  # The head is padded.
    return config.logit_soft_cap * ops.tanh(logits / config.logit_soft_cap)


def compute_loss(weights, config, token_ids):
    """Returns the mean cross-entropy of each token, given the tokens before it."""
    logits = compute_logits(weights, config, token_ids[:-1], cache={})
    targets = ops.convert_to_tensor(token_ids[1:], "int32")
    return -ops.mean(ops.take_along_axis(ops.log_softmax(logits), targets[:, None], axis=1))


def train_step(weights, config, token_ids, learning_rate):
    """Returns the weights after a step of gradient descent. `fit` uses Muon and AdamW instead."""
    gradients = ops.grad(compute_loss)(weights, config, token_ids)
    return {path: weight - learning_rate * gradients[path] for path, weight in weights.items()}


def generate_tokens(weights, config, prompt_ids, token_count):
    """Returns the `token_count` tokens that follow the prompt, each the argmax of its logits."""
    cache, inputs, new_ids = {}, prompt_ids, []
    for _ in range(token_count):  # The first iteration prefills, and the others decode one token.
        logits = compute_logits(weights, config, inputs, cache)
        new_ids.append(int(ops.argmax(logits[-1])))
        inputs = new_ids[-1:]
    return new_ids


def main():
    lm = kn.from_preset("nanochat_demo")
    weights, config, tokenizer = read_weights(lm), lm.backbone.architecture, lm.tokenizer
    prompt_ids = tokenizer.render_for_completion([{"role": "user", "content": "Hello!"}])
    print("Reply:", tokenizer.decode(generate_tokens(weights, config, prompt_ids, 6)))

    token_ids = [tokenizer.start_token_id, *tokenizer.encode("Tom saw a red ball.")]
    print(f"Loss before a step: {float(compute_loss(weights, config, token_ids)):.3f}")
    weights = train_step(weights, config, token_ids, learning_rate=0.001)
    print(f"Loss after it: {float(compute_loss(weights, config, token_ids)):.3f}")


if __name__ == "__main__":
    main()
