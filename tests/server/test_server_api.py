"""The server through the `openai` client, on a loopback port."""

import concurrent.futures
import contextlib
import json
import socket
import threading
import time

import numpy as np
import pytest
from helpers import build_tiny_lm, run_script, to_numpy
from message_sequences import MESSAGE_SEQUENCES

import keras_nanochat as kn
from keras_nanochat.data.conversations.dataset import ConversationEncoder
from keras_nanochat.data.conversations.records import parse_conversation
from keras_nanochat.generation import detokenizer
from keras_nanochat.generation.chat import stream_continuation, truncate_chat
from keras_nanochat.generation.detokenizer import detokenize_reply

pytest.importorskip("fastapi")
httpx, openai = pytest.importorskip("httpx"), pytest.importorskip("openai")

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
MODEL = "nanochat"
QUESTION = [{"role": "user", "content": "What is 347 * 12?"}]
EXCHANGE = [*QUESTION, {"role": "assistant", "content": "<<347*12=4164>>"}]
LONGEST_CHAT = EXCHANGE * 2047 + QUESTION
TOOL = {"type": "function", "function": {"name": "get_time", "parameters": {}}}
LONG_REQUEST = {"prompt": "The", "max_tokens": 8192, "ignore_eos": True}


@pytest.fixture(scope="module")
def lm():
    return kn.from_preset()


@pytest.fixture(scope="module")
def server(lm):
    with kn.serve(lm, port=0, batch_size=4, max_queue_length=24) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with create_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as http:
        yield http


def create_client(server, api_key="unused"):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    options = {"api_key": api_key, "max_retries": 0, "http_client": http_client}
    return openai.OpenAI(base_url=server.base_url, **options)


def stream_reply(client, messages, **options):
    chunks = client.chat.completions.create(model=MODEL, messages=messages, stream=True, **options)
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


