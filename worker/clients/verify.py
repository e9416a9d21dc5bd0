"""`python -m worker verify`: does the model still say what a golden file says?"""

import argparse
import re
from pathlib import Path
from statistics import fmean

from worker.clients import flags, storage
from worker.clients.client import DEFAULT_RETRIES, ApiError, Client, with_retries
from worker.clients.concurrency import run_concurrently
from worker.clients.terminal import progress, remark, show
from worker.runtime import golden
from worker.runtime.exits import ConfigError
from worker.runtime.golden import Case
from worker.runtime.inputs import read_lines

_DIFFERENCES_SHOWN = 3
_WORDS_BEFORE, _CHARACTERS_SHOWN = 5, 160
_ABOUT_LENGTH = re.compile(r"context|length|max_\w*tokens", re.IGNORECASE)


def main(args: list[str]) -> int:
    options = flags.parse(_parser(), args)
    client = Client(options.url, options.api_key, options.timeout)
    if options.record:
        return _record(client, options)
    expected = _expected(options.golden_json, options.prompt_txt, options.num_input_prompt)
    return _compare(expected, _answer_all(client, expected, options), options.threshold)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m worker verify",
        description="Compares a model's greedy answers with a golden file, or records one.",
    )
    flags.add_server_flags(parser, "--url")
    add, default = parser.add_argument, flags.SHOW_DEFAULT
    add("--golden-json", metavar="FILE", type=flags.path, required=True)
    add("--prompt-txt", metavar="FILE", type=flags.path, help="one prompt per line")
    add("--record", action="store_true", help="write the golden file, with the prompts in it")
    add("--num-input-prompt", metavar="N", type=flags.positive, help="default: all")
    add("--max-seq-len", metavar="TOKENS", type=flags.count, help="default: as recorded, or 4096")
    add("--threshold", type=flags.share, default=golden.DEFAULT_THRESHOLD, help=default)
    add("--concurrency", metavar="N", type=flags.positive, default=16, help=default)
    add("--timeout", metavar="SECONDS", type=flags.seconds, default=600, help=default)
    add("--retries", metavar="N", type=flags.count, default=DEFAULT_RETRIES, help=default)
    return parser


def _record(client: Client, options: argparse.Namespace) -> int:
    if options.prompt_txt is None:
        raise ConfigError("--record needs --prompt_txt.")
    prompts = [line for line in _read_prompts(options.prompt_txt) if line.strip()]
    storage.prepare(options.golden_json, options.prompt_txt)
    questions = [Case(prompt, "", golden.DEFAULT_MAX_TOKENS) for prompt in prompts]
    cases = _answer_all(client, questions[: options.num_input_prompt], options)
    storage.replace(options.golden_json, [golden.encode(cases)])
    if empty := sum(not case.answer.strip() for case in cases):
        remark(f"Warning: {empty} of the answers are empty, which a broken model can match.")
    show(f"Recorded {len(cases)} answers in {options.golden_json}\n")
    return 0


def _read_prompts(path: Path) -> list[str]:
    lines = read_lines(path)
    if not any(map(str.strip, lines)):
        raise ConfigError(f"{path} holds no prompts.")
    return lines


def _expected(golden_json: Path, prompt_txt: Path | None, limit: int | None) -> list[Case]:
    entries = golden.read_entries(golden_json)
    if prompt_txt is None:
        if any(entry.prompt is None for entry in entries):
            raise ConfigError(f"{golden_json} does not hold its prompts. Pass --prompt_txt.")
        return [entry.case(entry.prompt or "") for entry in entries[:limit]]

    lines = _read_prompts(prompt_txt)
    # Other tools answer blank lines too, and then each has an entry to pass over.
    if len(entries) == len(lines) and entries[0].prompt is None:
        entries = [entry for entry, line in zip(entries, lines, strict=True) if line.strip()]
    prompts = [line for line in lines if line.strip()][:limit]
    if len(entries) < len(prompts):
        raise ConfigError(
            f"{golden_json} has too few entries: {len(entries)} for {len(prompts)} prompts. "
            f"Pass --num_input_prompt {len(entries)}, or record it again."
        )
    cases = []
    for number, (entry, prompt) in enumerate(zip(entries, prompts, strict=False), 1):
        if entry.prompt is not None and entry.prompt.strip() != prompt.strip():
            raise ConfigError(
                f"Prompt {number} of {prompt_txt} is not the one recorded in {golden_json}. "
                "Leave out --prompt_txt, or record it again."
            )
        cases.append(entry.case(entry.prompt or prompt))
    return cases


def _answer_all(client: Client, cases: list[Case], options: argparse.Namespace) -> list[Case]:
    model = options.model or client.first_model()
    answered: dict[int, Case] = {}

    def answer(index: int) -> tuple[int, Case]:
        prompt, _, recorded = cases[index]
        most = recorded if options.max_seq_len is None else options.max_seq_len
        try:
            return index, with_retries(lambda: _ask(client, model, prompt, most), options.retries)
        except ApiError as error:
            raise ApiError(f"Prompt {index + 1} failed: {error}") from None

    with progress("Prompts", len(cases)) as advance:

        def record(result: tuple[int, Case]) -> None:
            answered.update([result])
            advance()

        run_concurrently(range(len(cases)), answer, record, options.concurrency)
    return [answered[index] for index in range(len(cases))]


def _ask(client: Client, model: str, prompt: str, max_tokens: int) -> Case:
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], "temperature": 0}
    try:
        choice = client.ask(body | ({"max_tokens": max_tokens} if max_tokens else {}))
    except ApiError as error:
        # Some servers refuse a limit beyond the context, where others lower it.
        if max_tokens and error.status in (400, 422) and _ABOUT_LENGTH.search(str(error)):
            return _ask(client, model, prompt, 0)
        raise
    return Case(prompt, choice.content, max_tokens)


def _compare(expected: list[Case], actual: list[Case], threshold: float) -> int:
    scores = [golden.similarity(e.answer, a.answer) for e, a in zip(expected, actual, strict=True)]
    for index in sorted(range(len(scores)), key=scores.__getitem__)[:_DIFFERENCES_SHOWN]:
        if scores[index] < 1:
            words = expected[index].answer.split(), actual[index].answer.split()
            start = max(0, _words_in_common(*words) - _WORDS_BEFORE)
            show(
                f"Prompt {index + 1} scores {scores[index]:.4f}: "
                f"{_excerpt(expected[index].prompt.split(), 0)}\n"
                f"  golden: {_excerpt(words[0], start)}\n"
                f"  now:    {_excerpt(words[1], start)}\n"
            )
    mean = fmean(scores)
    passes = round(mean, 12) >= threshold  # A mean of equal scores can round to less than each.
    show(
        f"{'PASS' if passes else 'FAIL'}: mean similarity {mean:.4f} "
        f"over {len(scores)} prompts, threshold {threshold:g}\n"
    )
    return 0 if passes else 1


def _words_in_common(a: list[str], b: list[str]) -> int:
    differing = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _excerpt(words: list[str], start: int) -> str:
    text = "... " * bool(start) + " ".join(words[start:])
    return text[:_CHARACTERS_SHOWN] + " ..." * (len(text) > _CHARACTERS_SHOWN)
