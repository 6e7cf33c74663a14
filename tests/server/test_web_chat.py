"""The web chat in Chromium and Firefox. Screenshots go to `SCREENSHOT_DIRECTORY`, if it is set."""

import contextlib
import copy
import http.server
import json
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
from keras_nanochat.server import jobs, lifecycle  # noqa: E402

BROWSER_COMMANDS = {
    "chromium": ("chromium", "google-chrome"),
    "firefox": ("firefox", "firefox-esr"),
}
pytestmark = [pytest.mark.verify, pytest.mark.one_backend]
PHONE = {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 960, "height": 560}}
PROXY_PREFIX = "/k/1/credential/proxy/"
expect = playwright.expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def lm():
    return kn.from_preset()


@pytest.fixture(scope="module")
def server(lm):
    with kn.serve(lm, port=0, batch_size=1, name="nanochat_demo") as server:
        yield server


@pytest.fixture(scope="module", params=BROWSER_COMMANDS)
def browser(request):
    """Neither browser resolves names, so they reach only loopback."""
    if not (path := next(filter(None, map(shutil.which, BROWSER_COMMANDS[request.param])), None)):
        pytest.skip(f"{request.param} is not installed")
    with playwright.sync_playwright() as driver:
        if request.param == "firefox":  # This channel drives a stock build, over WebDriver BiDi.
            preferences = {"network.dns.disabled": True, "network.proxy.type": 0}
            options = {"channel": "moz-firefox", "firefox_user_prefs": preferences}
        else:
            rules = "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            options = {"args": ["--no-proxy-server", f"--host-resolver-rules={rules}"]}
        browser = getattr(driver, request.param).launch(executable_path=path, **options)
        try:
            browser.new_context().close()
        except playwright.Error as error:
            if "unknown command" not in error.message:
                raise
            pytest.skip("Playwright needs a newer Firefox. Playwright 1.62 drives Firefox 153.")
        yield browser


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


@pytest.fixture
def chat_requests(monkeypatch):
    """The requests that reach the server. Firefox does not report their bodies."""
    requests, parse_request = [], jobs.ChatJob.parse_request

    def record_request(job):
        requests.append(copy.deepcopy(job.request))
        return parse_request(job)

    monkeypatch.setattr(jobs.ChatJob, "parse_request", record_request)
    return requests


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
        field = page.locator(f"#settings [name={name}]")
        field.evaluate("field => { field.value = ''; }")  # In Firefox, `fill` appends to a number.
        field.fill(str(value))
    save_screenshot(page, f"settings-{page.viewport_size['width']}")
    click_button(page, "Done")


def edit_prompt(page, index, text):
    page.locator(".turn").nth(index).get_by_role("button", name="Edit prompt").click()
    page.get_by_label("Edited message").last.fill(text)


def open_second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    expect(tab.locator("#model-name")).to_have_text("nanochat_demo")
    return tab


@contextlib.contextmanager
def pause_decoding(server, monkeypatch):
    scheduler, is_released = server._worker.scheduler, threading.Event()
    decode_tokens = scheduler.decode_tokens
    monkeypatch.setattr(scheduler, "decode_tokens", lambda: is_released.wait() and decode_tokens())
    try:
        yield
    finally:
        is_released.set()


def save_screenshot(page, name):
    if directory := os.environ.get("SCREENSHOT_DIRECTORY"):
        page.screenshot(path=Path(directory, f"{name}.png"), animations="disabled")


def test_chat_edit_regenerate_history_and_reload(lm, server, open_page, chat_requests):
    page = open_page(server.url)
    change_settings(page, temperature=0)
    save_screenshot(page, "welcome")
    assert send_message(page, "Who are you?") == lm.chat("Who are you?", temperature=0)
    send_message(page, "What is 347 * 12?")
    expect(page.locator(".calculation")).to_have_text("347*12= 4164")
    save_screenshot(page, "desktop")
    click_button(page, "Regenerate")
    assert "4164" in wait_for_reply(page) and len(chat_requests) == 3
    assert [m["role"] for m in chat_requests[-1].messages] == ["user", "assistant", "user"]
    assert chat_requests[-1].temperature == 0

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


@pytest.mark.parametrize("failure", ["unreachable", "status 400", "stream error"])
def test_failed_edit_or_regeneration_keeps_the_chat(server, open_page, monkeypatch, failure):
    page, prompts = open_page(server.url), [f"What is {n} + 1?" for n in range(4)]
    replies = [send_message(page, prompt) for prompt in prompts]
    if failure == "unreachable":
        page.route("**/completions", lambda route: route.abort())
    elif failure == "status 400":
        change_settings(page, system="a " * 200)
    else:
        monkeypatch.setattr(server._worker.scheduler.runner, "decode", lambda *args: 1 / 0)
    click_button(page, "Regenerate")
    expect(page.locator("#notice")).to_be_in_viewport()
    expect(page.locator(".reply")).to_have_text(replies)
    edit_prompt(page, 0, "Hello")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_be_in_viewport()
    save_screenshot(page, "failed-edit")
    page.reload()
    expect(page.get_by_label("Edited message")).to_have_value("Hello")
    click_button(page, "Cancel")
    expect(page.locator(".prompt")).to_have_text(prompts)
    expect(page.locator(".reply")).to_have_text(replies)


