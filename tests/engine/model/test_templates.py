import pytest

from worker.engine.model.templates import render_untrusted
from worker.protocol.job import JobError

CHAT = [{"role": "user", "content": "Hi 🙂"}]


def test_a_requests_template_sees_the_messages_and_variables():
    assert render_untrusted("{{ messages[0].content }}{{ end }}", CHAT, {"end": "!"}) == "Hi 🙂!"


@pytest.mark.parametrize(
    "source, problem",
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "long"),
        ("{{ messages[0].content * 10**9 }}", "MemoryError"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_requests_template_is_sandboxed_and_bounded(source, problem):
    with pytest.raises(JobError, match=f"user_template.*{problem}"):
        render_untrusted(source, CHAT, {})
