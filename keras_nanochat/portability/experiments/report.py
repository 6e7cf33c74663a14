"""Formats the lab's results as terminal text or Markdown tables."""

import itertools
import os
import textwrap
from pathlib import Path
from typing import Any

from keras_nanochat.portability.experiments.verdicts import DIFFERS, SLOWS_DOWN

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
    """Returns the package versions and one table per group."""
    lines = [f"- {line}" for line in _format_versions(report)]
    for group, members in itertools.groupby(report["experiments"], lambda e: e["group"]):
        experiments = list(members)
        has_claims = any(experiment["claim_holds"] for experiment in experiments)
        header = ["Experiment", "What it runs", *(LABELS[name] for name in report["runtimes"])]
        header += ["The claim"] * has_claims
        rows = [header, ["---"] * len(header)]
        for experiment in experiments:
            results = experiment["runtimes"].values()
            differs = any(result["verdict"] == DIFFERS for result in results)
            cells = (_format_verdict(r) + _format_evidence(r, differs) for r in results)
            rows.append([f"`{experiment['name']}`", experiment["title"].rstrip("."), *cells])
            rows[-1] += [_format_claim(experiment)] * has_claims
        lines += ["", f"### {group}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines)


def split_at_table(page: str | os.PathLike) -> tuple[str, str]:
    """Returns the text of `page` before and after the table. `page` need not exist yet."""
    if not (directory := Path(page).parent).is_dir():
        raise FileNotFoundError(
            f"The output directory {directory} does not exist. Create it first."
        )
    if not Path(page).exists():
        return "", "\n"
    before, _, rest = Path(page).read_text("utf-8").partition(BEGIN_MARKER)
    _, end_marker, after = rest.partition(END_MARKER)
    if not end_marker:
        raise ValueError(f"{page} has no table markers. Add {BEGIN_MARKER} and {END_MARKER}.")
    return before, after


def write_table(report: dict[str, Any], page: str | os.PathLike) -> None:
    """Writes the tables between the two markers in `page`."""
    before, after = split_at_table(page)
    Path(page).write_text(
        f"{before}{BEGIN_MARKER}\n{format_markdown(report)}\n{END_MARKER}{after}", "utf-8"
    )


def _format_verdict(result: dict[str, Any]) -> str:
    return result["verdict"] + " (emulated)" * result["emulated"]


def _format_evidence(result: dict[str, Any], differs: bool) -> str:
    """Returns the counts of a slowdown, or the value if it is short and `differs` is true."""
    if result["verdict"] == SLOWS_DOWN:
        counts = (name for name in ("compilations", "host_reads") if result[name])
        return ": " + ", ".join(f"{result[name]} {name.replace('_', ' ')}" for name in counts)
    value = result.get("value", "")
    return f": `{value}`" if differs and value and not value.endswith(" numbers") else ""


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
