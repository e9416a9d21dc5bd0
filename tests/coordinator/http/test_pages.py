"""The status page and the API's documentation, in headless Chromium."""

import json
import re
import subprocess
import sys
import uuid
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.coordinator import CLIENT_KEY, PATIENCE, clean_environment, coordinator
from tests.support.programs import require
from worker import __version__

pytestmark = pytest.mark.xdist_group("coordinator_pages")

ADMIN_KEY = "50%off"
MARKUP = "<b>bold</b>"
TEAM = f"""
keys.ops = {{ key = "{ADMIN_KEY}", admin = true }}
keys.guest = {{ key = "key-guest", models = ["rare"] }}
"""
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = require("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def hub(tmp_path):
    (config := tmp_path / "team.toml").write_text(TEAM)
    with coordinator(COORDINATOR_CONFIG_FILE=config) as hub:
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


def overflowing(page):
    """The text of whatever is wider than the room that it has."""
    return page.evaluate("""[...document.querySelectorAll("html, .card, td")]
        .filter((node) => node.scrollWidth > node.clientWidth + 1)
        .map((node) => node.textContent.slice(0, 60))""")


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
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_key_is_not_called_wrong_while_nobody_can_judge_it(hub, page):
    page.goto(hub.url)
    page.get_by_label("Client key").fill(CLIENT_KEY)
    hub.process.kill()
    page.get_by_role("button", name="Connect").click()
    expect(page.locator("#key-hint")).to_contain_text("does not answer")


def test_it_stays_live(hub, page):
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    expect(page.locator("#no-workers")).to_be_visible()
    expect(page.get_by_text(f"BACKEND_URL={hub.backend_url} API_KEY=")).to_be_visible()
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
    expect(page.locator("#total-slots")).to_have_text("1 / 1")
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

    expect(page.get_by_label("Message")).to_be_focused()

    ask(page, "Again")
    work = worker.take()
    assert work.job["messages"][2:] == [{"role": "user", "content": "More\n\nAgain"}]
    work.start().token("Half").fail("failed", MARKUP)
    expect(page.locator(".message .error")).to_have_text(MARKUP)
    expect(page.locator("#workers td").first).to_contain_text(MARKUP)
    assert page.locator("b").count() == 0


def test_a_refused_question_is_handed_back(hub, page):
    worker = hub.worker()
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    ask(page, "Too much")
    worker.take().fail("invalid_request", "That will not do.")
    expect(page.get_by_label("Message")).to_have_value("Too much")
    expect(page.get_by_role("log")).not_to_contain_text("Too much")
    ask(page, "Less")
    assert worker.take().job["messages"] == [{"role": "user", "content": "Less"}]


def test_an_answer_outlasts_a_double_click_and_says_where_it_is(hub, page):
    first = hub.worker("first")
    hub.ask_later()
    blocker = first.take()
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    page.get_by_label("Message").fill("Hi")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.get_by_label("Message")).to_be_focused()
    expect(footer := page.locator(".assistant small")).to_have_text("queued")
    blocker.answer("Done")
    first.take().start().token("Hel")
    expect(page.locator(".assistant .text")).to_have_text("Hel")
    first.leave()
    expect(footer).to_contain_text("waiting for a worker")
    hub.worker("second").take().answer("lo")
    expect(page.locator(".assistant .text")).to_have_text("Hello")
    expect(footer).to_have_text("second · moved from first")