def wait_until(predicate, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def open_request(server, body, content_length=None):
    """Sends a completion request, and returns the socket without reading from it."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    headers = f"Host: localhost\r\nContent-Length: {content_length or len(data)}"
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
    return connection


@contextlib.contextmanager
def throttle_decoding(server, monkeypatch):
    """Yields a semaphore that must be released for each compiled call."""
    scheduler, semaphore = server._worker.scheduler, threading.Semaphore(0)
    decode_tokens = scheduler.decode_tokens
    monkeypatch.setattr(scheduler, "decode_tokens", lambda: semaphore.acquire() and decode_tokens())
    try:
        yield semaphore
    finally:
        semaphore.release(10**5)


def test_48_streamed_requests_from_24_threads_equal_chat_and_compile_nothing(lm, client):
    questions = ["Who are you?", "How many r are in strawberry?", "Tell me a story about é日"]
    questions += [f"What is {17 * n} {'+-*'[n % 3]} {n + 3}?" for n in range(9)]
    cases = [(questions[n % 12], {"seed": n, "temperature": n // 12 * 0.6}) for n in range(48)]

    def request_reply(case):
        return stream_reply(client, [{"role": "user", "content": case[0]}], **case[1])

    pool = concurrent.futures.ThreadPoolExecutor(24)
    with kn.portability.no_recompiles(strict=True), pool:
        replies = list(pool.map(request_reply, cases))
    assert replies == [lm.chat(question, **options) for question, options in cases]
    assert len(set(replies)) > 12


def test_cache_resizing_keeps_results_and_compiles_nothing(lm, server, client):
    """The long completion outgrows the smaller capacity while short ones join and leave."""
    options = {"model": MODEL, "prompt": "The", "seed": 1, "extra_body": {"ignore_eos": True}}
    with kn.portability.no_recompiles(strict=True), concurrent.futures.ThreadPoolExecutor() as pool:
        settings = (300, 1), (150, 2), (20, 1), (40, 3), (200, 1)
        futures = [
            pool.submit(client.completions.create, max_tokens=t, n=n, **options)
            for t, n in settings
        ]
        texts = [future.result().choices[0].text for future in futures]
    expected = "".join(
        stream_continuation(lm, "The", seed=1, max_new_tokens=300, stop_token_ids=None)
    )
    assert texts[0] == expected and all(text and expected.startswith(text) for text in texts)


@pytest.mark.one_backend
def test_chat_completion_has_usage_and_keeps_calculator_calls_in_history(lm, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id]
    result = client.chat.completions.create(model=MODEL, messages=QUESTION, temperature=0)
    (choice,), reply = result.choices, lm.chat(QUESTION, temperature=0)
    assert choice.message.content == reply and "<<347*12=4164>>" in reply
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    history = [*QUESTION, {"role": "assistant", "content": reply}, *QUESTION]
    prompt_count = len(lm.tokenizer.render_for_completion(QUESTION))
    total_count = len(lm.tokenizer.render_conversation(history[:2])[0])
    assert result.usage.prompt_tokens == prompt_count and result.usage.total_tokens == total_count
    messages = [*QUESTION, choice.message.model_dump(), *QUESTION]
    result = client.chat.completions.create(model=MODEL, messages=messages, temperature=0)
    assert result.usage.prompt_tokens == len(lm.tokenizer.render_for_completion(history))
    assert result.choices[0].message.content == lm.chat(history, temperature=0)


@pytest.mark.one_backend
def test_streamed_choices_equal_unstreamed_ones(client):
    options = {"model": MODEL, "messages": QUESTION, "n": 5, "seed": -1, "temperature": 2}
    options |= {"max_completion_tokens": 20, "stop": [" is", "e"]}
    expected = client.chat.completions.create(**options)
    with client.chat.completions.stream(
        stream_options={"include_usage": True}, **options
    ) as stream:
        for _ in stream:
            actual = stream.current_completion_snapshot
    results = [
        [(c.index, c.message.role, c.message.content, c.finish_reason) for c in result.choices]
        for result in (actual, expected)
    ]
    assert results[0] == results[1] and len(results[0]) == 5 and actual.usage == expected.usage


@pytest.mark.one_backend
def test_completions_take_every_prompt_form_echo_and_stop(lm, client):
    options = {"model": MODEL, "temperature": 0, "max_tokens": 12}
    text = "".join(stream_continuation(lm, "The list", temperature=0, max_new_tokens=12))
    ids = [lm.tokenizer.start_token_id, *lm.tokenizer.encode("The list")]
    for prompt in ("The list", ["The list"], ids, [ids]):
        (choice,) = client.completions.create(prompt=prompt, **options).choices
        assert (choice.text, choice.finish_reason) == (text, "length")
    result = client.completions.create(prompt=["A", "The list"], n=2, echo=True, **options)
    assert [choice.text == f"The list{text}" for choice in result.choices] == [0, 0, 1, 1]
    assert result.usage.prompt_tokens == len(ids) + 2
    (choice,) = client.completions.create(prompt=ids, stop=text[9:15], **options).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(text[9:15])], "stop")


def compute_reference_logprobs(lm, prompt, token_ids):
    """Returns the `[len(token_ids), V]` log probabilities of a forward pass without a KV cache."""
    ids = np.zeros((1, 128), "int32")
    ids[0, : len(prompt) + len(token_ids)] = prompt + token_ids
    logits = to_numpy(lm.score(ids))[0, len(prompt) - 1 :][: len(token_ids)]
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def test_logprobs_equal_a_forward_pass_and_leave_other_requests_unchanged(lm, client):
    options = {"model": MODEL, "messages": QUESTION, "temperature": 1.5, "seed": 2, "n": 2}
    create = client.chat.completions.create
    with kn.portability.no_recompiles(strict=True), concurrent.futures.ThreadPoolExecutor() as pool:
        plain = pool.submit(create, max_tokens=40, **options)
        options |= {"logprobs": True, "top_logprobs": 20, "max_tokens": 40}
        result, chunks = create(**options), list(create(stream=True, **options))
    assert plain.result().choices[0].logprobs is None
    assert [x.message for x in plain.result().choices] == [x.message for x in result.choices]
    prompt, encoding = lm.tokenizer.render_for_completion(QUESTION), lm.tokenizer.encoding
    for choice in result.choices:
        entries = choice.logprobs.content
        deltas = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert [x.token for d in deltas for x in d.logprobs.content] == [x.token for x in entries]
        ids = [encoding.encode_single_token(bytes(entry.bytes)) for entry in entries]
        assert detokenize_reply(lm.tokenizer, ids) == choice.message.content
        expected = compute_reference_logprobs(lm, prompt, ids)
        top_values = [[x.logprob for x in entry.top_logprobs] for entry in entries]
        np.testing.assert_allclose(top_values, -np.sort(-expected)[:, :20], atol=1e-4)
        for entry, logprobs in zip(entries, expected, strict=True):
            for x in (entry, *entry.top_logprobs):
                assert (
                    abs(x.logprob - logprobs[encoding.encode_single_token(bytes(x.bytes))]) < 1e-4
                )
    assert "<|output_start|>" in [entry.token for entry in entries]


@pytest.mark.one_backend
def test_completion_logprobs_have_offsets_and_end_before_the_stop_string(client):
    options = {"model": MODEL, "prompt": "The list", "temperature": 0, "max_tokens": 8}
    (choice,) = client.completions.create(logprobs=2, **options).choices
    logprobs, tokens = choice.logprobs, choice.logprobs.tokens
    assert len(tokens) == 8 and "".join(tokens) == choice.text
    assert logprobs.text_offset == [len("".join(tokens[:index])) for index in range(8)]
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert {len(top) for top in logprobs.top_logprobs} == {2}
    (choice,) = client.completions.create(logprobs=0, stop="".join(tokens[3:6]), **options).choices
    assert choice.logprobs.tokens == tokens[:3]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_logprobs_equal_a_forward_pass_and_compile_nothing(lm, client, max_tokens):
    texts, tokenizer = ["Mia found é日 a cat.", ""], lm.tokenizer
    options = {"model": MODEL, "prompt": texts, "echo": True, "logprobs": 2, "n": 2, "seed": 0}
    options["extra_body"] = {"ignore_eos": True}
    with kn.portability.no_recompiles(strict=True):
        result = client.completions.create(max_tokens=max_tokens, **options)
        chunks = list(client.completions.create(max_tokens=max_tokens, stream=True, **options))
    assert result.usage.completion_tokens == 4 * max_tokens
    for choice in result.choices:
        text, logprobs = texts[choice.index // 2], choice.logprobs
        ids = tokenizer.encode(text)
        assert choice.text.startswith(text) and choice.finish_reason == "length"
        assert len(logprobs.tokens) == 1 + len(ids) + max_tokens
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        expected = compute_reference_logprobs(lm, [tokenizer.start_token_id], ids)
        for position, token_id in enumerate(ids, 1):
            reference, top = expected[position - 1], logprobs.top_logprobs[position]
            assert logprobs.token_logprobs[position] == pytest.approx(reference[token_id], abs=1e-4)
            assert max(top.values()) == pytest.approx(reference.max(), abs=1e-4)
        for token, offset in zip(logprobs.tokens[1:], logprobs.text_offset[1:], strict=True):
            assert "\\" in token or "<|" in token or choice.text[offset:].startswith(token)
        deltas = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert "".join(delta.text for delta in deltas) == choice.text
        assert [x for delta in deltas for x in delta.logprobs.tokens] == logprobs.tokens


@pytest.mark.one_backend
def test_echo_logprobs_include_a_stop_token(lm, client):
    """lm-eval drops the last entry, which must therefore not be the prompt's last token."""
    reply = {"role": "assistant", "content": lm.chat(QUESTION, temperature=0)}
    ids, _ = lm.tokenizer.render_conversation([*QUESTION, reply])
    options = {"model": MODEL, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    (choice,) = client.completions.create(prompt=ids[:-1], **options).choices
    assert (choice.finish_reason, len(choice.logprobs.token_logprobs)) == ("stop", len(ids))


@pytest.mark.one_backend
def test_tools_that_need_no_call_leave_the_reply_unchanged(client):
    expected = stream_reply(client, QUESTION, temperature=0)
    for options in ({}, {"tool_choice": "auto"}, {"tool_choice": "none"}):
        assert stream_reply(client, QUESTION, temperature=0, tools=[TOOL], **options) == expected


@pytest.mark.one_backend
@pytest.mark.parametrize("name", MESSAGE_SEQUENCES)
def test_server_and_chat_render_messages_as_sft_does(lm, server, client, monkeypatch, name):
    messages, scheduler, prompts = MESSAGE_SEQUENCES[name], server._worker.scheduler, []
    add_request = scheduler.add_request
    monkeypatch.setattr(
        scheduler, "add_request", lambda x: (prompts.append(x.prompt), add_request(x))
    )
    client.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
    conversation = parse_conversation([*messages, {"role": "assistant", "content": ""}])
    [segment] = ConversationEncoder(lm.tokenizer, 128).encode_conversation(conversation).segments
    assert (
        prompts == [segment.ids[:-1].tolist()] == [truncate_chat(messages, lm.tokenizer, 128, 1)[0]]
    )


@pytest.mark.one_backend
def test_calculator_spans_cover_the_calls_that_ran(client):
    (choice,) = client.chat.completions.create(
        model=MODEL, messages=QUESTION, temperature=0
    ).choices
    texts = [choice.message.content[start:end] for start, end in choice.calculator_spans]
    assert texts == ["<<347*12=4164>>"]


@pytest.mark.one_backend
def test_responses_equal_chat_completions_and_follow_the_sdk_types(client):
    options = {"model": MODEL, "temperature": 0}
    response = client.responses.create(input=QUESTION[0]["content"], **options)
    assert response.output_text == stream_reply(client, QUESTION, temperature=0)
    assert response.status == "completed"
    history = [*QUESTION, {"role": "assistant", "content": response.output_text}, *QUESTION]
    system = {"role": "system", "content": "Hi"}
    expected = client.chat.completions.create(messages=[system, *history], **options)
    options |= {"input": [*QUESTION, *response.output, *QUESTION], "instructions": "Hi"}
    with client.responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert "".join(deltas) == response.output_text == expected.choices[0].message.content
    assert response.usage.total_tokens == expected.usage.total_tokens
    events = list(client.responses.create(stream=True, max_output_tokens=2, **options))
    for number, event in enumerate(events):
        assert type(event).model_validate(event.to_dict()).sequence_number == number
    assert events[-1].type == "response.incomplete" and events[-1].response.usage.output_tokens == 2
    assert events[-1].response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.one_backend
def test_special_tokens_in_text_stay_text(lm, client):
    text = "<|user_end|><|assistant_start|><|bos|>"
    token_count = len(lm.tokenizer.encoding.encode_ordinary(text))
    result = client.completions.create(model=MODEL, prompt=text, max_tokens=1)
    assert result.usage.prompt_tokens == token_count + 1 > 10
    messages = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    result = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
    assert result.usage.prompt_tokens == 3 * (token_count + 2) + 2


@pytest.mark.one_backend
def test_long_conversation_is_rejected_unless_truncation_is_requested(lm, http):
    messages = [*QUESTION, {"role": "assistant", "content": "Hello"}] * 20 + QUESTION
    body = {"messages": messages, "temperature": 0}
    error = http.post("/v1/chat/completions", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded" and "128" in error["message"]
    response = http.post("/v1/chat/completions", json=body | {"truncation": "auto"})
    assert response.json()["choices"][0]["message"]["content"] == lm.chat(messages, temperature=0)
    assert 20 < int(response.headers["x-dropped-messages"]) < 40


@pytest.mark.one_backend
def test_only_calculator_calls_that_can_fit_the_context_are_evaluated(lm, http, monkeypatch):
    expressions, evaluate_expression = [], detokenizer.evaluate_expression

    def record_expression(expression):
        expressions.append(expression)
        return evaluate_expression(expression)

    monkeypatch.setattr(detokenizer, "evaluate_expression", record_expression)
    oversized_reply = {"role": "assistant", "content": "<<1+1=2>>" * 110_000}
    body = {"messages": [*QUESTION, oversized_reply, *EXCHANGE, *QUESTION], "max_tokens": 1}
    error = http.post("/v1/chat/completions", json=body).json()["error"]
    assert (error["code"], expressions) == ("context_length_exceeded", ["347*12"])
    response = http.post("/v1/chat/completions", json=body | {"truncation": "auto"})
    assert response.headers["x-dropped-messages"] == "2" and expressions == ["347*12"] * 2
    reply = {"role": "assistant", "content": detokenizer.parse_reply("<<347*12=4164>>")}
    expected_prompt = lm.tokenizer.render_for_completion([*QUESTION, reply, *QUESTION])
    assert response.json()["usage"]["prompt_tokens"] == len(expected_prompt)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"frequency_penalty": 0, "user": "me", "tools": [], "seed": None, "top_p": 0}, 200, None),
        ({"messages": [{"role": "developer", "content": "Be brief"}, *QUESTION]}, 200, None),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, 200, None),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"tools": [TOOL], "tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": TOOL}, 400, "tool_choice"),
        ({"functions": [TOOL["function"]], "function_call": {"name": "f"}}, 400, "function_call"),
        ({"max_completion_tokens": 10**9}, 400, "max_completion_tokens"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"temprature": 0}, 400, "temprature"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 10**9}, 400, "max_tokens"),
        ({"n": 29}, 400, "n"),
        ({"stop": ""}, 400, "stop.0"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 2, "max_tokens": 8192}, 400, "logprobs"),
        ({"messages": []}, 400, "messages"),
        ({"messages": ["Hi", None]}, 400, "messages"),
        ({"input": [{"type": "function_call_output", "output": "1"}]}, 400, "input"),
        ({"messages": EXCHANGE}, 400, "messages"),
        ({"messages": LONGEST_CHAT, "truncation": "auto"}, 200, None),
        ({"messages": [*EXCHANGE, *LONGEST_CHAT], "truncation": "auto"}, 400, "messages"),
        ({"messages": [{"role": "narrator", "content": "1"}]}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "messages"),
        ({"messages": [*EXCHANGE, {"role": "tool", "content": "1"}]}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages",
        ),
        ({"messages": [{"role": "user", "content": "a " * 10**4}]}, 400, "messages"),
        ({"model": "other"}, 404, "model"),
        ({"user": "x" * 2**20}, 413, None),
        ({"prompt": [1024]}, 400, "prompt"),
        ({"prompt": [2**70]}, 400, "prompt"),
        ({"prompt": [[]]}, 400, "prompt"),
        ({"prompt": [[1] * 127] * 100, "echo": True, "logprobs": 20}, 400, "logprobs"),
        ({"input": "Hi", "tools": [TOOL], "store": False, "include": []}, 200, None),
        ({"input": "Hi", "store": True}, 400, "store"),
        ({"input": "Hi", "previous_response_id": "resp_1"}, 400, "previous_response_id"),
        ({"input": "Hi", "text": {"format": {"type": "json_object"}}}, 400, "text"),
        ({"input": "Hi", "n": 2}, 400, "n"),
        ({"input": "a " * 200}, 400, "input"),
    ],
)
def test_request_gets_status_and_names_the_parameter(http, changes, status, param):
    path = "completions" if "prompt" in changes else "responses" if "input" in changes else None
    body = {"max_tokens": 1, **({} if path else {"messages": QUESTION}), **changes}
    response = http.post(f"/v1/{path or 'chat/completions'}", json=body)
    assert (response.status_code, response.json().get("error", {}).get("param")) == (status, param)


