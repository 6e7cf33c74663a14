"""The `lab`, `diff`, `check`, `port` and `convert` commands."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras_nanochat.cli.formatting import redirect_stdout_to_stderr
from keras_nanochat.config.commands.diagnostics import (
    CheckSettings,
    ConvertSettings,
    DiffSettings,
    LabSettings,
    PortSettings,
)
from keras_nanochat.portability import diff, lab, port
from keras_nanochat.portability.comparison import errors
from keras_nanochat.portability.conversion import runner as conversion
from keras_nanochat.portability.experiments import runner
from keras_nanochat.portability.source import checker
from keras_nanochat.utils.imports import prepare_process
from keras_nanochat.utils.logging import logger


def _run_lab(as_json: bool, name: str | None, torch_xla: str | None, write: Path | None) -> int:
    if write and name:
        raise ValueError(f"--write needs every experiment's result. Remove the name {name!r}.")
    if write:
        runner.split_at_table(write)  # Rejects an invalid page before the experiments run.
    if not name:
        logger.info("Running every experiment, with each runtime in its own process.")
    results = lab(name, torch_xla)
    if write:
        runner.write_table(results, write)
    format_results = runner.format_detail if name else runner.format_overview
    print(json.dumps(results) if as_json else format_results(results))
    return 0


def _run_diff(as_json: bool, **flags: Any) -> int:
    results = diff(**flags)
    print(json.dumps(results) if as_json else errors.format_report(results))
    return int(not results["ok"])


def _print_finding(finding: Mapping[str, Any]) -> None:
    location = checker.format_location(finding["path"], finding.get("cell"), finding["line"])
    print(f"{location}: {finding['problem']}\n    Fix: {finding['fix']}")
    print(f"    See: keras-nanochat lab {finding['experiment']}")


def _run_port(as_json: bool, **flags: Any) -> int:
    results = port(**flags)
    if as_json:
        print(json.dumps(results))
        return int(not results["ok"])
    for finding in results["findings"]:
        _print_finding(finding)
    print(f"Ran eagerly, and on {results['runtime']['description']}.")
    for key in ("compilations", "host_reads") if results["steps"] else ():
        counts = ", ".join(str(step[key]) for step in results["steps"])
        print(f"{key.replace('_', ' ').capitalize()} in each step: {counts}.")
    print(f"Findings: {len(results['findings'])}.")
    return int(not results["ok"])


def _run_convert(as_json: bool, **flags: Any) -> int:
    os.environ["KERAS_BACKEND"] = "jax"
    with redirect_stdout_to_stderr():
        prepare_process(import_keras=True)
        results = conversion.convert_function(**flags)
    summary = f"The step lowers for a TPU, with {results['splash_kernels']} Splash kernels."
    print(json.dumps(results) if as_json else f"{conversion.format_report(results)}\n{summary}")
    return 0


def _run_check(as_json: bool, path: Path) -> int:
    files = checker.find_source_files(path.expanduser())
    findings, read_errors = checker.scan_files(files)
    if as_json:
        print(json.dumps(findings))
    for finding in [] if as_json else findings:
        _print_finding(finding)
    for message in read_errors:
        logger.error(f"error: {message}")
    logger.info(f"Files: {len(files)}. Findings: {len(findings)}.")
    return 2 if read_errors else int(bool(findings))


COMMANDS: dict[str, tuple[type, Callable[..., int]]] = {
    "lab": (LabSettings, _run_lab),
    "diff": (DiffSettings, _run_diff),
    "check": (CheckSettings, _run_check),
    "port": (PortSettings, _run_port),
    "convert": (ConvertSettings, _run_convert),
}
