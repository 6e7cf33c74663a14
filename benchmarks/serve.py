"""Measures `keras-nanochat serve`, which runs in its own process on a loopback port.

    python benchmarks/serve.py throughput --model nanochat_d6
    python benchmarks/serve.py load --seconds 600 --rate 10

`throughput` compares 16 streaming clients with `Engine.generate` on 16 sequences. `load` mixes
valid requests with disconnects and invalid ones, and checks every answer and the server's memory.
Each prints JSON, and exits with status 1 if `ok` is false.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import http.client
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import psutil

CLIENT_COUNT, PROMPT_LENGTH, MIN_THROUGHPUT_RATIO = 16, 32, 0.8
MAX_MEMORY_GROWTH = 0.02  # from the second quarter of the load test to the last
MAX_BURST_SIZE = 24
CHAT_PATH, COMPLETION_PATH = "/v1/chat/completions", "/v1/completions"
QUESTIONS = ["Who are you?", *(f"What is {37 * n} + {n + 5}?" for n in range(15))]
INVALID_BODIES = {
    "malformed JSON": (b'{"prompt": ', 400),
    "unsupported parameter": ({"prompt": "a", "presence_penalty": 1}, 400),
    "long prompt": ({"prompt": "word " * 10**4}, 400),
    "invalid token id": ({"prompt": [10**9]}, 400),
    "unknown model": ({"prompt": "a", "model": "other"}, 404),
    "large body": ({"prompt": "a" * 2**20}, 413),
}


@contextlib.contextmanager
def start_server(model: str) -> Iterator[tuple[int, psutil.Process]]:
    """Yields the port and the process of a server that is ready."""
    command = [sys.executable, "-m", "keras_nanochat", "serve", model, "--port=0", "--json"]
    with subprocess.Popen(
        [*command, f"--batch-size={CLIENT_COUNT}"], stdout=subprocess.PIPE
    ) as job:
        try:
            if not (line := job.stdout.readline()):
                sys.exit("The server exited before it was ready.")
            yield urlsplit(json.loads(line)["url"]).port, psutil.Process(job.pid)
        finally:
            job.terminate()


@contextlib.contextmanager
def open_request(port: int, path: str, body: dict | bytes | None) -> Iterator:
    """Sends a request, and yields its connection."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as client:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        client.request("GET" if body is None else "POST", path, data)
        yield client


def send_request(port: int, path: str, body: dict | bytes | None = None) -> tuple[int, list[dict]]:
    """Returns the status, and the body or the streamed chunks."""
    with open_request(port, path, body) as connection:
        text = (response := connection.getresponse()).read().decode()
    if not text.startswith("data: "):
        return response.status, [json.loads(text)]
    *events, last_event = text.strip().split("\n\n")
    assert last_event == "data: [DONE]", last_event
    return response.status, [json.loads(event.removeprefix("data: ")) for event in events]


def measure_rates(function: Callable[[], int], process: psutil.Process) -> tuple[float, float]:
    """Returns the tokens of `function` per second, and per CPU second of `process`."""
    start, start_cpu = time.perf_counter(), sum(process.cpu_times()[:2])
    token_count = function()
    cpu_seconds = sum(process.cpu_times()[:2]) - start_cpu
    return token_count / (time.perf_counter() - start), token_count / cpu_seconds


def measure_throughput(options: argparse.Namespace) -> dict:
    """Alternates between the engine and the server. Each client sends its requests in turn."""
    with start_server(options.model) as (port, process):
        import keras_nanochat as kn
        from keras_nanochat.run_store.model_loading import load_for_inference

        engine, rng = kn.Engine(load_for_inference(options.model)), random.Random(0)
        prompts = [rng.choices(range(256), k=PROMPT_LENGTH) for _ in range(CLIENT_COUNT)]
        sampling = {"temperature": 0.6, "top_k": 50}

        def generate_batch() -> int:
            samples = engine.generate(prompts, options.tokens, stop_token_ids=None, **sampling)
            return sum(map(len, samples))

        def run_engine() -> int:
            return sum(generate_batch() for _ in range(options.requests))

        def run_client(prompt: list[int]) -> int:
            body = {"prompt": prompt, "max_tokens": options.tokens, "ignore_eos": True, **sampling}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            results = (send_request(port, COMPLETION_PATH, body) for _ in range(options.requests))
            return sum(chunks[-1]["usage"]["completion_tokens"] for _, chunks in results)

        def run_clients() -> int:
            with concurrent.futures.ThreadPoolExecutor(CLIENT_COUNT) as pool:
                return sum(pool.map(run_client, prompts))

        generate_batch()  # compiles
        rates = [
            (*measure_rates(run_engine, psutil.Process()), *measure_rates(run_clients, process))
            for _ in range(options.repeats)
        ]
    engine_rate, engine_cpu_rate, rate, cpu_rate = map(statistics.median, zip(*rates, strict=True))
    return {
        "engine_tokens_per_second": engine_rate,
        "server_tokens_per_second": rate,
        "ratio": rate / engine_rate,
        "ratio_per_cpu_second": cpu_rate / engine_cpu_rate,
        "ok": rate / engine_rate >= MIN_THROUGHPUT_RATIO,
    }


