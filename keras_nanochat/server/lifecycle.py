"""Running a server in background threads, and embedding its web chat in a notebook."""

import atexit
import html
import json
import os
import socket
import sys
import threading
import time
import uuid
from typing import Self

import uvicorn

from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.inference import ServeSettings
from keras_nanochat.generation.engine import Engine
from keras_nanochat.generation.scheduler import Scheduler
from keras_nanochat.generation.shape_policy import MAX_CAPACITY, ServingPolicy
from keras_nanochat.server.app import AccessPolicy, create_app
from keras_nanochat.server.worker import DecodeWorker, compute_prompt_records
from keras_nanochat.utils.logging import logger

DEFAULT_BATCH_SIZE = 16
POLL_SECONDS = 0.05
SHUTDOWN_TIMEOUT_SECONDS = 3  # for a client that does not read its response
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first
KAGGLE_PROXY = "https://kkb-production.jupyter-proxy.kaggle.net"
PAGE_TIMEOUT_SECONDS = 10
WILDCARD_ADDRESSES = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def create_listener(host: str, port: int) -> socket.socket:
    """Returns a listening socket, or raises an OSError that names the flags to change."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        message = f"Cannot listen on {host}:{port}: {error}. Use another --port or --host."
        raise OSError(message) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


class Server:
    """A running server, as `serve` returns it. Leaving its `with` block stops it.

    Attributes:
        url: The address of the web chat.
        base_url: The address for OpenAI clients.
        port: The port, which the operating system has chosen if `port=0` was requested.
        model_name: The model's id in the API.
    """

    def __init__(
        self,
        lm: NanochatCausalLM,
        settings: ServeSettings,
        listener: socket.socket,
        dtype: str | None = None,
    ) -> None:
        lm.check_tokenizer(lm.tokenizer)  # before the compilation, which is slow
        self.model_name, self.port = settings.name or settings.model, listener.getsockname()[1]
        host = WILDCARD_ADDRESSES.get(settings.host, settings.host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.base_url = f"{self.url}/v1"
        engine = Engine(lm, dtype)
        self._policy = AccessPolicy(settings)
        self._worker = DecodeWorker(_create_scheduler(engine, settings), settings.max_queue_length)
        config = uvicorn.Config(
            create_app(engine, self._worker, self._policy, self.model_name),
            lifespan="off",
            ws="none",
            log_config=None,  # Warnings and errors still reach stderr, and prompts are not logged.
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._http_server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._http_server.run, args=([listener],), name="http", daemon=True
        )
        self._thread.start()
        while not self._http_server.started:
            if not self._thread.is_alive():
                raise OSError("The HTTP server failed to start. See the error above.")
            time.sleep(POLL_SECONDS)
        self._worker.thread.start()
        # A daemon thread must not be in a compiled call at exit.
        atexit.register(self.stop_serving)
        logger.info(f"Ready. Web chat: {self.url}  API: {self.base_url}  Model: {self.model_name}")

    def show_chat(self, height: int = 600) -> None:
        """Displays the web chat in a Colab, Kaggle or local Jupyter notebook.

        The iframe authenticates with the notebook token, and never with the API key. The token is
        in the URL's fragment, which reaches no proxy and no log.
        """
        ipython = sys.modules.get("IPython")
        if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
            logger.info(f"This is not a notebook. Open {self.url} in a browser.")
            return
        from IPython import display

        path = f"/#key={self._policy.issue_notebook_token()}"
        if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:  # first, because Kaggle's image has google.colab
            _display_secret_url(f"{_get_kaggle_url(self.port)}{path}", self._policy, height)
        elif "google.colab" in sys.modules:
            from google.colab import output

            output.serve_kernel_port_as_iframe(self.port, path=path, height=str(height))
        else:
            display.display(display.IFrame(html.escape(self.url + path), "100%", height))

    def wait_until_stopped(self) -> None:
        """Blocks until the server is stopped."""
        while self._thread.is_alive():
            time.sleep(10 * POLL_SECONDS)  # On Windows, Ctrl-C does not interrupt `join`.

    def stop_serving(self) -> None:
        """Ends unfinished requests with an error, and frees the port and the KV cache."""
        atexit.unregister(self.stop_serving)
        self._worker.stop_thread()  # first, because uvicorn waits for unfinished responses
        self._http_server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop_serving()


def _create_scheduler(engine: Engine, settings: ServeSettings) -> Scheduler:
    """Returns a scheduler for which every function is compiled."""
    default_size = max(1, min(DEFAULT_BATCH_SIZE, engine.compute_max_batch_size(MAX_CAPACITY)))
    policy = ServingPolicy(engine.runner, settings.batch_size or default_size)
    scheduler, shapes = Scheduler(policy), policy.list_shapes()
    logger.info(f"Compiling the decode steps for batch_size={policy.batch_sizes[-1]}.")
    compute_prompt_records(scheduler, [0])
    for index, _ in enumerate(scheduler.warm_up(shapes), start=1):
        logger.info(f"Compiled {index} of {len(shapes)}.")
    return scheduler


def _get_kaggle_url(port: int) -> str:
    """Returns the address at which the session's Jupyter server proxies `port`."""
    from jupyter_server.serverapp import list_running_servers

    if not (server := next(iter(list_running_servers()), None)):
        raise OSError("No Jupyter server is running. The web chat needs an interactive session.")
    return f"{KAGGLE_PROXY}{server['base_url'].rstrip('/')}/proxy/{port}"


def _display_secret_url(url: str, policy: AccessPolicy, height: int) -> None:
    """Keeps `url` out of the saved notebook, because Kaggle's contains the session's credential.

    A second output points the iframe at it, and is erased once the browser has loaded the page.
    """
    from IPython import display

    frame_id = f"nanochat-{uuid.uuid4().hex}"
    frame = f'<iframe id="{frame_id}" width="100%" height="{height:d}" frameborder="0"></iframe>'
    display.display({"text/html": frame}, raw=True)
    script = f'<script>document.getElementById("{frame_id}").src = {json.dumps(url)}</script>'
    policy.page_requested.clear()
    handle = display.display({"text/html": script}, raw=True, display_id=True)
    try:
        if not policy.page_requested.wait(PAGE_TIMEOUT_SECONDS):
            logger.warning("The browser did not load the web chat. Call `show_chat()` again.")
    finally:
        handle.update({"text/html": ""}, raw=True)