def test_an_admin_drains_and_resumes_while_text_stays_selected(hub, page):
    worker = hub.worker("größe/1")
    hub.ask_later()
    work = worker.take()
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    expect(page.locator("#workers")).to_contain_text("größe/1")
    assert page.locator("#workers button").count() == 0
    page.goto(f"{hub.url}/#key={ADMIN_KEY}")
    page.get_by_role("button", name="Drain größe/1").click()
    expect(page.locator("#workers .badge")).to_have_text("draining")
    work.answer("Done")
    expect(page.locator("#workers .badge")).to_have_text("drained")
    expect(page.get_by_role("button", name="Resume größe/1")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#workers")).to_contain_text("serving")
    page.locator("#workers .name").select_text()
    hub.worker("an earlier name")
    expect(page.locator("#workers tr")).to_have_count(2)
    assert page.evaluate("getSelection().toString()").split()[0] == "größe/1"


def test_it_explains_trouble_even_on_a_phone(hub, page):
    hub.model = "an-organisation/a-model-with-a-long-name-Instruct-2507-GGUF"
    name = "gpu-" + "x" * 70
    sick = hub.worker(f"{name}-1")
    pending = hub.ask_later(extra_headers={"X-Request-Id": "trace-1"})
    for _ in range(2):
        sick.take().start().fail("failed")
    assert pending.exception()
    sick.send(response_type="capacity", slots=0, reason="the safety server is down")
    hub.worker(f"{name}-2").vanish()
    hub.link(key="wrong")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{hub.url}/#key={ADMIN_KEY}")
    expect(page.locator("#total-unhealthy")).to_have_text("1")
    expect(page.locator("#total-absent")).to_have_text("paused, 1 left, 1 refused")
    expect(page.locator("#workers")).to_contain_text("the safety server is down")
    expect(page.locator("#absent")).to_contain_text(f"{name}-2")
    expect(page.locator("#absent")).to_contain_text("API key")
    expect(page.locator("#absent")).to_contain_text("127.0.0.1")
    expect(page.locator("#workers")).to_contain_text("127.0.0.1, key: unnamed:")
    for text in ("trace-1", hub.model, f"{name}-1", "generation_failed"):
        expect(page.locator("#failures")).to_contain_text(text)
    assert not overflowing(page)
    page.goto(f"{hub.url}/docs")
    expect(page.locator("#ChatRequest")).to_be_attached()
    assert not overflowing(page)


def test_each_key_gets_a_chat_and_a_view_of_its_own(hub, page):
    hub.model = "an-embedder"
    hub.worker(task="embed")
    hub.model = "the-chat-model"
    worker = hub.worker()
    assert hub.models() == ["the-chat-model", "an-embedder"]
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    expect(page.locator("#model option")).to_have_text(["the-chat-model"])
    ask(page, "A secret")
    worker.take().answer("Kept")
    expect(page.get_by_role("log")).to_contain_text("Kept")
    page.get_by_label("Message").fill("A draft")

    page.get_by_title("Use another key").click()
    page.get_by_label("Client key").fill(ADMIN_KEY)
    page.get_by_role("button", name="Connect").click()
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.get_by_label("Message")).to_be_empty()
    expect(page.get_by_role("log")).to_be_empty()
    ask(page, "Mine")
    assert worker.take().job["messages"] == [{"role": "user", "content": "Mine"}]

    page.goto(f"{hub.url}/#key=key-guest")
    expect(page.locator("#no-workers")).to_have_text("No worker for your models.")
    expect(page.get_by_role("log")).to_be_empty()
    expect(page.locator("#model option")).to_have_count(0)


def test_it_says_what_each_machine_runs_and_how_to_add_one(hub, page):
    identity = uuid.uuid4().hex
    for hub.model, warmth in {"big": "cold", "small": "loaded"}.items():
        offer = {"identity": identity, "offer": hub.model, "warmth": warmth}
        hub.link().register(hub.info("desk") | offer)
    hub.link().register(hub.info("old") | {"version": "0.1.9"})
    hub.worker("sick").send(response_type="capacity", slots=0, reason="its server is down")
    twins = [hub.worker("twin") for _ in range(2)]
    page.goto(f"{hub.url}/#key={ADMIN_KEY}")
    expect(page.locator("#total-workers")).to_have_text("5")
    expect(page.locator("#total-slots")).to_have_text("0 / 4")  # A second model adds none.
    names = ["sick", "old0.1.9, but", f"desk{__version__}", "twin", "twin"]
    expect(page.locator("#workers .name")).to_contain_text(names)
    page.get_by_label("Filter").fill("DESK")
    expect(page.locator("#workers .model")).to_have_text(["smallloaded", "bignot loaded"])
    expect(page.locator("#workers button")).to_have_count(1)
    page.get_by_label("Filter").fill("desk paused")
    expect(page.get_by_text("No machine matches")).to_be_visible()

    twins[0].vanish()
    expect(page.locator("#absent")).to_contain_text("twin")
    hub.worker("twin")
    expect(page.locator("#absent-card")).to_be_hidden()

    page.get_by_text("Add a machine").click()
    expect(page.get_by_text("pip install")).to_be_visible()
    expect(page.get_by_text("Other machines cannot reach")).to_be_visible()


