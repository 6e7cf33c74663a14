"""`lm.chat` and `lm.stream`: chat prompts, and replies as streams of text."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keras_nanochat.generation.detokenizer import Detokenizer
from keras_nanochat.generation.engine import Engine
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.tokenizer.messages import Reply, build_turns, parse_chat, render_turns
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.logging import log_once, logger

type Conversation = str | Mapping | Sequence[Mapping]
# Upstream's defaults.
SAMPLING_DEFAULTS: dict[str, Any] = {"max_new_tokens": 256, "temperature": 0.6, "top_k": 50}
REPLY_CONTEXT_FRACTION = 0.25  # of the context, which old turns must leave free for the reply


def truncate_chat(
    conversation: Conversation,
    tokenizer: NanochatTokenizer,
    context_length: int,
    max_new_tokens: int,
) -> tuple[list[int], int]:
    """Returns the prompt's ids, and how many of the oldest messages were dropped to make it fit.

    The leading system messages and the last user message are always kept, so the prompt may still
    be too long.
    """
    if isinstance(conversation, str):
        conversation = [{"role": "user", "content": conversation}]
    messages = parse_chat(conversation)
    if messages[-1].role in ("assistant", "tool"):
        raise ValueError("The last message must be the user's, for the assistant to reply to.")
    system_count = next(i for i, message in enumerate(messages) if message.role != "system")
    reply_length = min(max_new_tokens, int(REPLY_CONTEXT_FRACTION * context_length))
    max_prompt_length = context_length - reply_length

    def render_prompt(start: int) -> list[int]:
        turns = build_turns(messages[:system_count] + messages[start:])
        ids, _ = render_turns(turns, tokenizer.encode, tokenizer.token_to_id)
        return [*ids, tokenizer.token_to_id("<|assistant_start|>")]

    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    if len(prompt := render_prompt(system_count)) <= max_prompt_length or not starts:
        return prompt, 0
    # The first start at which the prompt fits, or else the last one.
    index = bisect.bisect(
        starts[:-1], False, key=lambda i: len(render_prompt(i)) <= max_prompt_length
    )
    return render_prompt(starts[index]), starts[index] - system_count


class TextStream(Iterator[str]):
    """Iterates over the chunks of text that follow a prompt."""

    def __init__(self, engine: Engine, prompt: list[int], **settings: Any) -> None:
        if settings.get("num_samples", 1) != 1:
            raise ValueError("A chat has one reply. For several samples, use `Engine.generate`.")
        sequences = engine.create_sequences([prompt], **SAMPLING_DEFAULTS | settings)
        self._tokens = engine.decode_sequences(sequences, is_streaming=True, reuses_prefixes=True)
        self._detokenizer = Detokenizer(engine.lm.tokenizer)

    def __next__(self) -> str:
        for token in self._tokens:
            if not token.stops and (text_chunk := self._detokenizer.add_token(token.id)):
                return text_chunk
        if text_chunk := self._detokenizer.flush_text():
            return text_chunk
        raise StopIteration

    def reply(self) -> Reply:
        """Returns the text so far, which can go into the next prompt."""
        return self._detokenizer.get_reply()


def stream_reply(lm: LanguageModel, conversation: Conversation, **settings: Any) -> TextStream:
    """Generates a reply incrementally.

    If the conversation exceeds the context length, its oldest turns are dropped with a warning.

    Args:
        conversation: A text, or `{"role", "content"}` messages that end with a user turn.
        **settings: Arguments of `Engine.generate`. The defaults are `max_new_tokens=256`,
            `temperature=0.6` and `top_k=50`.

    Returns:
        An iterator of text chunks. Its `reply()` method returns the `Reply`.

    Example:
    ```python
    for text in kn.from_preset().stream("Hello!", max_new_tokens=16):
        print(text, end="")
    ```
    """
    reply_length = (SAMPLING_DEFAULTS | settings)["max_new_tokens"] or 0
    context_length = lm.backbone.max_sequence_length
    prompt, dropped_count = truncate_chat(conversation, lm.tokenizer, context_length, reply_length)
    stream = TextStream(Engine(lm), prompt, **settings)  # It rejects a prompt that is too long.
    if dropped_count:
        logger.warning(
            f"The conversation exceeds the context length of {context_length:,} tokens, so its "
            f"{dropped_count:,} oldest turns were dropped."
        )
    if not lm.is_chat_model:
        log_once("This is a base model, not trained to chat. `generate` continues a text.")
    return stream


def generate_reply(lm: LanguageModel, conversation: Conversation, **settings: Any) -> Reply:
    """Generates a complete reply.

    Args:
        conversation: A text, or `{"role", "content"}` messages that end with a user turn.
        **settings: Arguments of `Engine.generate`. The defaults are `max_new_tokens=256`,
            `temperature=0.6` and `top_k=50`.

    Returns:
        A `Reply`, which is a string. A tool call appears in it as `<<347*12=4164>>`.

    Example:
    ```python
    print(kn.from_preset().chat("What is 347 * 12?", temperature=0))
    ```
    """
    stream = stream_reply(lm, conversation, **settings)
    for _ in stream:
        pass
    return stream.reply()


def stream_continuation(lm: LanguageModel, text: str, **settings: Any) -> TextStream:
    """Returns a base model's continuation of `text`."""
    prompt = [lm.tokenizer.start_token_id, *lm.tokenizer.encode(text)]
    return TextStream(Engine(lm), prompt, **settings)
