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
    """The functions and loops that run at every step, by the project's call graph.

    Attributes:
        loops: The loops that call a model in each iteration.
        compilers: The names of the compilers that decorate each function or are called on it.
    """

    def __init__(self, program: Interpreter) -> None:
        self._program, self._callees = program, program.callees
        nodes = (node for group in program.scope_nodes.values() for node in group)
        self._calls = [x for x in nodes if isinstance(x, ast.Call)]
        self.compilers: dict[object, set[str]] = collections.defaultdict(set)
        for function in program.functions:
            decorators = (getattr(x, "func", x) for x in function.decorator_list)
            self.compilers[function] = set(map(program.resolve_name, decorators)) & set(COMPILERS)
        self._call_sites: dict[FunctionNode, list[ast.Call]] = collections.defaultdict(list)
        for call in self._calls:
            if call.args and (name := program.get_called_name(call)) in COMPILERS:
                for compiled in program.get_value(call.args[0]).references:
                    self.compilers[compiled].add(name)
            if (caller := program.find_function(call)) and not program.is_test_code(caller):
                for callee in self._callees[call] - {caller}:
                    self._call_sites[callee].append(call)
        self._is_rare_condition = functools.cache(self._matches_condition)
        forwards = (f for f in program.functions if f.name in STEP_NAMES or self.compilers[f])
        self._forwards = self._find_reachable(forwards)
        self.loops: set[ast.AST] = set()
        batch_functions = self._find_batch_functions()
        self._steps = self._forwards | self._find_reachable(
            [f for x in self._calls if self._is_in_step_loop(x) for f in self._callees[x]]
            + [f for f in batch_functions if not self._is_called_occasionally(f)]
            + list(filter(self._is_model_method, program.functions))
        )
        self._helpers = self._find_reachable(filter(self._is_public_helper, program.functions))

    def _find_reachable(self, functions: Iterable[FunctionNode]) -> set[FunctionNode]:
        """Returns `functions`, and those that they call in most of their executions."""
        reached, pending = set(), list(functions)
        while pending:
            if (function := pending.pop()) not in reached:
                reached.add(function)
                nodes = self._program.scope_nodes[function]
                calls = (x for x in nodes if isinstance(x, ast.Call) and self._callees[x])
                pending += [f for x in calls if not self.is_rare(x) for f in self._callees[x]]
                pending += [x for x in nodes if isinstance(x, FUNCTION_NODES)]  # callbacks
        return reached

    def _is_setup(self, function: FunctionNode) -> bool:
        is_on_host = self._program.is_host_code(function) or self._program.is_test_code(function)
        return is_on_host or bool(SETUP_FUNCTION.fullmatch(function.name))

    def _is_model_call(self, call: ast.Call) -> bool:
        is_module = self._program.get_value(call.func).has_kind(Kind.MODULE)
        name = get_dotted_name(call.func)
        is_opaque = self._program.get_value(call).is_tensor and not self._callees[call]
        is_named = STEP_CALL.fullmatch(name) or (is_opaque and priors.MODEL_CALLEE.fullmatch(name))
        return is_module or bool(is_named)

    def _find_batch_functions(self) -> set[FunctionNode]:
        """Returns the functions that run a model on one batch, and finds the loops over them."""
        batch_functions: set[FunctionNode] = set()
        pending = list(filter(self._is_model_call, self._calls))
        while pending:
            scopes = set()
            for call in (x for x in pending if not self.is_rare(x)):
                if loop := self._program.find_loop(call):
                    self._add_step_loop(loop)
                # A decoding function calls the model in a loop, for one batch.
                scope = self._program.get_scope(call)
                if not loop or INFERENCE_NAME.fullmatch(getattr(scope, "name", "")):
                    scopes.add(scope)
            found = {x for x in scopes if isinstance(x, FUNCTION_NODES)} - batch_functions
            found = {x for x in found if self._takes_batch(x)}
            batch_functions |= found
            pending = [x for x in self._calls if not found.isdisjoint(self._callees[x])]
        return batch_functions

    def _add_step_loop(self, loop: ast.For | ast.While) -> None:
        """Adds `loop`, and an enclosing loop over batches, such as one around micro-batches."""
        self.loops.add(loop)
        outer_loop = self._program.find_loop(loop)
        if isinstance(outer_loop, ast.For) and "loader" in ast.unparse(outer_loop.iter).lower():
            self.loops.add(outer_loop)

    def _takes_batch(self, function: FunctionNode) -> bool:
        """Returns whether `function` has a tensor parameter, and does not loop over a dataset."""
        parameters = {x.arg for x in priors.list_parameters(function)}
        nodes = self._program.scope_nodes[function]
        if self._is_setup(function) or self._has_dataset_loop(function):
            return False
        uses = (x for x in nodes if isinstance(x, ast.Name) and x.id in parameters)
        leaves = (leaf for x in uses for leaf in self._program.get_value(x).list_leaves())
        return any(leaf.is_tensor for leaf in leaves) or "batch" in parameters

    def _is_model_method(self, function: FunctionNode) -> bool:
        """Returns whether `function` is a module's method that its users call for each batch."""
        if not self._program.is_module_code(function) or self._is_setup(function):
            return False
        if INFERENCE_NAME.fullmatch(function.name):
            return not self._is_called_occasionally(function)
        return function not in self._call_sites and self._takes_batch(function)

    def _is_called_occasionally(self, function: FunctionNode) -> bool:
        """Returns whether each call is rare, in a constructor, or outside its script's steps."""

        def is_occasional(call: ast.Call) -> bool:
            scope = self._program.get_scope(call)
            if self._has_dataset_loop(scope):
                return not self._is_in_step_loop(call)
            return self.is_rare(call) or getattr(scope, "name", "") == "__init__"

        return function in self._call_sites and all(map(is_occasional, self._call_sites[function]))

    def _has_dataset_loop(self, scope: Scope) -> bool:
        loops = (x for x in self._program.scope_nodes[scope] if isinstance(x, ast.For))
        headers = (f"{ast.unparse(x.target)} in {ast.unparse(x.iter)}" for x in loops)
        is_module_code = self._program.is_module_code(scope)
        return not is_module_code and any(map(DATASET_LOOP.search, headers))

    def _is_public_helper(self, function: FunctionNode) -> bool:
        is_called = function in self._call_sites or self._program.find_function(function)
        return not (is_called or self._has_dataset_loop(function) or self._is_setup(function))

    def is_in_forward(self, node: ast.AST) -> bool:
        """Returns whether `node` is in a forward pass or a compiled function."""
        return self._program.find_function(node) in self._forwards and not self.is_rare(node)

    def is_in_step_function(self, node: ast.AST) -> bool:
        """Returns whether `node` is in a function that runs for each batch or token."""
        return self._program.find_function(node) in self._steps and not self.is_rare(node)

    def is_in_step(self, node: ast.AST) -> bool:
        """Returns whether `node` runs for each batch or token."""
        return self.is_in_step_function(node) or self._is_in_step_loop(node)

    def is_repeated(self, node: ast.AST) -> bool:
        """Returns whether `node` is in a step, or in a helper that another project's may call."""
        if self.is_in_step(node):
            return True
        function = self._program.find_function(node)
        if function is None or function not in self._helpers or self._is_setup(function):
            return False
        return not (self.is_rare(node) or priors.uses_numpy(self._program, function))

    def _is_in_step_loop(self, node: ast.AST) -> bool:
        loop = self._program.find_loop(node)
        while loop and loop not in self.loops:
            loop = self._program.find_loop(loop)
        if loop is None or self._program.is_test_code(self._program.get_scope(node)):
            return False
        return not self.is_rare(node, loop)

    def is_rare(self, node: ast.AST, loop: ast.AST | None = None) -> bool:
        """Returns whether `node` is on an error path, or under a test like `step % 100 == 0`.

        Within the training `loop`, a test of the step's index or of a logging option counts too.
        """
        for parent, child in self._program.iterate_ancestors(node):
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
        return only_prints and self._program.get_value(branch.test).is_tensor

    def _matches_condition(self, test: ast.expr, is_in_loop: bool) -> bool:
        if isinstance(test, ast.BoolOp):
            return any(self._matches_condition(x, is_in_loop) for x in test.values)
        names = [getattr(x, "id", None) or getattr(x, "attr", "") for x in ast.walk(test)]
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            patterns = [USUAL_CONDITION]
        else:
            patterns = [RARE_CONDITION, RARE_LOOP_CONDITION] if is_in_loop else [RARE_CONDITION]
        nodes = (x for part in ast.walk(test) for x in ast.walk(self._program.resolve_value(part)))
        is_periodic = any(isinstance(x, ast.Mod) for x in nodes)
        # A path for the CPU is a fallback, or has no tensors on the device.
        is_fallback = isinstance(test, ast.Compare) and ast.unparse(test).endswith("== 'cpu'")
        return is_periodic or is_fallback or any(p.search(x) for p in patterns for x in names)
