"""From a validated request to the sequences that the scheduler decodes."""

import dataclasses
import sys

from keras_nanochat.generation.chat import truncate_chat
from keras_nanochat.generation.detokenizer import parse_reply
from keras_nanochat.generation.engine import Engine
from keras_nanochat.generation.scheduler import SequenceState
from keras_nanochat.server.schemas import (
    MAX_CHOICES,
    MAX_LOGPROB_COUNT,
    APIError,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
)
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer


@dataclasses.dataclass
class DecodeJob:
    """One request's work.

    Attributes:
        request: Its parameters.
        sequences: One for each choice. The choices of a prompt are adjacent.
        prefixes: The text that each choice starts with, which is its prompt with `echo`.
        top_count: How many alternatives to report for each token, or None without `logprobs`.
        dropped_count: How many of the oldest messages were dropped.
    """

    request: GenerationRequest
    sequences: list[SequenceState]
    prefixes: list[str]
    top_count: int | None
    dropped_count: int = 0

    def __post_init__(self) -> None:
        if self.top_count is None:
            return
        token_count = sum(sequence.remaining_tokens for sequence in self.sequences)
        if (logprob_count := token_count * (1 + self.top_count)) > MAX_LOGPROB_COUNT:
            message = (
                f"The response may hold {logprob_count:,} log probabilities, and the limit is "
                f"{MAX_LOGPROB_COUNT:,}. Reduce n, max_tokens or the number of alternatives."
            )
            raise APIError(400, message, "logprobs")
        for sequence in self.sequences:
            sequence.logprob_records = []


def create_chat_job(request: ChatRequest, engine: Engine) -> DecodeJob:
    """Applies the chat template. Special tokens in the messages are encoded as ordinary text."""
    if not engine.lm.is_chat_model:
        message = "This is a base model without chat fine-tuning. Use /v1/completions."
        raise APIError(400, message, "model")
    if request.top_logprobs and not request.logprobs:
        raise APIError(400, "top_logprobs requires logprobs=true.", "top_logprobs")
    max_tokens = request.max_completion_tokens or request.max_tokens
    tokenizer, context_length = engine.lm.tokenizer, engine.lm.backbone.max_sequence_length
    messages = [
        {"role": m.role, "content": "".join(x.text for x in m.content)} for m in request.messages
    ]
    _restore_tool_calls(messages, tokenizer, context_length)
    limit = context_length if request.truncation == "auto" else sys.maxsize
    try:
        prompt, dropped_count = truncate_chat(messages, tokenizer, limit, max_tokens)
    except ValueError as error:
        raise APIError(400, str(error), "messages") from None
    sequences = _create_sequences(request, engine, [prompt], max_tokens, "messages")
    top_count = request.top_logprobs if request.logprobs else None
    return DecodeJob(request, sequences, [""] * request.n, top_count, dropped_count)


def create_completion_job(request: CompletionRequest, engine: Engine) -> DecodeJob:
    """Encodes each text after BOS. A prompt of token ids is used as it is."""
    if request.echo and request.logprobs is not None:
        message = "echo=true with logprobs is not supported. Score a prompt with `lm.score`."
        raise APIError(400, message, "echo", "unsupported_parameter")
    if len(request.prompt) * request.n > MAX_CHOICES:
        message = f"{len(request.prompt)} prompts times n={request.n} exceeds {MAX_CHOICES}."
        raise APIError(400, message, "n")
    tokenizer = engine.lm.tokenizer
    prompts = [
        [tokenizer.start_token_id, *tokenizer.encode(x)] if isinstance(x, str) else x
        for x in request.prompt
    ]
    sequences = _create_sequences(request, engine, prompts, request.max_tokens, "prompt")
    texts = [
        "" if not request.echo else x if isinstance(x, str) else tokenizer.decode(x)
        for x in request.prompt
    ]
    prefixes = [text for text in texts for _ in range(request.n)]
    return DecodeJob(request, sequences, prefixes, request.logprobs)


def _restore_tool_calls(
    messages: list[dict[str, str]], tokenizer: NanochatTokenizer, context_length: int
) -> None:
    """Parses the newest replies in place, because evaluating calls is slower than tokenizing.

    Parsing never halves a reply's token count, so the others cannot fit in `context_length`.
    """
    token_count = 0
    for message in reversed(messages):
        if message["role"] == "assistant":
            token_count += len(tokenizer.encode_document(message["content"]))
            if token_count > 2 * context_length:
                return
            message["content"] = parse_reply(message["content"])


def _create_sequences(
    request: GenerationRequest,
    engine: Engine,
    prompts: list[list[int]],
    max_tokens: int,
    param: str,
) -> list[SequenceState]:
    context_length = engine.lm.backbone.max_sequence_length
    if (length := max(map(len, prompts))) >= context_length:
        message = (
            f"The prompt has {length:,} tokens, and must be shorter than this model's context "
            f"length of {context_length:,}. Shorten it."
        )
        raise APIError(400, message, param, "context_length_exceeded")
    try:
        return engine.create_sequences(
            prompts,
            max_new_tokens=max_tokens,
            temperature=request.temperature if request.top_p else 0,
            top_k=max(request.top_k, 0),
            top_p=request.top_p or None,
            num_samples=request.n,
            seed=None if request.seed is None else request.seed % 2**64,
            stop_token_ids=None if request.ignore_eos else "auto",
        )
    except ValueError as error:
        raise APIError(400, str(error), param) from None
