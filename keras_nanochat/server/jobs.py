"""The endpoints' jobs: from a validated request to sequences, and from their text to payloads."""

import asyncio
import codecs
import itertools
import sys
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from keras_nanochat.generation.chat import truncate_chat
from keras_nanochat.generation.detokenizer import parse_reply
from keras_nanochat.generation.engine import Engine
from keras_nanochat.generation.sampling import parse_record
from keras_nanochat.server import schemas
from keras_nanochat.server.choices import Choice, Delta
from keras_nanochat.server.schemas import MAX_CHOICES, MAX_LOGPROB_COUNT, APIError
from keras_nanochat.tokenizer.messages import parse_messages
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer

UTF8Decoder = codecs.getincrementaldecoder("utf-8")
type Payload = dict[str, Any]
type Event = Payload | str  # one server-sent event
type Logprobs = list[tuple[int, float]]  # (id, log probability) of a token and its alternatives


class DecodeJob:
    """One request's sequences. Each endpoint's subclass supplies the prompts and the format.

    Attributes:
        sequences: One for each of `choices`. Those of one prompt are adjacent.
        max_tokens: The limit on each choice's tokens.
        top_count: How many alternatives to report for each token, or None without `logprobs`.
        scored_prompts: The prompts whose log probabilities are needed in `prompt_records`.
        dropped_count: How many of the oldest messages were dropped.
        updated: The worker sets it when a choice has changed, or `error` has ended the job.
    """

    schema: type[schemas.GenerationRequest]
    id_prefix: str
    prompt_param: str
    object_types = "text_completion", "text_completion"  # of a body, and of a streamed chunk

    def __init__(self, request: Any, engine: Engine, model_name: str) -> None:
        self.request, self.lm, self.tokenizer = request, engine.lm, engine.lm.tokenizer
        self.context_length = engine.lm.backbone.max_sequence_length
        self.id, self.model_name = f"{self.id_prefix}{uuid.uuid4().hex}", model_name
        self.created, self.dropped_count = int(time.time()), 0
        self.max_tokens: int = request.max_tokens
        self.top_count: int | None = None
        self.scored_prompts: list[list[int]] = []
        self.prompt_records: list[np.ndarray] = []
        self.updated = asyncio.Event()
        self.error: APIError | None = None
        try:
            self.prompts = self.parse_request()
            self._check_lengths()
            self.sequences = engine.create_sequences(
                self.prompts,
                max_new_tokens=self.max_tokens,
                temperature=request.temperature if request.top_p else 0,
                top_k=max(request.top_k, 0),
                top_p=request.top_p or None,
                num_samples=request.n,
                seed=None if request.seed is None else request.seed % 2**64,
                stop_token_ids=None if request.ignore_eos else "auto",
            )
        except ValueError as error:
            raise APIError(400, str(error), self.prompt_param) from None
        for sequence in self.sequences:
            sequence.logprob_records = None if self.top_count is None else []
        # lm-eval drops the last token of an echoed prompt's choice, even if that is a stop token.
        settings = self.max_tokens, request.stop, bool(self.scored_prompts)
        self.choices = [Choice(i, self.tokenizer, *settings) for i in range(len(self.sequences))]

    def parse_request(self) -> list[list[int]]:
        """Returns the token ids of the prompts, and updates attributes such as `top_count`."""
        raise NotImplementedError

    def build_choice(self, delta: Delta) -> Payload:
        """Returns the entries of a choice that are particular to the endpoint."""
        raise NotImplementedError

    async def iterate_updates(self) -> AsyncIterator[list[Choice]]:
        """After each update, yields the choices that were unfinished before it."""
        choices = self.choices
        while choices:
            await self.updated.wait()
            self.updated.clear()
            if self.error:
                raise self.error
            updated_choices, choices = choices, [x for x in choices if not x.finish_reason]
            yield updated_choices

    def build_body(self) -> Payload:
        """Returns the response to a request that is not streamed, once its choices are finished."""
        payload = self._build_payload([choice.pop_delta() for choice in self.choices])
        return payload | {"usage": self.build_usage()}

    def build_start_events(self) -> list[Event]:
        return []

    def build_delta_event(self, delta: Delta) -> Event:
        return self._build_payload([delta])

    def build_end_events(self, error: APIError | None) -> list[Event]:
        if error:
            return [error.body, "[DONE]"]
        usage = self._build_payload([]) | {"usage": self.build_usage()}
        return [usage, "[DONE]"] if self.request.stream_options.include_usage else ["[DONE]"]

    def build_usage(self) -> Payload:
        prompt_count = sum(map(len, self.prompts))
        completion_count = sum(choice.token_count for choice in self.choices)
        return {
            "prompt_tokens": prompt_count,
            "completion_tokens": completion_count,
            "total_tokens": prompt_count + completion_count,
        }

    def parse_logprobs(self, delta: Delta) -> list[Logprobs]:
        """Returns the log probabilities at each token of `delta`."""
        records = self.sequences[delta.choice_index].logprob_records or []
        return [parse_record(records[x.position], self.top_count or 0) for x in delta.tokens]

    def format_token(self, token_id: int) -> str:
        """Escapes the bytes of a partial character, so that distinct tokens stay distinct."""
        data = self.tokenizer.encoding.decode_single_token_bytes(token_id)
        return data.decode(errors="backslashreplace")

    def _build_payload(self, deltas: Sequence[Delta]) -> Payload:
        choices = []
        for delta in deltas:
            choice: Payload = {"index": delta.choice_index, "finish_reason": delta.finish_reason}
            if delta.calculator_spans:
                choice["calculator_spans"] = delta.calculator_spans
            choices.append(choice | {"logprobs": None} | self.build_choice(delta))
        header = {"id": self.id, "created": self.created, "model": self.model_name}
        return header | {"object": self.object_types[self.request.stream], "choices": choices}

    def _check_lengths(self) -> None:
        if (length := max(map(len, self.prompts))) >= self.context_length:
            message = (
                f"The prompt has {length:,} tokens, and must be shorter than this model's context "
                f"length of {self.context_length:,}. Shorten it."
            )
            raise APIError(400, message, self.prompt_param, "context_length_exceeded")
        if self.top_count is None:
            return
        token_count = len(self.prompts) * self.max_tokens
        token_count += sum(map(len, self.scored_prompts))
        if (count := self.request.n * token_count * (1 + self.top_count)) > MAX_LOGPROB_COUNT:
            message = (
                f"The response may hold {count:,} log probabilities, and the limit is "
                f"{MAX_LOGPROB_COUNT:,}. Reduce max_tokens, or the prompts, n or alternatives."
            )
            raise APIError(400, message, "logprobs")


