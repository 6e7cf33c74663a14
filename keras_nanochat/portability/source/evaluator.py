"""Abstractly executes the statements and expressions of one function call, or of a file."""

import ast
from collections.abc import Sequence
from typing import TYPE_CHECKING

from keras_nanochat.portability.source import operations, priors
from keras_nanochat.portability.source.bindings import Scope, get_dotted_name
from keras_nanochat.portability.source.values import (
    NONE,
    PLACEMENT,
    PYTHON,
    UNKNOWN,
    VARIATION,
    Key,
    Kind,
    Value,
    build_container,
    build_list,
    join_values,
)

if TYPE_CHECKING:
    from keras_nanochat.portability.source.interpreter import Interpreter

type Variables = dict[str, Value]  # by dotted name, such as "x" or "self.cache"
VALUE_COMPARISONS = ast.Gt | ast.GtE | ast.Lt | ast.LtE | ast.Eq | ast.NotEq


def _join_variables(branches: Sequence[Variables]) -> Variables:
    names = {name: None for variables in branches for name in variables}
    return {
        name: join_values(variables[name] for variables in branches if name in variables)
        for name in names
        if "." not in name or all(name in variables for variables in branches)
    }


def _get_key(node: ast.AST | None) -> Key:
    key = node.value if isinstance(node, ast.Constant) else None
    return key if isinstance(key, int | str) else None


