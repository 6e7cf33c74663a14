"""The names that a project binds, and the functions and classes that they resolve to."""

import ast
import collections
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)
type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
type Scope = FunctionNode | PurePath  # A path is the global scope of a file or notebook.
CUDA_PATTERN = re.compile(r"(?<![a-z])(cuda|n?gpus?|nccl)(?![a-z])", re.IGNORECASE)
CUDA_DISABLED_PATTERN = re.compile(r"(?<![a-z])(no|disable)_?(cuda|gpu)", re.IGNORECASE)
DEVICE_LITERALS = {"'cuda'", "'cpu'"}
CONDITIONAL_TEST = re.compile(r"skip|require|mark\.")
EXIT_NODES = (ast.Return, ast.Raise, ast.Continue)
type Trees = Mapping[PurePath, Sequence[ast.Module]]  # Paths start with the project's directory.
type Definition = FunctionNode | ast.ClassDef
# A directory of the project with one of these names does not shadow the library.
LIBRARIES = ("torch", "numpy", "math", "random")
MODULE_BASE = re.compile(r"torch\.nn\..*|.*(Module|PreTrainedModel|ModelMixin)")
# Classes, files and directories whose tensors stay on the host.
HOST_CLASS = re.compile(r"Dataset|Transform(?!er)|data\.\w*Sampler|BatchSampler|Collat|Tokenizer")
HOST_PATH = re.compile(r"(\w+_)?(data(_?sets?|_?loaders?)?|transforms|augment\w*|preprocess\w*)")
TEST_PATH = re.compile(r"tests|test_\w+|\w+_test")


