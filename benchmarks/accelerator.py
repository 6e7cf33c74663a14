"""Times training and decoding on one accelerator beside upstream, and writes JSON.

    python benchmarks/accelerator.py PATH_TO_NANOCHAT --out results.json

Each contender has its own process. Those of a group compile at the same time, wait for each other,
and are then timed one at a time, so the seconds to a first result include some contention.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import accelerator_workloads


class Contender(NamedTuple):
    workload: str  # "train" or "decode"
    runtime: str  # "upstream", "jax" or "torch"
    depth: int = 12
    variant: str = ""  # "fp8" for training, "int8" for decoding

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.workload, f"d{self.depth}", self.runtime, self.variant)))


RUNTIMES, BACKENDS = ("upstream", "jax", "torch"), ("jax", "torch")
# Each group must fit in 80 GB.
GROUPS = (
    [
        *(Contender("train", runtime) for runtime in RUNTIMES),
        *(Contender("decode", runtime) for runtime in RUNTIMES),
        *(Contender("decode", backend, variant="int8") for backend in BACKENDS),
    ],
    *([Contender("train", b, 24, variant)] for b in BACKENDS for variant in ("", "fp8")),
)


def acquire_device(directory: Path, name: str) -> None:
    """Reports that compilation is complete, and waits until `measure_group` grants the device."""
    (directory / f"{name}.compiled").touch()
    while not (directory / f"{name}.granted").exists():
        time.sleep(0.1)


def run_worker(directory: str, specification: str) -> None:
    fields, is_tiny = json.loads(specification)
    contender = Contender(*fields)
    figures = accelerator_workloads.measure_contender(
        *contender, is_tiny, lambda: acquire_device(Path(directory), contender.name)
    )
    Path(directory, f"{contender.name}.json").write_text(json.dumps(figures))


def start_worker(
    contender: Contender, upstream: Path, is_tiny: bool, directory: Path
) -> subprocess.Popen:
    environment = {
        "KERAS_BACKEND": "torch" if contender.runtime == "torch" else "jax",
        "PYTHONPATH": os.pathsep.join([str(upstream.resolve()), os.environ.get("PYTHONPATH", "")]),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    arguments = "--worker", directory, json.dumps([contender, is_tiny])
    with open(directory / f"{contender.name}.log", "w") as log:
        command = sys.executable, sys.argv[0], *arguments
        return subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)


def measure_group(
    group: list[Contender], upstream: Path, is_tiny: bool, directory: Path
) -> Iterator[tuple[str, dict]]:
    """Yields each contender's name and figures, or the end of its log if it failed."""
    workers = {c.name: start_worker(c, upstream, is_tiny, directory) for c in group}
    while workers:
        # A worker keeps the device until it has exited, because its teardown uses the CPU.
        if all((directory / f"{name}.compiled").exists() for name in workers):
            (directory / f"{next(iter(workers))}.granted").touch()
        time.sleep(0.1)
        for name in [name for name, worker in workers.items() if worker.poll() is not None]:
            if workers.pop(name).returncode:
                yield name, {"error": (directory / f"{name}.log").read_text()[-3000:]}
            else:
                yield name, json.loads((directory / f"{name}.json").read_text())


def format_table(results: dict[str, dict]) -> str:
    """Returns Markdown, with each figure's ratio to upstream's, or to bfloat16 for a variant."""
    lines = ["| Contender | Figure | Value | Ratio |", "| --- | --- | --- | --- |"]
    for name, figures in sorted(results.items()):
        workload, depth, runtime, *variant = name.split("-")
        baseline = results.get(f"{workload}-{depth}-{runtime if variant else 'upstream'}", {})
        if "skipped" in figures:
            lines.append(f"| {name} | skipped | {figures['skipped']} | |")
        for figure, value in figures.items():
            if isinstance(value, float):
                ratio = f"{value / baseline[figure]:.2f}x" if baseline.get(figure) else ""
                lines.append(f"| {name} | {figure} | {value:,.{2 * (value < 100)}f} | {ratio} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("upstream", type=Path, help="a checkout of karpathy/nanochat")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns, such as 'train-d12*'")
    parser.add_argument("--tiny", action="store_true", help="2 layers of size 64, for a CPU")
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        for group in GROUPS:
            group = [c for c in group if any(fnmatch.fnmatch(c.name, p) for p in options.only)]
            for name, figures in measure_group(
                group, options.upstream, options.tiny, Path(directory)
            ):
                results[name] = figures
                options.out.write_text(json.dumps(results, indent=2))
    print(format_table(results))
    if errors := [f"{name}: {f['error']}" for name, f in results.items() if "error" in f]:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    run_worker(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
