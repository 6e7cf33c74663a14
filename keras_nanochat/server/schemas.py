"""The request bodies of OpenAI's API, their limits, and its errors."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from keras_nanochat.generation.chat import SAMPLING_DEFAULTS
from keras_nanochat.generation.sampling import TOP_COUNT

MAX_BODY_BYTES = 2**20
MAX_MESSAGE_COUNT = 4096
MAX_COMPLETION_TOKENS = 8192
MAX_CHOICES = 128  # prompts times `n`
MAX_STOP_COUNT, MAX_STOP_LENGTH = 16, 256
MAX_LOGPROB_COUNT = 2**18  # in one response

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# Parameters that cannot change the result. Unless `tool_choice` requires a call, text is valid.
IGNORED_PARAMETERS = {
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "include_obfuscation"),
    *("tools", "functions", "max_tool_calls"),
}
# Unsupported parameters, and the values with which they have no effect.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p"), (0,)),
    **dict.fromkeys(("best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("store", "background"), (False,)),
    "include": ([],),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "text": ({}, {"format": {"type": "text"}}),
}


class APIError(Exception):
    """An error that ends one request with the HTTP status `status`."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        default_type = "invalid_request_error" if status < 500 else "server_error"
        error_type = ERROR_TYPES.get(status, default_type)
        self.status = status
        self.body = {"error": dict(message=message, type=error_type, param=param, code=code)}


def _wrap_string(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _wrap_input(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _wrap_prompt(value: object) -> object:
    is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_token_ids else _wrap_string(value)


class Schema(pydantic.BaseModel):
    """Treats null as an omitted parameter, and rejects unknown parameters."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def check_parameters(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        values = {k: v for k, v in data.items() if v is not None and k not in IGNORED_PARAMETERS}
        for name, value in values.items():
            if name not in cls.model_fields and value not in NEUTRAL_VALUES.get(name, ()):
                message = f"{name:.100}={value!r:.100} is not supported. Remove it."
                raise APIError(400, message, name[:100], "unsupported_parameter")
        return values

    @classmethod
    def parse_body(cls, body: bytes) -> Self:
        """Returns the validated JSON `body`, or raises an APIError that names the parameter."""
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            param = ".".join(map(str, details["loc"])) or None
            raise APIError(400, f"{param or 'Request body'}: {details['msg']}.", param) from None


class StreamOptions(Schema):
    include_usage: StrictBool = False


type TokenLimit = Annotated[StrictInt, Field(ge=0, le=MAX_COMPLETION_TOKENS)]
type Messages = Annotated[list[Any], Field(max_length=MAX_MESSAGE_COUNT)]  # See `parse_messages`.
type TopCount = Annotated[StrictInt, Field(ge=0, le=TOP_COUNT)]
type StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class GenerationRequest(Schema):
    """The parameters of all endpoints. `top_k` and `ignore_eos` are extensions, as in vLLM."""

    model: str | None = None
    max_tokens: TokenLimit = SAMPLING_DEFAULTS["max_new_tokens"]
    temperature: Annotated[float, Field(ge=0, le=2)] = SAMPLING_DEFAULTS["temperature"]
    top_k: Annotated[StrictInt, Field(ge=-1)] = SAMPLING_DEFAULTS["top_k"]
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    n: Annotated[StrictInt, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[StopString], Field(max_length=MAX_STOP_COUNT), BeforeValidator(_wrap_string)
    ] = []
    ignore_eos: StrictBool = False
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()


class ChatRequest(GenerationRequest):
    """`truncation="auto"` is an extension, which drops the oldest messages as `chat` does."""

    messages: Messages
    max_completion_tokens: TokenLimit | None = None
    logprobs: StrictBool = False
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"


class ResponseRequest(GenerationRequest):
    input: Annotated[Messages, BeforeValidator(_wrap_input)]
    instructions: str = ""
    max_output_tokens: TokenLimit | None = None
    n: Literal[1] = 1
    truncation: Literal["auto", "disabled"] = "disabled"


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        list[str | Annotated[list[StrictInt], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_wrap_prompt),
    ]
    logprobs: TopCount | None = None
    echo: StrictBool = False