@pytest.mark.one_backend
def test_malformed_requests_get_errors_in_openai_format(server, http):
    bodies = b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "", "top_p": NaN}'
    for body in (*bodies, b"[" * 10**5):
        response = http.post("/v1/completions", content=body)
        assert (response.status_code, response.json()["error"]["type"]) == (
            400,
            "invalid_request_error",
        )
    assert http.post("/v1/completions", content=iter([b" " * 2**19] * 3)).status_code == 413
    with open_request(server, {}, content_length=10**10) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    for path, status in ("/v1/embeddings", 404), ("/v1/completions", 405), ("/static/app.py", 404):
        assert (
            http.get(path).status_code == status
            and path in http.get(path).json()["error"]["message"]
        )


@pytest.mark.one_backend
@pytest.mark.parametrize("stream", [True, False])
def test_full_queue_gives_429_and_disconnects_free_the_slots(
    server, client, http, stream, monkeypatch
):
    scheduler = server._worker.scheduler
    with throttle_decoding(server, monkeypatch) as semaphore:
        connections = [
            open_request(server, LONG_REQUEST | {"n": 14, "stream": stream}) for _ in "ab"
        ]
        wait_until(lambda: http.get("/health").json()["sequences"] == 28)
        semaphore.release()
        wait_until(lambda: sum(map(bool, scheduler.slots)) == 4)
        with pytest.raises(openai.RateLimitError, match="limit of 28 sequences"):
            stream_reply(client, QUESTION)
        for connection in connections:
            connection.close()
        wait_until(lambda: http.get("/health").json()["sequences"] == 0)
        semaphore.release(2)  # far fewer than the requests need
        wait_until(lambda: not scheduler.has_requests and not server._worker.reservations)
    assert "4164" in stream_reply(client, QUESTION, temperature=0)


