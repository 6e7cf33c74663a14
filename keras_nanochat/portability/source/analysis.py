"""What the portability rules can ask about a project."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from keras_nanochat.portability.source import operations
from keras_nanochat.portability.source.bindings import Bindings, FunctionNode
from keras_nanochat.portability.source.definitions import Definitions
from keras_nanochat.portability.source.interpreter import Interpreter
from keras_nanochat.portability.source.steps import Steps
from keras_nanochat.portability.source.values import Value


class Program(Bindings):
    """The syntax trees of a project, with the value of each expression.

    Attributes:
        steps: Which code runs at every step.
        incomplete_paths: The files that are nested too deeply for the analysis.
    """

    def __init__(self, trees: Mapping[PurePath, Sequence[ast.Module]]) -> None:
        """The keys of `trees` start with the name of the project's directory."""
        super().__init__(trees)
        self._interpreter = Interpreter(Definitions(self))
        self.steps = Steps(self._interpreter)
        self.incomplete_paths = self._interpreter.incomplete_paths

    def get_value(self, node: ast.AST) -> Value:
        """Returns what is known about the result of the expression `node`."""
        return self._interpreter.get_value(node)

    def list_callees(self, call: ast.Call) -> list[FunctionNode]:
        """Returns the functions of the project that `call` can reach."""
        return list(self._interpreter.callees.get(call, ()))

    def is_module_code(self, node: ast.AST) -> bool:
        """Returns whether `node` is in a method of a `torch.nn.Module`."""
        return self._interpreter.definitions.is_module_code(self.get_scope(node))

    def is_tensor(self, node: ast.AST) -> bool:
        """Returns whether the code shows `node` to be a tensor that can be on the device."""
        return self.get_value(node).is_tensor

    def may_be_tensor(self, node: ast.AST) -> bool:
        """Returns whether `node` is a device tensor, or is unknown in a file that uses torch."""
        value = self.get_value(node)
        return value.is_tensor or (value.is_unknown and self.uses_torch(node))

    def get_tensor_method(self, node: ast.AST) -> str:
        """Returns the method's name if `node` is a call on a possible tensor, or else ""."""
        match node:
            case ast.Call(func=ast.Attribute() as callee) if not self.resolve_name(callee):
                return callee.attr * (
                    self.may_be_tensor(callee.value) and not self.list_callees(node)
                )
        return ""

    def get_operation(self, node: ast.AST) -> tuple[str, list[ast.expr]]:
        """Returns the name and the operands of a torch function or tensor method, or ("", [])."""
        if not isinstance(node, ast.Call):
            return "", []
        if (name := self.get_called_name(node)).startswith("torch."):
            name, receivers = operations.get_operation_name(name), []
        elif isinstance(node.func, ast.Attribute) and (name := self.get_tensor_method(node)):
            receivers = [node.func.value]
        else:
            return "", []
        return name.removesuffix("_"), [*receivers, *node.args, *(x.value for x in node.keywords)]
