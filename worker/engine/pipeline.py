"""One job in, its frames out: prompt, safety, generation. It never sees a websocket."""

import functools
from collections.abc import Generator
from typing import Any

import msgspec
from loguru import logger
from msgspec.structs import replace

from worker.engine.dialects.dialect import CompletionRequest
from worker.engine.generation import Generation, JobStats
from worker.engine.model.model import Model
from worker.engine.model.stops import Stops
from worker.engine.replicas import ReplicaPool
from worker.engine.safety import Safety
from worker.engine.threads import in_thread
from worker.protocol.job import Job, Sampling, invalid
from worker.protocol.limits import Context
from worker.protocol.to_coordinator import GeneratedText, SafePrompt, Started, Token, Usage
from worker.protocol.to_worker import SafetyParameters
from worker.text import tags
from worker.text.output.answer import Answer
from worker.text.output.reasoning import ReasoningSplitter
from worker.text.output.strict import StrictSchema
from worker.text.output.tool_calls import ToolCallParser
from worker.text.prompt.budget import Fit
from worker.text.prompt.tools import strict_parameters, tool_names

Frames = Generator[Started | SafePrompt | Token | GeneratedText, None, None]

_NEUTRAL = Sampling()
_MAX_TOP_K = 2**31 - 1
# Below this, building a prompt is quicker than handing it to a thread.
_INLINE_CHARACTERS = 4000
_CHARACTERS_PER_MESSAGE = 50


