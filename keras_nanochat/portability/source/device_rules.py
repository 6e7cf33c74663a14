"""Rules for code that assumes a CUDA device, or that omits what an XLA device needs."""

import ast
import re

from keras_nanochat.portability.source.analysis import Problems, Program
from keras_nanochat.portability.source.bindings import get_dotted_name
from keras_nanochat.portability.source.operations import is_transfer_to_device
from keras_nanochat.portability.source.values import Kind

KERNEL_PATTERN = re.compile(
    r"(flash_attn(_3|_interface)?|xformers|apex|bitsandbytes|cupy|transformer_engine)\..+"
    r"|triton\.jit|kernels\.get_kernel|torch\.utils\.cpp_extension\.CUDAExtension"
)
FLASH_FUNCTION = re.compile(r"flash_attn_\w*(func|kvcache)")
# Other functions, such as `is_available`, `manual_seed` and `empty_cache`, work without a GPU.
CUDA_CALLS = re.compile(
    r"torch\.cuda\.(synchronize|Stream|Event|CUDAGraph|graph|(current|default)_stream"
    r"|current_device|get_device_(name|properties|capability)|mem_get_info|reset_peak_memory_stats)"
)
CUDA_DEVICE = re.compile(r"cuda(:\d*)?")
HARDCODED_DEVICE = "cuda_tensor", "the device is hardcoded to CUDA, which TPU hosts lack"
FLOAT64 = "float64", "float64 silently becomes float32 on JAX"
TRAINING_CALL = re.compile(r"(?i)(.*\.)?((\w*opt\w*|\w*scaler)\.step|optimizer_step|backward)")
# Identifiers that show a file to select XLA, or to leave step boundaries to a library.
XLA_PATTERN = re.compile(r"(?<![a-z])(xla|tpu)(?![a-z])", re.IGNORECASE)
AUTOMATIC_BOUNDARY = re.compile(
    r"torch_xla\.(.*\.)?(compile|step|MpDeviceLoader|ParallelLoader|eager_mode)"
    r"|(accelerate|lightning\w*|pytorch_lightning)\..*"
)


def check_custom_kernel(program: Program, node: ast.expr) -> Problems:
    # Reported even under a CUDA guard, because a TPU needs its own optimized kernel.
    is_decorator = node in getattr(program.parents[node], "decorator_list", ())
    if callee := getattr(node, "func", node if is_decorator else None):
        name = program.resolve_name(callee)
        is_flash_attention = not name and FLASH_FUNCTION.fullmatch(getattr(callee, "attr", ""))
        if is_flash_attention or KERNEL_PATTERN.fullmatch(name):
            name = name or ast.unparse(callee)
            kind = "FlashAttention, a GPU kernel" if "flash_attn" in name else "a GPU kernel"
            yield "cuda_kernel", f"`{name}` uses {kind} that XLA cannot run"


def _is_cuda_literal(node: ast.AST | None) -> bool:
    if isinstance(node, ast.JoinedStr) and node.values:
        node = node.values[0]
    return isinstance(node, ast.Constant) and bool(CUDA_DEVICE.fullmatch(str(node.value)))


def check_device_variable(program: Program, node: ast.Constant | ast.JoinedStr) -> Problems:
    # A variable is reported at its assignment, not at each use.
    targets = getattr(program.parents[node], "targets", ()) if program.uses_torch(node) else ()
    variables = (x for x in targets if "device" in ast.unparse(x).lower())
    if any(all(map(_is_cuda_literal, program.list_values(x))) for x in variables):
        yield HARDCODED_DEVICE


