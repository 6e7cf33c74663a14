"""Models for `port`. A line with an expected finding ends with the name of its experiment."""

import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from keras_nanochat.portability.tracing.worker import run_port


def collect_reports(use_xla):
    """Runs every model in this process, since importing torch takes most of a worker's time."""
    if not use_xla:
        sys.modules["torch_xla"] = None
    reports = {}
    for name in (x for x in globals() if x.startswith("build_")):
        try:
            reports[name.removeprefix("build_")] = run_port(f"{__file__}:{name}", {})
        except ValueError as error:
            reports[name.removeprefix("build_")] = {"error": str(error)}
    return reports


def generate_batches(*shape):
    return [torch.randn(*shape) for _ in range(4)]


class Clean(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        self.head = nn.Linear(16, 20)
        self.register_buffer("is_initialized", torch.tensor(False))
        self.first_call = True

    def forward(self, ids, targets):
        if self.first_call:  # A read in the first step alone is free in steady state.
            self.first_call = self.is_initialized.item()
        positions = torch.arange(ids.shape[1], device=ids.device)
        x = self.embedding(ids) + functional.one_hot(positions, 16).type_as(self.head.weight)
        x = x + 0.1 * torch.randn_like(x) * torch.ones(()).item()
        mask = torch.ones(ids.shape[1], ids.shape[1]).triu(1).bool().to(ids.device)
        logits = self.head(self.block(x, mask))
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), targets.flatten())}


def build_clean():
    print("This line is not part of the report.")
    ids = torch.randint(20, (3, 4, 6))
    return Clean(), [{"ids": x, "targets": x.roll(1, 1)} for x in ids]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def build_checkpointed():
    return Checkpointed(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)), generate_batches(8, 4)


class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight  # tied_weights
        self.register_buffer("cache", torch.zeros(1, 4))
        self.table = torch.ones(4, 4)

    def forward(self, x, lengths):
        x = self.second(self.first(x))
        self.cache = torch.cat([self.cache, x[:1].detach()])  # growing_cache
        total = (x @ self.cache.T).sum()
        length = lengths.max().item()  # item_in_loop
        total = total + x[:length].sum()  # dynamic_slice
        total = total + x[x > 0].sum()  # boolean_mask
        if total > 1e9:  # data_branch
            total = total / 2
        total = total + x.median()  # cpu_fallback
        total = total + functional.glu(x).sum()  # cpu_fallback
        total = total + torch.ones(lengths.min(), device=x.device).sum()  # item_in_loop
        total = total + torch.tensor([x.min(), x.max()], device=x.device).sum()  # item_in_loop
        lengths = lengths.type(torch.FloatTensor)  # item_in_loop
        total = total + x.gather(0, torch.zeros(1, 4).long()).sum()  # host_operand
        total = total + self.table[x.argmax(-1)].sum()  # host_operand
        total = total + torch.zeros_like(x).fill_(x.min().detach()).sum()  # item_in_loop
        return total + (x @ self.table).sum()  # host_operand


def build_faulty():
    return Faulty(), [(x, torch.tensor([1, 2 + i])) for i, x in enumerate(generate_batches(8, 4))]


class Aliased(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.alias = self.weight  # tied_weights

    def forward(self, x):
        return super().forward(x) @ self.alias


def build_aliased():
    return Aliased(), generate_batches(2, 4)


class Inference(nn.Linear):
    @torch.inference_mode()
    def forward(self, x):
        return torch.where(x > 0)


def build_inference():
    return Inference(4, 4), generate_batches(2, 4)


class LayerDrop(nn.Linear):
    def forward(self, x):
        step = getattr(self, "step", 0)
        self.step = step + 1
        for index in range(2):
            if index == 0 and step >= 2:  # python_branch
                continue
            x = super().forward(x)
        return x.tanh()


def build_layer_drop():
    return LayerDrop(4, 4), generate_batches(2, 4)


class OptionalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.step = Rotary(), 0

    def forward(self, x):
        self.step += 1
        if self.step > 2:  # python_branch
            x = self.block(x)
        return x.tanh()


def build_optional_block():
    return OptionalBlock(), generate_batches(8, 4)


def build_varying_lengths():  # dynamic_shapes
    return nn.Linear(4, 4), [torch.ones(2, 4), torch.ones(3, 4)]


class Sparse(nn.Linear):
    def forward(self, x):
        return torch.sparse.mm(x.to_sparse(), self.weight)  # unsupported_operator


def build_sparse():
    return Sparse(4, 4), generate_batches(4, 4)


class Decoder(nn.Linear):
    def forward(self, x):
        features = x
        for _ in range(3):  # These concatenations are in one graph.
            features = torch.cat([features, x], 1)
        for _ in range(3):
            x = torch.cat([x, super().forward(x[-1:])])  # growing_cache
            if x.isnan().any():  # data_branch
                break
        return x, features


def build_decoder():
    return Decoder(4, 4), generate_batches(2, 4)


class Recurrent(nn.Module):
    def __init__(self, is_packed):
        super().__init__()
        self.layer, self.is_packed = nn.GRU(4, 4), is_packed

    def forward(self, x):
        if self.is_packed:
            return self.layer(nn.utils.rnn.pack_padded_sequence(x, [2, 1]))[1]
        return torch.cat([x, self.layer(nn.utils.rnn.pad_sequence([x[0], x[1, :1]]))[0]])


def build_padded():
    return Recurrent(is_packed=False), generate_batches(2, 2, 4)


def build_packed():
    return Recurrent(is_packed=True), generate_batches(2, 2, 4)


class Rotary(nn.Module):
    """Computes angles with a matmul, for which bfloat16 is too coarse."""

    def forward(self, x):
        positions = torch.arange(1000.0, 1008.0, device=x.device)[:, None]
        return x * (positions @ torch.full((1, 4), 0.9, device=x.device)).cos()


class Accumulator(nn.Module):
    """Sums in bfloat16, in which XLA rounds each partial sum."""

    def forward(self, x):
        total = torch.full((5000,), 0.1, device=x.device).bfloat16().cumsum(0)[-1]
        return x * (total.float() - 499)


def build_imprecise():
    layers = nn.Linear(4, 4), Rotary(), Accumulator(), nn.Linear(4, 4)
    return nn.Sequential(*layers), generate_batches(8, 4)


class DeviceGradient(torch.autograd.Function):
    """The identity, with a gradient that is wrong on any device but the host."""

    @staticmethod
    def forward(context, x):
        context.scale = 1.0 if x.device == torch.device("cpu") else 2.0
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.scale


class Bottleneck(nn.Linear):
    def forward(self, x):
        return DeviceGradient.apply(super().forward(x))


def build_wrong_gradient():
    return nn.Sequential(nn.Linear(4, 4), Bottleneck(4, 4), nn.Linear(4, 4)), generate_batches(8, 4)


def build_failing():
    return Bottleneck(4, 4), [torch.ones(2, 5)]


def build_without_batches():
    return nn.Linear(4, 4), torch.ones(2, 4)
