"""Determines which code runs at every step of training or inference."""

import ast
import collections
import functools
import re
from collections.abc import Iterable

from keras_nanochat.portability.source import priors
from keras_nanochat.portability.source.bindings import (
    FUNCTION_NODES,
    FunctionNode,
    Scope,
    get_dotted_name,
)
from keras_nanochat.portability.source.interpreter import Interpreter
from keras_nanochat.portability.source.values import Kind

STEP_NAMES = ("forward", "training_step", "train_step")
INFERENCE_NAME = re.compile(
    r"(\w*_)?(generate|decode|encode|predict|infer|sample|translate|search)\w*"
)
TORCHSCRIPT_COMPILERS = ("torch.jit.script", "torch.jit.script_method")
COMPILERS = ("torch.compile", "torch_xla.compile", *TORCHSCRIPT_COMPILERS)
# Matches callee names that indicate a forward pass, a backward pass or an optimizer step.
STEP_CALL = re.compile(r"self|(.*\.)?(backward|forward|train\w*_step|(opt\w*|scaler)\.step)")
# Functions that run once, or on the host, unless a step calls them.
SETUP_FUNCTION = re.compile(
    r"__(?!call)\w+__|main|(.*_)?(test|init\w*|reset|setup|load|save|build|create|make|prepare|plot"
    r"|draw|print|log(?!_prob|_lik)|collate|preprocess|convert|export|prune|demo|show|vis|visual\w+"
    r"|info|summary|profile|pretrained)(_.*)?"
)
WARNING_CALL = re.compile(r"print|.*\.(warn|warning|error)")
DATASET_LOOP = re.compile(r"loader|epoch|dataset|_iter\b|\bbatch\b.* in ", re.IGNORECASE)
# Identifiers in a condition whose branch runs rarely, and in one whose negation does.
RARE_CONDITION = re.compile(
    r"(?i)(^|_)(debug|verbose|vis|visuali[sz]e|plot|show|interval|every|best|isnan|isinf|tracing"
    r"|onnx)(_|$)"
)
USUAL_CONDITION = re.compile(r"(?i)(^|_)(init|inited|initted|initialized|isfinite)(_|$)")
# Further identifiers that make a condition rare, but only in a training loop.
RARE_LOOP_CONDITION = re.compile(
    r"(?i)(^|_)(log|logging|save|eval|print|time|step|steps|iter|epoch|i|it|idx|last)(_|$)"
)


