"""Chat prompts, and replies as streams of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_nanochat.generation.detokenizer import Detokenizer
from keras_nanochat.generation.engine import Engine
from keras_nanochat.tokenizer.chat_template import Reply
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.logging import logger

type Conversation = str | Mapping | Sequence[Mapping]
# Upstream's defaults.
SAMPLING_DEFAULTS: dict[str, Any] = {"max_new_tokens": 256, "temperature": 0.6, "top_k": 50}
REPLY_CONTEXT_FRACTION = 0.25  # of the context, which old turns may not take


def build_chat_prompt(
    conversation: Conversation,
    tokenizer: NanochatTokenizer,
    context_length: int,
    max_new_tokens: int,
) -> list[int]:
    """Returns the ids that prompt the next reply, without the oldest turns that do not fit."""
    prompt, dropped_count = truncate_chat(conversation, tokenizer, context_length, max_new_tokens)
    if len(prompt) >= context_length:
        raise ValueError(
            f"The message makes a prompt of {len(prompt):,} tokens, which is too long for this "
            f"model's context of {context_length:,}. Shorten it."
        )
    if dropped_count:
        logger.warning(
            f"The conversation has outgrown the context of {context_length:,} tokens, so its "
            f"{dropped_count:,} oldest turns were dropped."
        )
    return prompt


def truncate_chat(
    conversation: Conversation,
    tokenizer: NanochatTokenizer,
    context_length: int,
    max_new_tokens: int,
) -> tuple[list[int], int]:
    """Returns the prompt's ids, and how many of the oldest messages were dropped to make it fit.

    The system message and the last message are always kept, so the prompt may still be too long.
    """
    if isinstance(conversation, str):
        conversation = [{"role": "user", "content": conversation}]
    ids, _ = tokenizer.render_conversation(conversation)
    messages = conversation["messages"] if isinstance(conversation, Mapping) else conversation
    if messages[-1]["role"] != "user":
        raise ValueError("The last message must be the user's, for the assistant to reply to.")
    system = list(messages[: len(messages) % 2 == 0])
    reply_length = min(max_new_tokens, int(REPLY_CONTEXT_FRACTION * context_length))
    max_prompt_length = context_length - reply_length
    if len(ids) < max_prompt_length:
        return [*ids, tokenizer.token_to_id("<|assistant_start|>")], 0

    def render_prompt(dropped_count: int) -> list[int]:
        return tokenizer.render_for_completion([*system, *messages[len(system) + dropped_count :]])

    counts = range(0, len(messages) - len(system), 2)
    if len(prompt := render_prompt(counts[-1])) > max_prompt_length:
        return prompt, counts[-1]
    user_start_id = tokenizer.token_to_id("<|user_start|>")
    starts = [position for position, token in enumerate(ids) if token == user_start_id]
    # The system message moves to the first turn that is kept, so these lengths are lower bounds.
    first_index = sum(len(ids) - start >= max_prompt_length for start in starts[:-1])
    prompts = ((render_prompt(count), count) for count in counts[first_index:])
    return next(result for result in prompts if len(result[0]) <= max_prompt_length)


class TextStream(Iterator[str]):
    """Iterates over the chunks of text that follow a prompt."""

    def __init__(self, engine: Engine, prompt: list[int], **settings: Any) -> None:
        if settings.get("num_samples", 1) != 1:
            raise ValueError("A chat has one reply. For several samples, use `Engine.generate`.")
        self._tokens = engine.stream([prompt], **SAMPLING_DEFAULTS | settings)
        self._detokenizer = Detokenizer(engine.lm.tokenizer)

    def __next__(self) -> str:
        for token in self._tokens:
            if not token.stops and (text_chunk := self._detokenizer.add_token(token.id)):
                return text_chunk
        if text_chunk := self._detokenizer.flush_text():
            return text_chunk
        raise StopIteration

    def close(self) -> None:
        """Stops generating, and frees the KV cache."""
        self._tokens = iter(())

    def reply(self) -> Reply:
        """Returns the text so far, which can go into the next prompt."""
        return self._detokenizer.get_reply()


def stream_continuation(lm: keras.Model, text: str, **settings: Any) -> TextStream:
    """Returns a base model's continuation of `text`."""
    prompt = [lm.tokenizer.start_token_id, *lm.tokenizer.encode(text)]
    return TextStream(Engine(lm), prompt, **settings)
