"""Builds the user's model, runs it eagerly and under a tracer, and records each submodule."""

import collections
import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from keras_nanochat.portability.comparison import errors
from keras_nanochat.portability.tracing.tracer import (
    OWN_TENSORS,
    Issue,
    Location,
    Locator,
    Tracer,
    list_tensors,
    locate_definition,
)

RANDOM_FUNCTIONS = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial
    poisson gumbel_softmax""".split()  # noqa: SIM905
)
IN_PLACE_RANDOM_FUNCTIONS = ("normal_", "uniform_", "bernoulli_", "exponential_", "random_")
# These run in evaluation mode, which also holds when activation checkpointing repeats them.
DROPOUT_MODULES = (torch.nn.Dropout, torch.nn.MultiheadAttention, torch.nn.RNNBase)
MIN_STEPS = 4  # Fewer batches are repeated.


class _SharedRandomness(TorchFunctionMode):
    """Disables dropout, and draws other random numbers on the CPU. XLA's generator differs."""

    def __torch_function__(
        self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            kwargs.pop("dropout_p", None)
            return function(*(0.0 if i == 4 else x for i, x in enumerate(args)), **kwargs)
        if name not in RANDOM_FUNCTIONS and name not in IN_PLACE_RANDOM_FUNCTIONS:
            return function(*args, **kwargs)
        device = kwargs.pop("device", None) or next((x.device for x in list_tensors(args)), "cpu")
        host_args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        result = function(*host_args, **kwargs).to(device)
        return args[0].copy_(result) if name in IN_PLACE_RANDOM_FUNCTIONS else result


class ModuleRecorder:
    """Collects the values of one forward and backward pass of `model`.

    Attributes:
        sources: The submodule of each recorded value, and its location.
    """

    def __init__(self, model: torch.nn.Module, locator: Locator) -> None:
        self.model, self.locator = model, locator
        self.sources: dict[str, tuple[str, Location]] = {}
        self._outputs: dict[str, torch.Tensor] = {}
        self._locations: dict[str, Location] = {}  # by submodule, in execution order
        self._call_counts: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def record_forward(self) -> Iterator[None]:
        """Records the outputs of the submodules that run in the context."""
        with contextlib.ExitStack() as stack:
            for name, module in self.model.named_modules():
                if isinstance(module, DROPOUT_MODULES):
                    module.eval()
                if not isinstance(module, torch.jit.ScriptModule):  # TorchScript has no hooks.
                    hook = functools.partial(self._record_output, name)
                    stack.enter_context(module.register_forward_hook(hook))
            stack.enter_context(_SharedRandomness())
            yield

    def _record_output(
        self, name: str, module: torch.nn.Module, inputs: object, result: object
    ) -> None:
        self._call_counts[name] += 1
        count, location = self._call_counts[name], self.locator.locate_module(module)
        self._locations.setdefault(name, location)
        for index, tensor in enumerate(list_tensors(result)):
            if tensor.is_floating_point():
                key = f"{name} (call {count}, output {index})"
                self._outputs[key], self.sources[key] = tensor.detach().clone(), (name, location)

    def build_record(self) -> dict[str, Any]:
        """Returns the record that `errors.compare_records` takes."""
        gradients, ranks = {}, {name: -index for index, name in enumerate(self._locations)}
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        owners = {name: self._find_owner(name) for name in weights}
        for name in sorted(weights, key=lambda name: ranks.get(owners[name], 0)):  # backward order
            weight, owner = weights[name], owners[name]
            if weight.requires_grad and weight.is_floating_point():
                gradients[name] = torch.zeros(weight.shape) if weight.grad is None else weight.grad
                self.sources[name] = owner, self._locations.get(owner, self.locator.default)
        record: dict[str, Any] = {"outputs": {}, "gradients": {}, "steps": []}
        for kind, tensors in (("outputs", self._outputs), ("gradients", gradients)):
            for name, tensor in tensors.items():
                record[kind][name] = errors.compute_sketch(tensor.cpu().to_dense().float().numpy())
        return record

    def _find_owner(self, path: str) -> str:
        """Returns the innermost submodule that ran and contains the weight at `path`."""
        while path and (path := path.rpartition(".")[0]) not in self._locations:
            pass
        return path


def _set_seeds() -> None:
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(0)


def _compute_loss(result: object) -> torch.Tensor | None:
    """Returns a weighted sum of the outputs. A plain sum is constant after a softmax or a norm."""
    terms = [
        (x.flatten().float() * torch.arange(x.numel(), device=x.device).float().cos()).sum()
        for x in list_tensors(result)
        if x.requires_grad and x.is_floating_point()
    ]
    return sum(terms[1:], terms[0]) if terms else None


def call_module(module: torch.nn.Module, batch: Any) -> Any:
    """Calls `module` with a tensor, a tuple of arguments or a dictionary of keyword arguments."""
    if isinstance(batch, dict):
        return module(**batch)
    return module(*batch) if isinstance(batch, tuple | list) else module(batch)


def _run_eager_step(model: torch.nn.Module, batch: object) -> None:
    result = call_module(model, pytree.tree_map_only(torch.Tensor, torch.clone, batch))
    if (loss := _compute_loss(result)) is not None:
        loss.backward(retain_graph=True)


def call_user_function(function: Callable[[], object]) -> tuple[torch.nn.Module, list]:
    """Returns the module and the batches that `function` builds from fixed seeds."""
    _set_seeds()
    match result := function():
        case (torch.nn.Module() as model, list(batches)) if batches:
            if all(isinstance(x, torch.Tensor | tuple | list | dict) for x in batches):
                return model, batches
    found = ", ".join(type(x).__name__ for x in (result if isinstance(result, tuple) else [result]))
    raise ValueError(
        f"the function returned ({found}). Return `(module, [batch, ...])`, with at least one "
        "batch. Each is a tensor, a tuple of arguments or a dictionary of keyword arguments."
    )


class PortRun:
    """Runs the model that `function` builds. Each pass has a new instance, as it may keep state."""

    def __init__(self, function: Callable[[], object], locator: Locator) -> None:
        """Calls `function` for the batches, the initial weights and any tied weights."""
        self.function, self.locator = function, locator
        locator.default = locate_definition(function)
        self._assignments = WeakIdKeyDictionary()  # the lines that assign each weight to a module

        def record_registration(module: object, name: str, weight: torch.Tensor) -> None:
            self._assignments.setdefault(weight, []).append(self.locator.locate_caller())

        hooks = torch.nn.modules.module
        with hooks.register_module_parameter_registration_hook(record_registration):
            self.reference, self.batches = call_user_function(self.function)
        self.locator.add_model(self.reference)
        step_count = max(MIN_STEPS, len(self.batches))
        self.step_batches = [self.batches[i % len(self.batches)] for i in range(step_count)]

    def _build_model(self) -> torch.nn.Module:
        model = call_user_function(self.function)[0]
        model.load_state_dict(self.reference.state_dict())
        _set_seeds()
        return model

    def run_eagerly(self) -> None:
        """Runs every step on the CPU, which raises the errors that do not depend on the device."""
        model = self._build_model()
        for batch in self.step_batches:
            _run_eager_step(model, batch)

    def record_eagerly(self, round_weights: bool = False) -> tuple[dict, ModuleRecorder]:
        """Returns the first batch's record on the CPU. `round_weights` rounds to bfloat16."""
        model = self._build_model()
        for weight in (x for x in model.parameters() if round_weights and x.is_floating_point()):
            weight.data = weight.data.bfloat16().to(weight.dtype)
        recorder = ModuleRecorder(model, self.locator)
        with recorder.record_forward():
            _run_eager_step(model, self.batches[0])
        return recorder.build_record(), recorder

    def find_tied_weights(self) -> list[Issue]:
        """Returns an issue at each assignment that ties two weights."""
        paths_by_weight, issues = collections.defaultdict(list), []
        for prefix, module in self.reference.named_modules():
            for path, weight in module.named_parameters(prefix, **OWN_TENSORS):
                paths_by_weight[weight].append(path)
        for weight, paths in paths_by_weight.items():
            if len(paths) == 1:
                continue
            locations = self._assignments.get(weight, [])
            location = locations[1] if len(locations) > 1 else self.locator.default
            names = " and ".join(f"`{path}`" for path in paths)
            problem = f"a move to XLA unties {names}, which then train apart"
            issues.append(Issue(location, "divergence", "tied_weights", problem))
        return issues

    def _run_step(self, tracer: Tracer, model: torch.nn.Module, batch: object, *modes: Any) -> None:
        model.zero_grad()
        batch = pytree.tree_map_only(torch.Tensor, tracer.transfer_tensor, batch)
        tracer.begin_step(batch)
        with contextlib.ExitStack() as stack:
            for mode in (tracer, *modes, self.locator.monitor_lines(tracer.record_line)):
                stack.enter_context(mode)
            result = call_module(model, batch)
        tracer.finish_step(_compute_loss(result))

    def trace_steps(self, tracer: Tracer) -> None:
        """Runs every step on the device."""
        model = tracer.transfer_model(self._build_model())
        for batch in self.step_batches:
            self._run_step(tracer, model, batch)

    def record_on_device(self, tracer: Tracer) -> dict:
        """Returns the device's record of the first batch."""
        recorder = ModuleRecorder(model := tracer.transfer_model(self._build_model()), self.locator)
        self._run_step(tracer, model, self.batches[0], recorder.record_forward())
        return recorder.build_record()