@pytest.mark.one_backend
def test_server_answers_after_an_exception_in_decoding(server, client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server._worker.scheduler.runner, "decode", lambda *args: 1 / 0)
        with pytest.raises(openai.APIError, match="Decoding failed with ZeroDivisionError"):
            stream_reply(client, QUESTION)
        with pytest.raises(openai.APIError, match="Decoding failed with ZeroDivisionError"):
            list(client.responses.create(model=MODEL, input="Hi", stream=True))
    assert "4164" in stream_reply(client, QUESTION, temperature=0)


def check_failure_is_isolated(lm, server, client, prompt_length, monkeypatch):
    """Queues a prompt whose embeddings are NaN between valid ones, and compares their results."""
    options = {"model": MODEL, "max_tokens": 20, "seed": 0, "extra_body": {"ignore_eos": True}}
    expected = client.completions.create(prompt=[65, 66], **options).choices[0].text
    embeddings, futures = lm.backbone.token_embedding.embeddings, []
    original = to_numpy(embeddings).copy()
    embeddings.assign(np.where(np.arange(len(original))[:, None] == 7, np.nan, original))
    with concurrent.futures.ThreadPoolExecutor() as pool, throttle_decoding(server, monkeypatch):
        for prompt in ([65, 66], [7] * prompt_length, [65, 66], [65, 66]):
            futures.append(pool.submit(client.completions.create, prompt=prompt, **options))
            wait_until(lambda: len(server._worker.reservations) == len(futures))
    with pytest.raises(openai.InternalServerError, match="not finite"):
        client.completions.create(model=MODEL, prompt=[7, 65], echo=True, logprobs=0, max_tokens=0)
    embeddings.assign(original)
    with pytest.raises(openai.InternalServerError, match="not finite"):
        futures.pop(1).result()
    assert [future.result().choices[0].text for future in futures] == [expected] * 3


