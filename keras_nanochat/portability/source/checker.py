"""Applies the portability rules to source files."""

import ast
import os
from pathlib import Path
from typing import TypedDict

from keras_nanochat.portability.experiments import registry
from keras_nanochat.portability.source import (
    branch_rules,
    device_rules,
    operator_rules,
    parsing,
    read_rules,
    shape_rules,
)
from keras_nanochat.portability.source.analysis import Program

RULES = (
    *device_rules.RULES,
    *read_rules.RULES,
    *branch_rules.RULES,
    *shape_rules.RULES,
    *operator_rules.RULES,
)


class Finding(TypedDict):
    """A rule violation, with its location and its fix."""

    path: str
    cell: int | None
    line: int
    problem: str
    fix: str
    experiment: str


def check(path: str | os.PathLike) -> list[Finding]:
    """Statically finds PyTorch code that fails or recompiles under XLA.

    The code is parsed and never executed. A `# portability: ignore` comment suppresses a finding.

    Args:
        path: str or path. A Python file, a notebook, or a directory to search recursively.

    Returns:
        A list of findings. Each is a dict with the keys `path`, `cell` (None outside notebooks),
        `line`, `problem`, `fix` and `experiment`.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If `path` contains no source file, or a file cannot be read or parsed.

    Example:
    ```python
    from pathlib import Path

    Path("train.py").write_text("import torch; x = torch.ones(3).cuda()")
    for finding in kn.portability.check("train.py"):
        print(finding["line"], finding["problem"], finding["fix"])
    ```
    """
    findings, read_errors = scan_files(parsing.find_source_files(Path(path).expanduser()))
    if read_errors:
        raise ValueError("\n".join(read_errors))
    return findings


def scan_files(files: list[Path]) -> tuple[list[Finding], list[str]]:
    """Returns the findings in `files`, and an error message for each unreadable file or cell."""
    findings, read_errors, units = [], [], {}
    root = Path(os.path.commonpath([file.absolute().parent for file in files])).parent
    for file in files:
        units[file], parse_errors = parsing.read_source_units(file)
        read_errors += parse_errors
    paths = {file: file.absolute().relative_to(root) for file in files}
    program = Program({paths[file]: [unit.tree for unit in units[file]] for file in files})
    for file in files:
        is_complete = paths[file] not in program.incomplete_paths
        try:
            findings += [x for unit in units[file] for x in _collect_findings(file, program, unit)]
        except RecursionError:
            is_complete = False
        if not is_complete:
            read_errors.append(f"{file} has an expression that is nested too deeply. Split it.")
    return findings, read_errors


def _get_line(node: ast.expr) -> int:
    """Returns the line that a traceback names: for a chain of methods, that of the last one."""
    callee = getattr(node, "func", None)
    return (isinstance(callee, ast.Attribute) and callee.end_lineno) or node.lineno


def _is_ignored(program: Program, node: ast.expr, unit: parsing.SourceUnit) -> bool:
    while isinstance(parent := program.parents[node], ast.BoolOp | ast.UnaryOp):
        node = parent  # A comment on any line of a condition applies to all its operands.
    return not unit.ignored_lines.isdisjoint(range(node.lineno, (node.end_lineno or 0) + 1))


def _collect_findings(file: Path, program: Program, unit: parsing.SourceUnit) -> list[Finding]:
    problems_by_line: dict[tuple[int, str], str] = {}  # keyed by line and experiment
    for node in ast.walk(unit.tree):
        if not isinstance(node, ast.expr):
            continue
        for problem in filter(None, (rule(program, node) for rule in RULES)):
            if not _is_ignored(program, node, unit):
                problems_by_line.setdefault((_get_line(node), problem.experiment), problem.text)
    return [
        {
            "path": str(file),
            "cell": unit.cell,
            "line": line,
            "problem": text,
            "fix": registry.find_experiment(experiment).notes["portable"],
            "experiment": experiment,
        }
        for (line, experiment), text in sorted(problems_by_line.items())
    ]
