import pytest

from worker.coordinator.access.origins import is_allowed, is_foreign, parse_origin


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        ("HTTPS://App.Example/", "https://app.example"),
        ("https://app.example:443", "https://app.example"),
        ("http://[::1]:3000", "http://[::1]:3000"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("chrome-extension://abc", "chrome-extension://abc"),
    ],
)
def test_an_origin_is_spelled_as_a_browser_does(text, origin):
    assert parse_origin(text) == origin


@pytest.mark.parametrize(
    "text", ["app.example", "https://a.example/app", "https://*.example", "null"]
)
def test_what_no_browser_would_send_is_refused(text):
    with pytest.raises(ValueError, match="origins such as"):
        parse_origin(text)


def test_which_pages_are_foreign():
    local = [
        "",
        "http://localhost:3000",
        "http://a.localhost",
        "http://127.0.0.2",
        "http://[::1]:1",
    ]
    foreign = [
        "null",
        "http://localhost.example",
        "http://127.0.0.1.example",
        "http://[",
        "http://",
    ]
    assert [
        origin for origin in [*local, "app://editor", *foreign] if is_foreign(origin)
    ] == foreign


def test_a_star_allows_every_origin_but_null():
    assert is_allowed("https://app.example", {"*"})
    assert not is_allowed("null", {"*"})