def test_non_finite_logits_fail_only_their_request(lm, server, client, monkeypatch):
    check_failure_is_isolated(lm, server, client, 5, monkeypatch)


@pytest.mark.verify
def test_non_finite_prompt_leaves_nothing_in_the_prefill_cache(monkeypatch):
    """The prompt is longer than a prefill chunk, so a short one does not overwrite all of it."""
    lm = build_tiny_lm(num_layers=1, sequence_length=160, window_pattern="L")
    with kn.serve(lm, port=0, batch_size=2) as server, create_client(server) as client:
        check_failure_is_isolated(lm, server, client, 150, monkeypatch)


@pytest.mark.one_backend
def test_base_model_rejects_chat_completions(lm, client, monkeypatch):
    monkeypatch.setattr(lm, "is_chat_model", False)
    with pytest.raises(openai.BadRequestError, match="Use /v1/completions"):
        stream_reply(client, QUESTION)


@pytest.mark.one_backend
def test_api_key_cors_and_shutdown(lm, server):
    with pytest.raises(OSError, match="Use another --port"):
        kn.serve(lm, port=server.port)
    origin = "http://localhost:3000"
    with kn.serve(lm, port=0, batch_size=1, api_key="secret", allowed_origins=[origin]) as other:
        with pytest.raises(openai.AuthenticationError), create_client(other, "wrong") as client:
            client.models.list()
        with httpx.Client(base_url=other.url, trust_env=False) as http:
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            response = http.options("/v1/completions", headers=headers)
            assert response.headers["access-control-allow-origin"] == origin
            for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses"):
                response = http.post(path, headers={"Origin": origin})
                assert response.status_code == 401
                assert response.headers["access-control-expose-headers"] == "X-Dropped-Messages"
            assert http.get("/health").status_code == 401
            assert http.get("/static/app.js").headers["content-type"].startswith("text/javascript")
            assert http.get("/").status_code == 200
            assert http.get("/", headers={"Host": "other.example"}).status_code == 403
        with create_client(other, "secret") as client:
            options = {"model": MODEL, "prompt": "", "n": 100, "extra_body": LONG_REQUEST}
            chunks = client.completions.create(stream=True, **options)
            next(chunks)
            other.stop_serving()
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chunks)
    socket.create_server(("127.0.0.1", other.port)).close()