class Evaluator:
    """Follows all branches of a scope, and joins their variables where they meet.

    Attributes:
        variables: The values at the current statement.
        results: The values of the `return` and `yield` statements so far.
    """

    def __init__(self, interpreter: "Interpreter", scope: Scope, variables: Variables) -> None:
        self.interpreter, self.scope, self.variables = interpreter, scope, variables
        self.results: list[Value] = []

    def execute_block(self, statements: Sequence[ast.stmt]) -> bool:
        """Executes `statements`, and returns whether control can reach their end."""
        outcomes = list(map(self._execute_statement, statements))
        return all(outcomes)

    def _execute_statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self._assign_target(target, value)
            case ast.AnnAssign():
                value = self.evaluate(node.value) if node.value else UNKNOWN
                declared = self.interpreter.evaluate_annotation(node.annotation)
                self._assign_target(node.target, declared if value.is_unknown else value)
            case ast.AugAssign():
                operands = self.evaluate(node.target), self.evaluate(node.value)
                value = operations.apply_binary_operator(node.op, *operands)
                is_counter = isinstance(node.target, ast.Attribute) and value.has_kind(Kind.PYTHON)
                if is_counter and getattr(self.scope, "name", "") != "__init__":
                    value = value.add_kinds(Kind.VARYING)
                self._assign_target(node.target, value)
            case ast.If():
                self.evaluate(node.test)
                branches = [self._narrow_types(node.test, outcome) for outcome in (True, False)]
                return self._execute_branches([node.body, node.orelse], branches)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._execute_loop(node)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    self.evaluate(item.context_expr)
                return self.execute_block(node.body)
            case ast.Try() | ast.TryStar():
                blocks = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
                return self._execute_branches(blocks) & self.execute_block(node.finalbody)
            case ast.Match():
                self.evaluate(node.subject)
                return self._execute_branches([[], *(case.body for case in node.cases)])
            case ast.Return():
                self.results.append(self.evaluate(node.value) if node.value else NONE)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self.variables[node.name] = Value(references=(node,))
            case _:
                self._evaluate_children(node)
        return not isinstance(node, ast.Return | ast.Raise)

    def _execute_branches(
        self, blocks: Sequence[Sequence[ast.stmt]], initial: Sequence[Variables] = ()
    ) -> bool:
        outcomes = []
        for block, variables in zip(blocks, initial or [self.variables] * len(blocks), strict=True):
            self.variables = dict(variables)
            if self.execute_block(block):
                outcomes.append(self.variables)
        self.variables = _join_variables(outcomes or [self.variables])
        return bool(outcomes)

    def _narrow_types(self, test: ast.expr, outcome: bool) -> Variables:
        """Returns the variables, given the `outcome` of a test like `isinstance(x, Tensor)`."""
        match test:
            case ast.UnaryOp(op=ast.Not()):
                return self._narrow_types(test.operand, not outcome)
            case ast.Call(args=[ast.Name(id=name), *types]) if name in self.variables:
                callee, value = get_dotted_name(test.func), self.variables[name]
                if callee == "isinstance" or callee.endswith("is_tensor"):
                    tests_tensor = not types or "Tensor" in ast.unparse(types[0])
                    if outcome != tests_tensor and value.is_tensor:
                        return self.variables | {name: PYTHON if tests_tensor else UNKNOWN}
        return self.variables

    def _execute_loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        element = UNKNOWN
        if not isinstance(node, ast.While):
            element = operations.get_element(self.evaluate(node.iter))
            callees = (get_dotted_name(x.func) for x in ast.walk(node) if isinstance(x, ast.Call))
            if element == PYTHON and any(name.endswith(".backward") for name in callees):
                element = PYTHON.add_kinds(Kind.VARYING)  # the counter of a training loop
        for _ in range(2):  # The second iteration sees the values that the first one assigned.
            initial = dict(self.variables)
            if isinstance(node, ast.While):
                self.evaluate(node.test)
            else:
                self._assign_target(node.target, element)
            self.execute_block(node.body)
            self.variables = _join_variables([initial, self.variables])
            if all(self.variables.get(name) == value for name, value in initial.items()):
                break
        self.execute_block(node.orelse)

    def _assign_target(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name():
                self.variables[target.id] = value
            case ast.Tuple() | ast.List():
                has_indices = True  # until a starred target
                for index, element in enumerate(target.elts):
                    has_indices &= not isinstance(element, ast.Starred)
                    self._assign_target(element, value.get_item(index if has_indices else None))
            case ast.Starred():
                self._assign_target(target.value, build_list(value))
            case ast.Attribute():
                self.interpreter.set_attribute(self.evaluate(target.value), target.attr, value)
                if not (name := get_dotted_name(target)).startswith("."):
                    self.variables[name] = value
            case ast.Subscript():
                self.evaluate(target)
                self.add_item(target.value, _get_key(target.slice), value)

    def add_item(self, container: ast.expr, key: Key, item: Value) -> None:
        """Records that the list or dictionary `container` holds `item`."""
        value = self.evaluate(container)
        if value.items is not None:
            self._assign_target(container, join_values([value, build_container([(key, item)])]))

    def evaluate(self, node: ast.expr) -> Value:
        """Returns the value of `node`, and records it in the interpreter."""
        value = self._compute_value(node)
        self.interpreter.record_value(node, value)
        return value

    def _evaluate_children(self, node: ast.AST) -> list[Value]:
        return [self.evaluate(x) for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]

    def _compute_value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name():
                value = self.variables.get(node.id) or self.interpreter.find_variable(node)
                return self.interpreter.apply_priors(node, value)
            case ast.Constant():
                return NONE if node.value is None else PYTHON
            case ast.Attribute():
                value = self.interpreter.get_attribute(node, self.evaluate(node.value))
                value = self.variables.get(get_dotted_name(node), value)
                return priors.apply_name(node.attr, value)
            case ast.Call():
                return self.interpreter.evaluate_call(self, node)
            case ast.Subscript():
                return self._evaluate_subscript(node)
            case ast.BinOp():
                return operations.apply_binary_operator(node.op, *self._evaluate_children(node))
            case ast.UnaryOp(op=ast.Not()):
                return PYTHON.add_kinds(self.evaluate(node.operand).kinds & VARIATION)
            case ast.UnaryOp():
                value = operations.apply_operator(self._evaluate_children(node))
                return value.add_kinds(Kind.MASK) if isinstance(node.op, ast.Invert) else value
            case ast.Compare():
                return self._evaluate_comparison(node)
            case ast.BoolOp():
                return join_values(self._evaluate_children(node))
            case ast.IfExp():
                test, *outcomes = self._evaluate_children(node)
                value = join_values(outcomes)
                return value.add_kinds(test.kinds & VARIATION) if value == PYTHON else value
            case ast.Tuple() | ast.List() | ast.Set():
                items = self._evaluate_children(node)
                if any(isinstance(x, ast.Starred) for x in node.elts):
                    return build_list(join_values(items))
                return build_container(enumerate(items))
            case ast.Dict():
                self._evaluate_children(node)
                keys = map(_get_key, node.keys)
                values = map(self.interpreter.get_value, node.values)
                return build_container(zip(keys, values, strict=True), Kind.DICTIONARY)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._evaluate_comprehension(node)
            case ast.Starred():
                return operations.get_element(self.evaluate(node.value))
            case ast.NamedExpr():
                self._assign_target(node.target, value := self.evaluate(node.value))
                return value
            case ast.Yield():
                self.results.append(build_list(join_values(self._evaluate_children(node))))
            case ast.Lambda():
                variables = self.variables
                self.variables = variables | {x.arg: UNKNOWN for x in node.args.args}
                self.evaluate(node.body)
                self.variables = variables
            case ast.Slice():
                bounds = join_values(self._evaluate_children(node))
                if bounds.has_kind(Kind.TENSOR | Kind.VARYING):
                    return Value(Kind.DYNAMIC)
            case _:
                self._evaluate_children(node)
        return UNKNOWN

    def _evaluate_subscript(self, node: ast.Subscript) -> Value:
        container, index = self.evaluate(node.value), self.evaluate(node.slice)
        key = _get_key(node.slice)
        if container.items is None:
            if isinstance(key, str) and container.is_tensor:  # a model's dictionary of outputs
                container = container.select_kinds(~PLACEMENT)
            value = operations.apply_index(container, index)
        elif isinstance(node.slice, ast.Slice):
            return build_list(container.get_item())
        else:
            value = container.get_item(key)
            if isinstance(key, str) and key not in dict(container.items):
                value = value._replace(kinds=value.kinds & PLACEMENT)  # Other keys may differ.
        return priors.apply_name(key, value) if isinstance(key, str) else value

    def _evaluate_comparison(self, node: ast.Compare) -> Value:
        operands = self._evaluate_children(node)
        has_string = any(isinstance(_get_key(x), str) for x in node.comparators)
        if has_string or not isinstance(node.ops[0], VALUE_COMPARISONS):
            return PYTHON
        if any(x.items is not None and not x.is_tensor for x in operands):
            return PYTHON
        return operations.apply_operator(operands).add_kinds(Kind.MASK)

    def _evaluate_comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> Value:
        variables, self.variables = self.variables, dict(self.variables)
        for generator in node.generators:
            element = operations.get_element(self.evaluate(generator.iter))
            self._assign_target(generator.target, element)
            for condition in generator.ifs:
                self.evaluate(condition)
        value = build_list(self._evaluate_children(node)[-1])
        self.variables = variables
        return value.add_kinds(Kind.DICTIONARY) if isinstance(node, ast.DictComp) else value
