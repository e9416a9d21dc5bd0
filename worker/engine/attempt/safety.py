"""Asks the safety server about a prompt."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gevent
import requests
from loguru import logger

from worker.engine import failures
from worker.protocol.codec import storable
from worker.protocol.job import fault
from worker.runtime import network

_CASUAL = "__casual__"
_FLAGGED = re.compile(r"__(?:probably_|possibly_)?needs_(caution|intervention)__")
_MAX_LEVEL = 9
_TRIAL_PROMPT = "Hello."
_POLL_SECONDS = 0.5
_SURELY_DOWN = (failures.Kind.UNREACHABLE, failures.Kind.TIMEOUT)


class Verdict(NamedTuple):
    label: str
    rules: str

    @property
    def instruction(self) -> str:
        rules = f" Keep to these rules: {self.rules}" if self.rules else ""
        return f"The next request is labelled {self.label}, so answer it responsibly.{rules}\n\n"


@dataclass
class Safety:
    """The client of the safety server, and the operator's rules for its labels.

    After a failure, a harmless prompt shows whether the server or the request was at fault. While
    the server is, `problem` says so, and the worker takes no work. One that fails open has none.
    """

    url: str
    min_level: int
    caution_level: int  # Below it, only "intervention" labels count.
    timeout: float
    fails_open: bool

    def __post_init__(self) -> None:
        self.problem: str | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._session = network.http_session(self.url)
        self._watcher: gevent.Greenlet[..., None] | None = None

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
            if error.kind in _SURELY_DOWN:
                self._set_problem(error.summary)
            self._watch_until_well()
            raise fault("interrupted", f"the safety check failed: {error.summary}") from None

    def check_at_start(self) -> None:
        if not (self.fails_open or self._passes_trial()):
            self._watch_until_well()

    def run_trial(self) -> None:
        """Raises ServerError."""
        self.ask(_TRIAL_PROMPT, level=1)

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

    def _watch_until_well(self) -> None:
        def watch() -> None:
            while not self._passes_trial():
                gevent.sleep(_POLL_SECONDS)

        if self._watcher is None or self._watcher.dead:
            self._watcher = gevent.spawn(watch)

    def _passes_trial(self) -> bool:
        try:
            self.run_trial()
        except failures.ServerError as error:
            self._set_problem(error.summary)
        else:
            self._set_problem(None)
        return self.problem is None

    def _set_problem(self, problem: str | None) -> None:
        if problem == self.problem:
            return
        self.problem = problem
        if problem:
            logger.warning("Waiting for the safety server {}: {}", self.url, problem)
        else:
            logger.info("The safety server {} is healthy", self.url)
        self.on_change()

    def _post(self, prompt: str, level: int) -> str:
        body = {"inputs": prompt, "parameters": {"level": level}}
        with gevent.Timeout(self.timeout, failures.timed_out(f"no reply in {self.timeout:g} s")):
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