class ChatJob(DecodeJob):
    """A request to /v1/chat/completions."""

    schema: type[schemas.GenerationRequest] = schemas.ChatRequest
    id_prefix, prompt_param = "chatcmpl-", "messages"
    object_types = "chat.completion", "chat.completion.chunk"

    def parse_request(self) -> list[list[int]]:
        request = self.request
        if request.top_logprobs and not request.logprobs:
            raise APIError(400, "top_logprobs requires logprobs=true.", "top_logprobs")
        self.top_count = request.top_logprobs if request.logprobs else None
        return self.encode_messages(request.messages, request.max_completion_tokens)

    def encode_messages(self, messages: list[Any], max_tokens: int | None) -> list[list[int]]:
        """Returns the one prompt of `messages`. `max_tokens`, if set, replaces the request's."""
        if not self.lm.is_chat_model:
            message = "This is a base model without chat fine-tuning. Use /v1/completions."
            raise APIError(400, message, "model")
        self.max_tokens = self.max_tokens if max_tokens is None else max_tokens
        _restore_tool_calls(messages, self.tokenizer, self.context_length)
        limit = self.context_length if self.request.truncation == "auto" else sys.maxsize
        prompt, self.dropped_count = truncate_chat(messages, self.tokenizer, limit, self.max_tokens)
        return [prompt]

    def build_choice(self, delta: Delta) -> Payload:
        role = {"role": "assistant"} if delta.is_first else {}
        key = "delta" if self.request.stream else "message"
        choice: Payload = {key: role | {"content": delta.text}}
        if self.top_count is not None:
            content = [
                self._build_logprob(*token)
                | {"top_logprobs": [self._build_logprob(*pair) for pair in alternatives]}
                for token, *alternatives in self.parse_logprobs(delta)
            ]
            choice["logprobs"] = {"content": content, "refusal": None}
        return choice

    def _build_logprob(self, token_id: int, logprob: float) -> Payload:
        data = list(self.tokenizer.encoding.decode_single_token_bytes(token_id))
        return {"token": self.format_token(token_id), "logprob": logprob, "bytes": data}


