"""The `serve` command."""

import importlib.util
from typing import TYPE_CHECKING, Any

import keras

from keras_nanochat import backends
from keras_nanochat.config.commands.inference import ServeSettings
from keras_nanochat.run_store import model_loading

if TYPE_CHECKING:
    from keras_nanochat.server.lifecycle import Server

IN_MEMORY_NAME = "nanochat"


def serve(model: model_loading.ModelSource = "nanochat_demo", **flags: Any) -> "Server":
    """Starts an OpenAI-compatible server with a web chat, as the `serve` command does.

    It returns once decoding is compiled, and the server runs in background threads. It needs the
    `serve` extra.

    Args:
        model: A `NanochatCausalLM`, or anything that `from_preset` loads.
        **flags: The command's flags as keywords, such as `port=8001`.

    Returns:
        A context manager with the attributes `url`, `base_url` (for OpenAI clients), `port` and
        `model_name`, and the methods `show_chat` (in a notebook), `wait_until_stopped` and
        `stop_serving`.

    Example:
    ```python
    import urllib.request

    with kn.serve("nanochat_demo", port=0, batch_size=1) as server:
        print(urllib.request.urlopen(f"{server.base_url}/models").read())
    ```
    """
    is_loaded = isinstance(model, keras.Model)
    name = IN_MEMORY_NAME if is_loaded else model_loading.get_model_name(model)
    settings = ServeSettings(model=name, **flags)
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise ImportError('serve needs the `serve` extra: run `pip install ".[serve]"` in a clone.')
    from keras_nanochat.server import lifecycle

    if backends.distributed.get_process_count() > 1:
        raise ValueError("serve runs in one process. Start it without a multi-process launcher.")
    if is_loaded and (settings.step is not None or settings.dtype == "int8"):
        raise ValueError(
            'step and dtype="int8" apply only when a model is loaded. Pass a path as `model`, or '
            'call `lm.quantize("int8")` first.'
        )
    listener = lifecycle.create_listener(settings.host, settings.port)  # fails before the slow part
    try:
        if isinstance(model, keras.Model):
            return lifecycle.Server(model, settings, listener, settings.dtype)
        lm = model_loading.load_for_inference(model, settings.dtype, settings.step)
        return lifecycle.Server(lm, settings, listener)
    except BaseException:
        listener.close()
        raise
