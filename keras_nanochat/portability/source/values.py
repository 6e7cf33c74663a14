"""Abstract values: what the analysis knows about the result of an expression."""

import ast
import enum
import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

MAX_NESTING = 3  # of containers


class Kind(enum.Flag):
    """Properties that a value has on some path. Only `CPU` must hold on all paths."""

    TENSOR = enum.auto()  # on the device
    HOST = enum.auto()  # a CPU tensor, or a value from a library such as NumPy
    CPU = enum.auto()  # a tensor that was created without a device, and stays there on a TPU host
    PYTHON = enum.auto()  # a number, a string or a shape
    NONE = enum.auto()
    MASK = enum.auto()  # boolean
    INTEGER = enum.auto()  # a tensor of indices
    SCALAR = enum.auto()  # a tensor of rank 0
    VECTOR = enum.auto()  # a tensor of rank 1
    MATRIX = enum.auto()  # a tensor of rank 2
    PACKED = enum.auto()  # a `PackedSequence`
    DYNAMIC = enum.auto()  # Its shape differs between steps.
    CACHE = enum.auto()  # part of a decoder's cache
    VARYING = enum.auto()  # a number that differs between steps
    READ = enum.auto()  # a number that was read from the device
    RANDOM = enum.auto()  # drawn on the host
    PARAMETER = enum.auto()
    MODULE = enum.auto()
    DICTIONARY = enum.auto()


NO_KIND = Kind(0)
PLACEMENT = Kind.TENSOR | Kind.HOST | Kind.CPU
VARIATION = Kind.VARYING | Kind.READ | Kind.RANDOM
KNOWN_TYPE = PLACEMENT | Kind.PYTHON | Kind.MODULE


class Instance(NamedTuple):
    """An instance of a class of the project, or of the torch class with that qualified name."""

    definition: ast.ClassDef | str


type Key = int | str | None  # None stands for any index or key.


class Value(NamedTuple):
    """The union of the values that an expression can have. The default is an unknown value.

    Attributes:
        kinds: The value's properties.
        references: The functions, classes and instances that it can be, in a reproducible order.
        items: The elements by index or key, if it is a tuple, a list or a dictionary.
    """

    kinds: Kind = NO_KIND
    references: tuple[ast.AST | Instance, ...] = ()
    items: tuple[tuple[Key, "Value"], ...] | None = None

    def has_kind(self, kinds: Kind) -> bool:
        """Returns whether the value has any of `kinds`."""
        return bool(self.kinds.value & kinds.value)

    def add_kinds(self, kinds: Kind) -> "Value":
        """Returns a copy that also has `kinds`."""
        return self._replace(kinds=self.kinds | kinds)

    def select_kinds(self, kinds: Kind) -> "Value":
        """Returns a value that has only those of its properties that are in `kinds`."""
        return Value(self.kinds & kinds)

    @property
    def is_unknown(self) -> bool:
        return self.items is None and not self.references and not self.has_kind(KNOWN_TYPE)

    @property
    def is_tensor(self) -> bool:
        """Whether the value can be a tensor on the device."""
        return self.has_kind(Kind.TENSOR)

    @property
    def is_on_device(self) -> bool:
        """Whether the value can be a tensor, and was not created on the CPU."""
        return self.is_tensor and not self.has_kind(Kind.CPU)

    @property
    def is_on_host(self) -> bool:
        """Whether the value is known not to be a tensor on the device."""
        return not (self.is_unknown or self.is_tensor)

    def list_library_classes(self) -> list[str]:
        """Returns the qualified names of the torch classes of which it can be an instance."""
        classes = (x.definition for x in self.references if isinstance(x, Instance))
        return sorted({x for x in classes if isinstance(x, str)})

    def get_item(self, key: Key = None) -> "Value":
        """Returns the element at `key`, or a row if the value is not a container."""
        row = Value(self.kinds & ~Kind.DICTIONARY, self.references)
        if self.items is None:
            return row
        items = [item for k, item in self.items if key is None or k is None or k == key]
        candidates = items if row.is_unknown else [*items, row]
        return join_values(candidates).add_kinds(row.kinds & Kind.CACHE)

    def list_leaves(self) -> list["Value"]:
        """Returns the elements of nested containers, or else the value itself."""
        if self.items is None:
            return [self]
        return [leaf for _, item in self.items for leaf in item.list_leaves()]


UNKNOWN = Value()
NONE = Value(Kind.NONE)
PYTHON = Value(Kind.PYTHON)
TENSOR = Value(Kind.TENSOR)


def merge_kinds(values: Iterable[Value]) -> Kind:
    """Returns the properties that any of `values` has."""
    return functools.reduce(operator.or_, (value.kinds for value in values), NO_KIND)


def join_values(values: Iterable[Value]) -> Value:
    """Returns the union of `values`. `None` adds nothing to another value."""
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 1 and NONE in distinct:
        distinct.remove(NONE)
    if len(distinct) <= 1:
        return distinct[0] if distinct else UNKNOWN
    kinds = merge_kinds(distinct)
    items: dict[Key, list[Value]] = {}
    for value in distinct:
        for key, item in value.items or ():
            items.setdefault(key, []).append(item)
    if not all(x.has_kind(Kind.CPU) for x in distinct):
        kinds &= ~Kind.CPU
    is_container = any(x.items is not None for x in distinct)
    return Value(
        kinds,
        tuple(dict.fromkeys(reference for x in distinct for reference in x.references)),
        tuple((key, join_values(x)) for key, x in items.items()) if is_container else None,
    )


def build_container(items: Iterable[tuple[Key, Value]], kinds: Kind = NO_KIND) -> Value:
    """Returns a tuple, a list or a dictionary with `items`."""
    return _limit_nesting(Value(kinds, items=tuple(items)), MAX_NESTING)


def build_list(element: Value) -> Value:
    """Returns a sequence of unknown length."""
    return build_container([(None, element)])


def _limit_nesting(value: Value, max_depth: int) -> Value:
    if not value.items:
        return value
    items = value.items if max_depth else ()
    return value._replace(items=tuple((k, _limit_nesting(x, max_depth - 1)) for k, x in items))
