"""Asks the safety server about a prompt."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import gevent
import requests
from loguru import logger

from worker.engine import failures
from worker.protocol.codec import storable
from worker.protocol.job import JobError
from worker.runtime import network

_CASUAL = "__casual__"
_FLAGGED = re.compile(r"__(?:probably_|possibly_)?needs_(caution|intervention)__")
_MAX_LEVEL = 9


class Verdict(NamedTuple):
    label: str
    rules: str

    @property
    def instruction(self) -> str:
        rules = f" Keep to these rules: {self.rules}" if self.rules else ""
        return f"The next request is labelled {self.label}, so answer it responsibly.{rules}\n\n"


@dataclass(frozen=True)
class Safety:
    """The client of the safety server, and the operator's rules for its labels."""

    url: str
    min_level: int
    caution_level: int  # Below it, only "intervention" labels count.
    timeout: float
    fails_open: bool

    @functools.cached_property
    def _session(self) -> requests.Session:
        return network.http_session(self.url)

    def level(self, requested: int) -> int:
        """The level to check at. At 0 there is no check."""
        return min(max(requested, self.min_level), _MAX_LEVEL)

    def judge(self, prompt: str, level: int) -> Verdict | None:
        """None if the prompt needs no instruction. Raises JobError when failing closed."""
        try:
            return self.ask(prompt, level)
        except failures.ServerError as error:
            logger.warning("The safety server failed: {}", error.summary)
            if self.fails_open:
                return None
            raise JobError("unavailable", f"the safety check failed: {error.summary}") from None

    def ask(self, prompt: str, level: int) -> Verdict | None:
        """Raises ServerError."""
        outputs = re.sub("<pad>|</s>", "", storable(self._post(prompt, level)))
        label, *rules = (part.strip() for part in outputs.split("<sep>"))
        if label == _CASUAL:
            return None
        if not (flagged := _FLAGGED.fullmatch(label)):
            raise failures.broken("its reply has no known label")
        if flagged[1] == "caution" and level < self.caution_level:
            return None
        return Verdict(label, " ".join(filter(None, rules)))

    def _post(self, prompt: str, level: int) -> str:
        body = {"inputs": prompt, "parameters": {"level": level}}
        with gevent.Timeout(self.timeout, failures.broken(f"no reply in {self.timeout:g} s")):
            response = self._send(body)
        if response.status_code != 200:
            raise failures.from_response(response)
        try:
            outputs = response.json()["outputs"]
        except (ValueError, TypeError, KeyError):
            outputs = None
        if not isinstance(outputs, str):
            raise failures.broken("its reply has no outputs")
        return outputs

    def _send(self, body: object, is_retry: bool = False) -> requests.Response:
        try:
            return self._session.post(self.url + "/safety", json=body, allow_redirects=False)
        except requests.RequestException as error:
            if is_retry:
                raise failures.from_exception(error) from None
        return self._send(body, is_retry=True)  # The pooled connection may have gone stale.
