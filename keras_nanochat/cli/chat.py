"""The commands that chat with a model: `chat`, `serve`, `demo` and `speedrun`."""

import contextlib
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras_nanochat
from keras_nanochat.cli import formatting
from keras_nanochat.utils.logging import logger

if TYPE_CHECKING:
    from keras_nanochat.causal_lm import NanochatCausalLM

HELP_MESSAGE = "`clear` starts a new conversation, Ctrl-C stops a reply, `quit` or Ctrl-D exits."
DEMO_QUESTIONS = ("Hello!", "Who are you?", "What is 347 * 12?", "How many r are in strawberry?")
NEXT_STEPS_MESSAGE = """
What to try next:
  keras-nanochat chat {out}
  keras-nanochat pretrain --data YOUR_TEXT --out runs/base --depth 4 --max-seq-len 256 \\
      --total-batch-size 4096 --num-iterations 500
  keras-nanochat sft runs/base --data YOUR_CONVERSATIONS.jsonl --out runs/chat
  keras-nanochat lab
  KERAS_BACKEND=torch keras-nanochat demo --out runs/demo_torch
"""


def run_chat(as_json: bool, model: str, dtype: str | None, step: int | None, **options: Any) -> int:
    """Loads `model`, and replies to the prompt or to each line of standard input."""
    from keras_nanochat.run_store.model_loading import load_for_inference

    with formatting.redirect_stdout_to_stderr():
        lm = load_for_inference(model, dtype, step)
    run_chat_loop(lm, as_json=as_json, **options)
    return 0


def run_chat_loop(
    lm: "NanochatCausalLM", prompt: str | None = None, as_json: bool = False, **sampling: Any
) -> None:
    """Streams replies to stdout. At a terminal, an error or Ctrl-C ends only the current turn."""
    from keras_nanochat.generation import chat

    is_interactive = prompt is None and sys.stdin.isatty()
    interrupts = [KeyboardInterrupt] if is_interactive else []
    if not lm.is_chat_model:
        logger.info("This is a base model without chat fine-tuning, so it continues the prompt.")
    if is_interactive:
        logger.info(HELP_MESSAGE)
    messages: list[dict[str, str]] = []
    for text in _read_lines(is_interactive, interrupts) if prompt is None else [prompt]:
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
        with contextlib.suppress(*interrupts):
            for text_chunk in stream:
                if not as_json:
                    print(formatting.escape_control_characters(text_chunk), end="", flush=True)
        reply = stream.reply()
        print(json.dumps({"reply": reply, "parts": reply.parts}) if as_json else "", flush=True)
        messages += [turn, {"role": "assistant", "content": reply}]


def _read_lines(is_interactive: bool, interrupts: list) -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has no readline.
        import readline  # noqa: F401  (gives `input` editing and history)

    prompt = "\n> " if is_interactive else ""
    with contextlib.suppress(EOFError, *interrupts):
        while (line := input(prompt).strip()).lower() not in ("quit", "exit"):
            if line:
                yield line


def run_server(as_json: bool, **flags: Any) -> int:
    """Serves until the process is interrupted. With `as_json`, prints the addresses when ready."""
    with formatting.redirect_stdout_to_stderr():
        server = keras_nanochat.serve(**flags)
    with server:
        if as_json:
            result = {"url": server.url, "base_url": server.base_url, "model": server.model_name}
            print(json.dumps(result), flush=True)
        server.wait_until_stopped()
    return 0


def _print_with_replies(result: dict[str, Any], replies: dict[str, Any]) -> None:
    print(formatting.format_table(result))
    for question, reply in replies.items():
        print(f"\n> {question}\n{formatting.escape_control_characters(reply)}", flush=True)


def run_demo(as_json: bool, out: Path) -> int:
    """Runs the demo and prints sample replies. At a terminal, it then starts a chat."""
    with formatting.redirect_stdout_to_stderr():
        result = keras_nanochat.demo(out)
        lm = keras_nanochat.from_preset(result["model"])
        replies = {question: lm.chat(question, temperature=0) for question in DEMO_QUESTIONS}
    if as_json:
        print(json.dumps(result | {"replies": replies}))
        return 0
    _print_with_replies(result, replies)
    logger.info(NEXT_STEPS_MESSAGE.format(out=shlex.quote(str(out))))
    if sys.stdin.isatty() and sys.stdout.isatty():
        run_chat_loop(lm)
    return 0


def run_speedrun(as_json: bool, **flags: Any) -> int:
    """Runs a speedrun, and prints its results and its sample chat."""
    with formatting.redirect_stdout_to_stderr():
        result = keras_nanochat.speedrun(**flags)
    if as_json:
        print(json.dumps(result))
        return 0
    replies, scores = result.pop("replies"), result.pop("scores")
    del result["plan"], result["base_samples"]  # The log has the plan, and the report the samples.
    _print_with_replies(result | scores, replies)
    if result["finished"]:
        logger.info(f"\nTo chat: keras-nanochat chat {shlex.quote(result['model'])}")
    return 0
