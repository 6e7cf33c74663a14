"""Propagates abstract values through a project's calls and attributes, and records its calls."""

import ast
import collections
import functools
import re
from pathlib import PurePath

from keras_nanochat.portability.source import operations, priors
from keras_nanochat.portability.source.bindings import (
    FUNCTION_NODES,
    Definitions,
    FunctionNode,
    Scope,
    Trees,
    get_dotted_name,
    is_cuda_guarded,
)
from keras_nanochat.portability.source.evaluator import Evaluator, Variables
from keras_nanochat.portability.source.operations import Arguments
from keras_nanochat.portability.source.values import (
    PLACEMENT,
    PYTHON,
    TENSOR,
    UNKNOWN,
    VARIATION,
    Instance,
    Kind,
    Value,
    build_container,
    build_list,
    join_values,
)

MAX_CALL_DEPTH = 12
MAX_CONTEXTS = 6  # the argument combinations with which one function is executed
MAX_METHOD_CANDIDATES = 3  # for a call on an object of unknown class
# A call of one of these on an object of unknown class is not resolved by its name.
COMMON_METHODS = frozenset(
    (*dir(list), *dir(dict), *dir(str), *dir(set), "forward", "backward", "step", "train", "eval")
) | {"to", "size", "write", "read", "load", "save", "apply", "load_state_dict", "state_dict"}
MODULE_METHODS = ("to", "cuda", "cpu", "eval", "train", "half", "float", "requires_grad_")
LOADER_NAME = re.compile(r"\w*loader", re.IGNORECASE)


