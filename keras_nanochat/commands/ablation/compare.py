"""The `compare` command: the settings, final metrics and curves of several runs."""

import math
import os
import statistics
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from keras_nanochat.commands.ablation import compare_runs, page
from keras_nanochat.commands.ablation.compare_runs import Group, Run, list_changes
from keras_nanochat.config.commands.experiments import CompareSettings

DEFAULT_METRICS = ("val_bpb", "val_reward", "loss")
COST_METRICS = ("parameters", "steps", "flops", "seconds")
LOWER_IS_BETTER = ("val_bpb", "loss", *COST_METRICS)
# Runs that differ in one of these measure their metrics on other examples.
EVALUATION_SETTINGS = (
    *("data", "problems", "validation data", "val_data", "task_data", "core_data", "text_column"),
    *("eval_tokens", "eval_examples", "eval_samples"),
    *("core_metric_max_per_task", "chatcore_max_cat", "chatcore_max_sample"),
)
# These change what one metric measures.
METRIC_SETTINGS = {
    "loss": ("tokenizer", "packing", "loss code", "loss argument", "reward code"),
    **dict.fromkeys(("reward", "val_reward", "pass@1"), ("reward code",)),
}
CONFOUNDING_SETTINGS = ("tokenizer", "max_seq_len", "model")
CONFIDENCE = 0.95
FLOPS_TOLERANCE = 0.02
MIN_FLOPS_RANGE = 1.5  # A scaling law needs at least this ratio of the largest to the smallest run.

type Directories = str | os.PathLike | Sequence[str | os.PathLike]


