"""The server's rules that need no model and no socket."""

import sys

import numpy as np
import pytest

import keras_nanochat as kn
from keras_nanochat.config.commands.inference import API_KEY_VARIABLE, ServeSettings
from keras_nanochat.generation.scheduler import Token

pytest.importorskip("fastapi")
from starlette.datastructures import Headers

from keras_nanochat.server.app import AccessPolicy
from keras_nanochat.server.choices import Choice
from keras_nanochat.server.schemas import APIError

pytestmark = pytest.mark.one_backend
PUBLIC = {"host": "0.0.0.0", "api_key": "secret"}
BEARER = {"authorization": "Bearer secret"}


@pytest.fixture(autouse=True)
def clear_api_key(monkeypatch):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)


def get_error_code(policy, headers, path="/v1/models"):
    try:
        policy.check_request(path, Headers({"host": "127.0.0.1:8000"} | headers))
    except APIError as error:
        return error.body["error"]["code"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_other_addresses_require_an_api_key(host, monkeypatch):
    with pytest.raises(ValueError, match="requires an API key"):
        ServeSettings(host=host)
    monkeypatch.setenv(API_KEY_VARIABLE, "secret")
    assert ServeSettings(host=host).get_api_key() == "secret"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"allowed_hosts": ["proxy.example"]}, "requires an API key"),
        ({"allowed_hosts": "proxy.example"}, "list of strings"),
        ({"allowed_origins": ["*"]}, "must be an origin"),
        ({"api_key": ""}, "one or more ASCII"),
        ({"port": 70000}, "port=70000"),
        ({"batch_size": 0}, "batch_size=0"),
    ],
)
def test_invalid_settings_are_rejected(flags, message):
    with pytest.raises(ValueError, match=message):
        ServeSettings(**flags)


@pytest.mark.parametrize(
    ("flags", "headers", "code"),
    [
        ({}, {}, None),
        ({}, {"host": "[::1]:9000", "origin": "http://[::1]:9000"}, None),
        ({}, {"host": "LOCALHOST"}, None),
        ({}, {"host": "other.example:8000"}, "invalid_host"),
        ({}, {"host": "127.0.0.1.other.example"}, "invalid_host"),
        ({}, {"host": "192.0.2.1"}, "invalid_host"),
        ({}, {"host": ""}, "invalid_host"),
        ({}, {"origin": "http://other.example"}, "invalid_origin"),
        ({}, {"origin": "http://127.0.0.1:3000"}, "invalid_origin"),
        ({}, {"origin": "null"}, "invalid_origin"),
        ({"allowed_origins": ["http://a.example"]}, {"origin": "http://a.example"}, None),
        (PUBLIC, {"host": "192.0.2.1:8000"} | BEARER, None),
        (PUBLIC, {"x-api-key": "secret"}, None),
        (PUBLIC, {}, "invalid_api_key"),
        (PUBLIC, {"authorization": "Bearer sécret"}, "invalid_api_key"),
        (PUBLIC, {"host": "gpu.example"} | BEARER, "invalid_host"),
        (PUBLIC | {"allowed_hosts": ["*.example"]}, {"host": "gpu.example"} | BEARER, None),
    ],
)
def test_host_origin_and_key_checks(flags, headers, code):
    assert get_error_code(AccessPolicy(ServeSettings(**flags)), headers) == code


def test_only_the_notebook_token_opens_the_api_to_a_proxy():
    policy = AccessPolicy(ServeSettings())
    headers = {"host": "vm.example", "origin": "https://proxy.example"}
    assert get_error_code(policy, headers, "/") == "invalid_host"
    token = policy.issue_notebook_token()
    assert get_error_code(policy, headers, "/") is None
    assert get_error_code(policy, headers) == "invalid_host"
    assert get_error_code(policy, headers | {"x-api-key": token[:-1]}) == "invalid_host"
    assert get_error_code(policy, headers | {"x-api-key": token}) is None


def test_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(ImportError, match=r'^[^\n]*pip install "\.\[serve\]"[^\n]*$'):
        kn.serve(port=0)


def test_stop_strings_give_the_same_text_for_any_chunking():
    tokenizer, rng = kn.NanochatTokenizer.from_preset("nanochat_demo"), np.random.default_rng(0)
    for _ in range(300):
        text, *stop_strings = ("".join(rng.choice(list("abé"), size)) for size in (12, 3, 4))
        ids, deltas = list(text.encode()), []
        choice = Choice(0, tokenizer, len(ids), stop_strings)
        for token_id in ids:
            choice.add_token(Token(0, token_id, True, False))
            if rng.random() < 0.5:
                deltas.append(choice.pop_delta())
        deltas.append(choice.pop_delta())
        matches = [(text.index(x) + len(x), text.index(x)) for x in stop_strings if x in text]
        expected = text[: min(matches)[1]] if matches else text
        assert "".join(delta.text for delta in deltas) == expected
        assert choice.finish_reason == ("stop" if matches else "length")
        assert bytes(token.id for delta in deltas for token in delta.tokens) == expected.encode()


def test_only_a_forced_result_marks_a_calculator_call():
    tokenizer = kn.NanochatTokenizer.from_preset("nanochat_demo")
    call = ["<|python_start|>", "1+1", "<|python_end|>"]
    result = ["<|output_start|>", "2", "<|output_end|>"]
    choice = Choice(0, tokenizer, 100, [])
    for texts, is_sampled in (["é<<1+1=2>>", *call, *result, *call], True), (result, False):
        for text in texts:
            for token_id in tokenizer.encoding.encode(text, allowed_special="all"):
                choice.add_token(Token(0, token_id, is_sampled, False))
    delta = choice.pop_delta()
    assert (delta.text, delta.calculator_spans) == ("é" + "<<1+1=2>>" * 3, [(19, 28)])