def test_the_models_of_one_machine_share_its_slots(hub, page):
    identity = uuid.uuid4().hex
    for hub.model in "abc":
        hub.link().register(hub.info("desk", slots=4) | {"identity": identity, "offer": hub.model})
    hub.worker("other", slots=2)
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    expect(page.locator("#total-slots")).to_have_text("0 / 6")


def test_a_failed_drain_is_named_until_the_coordinator_returns(hub, page):
    hub.worker("gpu")
    page.goto(f"{hub.url}/#key={ADMIN_KEY}")
    expect(button := page.get_by_role("button", name="Drain gpu")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_have_text("unreachable")
    button.click()
    error = page.locator("#admin-error")
    expect(error).to_have_text("Could not drain gpu. The coordinator does not answer.")
    expect(error).to_be_visible()
    page.context.set_offline(False)
    expect(error).to_be_hidden()


def test_it_charts_usage_and_dates_an_old_failure(hub, page):
    worker = hub.worker()
    pending = hub.ask_later()
    worker.take().start().token("Hi").finish(usage={"prompt_tokens": 1500, "completion_tokens": 1})
    pending.result()
    assert hub.ask_later(model="unknown").exception()
    page.clock.set_fixed_time(datetime.now() + timedelta(days=1))
    page.goto(f"{hub.url}/#key={ADMIN_KEY}")
    expect(page.locator("#failures .time")).to_contain_text(str(datetime.now().year))
    chart = page.locator("#tokens-chart")
    for span, label in {"hour": ":[0-5]0$", "day": ":00$", "week": "^Mon$"}.items():
        with page.expect_response(f"**/history?span={span}"):
            page.get_by_label("Time span").select_option(span)
        expect(chart.locator("text", has_text=re.compile(label)).first).to_be_visible()
        expect(chart.locator("text")).to_contain_text(["0", "1K", "2K"])
        expect(chart.locator("rect")).to_have_count(1)
        expect(page.locator("#users .number")).to_have_text(["1", "1,501", "100%"])
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").click()
    assert download.value.path().read_text().endswith(f",{hub.model},1,1500,1\n")


def test_the_docs_examples_work_as_they_are_shown(hub, page):
    def run(*command):
        options = {"env": clean_environment(CLIENT_API_KEY=CLIENT_KEY), "timeout": PATIENCE}
        pending = hub.later(subprocess.check_output, command, text=True, **options)
        worker.take().answer("Hel", "lo")
        return pending.result()

    worker = hub.worker()
    page.goto(f"{hub.url}/#key={CLIENT_KEY}")
    page.get_by_role("link", name="API").click()
    page.get_by_role("navigation", name="Index").get_by_role("link", name="Streaming").click()
    assert run("sh", "-c", page.inner_text("#stream-curl")).endswith("data: [DONE]\n\n")
    assert run(sys.executable, "-c", page.inner_text("#stream-python")) == "Hello"
    whole = run("sh", "-c", page.inner_text("[id='/v1/chat/completions'] pre"))
    assert json.loads(whole)["choices"][0]["message"]["content"] == "Hello"


def test_the_docs_show_the_routes_and_their_fields(hub, page):
    page.goto(f"{hub.url}/docs")
    expect(page.get_by_role("heading", name="POST /v1/chat/completions")).to_be_visible()
    expect(page.locator("#ChatRequest")).to_contain_text("max_thinking_tokens")
    expect(page.get_by_text(f"curl -X DELETE {hub.url}/v1/responses/ID")).to_be_visible()
    assert "undefined" not in page.inner_text("main")
    assert page.locator("tr:has(td[data-label=Meaning]:empty)").all_inner_texts() == []
    targets = page.eval_on_selector_all("a[href^='#']", "links => links.map((link) => link.hash)")
    sections = page.eval_on_selector_all("section", "cards => cards.map((card) => `#${card.id}`)")
    assert set(targets) == set(sections)
    for path, methods in hub.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            anonymous = {"headers": {"Authorization": None}, "timeout": PATIENCE}
            response = hub.http.request(
                method, hub.url + path.format(model="m", name="w", id="r"), **anonymous
            )
            assert response.status_code == (401 if "security" in operation else 200), path