class Bindings:
    """Indexes the syntax trees of a project.

    Attributes:
        trees: The trees of each file. A notebook has one for each cell.
        parents: The parent of each node.
        scope_nodes: The nodes of each scope, without those of nested functions.
    """

    def __init__(self, trees: Trees) -> None:
        self.trees = trees
        self.parents: dict[ast.AST, ast.AST] = {}
        self.scope_nodes: dict[Scope, list[ast.AST]] = collections.defaultdict(list)
        self._scopes: dict[ast.AST, Scope] = {}
        self._imports: dict[tuple[Scope, str], str] = {}
        self._values: dict[tuple[Scope, str], list[ast.expr | None]] = {}
        self._file_imports: dict[PurePath, set[str]] = collections.defaultdict(set)
        for path, modules in trees.items():
            self._index_file(path, modules)
        for path in trees:
            self._inherit_imports(path)
        imports = ((path, name) for path in trees for name in self._file_imports[path])
        self._torch_paths = {path for path, name in imports if name.partition(".")[0] == "torch"}
        self.resolve_name = functools.cache(self._resolve_name)
        self.file_mentions = functools.cache(self._file_mentions)

    def _index_file(self, path: PurePath, modules: Sequence[ast.Module]) -> None:
        pending: collections.deque[tuple[ast.AST, Scope]]
        pending = collections.deque((module, path) for module in modules)
        while pending:
            node, scope = pending.popleft()
            self._scopes[node] = scope
            self.scope_nodes[scope].append(node)
            self._bind_name(node, scope, path)
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, ast.expr_context):
                    self.parents[child] = node
                    pending.append((child, node if isinstance(node, FUNCTION_NODES) else scope))

    def _bind_name(self, node: ast.AST, scope: Scope, path: PurePath) -> None:
        if isinstance(node, ast.alias):
            statement = self.parents[node]
            local_name = node.asname or node.name.split(".")[0]
            qualified_name = node.name if node.asname else local_name
            if isinstance(statement, ast.ImportFrom):
                qualified_name = f"{'.' * statement.level}{statement.module or ''}.{node.name}"
            self._imports[scope, local_name] = qualified_name
            self._file_imports[path].add(qualified_name)
        elif isinstance(node, ast.arg):
            self._values.setdefault((scope, node.arg), []).append(None)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            parent = self.parents[node]
            value = parent.value if isinstance(parent, ast.Assign | ast.AnnAssign) else None
            self._values.setdefault((scope, node.id), []).append(value)

    def _inherit_imports(self, path: PurePath) -> None:
        """Binds the imports that `from module import *` copies from the project's other files."""
        sources = [path]
        for source in sources:  # The list grows during the iteration.
            names = (x.split(".") for x in self._file_imports[source] if x.endswith(".*"))
            stems = {parts[-2] for parts in names}
            if stems:
                sources += [x for x in self.trees if x.stem in stems and x not in sources]
        for source in sources[1:]:
            for node in self.scope_nodes[source]:
                if isinstance(node, ast.alias) and node.name != "*":
                    name = node.asname or node.name.split(".")[0]
                    if (path, name) not in self._imports and (path, name) not in self._values:
                        self._imports[path, name] = self._imports[source, name]
                        self._file_imports[path].add(self._imports[source, name])

    def iterate_ancestors(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Yields `(ancestor, child)` pairs on the path from `node` to the root."""
        while parent := self.parents.get(node):
            yield parent, node
            node = parent

    def iterate_scopes(self, node: ast.AST) -> Iterator[Scope]:
        """Yields the scopes that enclose `node`, from the innermost function to the file."""
        scope = self._scopes[node]
        while not isinstance(scope, PurePath):
            yield scope
            scope = self._scopes[scope]
        yield scope

    def get_scope(self, node: ast.AST) -> Scope:
        """Returns the innermost function that encloses `node`, or else its file."""
        return self._scopes[node]

    def get_path(self, node: ast.AST | PurePath) -> PurePath:
        """Returns the file of `node`."""
        while not isinstance(node, PurePath):
            node = self._scopes[node]
        return node

    def find_function(self, node: ast.AST) -> FunctionNode | None:
        """Returns the innermost function that encloses `node`."""
        return None if isinstance(scope := self._scopes[node], PurePath) else scope

    def find_class(self, node: ast.AST | PurePath) -> ast.ClassDef | None:
        """Returns the innermost class that encloses `node`."""
        ancestors = () if isinstance(node, PurePath) else self.iterate_ancestors(node)
        return next((x for x, _ in ancestors if isinstance(x, ast.ClassDef)), None)

    def find_loop(self, node: ast.AST) -> ast.For | ast.While | None:
        """Returns the innermost loop, within the same function, that repeats `node`."""
        for parent, child in self.iterate_ancestors(node):
            if isinstance(parent, FUNCTION_NODES):
                break
            if isinstance(parent, ast.For | ast.While) and (
                child in parent.body or child is getattr(parent, "test", None)
            ):
                return parent
        return None

    def uses_torch(self, node: ast.AST | PurePath) -> bool:
        """Returns whether the file of `node` imports torch."""
        return self.get_path(node) in self._torch_paths

    def list_values(self, node: ast.AST) -> list[ast.expr | None]:
        """Returns every value that the variable `node` is assigned. None is an unknown value."""
        if not isinstance(node, ast.Name):
            return [None]
        return self._values.get(self._get_binding_key(node), [None])

    def resolve_value(self, node: ast.AST) -> ast.AST:
        """Returns the value of a variable that is assigned exactly once, or else `node`."""
        values = self.list_values(node)
        return (len(values) == 1 and values[0]) or node

    def _get_binding_key(self, node: ast.Name) -> tuple[Scope, str]:
        for scope in self.iterate_scopes(node):
            if (key := (scope, node.id)) in self._imports or key in self._values:
                break
        return key

    def _resolve_name(self, node: ast.AST, max_depth: int = 4) -> str:
        """Returns the qualified name of `node`, such as "torch.cuda.Stream", if it is imported."""
        if isinstance(node, ast.Attribute):
            return (base := self._resolve_name(node.value, max_depth)) and f"{base}.{node.attr}"
        if not isinstance(node, ast.Name):
            return ""
        if imported := self._imports.get(self._get_binding_key(node)):
            return imported
        value = self.resolve_value(node)
        return self._resolve_name(value, max_depth - 1) if max_depth and value is not node else ""

    def get_called_name(self, node: ast.AST) -> str:
        """Returns the qualified name of the imported function that `node` calls, or ""."""
        return self.resolve_name(node.func) if isinstance(node, ast.Call) else ""

    def list_file_nodes(self, node: ast.AST | PurePath) -> list[ast.AST]:
        """Returns all nodes in the file of `node`."""
        return [x for tree in self.trees[self.get_path(node)] for x in ast.walk(tree)]

    def _file_mentions(self, path: PurePath, pattern: re.Pattern) -> bool:
        """Returns whether an imported name or a short string in the file matches."""
        nodes = self.list_file_nodes(path)
        strings = (x.value for x in nodes if isinstance(x, ast.Constant))
        names = {self.resolve_name(x) for x in nodes if isinstance(x, ast.Attribute)}
        names |= {x for x in strings if isinstance(x, str) and " " not in x}
        return any(map(pattern.search, names | self._file_imports[path]))


def get_dotted_name(node: ast.AST) -> str:
    """Returns "a.b.c" for that expression. A part that is not an identifier is empty."""
    if isinstance(node, ast.Attribute):
        return f"{get_dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def is_cuda_guarded(bindings: Bindings, node: ast.AST) -> bool:
    """Returns whether `node` is guarded by a CUDA check or an exception handler."""
    for parent, child in bindings.iterate_ancestors(node):
        fields = (value for _, value in ast.iter_fields(parent))
        block = next((f for f in fields if isinstance(f, list) and child in f), [child])
        if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
            in_body = child is parent.body or block is parent.body
            if _implies_cuda(bindings, parent.test, in_body):
                return True
        preceding: list = block[: block.index(child)]
        conditions = preceding if isinstance(parent, ast.BoolOp) else []
        outcome = isinstance(getattr(parent, "op", None), ast.And)  # `or` continues after False.
        if any(_implies_cuda(bindings, condition, outcome) for condition in conditions):
            return True
        if isinstance(parent, ast.Try) and parent.handlers and block is parent.body:
            return True
        for sibling in preceding:
            if ast.unparse(getattr(sibling, "targets", [ast.Pass()])[0]) == "pytestmark":
                return bool(CUDA_PATTERN.search(ast.unparse(sibling)))
            exits = isinstance(sibling, ast.If) and isinstance(sibling.body[-1], EXIT_NODES)
            if exits and _implies_cuda(bindings, sibling.test, False):
                return True
        if isinstance(parent, ast.FunctionDef) and parent.name == "cuda":
            return True  # The finding is reported at the calls of this method.
        decorators = map(ast.unparse, getattr(parent, "decorator_list", ()))
        if any(CONDITIONAL_TEST.search(d) and CUDA_PATTERN.search(d) for d in decorators):
            return True
    return False


def _implies_cuda(bindings: Bindings, test: ast.AST, outcome: bool) -> bool:
    """Returns whether `test` evaluating to `outcome` implies that CUDA is available."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _implies_cuda(bindings, test.operand, not outcome)
    if isinstance(test, ast.BoolOp):
        return any(_implies_cuda(bindings, value, outcome) for value in test.values)
    match test:
        case ast.Compare(ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant("cpu")]):
            # The only other value of the variable may be "cuda".
            choice = bindings.resolve_value(test.left)
            if isinstance(choice, ast.IfExp) and outcome != isinstance(test.ops[0], ast.Eq):
                return {ast.unparse(choice.body), ast.unparse(choice.orelse)} == DEVICE_LITERALS
    parts = [bindings.resolve_name(bindings.resolve_value(n)) for n in ast.walk(test)]
    text = " ".join([ast.unparse(test), ast.unparse(bindings.resolve_value(test)), *parts])
    operator = test.ops[0] if isinstance(test, ast.Compare) else None
    is_negated = isinstance(operator, ast.NotEq | ast.NotIn | ast.Is | ast.Lt | ast.LtE)
    compares_to_zero = text.split()[1:3] == ["==", "0"]
    is_negated ^= bool(CUDA_DISABLED_PATTERN.search(ast.unparse(test)) or compares_to_zero)
    return bool(CUDA_PATTERN.search(text)) and outcome != is_negated


