"""Builds the user's model, and runs it eagerly and under a tracer."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from keras_nanochat.portability.tracing.divergence import ModuleRecorder
from keras_nanochat.portability.tracing.locations import Locator, locate_definition
from keras_nanochat.portability.tracing.tracer import Issue, Tracer, list_tensors

MIN_STEPS = 4  # Fewer batches are repeated.


class ContractError(ValueError):
    """The user's function returned something other than a module and a list of batches."""


def _set_seeds() -> None:
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(0)


def _compute_loss(result: object) -> torch.Tensor | None:
    """Weights the outputs unevenly. Their plain sum is constant after a softmax or a norm."""
    terms = [
        (x.flatten().float() * torch.arange(x.numel(), device=x.device).float().cos()).sum()
        for x in list_tensors(result)
        if x.requires_grad and x.is_floating_point()
    ]
    return sum(terms[1:], terms[0]) if terms else None


def _call_model(model: torch.nn.Module, batch: Any, copy_tensor: Callable) -> Callable[[], object]:
    """Copies `batch`, and returns a function that calls `model` on the copy."""
    batch = pytree.tree_map_only(torch.Tensor, copy_tensor, batch)
    if isinstance(batch, dict):
        return lambda: model(**batch)
    return lambda: model(*batch) if isinstance(batch, tuple | list) else model(batch)


class PortRun:
    """Runs the model that `function` builds. Each pass has a new instance, since it may keep state.

    Attributes:
        locator: Attributes events to the user's lines.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self.function = function
        self.locator = Locator(locate_definition(function))
        self._assignments = WeakIdKeyDictionary()  # the lines that assign each weight to a module

    def load_model(self) -> None:
        """Calls the user's function for the batches, the initial weights and any tied weights."""

        def record_registration(module: object, name: str, weight: torch.Tensor) -> None:
            self._assignments.setdefault(weight, []).append(self.locator.locate_caller())

        hooks = torch.nn.modules.module
        with hooks.register_module_parameter_registration_hook(record_registration):
            self.reference, self.batches = self._call_function()
        self.locator.add_model(self.reference)
        step_count = max(MIN_STEPS, len(self.batches))
        self.step_batches = [self.batches[i % len(self.batches)] for i in range(step_count)]

    def _call_function(self) -> tuple[torch.nn.Module, list]:
        _set_seeds()
        match self.function():
            case (torch.nn.Module() as model, list(batches)) if batches:
                if all(isinstance(x, torch.Tensor | tuple | list | dict) for x in batches):
                    return model, batches
                found = "a batch that is not a tensor, a tuple or a dictionary"
            case (*parts,):
                found = f"({', '.join(type(part).__name__ for part in parts)})"
            case other:
                found = f"a {type(other).__name__}"
        raise ContractError(
            f"the function returned {found}. Return `(module, [batch, ...])`, with at least one "
            "batch. Each is a tensor, a tuple of arguments or a dictionary of keyword arguments."
        )

    def _build_model(self) -> torch.nn.Module:
        model = self._call_function()[0]
        model.load_state_dict(self.reference.state_dict())
        _set_seeds()
        return model

    def run_eagerly(self) -> tuple[dict, ModuleRecorder]:
        """Runs every step, so that the model's own errors show. Returns the reference record."""
        model = self._build_model()
        for batch in self.step_batches:
            if (loss := _compute_loss(_call_model(model, batch, torch.clone)())) is not None:
                loss.backward(retain_graph=True)
        return self.record_eagerly(self._build_model())

    def record_with_rounded_weights(self) -> dict:
        """Returns eager torch's record for weights that are rounded to bfloat16."""
        model = self._build_model()
        for weight in (x for x in model.parameters() if x.is_floating_point()):
            weight.data = weight.data.bfloat16().to(weight.dtype)
        return self.record_eagerly(model)[0]

    def record_eagerly(self, model: torch.nn.Module) -> tuple[dict, ModuleRecorder]:
        """Returns the record of the first batch on the CPU, and its recorder."""
        recorder = ModuleRecorder(model, self.locator)
        call = _call_model(model, self.batches[0], torch.clone)
        with recorder.record_forward():
            loss = _compute_loss(call())
        if loss is not None:
            loss.backward()
        return recorder.build_record(), recorder

    def _build_device_model(self, tracer: Tracer) -> torch.nn.Module:
        """Ties the weights again after the move, so that one fault does not hide the others."""
        tracer.transfer_model(model := self._build_model())
        for first_path, *other_paths in self._list_tied_paths():
            for owner, _, name in (path.rpartition(".") for path in other_paths):
                setattr(model.get_submodule(owner), name, model.get_parameter(first_path))
        return model

    def _list_tied_paths(self) -> list[list[str]]:
        """Returns the paths of each weight that several modules share."""
        paths: dict[int, list[str]] = {}
        for prefix, module in self.reference.named_modules():
            for path, weight in module.named_parameters(prefix, recurse=False):
                paths.setdefault(id(weight), []).append(path)
        return [group for group in paths.values() if len(group) > 1]

    def find_tied_weights(self) -> list[Issue]:
        """Returns an issue at each assignment that ties two weights."""
        issues = []
        for paths in self._list_tied_paths():
            locations = self._assignments.get(self.reference.get_parameter(paths[0]), [])
            location = locations[1] if len(locations) > 1 else self.locator.default
            names = " and ".join(f"`{path}`" for path in paths)
            problem = f"a move to XLA unties {names}, which then train apart"
            issues.append(Issue(location, "divergence", "tied_weights", problem))
        return issues

    def _run_step(self, tracer: Tracer, model: torch.nn.Module, batch: object, *modes: Any) -> None:
        model.zero_grad()
        call = _call_model(model, batch, tracer.transfer_tensor)
        tracer.begin_step(batch)
        with contextlib.ExitStack() as stack:
            for mode in (tracer, *modes, self.locator.monitor_lines(tracer.record_line)):
                stack.enter_context(mode)
            result = call()
        tracer.finish_step(_compute_loss(result))

    def trace_steps(self, tracer: Tracer) -> None:
        """Runs every step on the device."""
        model = self._build_device_model(tracer)
        for batch in self.step_batches:
            self._run_step(tracer, model, batch)

    def record_on_device(self, tracer: Tracer) -> dict:
        """Returns the device's record of the first batch."""
        recorder = ModuleRecorder(model := self._build_device_model(tracer), self.locator)
        self._run_step(tracer, model, self.batches[0], recorder.record_forward())
        return recorder.build_record()