def compare(
    runs: Directories, out: str | os.PathLike = CompareSettings.out, metric: str | None = None
) -> dict[str, Any]:
    """Compares runs and writes a page of their curves, as the `compare` command does.

    Runs that differ only in their seed form a group. Each group is compared with the first group
    of the same depth, or else with the first group.

    Args:
        runs: A run or sweep directory, or a list of them.
        out: The HTML page to write. Only an earlier comparison is replaced.
        metric: The metric to compare. Defaults to val_bpb, or else val_reward, or else loss.

    Returns:
        A dictionary with `metric`, `page`, `scaling_laws` and `groups`. Each group has its `runs`,
        `seeds`, differing `settings` and final `metrics`, and all but the first a `comparison`.

    Example:
    ```python
    with open("corpus.txt", "w") as file:
        file.writelines(f"The square of {n} is {n * n}.\\n" for n in range(2000))
    sizes = {"depth": 1, "max_seq_len": 32, "total_batch_size": 256, "vocab_size": 300}
    for name in ("relu_squared", "gelu"):
        kn.pretrain("corpus.txt", name, **sizes, num_iterations=3, eager=True, mlp_activation=name)
    result = kn.compare(["relu_squared", "gelu"])
    print(result["groups"]["mlp_activation=gelu"]["comparison"]["verdict"])
    ```
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    directories = tuple(Path(path).expanduser() for path in paths)
    settings = CompareSettings(runs=directories, out=Path(out).expanduser(), metric=metric)
    page.check_page_path(settings.out)
    stored_runs = (run for path in directories for run in compare_runs.iterate_runs(path))
    unique_runs = {run.directory.resolve(): run for run in stored_runs}
    return build_comparison(list(unique_runs.values()), settings.out, metric)


def build_comparison(runs: Sequence[Run], out: Path, metric: str | None = None) -> dict[str, Any]:
    """Implements `compare` for runs that have been read."""
    if not (groups := compare_runs.group_runs(runs)):
        raise ValueError("No run has completed a step yet, so there is nothing to compare.")
    changed = dict.fromkeys(k for x in groups[1:] for k in list_changes(x.runs[0], runs[0]))
    summaries = {group.name: _summarize_group(group, list(changed)) for group in groups}
    available = dict.fromkeys(name for x in summaries.values() for name in x["metrics"])
    metric = metric or next(name for name in DEFAULT_METRICS if name in available)
    if metric not in available:
        raise ValueError(f"{metric=} is in none of the runs. Use one of {', '.join(available)}.")
    for group in groups:
        if (baseline := _select_baseline(group, groups)) is not group:
            summaries[group.name]["comparison"] = _compare_groups(group, baseline, metric)
    result = {
        "metric": metric,
        "groups": summaries,
        "scaling_laws": _fit_scaling_laws(groups),
        "page": str(out),
    }
    page.write_page(out, result, groups)
    return result


def _summarize_group(group: Group, setting_names: Sequence[str]) -> dict[str, Any]:
    metrics = {}
    for name in dict.fromkeys(name for run in group.runs for name in run.compute_final_metrics()):
        values = list(group.compute_seed_values(name).values())
        standard_error = float(stats.sem(values)) if len(values) > 1 else None
        metrics[name] = {"mean": statistics.fmean(values), "standard_error": standard_error}
    return {
        "runs": [str(run.directory) for run in group.runs],
        "seeds": sorted({run.flags["seed"] for run in group.runs}),
        "settings": {name: group.runs[0].get_setting(name) for name in setting_names},
        "metrics": metrics,
    }


def _select_baseline(group: Group, groups: Sequence[Group]) -> Group:
    candidates = [x for x in groups if x.settings["finished"]] or groups
    same_depth = (x for x in candidates if x.settings.get("depth") == group.settings.get("depth"))
    baseline = next(same_depth, group)
    return candidates[0] if baseline is group else baseline


def _list_comparability_errors(group: Group, baseline: Group, metric: str) -> list[str]:
    """Returns the reasons why `metric` cannot be compared between the groups."""
    changed = list_changes(group.runs[0], baseline.runs[0])
    if "stage" in changed:
        return ["stage differs"]
    names = EVALUATION_SETTINGS + METRIC_SETTINGS.get(metric, ())
    reasons = [f"{name} differs" for name in changed if name in names]
    if not (group.settings["finished"] and baseline.settings["finished"]):
        reasons.append("a run is unfinished")
    if any(x.compute_mean(metric) is None for x in (group, baseline)):
        reasons.append(f"a run has no {metric}")
    return reasons


def _list_confounders(group: Group, baseline: Group) -> list[str]:
    """Returns the differences that may explain a result, other than the changed settings."""
    notes, runs = [], [*group.runs, *baseline.runs]
    flops, baseline_flops = (x.compute_mean("flops") for x in (group, baseline))
    if flops and baseline_flops and abs(flops / baseline_flops - 1) > FLOPS_TOLERANCE:
        notes.append(f"it used {flops / baseline_flops:.3g}x the FLOPs")
    changed = list_changes(group.runs[0], baseline.runs[0])
    notes += [f"{name} differs" for name in changed if name in CONFOUNDING_SETTINGS]
    if group.settings["total steps"] or baseline.settings["total steps"]:
        notes.append("finish_in shortened a schedule")
    if len({run.hardware for run in runs}) > 1:
        notes.append("seconds are not comparable, because the hardware differs")
    return notes


def estimate_difference(values: dict[int, float], baseline: dict[int, float]) -> dict[str, Any]:
    """Returns `values - baseline`, both given by seed, with the `margin` of its t interval.

    With two or more seeds in common, it uses their differences, in which the effect of a seed on
    both runs cancels. Otherwise it treats the groups as independent samples of equal variance.
    """
    seeds = [seed for seed in values if seed in baseline]
    is_paired = len(seeds) > 1
    samples = [[x[seed] for seed in (seeds if is_paired else x)] for x in (values, baseline)]
    mean = statistics.fmean(samples[0]) - statistics.fmean(samples[1])
    result = {"difference": mean, "paired_seeds": len(seeds) if is_paired else 0}
    if len(values) == len(baseline) == 1:
        return result | {"standard_error": None, "margin": None}
    with warnings.catch_warnings(action="ignore"):  # scipy warns of a variance of zero.
        test = stats.ttest_rel(*samples) if is_paired else stats.ttest_ind(*samples)
        margin = float(test.confidence_interval(CONFIDENCE).high - mean)
    quantile = float(stats.t.ppf((1 + CONFIDENCE) / 2, test.df))
    return result | {"standard_error": margin / quantile, "margin": margin}


def _compare_groups(group: Group, baseline: Group, metric: str) -> dict[str, Any]:
    if reasons := _list_comparability_errors(group, baseline, metric):
        return {"baseline": baseline.name, "verdict": "not comparable", "notes": reasons}
    estimate = estimate_difference(*(x.compute_seed_values(metric) for x in (group, baseline)))
    if estimate["margin"] is None:
        verdict = "noise unknown: run more seeds"
    elif abs(estimate["difference"]) <= estimate["margin"]:
        verdict = "within noise"
    else:
        is_lower = estimate["difference"] < 0
        verdict = "better" if is_lower == (metric in LOWER_IS_BETTER) else "worse"
    notes = _list_confounders(group, baseline)
    return {"baseline": baseline.name, "verdict": verdict, "notes": notes, **estimate}


def _fit_scaling_laws(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Fits validation bits per byte against FLOPs, for each set of groups that vary only depth."""
    series: dict[str, list[tuple[float, float, str]]] = {}
    for group in groups:
        flops, value = group.compute_mean("flops"), group.compute_mean("val_bpb")
        if flops and value and group.settings["finished"]:
            matches = (x for x in groups if list_changes(group.runs[0], x.runs[0]) == ["depth"])
            first = min([group, *matches], key=groups.index)
            series.setdefault(first.name, []).append((flops, value, group.name))
    laws = []
    for points in series.values():
        flop_counts, values, names = zip(*sorted(points), strict=True)
        if flop_counts[-1] >= MIN_FLOPS_RANGE * flop_counts[0]:
            line = stats.linregress(np.log(flop_counts), np.log(values))
            law = {"coefficient": math.exp(line.intercept), "exponent": float(line.slope)}
            standard_error = float(line.stderr) if len(names) > 2 else None
            laws.append({"groups": list(names), **law, "exponent_standard_error": standard_error})
    return laws