def test_tabs_that_stream_at_once_keep_both_turns(server, open_page, monkeypatch):
    page = open_page(server.url)
    send_message(page, "Hello")
    tabs = {"What is 1 + 2?": page, "What is 3 + 4?": open_second_tab(page)}
    with pause_decoding(server, monkeypatch):
        for count, (prompt, tab) in enumerate(tabs.items(), 1):
            expect(tab.locator(".prompt")).to_have_count(count)
            tab.locator("#prompt").fill(prompt)
            click_button(tab, "Send")
        expect(page.locator(".prompt")).to_have_count(3)
    statuses = [re.compile(r"\d tokens")] * 3
    for tab in tabs.values():
        expect(tab.locator(".status")).to_have_text(statuses)
    # The write of a tab that had not yet seen the other's reply.
    tab.evaluate("""() => {
        const key = Object.keys(localStorage).find((key) => key.includes("conversation"));
        const conversation = JSON.parse(localStorage[key]);
        Object.assign(conversation.turns[1], { reply: "", tokenCount: 0 });
        localStorage[key] = JSON.stringify(conversation);
    }""")
    page.wait_for_timeout(1000)
    page.reload()
    expect(page.locator(".status")).to_have_text(statuses)
    expect(page.locator(".prompt")).to_have_text(["Hello", *tabs])


def test_chat_that_another_tab_deletes_during_a_reply_stays_deleted(server, open_page, monkeypatch):
    page = open_page(server.url)
    tab = open_second_tab(page)
    with pause_decoding(server, monkeypatch):
        click_button(page, "Who are you?")
        click_button(tab, "Delete")
    expect(page.locator("#welcome")).to_be_visible()
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator("#history li")).to_have_count(0)


def test_double_click_deletes_one_chat_and_undo_restores_it(server, open_page):
    page = open_page(server.url)
    for prompt in "abc":
        send_message(page, prompt)
        click_button(page, "New chat")
    page.get_by_role("button", name="Delete").first.dblclick()
    expect(page.locator("#history .open")).to_have_text(["b", "a"])
    save_screenshot(page, "undo")
    click_button(page, "Undo")
    expect(page.locator("#history .open")).to_have_text(["c", "b", "a"])
    expect(page.locator(".prompt")).to_have_text(["c"])


def test_tabs_keep_each_others_settings(server, open_page):
    page = open_page(server.url)
    tab = open_second_tab(page)
    change_settings(page, system="Be brief")
    change_settings(tab, top_k=7)
    page.reload()
    for current in (page, tab):
        expect(current.locator("[name=system]")).to_have_value("Be brief")
        expect(current.locator("[name=top_k]")).to_have_value("7")
    click_button(page, "Settings")
    click_button(page, "Reset")
    expect(tab.locator("[name=top_k]")).to_have_value("50")


def test_only_calls_that_the_server_ran_are_marked(lm, server, open_page, monkeypatch):
    text, scheduler = '😀 <<1+1=2>> cout<<"hi" 1<<20', server._worker.scheduler
    call = "😀<|python_start|>2*3<|python_end|><|output_start|>6<|output_end|> "
    ids = lm.tokenizer.encoding.encode(f"{call}{text}<|assistant_end|>", allowed_special="all")
    add_request = scheduler.add_request

    def add_forced_request(sequence):
        sequence.tool.forced_ids += ids
        sequence.tool.process_token = lambda token_id: None  # The result is forced already.
        add_request(sequence)

    monkeypatch.setattr(scheduler, "add_request", add_forced_request)
    page = open_page(server.url)
    assert send_message(page, "Hello") == f"😀2*3= 6 {text}"
    expect(page.locator(".calculation")).to_have_text(["2*3= 6"])


def test_double_click_on_send_gives_one_complete_reply(server, open_page, monkeypatch):
    page = open_page(server.url)
    page.locator("#prompt").fill("What is 1 + 2?")
    with pause_decoding(server, monkeypatch):
        page.locator("#send").dblclick(delay=50)
    expect(page.locator(".status")).to_have_text([re.compile(r"^\d+ tokens$")])
    expect(page.locator("#prompt")).to_be_focused()


