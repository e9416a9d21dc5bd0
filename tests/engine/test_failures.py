import email.utils
import io
import json
import time

import pytest
import requests

from worker.engine import failures
from worker.engine.dialects import openai
from worker.engine.dialects.dialect import CompletionRequest
from worker.engine.failures import Kind, ServerError


def response(status, body="", **headers):
    made = requests.Response()
    made.status_code, made.raw = status, io.BytesIO(body.encode())
    made.headers.update({name.replace("_", "-"): value for name, value in headers.items()})
    return made


@pytest.mark.parametrize(
    "status, body, kind",
    [
        (400, '{"detail": "you said: out of memory"}', Kind.REFUSAL),
        (422, "", Kind.REFUSAL),
        (401, "", Kind.FATAL),
        (404, "", Kind.FATAL),
        (408, "", Kind.TRANSIENT),
        (429, "", Kind.OVERLOAD),
        (502, "<html>", Kind.TRANSIENT),
        (503, '{"error": {"message": "Loading model"}}', Kind.LOADING),
        (503, "", Kind.LOADING),
        (503, '{"message": "The request queue is full."}', Kind.OVERLOAD),
        (503, '{"error": "server busy, please try again."}', Kind.OVERLOAD),
        (503, '{"error": {"message": "no slot available"}}', Kind.OVERLOAD),
        (500, '{"error": "CUDA out of memory"}', Kind.OUT_OF_MEMORY),
    ],
)
def test_http_errors(status, body, kind):
    assert failures.from_response(response(status, body)).kind is kind


@pytest.mark.parametrize(
    "payload, kind",
    [
        ({"error": "odd", "error_type": "validation"}, Kind.REFUSAL),
        ({"error": "busy", "error_type": "overloaded"}, Kind.OVERLOAD),
        ({"error": "boom", "error_type": "generation"}, Kind.TRANSIENT),
        ({"error": {"message": "odd", "code": 400}}, Kind.REFUSAL),
        (
            {"error": {"message": "Context size has been exceeded.", "code": 500}},
            Kind.OUT_OF_MEMORY,
        ),
    ],
)
def test_errors_in_a_stream(payload, kind):
    assert failures.from_event(json.dumps(payload)).kind is kind


def test_an_abort_is_transient():
    with pytest.raises(ServerError) as aborted:
        openai.parse('{"choices": [{"finish_reason": "abort"}]}', CompletionRequest("", [], None))
    assert aborted.value.kind is Kind.TRANSIENT


def test_retry_after_is_read_in_both_forms():
    def delay(value):
        return failures.from_response(response(429, Retry_After=value)).retry_after

    assert (delay("3"), delay("9" * 400)) == (3, 3600)
    assert 3 < delay(email.utils.formatdate(time.time() + 6, usegmt=True)) <= 6
    assert [delay(f"Fri, 25 Dec {year} 07:00:00 GMT") for year in (2015, 2999)] == [0, 3600]
    for nonsense in ("soon", "nan", "Fri, 25 Dec 99999999999 07:00:00 GMT"):
        assert delay(nonsense) == 0
