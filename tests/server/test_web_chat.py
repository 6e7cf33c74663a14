"""The web chat in Chromium. `SCREENSHOT_DIRECTORY` names where to save screenshots, if anywhere."""

import http.server
import os
import re
import shutil
import sys
import threading
import time
import types
from pathlib import Path

import pytest
from helpers import build_tiny_lm

import keras_nanochat as kn
from keras_nanochat.generation.chat import stream_continuation

pytest.importorskip("fastapi")
httpx, playwright = pytest.importorskip("httpx"), pytest.importorskip("playwright.sync_api")
from keras_nanochat.server import notebook  # noqa: E402

BROWSER_PATH = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
pytestmark = [
    pytest.mark.verify,
    pytest.mark.one_backend,
    pytest.mark.skipif(not BROWSER_PATH, reason="neither chromium nor google-chrome is installed"),
]
PHONE = {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 960, "height": 560}}
PROXY_PREFIX = "/k/1/credential/proxy/"
expect = playwright.expect
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def lm():
    return kn.from_preset()


@pytest.fixture(scope="module")
def server(lm):
    with kn.serve(lm, port=0, batch_size=1, name="nanochat_demo") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        arguments = [
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield driver.chromium.launch(executable_path=BROWSER_PATH, args=arguments)


@pytest.fixture
def open_page(browser):
    """Opens pages, and checks afterwards that they raised nothing and stayed on loopback."""
    errors, urls = [], []

    def open_page(url, **options):
        page = browser.new_context(**options or DESKTOP).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not errors and all(url.startswith("http://127.0.0.1:") for url in urls)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def wait_for_reply(page):
    expect(page.locator("#stop")).to_be_hidden()
    return page.locator(".reply").last.text_content()


def send_message(page, text):
    page.locator("#prompt").fill(text)
    click_button(page, "Send")
    return wait_for_reply(page)


def change_settings(page, **values):
    click_button(page, "Settings")
    for name, value in values.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    save_screenshot(page, f"settings-{page.viewport_size['width']}")
    click_button(page, "Done")


def save_screenshot(page, name):
    if directory := os.environ.get("SCREENSHOT_DIRECTORY"):
        page.screenshot(path=Path(directory, f"{name}.png"), animations="disabled")


def test_chat_edit_regenerate_history_and_reload(lm, server, open_page):
    page = open_page(server.url)
    change_settings(page, temperature=0)
    save_screenshot(page, "welcome")
    assert send_message(page, "Who are you?") == lm.chat("Who are you?", temperature=0)
    send_message(page, "What is 347 * 12?")
    expect(page.locator(".calculation")).to_have_text("347*12= 4164")
    save_screenshot(page, "desktop")
    with page.expect_request("**/completions") as request:
        click_button(page, "Regenerate")
    body = request.value.post_data_json
    assert [m["role"] for m in body["messages"]] == ["user", "assistant", "user"]
    assert body["temperature"] == 0 and "4164" in wait_for_reply(page)

    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("What is 5 + 6?")
    page.keyboard.press("Enter")
    expect(page.locator(".calculation")).to_have_text("5+6= 11")
    expect(page.locator(".prompt")).to_have_text(["What is 5 + 6?"])
    reply = wait_for_reply(page)
    page.reload()
    expect(page.locator(".reply")).to_have_text([reply])
    expect(page.locator("[name=temperature]")).to_have_value("0")

    click_button(page, "New chat")
    send_message(page, "Hello")
    expect(page.locator("#history .open")).to_have_text(["Hello", "What is 5 + 6?"])
    click_button(page, "What is 5 + 6?")
    expect(page.locator(".reply")).to_have_text([reply])
    click_button(page, "Delete")
    expect(page.locator("#history .open")).to_have_text(["Hello"])


def test_streaming_stop_and_markup_as_text(server, open_page, monkeypatch):
    """The model is made to repeat `markup` without end."""
    markup, scheduler = '<img src="x"><b>&amp;</b>', server._worker.scheduler
    add_request = scheduler.add_request

    def add_forced_request(sequence):
        sequence.tool.forced_ids += markup.encode() * 400
        add_request(sequence)

    decode_tokens = scheduler.decode_tokens
    monkeypatch.setattr(scheduler, "add_request", add_forced_request)
    monkeypatch.setattr(scheduler, "decode_tokens", lambda: time.sleep(0.2) or decode_tokens())
    page = open_page(server.url)
    change_settings(page, max_tokens=8192)
    page.locator("#prompt").fill(markup)
    page.keyboard.press("Enter")
    expect(page.locator(".streaming .reply")).to_contain_text(markup)
    click_button(page, "Stop")
    expect(page.locator(".status")).to_have_text("Stopped")
    deadline = time.monotonic() + 30  # less than the reply would take
    while scheduler.has_requests:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    reply = wait_for_reply(page)
    page.reload()
    expect(page.locator(".content > *")).to_have_text([markup, reply])
    assert page.locator(":is(#turns, #history) :is(img, b)").count() == 0


def test_phone_in_dark_mode_shows_errors_and_truncation(server, open_page):
    page = open_page(server.url, color_scheme="dark", device_scale_factor=2, **PHONE)
    change_settings(page, temperature=0)
    save_screenshot(page, "phone-welcome")
    expect(page.locator("body")).to_have_css("background-color", "rgb(26, 26, 28)")
    send_message(page, "x" * 300)
    expect(page.locator(".turn .error")).to_contain_text("context length of 128")
    for _ in range(4):
        send_message(page, "How many r are in strawberry?")
    expect(page.locator(".status").last).to_contain_text("did not fit the context")
    expect(page.locator("#prompt")).to_be_in_viewport(ratio=1)
    expect(page.locator(".status").last).to_be_in_viewport()
    assert page.locator("#scroller").evaluate("x => x.scrollWidth") <= 375
    save_screenshot(page, "phone")
    expect(page.locator("#history")).to_be_hidden()
    click_button(page, "History")
    expect(page.locator("#history")).to_be_in_viewport()
    save_screenshot(page, "phone-history")


def test_base_model_behind_an_api_key(open_page):
    lm = build_tiny_lm(num_layers=1)
    with kn.serve(lm, port=0, batch_size=1, api_key="secret") as server:
        page = open_page(server.url)
        for key in ("wrong", "secret"):
            expect(page.locator("#key-error")).to_be_visible(visible=key == "secret")
            page.locator("[name=key]").fill(key)
            click_button(page, "Connect")
        expect(page.get_by_text("This is a base model")).to_be_visible()
        change_settings(page, seed=3, max_tokens=40)
        expected = "".join(stream_continuation(lm, "The cat", seed=3, max_new_tokens=40))
        assert send_message(page, "The cat") == expected
        save_screenshot(page, "completion")
    send_message(page, "The dog")
    expect(page.locator(".turn .error").last).to_have_text("The server is not reachable.")


@pytest.fixture
def proxy_url(server):
    """A notebook's proxy: it has its own origin, changes Host, and drops Authorization."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward_request(self):
            headers = {k: v for k in ("Origin", "X-API-Key") if (v := self.headers[k])}
            response = httpx.request(
                self.command,
                server.url + self.path.removeprefix(f"{PROXY_PREFIX}proxy/{server.port}"),
                headers=headers | {"Host": "vm.example"},
                content=self.rfile.read(int(self.headers["Content-Length"] or 0)),
                trust_env=False,
                timeout=60,
            )
            self.send_response(response.status_code)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = forward_request

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


@pytest.mark.parametrize("platform", ["jupyter", "colab", "kaggle"])
def test_show_embeds_a_working_chat(platform, server, proxy_url, open_page, monkeypatch):
    ipython_display = pytest.importorskip("IPython.display")
    page, outputs = open_page(f"{server.url}/health"), []

    def display_output(value, **options):
        outputs.append(value["text/html"] if options else value._repr_html_())
        page.set_content("".join(outputs))
        return types.SimpleNamespace(update=lambda x, raw: outputs.__setitem__(-1, x["text/html"]))

    def serve_port(port, path, height):
        display_output(ipython_display.IFrame(proxy_url + path, "100%", height))

    monkeypatch.setattr("IPython.get_ipython", lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setattr(ipython_display, "display", display_output)
    if platform != "jupyter":
        output = types.SimpleNamespace(serve_kernel_port_as_iframe=serve_port)
        monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(output=output))
    if platform == "kaggle":
        module = types.SimpleNamespace(list_running_servers=lambda: [{"base_url": PROXY_PREFIX}])
        monkeypatch.setitem(sys.modules, "jupyter_server.serverapp", module)
        monkeypatch.setattr(notebook, "KAGGLE_PROXY", proxy_url)
        monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    server.show_chat()
    frame = page.frame_locator("iframe")
    click_button(frame, "What is 347 * 12?")
    expect(frame.locator(".calculation")).to_have_text(re.compile("4164"))
    assert "credential" not in "".join(outputs)
    assert httpx.get(f"{proxy_url}/v1/models", trust_env=False).status_code == 403
