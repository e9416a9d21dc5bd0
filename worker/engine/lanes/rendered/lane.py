"""Which jobs the rendered lane can do, and the kind of generation that each needs."""

from worker.engine.lanes.rendered.constrained import ConstrainedGeneration
from worker.engine.lanes.rendered.generation import RenderedGeneration, RenderedModel
from worker.engine.lanes.rendered.steered import SteeredGeneration
from worker.engine.model.model import Model
from worker.engine.schemas.checker import BoundedChecker
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server
from worker.protocol.job import GenerateJob, Job, decline, invalid
from worker.text.output.constraints import JsonFormat
from worker.text.output.toolbox import Toolbox
from worker.text.prompt.tools import IGNORED_TOOLS, tool_names

_TOOL_FEATURES = ("tools", "forced_call")


class RenderedLane:
    def __init__(self, model: Model, pool: DeploymentPool) -> None:
        self._shared, self._pool = RenderedModel(model, pool), pool
        self._renderer = self._shared.renderer
        self._family = family = self._renderer.family
        # A block can be read without its markers only if the model leaves them out anyway.
        calls = family.calls.markers if family.calls and family.calls.bare != "usually" else ()
        added = self._renderer.vocabulary.added.values()
        # A GGUF file makes a control token of any that looks like one.
        special = self._shared.special_markers + [
            t for t in added if t.startswith(("<|", "<\uff5c"))
        ]
        self._calls_need_special_tokens = any(
            token in marker for marker in calls for token in special
        )
        thoughts = "\0".join(marker for pair in family.thoughts for marker in pair)
        self.has_thought_tokens = any(token.strip() and token in thoughts for token in added)
        self.has_special_thought_tokens = any(token in thoughts for token in special)

    def lacks(self, server: Server) -> dict[str, str]:
        dialect = server.dialect
        this_server = f"this {dialect.name} server"
        # Only a prompt's log probabilities need the server's `echo`.
        lacks = dict.fromkeys(dialect.lacks - {"echo"}, f"is not supported by {this_server}")
        if "forced_call" in lacks:
            lacks["forced_call"] = f"cannot be enforced by {this_server}"
        if "prompt_ids" in lacks:
            lacks["prompt_ids"] = f"must be text: {this_server} takes no token ids"
        lacks["images"] = "can only be read by the server's own chat route"
        hidden = f"cannot be read, as {this_server} hides the special tokens that mark them"
        renders_tools = self._renderer.format.renders_tools
        if not renders_tools and not self._renderer.allows_user_template:
            lacks["tools"] = IGNORED_TOOLS
            lacks.pop("forced_call", None)  # So that the reason for `tools` is the one given.
        elif renders_tools and not self._family.reads_calls:
            unknown = "cannot be used: the format of this model's calls is unknown"
            lacks |= dict.fromkeys(_TOOL_FEATURES, unknown)
        elif self._calls_need_special_tokens and not dialect.shows_special_tokens:
            lacks |= dict.fromkeys(_TOOL_FEATURES, hidden)
        has_special_channels = self._family.has_channels and self._shared.special_markers
        if has_special_channels and not dialect.shows_special_tokens:
            lacks["messages"] = f"of this model {hidden}"
        return lacks

    def prepare(self, request_id: str, job: Job) -> RenderedGeneration:
        assert isinstance(job, GenerateJob)
        for deployment in self._pool.healthy:
            self._decline_values_that_it_lacks(job, deployment.server)
        checker = BoundedChecker()
        toolbox = Toolbox.of(job, checker) if tool_names(job) else None
        if job.tool_choice == "required":
            if self._shared.family_for(job).calls is None:
                raise invalid("tools", IGNORED_TOOLS)
        elif job.json_schema is not None:
            wanted = JsonFormat(job.json_schema, checker)
            return ConstrainedGeneration(self._shared, request_id, job, toolbox, wanted)
        generation = SteeredGeneration if toolbox else RenderedGeneration
        return generation(self._shared, request_id, job, toolbox)

    def _decline_values_that_it_lacks(self, job: GenerateJob, server: Server) -> None:
        """`lacks` names whole features. These depend on what the job asks of one."""
        dialect = server.dialect
        problem = f"is not supported by this {dialect.name} server"
        if job.echo and job.top_logprobs is not None and "echo" in dialect.lacks:
            raise decline("echo", f"with logprobs {problem}")
        if job.json_schema is not None and (why := dialect.schema_problem(job.json_schema)):
            raise decline("response_format", why)
        is_blind = job.stop and not dialect.shows_special_tokens
        if is_blind and set(job.stop) & set(self._renderer.stops.plus(job.stop).around_tokens):
            raise decline("stop", f"with a special token inside {problem}")
        special_stops = self._shared.spellings.intersection(job.stop) - self._shared.turn_ends
        if special_stops and server.info.hides_special_tokens:
            raise decline("stop", f"at a special token {problem}")
