"""Which lane a job takes, and so what the worker can do.

The first rule that applies counts:

    the job is to tokenize or detokenize                         tokenizer
    the server embeds, or reranks                                embedding, rerank
    no renderer: MODEL_PROMPT_FORMAT=server, or no tokenizer     native
    a raw prompt, or a template of the request's own             rendered
    images                                                       native
    no template, or unreadable output, and a working chat route  native
    the same, but without that route                             refused
    tools that the template shows, but with unreadable calls     native
    calls or reasoning that a completion may hide, and a chat    native
    anything else                                                rendered
"""

from collections.abc import Callable

from msgspec.structs import replace

from worker.engine.dialects.dialect import Preset
from worker.engine.failures import Kind, ServerError
from worker.engine.lanes import continuation
from worker.engine.lanes.embeddings import EmbeddingLane
from worker.engine.lanes.lane import Lane
from worker.engine.lanes.native import NativeLane
from worker.engine.lanes.rendered import RenderedLane
from worker.engine.lanes.rerank import RerankLane
from worker.engine.lanes.tokenizer import TokenizerLane
from worker.engine.model.model import Model
from worker.engine.servers.health import Deployment
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server
from worker.protocol.features import Features, Task, needs_of
from worker.protocol.job import (
    EmbedJob,
    GenerateJob,
    Job,
    JobError,
    Message,
    RerankJob,
    Sampling,
    TokenizeJob,
    decline,
)
from worker.runtime.exits import ConfigError

_ONE_TOKEN = Sampling(temperature=0.0, max_new_tokens=1)
_OF_TOOLS = ("tools", "forced_call", "schema_beside_tools")