class Pipeline:
    def __init__(self, model: Model, pool: ReplicaPool, safety: Safety | None) -> None:
        self._model = model
        self._pool = pool
        self._safety = safety
        self._special_tags = [tag for tag in tags.ALL if tag in model.vocabulary.special.values()]
        self._warn_once = functools.cache(logger.warning)

    def run(self, request_id: str, job: Job, stats: JobStats) -> Frames:
        """Ends with GeneratedText, or raises JobError. Closing it aborts the generation."""
        job.validate()
        stops = self._model.stops.plus(job.stop)
        schema = self._model.prompts.output_schema(job)
        sampling = self._honoured_sampling(job)
        self._refuse_what_servers_lack(job, stops)
        context = self._model.context(self._pool.limits)
        fit, safe_prompt = self._safe_fit(request_id, job, context)

        prompt = fit.prompt
        room = context.total - len(prompt.ids)
        request = CompletionRequest(
            prompt.text,
            prompt.ids,
            replace(sampling, max_new_tokens=min(sampling.max_new_tokens or room, room)),
            job.top_logprobs,
            schema,
            visible_tokens=stops.special_tokens + (self._special_tags if _is_parsed(job) else []),
            stop_tokens=stops.whole_tokens,
            eos_ids=self._model.vocabulary.eos_ids,
        )
        answer = self._answer(request_id, job, stops, prompt.text)
        stats.prompt_tokens, stats.truncated = len(prompt.ids), fit.truncated
        debug = self._describe(request, stops, context) if job.debug or job.render_only else None
        yield Started(request_id, len(prompt.ids), fit.truncated, debug)
        if safe_prompt:
            stats.safety_label = safe_prompt.safety_label
            yield safe_prompt

        try:
            if not job.render_only:
                generation = Generation(
                    self._model, self._pool, request, answer, stats, job.max_thinking_tokens
                )
                yield from generation.frames()
        finally:
            stats.completion_tokens = answer.tokens - (job.resume.tokens if job.resume else 0)
        usage = Usage(len(prompt.ids), answer.tokens)
        yield GeneratedText(request_id, answer.text, answer.finish_reason or "length", usage=usage)

    def _honoured_sampling(self, job: Job) -> Sampling:
        sampling = replace(job.sampling, top_k=min(job.sampling.top_k, _MAX_TOP_K))
        if sampling.temperature < 1e-5 or sampling.top_p < 1e-7:
            # Greedy, said one way: any of these would turn TGI's sampling back on.
            sampling = replace(sampling, temperature=0.0, top_k=0, top_p=1.0, typical_p=1.0)
        for replica in self._pool.healthy:
            dialect = replica.server.dialect
            for name in dialect.lacks.intersection(Sampling.__struct_fields__):
                if getattr(sampling, name) == getattr(_NEUTRAL, name):
                    continue
                if not job.best_effort:
                    raise invalid(name, f"is not supported by this {dialect.name} server")
                self._warn_once(f"Leaving out {name}, which {dialect.name} servers do not take")
                sampling = replace(sampling, **{name: getattr(_NEUTRAL, name)})
        return sampling

    def _refuse_what_servers_lack(self, job: Job, stops: Stops) -> None:
        for replica in self._pool.healthy:
            dialect = replica.server.dialect
            problem = f"is not supported by this {dialect.name} server"
            if job.top_logprobs is not None and "logprobs" in dialect.lacks:
                raise invalid("logprobs", problem)
            if job.json_schema is not None and "response_format" in dialect.lacks:
                raise invalid("response_format", problem)
            if job.tool_choice == "required" and "response_format" in dialect.lacks:
                raise invalid("tool_choice", f"cannot be enforced by this {dialect.name} server")
            if not dialect.shows_special_tokens and set(job.stop) & set(stops.around_tokens):
                raise invalid("stop", f"with a special token inside {problem}")

    def _safe_fit(
        self, request_id: str, job: Job, context: Context
    ) -> tuple[Fit, SafePrompt | None]:
        wanted = job.sampling.max_new_tokens
        budget = context.prompt_budget(wanted) if job.truncate else context.max_input
        fit = self._fit(job, budget)
        level = self._safety.level(job.safety_level) if self._safety else 0
        verdict = self._safety.judge(fit.prompt.text, level) if self._safety and level else None
        if verdict is None:
            return fit, None
        if job.prompt is not None:  # A raw prompt has no place for an instruction.
            raise invalid("prompt", f"was refused by the safety server as {verdict.label}")
        # Start from what was judged, so that the model sees nothing that the safety server did not.
        safe = self._fit(replace(job, messages=list(fit.messages)), budget, verdict.instruction)
        frame = SafePrompt(request_id, safe.prompt.text, SafetyParameters(level), *verdict)
        return safe._replace(truncated=safe.truncated or fit.truncated), frame

    def _fit(self, job: Job, budget: int, instruction: str = "") -> Fit:
        build = functools.partial(self._model.prompts.build, job, budget, instruction)
        return build() if _is_small(job) else in_thread(build)

    def _answer(self, request_id: str, job: Job, stops: Stops, prompt: str) -> Answer:
        starts_a_turn = job.prompt is None and not job.partial
        names = tool_names(job)
        strict = {name: StrictSchema(schema) for name, schema in strict_parameters(job).items()}
        answer = Answer(
            request_id,
            stops.reasons,
            drops_leading_space=starts_a_turn and self._model.vocabulary.is_sentencepiece,
            reasoning=(
                ReasoningSplitter(opened_by_prompt=prompt.rstrip().endswith(tags.THINK))
                if _is_parsed(job)
                else None
            ),
            tool_calls=ToolCallParser(names, strict) if names else None,
        )
        if job.resume:
            answer.replay(job.resume)
        return answer

    def _describe(
        self, request: CompletionRequest, stops: Stops, context: Context
    ) -> dict[str, Any]:
        model, vocabulary = self._model, self._model.vocabulary
        eos_ids = vocabulary.encode(vocabulary.eos) or vocabulary.eos_ids
        return {
            "input_prompt": request.text,
            "input_ids": request.ids,
            "max_seq_len": context.total,
            "eos_token_id": eos_ids[-1] if eos_ids else None,
            "stop_words_list": list(stops.reasons),
            "stop_word_ids_list": [vocabulary.encode(stop) for stop in stops.reasons],
            "tokenizer_info": f"{model.tokenizer_id} ({vocabulary.size} tokens)",
            "renderer_info": {"format": model.format.name, "tools": model.format.renders_tools},
            "generate_config": msgspec.structs.asdict(request.sampling),
        }


def _is_parsed(job: Job) -> bool:
    return job.split_reasoning and job.prompt is None


def _is_small(job: Job) -> bool:
    if job.user_template is not None or job.tools or job.template_kwargs:
        return False
    size = len(job.prompt or "")
    for message in job.messages:
        size += len(message.content) + len(message.name or "") + len(message.tool_call_id or "")
        size += _CHARACTERS_PER_MESSAGE
        if size > _INLINE_CHARACTERS or message.tool_calls or message.reasoning_content:
            return False
    return size <= _INLINE_CHARACTERS
