"""Each source marks a line that has a finding with the names of its experiments."""

import re
import textwrap
from pathlib import Path

import pytest

from keras_nanochat.portability import check

pytestmark = pytest.mark.one_backend
CASES_DIRECTORY = Path(__file__).parents[3] / "shared" / "cases" / "pytorch"
IMPORTS = "import random\nimport numpy as np\nimport torch\nfrom torch import nn\n"
SOURCES = {
    "silent_cpu": """
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # silent_cpu
        use_gpu = not args.cpu and torch.cuda.is_available()
        target = "cpu"
        if use_gpu:  # silent_cpu
            target = "cuda"
        dtype = torch.half if torch.cuda.is_available() and target != "cpu" else torch.float
    """,
    "device_set_twice": """
        device = "cuda"  # cuda_tensor
        if rank:
            device = f"cuda:{rank}"  # cuda_tensor
        other_device = "cuda"
        if args.device:
            other_device = args.device
    """,
    "cuda_calls": """
        torch.cuda.set_device(0)  # set_device
        torch.cuda.amp.autocast(enabled=False)
        class Loss:
            def cuda(self):
                self.criterion.cuda()
        not torch.cuda.is_available() or torch.cuda.synchronize()
        torch.cuda.is_available() and torch.cuda.synchronize()
        torch.cuda.is_available() or torch.cuda.synchronize()  # cuda_synchronize
        kind = "cuda" if args.gpu else "cpu"
        scope = None if kind == "cpu" else torch.cuda.amp.autocast()
        scope = None if args.kind == "cpu" else torch.cuda.amp.autocast()  # cuda_autocast
    """,
    "training_loop": """
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)  # fused_optimizer
        scaler = torch.amp.GradScaler(device)  # grad_scaler
        for step, batch in enumerate(loader):
            loss = model(batch)
            if torch.isnan(loss):  # data_branch
                continue
            optimizer.step()  # step_boundary
            scheduler.step()
            print(f"{loss:.3f}")  # item_in_loop
            print(f"{step}")
    """,
    "ported_training_loop": """
        import torch_xla
        device = "cuda" if torch.cuda.is_available() else torch_xla.device()
        model.to(device)
        model.head.weight = model.embedding.weight
        for batch in loader:
            model(batch).backward()
            optimizer.step()
            torch_xla.sync()
    """,
    "xla_training_loops": """
        import torch_xla
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.to(device)  # tied_weights
        model.to(torch.bfloat16)
        other_model.to(device)
        corpus = torch.randint(9, (80,)).to(device)
        def get_batch(source, offset):
            return source[offset : offset + 10]  # dynamic_slice
        for offset in range(0, 80, 10):
            model(get_batch(corpus, offset)).backward()
            optimizer.step()
            torch_xla.sync()
        for index, batch in enumerate(loader):
            model(batch).backward()  # step_boundary
            if index % 8 == 7:
                optimizer.step()
                torch_xla.sync()
        for batch in loader:
            for micro_batch in batch:
                model(micro_batch).backward()  # step_boundary
            torch_xla.sync()
    """,
    "optimizer_step_without_barrier": """
        import torch_xla.core.xla_model as xm
        for batch in loader:
            model(batch).backward()
            xm.optimizer_step(optimizer)  # step_boundary
    """,
    "optimizer_step_with_barrier": """
        import torch_xla.core.xla_model as xm
        for batch in loader:
            model(batch).backward()
            xm.optimizer_step(optimizer, barrier=True)
    """,
    "tied_weights": """
        class Model(nn.Module):
            def __init__(self):
                self.head.weight = self.embedding.weight  # tied_weights
    """,
    "expert_routing": """
        class Dispatcher:
            def __init__(self, gates):
                self.sizes = (gates > 0).sum(0).tolist()  # item_in_loop

            def combine(self, outputs):
                parts = outputs.split(self.sizes)  # dynamic_slice
                normal = torch.distributions.Normal(outputs, 1)  # data_branch
                unchecked = torch.distributions.Normal(outputs, 1, validate_args=False)
                unchecked.log_prob(outputs)
                return normal.log_prob(outputs)  # data_branch

        class Router(nn.Module):
            def forward(self, x, padding_mask):
                for index, expert in enumerate(self.experts):
                    selected = (self.gate(x).argmax(-1) == index) & ~padding_mask
                    if selected.any():  # data_branch
                        x[selected] = 0  # boolean_mask
                        rows, columns = torch.where(selected)  # boolean_mask
                        selected = rows
                        x = expert(x[selected])
                x = x[:, padding_mask]  # boolean_mask
                keep_mask, mask_ids = select(x)
                x = x[keep_mask]  # boolean_mask
                x = x[mask_ids]
                return Dispatcher(x).combine(x)
    """,
    "forward": """
        class Model(nn.Module):
            def __init__(self):
                self.register_buffer("table", torch.ones(9))
                self.sizes = [1, 2]

            def forward(self, x, start_pos: int, scale=1.0):
                if self.table[0] == 0:  # data_branch
                    best, batch_size = x.max(), x.size(0)
                if self.sizes[0] == 0 or batch_size > 1:
                    x = x.clamp(0, best)  # item_in_loop
                width = int(x.size(1) * scale)
                x = x[:, :width]
                length = int((x != 0).sum(1).max())  # item_in_loop
                x = x[:, :length]  # dynamic_slice
                x = x * self.table[start_pos : start_pos + 1]  # dynamic_slice
                if width > 3 and x.shape[0] == len(x) and x.dtype == torch.half:
                    assert x.min() >= 0  # data_branch
                if self.training and random.random() < 0.1:  # python_branch
                    return x.median()  # cpu_fallback
                return self.config.mode()

            def decode(self, x, mask):
                is_valid = self.check and mask.all()
                if not is_valid:  # data_branch
                    count = mask.sum().item()  # item_in_loop
                return x.expand(max(count, 1), -1)  # dynamic_slice
    """,
    "provenance_through_calls": """
        def compare(x, threshold):
            return x.sum().item(), x > threshold  # item_in_loop

        def get_default(value, default):
            return default if value is None else value

        def flip(x, *others, reverse=False):
            return x.flip(0) if reverse else x

        class Model(nn.Module):
            def forward(self, x):
                total, selected = compare(flip(x, x > 0), 0)
                parts = {"rows": torch.cat([selected, selected]), "count": 3}
                if get_default(None, parts["count"]) > 1:
                    x = x[parts["rows"]]  # boolean_mask
                if get_default(None, x.sum()) > 1:  # data_branch
                    return self.table[:, :total]  # dynamic_slice
    """,
    "provenance_through_objects": """
        class Sampler:
            def update(self, logits): ...

        class Greedy(Sampler):
            def update(self, logits):
                self.history = logits.argmax(-1).tolist()  # item_in_loop
                return (logits > 0).all()

        class Unused:
            def update(self, logits):
                return logits.tolist()

        class Task:
            def __init__(self, model, sampler: Sampler):
                self.model, self.sampler = model, sampler

            def run(self, tokens):
                for _ in range(9):
                    if self.sampler.update(self.model(tokens)):  # data_branch
                        break
    """,
    "method_of_unknown_object": """
        class Streamer:
            def put(self, ids):
                self.ids = ids.tolist()  # item_in_loop

        def generate(model, ids, streamer):
            for _ in range(9):
                streamer.put(model(ids))
    """,
    "host_values": """
        def select_rows(table):
            return table[table[:, 0] > 0].tolist()

        for images, labels in loader:
            scores = model(images.to(device)).cpu()  # item_in_loop
            select_rows(scores)
            print(labels.tolist(), np.ones(3).item())
    """,
    "implicit_reads": """
        class Model(nn.Module):
            def forward(self, x, lengths):
                longest, order = lengths.max(), x.flatten().argsort()
                torch.zeros(2, longest, device=x.device)  # item_in_loop
                torch.zeros(2, x.size(1), device=x.device)
                torch.full((2,), longest, device=x.device)  # item_in_loop
                x[order[0]]  # item_in_loop
                x[order]
                for row in x.nonzero():  # boolean_mask
                    x[row[0]]  # item_in_loop
                x.fill_(longest)  # item_in_loop
                [1, 2, 3][:longest]  # item_in_loop
                [0] * longest  # item_in_loop
                max(longest, 1)  # item_in_loop
                torch.tensor([longest, longest])  # item_in_loop
                torch.equal(x, x)  # item_in_loop
                0 in lengths  # item_in_loop
                x.to("cpu")  # item_in_loop
                x.numpy()  # item_in_loop
                x.clamp(min=0 * longest, max=longest)
                rows = [row for row in x if row.any()]  # data_branch
                return (
                    x.sum(-1)
                    .tolist()  # item_in_loop
                )
    """,
    "varying_sizes": """
        class Model(nn.Module):
            def __init__(self):
                self.offset = 0

            def forward(self, x, counts, layer_past):
                self.queue[:, self.offset] = x  # dynamic_slice
                self.offset += 1
                x.repeat_interleave(counts)  # boolean_mask
                x.repeat_interleave(2)
                nn.functional.one_hot(counts)  # boolean_mask
                nn.functional.one_hot(counts, 9)
                keys, _ = layer_past
                torch.arange(keys.size(1), device=x.device)  # dynamic_slice
                keys = torch.cat([keys, x], 1)  # growing_cache
                torch.ones(random.randint(1, 9)).to(x.device)  # dynamic_slice
                count = counts.sum().item()  # item_in_loop
                if count > 3:
                    self.is_large = True
                uses_targets = True if random.random() < 0.5 else False
                if uses_targets:  # python_branch
                    x = x.tanh()
                for _ in range(count):  # python_branch
                    x = x.tanh()
    """,
    "layers": """
        class Model(nn.Module):
            def __init__(self, layer):
                self.block = nn.Sequential(nn.Linear(4, 4), nn.GLU())
                self.encoder = nn.TransformerEncoder(layer, 2)
                self.scales = nn.ParameterList([nn.Parameter(torch.ones(4))])
                self.scale = self.scales[0]  # tied_weights

            def forward(self, x, mask):
                x = self.block(x)  # cpu_fallback
                packed = nn.utils.rnn.pack_padded_sequence(x, [2, 1])  # packed_sequence
                packed, _ = self.recurrent_layer(packed)  # packed_sequence
                x, _ = nn.utils.rnn.pad_packed_sequence(packed)  # packed_sequence
                x = self.encoder(x, mask, is_causal=True)
                return self.encoder(x, mask)  # data_branch
    """,
    "host_operands": """
        class Model(nn.Module):
            def __init__(self):
                self.table, self.embedding = torch.ones(4, 4), nn.Embedding(4, 4)
                self.register_buffer("buffer", torch.ones(4, 4))

            def forward(self, x):
                x = x @ self.table  # host_operand
                x = x @ self.buffer + torch.ones(4)
                self.table[x.argmax(-1)]  # host_operand
                self.embedding(torch.arange(4))  # host_operand
                padding = torch.zeros(1, 4)
                torch.cat([x, padding.to(x.device)])
                padding[0] = x[0]  # item_in_loop
                if torch.cuda.is_available():
                    padding = padding.cuda()
                return torch.cat([x, padding])  # host_operand

        Model()(torch.ones(4, 4))
    """,
    "module_of_unknown_class": """
        def evaluate(checkpoint, loader):
            scorer = checkpoint.eval()
            for x in loader:
                total += float(scorer(x))  # item_in_loop
    """,
    "nested_loops": """
        for epoch in range(3):
            for batch in loader:
                for chunk in batch:
                    total = total + model(chunk)
                print(total)  # item_in_loop
            print(total)
    """,
    "rare_code": """
        def plot_batch(model, x):
            return model(x).tolist()

        def score_batch(model, x):
            return model(x.float()).tolist()

        def train(model, loader):
            for step, x in enumerate(loader):
                loss = model(x)
                if args.accumulate:
                    total += loss.item()  # item_in_loop
                if args.verbose:
                    print(loss.item())
                if loss > 9:  # data_branch
                    print("The loss is", loss)
                if step == 0:
                    score_batch(model, x)
    """,
    "helpers": """
        def select(x):
            return torch.nonzero(x), x.unique()  # boolean_mask

        def on_host(x, table):
            return np.unique(x), table[x > 0], x.cpu().nonzero()

        def init_weights(weight):
            weight[weight > 2] = 0

        class Images(torch.utils.data.Dataset):
            def read_labels(self, labels):
                return labels[labels > 0]
    """,
}