class Lanes:
    """The lanes of one model on one pool of deployments.

    A job may have to move to any deployment, so the worker lacks whatever one of them lacks.
    """

    def __init__(
        self, model: Model, pool: DeploymentPool, task: Task = "generate", is_native: bool = False
    ) -> None:
        self.model, self.pool, self.task = model, pool, task
        self._is_native = task == "generate" and (is_native or model.renderer is None)
        self._native = NativeLane(model, pool)
        self._rendered = None
        if task == "generate" and model.renderer:
            self._rendered = RenderedLane(model, pool)
        self._embedding, self._rerank = EmbeddingLane(model, pool), RerankLane(model, pool)
        self._tokenizer = TokenizerLane(model, pool)

    @property
    def default(self) -> Lane:
        if self.task != "generate":
            return self._embedding if self.task == "embed" else self._rerank
        return self._rendered if self._rendered and not self.chats_natively else self._native

    @property
    def chats_natively(self) -> bool:
        return self._is_native or any(
            server.has_chat and self._loses_output_on(server) for server in self.pool.servers
        )

    def only(self, deployment: Deployment) -> "Lanes":
        """For testing one deployment."""
        return Lanes(self.model, self.pool.only(deployment), self.task, self._is_native)

    def choose(self, job: Job) -> tuple[Lane, Callable[[Server], bool]]:
        """The job's lane, and a test for servers that can do it. Raises JobError."""
        needs, lane = needs_of(job), self.default
        if isinstance(job, GenerateJob):
            if job.best_effort:
                needs = needs.difference(Sampling.__struct_fields__)
            lane = self._choose_for_text(job, needs)
        elif isinstance(job, TokenizeJob):
            lane = self._tokenizer
        if objection := self._features(self._lacks_of(lane)).objection(needs):
            raise objection
        # A deployment that comes up while the job runs may be of another kind.
        return lane, lambda server: needs.isdisjoint(lane.lacks(server))

    def _choose_for_text(self, job: GenerateJob, needs: frozenset[str]) -> Lane:
        if not job.is_raw and any(
            self._loses_output_on(server) or ("tools" in needs and server.dialect.may_hide_output)
            for server in self.pool.servers
        ):
            self._native.find_chat()
        lane = self._lane_for(job, needs)
        is_chat = job.messages and job.user_template is None
        if is_chat and lane is self._rendered and (problem := self.chat_problem):
            raise decline("messages", problem)
        if lane is self._native and not self.chats_natively:
            self._native.find_chat()
        return lane

    def features(self) -> Features:
        """A mix of features that no one lane has is declined when a job asks for it."""
        renderer = self.model.renderer
        if not (renderer and self._rendered):
            return self._features(self._lacks_of(self.default))
        native, rendered = self._lacks_of(self._native), self._lacks_of(self._rendered)
        if self.chats_natively:
            lacks = {name: why for name, why in native.items() if name in rendered}
            lacks |= {name: native[name] for name in native.keys() & {"continuation"}}
        else:
            lacks = rendered
            problem = self.chat_problem
            if problem and not renderer.allows_user_template:
                lacks["messages"] = problem
        for name in ("images", *_OF_TOOLS) if self.sends_tools_natively else ("images",):
            lacks.pop(name, None)
            if name in native:
                lacks[name] = native[name]
        return self._features(lacks)

    @property
    def chat_problem(self) -> str | None:
        """Why chats are refused, though raw prompts are served."""
        if self.default is not self._rendered:
            return None
        servers: list[Server | None] = [*self.pool.servers] or [None]
        problems = (_why_chats_fail(self.model, server) for server in servers)
        return next(filter(None, problems), None)

    @property
    def sends_tools_natively(self) -> bool:
        """A template that ignores tools would do so on the server too."""
        renderer = self.model.renderer
        if self.chats_natively or not (renderer and self._rendered):
            return self.chats_natively
        may_hide_calls = any(
            server.dialect.may_hide_output and server.has_chat is not False
            for server in self.pool.servers
        )
        is_unreadable = may_hide_calls or "tools" in self._lacks_of(self._rendered)
        return renderer.format.renders_tools and is_unreadable

    @property
    def salts_cache(self) -> bool:
        return all(server.dialect.takes_cache_salt for server in self.pool.servers)

    def with_preset(self, job: GenerateJob, lane: Lane) -> GenerateJob:
        """The operator's model is the model, whichever lane serves it."""
        preset = next((server.info.preset for server in self.pool.servers), Preset())
        sampling, messages = job.sampling, job.messages
        if preset.max_new_tokens and not sampling.max_new_tokens:
            most = max(preset.max_new_tokens, sampling.min_tokens)
            sampling = replace(sampling, max_new_tokens=most)
        if messages and lane is self._rendered:  # A chat route adds these itself.
            if preset.system and messages[0].role != "system":
                messages = [Message("system", preset.system), *messages]
            start = 1 if messages[0].role == "system" else 0
            messages = [*messages[:start], *preset.messages, *messages[start:]]
        return replace(job, sampling=sampling, messages=messages)

    def prove_continuation(self, server: Server) -> None:
        """Only where answers may come from the chat route. Raises ServerError."""
        has_vision = server.info.with_vision(self.model.has_vision).has_vision
        may_chat = self.default is self._native or has_vision or self.sends_tools_natively
        if self.task == "generate" and may_chat and server.has_chat is not False:
            server.continues = continuation.prove(server, self.model.name_at(server.info))

    def smallest_job(self) -> Job:
        """What a user might ask, with an answer of one token."""
        if self.task == "embed":
            return EmbedJob(["Hello."])
        if self.task == "rerank":
            return RerankJob("Hello?", ["Hello."])
        if self.chat_problem:
            return GenerateJob(prompt="Hello.", sampling=_ONE_TOKEN)
        return GenerateJob([Message("user", "Hello.")], sampling=_ONE_TOKEN)

    def run_trial(self, server: Server) -> None:
        """One attempt at one token, or at one embedding. Raises ServerError."""
        server.try_out(lambda: self.ask_once(server), self.model.name_at(server.info))

    def ask_once(self, server: Server) -> None:
        job = self.smallest_job()
        if self.default is self._rendered:  # Whatever the template and the lengths, this fits.
            job = GenerateJob(prompt="Hello.", sampling=_ONE_TOKEN)
        try:
            list(self.default.prepare("trial", job).attempt(server))
        except JobError as error:
            raise ServerError(Kind.FATAL, str(error)) from None

    def _loses_output_on(self, server: Server) -> bool:
        """Whether a completion there has lost a part of an answer, or could lose the reasoning."""
        if self._rendered is None:
            return False
        if server.has_hidden_output:
            return True
        if server.dialect.may_hide_output:
            return self._rendered.has_thought_tokens
        return self._rendered.has_special_thought_tokens and not server.dialect.shows_special_tokens

    def _lane_for(self, job: GenerateJob, needs: frozenset[str]) -> Lane:
        if self._rendered is None:
            return self.default
        if job.is_raw or (job.user_template is not None and "images" not in needs):
            return self._rendered
        if "images" in needs or ("tools" in needs and self.sends_tools_natively):
            return self._native
        return self.default

    def _lacks_of(self, lane: Lane) -> dict[str, str]:
        lacks = {
            name: why for server in self.pool.servers for name, why in lane.lacks(server).items()
        }
        is_last_resort = lane is self._native and not self.chats_natively and "tools" in lacks
        if is_last_resort and (why := self._lacks_of(self.default).get("tools")):
            lacks["tools"] = f"{why}, and otherwise {lacks['tools']}"
            lacks.pop("forced_call", None)  # So that the reason for `tools` is the one given.
        return lacks

    def _features(self, lacks: dict[str, str]) -> Features:
        context = self.model.context(self.pool.limits)
        lengths = context.max_input, context.total
        lacks = lacks | self._lacks_of(self._tokenizer)
        return Features(*lengths, lacks, self.task, salts_cache=self.salts_cache)


