"""Finds and parses Python files and notebooks, and applies the portability rules to them."""

import ast
import importlib.util
import io
import json
import os
import re
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict

from keras_nanochat.portability.experiments import registry
from keras_nanochat.portability.source import device_rules, operator_rules, sync_rules
from keras_nanochat.portability.source.analysis import Program
from keras_nanochat.portability.source.bindings import is_cuda_guarded

# A rule is a generator `check_*`. It runs on each expression that has the type of its `node`.
RULES = [
    (function, function.__annotations__["node"])
    for module in (device_rules, sync_rules, operator_rules)
    for name, function in vars(module).items()
    if name.startswith("check_")
]
# These are no problem in code that runs only on CUDA.
GUARDED_EXPERIMENTS = re.compile(
    r"cuda_(tensor|synchronize|autocast)|set_device|nccl_backend|fused_optimizer|grad_scaler"
    r"|host_operand"
)
SUFFIXES = (".py", ".ipynb")
IGNORE_COMMENT = re.compile(r"#\s*portability:\s*ignore\b")
MAGIC_PATTERN = re.compile(r"(\s*)(?:(?:[\w.]+\s*=\s*)?[%!](?!=).*|\?{1,2}[\w.]+|[\w.]+\?{1,2})\s*")
TIME_MAGIC_PATTERN = re.compile(r"^(\s*)%time(?:it)?\s+(?=[^-\s])")  # followed by Python code
PYTHON_CELL_MAGICS = ("time", "timeit", "capture", "prun", "python", "python3")


class SourceUnit(NamedTuple):
    """A file, or one cell of a notebook."""

    cell: int | None  # 1-based index among all cells, including Markdown
    tree: ast.Module
    ignored_lines: set[int]  # lines with a `# portability: ignore` comment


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
    findings, read_errors = scan_files(find_source_files(Path(path).expanduser()))
    if read_errors:
        raise ValueError("\n".join(read_errors))
    return findings


def scan_files(files: list[Path]) -> tuple[list[Finding], list[str]]:
    """Returns the findings in `files`, and an error message for each unreadable file or cell."""
    findings, read_errors, units = [], [], {}
    root = Path(os.path.commonpath([file.absolute().parent for file in files])).parent
    for file in files:
        units[file], parse_errors = read_source_units(file)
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


def _is_ignored(program: Program, node: ast.expr, experiment: str, unit: SourceUnit) -> bool:
    if GUARDED_EXPERIMENTS.fullmatch(experiment) and is_cuda_guarded(program, node):
        return True
    while isinstance(parent := program.parents[node], ast.BoolOp | ast.UnaryOp):
        node = parent  # A comment on any line of a condition applies to all its operands.
    return not unit.ignored_lines.isdisjoint(range(node.lineno, (node.end_lineno or 0) + 1))


def _collect_findings(file: Path, program: Program, unit: SourceUnit) -> list[Finding]:
    problems_by_line: dict[tuple[int, str], str] = {}  # keyed by line and experiment
    for node in (x for x in ast.walk(unit.tree) if isinstance(x, ast.expr)):
        rules = (rule for rule, node_type in RULES if isinstance(node, node_type))
        for experiment, text in (x for rule in rules for x in rule(program, node)):
            if not _is_ignored(program, node, experiment, unit):
                problems_by_line.setdefault((_get_line(node), experiment), text)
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


def find_source_files(path: Path) -> list[Path]:
    """Returns source files under `path`, skipping hidden directories and installed packages."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Pass a file, notebook or directory.")
    source_files = [path] if path.suffix in SUFFIXES and path.is_file() else []
    for directory, directories, names in os.walk(path):
        directories[:] = [x for x in directories if not _is_excluded(Path(directory, x))]
        source_files += [Path(directory, name) for name in names if name.endswith(SUFFIXES)]
    if not source_files:
        raise ValueError(f"{path} contains no .py or .ipynb file.")
    return sorted(source_files)


def _is_excluded(directory: Path) -> bool:
    has_packages = directory.name in ("site-packages", "node_modules")
    return has_packages or directory.name[0] == "." or os.path.exists(directory / "pyvenv.cfg")


def read_source_units(path: Path) -> tuple[list[SourceUnit], list[str]]:
    """Returns the parsed units of `path`, and an error message for each unreadable unit."""
    try:
        data = path.read_bytes()
        if path.suffix == ".ipynb":
            texts = list(_iterate_code_cells(data))
        else:
            texts = [(None, importlib.util.decode_source(data))]
    except (OSError, SyntaxError, UnicodeError) as error:
        return [], [f"{path} cannot be read ({error}). It must be a readable UTF-8 file."]
    except (ValueError, LookupError, TypeError, AttributeError):
        return [], [f"{path} is not a valid nbformat 4 notebook. Save it again in Jupyter."]
    units, parse_errors = [], []
    for cell, text in texts:
        try:
            units.append(_parse_unit(cell, text))
        except (SyntaxError, ValueError, RecursionError, tokenize.TokenError) as error:
            location = format_location(str(path), cell, getattr(error, "lineno", None) or 1)
            parse_errors.append(
                f"{location} is not valid Python ({getattr(error, 'msg', error)}). Correct it, or "
                "run `check` with the Python version that it targets."
            )
    return units, parse_errors


def format_location(path: str, cell: int | None, line: int) -> str:
    """Returns `file:line` or `file:cell N:line`."""
    return f"{path}:cell {cell}:{line}" if cell else f"{path}:{line}"


def _iterate_code_cells(data: bytes) -> Iterator[tuple[int | None, str]]:
    for cell_number, cell in enumerate(json.loads(data)["cells"], 1):
        text = "".join(cell["source"])
        magic = re.match(r"\s*%%(\w+)(.*)", text)
        # Notebooks create training scripts with `%%writefile NAME.py`.
        is_python = not magic or magic[1] in PYTHON_CELL_MAGICS or magic[2].rstrip().endswith(".py")
        if cell["cell_type"] == "code" and is_python:
            yield cell_number, text


def _parse_unit(cell: int | None, text: str) -> SourceUnit:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # invalid escape sequences in the parsed code
        try:
            tree = ast.parse(text)
        except SyntaxError:
            if cell is None:
                raise
            text = "\n".join(_strip_magics(text))
            tree = ast.parse(text)
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    comments = (token for token in tokens if token.type == tokenize.COMMENT)
    ignored_lines = {token.start[0] for token in comments if IGNORE_COMMENT.search(token.string)}
    return SourceUnit(cell, tree, ignored_lines)


def _strip_magics(text: str) -> Iterator[str]:
    """Yields a cell's lines with IPython syntax replaced, preserving line numbers."""
    is_continuation = False
    for line in text.split("\n"):
        line = TIME_MAGIC_PATTERN.sub(r"\1", line)
        magic = MAGIC_PATTERN.fullmatch(line)
        yield "" if is_continuation else f"{magic[1]}pass" if magic else line
        is_continuation = bool(is_continuation or magic) and line.endswith("\\")