def test_unsent_text_is_kept(server, open_page):
    page = open_page(server.url)
    for prompt in "ab":
        send_message(page, prompt)
    edit_prompt(page, 1, "edited b")
    send_message(page, "c")
    page.locator("#prompt").fill("draft")
    page.get_by_label("Edited message").focus()
    send_message(open_second_tab(page), "d")
    expect(page.locator(".prompt")).to_have_text(["a", "c", "d"])
    assert page.get_by_label("Edited message").evaluate("x => x === document.activeElement")
    page.reload()
    expect(page.get_by_label("Edited message")).to_have_value("edited b")
    expect(page.locator("#prompt")).to_have_value("draft")
    page.get_by_role("button", name="Edit prompt").first.click()
    page.keyboard.press("Enter")  # This discards the turn that is being edited.
    expect(page.locator("#prompt")).to_have_value("draft\n\nedited b")


def test_indentation_is_sent_unchanged(server, open_page, chat_requests):
    page, code = open_page(server.url), "    if x:\n        y()\n"
    send_message(page, code)
    assert chat_requests[0].messages == [{"role": "user", "content": code}]


def test_errors_are_in_view_and_name_the_setting(server, open_page):
    page = open_page(server.url)
    change_settings(page, system="a " * 200)
    send_message(page, "line\n" * 40)
    expect(page.locator(".turn .error").last).to_contain_text("system message in Settings")
    expect(page.locator(".turn .error").last).to_be_in_viewport(ratio=1)
    click_button(page, "Settings")
    page.locator("[name=max_tokens]").fill("9999")
    page.keyboard.press("Escape")
    send_message(page, "Hello")
    expect(page.locator(".turn .error").last).to_contain_text("“Max tokens” in Settings")
    save_screenshot(page, "errors")


def test_keyboard_focus_escape_and_slider_names(server, open_page):
    page = open_page(server.url)
    click_button(page, "Settings")
    for name in ("Temperature", "Top-p"):
        expect(page.get_by_role("slider", name=name, exact=True)).to_be_visible()
    actions = ("Done", "Who are you?", "Regenerate", "Edit prompt", "Resend", "Edit prompt")
    for name in (*actions, "Cancel", "New chat", "Who are you?", "Delete", "Undo"):
        click_button(page, name)
        expect(page.locator("#stop")).to_be_hidden()
        expect(
            page.locator(".editor textarea" if name == "Edit prompt" else "#prompt")
        ).to_be_focused()
    page.locator("#history .open").first.click()
    click_button(page, "Edit prompt")
    page.keyboard.press("Escape")
    expect(page.locator(".editor")).to_have_count(0)
    expect(page.locator("#prompt")).to_be_focused()
    page.set_viewport_size(PHONE["viewport"])
    click_button(page, "History")
    expect(page.locator("#history")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#history")).to_be_hidden()


def test_chat_stored_without_turn_ids_can_be_edited(server, open_page):
    """Release 0.3.0 stored this form."""
    page, turns = open_page(server.url), [{"prompt": x, "reply": "Hi"} for x in "abc"]
    stored = json.dumps({"id": "1-2", "mode": "chat", "turns": turns, "updatedAt": 1})
    page.evaluate("x => localStorage.setItem('keras-nanochat/v1/conversation/1-2', x)", stored)
    tab = open_second_tab(page)
    edit_prompt(tab, 1, "What is 1 + 2?")
    click_button(tab, "Resend")
    expect(tab.locator(".calculation")).to_have_count(1)
    expect(tab.locator(".prompt")).to_have_text(["a", "What is 1 + 2?"])


def test_chat_continues_when_storage_is_full(server, open_page):
    page = open_page(server.url)
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error(); }; }")
    replies = [send_message(page, prompt) for prompt in "ab"]
    expect(page.locator(".reply")).to_have_text(replies)
    expect(page.locator("#notice")).to_contain_text("storage is full")


def test_phone_in_dark_mode_shows_errors_and_truncation(server, open_page):
    page = open_page(server.url, color_scheme="dark", device_scale_factor=2, **PHONE)
    change_settings(page, temperature=0)
    save_screenshot(page, "phone-welcome")
    if page.context.browser.browser_type.name == "chromium":  # Firefox emulates no color scheme.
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
        expect(page.locator("#key-dialog")).to_be_visible()
        page.keyboard.press("Escape")
        save_screenshot(page, "reconnect")
        click_button(page, "Reconnect")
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
        monkeypatch.setattr(lifecycle, "KAGGLE_PROXY", proxy_url)
        monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    server.show_chat()
    frame = page.frame_locator("iframe")
    click_button(frame, "What is 347 * 12?")
    expect(frame.locator(".calculation")).to_have_text(re.compile("4164"))
    assert "credential" not in "".join(outputs)
    assert httpx.get(f"{proxy_url}/v1/models", trust_env=False).status_code == 403