class ResponseJob(ChatJob):
    """A request to /v1/responses, without stored state. Its output is one text."""

    schema, id_prefix, prompt_param = schemas.ResponseRequest, "resp_", "input"

    def parse_request(self) -> list[list[int]]:
        self._sequence_numbers = itertools.count()
        self._item_id, request = self.id.replace("resp_", "msg_"), self.request
        system = (
            [{"role": "system", "content": request.instructions}] if request.instructions else []
        )
        return self.encode_messages(system + request.input, request.max_output_tokens)

    def build_body(self) -> Payload:
        (choice,) = self.choices
        status = "completed" if choice.finish_reason == "stop" else "incomplete"
        return self._build_response(status, choice.text)

    def _build_response(self, status: str, text: str) -> Payload:
        usage, is_truncated = self.build_usage(), status == "incomplete"
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"id": self._item_id, "type": "message", "role": "assistant", "status": status}
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": [item | {"content": [part]}],
            "parallel_tool_calls": False,
            "tool_choice": "none",
            "tools": [],
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage["total_tokens"],
            },
        }

    def build_start_events(self) -> list[Event]:
        body: Payload = self._build_response("in_progress", "") | {"usage": None}
        [item] = body["output"]
        return [
            self._build_event("created", response=body | {"output": []}),
            self._build_event("in_progress", response=body | {"output": []}),
            self._build_event("output_item.added", item=item | {"content": []}, output_index=0),
            self._build_part_event("content_part.added", part=item["content"][0]),
        ]

    def build_delta_event(self, delta: Delta) -> Event:
        return self._build_part_event("output_text.delta", delta=delta.text, logprobs=[])

    def build_end_events(self, error: APIError | None) -> list[Event]:
        if error:  # The SDK raises only for the key "error", and the protocol has the other keys.
            return [self._build_event("", **error.body["error"] | error.body) | {"type": "error"}]
        body = self.build_body()
        [item] = body["output"]
        return [
            self._build_part_event("output_text.done", text=self.choices[0].text, logprobs=[]),
            self._build_part_event("content_part.done", part=item["content"][0]),
            self._build_event("output_item.done", item=item, output_index=0),
            self._build_event(body["status"], response=body),
        ]

    def _build_event(self, name: str, **fields: object) -> Payload:
        number = next(self._sequence_numbers)
        return {"type": f"response.{name}", "sequence_number": number} | fields

    def _build_part_event(self, name: str, **fields: object) -> Payload:
        location = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        return self._build_event(name, **location, **fields)


class CompletionJob(DecodeJob):
    """A request to /v1/completions."""

    schema, id_prefix, prompt_param = schemas.CompletionRequest, "cmpl-", "prompt"

    def parse_request(self) -> list[list[int]]:
        """Encodes each text after BOS. A prompt of token ids is used as it is."""
        request, tokenizer = self.request, self.tokenizer
        if len(request.prompt) * request.n > MAX_CHOICES:
            message = f"{len(request.prompt)} prompts times n={request.n} exceeds {MAX_CHOICES}."
            raise APIError(400, message, "n")
        prompts = [
            [tokenizer.start_token_id, *tokenizer.encode(x)] if isinstance(x, str) else x
            for x in request.prompt
        ]
        self.top_count = request.logprobs
        self.scored_prompts = prompts if request.echo and self.top_count is not None else []
        return prompts

    def build_choice(self, delta: Delta) -> Payload:
        index, prefix = delta.choice_index // self.request.n, ""
        prompt = self.request.prompt[index]
        if self.request.echo:
            prefix = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)
        choice: Payload = {"text": prefix + delta.text if delta.is_first else delta.text}
        if delta.calculator_spans:
            choice["calculator_spans"] = (np.array(delta.calculator_spans) + len(prefix)).tolist()
        if self.top_count is None:
            return choice
        ids = [token.id for token in delta.tokens]
        offsets = [len(prefix) + token.offset for token in delta.tokens]
        entries: list[Logprobs] = self.parse_logprobs(delta)
        if self.scored_prompts and delta.is_first:  # The first token has no log probability.
            ids, offsets = self.prompts[index] + ids, self._compute_offsets(index) + offsets
            records = self.prompt_records[index]
            entries = [[], *(parse_record(x, self.top_count) for x in records), *entries]
        alternatives = ({self.format_token(i): x for i, x in pairs} for pairs in entries)
        choice["logprobs"] = {
            "tokens": list(map(self.format_token, ids)),
            "token_logprobs": [pairs[0][1] if pairs else None for pairs in entries],
            "top_logprobs": [logprobs or None for logprobs in alternatives],
            "text_offset": offsets,
        }
        return choice

    def _compute_offsets(self, prompt_index: int) -> list[int]:
        """Returns the character offset of each token of a prompt."""
        chunks = self.tokenizer.encoding.decode_tokens_bytes(self.prompts[prompt_index][:-1])
        lengths = [len(text) for text in map(UTF8Decoder("replace").decode, chunks)]
        if lengths and isinstance(self.request.prompt[prompt_index], str):
            lengths[0] = 0  # BOS is not part of the text.
        return list(itertools.accumulate(lengths, initial=0))


def _restore_tool_calls(messages: list, tokenizer: NanochatTokenizer, context_length: int) -> None:
    """Parses the newest replies in place, because evaluating calls is slower than tokenizing.

    Parsing never halves a reply's token count, so the others cannot fit in `context_length`.
    """
    token_count = 0
    for index, message in reversed(list(enumerate(parse_messages(messages)))):
        if message.role == "assistant" and all(part.type == "text" for part in message.parts):
            token_count += len(tokenizer.encode_document(message.text))
            if token_count > 2 * context_length:
                return
            messages[index] = {"role": "assistant", "content": parse_reply(message.text)}
