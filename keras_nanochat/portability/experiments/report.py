"""Formats the lab's results as terminal text or a Markdown table."""

import itertools
import os
import textwrap
from pathlib import Path
from typing import Any

LABELS = {"torch": "torch", "jax": "JAX", "torch_xla": "PyTorch/XLA"}
BEGIN_MARKER, END_MARKER = "<!-- lab: begin -->", "<!-- lab: end -->"
LINE_WIDTH = 100


def format_overview(report: dict[str, Any]) -> str:
    """Returns each experiment's verdict, with one line per runtime."""
    lines = _format_versions(report)
    for group, experiments in itertools.groupby(report["experiments"], lambda e: e["group"]):
        lines += ["", group.upper()]
        for experiment in experiments:
            lines += ["", f"{experiment['name']}: {_format_conclusion(experiment)}"]
            lines += [
                line if len(line) <= LINE_WIDTH else f"{line[: LINE_WIDTH - 3]}..."
                for line in _format_results(experiment)
            ]
    return "\n".join([*lines, "", "`keras-nanochat lab NAME` shows the code, cause and fix."])


def format_detail(report: dict[str, Any]) -> str:
    """Returns the code, results and notes of the report's only experiment."""
    (experiment,) = report["experiments"]
    notes = {
        "Verdict": _format_conclusion(experiment),
        "Cause": experiment["cause"],
        "Portable": experiment["portable"],
        "Here": f"keras_nanochat/{experiment['here']}",
    }
    lines = [f"{experiment['name']}: {experiment['title']} ({experiment['group']})", ""]
    lines += [textwrap.indent(experiment["code"], "    "), "", *_format_results(experiment), ""]
    for name, text in notes.items():
        note = f"{name + ':':<10}{text}"
        lines.append(textwrap.fill(note, LINE_WIDTH, subsequent_indent=" " * 10))
    return "\n".join([*lines, "", *_format_versions(report)])


def format_markdown(report: dict[str, Any]) -> str:
    """Returns the package versions, and a table of each experiment's verdict on each runtime."""
    header = ["Experiment", *(LABELS[name] for name in report["runtimes"])]
    rows = [header, ["---"] * len(header)]
    for group, experiments in itertools.groupby(report["experiments"], lambda e: e["group"]):
        rows.append([f"**{group}**"])
        for entry in experiments:
            rows.append([f"`{entry['name']}`", *map(_format_verdict, entry["runtimes"].values())])
    versions = [f"- {line}" for line in _format_versions(report)]
    return "\n".join([*versions, "", *(f"| {' | '.join(row)} |" for row in rows)])


def split_at_table(page: str | os.PathLike) -> tuple[str, str]:
    """Returns the text of `page` before and after the table. `page` need not exist yet."""
    if not (directory := Path(page).parent).is_dir():
        raise FileNotFoundError(f"The directory {directory} does not exist. Create it first.")
    if not Path(page).exists():
        return "", "\n"
    before, _, rest = Path(page).read_text("utf-8").partition(BEGIN_MARKER)
    _, end_marker, after = rest.partition(END_MARKER)
    if not end_marker:
        raise ValueError(f"{page} has no table markers. Add {BEGIN_MARKER} and {END_MARKER}.")
    return before, after


def write_table(report: dict[str, Any], page: str | os.PathLike) -> None:
    """Writes the table between the two markers in `page`."""
    before, after = split_at_table(page)
    table = f"{BEGIN_MARKER}\n{format_markdown(report)}\n{END_MARKER}"
    Path(page).write_text(before + table + after, "utf-8")


def _format_verdict(result: dict[str, Any]) -> str:
    return f"{result['verdict']} (emulated)" if result["emulated"] else result["verdict"]


def _format_claim(experiment: dict[str, Any]) -> str:
    outcomes = []
    for holds, phrase in ((True, "holds"), (False, "is wrong")):
        if names := [LABELS[n] for n, h in experiment["claim_holds"].items() if h == holds]:
            outcomes.append(f"{phrase} on {' and '.join(names)}")
    return ", and ".join(outcomes)


def _format_conclusion(experiment: dict[str, Any]) -> str:
    emulated = any(result["emulated"] for result in experiment["runtimes"].values())
    claim = _format_claim(experiment)
    verdict = _format_verdict(experiment | {"emulated": emulated})
    return f"{verdict}; the claim {claim}" if claim else verdict


def _format_results(experiment: dict[str, Any]) -> list[str]:
    return [
        f"  {LABELS[name]:<12} {_format_verdict(result):<17}  {result['observed']}"
        for name, result in experiment["runtimes"].items()
    ]


def _format_versions(report: dict[str, Any]) -> list[str]:
    return [
        f"{LABELS[name]} on the {runtime['platform'].upper()}: "
        + ", ".join(f"{package} {version}" for package, version in runtime["versions"].items())
        for name, runtime in report["runtimes"].items()
    ]