def request_replies(port: int, question: str, **options: object) -> list[str]:
    """Returns the greedy reply of each choice."""
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, **options}
    status, chunks = send_request(port, CHAT_PATH, body)
    assert status == 200, chunks
    replies = collections.defaultdict(str)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        replies[choice["index"]] += (choice.get("delta") or choice["message"])["content"]
    return list(replies.values())


def build_load_cases(port: int) -> dict[str, tuple[int, Callable[[], None]]]:
    """Returns each kind of request's weight, and a function that sends and checks one."""
    expected_replies = {question: request_replies(port, question) for question in QUESTIONS}

    def check_reply(n: int = 1, **options: object) -> None:
        question = random.choice(QUESTIONS)
        replies = request_replies(port, question, n=n, **options)
        assert replies == expected_replies[question] * n, replies

    def check_rejection(body: dict | bytes, expected_status: int) -> None:
        status, (result,) = send_request(port, COMPLETION_PATH, body)
        assert status == expected_status and result["error"]["message"], result

    def abandon_request(stream: bool) -> None:
        body = {"prompt": "The", "max_tokens": 8192, "ignore_eos": True, "stream": stream}
        with open_request(port, COMPLETION_PATH, body) as connection:
            if stream:
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: ")
            else:
                time.sleep(random.uniform(0, 0.05))

    def abandon_upload() -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", COMPLETION_PATH, b'{"prompt"', {"Content-Length": "100"})

    return {
        "streamed": (20, functools.partial(check_reply, stream=True)),
        "not streamed": (6, check_reply),
        "three choices": (2, functools.partial(check_reply, n=3, stream=True)),
        "logprobs": (2, functools.partial(check_reply, logprobs=True, top_logprobs=3)),
        "disconnect while streaming": (4, functools.partial(abandon_request, stream=True)),
        "disconnect while waiting": (2, functools.partial(abandon_request, stream=False)),
        "disconnect while uploading": (1, abandon_upload),
        **{k: (1, functools.partial(check_rejection, *v)) for k, v in INVALID_BODIES.items()},
    }


def run_load_test(options: argparse.Namespace) -> dict:
    """Sends bursts of requests at a mean of `rate` per second, whatever the server's speed."""
    futures, memory_samples = [], []
    with start_server("nanochat_demo") as (port, process):
        cases = build_load_cases(port)
        weights = [weight for weight, _ in cases.values()]
        start, start_cpu = time.monotonic(), sum(process.cpu_times()[:2])
        with concurrent.futures.ThreadPoolExecutor(3 * MAX_BURST_SIZE) as pool:
            while time.monotonic() - start < options.seconds:
                names = random.choices(list(cases), weights, k=random.randint(1, MAX_BURST_SIZE))
                futures += [(name, pool.submit(cases[name][1])) for name in names]
                time.sleep(len(names) / options.rate)
                memory_samples.append(process.memory_info().rss / 1e6)
        cpu_fraction = (sum(process.cpu_times()[:2]) - start_cpu) / (time.monotonic() - start)
        time.sleep(1)  # for the last disconnect to arrive
        remaining_count = send_request(port, "/health")[1][0]["sequences"]
    failures = [f"{name}: {job.exception()!r}" for name, job in futures if job.exception()]
    bounds = [index * len(memory_samples) // 4 for index in range(5)]
    memory = [statistics.median(memory_samples[bounds[i] : bounds[i + 1]]) for i in range(4)]
    is_steady = memory[3] <= (1 + MAX_MEMORY_GROWTH) * memory[1]
    return {
        "request_count": len(futures),
        "requests": collections.Counter(name for name, _ in futures),
        "failure_count": len(failures),
        "first_failures": failures[:5],
        "remaining_sequences": remaining_count,
        "resident_megabytes_by_quarter": memory,
        "server_cpu_cores": cpu_fraction,
        "ok": not failures and not remaining_count and is_steady,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    throughput, load = commands.add_parser("throughput"), commands.add_parser("load")
    throughput.set_defaults(function=measure_throughput)
    throughput.add_argument("--model", default="nanochat_d6")
    throughput.add_argument("--tokens", type=int, default=128, help="new tokens per request")
    throughput.add_argument("--requests", type=int, default=4, help="per client and repeat")
    throughput.add_argument("--repeats", type=int, default=3)
    load.set_defaults(function=run_load_test)
    load.add_argument("--seconds", type=float, default=600)
    load.add_argument("--rate", type=float, default=10, help="requests per second")
    options = parser.parse_args()
    print(json.dumps(result := options.function(options), indent=2))
    sys.exit(not result["ok"])


if __name__ == "__main__":
    main()
