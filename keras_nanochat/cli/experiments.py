"""The `sweep` and `compare` commands."""

import json
from typing import Any

import keras_nanochat
from keras_nanochat.cli.formatting import escape_control_characters
from keras_nanochat.cli.streams import redirect_stdout_to_stderr
from keras_nanochat.commands.ablation.tables import Table, build_tables


def _align_columns(table: Table) -> str:
    rows = [[escape_control_characters(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def print_comparison(function_name: str, as_json: bool, **flags: Any) -> int:
    """Calls `sweep` or `compare` and prints its tables. Returns 1 if a run failed."""
    with redirect_stdout_to_stderr():
        result = getattr(keras_nanochat, function_name)(**flags)
    if as_json:
        print(json.dumps(result))
    else:
        tables = build_tables(result)
        if failed := result.get("failed"):
            tables["Failed runs"] = [["run", "error"], *map(list, failed.items())]
        for title, table in tables.items():
            print(f"{title}\n{_align_columns(table)}\n")
        print(f"The curves are in {result['page']}.")
    return int(result.get("ok") is False)
