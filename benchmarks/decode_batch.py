"""Times default CPU decoding on JAX beside upstream's, for each batch size up to 16.

    python benchmarks/decode_batch.py PATH_TO_NANOCHAT

Both models are in one process and their calls alternate, because a shared machine's speed drifts by
more within minutes than the ratios differ. A ratio is the median over these pairs of calls.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import decode
from harness import Job, measure_seconds

DEPTHS, BATCH_SIZES = (12, 16), range(1, 17)
PROMPT_LENGTH, NEW_TOKENS, PAIR_COUNT = 32, 32, 5


def measure_rows(depth: int, directory: Path) -> Iterator[str]:
    """Yields a Markdown table row for each batch size."""
    decoders = [
        decode.build_decoder(Job(depth, runtime, "", *[directory] * 3), depth, PROMPT_LENGTH)
        for runtime in ("upstream", "jax")
    ]
    for batch_size in BATCH_SIZES:
        calls = [functools.partial(decoder, batch_size, NEW_TOKENS) for decoder in decoders]
        calls[1]()  # compiles
        pairs = [[measure_seconds(call, 1, 0)[0] for call in calls] for _ in range(PAIR_COUNT)]
        speeds = [batch_size * NEW_TOKENS / statistics.median(x) for x in zip(*pairs, strict=True)]
        ratios = sorted(upstream_seconds / seconds for upstream_seconds, seconds in pairs)
        yield (
            f"| d{depth} | {batch_size} | {speeds[0]:.1f} | {speeds[1]:.1f} "
            f"| {statistics.median(ratios):.2f} | {ratios[0]:.2f} to {ratios[-1]:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("upstream", type=Path, help="a checkout of karpathy/nanochat")
    sys.path.insert(0, str(parser.parse_args().upstream))
    os.environ |= {"KERAS_BACKEND": "jax", "NANOCHAT_DTYPE": "float32"}
    print("| Model | Sequences | Upstream, tokens/s | JAX, tokens/s | Ratio | Range |")
    print(f"|{' --- |' * 6}")
    for depth in DEPTHS:
        with tempfile.TemporaryDirectory() as directory:
            for row in measure_rows(depth, Path(directory)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
