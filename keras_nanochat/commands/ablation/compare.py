"""The `compare` command: the settings, final metrics and curves of several runs."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_nanochat.commands.ablation import page
from keras_nanochat.commands.ablation import statistics as compare_statistics
from keras_nanochat.commands.ablation.compare_runs import (
    Group,
    find_differences,
    group_runs,
    iterate_runs,
)
from keras_nanochat.config.commands.experiments import CompareSettings

DEFAULT_METRICS = ("val_bpb", "val_reward", "loss")
COST_METRICS = ("parameters", "steps", "flops", "seconds")
LOWER_IS_BETTER = ("val_bpb", "loss", *COST_METRICS)
# Runs that differ in one of these measure their metrics on other examples.
EVALUATION_SETTINGS = """stage data val_data task_data text_column eval_tokens eval_examples
eval_samples core_data core_metric_max_per_task chatcore_max_cat chatcore_max_sample"""
LOSS_SETTINGS = ("tokenizer", "loss", "packing")  # These change what the training loss measures.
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
    unique_runs = {x.directory.resolve(): x for path in directories for x in iterate_runs(path)}
    if not (groups := group_runs(list(unique_runs.values()))):
        raise ValueError("No run has completed a step yet, so there is nothing to compare.")
    changed = {k: None for x in groups for k in find_differences(x.settings, groups[0].settings)}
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
        "page": str(settings.out),
    }
    page.write_page(settings.out, result, groups)
    return result


def _summarize_group(group: Group, setting_names: Sequence[str]) -> dict[str, Any]:
    metrics = {}
    for name in dict.fromkeys(name for run in group.runs for name in run.compute_final_metrics()):
        values = group.compute_seed_values(name).values()
        standard_error = compare_statistics.compute_standard_error(values)
        metrics[name] = {"mean": statistics.fmean(values), "standard_error": standard_error}
    settings = {name: group.settings.get(name) for name in setting_names}
    if "data" in settings:
        settings["data"] = f"{group.runs[0].data_path} ({str(settings['data'])[:8]})"
    return {
        "runs": [str(run.directory) for run in group.runs],
        "seeds": sorted({run.seed for run in group.runs}),
        "settings": settings,
        "metrics": metrics,
    }


def _select_baseline(group: Group, groups: Sequence[Group]) -> Group:
    candidates = [x for x in groups if x.settings["finished"]] or groups
    same_depth = (x for x in candidates if x.settings.get("depth") == group.settings.get("depth"))
    baseline = next(same_depth, group)
    return candidates[0] if baseline is group else baseline


def _compute_mean(group: Group, metric: str) -> float | None:
    values = group.compute_seed_values(metric).values()
    return statistics.fmean(values) if values else None


def _list_obstacles(group: Group, baseline: Group, metric: str) -> list[str]:
    """Returns the reasons why `metric` cannot be compared between the groups."""
    names = [*EVALUATION_SETTINGS.split(), *LOSS_SETTINGS * (metric == "loss")]
    changed = [x for x in find_differences(group.settings, baseline.settings) if x in names]
    reasons = [f"{name} differs" for name in (["stage"] if "stage" in changed else changed)]
    if not (group.settings["finished"] and baseline.settings["finished"]):
        reasons.append("a run is unfinished")
    if any(_compute_mean(x, metric) is None for x in (group, baseline)):
        reasons.append(f"a run has no {metric}")
    return reasons


def _list_caveats(group: Group, baseline: Group) -> list[str]:
    """Returns the differences that may explain a result, other than the changed settings."""
    notes, runs = [], [*group.runs, *baseline.runs]
    flops, baseline_flops = (_compute_mean(x, "flops") for x in (group, baseline))
    if flops and baseline_flops and abs(flops / baseline_flops - 1) > FLOPS_TOLERANCE:
        notes.append(f"it used {flops / baseline_flops:.3g}x the FLOPs")
    if {"tokenizer", "max_seq_len"} & set(find_differences(group.settings, baseline.settings)):
        notes.append("the validation text was split into other sequences")
    if len({run.hardware for run in runs}) > 1:
        notes.append("seconds are not comparable, because the hardware differs")
    elif any(run.shared_device for run in runs):
        notes.append("seconds are not comparable, because runs shared the device")
    return notes


def _compare_groups(group: Group, baseline: Group, metric: str) -> dict[str, Any]:
    if reasons := _list_obstacles(group, baseline, metric):
        return {"baseline": baseline.name, "verdict": "not comparable", "notes": reasons}
    values = (x.compute_seed_values(metric) for x in (group, baseline))
    difference = compare_statistics.estimate_difference(*values)
    if difference.margin is None:
        verdict = "noise unknown: run more seeds"
    elif abs(difference.mean) <= difference.margin:
        verdict = "within noise"
    else:
        verdict = "better" if (difference.mean < 0) == (metric in LOWER_IS_BETTER) else "worse"
    return {
        "baseline": baseline.name,
        "verdict": verdict,
        "notes": _list_caveats(group, baseline),
        "difference": difference.mean,
        "standard_error": difference.standard_error,
        "margin": difference.margin,
        "paired_seeds": difference.paired_seeds,
    }


def _fit_scaling_laws(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Fits validation bits per byte against FLOPs, for each set of groups that vary only depth."""
    series: dict[str, list[tuple[float, float, str]]] = {}
    for group in groups:
        flops, value = _compute_mean(group, "flops"), _compute_mean(group, "val_bpb")
        if flops and value and group.settings["finished"]:
            key = repr(sorted((k, v) for k, v in group.settings.items() if k != "depth"))
            series.setdefault(key, []).append((flops, value, group.name))
    laws = []
    for points in series.values():
        flop_counts, values, names = zip(*sorted(points), strict=True)
        if flop_counts[-1] >= MIN_FLOPS_RANGE * flop_counts[0]:
            law = compare_statistics.fit_power_law(flop_counts, values)
            laws.append({"groups": list(names), **law._asdict()})
    return laws
