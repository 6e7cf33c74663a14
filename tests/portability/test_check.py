import json
import re
import textwrap

import pytest

from keras_nanochat.cli.main import main
from keras_nanochat.portability import check

pytestmark = pytest.mark.one_backend

# Each line with an expected finding ends with a comment that names the experiment.
UNPORTABLE_SOURCE = """
import torch as t
import torch.distributed as dist
import triton
from flash_attn import flash_attn_func as fast
from torch import nn
from torch.cuda import synchronize as wait
from torch.nn.utils.rnn import pad_sequence

DEVICE = "cuda:0"  # cuda_tensor
wait()  # cuda_synchronize
alias = t.cuda
alias.Stream()  # cuda_synchronize
ids = t.cuda.LongTensor([1])  # cuda_tensor
x = t.zeros(3, device="cuda")  # cuda_tensor
x = x.to(DEVICE).cuda()  # cuda_tensor
if not t.cuda.is_available():
    x.to(f"cuda:{0}")  # cuda_tensor
wide = t.ones(3, dtype=t.float64)  # float64
model = nn.DataParallel(nn.ReLU())  # data_parallel
batch = pad_sequence([x])  # pad_sequence
dist.init_process_group("nccl")  # nccl_backend
dist.all_reduce(x, op=dist.ReduceOp.AVG)  # average_collective
with t.autocast("cuda"):  # cuda_autocast
    fast(x, x, x)  # cuda_kernel

@triton.jit  # cuda_kernel
def kernel(): ...

@t.jit.script
def halve(x):
    while x.sum() > 1:  # script_control_flow
        x = x / 2

class Block(nn.Module):
    def position(self):
        return self.count.item()  # item_in_loop

    def forward(self, x, past_key):
        if t.isnan(x).any():  # data_branch
            print(x.sum().item())
        self.position()
        keep = x > 0
        x = x[keep]  # boolean_mask
        where = x.nonzero()  # boolean_mask
        key = t.cat([past_key, x])  # growing_cache
        self.keys = t.cat([self.keys, x])  # growing_cache

def length(kv):
    return kv.cache_lengths[0].item()  # item_in_loop

for _ in range(9):
    ids = t.cat((ids, model(ids)))  # growing_cache
for batch in loader:
    total += loss_of(batch).item()  # item_in_loop
for _ in range(9):
    print(next(losses).item())  # item_in_loop
"""
PORTABLE_SOURCE = '''
"""torch.cuda.synchronize() and x.cuda() in a docstring."""
import numpy as np
import torch
from mine import cuda, flash_attn, pad_sequence

# torch.cuda.synchronize()
print("torch.cuda.synchronize()", "cuda")
cuda.synchronize()
flash_attn.flash_attn_func(pad_sequence([]))
device = "cuda" if torch.cuda.is_available() else "xla" if has_tpu else "cpu"
torch.cuda.manual_seed(0)
fast = torch.cuda.is_available()
if fast:
    torch.cuda.synchronize()
if device != "cuda":
    pass
else:
    x = x.cuda()
wait = torch.cuda.synchronize() if device == "cuda" else None
isinstance(x, torch.cuda.FloatTensor)
x.dtype == torch.float64
torch.cuda.synchronize()  # portability: ignore
torch.zeros(
    3, device="cuda"
)  # portability: ignore

def shadowed(torch):
    torch.cuda.synchronize()

@pytest.mark.requires_cuda
def test_on_gpu():
    x.cuda()

def for_numpy(x):
    return x.double().cpu().numpy()

def early():
    if not torch.cuda.is_available():
        return
    torch.cuda.set_device(0)

class Block(torch.nn.Module):
    def forward(self, x, mask=None):
        if mask is not None and x.shape[0] > 1 and self.training:
            x = x.masked_fill(x < 0, 0)
        if np.ones(3).sum() > 1 or torch.rand(1).item() < 0.5:
            raise ValueError(x.max().item())
        for layer in self.layers:
            x = torch.cat([x, layer(x)], dim=1)
        return torch.where(x > 0, x, 0)

for epoch in range(3):
    for step, batch in enumerate(loader):
        loss = model(batch)
        loss.backward()
        if step % 100 == 0:
            print(loss.item())
    print(loss.item())
'''