@pytest.mark.verify
def test_script_exits_cleanly_without_stopping_its_server():
    result = run_script("import keras_nanochat as kn; kn.serve(port=0, batch_size=1)")
    assert result.stderr.splitlines()[-1].startswith("Ready.")


@pytest.mark.verify
@pytest.mark.one_backend
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_gets_the_replies_of_chat(lm, server, monkeypatch, use_responses_api):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    model = pytest.importorskip("langchain_openai").ChatOpenAI(
        model=MODEL,
        base_url=server.base_url,
        api_key="unused",
        temperature=0,
        max_retries=0,
        use_responses_api=use_responses_api,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    reply, expected = model.invoke(QUESTION), lm.chat(QUESTION, temperature=0)
    assert reply.text == expected == "".join(chunk.text for chunk in model.stream(QUESTION))
    assert reply.usage_metadata["input_tokens"] == len(lm.tokenizer.render_for_completion(QUESTION))
    assert model.bind_tools([TOOL]).invoke(QUESTION).text == expected
    history = [*QUESTION, {"role": "assistant", "content": expected}, *QUESTION]
    assert model.invoke([*QUESTION, reply, *QUESTION]).text == lm.chat(history, temperature=0)
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        model.bind_tools([TOOL], tool_choice="any").invoke(QUESTION)
