"""The `speedrun` command."""

import json
import shlex
from typing import Any

import keras_nanochat
from keras_nanochat.cli.formatting import (
    escape_control_characters,
    format_table,
    redirect_stdout_to_stderr,
)
from keras_nanochat.utils.logging import logger


def run_speedrun(as_json: bool, **flags: Any) -> int:
    """Runs a speedrun, and prints its results and its sample chat."""
    with redirect_stdout_to_stderr():
        result = keras_nanochat.speedrun(**flags)
    if as_json:
        print(json.dumps(result))
        return 0
    replies, scores = result.pop("replies"), result.pop("scores")
    del result["plan"], result["base_samples"]  # The log has the plan, and the report the samples.
    print(format_table(result | scores))
    for question, reply in replies.items():
        print(f"\n> {question}\n{escape_control_characters(reply)}", flush=True)
    if result["finished"]:
        logger.info(f"\nTo chat: keras-nanochat chat {shlex.quote(result['model'])}")
    return 0
