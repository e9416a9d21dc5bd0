"""Has a server go on with an answer whose prompt it builds itself, and proves that it can.

There are two ways. By `prefill`, the answer so far is the chat's last message. By `completion`,
the server renders the chat, and completes that prompt with the answer so far behind it. Depending
on its release and the template, a server may take either for a new turn and say nothing, so only a
way that has passed `prove` is used.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from worker.engine.dialects.dialect import Chunk, CompletionRequest, Part, Way
from worker.engine.failures import ServerError
from worker.engine.servers.server import Server
from worker.engine.servers.stream import Chunks
from worker.protocol.job import GenerateJob, Image, JobError, Message, Sampling, fault
from worker.text.families.family import THINK
from worker.text.output.stop_matcher import StopMatcher

T = TypeVar("T")

PROOF_QUESTION = "Repeat this: The quick brown fox jumps over the lazy dog."
_PROOF_TOKENS = 8


class Written(NamedTuple):
    """An answer so far."""

    reasoning: str = ""
    text: str = ""

    @property
    def open_part(self) -> Part:
        return "reasoning" if self.reasoning and not self.text else "text"

    def plus(self, part: Part, more: str) -> "Written":
        return self._replace(**{part: getattr(self, part) + more})


def way_for(server: Server, job: GenerateJob, written: Written) -> Way | None:
    """How the server can go on from there, if at all."""
    if job.is_constrained and any(written):  # Its grammar would start afresh.
        return None
    if job.is_raw:
        return "completion"
    if not any(written):
        return "prefill"
    way = server.continues.get(written.open_part)
    if way == "completion":
        if written.reasoning and not server.continues.get("reasoning"):  # Its markers are unknown.
            return None
        has_calls_to_parse = job.tools and job.tool_choice != "none"
        if has_calls_to_parse or (_images(job) and not server.dialect.completes_with_images):
            return None
    return way


def go_on(
    server: Server,
    job: GenerateJob,
    model: str,
    written: Written,
    way: Way,
    has_vision: bool | None = None,
) -> Chunks:
    """The rest of the answer, or all of it. The job's `max_new_tokens` is for that rest."""
    if way == "completion":
        return _complete(server, job, model, written)
    part, space, route = written.open_part, "", server.dialect.chat
    if not (route and route.keeps_trailing_space):
        so_far: str = getattr(written, part)
        space = so_far[len(so_far.rstrip()) :]
        written = written._replace(**{part: so_far.rstrip()})
    last = Message("assistant", written.text, reasoning_content=written.reasoning or None)
    if any(written):
        job = replace(job, messages=[*job.messages, last], partial=True)
    chunks = server.chat(job, model, has_vision)
    return _without_space(chunks, part, space) if space else chunks


def _without_space(chunks: Chunks, part: Part, space: str) -> Chunks:
    """The client has this white space already, but the model does not, and writes it again."""
    with contextlib.closing(chunks):
        for chunk in chunks:
            if space and (piece := getattr(chunk, part)):
                repeated = min(len(space), len(piece) - len(piece.lstrip()))
                setattr(chunk, part, piece[repeated:])
                space = "" if piece[repeated:] else space[repeated:]
            yield chunk


def _complete(server: Server, job: GenerateJob, model: str, written: Written) -> Chunks:
    prompt = server.render_text(job, model) if job.prompt is None else job.prompt
    is_in_thought = prompt.rstrip().endswith(THINK.start)
    if written.reasoning and not is_in_thought:
        prompt += THINK.start if written.reasoning.startswith("\n") else f"{THINK.start}\n"
    if written.open_part == "reasoning":
        prompt += written.reasoning
    elif written.reasoning:
        prompt += f"{written.reasoning.rstrip()}\n{THINK.end}\n\n" + written.text.lstrip("\n")
    else:
        prompt += written.text
    ids = server.encode(prompt, model, is_prompt=job.is_raw) if server.dialect.tokenizer else None
    sampling = job.sampling
    if server.info.limit:
        room = max(1, server.info.limit.total - len(ids or ()))
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens or room, room))
    request = CompletionRequest(
        prompt,
        ids,
        sampling,
        job.top_logprobs,
        job.json_schema,
        cache_salt=job.dispatch.cache_salt,
        images=_images(job),
    )
    with contextlib.closing(server.stream(request, model)) as chunks:
        if written.open_part == "reasoning":
            yield from _rest_of_thought(chunks)
        yield from chunks


