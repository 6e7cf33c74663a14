"""Ports upstream's model to XLA in two changes, and prints what `check` and `port` report.

Usage: python benchmarks/port_upstream.py CHECKOUT_OF_KARPATHY_NANOCHAT

The checkout is imported and never modified. With torch_xla installed, the counts are its own.
"""

import argparse
import collections
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

VOCABULARY_SIZE, CONTEXT_LENGTH, TOKEN_COUNT = 64, 256, 8


def build_gpt() -> torch.nn.Module:
    """Returns a tiny model with random weights. Upstream's zeros would hide the attention."""
    from nanochat.gpt import GPT, GPTConfig

    sizes = {"n_layer": 2, "n_head": 2, "n_kv_head": 2, "n_embd": 32}
    model = GPT(GPTConfig(sequence_len=CONTEXT_LENGTH, vocab_size=VOCABULARY_SIZE, **sizes))
    model.init_weights()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


def attend_to_fixed_cache(query, keys, values, *, k, v, cache_seqlens, causal, window_size):
    """The first change: writes at positions that are tensors, and masks instead of slicing."""
    positions = cache_seqlens[:1].long() + torch.arange(query.shape[1], device=query.device)
    keys.index_copy_(1, positions, k)
    values.index_copy_(1, positions, v)
    distance = positions[:, None] - torch.arange(keys.shape[1], device=query.device)
    window = window_size[0] if window_size[0] >= 0 else keys.shape[1]
    heads = (x.transpose(1, 2) for x in (query, keys, values))
    mask = (distance >= 0) & (distance <= window)
    output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True)
    return output.transpose(1, 2)


class Decoder(torch.nn.Module):
    """Upstream's model with its KV cache, after the first `change_count` changes."""

    def __init__(self, change_count: int) -> None:
        super().__init__()
        self.gpt, self.change_count, self.cache = build_gpt(), change_count, None
        self.register_buffer("rotary", torch.stack([self.gpt.cos, self.gpt.sin]))

    @torch.no_grad()
    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        from nanochat import engine, flash_attention, gpt

        if self.cache is None:
            sizes = 1, 2, 2 * TOKEN_COUNT, 16, 2  # batch, heads, capacity, head size, layers
            self.cache = engine.KVCache(*sizes, token_ids.device, self.rotary.dtype)
        fixed_cache_attention = SimpleNamespace(flash_attn_with_kvcache=attend_to_fixed_cache)
        gpt.flash_attn = fixed_cache_attention if self.change_count else flash_attention.flash_attn
        if self.change_count >= 2:
            # The second change: gathers the rotary angles, so that their offset is always 0.
            offsets = torch.arange(token_ids.shape[1], device=token_ids.device)
            positions = self.cache.cache_seqlens[:1].long() + offsets
            self.gpt.cos, self.gpt.sin = self.rotary.index_select(2, positions)
            self.cache.get_pos = lambda: 0
        return self.gpt(token_ids, kv_cache=self.cache)


def build_decoding(change_count: int) -> tuple[torch.nn.Module, list]:
    return Decoder(change_count), list(torch.randint(VOCABULARY_SIZE, (TOKEN_COUNT, 1, 1)))


def build_training() -> tuple[torch.nn.Module, list]:
    return build_gpt(), [(x, x.roll(-1, 1)) for x in torch.randint(VOCABULARY_SIZE, (4, 2, 16))]


def build_original_decoding() -> tuple[torch.nn.Module, list]:
    return build_decoding(0)


def build_decoding_with_fixed_cache() -> tuple[torch.nn.Module, list]:
    return build_decoding(1)


def build_ported_decoding() -> tuple[torch.nn.Module, list]:
    return build_decoding(2)


def compute_logits(change_count: int) -> torch.Tensor:
    torch.manual_seed(0)
    model, batches = build_decoding(change_count)
    return torch.cat([model(batch) for batch in batches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", type=Path, help="a checkout of karpathy/nanochat")
    upstream = parser.parse_args().upstream.resolve()
    if not (upstream / "nanochat" / "gpt.py").exists():
        parser.error(f"{upstream} has no nanochat/gpt.py.")
    sys.path.insert(0, str(upstream))
    sys.modules["tensorflow"] = None  # keras-hub would import it, for nothing that is used here.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from keras_nanochat.portability import check, port

    counts = collections.Counter(finding["experiment"] for finding in check(upstream))
    print(f"check: {counts.total()} findings, {dict(counts.most_common())}")
    decodings = build_original_decoding, build_decoding_with_fixed_cache, build_ported_decoding
    for build in (build_training, *decodings):
        report = port(f"{__file__}:{build.__name__}")
        print(f"\n{build.__name__}, on {report['runtime']['description']}")
        for key in ("compilations", "host_reads"):
            print(f"  {key}: {[step[key] for step in report['steps']]}")
        for finding in report["findings"]:
            print(f"  {Path(finding['path']).name}:{finding['line']}: {finding['problem']}")
    error = (compute_logits(2) - compute_logits(0)).abs().max()
    print(f"\nThe largest difference between the ported logits and upstream's: {error:.1e}")
    sys.exit(int(not report["ok"] or not error < 1e-4))


if __name__ == "__main__":
    main()