def build_notebook(*cells):
    cell_types = ["markdown" if cell.startswith("# ") else "code" for cell in cells]
    sources = [textwrap.dedent(cell).splitlines(keepends=True) for cell in cells]
    cell_dicts = [{"cell_type": k, "source": s} for k, s in zip(cell_types, sources, strict=True)]
    return json.dumps({"cells": cell_dicts, "nbformat": 4})


def run_check(capsys, *arguments):
    try:
        main(["check", *map(str, arguments)])
    except SystemExit as error:
        return error.code, *capsys.readouterr()
    return 0, *capsys.readouterr()


def test_each_rule_reports_expected_line(tmp_path, capsys):
    (tmp_path / "a.py").write_text(UNPORTABLE_SOURCE)
    markers = [
        (n, re.search(r"# (\w+)$", line)) for n, line in enumerate(UNPORTABLE_SOURCE.split("\n"), 1)
    ]
    status, stdout, _ = run_check(capsys, tmp_path, "--json")
    findings = json.loads(stdout)
    assert [(f["line"], f["experiment"]) for f in findings] == [(n, m[1]) for n, m in markers if m]
    assert status == 1 and findings == check(tmp_path)
    text = run_check(capsys, tmp_path)[1]
    assert f"{tmp_path / 'a.py'}:11: `torch.cuda.synchronize` fails" in text
    assert "Fix: Wait with" in text and "keras-nanochat lab cuda_synchronize" in text


def test_portable_code_has_no_findings(tmp_path, capsys):
    (tmp_path / "a.py").write_text(PORTABLE_SOURCE)
    (tmp_path / "b.py").write_text("def forward(x):\n    return x.item(), x.cuda(), x.double()")
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "pyvenv.cfg").touch()
    (tmp_path / "env" / "installed.py").write_text(UNPORTABLE_SOURCE)
    assert run_check(capsys, tmp_path, "--json")[:2] == (0, "[]\n")


def test_check_parses_notebooks_with_magics(tmp_path, capsys):
    cells = [
        "# torch.cuda.synchronize()",
        "!pip install \\\n  torch\n%matplotlib inline\nimport torch as t\nt.cat?",
        "%%bash\necho t.cuda.synchronize()",
        "%%time\nif True:\n    files = !ls\n    %time t.cuda.synchronize()",
    ]
    (tmp_path / "a.ipynb").write_text(build_notebook(*cells), "utf-8-sig")
    assert [(f["cell"], f["line"]) for f in check(tmp_path)] == [(4, 4)]
    assert "a.ipynb:cell 4:4: " in run_check(capsys, tmp_path / "a.ipynb")[1]


def test_check_reports_unreadable_files_and_continues(tmp_path, capsys):
    (tmp_path / "bom.py").write_text("import torch\r\ntorch.cuda.synchronize()", "utf-8-sig")
    (tmp_path / "old.py").write_text("\nprint 'hello'")
    (tmp_path / "latin.py").write_bytes(b"\n\n\nname = '\xe9'")
    (tmp_path / "truncated.ipynb").write_text('{"cells": [')
    status, stdout, stderr = run_check(capsys, tmp_path, "--json")
    assert status == 2 and [f["line"] for f in json.loads(stdout)] == [2]
    for message in (
        "old.py:2 is not valid",
        "latin.py cannot be read",
        "truncated.ipynb is not a",
    ):
        assert message in stderr
    with pytest.raises(ValueError, match="not valid Python"):
        check(tmp_path)


def test_check_rejects_path_without_source_files(tmp_path, capsys):
    for path, message in ((tmp_path, "contains no .py"), (tmp_path / "no", "does not exist")):
        status, _, stderr = run_check(capsys, path)
        assert status == 2 and message in stderr