class Definitions(Bindings):
    """Adds the functions and classes of a project to its index.

    Attributes:
        functions: Every function and method.
        methods: The methods of each name, by class.
    """

    def __init__(self, trees: Trees) -> None:
        super().__init__(trees)
        nodes = [node for group in self.scope_nodes.values() for node in group]
        self.functions = [x for x in nodes if isinstance(x, FUNCTION_NODES)]
        classes = [x for x in nodes if isinstance(x, ast.ClassDef)]
        self._globals: dict[str, list[Definition]] = collections.defaultdict(list)
        self.methods: dict[str, dict[ast.AST, FunctionNode]] = collections.defaultdict(dict)
        self._subclasses: dict[ast.ClassDef, list[ast.ClassDef]] = collections.defaultdict(list)
        self._module_names = {x for path in self.trees for x in path.with_suffix("").parts}
        for node in (*self.functions, *classes):
            owner = self.parents[node]
            if isinstance(owner, ast.ClassDef) and isinstance(node, FUNCTION_NODES):
                self.methods[node.name][owner] = node
            elif not (isinstance(owner, ast.ClassDef) or self.find_function(node)):
                self._globals[node.name].append(node)
        # An evaluation script can have the name of a test file too, but has no test functions.
        tests = (x for x in self.functions if x.name.startswith("test_"))
        self._test_paths = {self.get_path(x) for x in tests if self._matches_path(x, TEST_PATH)}
        self.find_globals = functools.cache(self._find_globals)
        self.list_ancestors = functools.cache(self._list_ancestors)
        self.is_module_class = functools.cache(self._is_module_class)
        for definition in classes:
            for ancestor in self.list_ancestors(definition)[1:]:
                self._subclasses[ancestor].append(definition)

    def _find_globals(self, node: ast.AST) -> list[Definition]:
        """Returns the top-level functions and classes to which the name `node` can refer."""
        path, name = self.get_path(node), self.resolve_name(node)
        *modules, identifier = (name or get_dotted_name(node)).split(".")
        candidates = self._globals.get(identifier, [])
        if not name:
            local = [x for x in candidates if self.get_path(x) == path]
            is_imported = not local and (path, "*") in self._imports
            return [] if modules else candidates if is_imported else local
        if not modules or modules[0] in LIBRARIES:
            return []
        if modules[0] and modules[0] not in self._module_names:  # a package above the directory
            candidates = [x for x in candidates if self.get_path(x).stem == modules[-1]]

        def rank_candidate(candidate: Definition) -> tuple[int, int]:
            parts = self.get_path(candidate).with_suffix("").parts
            return len(set(parts) & set(modules)), len(set(parts) & set(path.parent.parts))

        return [max(candidates, key=rank_candidate)] if candidates else []

    def _list_ancestors(self, definition: ast.ClassDef) -> list[ast.ClassDef]:
        """Returns `definition`, and then its base classes in the project."""
        ancestors = [definition]
        for ancestor in ancestors:  # The list grows during the iteration.
            bases = (x for base in ancestor.bases for x in self.find_globals(base))
            ancestors += [x for x in bases if isinstance(x, ast.ClassDef) and x not in ancestors]
        return ancestors

    def list_relatives(self, definition: ast.ClassDef) -> list[ast.ClassDef]:
        """Returns `definition`, its base classes and its subclasses."""
        return self.list_ancestors(definition) + self._subclasses.get(definition, [])

    def find_methods(self, definition: ast.ClassDef, name: str) -> list[FunctionNode]:
        """Returns the method `name` of the class, and its overrides in subclasses."""
        owners = self.methods.get(name, {})
        inherited = [owners[x] for x in self.list_ancestors(definition) if x in owners][:1]
        subclasses = self._subclasses.get(definition, []) if name != "__init__" else []
        return inherited + [owners[x] for x in subclasses if x in owners]

    def _list_base_names(self, definition: ast.ClassDef) -> list[str]:
        bases = (base for x in self.list_ancestors(definition) for base in x.bases)
        return [self.resolve_name(base) or get_dotted_name(base) for base in bases]

    def _is_module_class(self, definition: ast.ClassDef | None) -> bool:
        """Returns whether `definition` derives from `torch.nn.Module`."""
        names = self._list_base_names(definition) if definition else []
        return any(map(MODULE_BASE.fullmatch, names))

    def is_module_code(self, node: ast.AST | PurePath) -> bool:
        """Returns whether `node` is in a class that derives from `torch.nn.Module`."""
        return self.is_module_class(self.find_class(node))

    def is_host_code(self, scope: Scope) -> bool:
        """Returns whether `scope` belongs to the input pipeline."""
        if self.is_module_class(owner := self.find_class(scope)):
            return False
        if owner and HOST_CLASS.search(" ".join([owner.name, *self._list_base_names(owner)])):
            return True
        return self._matches_path(scope, HOST_PATH) or "collate" in getattr(scope, "name", "")

    def is_test_code(self, scope: Scope) -> bool:
        """Returns whether `scope` is a unit test, or is in a file of them."""
        return self.get_path(scope) in self._test_paths and not self.is_module_code(scope)

    def _matches_path(self, scope: Scope, pattern: re.Pattern) -> bool:
        parts = self.get_path(scope).with_suffix("").parts
        return any(map(pattern.fullmatch, parts[1:]))  # The first is the project's directory.
