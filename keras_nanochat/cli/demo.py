"""The `demo` command."""

import json
import shlex
import sys
from pathlib import Path

import keras_nanochat
from keras_nanochat.cli import chat
from keras_nanochat.cli.formatting import escape_control_characters, format_table
from keras_nanochat.cli.streams import redirect_stdout_to_stderr
from keras_nanochat.utils.logging import logger

QUESTIONS = ("Hello!", "Who are you?", "What is 347 * 12?", "How many r are in strawberry?")
NEXT_STEPS_MESSAGE = """
What to try next:
  keras-nanochat chat {out}
  keras-nanochat pretrain --data YOUR_TEXT --out runs/base --depth 4 --max-seq-len 256 \\
      --total-batch-size 4096 --num-iterations 500
  keras-nanochat sft runs/base --data YOUR_CONVERSATIONS.jsonl --out runs/chat
  keras-nanochat lab
  KERAS_BACKEND=torch keras-nanochat demo --out runs/demo_torch
"""


def run_demo(as_json: bool, out: Path) -> int:
    """Runs the demo and prints sample replies. At a terminal, it then starts a chat."""
    with redirect_stdout_to_stderr():
        result = keras_nanochat.demo(out)
        lm = keras_nanochat.from_preset(result["model"])
        replies = {question: lm.chat(question, temperature=0) for question in QUESTIONS}
    if as_json:
        print(json.dumps(result | {"replies": replies}))
        return 0
    print(format_table(result))
    for question, reply in replies.items():
        print(f"\n> {question}\n{escape_control_characters(reply)}", flush=True)
    logger.info(NEXT_STEPS_MESSAGE.format(out=shlex.quote(str(out))))
    if sys.stdin.isatty() and sys.stdout.isatty():
        chat.run_chat_loop(lm)
    return 0
