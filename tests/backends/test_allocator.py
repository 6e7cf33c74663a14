"""Reuse of freed host memory between torch's micro-batches."""

import platform

import keras
import pytest
from helpers import run_script

# A new process, because glibc reuses any free 64 MB chunk that earlier tests left in the heap.
PAGE_FAULT_SCRIPT = """
import resource
import torch
from keras_nanochat.backends.torch import devices

def count_page_faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(20):
        bytearray(b"x") * 2**26
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

with devices.retain_freed_memory(torch.device("cpu")):
    inside = count_page_faults()
print(inside, count_page_faults())
"""


@pytest.mark.skipif(
    keras.backend.backend() != "torch" or platform.libc_ver()[0] != "glibc",
    reason="needs torch on glibc",
)
def test_torch_reuses_freed_memory_only_inside_the_block():
    inside, outside = map(int, run_script(PAGE_FAULT_SCRIPT).stdout.split())
    assert 5 * inside < outside
