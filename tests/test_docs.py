"""The examples of the manual and the docstrings run, and every public name is documented.

`DOCS_CHECKOUT` names another checkout, such as an earlier release, whose manual's examples are run
and parsed against this code.
"""

import inspect
import json
import os
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
from helpers import run_python

import keras_nanochat as kn
from keras_nanochat.cli.main import COMMANDS, parse_arguments

pytestmark = pytest.mark.one_backend
ROOT = Path(__file__).parents[1]
# Gives each example its own namespace and empty directory, and reports all failures.
EXAMPLE_RUNNER = """
import contextlib, json, sys, tempfile, traceback
from pathlib import Path
import keras_nanochat as kn
import keras

failures = []
for name, source in json.loads(Path(sys.argv[1]).read_text()):
    try:
        with contextlib.chdir(tempfile.mkdtemp(dir=Path.cwd())):
            exec(compile(source, name, "exec"), {"kn": kn, "__name__": "__main__"})
    except Exception:
        traceback.print_exc()
        failures.append(name)
    keras.distribution.set_distribution(None)
sys.exit(f"Failed examples: {failures}" if failures else 0)
"""


def find_pages(root):
    return [root / "README.md", *sorted(root.glob("docs/*.md")), *root.glob("presets/**/README.md")]


def find_code_blocks(text, language):
    blocks = re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)
    return [textwrap.dedent(block) for block in blocks]


def find_public_objects():
    """Returns the public classes and functions by qualified name."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (kn, kn.data, kn.portability)
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }


def iterate_docstrings():
    """Yields the name and docstring of each public object, and of its methods in this package."""
    for name, value in find_public_objects().items():
        yield name, value.__doc__ or ""
        for base in value.__mro__ if inspect.isclass(value) else ():
            if base.__module__.startswith("keras_nanochat."):
                for member in vars(base):
                    if not member.startswith("_") and inspect.isroutine(getattr(base, member)):
                        yield f"{name}.{member}", getattr(base, member).__doc__ or ""


PAGES = find_pages(ROOT)
EXAMPLE_PAGES = find_pages(Path(os.environ.get("DOCS_CHECKOUT", ROOT)))


@pytest.mark.verify
@pytest.mark.xla_optimized
@pytest.mark.parametrize(
    "page", [p for p in EXAMPLE_PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_manual_examples_run(page, corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "corpus")
    source = "\n".join(find_code_blocks(page.read_text(), "python"))
    stderr = run_python("-c", source, cwd=tmp_path).stderr
    assert "oneDNN" not in stderr and "Warning" not in stderr


@pytest.mark.verify
def test_docstring_examples_run(tmp_path):
    examples = [
        (name, source)
        for name, docstring in iterate_docstrings()
        for source in find_code_blocks(docstring, "python")
    ]
    assert len(examples) >= len(find_public_objects())
    (tmp_path / "examples.json").write_text(json.dumps(examples))
    run_python("-c", EXAMPLE_RUNNER, "examples.json", cwd=tmp_path, HF_HUB_OFFLINE="1")


def test_example_commands_parse():
    blocks = [block for page in EXAMPLE_PAGES for block in find_code_blocks(page.read_text(), "sh")]
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    commands = [shlex.split(x, comments=True) for x in lines if x.startswith("keras-nanochat ")]
    assert len(commands) > 20
    assert all(parse_arguments(name, arguments) for _, name, *arguments in commands)


def test_links_resolve():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [title.replace("`", "").replace(" ", "-").lower() for title in titles]
            assert anchor in anchors, page


def test_readme_verdicts_match_porting_guide():
    guide = (ROOT / "docs" / "lab.md").read_text()
    rows = re.findall(r"^\| (`\w+`) \|.*\| (.*) \| (.*) \|$", PAGES[0].read_text(), re.MULTILINE)
    assert len(rows) > 5
    for name, jax, xla in rows:
        assert re.search(rf"\| {name} \|[^|]*\| {jax}[^|]*\| {xla}", guide), name


def test_public_names_and_flags_are_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in kn.__all__ if f"`kn.{name}`" not in page] == []
    for module in (kn, kn.data, kn.portability):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
    for command, (settings, _) in COMMANDS.items():
        docstrings = "".join(inspect.getdoc(base) for base in settings.__mro__)
        fields = set(settings.__dataclass_fields__) - {"stage"}
        assert f"`{command}" in page and not [f for f in fields if f"  {f}: " not in docstrings]


@pytest.mark.parametrize("name", find_public_objects())
def test_public_docstring_has_example_and_args(name):
    value = find_public_objects()[name]
    docstring = value.__doc__ or ""
    _, *examples = re.split(r"^ *Examples?:$", docstring, maxsplit=1, flags=re.MULTILINE)
    assert examples and find_code_blocks(examples[0], "python")
    is_exception = inspect.isclass(value) and issubclass(value, Exception)  # has no signature
    if not is_exception and inspect.signature(value).parameters:
        assert re.search(r"^ *Args:$", docstring, re.MULTILINE)
