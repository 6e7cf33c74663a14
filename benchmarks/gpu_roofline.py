"""A roofline estimate of a program's time on a GPU, from the text of its optimized HLO.

A kernel takes the longest of three times: for its bytes, for its FLOPs, and for a launch. The L2
cache, overlap and host time are ignored. A loop of unknown length counts once, and a conditional
counts as its first branch.
"""

import collections
import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpu_compiler import GpuSpec

# Fractions of the peak rates that large kernels reach.
MATMUL_EFFICIENCY, ATTENTION_EFFICIENCY, MEMORY_EFFICIENCY = 0.72, 0.45, 0.8
MIN_KERNEL_SECONDS = 2.5e-6
ATTENTION_BACKWARD_RATIO = 2.5  # of the forward pass's FLOPs
OPCODES_WITHOUT_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "opt-barrier", "partition-id"),
}
SLICING_OPCODES = {"slice", "dynamic-slice", "gather"}
# For in-place opcodes: the index of the update among the operands, and the passes over it.
UPDATE_OPCODES = {"dynamic-update-slice": (1, 1), "scatter": (2, 2)}
COMPUTATION_PATTERN = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
INSTRUCTION_PATTERN = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<shape>\(.*?\)|\S+) (?P<opcode>[\w-]+)"
    r"\((?P<operands>.*?)\)(?P<attributes>.*)"
)


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def byte_count(self) -> float:
        bits = {"pred": 8, "token": 0}.get(self.dtype)
        bits = int(re.search(r"\d+", self.dtype)[0]) if bits is None else bits
        return math.prod(self.shape) * bits / 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    opcode: str
    outputs: list[Array]
    operands: list[str]
    attributes: str

    @property
    def byte_count(self) -> float:
        return sum(output.byte_count for output in self.outputs)

    def find_attribute(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match and match[1]


class Kernel(NamedTuple):
    group: str  # "matmul DTYPE", "attention", "scatter" or "elementwise"
    label: str
    launch_count: int
    byte_count: float  # of all launches, as is `seconds`
    seconds: float


type Computation = dict[str, Instruction]


def parse_hlo(text: str) -> dict[str, Computation]:
    """Returns the computations by name. The entry computation's name is "ENTRY"."""
    computations: dict[str, Computation] = {}
    for line in text.splitlines():
        if match := COMPUTATION_PATTERN.match(line):
            body = computations.setdefault("ENTRY" if match["entry"] else match["name"], {})
        elif match := INSTRUCTION_PATTERN.match(line):
            outputs = [
                Array(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
                for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", match["shape"])
            ]
            operands = re.findall(r"%([\w.-]+)", match["operands"])
            instruction = Instruction(match["opcode"], outputs, operands, match["attributes"])
            body[match["name"]] = instruction
    return computations


def _iterate_users(body: Computation, name: str) -> Iterator[tuple[Instruction, bool]]:
    """Yields the users of `name`, through bitcasts, and whether it is their first operand."""
    for user_name, user in body.items():
        if name in user.operands and user.opcode == "bitcast":
            yield from _iterate_users(body, user_name)
        elif name in user.operands:
            yield user, user.operands[0] == name


def count_fusion_bytes(body: Computation) -> float:
    """Counts only the accessed part of a sliced input, or of an output that is updated in place."""
    *_, root = body.values()
    total = root.byte_count
    for name, parameter in body.items():
        if parameter.opcode != "parameter":
            continue
        users = list(_iterate_users(body, name))
        update = next((x for x, is_first in users if is_first and x.opcode in UPDATE_OPCODES), None)
        if update:
            index, pass_count = UPDATE_OPCODES[update.opcode]
            total += pass_count * body[update.operands[index]].byte_count - parameter.byte_count
        elif users and all(is_first and x.opcode in SLICING_OPCODES for x, is_first in users):
            total += min(parameter.byte_count, sum(x.byte_count for x, _ in users))
        else:
            total += parameter.byte_count
    return total


def _estimate_matmul_seconds(call: Instruction, left: Array, gpu: GpuSpec) -> float:
    config = json.loads(call.find_attribute("backend_config=(.*)"))["gemm_backend_config"]
    contracted_axes = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
    contracted_size = math.prod(left.shape[int(axis)] for axis in contracted_axes)
    peak_flops = 2 * gpu.flops if left.dtype.startswith(("f8", "s8")) else gpu.flops
    if left.dtype == "f32" and gpu.capability >= (8, 0) and "HIGHEST" not in call.attributes:
        peak_flops = gpu.flops / 2  # TensorFloat-32
    elif left.dtype == "f32":
        peak_flops = 2e9 * gpu.clock_ghz * gpu.multiprocessor_count * gpu.lanes_per_multiprocessor
    flops = 2 * math.prod(call.outputs[0].shape) * contracted_size
    return flops / (MATMUL_EFFICIENCY * peak_flops)


def _estimate_attention_seconds(call: Instruction, query: Array, gpu: GpuSpec) -> float:
    batch_size, length, head_count, head_dim = query.shape
    window = min(int(call.find_attribute(r"attention_(?:forward|backward)_(\d+)")), length)
    flops = 4 * batch_size * head_count * head_dim * window * (length - window / 2)
    if call.find_attribute(r"(attention_backward)_\d"):
        flops *= ATTENTION_BACKWARD_RATIO
    return flops / (ATTENTION_EFFICIENCY * gpu.flops)


def iterate_kernels(
    computations: dict[str, Computation], gpu: GpuSpec, name: str = "ENTRY", launch_count: int = 1
) -> Iterator[Kernel]:
    """Yields the kernels of the computation `name`, which runs `launch_count` times."""
    body = computations[name]
    for instruction in body.values():
        if instruction.opcode in OPCODES_WITHOUT_KERNEL:
            continue
        callee = instruction.find_attribute(
            r"(?:calls|body|to_apply|branch_computations)=\{?%([\w.-]+)"
        )
        if instruction.opcode in ("while", "call", "conditional"):
            trip_count = int(instruction.find_attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
            yield from iterate_kernels(computations, gpu, callee, launch_count * trip_count)
            continue
        operands = [body[operand] for operand in instruction.operands]
        operand_bytes = sum(operand.byte_count for operand in operands)
        group, seconds, byte_count = "elementwise", 0.0, operand_bytes + instruction.byte_count
        if instruction.opcode == "fusion":
            opcodes = {x.opcode for x in computations[callee].values()}
            if "custom-call" in opcodes:  # a library call on slices of its operands
                kernels = iterate_kernels(computations, gpu, callee, launch_count)
                yield from (kernel for kernel in kernels if kernel.group != "elementwise")
                continue
            group = "scatter" if "scatter" in opcodes else group
            byte_count = count_fusion_bytes(computations[callee])
        elif "__cublas" in instruction.attributes:
            left = operands[0].outputs[0]
            group = f"matmul {left.dtype}"
            seconds = _estimate_matmul_seconds(instruction, left, gpu)
            byte_count = operand_bytes + instruction.outputs[0].byte_count  # without the workspace
        elif instruction.find_attribute(r"attention_(forward|backward)_\d"):
            group = "attention"
            seconds = _estimate_attention_seconds(instruction, operands[0].outputs[0], gpu)
        memory_seconds = byte_count / (MEMORY_EFFICIENCY * gpu.bytes_per_second)
        seconds = max(seconds, memory_seconds, MIN_KERNEL_SECONDS)
        source = instruction.find_attribute(r'op_name="([^"]*)') or instruction.opcode
        source = re.sub(r"layer_\d+", "layer", "/".join(source.split("/")[-2:]))
        label = f"{source} {' '.join(map(str, instruction.outputs))}"[:130]
        yield Kernel(group, label, launch_count, launch_count * byte_count, launch_count * seconds)


def list_kernels(hlo_text: str, gpu: GpuSpec) -> list[Kernel]:
    return list(iterate_kernels(parse_hlo(hlo_text), gpu))


def print_totals(kernels: list[Kernel], field: str, row_count: int | None = None) -> None:
    """Prints the time, bytes and launches for each value of `field`, slowest first."""
    rows = collections.defaultdict(list)
    for kernel in kernels:
        rows[getattr(kernel, field)].append(kernel)
    for key in sorted(rows, key=lambda key: -sum(x.seconds for x in rows[key]))[:row_count]:
        _, _, launch_counts, byte_counts, seconds = zip(*rows[key], strict=True)
        totals = f"{sum(seconds) * 1e3:10.2f} ms {sum(byte_counts) / 1e9:9.2f} GB"
        print(f"{totals} {sum(launch_counts):6d} x {key}")
    print()


def print_estimate(hlo_text: str, gpu: GpuSpec, row_count: int = 14) -> float:
    """Prints each group of kernels and the slowest passes over memory. Returns the seconds."""
    kernels = list_kernels(hlo_text, gpu)
    print_totals(kernels, "group")
    print_totals([x for x in kernels if x.group in ("elementwise", "scatter")], "label", row_count)
    return sum(kernel.seconds for kernel in kernels)
