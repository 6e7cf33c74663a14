"""Records each step's torch calls and what would stall or fail on XLA, at the user's lines."""

import abc
import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from keras_nanochat.portability.operators import DYNAMIC_SHAPE_FUNCTIONS

LIBRARY_DIRECTORIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2])
MONITORING_TOOL_ID = 4  # not one of those that debuggers, profilers and coverage reserve
ENTRY_POINT = str(Path(__file__).with_name("worker.py")), "run_port"
# XLA compiles the integer arguments of these into the graph. Arithmetic takes scalars as inputs.
STATIC_ARGUMENT_FUNCTIONS = frozenset(
    ("__getitem__", "__setitem__", "narrow", "select", "arange", "roll", "triu", "tril", "pad")
)
INDEXING_FUNCTIONS = ("__getitem__", "__setitem__", "index_put", "index_put_")
BRANCH_FUNCTIONS = ("__bool__", "__contains__", "equal", "allclose", "is_nonzero")
OWN_TENSORS = {"recurse": False, "remove_duplicate": False}  # of a module, under every name
type Shape = tuple[int, ...]


class Location(NamedTuple):
    """A line of a source file."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


def locate_definition(function: Callable) -> Location:
    """Returns the first line of `function`, or of what it wraps."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else Location("<unknown>", 1)


