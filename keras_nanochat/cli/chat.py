"""The `chat` command."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from keras_nanochat.cli.formatting import escape_control_characters
from keras_nanochat.cli.streams import redirect_stdout_to_stderr
from keras_nanochat.utils.logging import logger

if TYPE_CHECKING:
    from keras_nanochat.causal_lm import NanochatCausalLM

HELP_MESSAGE = "`clear` starts a new conversation, Ctrl-C stops a reply, `quit` or Ctrl-D exits."


def run_chat(as_json: bool, model: str, dtype: str | None, step: int | None, **options: Any) -> int:
    """Loads `model`, and replies to the prompt or to each line of standard input."""
    from keras_nanochat.run_store.model_loading import load_for_inference

    with redirect_stdout_to_stderr():
        lm = load_for_inference(model, dtype, step)
    run_chat_loop(lm, as_json=as_json, **options)
    return 0


def run_chat_loop(
    lm: "NanochatCausalLM", prompt: str | None = None, as_json: bool = False, **sampling: Any
) -> None:
    """Streams replies to stdout. At a terminal, an error or Ctrl-C ends only the current turn."""
    from keras_nanochat.generation import chat

    is_interactive = prompt is None and sys.stdin.isatty()
    if not lm.is_chat_model:
        logger.info("This is a base model without chat fine-tuning, so it continues the prompt.")
    if is_interactive:
        logger.info(HELP_MESSAGE)
    messages: list[dict[str, str]] = []
    for text in _read_lines(is_interactive) if prompt is None else [prompt]:
        if prompt is None and text.lower() == "clear":
            messages = []
            logger.info("The conversation is cleared.")
            continue
        turn = {"role": "user", "content": text}
        try:
            if lm.is_chat_model:
                stream = lm.stream([*messages, turn], **sampling)
            else:
                stream = chat.stream_continuation(lm, text, **sampling)
        except ValueError as error:
            if not is_interactive:
                raise
            logger.error(f"error: {error}")
            continue
        with contextlib.suppress(*[KeyboardInterrupt] * is_interactive):
            for text_chunk in stream:
                if not as_json:
                    print(escape_control_characters(text_chunk), end="", flush=True)
        reply = stream.reply()
        print(json.dumps({"reply": reply, "parts": reply.parts}) if as_json else "", flush=True)
        messages += [turn, {"role": "assistant", "content": reply}]


def _read_lines(is_interactive: bool) -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has no readline.
        import readline  # noqa: F401  (gives `input` editing and history)

    with contextlib.suppress(EOFError, *[KeyboardInterrupt] * is_interactive):
        while (line := input("\n> " * is_interactive).strip()).lower() not in ("quit", "exit"):
            if line:
                yield line
