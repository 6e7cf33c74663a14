"""Times every feature against upstream, and prints one Markdown table for each workload.

    python benchmarks/run.py PATH_TO_NANOCHAT PATH_TO_DATA

The data directory holds pretrain/ (parquet shards), tasks/gsm8k/ and core/eval_bundle/. For each
case the variants run in turn, each in its own process. A cell has the median, half its range, and
the ratio to upstream's fastest variant: above 1, this package is faster or uses less memory.
"""

import argparse
import contextlib
import fnmatch
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Job, Measurements

WORKLOADS = "train whole_run decode scoring rl_step loader start saving growth"
OTHER_PYTHON_SUFFIX = " (other Python)"


def run_worker(workload: str, case: str, name: str, *directories: str) -> None:
    """Measures the variant `name` in this process, and writes measurements.json."""
    module, (runtime, _, variant) = importlib.import_module(workload), name.partition("-")
    job = Job(module.CASES[case], runtime, variant, *map(Path, directories))
    (job.output_directory / "measurements.json").write_text(json.dumps(module.run_workload(job)))


def measure_variant(
    options: argparse.Namespace, workload: str, case: str, name: str, models_directory: str
) -> Measurements:
    print(f"{time.strftime('%X')} {workload}, {case}: {name}", file=sys.stderr, flush=True)
    python = options.other_python if name.endswith(OTHER_PYTHON_SUFFIX) else sys.executable
    name = name.removesuffix(OTHER_PYTHON_SUFFIX)
    runtime, _, variant = name.partition("-")
    environment = {"KERAS_BACKEND": "torch" if runtime == "torch" else "jax"}
    if runtime == "upstream":
        environment["NANOCHAT_DTYPE"] = variant or "float32"
        environment["PYTHONPATH"] = str(options.upstream.resolve())
    with tempfile.TemporaryDirectory() as output_directory:
        job = workload, case, name, options.data.resolve(), output_directory, models_directory
        result = subprocess.run(
            [python, __file__, "--worker", *job],
            env=os.environ | environment,
            capture_output=True,
            errors="replace",
        )
        if result.returncode:
            sys.exit(f"{name} failed on {workload}, {case}:\n{result.stderr[-3000:]}")
        return json.loads(Path(output_directory, "measurements.json").read_text())


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}" if value > 1 else f"{value:.2g}"


def format_rows(case: str, results: dict[str, Measurements], names: list[str]) -> list[str]:
    """Returns a table row per metric. Untimed metrics use the first metric's baseline variant."""

    def get_score(name: str, metric: str) -> float:
        return statistics.median(results[name][metric]) ** (1 if metric.endswith("/s") else -1)

    metrics, lines = list(next(iter(results.values()))), []
    upstream_names = [name for name in results if name.startswith("upstream")]
    for metric in metrics:
        speed_metric = metric if metric.endswith("/s") or "seconds" in metric else metrics[0]
        baseline = max(upstream_names, key=lambda name: get_score(name, speed_metric), default=None)
        cells = {}
        for name, values in ((name, results[name][metric]) for name in results):
            cell = _format_number(median := statistics.median(values))
            if len(values) > 1:
                cell += f" ±{(max(values) - min(values)) / 2 / median:.0%}"
            if baseline and name not in upstream_names:
                cell += f" **{get_score(name, metric) / get_score(baseline, metric):.2f}x**"
            cells[name] = cell
        lines.append(f"| {case}: {metric} | {' | '.join(cells.get(n, '') for n in names)} |")
    return lines


def format_table(workload: str, cases: dict[str, dict[str, Measurements]]) -> str:
    """Returns a workload's Markdown table, with a column for each variant that ran."""
    module = importlib.import_module(workload)
    all_names = [*module.VARIANTS, *(name + OTHER_PYTHON_SUFFIX for name in module.VARIANTS)]
    names = [name for name in all_names if any(name in results for results in cases.values())]
    header = [f"| {workload} | {' | '.join(names)} |", f"|{' --- |' * (1 + len(names))}"]
    body = (row for c in module.CASES if c in cases for row in format_rows(c, cases[c], names))
    return "\n".join([*header, *body, ""])


def _matches_any(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def run_benchmarks(options: argparse.Namespace, directory: Path) -> None:
    """Measures the selected cells that `directory` lacks, and prints all of its results."""
    for workload in WORKLOADS.split():
        module, path = importlib.import_module(workload), directory / f"{workload}.json"
        cases = json.loads(path.read_text()) if path.exists() else {}
        names = list(module.VARIANTS)
        if options.other_python:
            names += [name + OTHER_PYTHON_SUFFIX for name in names if "jax" in name]
        for case in module.CASES if workload in options.workloads else ():
            for name in names if _matches_any(case, options.cases) else ():
                if name not in cases.get(case, {}) and not _matches_any(name, options.without):
                    measurements = measure_variant(options, workload, case, name, str(directory))
                    cases.setdefault(case, {})[name] = measurements
                    path.write_text(json.dumps(cases))
        if cases:
            print(format_table(workload, cases), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("upstream", type=Path, help="a checkout of karpathy/nanochat")
    parser.add_argument("data", type=Path, help="the data directory")
    all_names = WORKLOADS.split()
    parser.add_argument(
        "--workloads", nargs="+", choices=all_names, default=all_names, help="default: all"
    )
    parser.add_argument("--cases", nargs="+", default=["*"], help="patterns, such as 'd6*'")
    parser.add_argument("--without", nargs="+", default=[], help="patterns of variants to skip")
    parser.add_argument("--other-python", help="also time JAX in this interpreter's environment")
    parser.add_argument("--keep", type=Path, help="a directory of results to resume from")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory.mkdir(parents=True, exist_ok=True)
        run_benchmarks(options, directory.resolve())


if __name__ == "__main__":
    run_worker(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
