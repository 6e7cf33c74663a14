"""The result of `compare` as tables of strings, for the terminal and for its HTML page."""

from collections.abc import Mapping
from typing import Any

type Table = list[list[str]]  # The first row is the header.


def _format_estimate(mean: float, standard_error: float | None, spec: str = ".4f") -> str:
    error = "" if standard_error is None else f" ± {standard_error:{spec.lstrip('+')}}"
    return f"{mean:{spec}}{error}"


def _format_metric(name: str, estimate: Mapping[str, Any] | None) -> str:
    if estimate is None:
        return ""
    if spec := {"parameters": ",.0f", "steps": ",.0f", "flops": ".3g", "seconds": ",.1f"}.get(name):
        return format(estimate["mean"], spec)
    return _format_estimate(estimate["mean"], estimate["standard_error"])


def build_tables(result: Mapping[str, Any]) -> dict[str, Table]:
    """Returns the tables that have rows, by title."""
    groups = result["groups"]
    metric_names = list(dict.fromkeys(name for x in groups.values() for name in x["metrics"]))
    settings = [["group", *next(iter(groups.values()))["settings"]]]
    metrics = [["group", "seeds", *metric_names]]
    differences = [["group", "baseline", "difference", "pairs", "verdict"]]
    for name, group in groups.items():
        if group["settings"]:
            settings.append([name, *map(str, group["settings"].values())])
        cells = [_format_metric(key, group["metrics"].get(key)) for key in metric_names]
        metrics.append([name, str(len(group["seeds"])), *cells])
        if x := group.get("comparison"):
            cells = ["", ""]
            if "difference" in x:
                estimate = _format_estimate(x["difference"], x["standard_error"], "+.4f")
                cells = [estimate, str(x["paired_seeds"])]
            differences.append(
                [name, x["baseline"], *cells, "; ".join([x["verdict"], *x["notes"]])]
            )
    laws = [["groups", "coefficient", "exponent"]]
    for law in result["scaling_laws"]:
        exponent = _format_estimate(law["exponent"], law["exponent_standard_error"])
        laws.append([" | ".join(law["groups"]), f"{law['coefficient']:.4g}", exponent])
    tables = {
        "Settings that differ": settings,
        "Final metrics (mean ± standard error)": metrics,
        f"Difference in {result['metric']} (verdicts at 95% confidence)": differences,
        "Scaling law: val_bpb = coefficient * FLOPs ^ exponent": laws,
        "Failed runs": [["run", "error"], *map(list, result.get("failed", {}).items())],
    }
    return {title: table for title, table in tables.items() if len(table) > 1}
