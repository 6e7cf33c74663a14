"""Times `lm.stream`'s first chunk against the conversation's length, with and without KV reuse.

    KERAS_BACKEND=torch python benchmarks/first_token.py --depth 12

The model has random weights. A history is the previous turn's prompt and the model's own reply,
which such a model tokenizes differently from how it is encoded again. The lengths alternate, and
each figure is a median.
"""

import argparse
import statistics
import time

import numpy as np

import keras_nanochat as kn
from keras_nanochat.generation.model_runner import get_model_runner

HISTORY_LENGTHS, REPLY_TOKENS = (0, 250, 750, 1500), 16
MESSAGE = {"role": "user", "content": "And what comes after that?"}


def build_model(depth: int) -> kn.NanochatCausalLM:
    """Returns a chat model with random weights."""
    lm, rng = kn.from_preset(f"nanochat_d{depth}", is_chat_model=True), np.random.default_rng(0)
    for dense in lm.backbone.get_dense_layers():  # Many are initialized to 0.
        dense.kernel.assign(0.02 * rng.standard_normal(dense.kernel.shape, "float32"))
    return lm


def generate_history(lm: kn.NanochatCausalLM, token_count: int) -> list[dict]:
    """Runs a first turn of about `token_count` tokens with the reply, and returns its messages."""
    if not token_count:
        return []
    text = lm.tokenizer.decode(lm.tokenizer.encode("The cat sat. " * token_count)[:token_count])
    message = {"role": "user", "content": text}
    reply = lm.chat([message], max_new_tokens=REPLY_TOKENS, seed=0)
    return [message, {"role": "assistant", "content": reply}]


def measure_first_token(lm: kn.NanochatCausalLM, history: list[dict]) -> float:
    """Returns the seconds until the first chunk of the reply to `MESSAGE`."""
    start = time.perf_counter()
    next(lm.stream([*history, MESSAGE], seed=0))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--lengths", type=int, nargs="+", default=HISTORY_LENGTHS)
    arguments = parser.parse_args()
    lm = build_model(arguments.depth)
    runner = get_model_runner(lm)
    durations: dict[int, list] = {length: [] for length in arguments.lengths}
    for _ in range(1 + arguments.repeats):  # The first round compiles.
        for length, pairs in durations.items():
            runner.prefixes.clear()
            history = generate_history(lm, length)
            warm_seconds = measure_first_token(lm, history)
            runner.prefixes.clear()
            pairs.append((warm_seconds, measure_first_token(lm, history)))
    print("| Tokens of history | Seconds with reuse | Without |\n| --- | --- | --- |")
    for length, pairs in durations.items():
        warm_seconds, cold_seconds = map(statistics.median, zip(*pairs[1:], strict=True))
        print(f"| {length:,} | {warm_seconds:.3f} | {cold_seconds:.3f} |")


if __name__ == "__main__":
    main()
