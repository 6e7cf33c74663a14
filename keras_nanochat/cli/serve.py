"""The `serve` command's front end."""

import json
from typing import Any

import keras_nanochat
from keras_nanochat.cli.streams import redirect_stdout_to_stderr


def run_server(as_json: bool, **flags: Any) -> int:
    """Serves until the process is interrupted. With `as_json`, prints the addresses when ready."""
    with redirect_stdout_to_stderr():
        server = keras_nanochat.serve(**flags)
    with server:
        if as_json:
            result = {"url": server.url, "base_url": server.base_url, "model": server.model_name}
            print(json.dumps(result), flush=True)
        server.wait_until_stopped()
    return 0
