"""One generation server: finding out what it is, checking its health, and sending it requests."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeVar

import gevent
import requests
from loguru import logger

from worker.engine import dialects, failures
from worker.engine.dialects import catalogs
from worker.engine.dialects.dialect import (
    Ask,
    CompletionRequest,
    Dialect,
    Json,
    Part,
    Scores,
    ServerInfo,
    TokenizerRoutes,
    Vectors,
    Way,
)
from worker.engine.failures import Kind, ServerError
from worker.engine.servers import stream
from worker.engine.servers.hang_ups import HangUpWatch
from worker.engine.servers.stream import Chunks
from worker.protocol import codec
from worker.protocol.features import Task
from worker.protocol.job import EmbedJob, GenerateJob, Message, RerankJob, Sampling, decline
from worker.runtime import network, traces

T = TypeVar("T")

_CONNECT_SECONDS = 5
_INQUIRY_SECONDS = 10
_LOAD_SECONDS = 600
_NO_CHAT_SECONDS = 60
_NO_SUCH_ROUTE = (400, 404, 405, 501)
_WRONG_KEY = (401, 403)
_ONE_TOKEN = Sampling(temperature=0, max_new_tokens=1)


@dataclasses.dataclass(frozen=True, repr=False)  # It holds secrets.
class ServerOptions:
    api: str  # A dialect's name, or "auto".
    tgi_route: str
    timeouts: stream.Timeouts
    bearer_token: str | None = None
    basic_auth: tuple[str, str] | None = None
    served_model_name: str | None = None
    model_id: str | None = None  # The name to ask for, where the server lists several.
    max_total_length: int | None = None


class Server:
    """One model at a URL. Its dialect says what to send; this class sends it.

    `model` is what requests call the model. Every method may raise ServerError, and those that
    send a job's request also JobError.
    """

    def __init__(self, url: str, options: ServerOptions) -> None:
        self.url = url
        self._options = options
        self._dialects = dialects.by_name(options.tgi_route)
        self.dialect, self.info = self._dialects[dialects.FALLBACK], ServerInfo()
        self.has_chat: bool | None = None  # Whether that route works. None: nothing needed it yet.
        self.may_load = True  # Whether finding out about the model may load it.
        self.has_hidden_output = False  # It has counted output that it did not show.
        self.continues: dict[Part, Way | None] = {}  # On its chat route. Empty until proven.
        self._looks_like = self.dialect  # By its pages. Only a trial shows whether it is.
        self._is_plain = self._has_passed_trial = False
        self._found_lacks: frozenset[str] = frozenset()
        self._ask_for_chat_at = 0.0
        self._first_name: str | None = None
        self._health_route = self.dialect.health_routes[0]
        self._health_seconds = max(dialect.health_seconds for dialect in self._dialects.values())
        self.on_hang_up: Callable[[], None] = lambda: None  # Its process may have ended.
        self._session = _session(url, options)
        self._hang_ups = HangUpWatch(_session(url, options), lambda: self.on_hang_up())
        self._route = functools.cache(
            lambda path: network.StreamingRoute(self._session, url + path)
        )

    def identify(self) -> None:
        """Set `dialect` and `info`, if the server is healthy."""
        self._identify(self._inquiry())

    def read_catalog(self) -> catalogs.Catalog:
        self._identify(inquiry := self._inquiry())
        try:
            return catalogs.read(self.dialect.name, inquiry, self.info)
        except (AttributeError, KeyError, TypeError):
            raise failures.broken("it lists its models in an unknown way") from None

    def _inquiry(self) -> "_HttpInquiry":
        return _HttpInquiry(self._ask, self._options, self._first_name, self.info, self.may_load)

    def _identify(self, inquiry: "_HttpInquiry") -> None:
        # Health comes first, because a server that is still loading cannot say what it is.
        self._find_health_route(inquiry, self._candidates())
        try:
            dialect, info = self._detect(inquiry)
        except (AttributeError, KeyError, TypeError):
            raise failures.broken("it describes itself in an unknown way") from None
        self._find_health_route(inquiry, [dialect])
        ids = dialect.tokenize(inquiry, info) if dialect.tokenize and self.may_load else None
        if (dialect.name, info.version) != (self._looks_like.name, self.info.version):
            self._is_plain = self._has_passed_trial = self.has_hidden_output = False
            self._found_lacks = frozenset()
        self._looks_like = dialect
        if self._is_plain:
            dialect = self._dialects[dialects.GENERIC]
            listed = dialect.describe(inquiry) or info
            info = dataclasses.replace(info, names=listed.names)
        if info.hides_special_tokens:
            dialect = dataclasses.replace(
                dialect, shows_special_tokens=False, may_ignore_stop_tokens=True
            )
        info = dataclasses.replace(info, lacks=info.lacks | self._found_lacks)
        self.info = dataclasses.replace(info, sample_ids=ids if isinstance(ids, list) else None)
        may_have_gained_chat = not self.has_chat and monotonic() > self._ask_for_chat_at
        if may_have_gained_chat or dialect.name != self.dialect.name:
            self.has_chat = None if dialect.chat else False
        self.dialect = dataclasses.replace(dialect, lacks=dialect.lacks | info.lacks)
        self._first_name = self._first_name or info.name
        self._health_seconds = dialect.health_seconds

    def try_out(self, trial: Callable[[], T], model: str) -> T:
        """Run a trial. If it fails, the server may only look like its kind: try it as plain."""
        try:
            result = trial()
        except ServerError as error:
            if not self._may_be_plain(error):
                raise
            result = self._try_as_plain(trial, error)
        self._has_passed_trial = True
        if find_lacks := self.dialect.find_lacks:
            self._found_lacks = find_lacks(self._inquiry(), model)
            self.identify()
        return result

    def check_health(self) -> None:
        response = self._ask(self._health_route, None, self._health_seconds)
        if response.status_code != 200:
            raise _unexpected(self._health_route, response)

    def drop_idle_connections(self) -> None:
        self._session.close()
        self._route.cache_clear()
        self._hang_ups.drop_connection()

    def find_task(self, model: str) -> Task | None:
        """None if it both generates and embeds."""
        route, ranking = self.dialect.embeddings, self.dialect.rerank
        if self.info.embeds is False or route is None:
            return "generate"
        if self.info.embeds and not ranking:
            return "embed"
        embeds = _works(lambda: self._embed_sample(model))
        may_rank = ranking and (ranking.excludes_embedding or not embeds)
        if may_rank and _works(lambda: self.rerank(RerankJob("Hi", ["Hello"]), model)):
            return "rerank"
        if self.info.embeds:
            return "embed"
        if not embeds:
            return "generate"
        if route.excludes_generation or not _works(lambda: self._complete_one_token(model)):
            return "embed"
        return None

    def find_chat(self, model: str) -> bool:
        if self.has_chat is None:
            greeting = GenerateJob([Message("user", "Hi")], sampling=_ONE_TOKEN)
            if not any(_works(lambda: _read_one(self.chat(greeting, model))) for _ in range(3)):
                self._complete_one_token(model)  # If this fails too, the server is at fault.
                self.has_chat, self._ask_for_chat_at = False, monotonic() + _NO_CHAT_SECONDS
        return bool(self.has_chat)

    def stream(self, request: CompletionRequest, model: str) -> Chunks:
        dialect = self.dialect
        post = self._post(dialect.route, dialect.body(request, model, self.info))
        parse = dialect.parse
        chunks = stream.read(post, dialect, lambda e: parse(e, request), self._options.timeouts)
        return stream.split_echo(chunks, request) if request.echo else chunks

    def chat(self, job: GenerateJob, model: str, has_vision: bool | None = None) -> Chunks:
        if (route := self.dialect.chat) is None:
            raise decline("model", f"has no chat route on this {self.dialect.name} server")
        post = self._post(route.path, route.body(job, model, self.info.with_vision(has_vision)))
        parse = route.parse
        chunks = stream.read(post, self.dialect, lambda e: parse(e, job), self._options.timeouts)
        chunks = stream.require_shown(chunks)
        with contextlib.closing(chunks):
            first = next(chunks)
            self.has_chat = True
            yield first
            yield from chunks

    def embed(self, embedding: EmbedJob, model: str) -> Vectors:
        if (route := self.dialect.embeddings) is None:
            raise decline("model", f"makes no embeddings on this {self.dialect.name} server")
        body = route.body(embedding, model, self.info)
        return self._run_batch(route.path, body, route.parse, "embeddings")

    def rerank(self, job: RerankJob, model: str) -> Scores:
        if (route := self.dialect.rerank) is None:
            raise decline("model", f"ranks no documents on this {self.dialect.name} server")
        return self._run_batch(route.path, route.body(job, model, self.info), route.parse, "scores")

    def _embed_sample(self, model: str) -> None:
        """SGLang gives a reranker's score as a vector of one number."""
        if [len(vector) for vector in self.embed(EmbedJob(["Hi"]), model).vectors] == [4]:
            raise failures.broken("it gives a score, and no vector")

    def _run_batch(self, route: str, body: Json, parse: Callable[[str], T], what: str) -> T:
        response = self._ask(route, body, self._options.timeouts.first_token, is_job=True)
        if response.status_code != 200:
            raise self.dialect.correct_error(failures.from_response(response), False)
        try:
            return parse(response.content.decode(errors="replace"))
        except (ValueError, OverflowError):
            raise failures.broken(f"unreadable {what}") from None

    def encode(self, text: str, model: str, is_prompt: bool = False) -> list[int]:
        """By the server's own tokenizer. A prompt also gets the tokens that begin one."""
        return self._use_tokenizer(model, lambda routes, ask: routes.encode(ask, text, is_prompt))

    def decode(self, ids: list[int], model: str) -> str:
        return self._use_tokenizer(model, lambda routes, ask: routes.decode(ask, ids))

    def render(self, job: GenerateJob, model: str) -> list[int]:
        """The prompt that the chat route would build. An image may count as its marker only."""
        assert self.dialect.chat
        chat = self.dialect.chat.body(job, model, self.info)
        return self._use_tokenizer(model, lambda routes, ask: routes.render(ask, chat))

    def render_text(self, job: GenerateJob, model: str) -> str:
        assert self.dialect.chat
        if (render := self.dialect.chat.render) is None:
            return self.decode(self.render(job, model), model)
        chat = self.dialect.chat.body(job, model, self.info)
        return self._consult(model, lambda ask: render(ask, chat))

    def _use_tokenizer(self, model: str, use: Callable[[TokenizerRoutes, Ask], T]) -> T:
        if (routes := self.dialect.tokenizer) is None:
            raise decline("model", f"has no tokenizer that this {self.dialect.name} server shares")
        return self._consult(model, lambda ask: use(routes, ask))

    def _consult(self, model: str, use: Callable[[Ask], T]) -> T:
        def ask(route: str, body: Json) -> Json:
            seconds = self._options.timeouts.first_token  # A cold model is loaded first.
            response = self._ask(route, {"model": model} | body, seconds, is_job=True)
            if response.status_code in (404, 405, 501):
                raise decline("model", f"is on a server that does not answer {route}")
            if response.status_code != 200:
                raise self.dialect.correct_error(failures.from_response(response), False)
            return _json_object(response)

        try:
            return use(ask)
        except (KeyError, TypeError):
            raise failures.broken("it gave an unreadable prompt or tokens") from None

    def _may_be_plain(self, error: ServerError) -> bool:
        is_settled = self._has_passed_trial or self._options.api != "auto"
        if is_settled or error.means_not_now or self.dialect.may_hide_output:
            return False  # The last are plain already.
        has_no_such_route = error.summary in ("HTTP 404", "HTTP 405", "HTTP 501")
        return has_no_such_route or not self.dialect.alters_plain_requests

    def _try_as_plain(self, trial: Callable[[], T], failure: ServerError) -> T:
        try:
            self._speak(plainly=True)
            result = trial()
        except ServerError:
            raise failure from None
        finally:
            self._speak(plainly=False)
        with contextlib.suppress(ServerError):  # Its trouble may just have passed.
            return trial()
        logger.warning(
            "{} looks like {}, but failed its trial ({}). It works as a plain OpenAI server",
            self.url,
            self.dialect.name,
            failure.summary,
        )
        self._speak(plainly=True)
        return result

    def _speak(self, plainly: bool) -> None:
        self._is_plain = plainly
        self.identify()

    def _complete_one_token(self, model: str) -> None:
        _read_one(self.stream(CompletionRequest("Hi", None, _ONE_TOKEN), model))

    def _post(self, route: str, body: Json) -> Callable[[], requests.Response]:
        """The stream keeps all deadlines but that for connecting."""
        data, keep_alive = codec.encode(body), self.dialect.keeps_connections
        return lambda: self._route(route).post(data, _CONNECT_SECONDS, keep_alive)

    def _candidates(self) -> list[Dialect]:
        """The last dialect found goes first, so that a health check asks no foreign routes."""
        known = self._dialects
        is_special = self.info != ServerInfo() and self._looks_like.name != dialects.GENERIC
        return [self._looks_like, *known.values()] if is_special else [*known.values()]

    def _detect(self, inquiry: "_HttpInquiry") -> tuple[Dialect, ServerInfo]:
        known = self._dialects
        named = known.get(self._options.api)
        refusal = info = None
        for dialect in (named, known[dialects.GENERIC]) if named else self._candidates():
            try:
                if info := dialect.describe(inquiry):
                    break
            except ServerError as error:
                if error.kind is not Kind.FATAL:
                    raise
                refusal = error  # A gateway may let only some routes through.
        if refusal and not (named or info):
            raise refusal
        dialect = named or (dialect if info else known[dialects.FALLBACK])
        # llama.cpp lists its models to anyone, so only the route that generates can tell.
        if refusal and (response := self._ask(dialect.route, {})).status_code in _WRONG_KEY:
            raise _unexpected(dialect.route, response)
        return dialect, info or ServerInfo()

    def _find_health_route(self, inquiry: "_HttpInquiry", candidates: list[Dialect]) -> None:
        """Takes the first route that exists, and raises ServerError unless it answers 200."""
        routes = [route for dialect in candidates for route in dialect.health_routes]
        expected = candidates[0].health_routes[-1]  # If none exists, the error names this one.
        for route in (*routes, expected):
            response = inquiry.page(route, self._health_seconds)
            if response.status_code not in _NO_SUCH_ROUTE:
                break
        self._health_route = route
        if response.status_code != 200:
            raise _unexpected(route, response)

    def _ask(
        self, route: str, body: Json | None, seconds: float = _INQUIRY_SECONDS, is_job: bool = False
    ) -> requests.Response:
        method, data = ("GET", None) if body is None else ("POST", codec.encode(body))
        silence = failures.broken(f"{route} did not answer in {seconds:g} s")
        try:
            with gevent.Timeout(seconds, failures.SilenceError(seconds) if is_job else silence):
                send = self._session.request if is_job else self._hang_ups.request
                url, headers = self.url + route, traces.outgoing_headers() if is_job else None
                return send(method, url, data=data, headers=headers, allow_redirects=False)
        except requests.RequestException as error:
            raise failures.from_exception(error) from None


