"""The decoding API under `generate`, `chat`, evaluation and RL."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_nanochat import backends
from keras_nanochat.generation.detokenizer import ToolCallParser
from keras_nanochat.generation.model_runner import TokenSequences, get_model_runner
from keras_nanochat.generation.sampling import SamplingParameters
from keras_nanochat.generation.scheduler import NON_FINITE_MESSAGE, Scheduler, SequenceState, Token
from keras_nanochat.generation.shape_policy import ShapePolicy
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.model.kv_cache import PREFILL_CHUNK_SIZE
from keras_nanochat.utils.integers import check_range, round_up_to_bucket

MAX_BATCH_SIZE = 256  # on each replica
CPU_CACHE_BYTES = 2**32
DEVICE_CACHE_FRACTION = 0.2  # leaves memory for a growing KV cache, and for an optimizer


class Engine:
    """Decodes batches of prompts with a KV cache and a few compiled functions of fixed shapes.

    Engines of one model share those functions, and always use its current weights.

    Args:
        lm: A `NanochatCausalLM`.
        dtype: The compute dtype, "float32" or "bfloat16". By default, the dtype that the model was
            given, or else bfloat16 on an accelerator that has it.
        batch_size: The maximum number of sequences to decode at once. By default, what fits.
        max_prompt_length: Longer prompts are rejected. By default, the model's context length.
            Beyond that, each token attends to one context length of earlier tokens.
        tools: Whether to answer the model's calls to the calculator.

    Example:
    ```python
    lm = kn.from_preset()
    prompt = [lm.tokenizer.start_token_id, *lm.tokenizer.encode("The")]
    samples = kn.Engine(lm).generate([prompt], max_new_tokens=8, num_samples=2, seed=0)
    ```
    """

    def __init__(
        self,
        lm: LanguageModel,
        dtype: str | None = None,
        batch_size: int | None = None,
        max_prompt_length: float | None = None,
        tools: bool = True,
    ) -> None:
        if dtype not in (None, "float32", "bfloat16"):
            raise ValueError(f'dtype={dtype!r} must be "float32" or "bfloat16".')
        check_range("batch_size", 1 if batch_size is None else batch_size, 1, integer=True)
        self.lm, self.batch_size, self.tools = lm, batch_size, tools
        self.max_prompt_length = max_prompt_length or lm.backbone.max_sequence_length
        self.runner = get_model_runner(lm, dtype)

    def generate(
        self,
        prompts: TokenSequences,
        max_new_tokens: int | Sequence[int] = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        num_samples: int = 1,
        seed: int | Sequence[int] | None = None,
        stop_token_ids: Sequence[int] | str | None = "auto",
    ) -> list[list[int]]:
        """Samples continuations of prompts.

        Args:
            prompts: Lists of token ids, each normally starting with BOS.
            max_new_tokens: One limit for all prompts, or one for each.
            temperature: Divides the logits. 0 is greedy.
            top_k: Sample only among this many tokens of the highest probability.
            top_p: Sample only among the most probable tokens that make up this probability.
            num_samples: The number of samples for each prompt, which is prefilled only once.
            seed: Determines the samples, on either backend and for any batch size.
            stop_token_ids: By default BOS and `<|assistant_end|>`. None never stops early.

        Returns:
            The new ids of each sample, without its stop token. A prompt's samples are adjacent.

        Example:
        ```python
        (token_ids,) = kn.Engine(kn.from_preset()).generate([[1, 2, 3]], 8, temperature=0)
        ```
        """
        settings = max_new_tokens, temperature, top_k, top_p, num_samples, seed, stop_token_ids
        results = self.complete(prompts, *settings)
        return [[token.id for token in tokens if not token.stops] for tokens in results]

    def complete(self, prompts: TokenSequences, *args: Any, **kwargs: Any) -> list[list[Token]]:
        """Like `generate`, with each token's details.

        Args:
            prompts: Lists of token ids.
            *args: The other arguments of `generate`, as are `**kwargs`.

        Returns:
            A list of `Token`s for each sample, with its stop token.

        Example:
        ```python
        (tokens,) = kn.Engine(kn.from_preset()).complete([[1, 2, 3]], 8)
        sampled_ids = [token.id for token in tokens if token.sampled]
        ```
        """
        sequences = self.create_sequences(prompts, *args, **kwargs)
        results: list[list[Token]] = [[] for _ in sequences]
        for token in self.decode_sequences(sequences):
            results[token.row].append(token)
        return results

    def stream(self, prompts: TokenSequences, *args: Any, **kwargs: Any) -> Iterator[Token]:
        """Like `complete`, but yields the tokens as each compiled call returns them.

        Args:
            prompts: Lists of token ids.
            *args: The other arguments of `generate`, as are `**kwargs`.

        Returns:
            An iterator of `Token`s, whose `row` is the index of their sample.

        Example:
        ```python
        for token in kn.Engine(kn.from_preset()).stream([[1, 2, 3]], 8):
            print(token.row, token.id)
        ```
        """
        sequences = self.create_sequences(prompts, *args, **kwargs)
        return self.decode_sequences(sequences, is_streaming=True)

    def create_sequences(
        self,
        prompts: TokenSequences,
        max_new_tokens: int | Sequence[int] = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        num_samples: int = 1,
        seed: int | Sequence[int] | None = None,
        stop_token_ids: Sequence[int] | str | None = "auto",
    ) -> list[SequenceState]:
        """Checks the arguments of `generate`, and returns its sequences for a `Scheduler`."""
        checked_prompts = [self._check_prompt(*item) for item in enumerate(prompts)]
        limits: Any = max_new_tokens
        limits = limits if np.ndim(limits) else [limits] * len(checked_prompts)
        if len(limits) != len(checked_prompts):
            raise ValueError("max_new_tokens must be one number, or one for each prompt.")
        for limit in limits:
            check_range("max_new_tokens", limit, 0, integer=True)
        check_range("num_samples", num_samples, 1, integer=True)
        seeds = np.ravel(np.random.randint(2**31) if seed is None else seed).tolist()
        for value in seeds:
            check_range("seed", value, 0, integer=True)
        check_range("temperature", temperature, 0)
        check_range("top_k", top_k or 0, 0, integer=True)
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p={top_p} must be above 0 and at most 1.")
        vocabulary_size = self.runner.architecture.vocabulary_size
        top_k = min(top_k or vocabulary_size, vocabulary_size)
        sampling = SamplingParameters(temperature, top_k, top_p or 1)
        stop_ids = frozenset(resolve_stop_ids(self.lm, stop_token_ids))
        tokenizer = self.lm.tokenizer if self.tools and self.lm.preprocessor else None
        sequences: list[SequenceState] = []
        for index, (prompt, limit) in enumerate(zip(checked_prompts, limits, strict=True)):
            for sample_index in range(num_samples):
                rng = np.random.default_rng([index, sample_index, *seeds])
                tool = ToolCallParser(tokenizer) if tokenizer else None
                settings = limit, sampling, stop_ids, rng, tool
                sequences.append(SequenceState(len(sequences), prompt, *settings))
        return sequences

    def _check_prompt(self, index: int, prompt: Sequence[int]) -> list[int]:
        is_tensor = keras.ops.is_tensor(prompt)
        ids = keras.ops.convert_to_numpy(prompt) if is_tensor else np.array(prompt)
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise ValueError(
                f"Prompt {index} is {prompt!r:.60}, and must be a list of at least one token id. "
                "Pass a list of such lists, even for one prompt, or give text to `lm.generate`."
            )
        if len(ids) > self.max_prompt_length:
            raise ValueError(
                f"Prompt {index} has {len(ids):,} tokens, and is too long for a context of "
                f"{self.max_prompt_length:,} (max_prompt_length). Shorten it."
            )
        self.lm.backbone.check_ids(ids, f"Prompt {index}")
        return ids.tolist()

    def compute_max_batch_size(self, length: int) -> int:
        """Returns `batch_size`, or else how many sequences of `length` tokens fit in memory."""
        memory_bytes = backends.devices.get_device_info().memory_bytes or 0
        budget = DEVICE_CACHE_FRACTION * memory_bytes * backends.sharding.get_device_count()
        capacity = round_up_to_bucket(length, PREFILL_CHUNK_SIZE)
        cache_bytes = self.runner.compute_cache_bytes(capacity)
        limit = MAX_BATCH_SIZE * backends.sharding.get_replica_count()
        return self.batch_size or min(int(budget or CPU_CACHE_BYTES) // cache_bytes, limit)

    def decode_sequences(self, sequences: list[SequenceState], **options: bool) -> Iterator[Token]:
        """Yields the tokens of `sequences`. `options` are those of `ShapePolicy`."""
        sequences = [sequence for sequence in sequences if sequence.remaining_tokens]
        length = max((len(s.prompt) + s.remaining_tokens for s in sequences), default=1)
        policy = ShapePolicy(self.runner, self.compute_max_batch_size(length), **options)
        scheduler = Scheduler(policy)
        for sequence in sequences:
            scheduler.add_request(sequence)
        while scheduler.has_requests:
            tokens = scheduler.decode_tokens()
            if scheduler.failed_sequences:
                raise FloatingPointError(NON_FINITE_MESSAGE)
            yield from tokens


def resolve_stop_ids(
    lm: LanguageModel, stop_token_ids: Sequence[int] | str | None
) -> tuple[int, ...]:
    """Converts keras-hub's argument `stop_token_ids` to a tuple of ids."""
    if not isinstance(stop_token_ids, str):
        return () if stop_token_ids is None else tuple(map(int, stop_token_ids))
    if stop_token_ids != "auto" or lm.preprocessor is None:
        raise ValueError(
            f'stop_token_ids={stop_token_ids!r} must be token ids, None, or "auto", which '
            "needs a `preprocessor`."
        )
    return lm.tokenizer.end_token_id, lm.tokenizer.end_token2_id
