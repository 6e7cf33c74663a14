"""The response bodies of OpenAI's API."""

import time
import uuid
from collections.abc import Sequence

from keras_nanochat.generation.logprobs import parse_record
from keras_nanochat.server.choices import Delta
from keras_nanochat.server.jobs import DecodeJob
from keras_nanochat.server.schemas import ChatRequest
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer

type Payload = dict[str, object]


class PayloadBuilder:
    """Builds the body, or the streamed chunks, of one response."""

    def __init__(self, job: DecodeJob, model_name: str, tokenizer: NanochatTokenizer) -> None:
        self.job, self.tokenizer = job, tokenizer
        self.is_chat = isinstance(job.request, ChatRequest)
        chat_object = "chat.completion.chunk" if job.request.stream else "chat.completion"
        self._header: Payload = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self._started_indices: set[int] = set()

    def build_payload(self, deltas: Sequence[Delta], token_count: int | None = None) -> Payload:
        """Returns a chunk or a body. With the completion's `token_count`, it reports the usage."""
        payload = self._header | {"choices": list(map(self._build_choice, deltas))}
        if token_count is not None:
            prompt_count = sum(len(s.prompt) for s in self.job.sequences[:: self.job.request.n])
            payload["usage"] = {
                "prompt_tokens": prompt_count,
                "completion_tokens": token_count,
                "total_tokens": prompt_count + token_count,
            }
        return payload

    def _build_choice(self, delta: Delta) -> Payload:
        choice: Payload = {
            "index": delta.choice_index,
            "finish_reason": delta.finish_reason,
            "logprobs": self._build_logprobs(delta),
        }
        if not self.is_chat:
            return choice | {"text": delta.text}
        role = {} if delta.choice_index in self._started_indices else {"role": "assistant"}
        self._started_indices.add(delta.choice_index)
        key = "delta" if self.job.request.stream else "message"
        return choice | {key: role | {"content": delta.text}}

    def _build_logprobs(self, delta: Delta) -> Payload | None:
        records = self.job.sequences[delta.choice_index].logprob_records
        if records is None or self.job.top_count is None:
            return None
        entries = [parse_record(records[x.position], self.job.top_count) for x in delta.tokens]
        if self.is_chat:
            content = [
                self._build_chat_logprob(*token)
                | {"top_logprobs": [self._build_chat_logprob(*pair) for pair in alternatives]}
                for token, *alternatives in entries
            ]
            return {"content": content, "refusal": None}
        return {
            "tokens": [self._format_token(token.id) for token in delta.tokens],
            "token_logprobs": [pairs[0][1] for pairs in entries],
            "top_logprobs": [{self._format_token(i): x for i, x in pairs} for pairs in entries],
            "text_offset": [token.offset for token in delta.tokens],
        }

    def _build_chat_logprob(self, token_id: int, logprob: float) -> Payload:
        data = list(self.tokenizer.encoding.decode_single_token_bytes(token_id))
        return {"token": self._format_token(token_id), "logprob": logprob, "bytes": data}

    def _format_token(self, token_id: int) -> str:
        """Escapes the bytes of a partial character, so that distinct tokens stay distinct."""
        data = self.tokenizer.encoding.decode_single_token_bytes(token_id)
        return data.decode(errors="backslashreplace")