def _why_chats_fail(model: Model, server: Server | None) -> str | None:
    """Why a chat that the worker renders would get a wrong answer."""
    if model.format_is_guessed:
        return (
            f"cannot be used, as {model.id} has no chat template and its server no working chat "
            "route: use /v1/completions, or set the worker's CHAT_TEMPLATE_FILE or "
            "MODEL_PROMPT_FORMAT"
        )
    if not (server and model.renderer) or server.dialect.shows_special_tokens:
        return None
    end = model.renderer.format.end_of_turn
    if server.dialect.may_ignore_stop_tokens and end in model.renderer.stops.whole_tokens.values():
        return (
            f"cannot be used, as this {server.dialect.name} server has no working chat route, and "
            f"may run on past the {end} that ends an answer: use /v1/completions"
        )
    return None


def find_working_lanes(
    model: Model, pool: DeploymentPool, deployment: Deployment, task: Task | None
) -> Lanes:
    """Lanes in which the deployment has passed a trial. Raises ServerError or ExitError."""
    server = deployment.server

    def trial() -> Lanes:
        lanes = find_lanes(model, pool, server, task)
        lanes.only(deployment).ask_once(server)
        return lanes

    return server.try_out(trial, model.name_at(server.info))


def find_lanes(model: Model, pool: DeploymentPool, server: Server, task: Task | None) -> Lanes:
    """Asks a server what it does, as far as that matters. Raises ServerError or ExitError."""
    name = model.name_at(server.info)
    # An embedding model that was made from a chat model, such as Qwen3's, still generates.
    task = task or server.find_task(name) or model.task
    if task is None:
        problem = f"{server.url} both generates and embeds, and nothing says what {model.id} is for"
        raise ConfigError(f"{problem}: set MODEL_TASK to generate or embed")
    lanes = Lanes(model, pool, task)
    can_render = model.renderer and not _why_chats_fail(model, server)
    if task != "generate" or (can_render and "messages" not in lanes.default.lacks(server)):
        return lanes
    has_chat = server.find_chat(name)
    if model.render_error and not has_chat:
        raise model.render_error
    return Lanes(model, pool, task, has_chat)