@pytest.mark.parametrize("name", SOURCES)
def test_rules_report_exactly_the_marked_lines(tmp_path, name):
    source = IMPORTS + textwrap.dedent(SOURCES[name])
    (tmp_path / "a.py").write_text(source)
    markers = enumerate((re.search(r"# (\w+)$", line) for line in source.split("\n")), 1)
    expected = [(line, match[1]) for line, match in markers if match]
    assert [(f["line"], f["experiment"]) for f in check(tmp_path)] == expected


def test_steps_are_followed_across_files(tmp_path):
    sources = {
        "train": "from lib.losses import score\nfor x in loader:\n    score(model(x))",
        "losses": "from .counts import count\ndef score(x):\n    return count(x)",
        "counts": "def count(x):\n    return x.item()\ndef unused(x):\n    return x.item()",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(f"import torch\n{source}")
    assert [(Path(f["path"]).name, f["line"]) for f in check(tmp_path)] == [("counts.py", 3)]


def test_evaluation_script_is_not_a_unit_test(tmp_path):
    for name, function in (("test_accuracy", "evaluate"), ("test_model", "test_output")):
        source = f"import torch\ndef {function}():\n    for x in loader:\n        model(x).item()"
        (tmp_path / f"{name}.py").write_text(source)
    assert [Path(f["path"]).stem for f in check(tmp_path)] == ["test_accuracy"]


def test_star_import_provides_imported_names(tmp_path):
    (tmp_path / "common.py").write_text("import torch as t")
    (tmp_path / "train.py").write_text("from common import *\nt.cuda.synchronize()")
    assert [(f["line"], f["experiment"]) for f in check(tmp_path)] == [(2, "cuda_synchronize")]


def test_deeply_nested_expression_raises(tmp_path):
    (tmp_path / "a.py").write_text(f"def add(x):\n    return {' + '.join('x' * 900)}")
    with pytest.raises(ValueError, match="nested too deeply"):
        check(tmp_path)


@pytest.mark.skipif(not CASES_DIRECTORY.exists(), reason="../shared/cases is absent")
def test_shared_cases_have_expected_findings():
    findings = check(CASES_DIRECTORY)
    lines = {path.stem: [] for path in CASES_DIRECTORY.glob("*.py")}
    for finding in findings:
        lines[Path(finding["path"]).stem].append(finding["line"])
    assert lines == {
        "device_set_twice": [5, 7],
        # Not reported: a last partial batch compiles once, and float16 and `torch.save` work.
        "mixture_of_experts": [4, 13, 14, 20, 23, 24, 25, 33, 39, 40, 47, 48, 49, 50, 51],
        "routing": [9, 10],
        "set_device": [6, 7],
        "silent_cpu": [2, 8],
        "tied_weights": [10],
    }
    assert "torch_xla.launch" in next(f["fix"] for f in findings if f["experiment"] == "set_device")
