"""The status page and the API's documentation, in headless Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.coordinator import CLIENT_KEY, PATIENCE, coordinator
from tests.support.programs import require

pytestmark = pytest.mark.xdist_group("coordinator_pages")

MARKUP = "<b>bold</b>"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = require("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def hub():
    with coordinator() as hub:
        yield hub


@pytest.fixture
def page(browser, hub):
    errors, urls = [], []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert not errors
    assert all(url.startswith(hub.url) for url in urls)


def ask(page, question):
    page.get_by_label("Message").fill(question)
    page.get_by_label("Message").press("Enter")


def test_it_shows_nothing_without_the_client_key(hub, page):
    hub.worker(name="gpu-1")
    page.goto(hub.url)
    page.get_by_label("Client key").fill("wrong")
    page.get_by_role("button", name="Connect").click()
    expect(page.get_by_text("That key is wrong.")).to_be_visible()
    assert "gpu-1" not in page.content()
    page.get_by_label("Client key").fill(CLIENT_KEY)
    page.get_by_role("button", name="Connect").click()
    expect(page.get_by_text("gpu-1")).to_be_visible()


def test_it_stays_live(hub, page):
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    expect(page.locator("#no-workers")).to_be_visible()
    assert CLIENT_KEY not in page.url
    worker = hub.worker()
    clients = [hub.ask_without_reading() for _ in range(3)]
    worker.take().start().token("Many", tokens=1000)
    expect(page.locator("#total-speed")).not_to_have_text("0")
    expect(page.locator("#total-queued")).to_have_text("2")
    expect(page.locator("#total-slots")).to_have_text("1 / 1")
    expect(page.locator("#workers td").last).not_to_have_text("–")
    worker.send(response_type="capacity", slots=0, draining=True)
    expect(page.locator("#workers")).to_contain_text("draining")
    hub.process.kill()
    expect(page.get_by_role("status")).to_have_text("unreachable")
    for client in clients:
        client.close()


def test_its_chat_streams_remembers_stops_and_keeps_text_as_text(hub, page):
    hub.model = MARKUP
    worker = hub.worker(name=MARKUP)
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    ask(page, MARKUP)
    work = worker.take().start(truncated=True).token("", reasoning=MARKUP).token(MARKUP)
    assert work.job.get("truncate", True)
    expect(page.locator(".assistant .reasoning")).to_have_text(MARKUP)
    expect(page.locator(".assistant .text")).to_have_text(MARKUP)
    work.finish()
    expect(page.get_by_role("log")).to_contain_text("shortened")

    ask(page, "More")
    work = worker.take().start()
    assert [message["content"] for message in work.job["messages"]] == [MARKUP, MARKUP, "More"]
    page.get_by_role("button", name="Stop").click()
    assert worker.receive("cancel")["id"] == work.id
    work.fail("cancelled")
    expect(page.get_by_role("log")).to_contain_text("stopped")

    ask(page, "Again")
    worker.take().start().token("Half").fail("failed", MARKUP)
    expect(page.locator(".error")).to_have_text(MARKUP)
    expect(page.locator("#workers td").first).to_have_text(MARKUP)
    assert page.locator("b").count() == 0


def test_the_docs_show_the_routes_and_their_fields(hub, page):
    page.goto(f"{hub.url}/docs")
    expect(page.get_by_role("heading", name="POST /v1/chat/completions")).to_be_visible()
    expect(page.locator("#ChatRequest")).to_contain_text("max_thinking_tokens")
    assert "undefined" not in page.inner_text("main")
    for path, methods in hub.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            anonymous = {"headers": {"Authorization": None}, "timeout": PATIENCE}
            response = hub.http.request(method, hub.url + path.format(model="m"), **anonymous)
            assert response.status_code == (401 if "security" in operation else 200), path