class _HttpInquiry:
    """One round of questions to a server. No page is fetched twice."""

    def __init__(
        self,
        ask: Callable[[str, Json | None, float], requests.Response],
        options: ServerOptions,
        first_name: str | None,
        known: ServerInfo,
        may_load: bool,
    ) -> None:
        self.wanted_length = options.max_total_length
        self.known, self.may_load = known, may_load
        self._ask, self._options, self._first_name = ask, options, first_name
        self._pages: dict[str, requests.Response] = {}

    def page(self, route: str, seconds: float) -> requests.Response:
        if route not in self._pages:
            self._pages[route] = self._ask(route, None, seconds)
        return self._pages[route]

    def get(self, route: str, *, loads_model: bool = False) -> Json:
        response = self.page(route, _LOAD_SECONDS if loads_model else _INQUIRY_SECONDS)
        if response.status_code != 200 and response.status_code not in _NO_SUCH_ROUTE:
            raise _unexpected(route, response)
        return _json_object(response)

    def post(self, route: str, body: Json, *, loads_model: bool = False) -> Json:
        response = self._ask(route, body, _LOAD_SECONDS if loads_model else _INQUIRY_SECONDS)
        status, has_answered_before = response.status_code, self.known.sample_ids is not None
        if loads_model and status >= 500:
            raise failures.from_response(response)
        # Left without an answer for a moment, we would take it for another server.
        if status in (429, 503) or (status >= 500 and has_answered_before):
            raise _unexpected(route, response)
        return _json_object(response)

    def choose(self, names: Sequence[str]) -> str | None:
        if self._options.served_model_name:
            return self._options.served_model_name
        if self._first_name in names:  # Models that it has gained since then do not matter.
            return self._first_name
        return names[0] if len(names) == 1 else self._options.model_id


def _session(url: str, options: ServerOptions) -> requests.Session:
    session = network.http_session(url)
    session.headers["Content-Type"] = "application/json"
    if options.bearer_token:
        session.headers["Authorization"] = f"Bearer {options.bearer_token}"
    if options.basic_auth:
        session.auth = requests.auth.HTTPBasicAuth(*map(str.encode, options.basic_auth))
    return session


def _read_one(chunks: Chunks) -> None:
    """Read an answer of one token, and let the server end it."""
    with contextlib.closing(chunks):
        next(chunk for chunk in chunks if not chunk.is_reading)
        stream.last_counts(chunks)


def _works(request: Callable[[], object]) -> bool:
    try:
        request()
    except ServerError as error:
        if error.means_not_now:
            raise
        return False
    return True


def _json_object(response: requests.Response) -> Json:
    try:
        value = response.json() if response.status_code == 200 else None
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _unexpected(route: str, response: requests.Response) -> ServerError:
    summary = f"{route} answered HTTP {response.status_code}"
    if response.status_code in _WRONG_KEY:
        summary += "; check BEARER_TOKEN, or BASIC_AUTH_USERNAME and BASIC_AUTH_PASSWORD"
    return ServerError(failures.from_response(response).kind, summary)
