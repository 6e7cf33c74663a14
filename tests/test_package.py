import ast
import graphlib
import importlib.util
from pathlib import Path

import numpy as np
import pytest
from helpers import BACKEND, UPSTREAM_CHECKPOINT, build_tiny_lm, run_python

import keras_nanochat as kn

ROOT = Path(kn.__file__).parent
# A package may import only those that follow it.
LAYERS = """cli commands server portability run_store callbacks evaluation causal_lm exporters
trainer generation data language_model optimizer tokenizer model formats run_store.mirror
run_store.layout distribution backends config utils"""


def test_works_without_tensorflow_or_the_other_backend():
    absent = ["tensorflow", "tensorflow_text", *(["torch"] if BACKEND == "jax" else [])]
    script = f"""
import sys
import scipy.stats  # Keras imports it, and that fails if sys.modules["torch"] is None.
sys.modules.update(dict.fromkeys({absent}))
import keras_nanochat as kn
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
tokenizer = kn.NanochatTokenizer.from_preset("{UPSTREAM_CHECKPOINT}")
backbone = kn.NanochatBackbone(500, 1, 1, 32)
lm = kn.NanochatCausalLM(backbone, kn.NanochatCausalLMPreprocessor(tokenizer, 16))
first, last = lm.fit(["some text", "more text"], epochs=2, verbose=0).history["loss"]
assert last < first and lm.predict(["some"], verbose=0).shape == (1, 16, 500)
try:
    kn.from_preset("{UPSTREAM_CHECKPOINT}")
except ImportError as error:
    print(error)
"""
    assert ("`torch` extra" in run_python("-c", script).stdout) == ("torch" in absent)


@pytest.mark.one_backend
def test_jax_is_the_default_and_other_backends_raise():
    script = "import keras_nanochat, keras; print(keras.backend.backend())"
    assert run_python("-c", script, KERAS_BACKEND="").stdout.strip() == "jax"
    result = run_python("-c", script, KERAS_BACKEND="tensorflow", check=False)
    assert "KERAS_BACKEND=jax or KERAS_BACKEND=torch" in result.stderr


@pytest.mark.one_backend
def test_tensorflow_is_imported_only_by_the_program(tmp_path):
    """The mock fails as tensorflow-text does on Kaggle's TPU image."""
    (tmp_path / "tensorflow_text.py").write_text("import tensorflow; raise SystemError")
    (tmp_path / "tensorflow.py").write_text("__version__ = '2'")
    script = """
import sys
import keras_nanochat as kn
import keras
from keras.src.utils import module_utils
keras.utils.set_random_seed(0)
keras.saving.serialize_keras_object(kn.NanochatBackbone(64, 1, 1, 32))
assert "tensorflow" not in sys.modules
import tensorflow
assert module_utils.tensorflow.available
"""
    run_python("-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}){script}")


def test_predict_takes_tf_data_although_tensorflow_is_imported_later():
    lm, texts = build_tiny_lm(num_layers=1), ["a cat", "the bird"]
    dataset = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(texts).batch(2)
    np.testing.assert_array_equal(lm.predict(dataset, verbose=0), lm.predict(texts, verbose=0))


def iterate_imports(tree, package):
    """Yields the absolute name of everything that `tree` imports, at any nesting level."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_upward_imports(source, relative_path):
    """Returns the imports in `source` that violate `LAYERS`. The root package ranks with `cli`."""
    ranks = {name: index for index, name in enumerate(LAYERS.split())}

    def get_rank(parts):
        return ranks.get(".".join(parts[:2]), ranks.get("".join(parts[:1]), 0))

    rank = get_rank(relative_path.with_suffix("").parts)
    assert rank or relative_path.parts[0] == "cli"
    names = iterate_imports(ast.parse(source), ".".join([kn.__name__, *relative_path.parts[:-1]]))
    return [
        name
        for name in names
        if (parts := name.split("."))[0] == kn.__name__ and get_rank(parts[1:]) < rank
    ]


@pytest.mark.one_backend
def test_imports_follow_the_layer_order():
    for path in set(ROOT.rglob("*.py")) - set(ROOT.glob("__*__.py")):
        assert not find_upward_imports(path.read_text(), path.relative_to(ROOT)), path


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "source",
    [
        "import keras_nanochat",
        "import keras_nanochat.trainer.fit",
        "from keras_nanochat import Engine",
        "from ..trainer import fit",
        "def load():\n    from keras_nanochat import trainer",
    ],
)
def test_layer_check_detects_every_import_form(source):
    assert find_upward_imports(source, Path("model/backbone.py"))
    assert not find_upward_imports(source, Path("cli/main.py"))


@pytest.mark.one_backend
def test_model_package_has_no_import_cycle():
    """Imports under `TYPE_CHECKING` count too."""
    graph = {}
    for path in (ROOT / "model").rglob("*.py"):
        parts = path.relative_to(ROOT.parent).with_suffix("").parts
        names = set(iterate_imports(ast.parse(path.read_text()), ".".join(parts[:-1])))
        graph[".".join(parts)] = names | {name.rpartition(".")[0] for name in names}
    assert "keras_nanochat.model.decoder" in graph["keras_nanochat.model.backbone"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.one_backend
def test_lm_parameters_have_a_type_that_mypy_checks():
    """mypy skips Keras, so `keras.Model` is `Any`. A callback's hook takes any Keras model."""
    untyped = [
        f"{path.relative_to(ROOT)}: {function.name}"
        for package in ("trainer", "generation", "exporters")
        for path in (ROOT / package).rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef) and function.name != "on_fit_begin"
        for x in function.args.args
        if x.arg in ("lm", "self") and x.annotation
        if ast.unparse(x.annotation) in ("Any", "keras.Model")
    ]
    assert untyped == []


@pytest.mark.one_backend
def test_every_public_name_is_imported_with_the_package():
    assert {"Recipe", "data", "sweep"} <= set(kn.__all__) <= vars(kn).keys()


@pytest.mark.one_backend
def test_config_utils_and_argument_errors_do_not_import_keras():
    """Also checks that the CLI's process can still resolve the public names afterwards."""
    script = """
import importlib, pkgutil, sys
sys.argv = ["keras-nanochat"]
import keras_nanochat as kn
from keras_nanochat import config, utils
from keras_nanochat.cli.main import main
for package in (config, utils):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
for command in ("unknown", "plan --depth=x", "plan --unknown", "sft a --out=b --num-epochs=0"):
    try:
        main(command.split())
    except SystemExit as error:
        print(error.code)
print(sorted(sys.modules.keys() & {"keras", "keras_hub", "jax", "torch"}))
print(kn.Recipe.__name__, hasattr(kn, "unknown"))
"""
    assert run_python("-c", script).stdout.splitlines() == [*["2"] * 4, "[]", "Recipe False"]