class Steps:
    """The functions and loops that run at every step, by the project's call graph."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter, self._definitions = interpreter, interpreter.definitions
        self._bindings = bindings = interpreter.bindings
        self._calls: dict[Scope, list[ast.Call]] = {
            scope: [x for x in nodes if isinstance(x, ast.Call)]
            for scope, nodes in bindings.scope_nodes.items()
        }
        self._compilers: dict[ast.AST, set[str]] = collections.defaultdict(set)
        self._call_sites: dict[FunctionNode, list[ast.Call]] = collections.defaultdict(list)
        for scope, calls in self._calls.items():
            for call in calls:
                self._index_call(scope, call)
        self._is_rare_condition = functools.cache(self._matches_condition)
        functions = self._definitions.functions
        self._forwards = self._find_reachable(
            f for f in functions if f.name in STEP_NAMES or self.find_compilers(f)
        )
        self._step_loops: set[ast.AST] = set()
        batch_functions = self._find_batch_functions()
        calls = [call for group in self._calls.values() for call in group]
        self._steps = self._forwards | self._find_reachable(
            [f for call in calls if self._is_in_step_loop(call) for f in self._get_callees(call)]
            + [f for f in batch_functions if not self._is_called_occasionally(f)]
            + list(filter(self._is_model_method, functions))
        )
        self._helpers = self._find_reachable(filter(self._is_public_helper, functions))

    def _index_call(self, scope: Scope, call: ast.Call) -> None:
        if call.args and (name := self._bindings.get_called_name(call)) in COMPILERS:
            for function in self._interpreter.get_value(call.args[0]).references:
                if isinstance(function, FUNCTION_NODES):
                    self._compilers[function].add(name)
        if isinstance(scope, FUNCTION_NODES) and not self._definitions.is_test_code(scope):
            for callee in self._get_callees(call) - {scope}:
                self._call_sites[callee].append(call)

    def _get_callees(self, call: ast.Call) -> set[FunctionNode]:
        return self._interpreter.callees.get(call, set())

    def find_compilers(self, function: FunctionNode | None) -> set[str]:
        """Returns the names of the compilers that decorate `function` or are called on it."""
        if function is None:
            return set()
        decorators = (getattr(node, "func", node) for node in function.decorator_list)
        names = set(map(self._bindings.resolve_name, decorators)) & set(COMPILERS)
        return names | self._compilers.get(function, set())

    def _find_reachable(self, functions: Iterable[FunctionNode]) -> set[FunctionNode]:
        """Returns `functions`, and those that they call in most of their executions."""
        reached, pending = set(), list(functions)
        while pending:
            if (function := pending.pop()) not in reached:
                reached.add(function)
                calls = (x for x in self._calls[function] if self._get_callees(x))
                pending += [f for x in calls if not self.is_rare(x) for f in self._get_callees(x)]
                # A nested function may be a callback.
                nodes = self._bindings.scope_nodes[function]
                pending += [x for x in nodes if isinstance(x, FUNCTION_NODES)]
        return reached

    def _is_setup(self, function: FunctionNode) -> bool:
        definitions = self._definitions
        is_on_host = definitions.is_host_code(function) or definitions.is_test_code(function)
        return is_on_host or bool(SETUP_FUNCTION.fullmatch(function.name))

    def _is_model_call(self, call: ast.Call) -> bool:
        is_module = self._interpreter.get_value(call.func).has_kind(Kind.MODULE)
        name = get_dotted_name(call.func)
        is_opaque = self._interpreter.get_value(call).is_tensor and not self._get_callees(call)
        is_named = STEP_CALL.fullmatch(name) or (is_opaque and priors.MODEL_CALLEE.fullmatch(name))
        return is_module or bool(is_named)

    def _find_batch_functions(self) -> set[FunctionNode]:
        """Returns the functions that run a model on one batch, and finds the loops over them."""
        batch_functions: set[FunctionNode] = set()
        pending = [x for calls in self._calls.values() for x in calls if self._is_model_call(x)]
        while pending:
            scopes = set()
            for call in (x for x in pending if not self.is_rare(x)):
                if loop := self._bindings.find_loop(call):
                    self._add_step_loop(loop)
                # A decoding function calls the model in a loop, for one batch.
                scope = self._bindings.get_scope(call)
                if not loop or INFERENCE_NAME.fullmatch(getattr(scope, "name", "")):
                    scopes.add(scope)
            found = {x for x in scopes if isinstance(x, FUNCTION_NODES)} - batch_functions
            found = {x for x in found if self._takes_batch(x)}
            batch_functions |= found
            calls = (x for group in self._calls.values() for x in group)
            pending = [x for x in calls if not found.isdisjoint(self._get_callees(x))]
        return batch_functions

    def _add_step_loop(self, loop: ast.For | ast.While) -> None:
        """Adds `loop`, and an enclosing loop over batches, such as one around micro-batches."""
        self._step_loops.add(loop)
        outer_loop = self._bindings.find_loop(loop)
        if isinstance(outer_loop, ast.For) and "loader" in ast.unparse(outer_loop.iter).lower():
            self._step_loops.add(outer_loop)

    def _takes_batch(self, function: FunctionNode) -> bool:
        """Returns whether `function` has a tensor parameter, and does not loop over a dataset."""
        parameters = {x.arg for x in priors.list_parameters(function)}
        nodes = self._bindings.scope_nodes[function]
        if self._is_setup(function) or self._has_dataset_loop(function):
            return False
        uses = (x for x in nodes if isinstance(x, ast.Name) and x.id in parameters)
        leaves = (leaf for x in uses for leaf in self._interpreter.get_value(x).list_leaves())
        return any(leaf.is_tensor for leaf in leaves) or "batch" in parameters

    def _is_model_method(self, function: FunctionNode) -> bool:
        """Returns whether `function` is a module's method that its users call for each batch."""
        if not self._definitions.is_module_code(function) or self._is_setup(function):
            return False
        if INFERENCE_NAME.fullmatch(function.name):
            return not self._is_called_occasionally(function)
        return function not in self._call_sites and self._takes_batch(function)

    def _is_called_occasionally(self, function: FunctionNode) -> bool:
        """Returns whether each call is rare, in a constructor, or outside its script's steps."""

        def is_occasional(call: ast.Call) -> bool:
            scope = self._bindings.get_scope(call)
            if self._has_dataset_loop(scope):
                return not self._is_in_step_loop(call)
            return self.is_rare(call) or getattr(scope, "name", "") == "__init__"

        return function in self._call_sites and all(map(is_occasional, self._call_sites[function]))

    def _has_dataset_loop(self, scope: Scope) -> bool:
        loops = (x for x in self._bindings.scope_nodes[scope] if isinstance(x, ast.For))
        headers = (f"{ast.unparse(x.target)} in {ast.unparse(x.iter)}" for x in loops)
        is_module_code = self._definitions.is_module_code(scope)
        return not is_module_code and any(map(DATASET_LOOP.search, headers))

    def _is_public_helper(self, function: FunctionNode) -> bool:
        is_called = function in self._call_sites or self._bindings.find_function(function)
        return not (is_called or self._has_dataset_loop(function) or self._is_setup(function))

    def is_in_forward(self, node: ast.AST) -> bool:
        """Returns whether `node` is in a forward pass or a compiled function."""
        return self._bindings.find_function(node) in self._forwards and not self.is_rare(node)

    def is_in_step_function(self, node: ast.AST) -> bool:
        """Returns whether `node` is in a function that runs for each batch or token."""
        return self._bindings.find_function(node) in self._steps and not self.is_rare(node)

    def is_step_loop(self, loop: ast.AST | None) -> bool:
        """Returns whether each iteration of `loop` calls a model."""
        return loop in self._step_loops

    def is_in_step(self, node: ast.AST) -> bool:
        """Returns whether `node` runs for each batch or token."""
        return self.is_in_step_function(node) or self._is_in_step_loop(node)

    def is_repeated(self, node: ast.AST) -> bool:
        """Returns whether `node` is in a step, or in a helper that another project's may call."""
        if self.is_in_step(node):
            return True
        function = self._bindings.find_function(node)
        if function is None or function not in self._helpers or self._is_setup(function):
            return False
        return not (self.is_rare(node) or priors.uses_numpy(self._bindings, function))

    def _is_in_step_loop(self, node: ast.AST) -> bool:
        loop = self._bindings.find_loop(node)
        while loop and loop not in self._step_loops:
            loop = self._bindings.find_loop(loop)
        if loop is None or self._definitions.is_test_code(self._bindings.get_scope(node)):
            return False
        return not self.is_rare(node, loop)

    def is_rare(self, node: ast.AST, loop: ast.AST | None = None) -> bool:
        """Returns whether `node` is on an error path, or under a test like `step % 100 == 0`.

        Within the training `loop`, a test of the step's index or of a logging option counts too.
        """
        for parent, child in self._bindings.iterate_ancestors(node):
            if isinstance(parent, FUNCTION_NODES) or parent is loop:
                break
            if isinstance(parent, ast.Raise | ast.ExceptHandler):
                return True
            if isinstance(parent, ast.Assert) and child is parent.msg:
                return True
            if isinstance(parent, ast.If) and child in parent.body:
                exits = isinstance(parent.body[-1], (ast.Raise, ast.Break) if loop else ast.Raise)
                is_rare_condition = self._is_rare_condition(parent.test, loop is not None)
                if exits or is_rare_condition or self._is_warning(parent):
                    return True
        return False

    def _is_warning(self, branch: ast.If) -> bool:
        """Returns whether `branch` only prints, and does so for certain values of a tensor."""
        calls = (getattr(getattr(x, "value", None), "func", x) for x in branch.body)
        only_prints = all(WARNING_CALL.fullmatch(get_dotted_name(x)) for x in calls)
        return only_prints and self._interpreter.get_value(branch.test).is_tensor

    def _matches_condition(self, test: ast.expr, is_in_loop: bool) -> bool:
        if isinstance(test, ast.BoolOp):
            return any(self._matches_condition(x, is_in_loop) for x in test.values)
        names = [getattr(x, "id", None) or getattr(x, "attr", "") for x in ast.walk(test)]
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            patterns = [USUAL_CONDITION]
        else:
            patterns = [RARE_CONDITION, RARE_LOOP_CONDITION] if is_in_loop else [RARE_CONDITION]
        nodes = (x for part in ast.walk(test) for x in ast.walk(self._bindings.resolve_value(part)))
        is_periodic = any(isinstance(x, ast.Mod) for x in nodes)
        # A path for the CPU is a fallback, or has no tensors on the device.
        is_fallback = isinstance(test, ast.Compare) and ast.unparse(test).endswith("== 'cpu'")
        return is_periodic or is_fallback or any(p.search(x) for p in patterns for x in names)