@functools.cache
def _is_library_file(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    is_built_in = path.startswith("<frozen")
    return is_installed or is_built_in or any(map(Path(path).is_relative_to, LIBRARY_DIRECTORIES))


class Locator:
    """Finds the innermost frame in the user's files, or in a package that defines their modules.

    Attributes:
        default: The location of an event with no such frame.
    """

    def __init__(self, default: Location) -> None:
        self.default = default
        self._model_paths: set[str] = set()

    def add_model(self, model: torch.nn.Module) -> None:
        """Counts the packages that define the submodules as the user's, even if installed."""
        for module in model.modules():
            package = (getattr(module.forward, "__module__", None) or "torch").partition(".")[0]
            if package != "torch":
                directories = getattr(sys.modules.get(package), "__path__", ())
                paths = {os.path.join(directory, "") for directory in directories}
                self._model_paths |= {locate_definition(module.forward).path, *paths}

    def locate_module(self, module: torch.nn.Module) -> Location:
        """Returns the user's `forward` of `module`, or else the line that is calling it."""
        location = locate_definition(module.forward)
        return location if location.path in self._model_paths else self.locate_caller()

    def locate_caller(self) -> Location:
        """Returns the line that is executing."""
        return self._select_frame(traceback.walk_stack(sys._getframe()))

    def locate_error(self, error: BaseException) -> Location:
        """Returns the line that raised `error`."""
        return self._select_frame(reversed(list(traceback.walk_tb(error.__traceback__))))

    @contextlib.contextmanager
    def monitor_lines(self, callback: Callable[[Location], None]) -> Iterator[None]:
        """Passes each line of the user's code that the block executes to `callback`."""
        monitoring = sys.monitoring

        def handle_line(code: CodeType, line: int) -> object:
            if not self._is_user_file(code.co_filename):
                return monitoring.DISABLE
            callback(Location(code.co_filename, line))
            return None

        monitoring.use_tool_id(MONITORING_TOOL_ID, "keras-nanochat port")
        monitoring.register_callback(MONITORING_TOOL_ID, monitoring.events.LINE, handle_line)
        monitoring.set_events(MONITORING_TOOL_ID, monitoring.events.LINE)
        try:
            yield
        finally:
            monitoring.set_events(MONITORING_TOOL_ID, monitoring.events.NO_EVENTS)
            monitoring.free_tool_id(MONITORING_TOOL_ID)

    def _is_user_file(self, path: str) -> bool:
        return path.startswith(tuple(self._model_paths)) or not _is_library_file(path)

    def _select_frame(self, frames: Iterable[tuple[FrameType, int]]) -> Location:
        for frame, line in frames:
            path = frame.f_code.co_filename
            if (path, frame.f_code.co_name) == ENTRY_POINT:
                break
            if self._is_user_file(path):
                return Location(path, line)
        return self.default


class Issue(NamedTuple):
    """One problem, and the lab experiment that shows it."""

    location: Location
    kind: str
    experiment: str
    problem: str
    fix: str | None = None  # if the experiment's is too specific


class Call(NamedTuple):
    """One torch call on the device, with everything about it that XLA compiles into a graph."""

    location: Location
    name: str
    state_shapes: tuple[Shape, ...]  # of inputs that precede the step, such as weights and caches
    input_shapes: tuple[Shape, ...]  # of inputs that the step computed
    static_arguments: tuple[int, ...]
    output_shapes: tuple[Shape, ...]


class Cost(NamedTuple):
    """What a call costs beyond its computation."""

    reads_host: bool = False
    fallback_operators: Sequence[str] = ()


@dataclasses.dataclass
class Step:
    """The record of one forward and backward pass."""

    batch_shapes: tuple[Shape, ...]
    calls: list[Call] = dataclasses.field(default_factory=list)
    # The user's lines that ran since the previous call, by the index of the next call.
    lines: dict[int, list[Location]] = dataclasses.field(default_factory=dict)
    issues: list[Issue] = dataclasses.field(default_factory=list)
    compilations: int = 0
    host_reads: int = 0


def list_tensors(tree: object) -> list[torch.Tensor]:
    """Returns the tensors in nested tuples, lists, dictionaries and dataclasses."""
    tensors = []
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            tensors += list_tensors([getattr(leaf, f.name) for f in dataclasses.fields(leaf)])
    return tensors


def list_shapes(tensors: Sequence[torch.Tensor]) -> tuple[Shape, ...]:
    """Returns the shape of each tensor."""
    return tuple(tuple(tensor.shape) for tensor in tensors)


class Tracer(TorchFunctionMode, abc.ABC):
    """Sees every torch call that the user's code makes. A subclass provides the device.

    Attributes:
        steps: The records so far. Calls are added to the last one.
        rounds_matmuls: Whether float32 matmuls have a TPU's default precision.
        runtime_info: The device's `name`, `platform`, package `versions` and `description`.
    """

    rounds_matmuls: bool
    runtime_info: dict[str, Any]

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self.locator = locator
        self.steps: list[Step] = []
        self._computed_tensors = WeakIdKeyDictionary()  # each one's line, and host reads so far

    @abc.abstractmethod
    def is_on_device(self, tensor: torch.Tensor) -> bool:
        """Returns whether `tensor` is on the device, rather than on the host."""

    @abc.abstractmethod
    def transfer_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy of `tensor` on the device."""

    @abc.abstractmethod
    def run_call(self, function: Callable, args: tuple, kwargs: dict) -> tuple[Any, Cost]:
        """Returns the result of a torch call, and its cost."""

    @abc.abstractmethod
    def finish_step(self, loss: torch.Tensor | None) -> None:
        """Runs the backward pass if there is a loss, and counts the step's compilations."""

    def transfer_model(self, model: torch.nn.Module) -> torch.nn.Module:
        """Moves `model` to the device. Weights stay tied, since untying would hide other faults."""

        @functools.cache
        def transfer_weight(weight: torch.Tensor) -> torch.Tensor:
            return torch.nn.Parameter(self.transfer_tensor(weight.detach()), weight.requires_grad)

        for module in model.modules():
            for name, weight in list(module.named_parameters(**OWN_TENSORS)):
                setattr(module, name, transfer_weight(weight))
            for name, buffer in list(module.named_buffers(**OWN_TENSORS)):
                setattr(module, name, self.transfer_tensor(buffer))
        return model

    def begin_step(self, batch: object) -> None:
        """Starts the record of a step on `batch`."""
        self.steps.append(Step(list_shapes(list_tensors(batch))))
        self._computed_tensors.clear()

    def record_line(self, location: Location) -> None:
        """Adds a line of the user's code to the current step."""
        step = self.steps[-1]
        step.lines.setdefault(len(step.calls), []).append(location)

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        inputs = [x for x in list_tensors((args, kwargs)) if self.is_on_device(x)]
        is_computed = [x in self._computed_tensors for x in inputs]
        shapes = list(zip(list_shapes(inputs), is_computed, strict=True))
        result, cost = self.run_call(function, args, kwargs)
        if any(cost):
            is_dynamic = _has_dynamic_shape(name, args)
            self.record_cost(self.locator.locate_caller(), name, cost, is_dynamic)
        outputs = list_tensors(args[0] if name == "__setitem__" else result)
        if outputs := [x for x in outputs if self.is_on_device(x)]:
            location, step = self.locator.locate_caller(), self.steps[-1]
            origins = filter(None, map(self._computed_tensors.get, inputs if name == "cat" else ()))
            # A host read ends the graph, so a line that extends its own result recompiles after it.
            if any(origin == location and reads < step.host_reads for origin, reads in origins):
                problem = "a tensor grows between host reads, and each size recompiles"
                step.issues.append(Issue(location, "recompilation", "growing_cache", problem))
            self._computed_tensors.update((x, (location, step.host_reads)) for x in outputs)
            index_arguments = args[:2] if name == "__setitem__" else args
            call = Call(
                location,
                name,
                tuple(shape for shape, computed in shapes if not computed),
                tuple(shape for shape, computed in shapes if computed),
                _list_integers(index_arguments) if name in STATIC_ARGUMENT_FUNCTIONS else (),
                list_shapes(outputs),
            )
            step.calls.append(call)
        return result

    def record_cost(self, location: Location, name: str, cost: Cost, is_dynamic: bool) -> None:
        """Adds the issue for a call of the function `name` that reads from the device."""
        if is_dynamic:
            cause = "a boolean mask" if name in INDEXING_FUNCTIONS else f"`{name}`"
            problem = f"{cause} has a data-dependent shape, which syncs and recompiles"
            issue = Issue(location, "recompilation", "boolean_mask", problem)
        elif name in BRANCH_FUNCTIONS:
            problem = "a branch on a tensor forces a device sync"
            issue = Issue(location, "host_sync", "data_branch", problem)
        elif cost.fallback_operators:
            operators = ", ".join(f"`{operator}`" for operator in cost.fallback_operators)
            problem = f"XLA has no lowering for {operators}, which falls back to the CPU"
            issue = Issue(location, "cpu_fallback", "cpu_fallback", problem)
        else:
            cause = "a tensor as an index" if name in INDEXING_FUNCTIONS else f"`{name.strip('_')}`"
            issue = Issue(location, "host_sync", "item_in_loop", f"{cause} forces a device sync")
        self.steps[-1].host_reads += 1
        self.steps[-1].issues.append(issue)

    def record_host_operand(self, name: str) -> None:
        """Adds the issue for a call that mixes host tensors with device tensors."""
        problem = f"`{name.strip('_')}` fails, because one operand is on the CPU and another on XLA"
        location = self.locator.locate_caller()
        self.steps[-1].issues.append(Issue(location, "unsupported", "host_operand", problem))


def _has_dynamic_shape(name: str, args: tuple) -> bool:
    if name in INDEXING_FUNCTIONS:
        return any(x.dtype in (torch.bool, torch.uint8) for x in list_tensors(args[1]))
    return name in (*DYNAMIC_SHAPE_FUNCTIONS, "where", "repeat_interleave", "one_hot")


def _list_integers(tree: object) -> tuple[int, ...]:
    leaves = pytree.tree_leaves(tree)
    values = (v for x in leaves for v in ((x.start, x.stop) if isinstance(x, slice) else (x,)))
    return tuple(value for value in values if isinstance(value, int))