def _rest_of_thought(chunks: Chunks) -> Chunks:
    """Tells reasoning from text, as the chat route would. Ends once the text has begun."""
    end = StopMatcher([THINK.end])
    for chunk in chunks:
        if not end.matched:
            chunk.reasoning = end.feed(chunk.text)
            chunk.text = end.rest if end.matched else ""
        if chunk.finish and not end.matched:
            if chunk.finish != "length":  # Then the server may have hidden where the text began.
                raise fault("failed", "the continued answer ended inside its reasoning")
            chunk.reasoning += end.flush()
        chunk.text = chunk.text.lstrip()
        yield chunk
        if chunk.text:
            return


def _images(job: GenerateJob) -> list[Image]:
    return [part for message in job.messages for part in message.parts if isinstance(part, Image)]


def prove(server: Server, model: str) -> dict[Part, Way | None]:
    """How each part of this model's answers goes on as if undisturbed. Raises ServerError."""
    question = GenerateJob(
        [Message("user", PROOF_QUESTION)],
        sampling=Sampling(temperature=0.0, max_new_tokens=_PROOF_TOKENS),
    )

    def ask(written: Written, way: Way) -> list[Chunk]:
        return _unless_refused(lambda: list(go_on(server, question, model, written, way)))

    def goes_on(start: Written, part: Part, way: Way) -> bool:
        """Cuts a greedy sample before a space, with which no new turn begins, and asks again."""
        pieces = _pieces(ask(start, way) if any(start) else undisturbed, part)
        cuts = [at for at in range(1, len(pieces)) if _is_seam(pieces[at - 1], pieces[at])]
        # A busy server rounds otherwise from one request to the next, so a second cut may pass.
        for cut in cuts[:2]:
            rest = _pieces(ask(start.plus(part, "".join(pieces[:cut])), way), part)
            if "".join(rest).startswith("".join(pieces[cut : cut + 2]).rstrip()):
                return True
        return False

    undisturbed = ask(Written(), "prefill")
    thinks = any(chunk.reasoning for chunk in undisturbed)
    starts: dict[Part, Written] = {
        "text": Written("I will repeat it.", "The quick") if thinks else Written(),
        "reasoning": Written() if thinks else Written("I will write: The quick"),
    }
    proven: dict[Part, Way | None] = {"text": None, "reasoning": None} if thinks else {"text": None}
    for part, start in starts.items():
        has_thought = thinks or part == "reasoning"
        if goes_on(start, part, "prefill"):
            proven[part] = "prefill"
        elif has_thought and not _has_think_tags(server, question, model):
            continue
        elif goes_on(start, part, "completion"):
            proven[part] = "completion"
    return proven


def _has_think_tags(server: Server, question: GenerateJob, model: str) -> bool:
    """No other markers of reasoning are known without the model's template."""
    answer = Message("assistant", "The", reasoning_content="I will repeat it.")
    chats = (question, replace(question, messages=[*question.messages, answer], partial=True))
    prompts = _unless_refused(lambda: [server.render_text(chat, model) for chat in chats])
    return any(marker in prompt for prompt in prompts for marker in THINK)


def _pieces(chunks: list[Chunk], part: Part) -> list[str]:
    """Nothing, if the server begins with the other part."""
    shown = [chunk for chunk in chunks if chunk.text or chunk.reasoning]
    if not (shown and getattr(shown[0], part)):
        return []
    return [piece for chunk in shown if (piece := getattr(chunk, part))]


def _is_seam(before: str, after: str) -> bool:
    return after.startswith(" ") and not before[-1].isspace()


def _unless_refused(request: Callable[[], list[T]]) -> list[T]:
    try:
        return request()
    except ServerError as error:
        if error.means_not_now:
            raise
        return []
    except JobError:
        return []