class Interpreter(Definitions):
    """Executes every function abstractly, with the arguments of each caller.

    Attributes:
        callees: The project's functions that each call can reach.
        incomplete_paths: The files in which an expression exceeded Python's recursion limit.
    """

    def __init__(self, trees: Trees) -> None:
        super().__init__(trees)
        self.callees: dict[ast.Call, set[FunctionNode]] = collections.defaultdict(set)
        self.incomplete_paths: set[PurePath] = set()
        self._node_values: dict[ast.AST, Value] = {}
        self._attributes: dict[tuple[ast.ClassDef, str], Value] = {}
        self._evaluators: dict[Scope, Evaluator] = {}
        self._results: dict[FunctionNode, dict[tuple, Value]] = {}
        self._call_depth = 0
        self._is_tensor_code = functools.cache(self._can_use_tensors)
        self._get_tensor_names = functools.cache(lambda x: priors.find_tensor_names(self, x))
        self.evaluate_annotation = functools.cache(self._evaluate_annotation)
        for _ in range(2):  # The second pass sees the attributes and callers from the first.
            self._execute_project()

    def _execute_project(self) -> None:
        called = {callee for callees in self.callees.values() for callee in callees}
        for table in (self._node_values, self._results, self.callees):
            table.clear()
        for path, trees in self.trees.items():
            self._execute_scope(path, [statement for x in trees for statement in x.body], {})
        for function in sorted(self.functions, key=lambda x: (x in called, x.name != "__init__")):
            if function not in self._results:
                self._call_function(function, {})

    def _execute_scope(self, scope: Scope, body: list[ast.stmt], variables: Variables) -> Value:
        evaluator = self._evaluators[scope] = Evaluator(self, scope, variables)
        self._call_depth += 1
        try:
            evaluator.execute_block(body)
        except RecursionError:
            self.incomplete_paths.add(self.get_path(scope))
        self._call_depth -= 1
        return join_values(evaluator.results)

    def get_value(self, node: ast.AST) -> Value:
        """Returns the union of the values of `node` in all calls of its function."""
        return self._node_values.get(node, UNKNOWN)

    def record_value(self, node: ast.AST, value: Value) -> None:
        """Adds `value` to the values of `node`. One execution on the CPU suffices for `CPU`."""
        if (previous := self._node_values.setdefault(node, value)) != value:
            cpu = (previous.kinds | value.kinds) & Kind.CPU
            self._node_values[node] = join_values([previous, value]).add_kinds(cpu)

    def _can_use_tensors(self, scope: Scope) -> bool:
        """Returns whether an array of unknown origin in `scope` is probably a device tensor."""
        is_host_code = self.is_host_code(scope) or priors.uses_numpy(self, scope)
        return self.is_module_code(scope) or (self.uses_torch(scope) and not is_host_code)

    def find_variable(self, node: ast.Name) -> Value:
        """Returns the value of a name that an enclosing scope or another file defines."""
        for scope in list(self.iterate_scopes(node))[1:]:
            if scope in self._evaluators and node.id in self._evaluators[scope].variables:
                return self._evaluators[scope].variables[node.id]
        return Value(references=tuple(self.find_globals(node)))

    def apply_priors(self, node: ast.Name, value: Value) -> Value:
        """Adds what the name and the other uses of the variable `node` imply."""
        if value.is_unknown:
            scope = self.get_scope(node)
            if self._is_tensor_code(scope) and node.id in self._get_tensor_names(scope):
                value = value.add_kinds(Kind.TENSOR)
            elif LOADER_NAME.fullmatch(node.id):
                return build_list(Value(Kind.HOST))
        return priors.apply_name(node.id, value)

    def _evaluate_annotation(self, annotation: ast.expr | None) -> Value:
        classes = self.find_globals(annotation) if annotation else []
        instances = [self._build_instance(x) for x in classes if isinstance(x, ast.ClassDef)]
        return join_values(instances) if instances else priors.evaluate_annotation(annotation)

    def _build_instance(self, definition: ast.ClassDef) -> Value:
        instance = Value(references=(Instance(definition),))
        is_module = self.is_module_class(definition)
        return instance.add_kinds(Kind.MODULE) if is_module else instance

    def _list_classes(self, value: Value) -> list[ast.ClassDef]:
        """Returns the project's classes that `value` can be, or be an instance of."""
        classes = (x.definition if isinstance(x, Instance) else x for x in value.references)
        return [x for x in classes if isinstance(x, ast.ClassDef)]

    def set_attribute(self, owner: Value, name: str, value: Value) -> None:
        """Adds `value` to the attribute `name` in the classes of `owner`."""
        for definition in self._list_classes(owner):
            previous = self._attributes.get((definition, name), value)
            self._attributes[definition, name] = join_values([previous, value])

    def get_attribute(self, node: ast.Attribute, owner: Value) -> Value:
        """Returns the value of the attribute `node`, given that of its `owner`."""
        name, values = node.attr, []
        if self.resolve_name(node):
            return Value(references=tuple(self.find_globals(node)))
        for definition in self._list_classes(owner):
            keys = ((x, name) for x in self.list_relatives(definition))
            values += [self._attributes[key] for key in keys if key in self._attributes]
            for method in self.find_methods(definition, name):
                is_property = "property" in map(get_dotted_name, method.decorator_list)
                reference = Value(references=(method,))
                values.append(self._call_function(method, {}) if is_property else reference)
        if values:
            return join_values(values)
        if name in operations.METADATA:
            return operations.get_metadata(owner) if name == "shape" else PYTHON
        if owner.has_kind(Kind.MODULE):
            weight = Value(Kind.TENSOR | Kind.PARAMETER)
            return {"weight": weight, "bias": weight, "module": owner}.get(name, UNKNOWN)
        if name in ("values", "indices") and owner.items:  # a named tuple from `sort` or `topk`
            return owner.get_item()
        if name in operations.TENSOR_ATTRIBUTES and owner.items is None:
            return owner.select_kinds(~Kind.PARAMETER)
        return owner.select_kinds(Kind.HOST)

    def evaluate_call(self, evaluator: Evaluator, call: ast.Call) -> Value:
        """Evaluates the callee and the arguments of `call`, and returns its result."""
        receiver = UNKNOWN
        if isinstance(call.func, ast.Attribute):
            receiver = evaluator.evaluate(call.func.value)
            callee = self.get_attribute(call.func, receiver)
            self.record_value(call.func, callee)
        else:
            callee = evaluator.evaluate(call.func)
        keywords = {x.arg: evaluator.evaluate(x.value) for x in call.keywords}
        arguments = Arguments(call, [evaluator.evaluate(x) for x in call.args], keywords)
        if callee.references:
            return self._call_object(callee, arguments)
        if name := self.resolve_name(call.func):
            return operations.apply_library_function(name, arguments)
        if isinstance(call.func, ast.Attribute):
            result = self._call_method(evaluator, call.func, receiver, arguments)
        elif (name := get_dotted_name(call.func)) == "super":
            owner = self.find_class(call)
            bases = self.list_ancestors(owner)[1:2] if owner else []
            return join_values(map(self._build_instance, bases))
        else:
            result = operations.apply_builtin(name, arguments)
        if result.is_unknown and self._is_opaque_model(call, callee, arguments):
            return TENSOR
        return result

    def _is_opaque_model(self, call: ast.Call, callee: Value, arguments: Arguments) -> bool:
        """Returns whether `call` is probably a forward pass of a module of unknown class."""
        name = get_dotted_name(call.func)
        is_submodule = name.startswith("self.") and callee.is_unknown
        is_model = callee.has_kind(Kind.MODULE) or priors.MODEL_CALLEE.fullmatch(name) is not None
        is_model = is_model and bool(arguments.list_leaves())
        return is_model or (is_submodule and arguments.get_first().is_tensor)

    def _call_method(
        self, evaluator: Evaluator, callee: ast.Attribute, receiver: Value, arguments: Arguments
    ) -> Value:
        """Returns the result of a method that the project's classes do not define."""
        name, call = callee.attr, arguments.call
        if name in ("register_buffer", "register_parameter") and len(call.args) > 1:
            buffer = arguments.positional[1].select_kinds(Kind.MASK | Kind.PARAMETER)
            attribute = str(getattr(call.args[0], "value", ""))
            self.set_attribute(receiver, attribute, buffer.add_kinds(Kind.TENSOR))
        elif receiver.items is not None and not receiver.is_tensor:
            return self._call_container_method(evaluator, callee, receiver, arguments)
        elif name == "apply" and receiver.references:  # of a `torch.autograd.Function`
            if (classes := self._list_classes(receiver)) and not receiver.has_kind(Kind.MODULE):
                self.callees[call].update(self.find_methods(classes[0], "forward"))
                return TENSOR
        elif receiver.references:
            is_distribution = not receiver.has_kind(Kind.MODULE) and receiver.list_library_classes()
            return TENSOR if is_distribution else receiver if name in MODULE_METHODS else UNKNOWN
        elif name in ("eval", "train") and not arguments.list_leaves():
            return Value(Kind.MODULE)
        elif "tokenizer" in get_dotted_name(callee).lower():
            return Value(Kind.HOST)
        elif receiver.has_kind(PLACEMENT) or self._is_array_method(call, name, receiver):
            result = operations.apply_method(name, receiver, arguments)
            is_skipped = name == "cuda" and is_cuda_guarded(self, call)  # on a TPU host
            return result.add_kinds(receiver.kinds & PLACEMENT) if is_skipped else result
        elif receiver.is_unknown and name not in COMMON_METHODS:
            methods = self.methods[name].values()
            if len(methods) <= MAX_METHOD_CANDIDATES:
                return join_values(self._call_with_arguments(x, arguments) for x in methods)
        return UNKNOWN

    def _is_array_method(self, call: ast.Call, name: str, receiver: Value) -> bool:
        if name in ("item", "tolist", "cpu", "numpy", "size", "numel"):
            return True
        if name == "to":  # Modules have it too.
            return not priors.MODEL_CALLEE.fullmatch(get_dotted_name(call.func).removesuffix(".to"))
        is_known = name in operations.TENSOR_METHODS or name in operations.ARRAY_METHODS
        scope = self.get_scope(call)
        return is_known and receiver.is_unknown and self._is_tensor_code(scope)

    def _call_container_method(
        self, evaluator: Evaluator, callee: ast.Attribute, container: Value, arguments: Arguments
    ) -> Value:
        match callee.attr, arguments.positional:
            case "append" | "insert" | "add", [*_, item]:
                evaluator.add_item(callee.value, None, item)
            case "extend" | "update", [items]:
                evaluator.add_item(callee.value, None, items.get_item())
            case "get" | "pop", _:
                keys = (x.value for x in arguments.call.args[:1] if isinstance(x, ast.Constant))
                return container.get_item(next((x for x in keys if isinstance(x, str)), None))
            case "values", _:
                return build_list(container.get_item())
            case "items", _:
                return build_list(build_container([(0, UNKNOWN), (1, container.get_item())]))
            case "copy" | "to" | "cuda", _:
                return container
        return UNKNOWN

    def _call_object(self, callee: Value, arguments: Arguments) -> Value:
        """Returns the result of calling a function, a class or an instance."""
        results = [TENSOR] if callee.list_library_classes() else []
        functions = [x for x in callee.references if isinstance(x, FUNCTION_NODES)]
        for definition in self._list_classes(callee):
            if definition in callee.references:
                results.append(instance := self._build_instance(definition))
                constructors = self.find_methods(definition, "__init__")
                for constructor in constructors:
                    self._call_with_arguments(constructor, arguments)
                if not constructors:  # a dataclass or a named tuple
                    self._set_fields(definition, instance, arguments)
            else:
                methods = self.find_methods(definition, "__call__")
                functions += methods or self.find_methods(definition, "forward")
        results += [self._call_with_arguments(x, arguments) for x in functions]
        result = join_values(results)
        is_opaque = result.is_unknown and callee.has_kind(Kind.MODULE)
        return result.add_kinds(Kind.TENSOR) if is_opaque else result

    def _set_fields(self, definition: ast.ClassDef, instance: Value, arguments: Arguments) -> None:
        names = (get_dotted_name(x.target) for x in definition.body if isinstance(x, ast.AnnAssign))
        fields = zip(names, arguments.positional, strict=False)
        for name, value in (*fields, *arguments.keywords.items()):
            self.set_attribute(instance, name or "", value)

    def _has_receiver(self, function: FunctionNode) -> bool:
        is_static = "staticmethod" in map(get_dotted_name, function.decorator_list)
        return isinstance(self.parents[function], ast.ClassDef) and not is_static

    def _call_with_arguments(self, function: FunctionNode, arguments: Arguments) -> Value:
        call = arguments.call
        self.callees[call].add(function)
        names = [x.arg for x in priors.list_parameters(function)]
        passes_self = names[:1] == ["self"] and "self" in map(get_dotted_name, call.args[:1])
        names = names[1:] if self._has_receiver(function) and not passes_self else names
        count = next((i for i, x in enumerate(call.args) if isinstance(x, ast.Starred)), None)
        positional_names = names[: len(names) - len(function.args.kwonlyargs)]
        values = dict(zip(positional_names, arguments.positional[:count], strict=False))
        values |= {name: x for name, x in arguments.keywords.items() if name and name in names}
        # Examples and tests pass CPU tensors to code that otherwise runs on the device.
        caller = self.get_scope(call)
        if self.is_module_code(function) and not self.is_module_code(caller):
            values = {name: _assume_device(x, Kind.HOST) for name, x in values.items()}
        elif isinstance(caller, PurePath) or self.is_test_code(caller):
            values = {name: _assume_device(x, Kind.CPU) for name, x in values.items()}
        return self._call_function(function, values)

    def _call_function(self, function: FunctionNode, arguments: Variables) -> Value:
        if self._call_depth > MAX_CALL_DEPTH:
            return UNKNOWN
        variables = {}
        for parameter in priors.list_parameters(function):
            value = arguments.get(parameter.arg, UNKNOWN)
            declared = self.evaluate_annotation(parameter.annotation)
            if value.is_unknown or (declared == PYTHON and not value.is_tensor):
                value = declared.add_kinds(value.kinds & ~Kind.NONE)
            variables[parameter.arg] = value
        if variables and self._has_receiver(function):
            owner = self.find_class(function)
            is_class = "classmethod" in map(get_dotted_name, function.decorator_list)
            if owner and not is_class:
                variables[next(iter(variables))] = self._build_instance(owner)
        results, key = self._results.setdefault(function, {}), tuple(variables.values())
        if key not in results and len(results) < MAX_CONTEXTS:
            results[key] = UNKNOWN  # the result of a recursive call
            result = self._execute_scope(function, function.body, variables)
            declared = self.evaluate_annotation(function.returns)
            results[key] = declared.add_kinds(result.kinds) if result.is_unknown else result
        return results.get(key) or _find_common_result(list(results.values()))


def _find_common_result(results: list[Value]) -> Value:
    """Returns the result for new arguments, if earlier results did not depend on the arguments."""
    is_generic = len({(x.is_tensor, x.items is None) for x in results}) > 1
    return UNKNOWN if is_generic else join_values(results)


def _assume_device(value: Value, kind: Kind) -> Value:
    """Removes the arrays of `kind` from the host. Those that are known as tensors stay tensors."""
    if value.items is not None:
        return value._replace(items=tuple((k, _assume_device(x, kind)) for k, x in value.items))
    if not value.has_kind(kind):
        return value
    kinds = value.kinds & ~(Kind.HOST | Kind.CPU | VARIATION)
    return Value(kinds | Kind.TENSOR if value.has_kind(Kind.CPU) else kinds)
