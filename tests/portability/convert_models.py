"""Modules for `convert`. A line that an error must name ends with a comment."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY_SIZE, WINDOW = 512, 3


class LanguageModel(nn.Module):
    """Has tied weights, a sliding window as an explicit mask, and its own loss."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(VOCABULARY_SIZE, 16), dropout
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, VOCABULARY_SIZE, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids, targets=None):
        x = functional.dropout(self.embedding(ids), self.dropout, self.training)
        heads = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mask = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril().triu(-WINDOW)
        y = functional.scaled_dot_product_attention(*heads, mask)
        logits = self.head(x + y.transpose(1, 2).flatten(2)) / 4
        if targets is None:
            return logits
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


class Expression(nn.Module):
    """Applies `function(self, x)` to the output of a linear layer."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function, self.call_count = nn.Linear(4, 4), function, 0
        self.table = torch.zeros(4)

    def forward(self, x):
        return self.function(self, self.linear(x))


class FlashAttention(nn.Linear):
    def forward(self, x, window_size):
        from flash_attn import flash_attn_func

        heads = super().forward(x).unflatten(-1, (2, 4))
        return flash_attn_func(
            heads, heads[:, :, :1], heads[:, :, 1:], causal=True, window_size=window_size
        )


def branch_on_data(module, x):
    return x if x.sum() > 0 else -x  # branch_on_data


def select_by_mask(module, x):
    return x[x > 0]  # select_by_mask


def call_missing_operator(module, x):
    return torch.special.airy_ai(x.detach()) + x  # call_missing_operator


def update_attribute(module, x):
    module.table.add_(x[0].detach())  # update_attribute
    return x


def count_calls(module, x):
    module.call_count += 1
    return x * module.call_count


class DoubleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def generate_batches(count=4, batch_size=8, length=8):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(VOCABULARY_SIZE, (count, batch_size, length + 1), generator=generator)
    return [(x[:, :-1].contiguous(), x[:, 1:].contiguous()) for x in ids]


def build_language_model():
    return LanguageModel(), generate_batches()


def build_flash_attention():
    return FlashAttention(8, 8), [(torch.randn(8, 8, 8), (2, 0))]
