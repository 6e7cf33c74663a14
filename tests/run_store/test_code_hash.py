"""The code hash changes with what code computes, and with nothing else."""

import pickle
import re
import sys
import threading

import cloudpickle
import pytest

import keras_nanochat as kn
from keras_nanochat.model.extensions.subclasses import describe_origin, find_backbone_class
from keras_nanochat.utils.hashing import PYTHON_TAG, compute_code_hash
from keras_nanochat.utils.imports import import_file

pytestmark = pytest.mark.one_backend
IMPORTS = "import dataclasses, enum, functools, re, keras, numpy as np, keras_nanochat as kn\n"
# Each defines `value`, whose behavior depends on the number that replaces N.
SOURCES = {
    "constant": "def value(x): return N * x",
    "closure": "value = (lambda scale: lambda x: scale * x)(N)",
    "default": "def value(x, scale=N): return scale * x",
    "keyword_default": "def value(x, *, scale=N): return scale * x",
    "partial": "value = functools.partial(lambda x, scale: scale * x, scale=N)",
    "nested_global": "SCALE = N\ndef value(xs): return map(lambda x: SCALE * x, xs)",
    "cached": "@functools.cache\ndef get(): return N\ndef value(): return get()",
    "operator": "value = eval('lambda x: x + 1' if N == 1 else 'lambda x: x - 1')",
    "helper_class": "def activate(x): return x + N\nclass Decoder:\n    def apply(self, x):"
    " return activate(x)\nclass value:\n    decoder_cls = Decoder",
    "recursive": "def value(x): return value(x - N)",
    "set": "def value(x): return x in {'a', 'b', N}",
    "pattern": "value = re.compile('aN').match",
    "array": "value = {'a': np.arange(3000) == 1500 + N}",
    "tensor": "value = keras.ops.ones(2) * N",
    "enum": "class value(enum.Enum):\n    A = N",
    "dictionary": "class value(kn.NanochatBackbone):\n    scales = {'a': [N]}",
    "private": "class value(kn.NanochatBackbone):\n    _scale = N",
    "lambda": "class value(kn.NanochatBackbone):\n    scale = staticmethod(lambda: N)",
    "property": "class value:\n    scale = functools.cached_property(lambda self: N)",
    "base": "class Base:\n    def get(self): return N\nclass value(Base):\n    def get(self):"
    " return super().get()",
    "dataclass": "@dataclasses.dataclass\nclass Loss:\n    _scale: int\nvalue = Loss(N)",
    "method": "class Loss(kn.TokenLoss): pass\nx = Loss()\nx._scale = N\nvalue = x.compute_loss",
    "keras_loss": "class Loss(keras.Loss):\n    def call(self, x, y): return self._scale\n"
    "value = Loss()\nvalue._scale = N",
    "keras_argument": "value = keras.losses.Huber(delta=0.N)",
    "learning_rate": "def get_rate(): return 0.N\nvalue = keras.optimizers.SGD(get_rate)",
    "schedule": "value = kn.MuonAdamW(schedule=kn.Schedule(steps=N))",
    "weights": "value = keras.layers.Dense(1, kernel_initializer='ones')\nvalue.build((1,))\n"
    "value.bias.assign([N])",
}


def evaluate_source(source, number):
    namespace = {"__name__": "__main__"}
    exec(
        IMPORTS + re.sub(r"N\b", str(number), source),
        namespace,
    )
    return namespace["value"]


@pytest.mark.parametrize("name", SOURCES)
def test_hash_depends_on_values_and_not_on_locations(name):
    first, second = (compute_code_hash(evaluate_source(SOURCES[name], n)) for n in (1, 5))
    assert first != second and not first.startswith("unidentified")
    assert compute_code_hash(evaluate_source(f"# A comment\n\n{SOURCES[name]}", 1)) == first


@pytest.mark.parametrize("name", ["closure", "nested_global", "base", "private", "dataclass"])
def test_hash_is_the_same_in_a_worker_process(name):
    value = evaluate_source(SOURCES[name], 1)
    expected = compute_code_hash(value)
    assert compute_code_hash(pickle.loads(cloudpickle.dumps(value))) == expected


@pytest.mark.parametrize("body", ["import scales\ndef value():", "def value():\n    import scales"])
def test_hash_covers_the_used_members_of_a_users_module(tmp_path, monkeypatch, body):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    hashes = []
    for source in ("used, unused = 1, 1", "used, unused = 1, 2", "used, unused = 2, 2"):
        (tmp_path / "scales.py").write_text(source)
        hashes.append(compute_code_hash(evaluate_source(f"{body}\n    return scales.used", 0)))
        del sys.modules["scales"]
    assert hashes[0] == hashes[1] != hashes[2]


def test_object_without_a_readable_state_is_unidentified_unless_ignored():
    lock = threading.Lock()
    assert compute_code_hash(lambda: lock).startswith("unidentified (cannot pickle")
    assert compute_code_hash(lambda: lock, ignored=[lock]).startswith("cpython-")


@pytest.mark.parametrize("python", [PYTHON_TAG, "another"])
def test_stored_model_selects_its_own_class_among_those_of_its_name(tmp_path, monkeypatch, python):
    monkeypatch.syspath_prepend(tmp_path)
    name, classes = f"Backbone_{python[:4]}", []
    for index in range(3):
        source = f"class {name}(kn.NanochatBackbone):\n    scale = {index}"
        (path := tmp_path / f"{name}_{index}.py").write_text(IMPORTS + source)
        classes.append(getattr(import_file(path), name))
    for cls in classes:
        origin = describe_origin(cls) | {"python": python}
        assert find_backbone_class(kn.NanochatBackbone, name, origin) is cls
    origin |= dict.fromkeys(("module", "file", "code"), "of a file that is not imported")
    with pytest.raises(ValueError, match=f"{name}_2 is another one"):
        find_backbone_class(kn.NanochatBackbone, name, origin)
    assert find_backbone_class(classes[0], name, origin) is classes[0]
