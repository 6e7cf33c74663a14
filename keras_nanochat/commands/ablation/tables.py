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


def _format_comparison(name: str, comparison: Mapping[str, Any]) -> list[str]:
    difference = ""
    if "difference" in comparison:
        difference = _format_estimate(
            comparison["difference"], comparison["standard_error"], "+.4f"
        )
    verdict = "; ".join([comparison["verdict"], *comparison["notes"]])
    paired_seeds = str(comparison.get("paired_seeds", ""))
    return [name, comparison["baseline"], difference, paired_seeds, verdict]


def _format_scaling_law(law: Mapping[str, Any]) -> list[str]:
    exponent = _format_estimate(law["exponent"], law["exponent_standard_error"])
    return [" | ".join(law["groups"]), f"{law['coefficient']:.4g}", exponent]


def build_tables(result: Mapping[str, Any]) -> dict[str, Table]:
    """Returns the tables that have rows, by title."""
    groups = result["groups"]
    setting_names = list(next(iter(groups.values()))["settings"])
    metric_names = list(dict.fromkeys(name for x in groups.values() for name in x["metrics"]))
    settings = [[name, *map(str, group["settings"].values())] for name, group in groups.items()]
    metrics = [
        [
            name,
            str(len(x["seeds"])),
            *(_format_metric(k, x["metrics"].get(k)) for k in metric_names),
        ]
        for name, x in groups.items()
    ]
    tables = {
        "Settings that differ": [["group", *setting_names], *(settings if setting_names else [])],
        "Final metrics (mean ± standard error)": [["group", "seeds", *metric_names], *metrics],
        f"Difference in {result['metric']} (verdicts at 95% confidence)": [
            ["group", "baseline", "difference", "pairs", "verdict"],
            *(
                _format_comparison(k, x["comparison"])
                for k, x in groups.items()
                if "comparison" in x
            ),
        ],
        "Scaling law: val_bpb = coefficient * FLOPs ^ exponent": [
            ["groups", "coefficient", "exponent"],
            *map(_format_scaling_law, result["scaling_laws"]),
        ],
    }
    return {title: table for title, table in tables.items() if len(table) > 1}