def check_cuda_call(program: Program, node: ast.Call) -> Problems:
    name = program.get_called_name(node)
    method = getattr(node.func, "attr", "") if program.uses_torch(node) else ""
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    first_argument = node.args[0] if node.args else node
    if name == "torch.cuda.set_device":
        yield "set_device", f"`{name}` fails without CUDA"
    if CUDA_CALLS.fullmatch(name):
        yield "cuda_synchronize", f"`{name}` fails without CUDA"
    if method == "cuda" and not name:
        yield "cuda_tensor", "`.cuda()` fails without CUDA"
    if autocast := re.fullmatch(r"torch\.(cuda\.)?(amp\.)?autocast", name):
        is_for_cuda = autocast[1] or _is_cuda_literal(keywords.get("device_type", first_argument))
        if is_for_cuda and "enabled=False" not in map(ast.unparse, node.keywords):
            yield "cuda_autocast", "autocast for CUDA does not apply to tensors on XLA"
    backend = getattr(program.resolve_value(keywords.get("backend", first_argument)), "value", None)
    if name == "torch.distributed.init_process_group" and backend == "nccl":
        yield "nccl_backend", "the NCCL backend requires NVIDIA GPUs"
    sets_device = method == "to" or name in ("torch.device", "torch.set_default_device")
    devices = [first_argument] if sets_device else []
    if sets_device or name.startswith("torch."):
        devices += [keywords[key] for key in ("device", "map_location") if key in keywords]
    if any(map(_is_cuda_literal, devices)) and not _is_compared(program, node):
        yield HARDCODED_DEVICE


def _is_compared(program: Program, node: ast.AST) -> bool:
    """Returns whether `node` is only an operand of a comparison or of `isinstance`."""
    parent = program.parents.get(node)
    parent = program.parents[parent] if isinstance(parent, ast.Tuple) else parent
    tests_type = isinstance(parent, ast.Call) and ast.unparse(parent.func) == "isinstance"
    return tests_type or isinstance(parent, ast.Compare)


def check_unsupported_call(program: Program, node: ast.Call) -> Problems:
    name, keywords = program.get_called_name(node), {x.arg: x.value for x in node.keywords}
    if re.fullmatch(r"torch\.nn\.(parallel\.)?(DataParallel|data_parallel)", name):
        yield "data_parallel", "`DataParallel` silently uses one device under XLA"
    if name == "torch.nn.utils.rnn.pad_sequence":
        yield "pad_sequence", "the length varies by batch, and each length recompiles"
    if name.startswith("torch.optim.") and "fused=True" in map(ast.unparse, node.keywords):
        yield "fused_optimizer", "`fused=True` fails on XLA"
    if name == "torch.amp.GradScaler" and "enabled" not in keywords:
        yield "grad_scaler", "`GradScaler` forces a device sync every step"
    # A cast directly before a host transfer is intended for NumPy.
    moves_to_host = getattr(program.parents[node], "attr", "") in ("cpu", "numpy")
    is_cast = program.get_tensor_method(node) == "double" and not moves_to_host
    if is_cast or name == "torch.DoubleTensor":
        yield FLOAT64


def check_unsupported_constant(program: Program, node: ast.Attribute | ast.Name) -> Problems:
    name = program.resolve_name(node)
    if re.fullmatch(r"torch\.cuda\.\w+Tensor", name) and not _is_compared(program, node):
        yield "cuda_tensor", f"`{name}` fails without CUDA"
    if name == "torch.distributed.ReduceOp.AVG":
        yield "average_collective", "PyTorch/XLA's process group rejects `ReduceOp.AVG`"
    is_argument = isinstance(program.parents[node], ast.Call | ast.keyword)
    if name in ("torch.float64", "torch.double") and is_argument:
        yield FLOAT64


