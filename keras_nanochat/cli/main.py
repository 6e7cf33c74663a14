"""The `keras-nanochat` entry point: argument parsing, dispatch and exit statuses."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import tyro

from keras_nanochat.cli import chat, portability
from keras_nanochat.cli.formatting import print_result, redirect_stdout_to_stderr
from keras_nanochat.config.commands.diagnostics import BenchSettings, DoctorSettings, PlanSettings
from keras_nanochat.config.commands.experiments import CompareSettings, SweepSettings
from keras_nanochat.config.commands.finetuning import RLSettings, SFTSettings
from keras_nanochat.config.commands.inference import (
    ChatSettings,
    EvalSettings,
    ExportSettings,
    ServeSettings,
)
from keras_nanochat.config.commands.pretrain import (
    DemoSettings,
    DownloadSettings,
    PretrainSettings,
    TokenizerSettings,
)
from keras_nanochat.config.commands.speedrun import SpeedrunSettings
from keras_nanochat.utils import imports
from keras_nanochat.utils.logging import logger

# Each command's flags, and the function that takes them as keywords and returns the exit status.
COMMANDS: dict[str, tuple[type, Callable[..., int]]] = {
    "demo": (DemoSettings, chat.run_demo),
    "speedrun": (SpeedrunSettings, chat.run_speedrun),
    "download": (DownloadSettings, functools.partial(print_result, "download")),
    "tokenizer": (TokenizerSettings, functools.partial(print_result, "train_tokenizer")),
    "pretrain": (PretrainSettings, functools.partial(print_result, "pretrain")),
    "sft": (SFTSettings, functools.partial(print_result, "sft")),
    "rl": (RLSettings, functools.partial(print_result, "rl")),
    "eval": (EvalSettings, functools.partial(print_result, "evaluate")),
    "sweep": (SweepSettings, functools.partial(print_result, "sweep")),
    "compare": (CompareSettings, functools.partial(print_result, "compare")),
    "chat": (ChatSettings, chat.run_chat),
    "serve": (ServeSettings, chat.run_server),
    "export": (ExportSettings, functools.partial(print_result, "export")),
    "plan": (PlanSettings, functools.partial(print_result, "plan")),
    "doctor": (DoctorSettings, functools.partial(print_result, "doctor")),
    "bench": (BenchSettings, functools.partial(print_result, "bench")),
    **portability.COMMANDS,
}
MODEL_COMMANDS = ("pretrain", "sft", "rl", "eval", "chat", "serve")  # These take --import-file.


def _print_usage() -> None:
    print("usage: keras-nanochat COMMAND [FLAGS]\n")
    for name, (settings_class, _) in COMMANDS.items():
        print(f"  {name:<11}{str(settings_class.__doc__).splitlines()[0]}")
    print("\nKERAS_BACKEND selects jax (the default) or torch. COMMAND --help lists the flags.")


def parse_arguments(command: str, arguments: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the flags of `command` as keywords, and separately those that only the CLI has."""
    if command not in COMMANDS:
        raise ValueError(f"Unknown command {command!r}. Use one of {', '.join(COMMANDS)}.")
    settings_class: Any = COMMANDS[command][0]

    class Flags(settings_class):
        json: bool = False  # Print the result as JSON.
        debug: bool = False  # Print the traceback of an error.

        def __post_init__(self) -> None:
            """`main` checks the values instead, because tyro would reformat the error messages."""

    class ModelFlags(Flags):
        # A Python file to import first, which defines the model's custom classes.
        import_file: str | None = None

    flags = tyro.cli(
        ModelFlags if command in MODEL_COMMANDS else Flags,
        args=arguments,
        prog=f"keras-nanochat {command}",
        description=settings_class.__doc__.split("Attributes:")[0].strip(),
    )
    keywords = dict(vars(flags))
    return keywords, {name: keywords.pop(name, None) for name in ("json", "debug", "import_file")}


def main(arguments: list[str] | None = None) -> None:
    """Runs a command.

    Invalid input prints one message and exits with status 2, and `--debug` adds its traceback.
    Any other exception propagates, so its traceback is always printed.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    debug = "--debug" in arguments  # read before parsing, which can fail too
    command, *flags = [argument for argument in arguments if argument != "--debug"] or ["--help"]
    if command in ("-h", "--help"):
        return _print_usage()
    try:
        keywords, options = parse_arguments(command, flags)
        settings_class, run_command = COMMANDS[command]
        settings_class(**keywords)  # checks the values before the slow imports
        if command in ("chat", "serve"):  # Even fast compilations dominate their startup.
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        with redirect_stdout_to_stderr():
            imports.prepare_process(import_keras=command not in portability.COMMANDS)
            if options["import_file"]:
                imports.import_file(options["import_file"])
        if status := run_command(options["json"], **keywords):
            sys.exit(status)
    except (ValueError, OSError, ImportError, FloatingPointError, MemoryError) as error:
        logger.error(f"error: {error}", exc_info=debug)
        sys.exit(2)
    except KeyboardInterrupt:
        logger.info("Interrupted.", exc_info=debug)
        sys.exit(130)