def check_silent_cpu(program: Program, node: ast.expr) -> Problems:
    parent = program.parents[node]
    if not (isinstance(parent, ast.If | ast.IfExp) and node is parent.test):
        return
    parts = (x for part in ast.walk(node) for x in ast.walk(program.resolve_value(part)))
    if "torch.cuda.is_available" not in {program.get_called_name(part) for part in parts}:
        return
    # The other device is in a branch, or is the earlier value of a variable that a branch assigns.
    operands = [x for x in ast.walk(parent) if not _is_compared(program, x)]
    assigned = [x for x in operands if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    values = (value for name in assigned for value in program.list_values(name) if value)
    operands += [x for value in values for x in ast.walk(value)]
    has_cpu = any(isinstance(x, ast.Constant) and x.value == "cpu" for x in operands)
    has_both = has_cpu and any(map(_is_cuda_literal, operands))
    if has_both and not program.file_mentions(program.get_path(node), XLA_PATTERN):
        yield "silent_cpu", "without CUDA this selects the CPU, so a TPU stays unused"


def check_step_boundary(program: Program, node: ast.Call) -> Problems:
    loop, path = program.find_loop(node), program.get_path(node)
    callee = get_dotted_name(node.func)
    is_training = loop and TRAINING_CALL.fullmatch(callee) and program.uses_torch(node)
    if not is_training or program.file_mentions(path, AUTOMATIC_BOUNDARY):
        return
    boundaries = [x for x in program.list_file_nodes(node) if _is_boundary(program, x)]
    is_backward = callee.endswith(".backward")
    if not (is_backward or boundaries):
        yield "step_boundary", "the training loop has no step boundary, so it recompiles"
    elif is_backward and program.get_scope(node) in map(program.get_scope, boundaries):
        # A boundary that follows the micro-batches is not a statement of their loop.
        blocks = {program.parents[program.parents[x]] for x in boundaries}
        if blocks.isdisjoint((loop, program.parents[program.parents[node]])):
            text = "micro-batches have no boundary between them, so they form one large graph"
            yield "step_boundary", text


def _is_boundary(program: Program, node: ast.AST) -> bool:
    name = program.get_called_name(node)
    has_barrier = name.endswith(".optimizer_step") and "True" in ast.unparse(node)
    return has_barrier or bool(re.fullmatch(r"torch_xla\.(.*\.)?(sync|mark_step)", name))


def check_early_optimizer(program: Program, node: ast.Call) -> Problems:
    model, _, method = get_dotted_name(node.func).rpartition(".")
    if not (model and method == "to" and is_transfer_to_device(method, node)):
        return
    weights = re.compile(rf"[^\w.]{re.escape(model)}\.(named_)?parameters")
    for other in program.scope_nodes[program.get_scope(node)]:
        if isinstance(other, ast.Call) and other.lineno < node.lineno:
            is_optimizer = program.get_called_name(other).startswith("torch.optim.")
            if is_optimizer and weights.search(ast.unparse(other)):
                yield "tied_weights", "this move replaces the optimizer's weights"


def _is_tie(program: Program, node: ast.AST) -> bool:
    match node:
        case ast.Assign(targets=[ast.Attribute() | ast.Subscript() as target], value=source):
            target_owner, source_owner = (ast.unparse(x).split(".")[0] for x in (target, source))
        case _:
            return False
    # An assignment between two owners transfers the weight to a replacement module, and is no tie.
    attributes = {getattr(x, "attr", "") for x in (target, source)}
    if attributes == {"weight"} and target_owner == source_owner:
        return True
    is_constructor = getattr(program.find_function(node), "name", "") == "__init__"
    is_new = ast.Call in map(type, ast.walk(program.resolve_value(source)))
    is_parameter = program.get_value(source).has_kind(Kind.PARAMETER) and not is_new
    is_module = program.is_module_code(node) and target_owner == "self"
    return is_parameter and is_constructor and is_module and getattr(target, "attr", "") != "data"


def check_tied_weights(program: Program, node: ast.expr) -> Problems:
    statement = program.parents[node]
    is_source = isinstance(statement, ast.Assign) and node is statement.value
    if not (is_source and program.uses_torch(node) and _is_tie(program, statement)):
        return
    nodes = [x for x in program.list_file_nodes(node) if isinstance(x, ast.Assign | ast.Call)]

    def list_calls(method: str) -> list[ast.Assign | ast.Call]:
        return [x for x in nodes if getattr(getattr(x, "func", None), "attr", "") == method]

    def follows_move(tie: ast.Assign | ast.Call) -> bool:
        moves = (x for x in list_calls("to") if x.lineno < tie.lineno)
        return program.get_scope(tie) in map(program.get_scope, moves)

    # After a move, any tie, or a call of the function that contains `node`, ties the weights again.
    ties = [x for x in nodes if _is_tie(program, x)]
    ties += list_calls(getattr(program.find_function(node), "name", "__init__"))
    if not any(map(follows_move, ties)):
        yield "tied_weights", "a later move to XLA unties these weights"
