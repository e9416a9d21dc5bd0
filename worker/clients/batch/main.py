"""The flags of `batch`, and its run from start to summary."""

import argparse
from collections.abc import Callable
from typing import Any

import msgspec

from worker.clients import flags
from worker.clients.batch.dataset import Dataset
from worker.clients.batch.ledger import Ledger, State, open_ledger
from worker.clients.batch.records import Answered, FailedRow
from worker.clients.batch.regenerate import CONNECTION_ERROR, Regenerator
from worker.clients.client import DEFAULT_RETRIES, Client
from worker.clients.concurrency import run_concurrently
from worker.clients.terminal import progress, remark
from worker.runtime.exits import ExitError

_FAILURES_SHOWN = 5
_UNREACHED_IN_A_ROW = 1000  # Spares a large input hours of failing against a dead server.


class _ExtraBody(msgspec.Struct):
    """The fields that this command reads too."""

    chat_template_kwargs: dict[str, Any] = {}


def main(args: list[str]) -> int:
    options = flags.parse(_parser(), args)
    client = Client(options.url, options.api_key, options.request_timeout)
    dataset = Dataset(options.data_path)
    with open_ledger(
        options.output_path,
        dataset,
        is_chat=options.chat,
        logs_empty=options.log_empty_conversations,
        retries_rejected=options.retry_failed,
    ) as ledger:
        try:
            if ledger.has_work:
                _run(dataset, ledger, _regenerator(client, options), options.num_threads)
        except (KeyboardInterrupt, ExitError):
            remark(f"Stopped: {_summary(ledger, dataset)} Run it again to resume.")
            raise
        ledger.finish()
    remark(_summary(ledger, dataset))
    failures = ledger.count(State.REJECTED) + ledger.count(State.RETRYABLE)
    return 1 if failures and options.fail_on_error else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m worker batch",
        description="Answers the user turns of many conversations anew. Run it again to resume.",
    )
    add, default = parser.add_argument, flags.SHOW_DEFAULT
    add("--data-path", metavar="FILE", type=flags.path, required=True, help="JSONL, or an array")
    add("--output-path", metavar="FILE", type=flags.path, required=True, help="JSONL")
    flags.add_server_flags(parser, "--url")
    add("--num-threads", metavar="N", type=flags.positive, default=256, help=default)
    add("--temperature", metavar="T", type=flags.number(float, 0), default=0.0, help=default)
    add("--max-tokens", metavar="N", type=flags.count, default=2048, help=f"{default}; 0: none")
    add("--request-timeout", metavar="SECONDS", type=flags.seconds, default=600, help=default)
    add("--retries", metavar="N", type=flags.count, default=DEFAULT_RETRIES, help=default)
    add("--system-prompt", metavar="WORD", nargs="+", default=[], help="replaces the input's")
    add("--extra-body", metavar="JSON", type=_extra_body, default={}, help="more request fields")
    add("--log-empty-conversations", action="store_true", help="and mark a finished output")
    add("--retry-failed", action="store_true", help="try rejected rows again too")
    add("--fail-on-error", action="store_true", help="exit 1 if failures remain")
    add(
        "--chat",
        metavar="BOOL",
        type=flags.boolean,
        nargs="?",
        const=True,
        default=True,
        help="false answers the first turn as a raw completion",
    )
    add("--tokenizer", metavar="NAME", help="has the template for --chat false; default: the model")
    return parser


def _extra_body(text: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        msgspec.convert(fields, _ExtraBody)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"expected a JSON object: {error}") from None
    for name in ("messages", "prompt", "stream"):
        if fields.pop(name, None):
            raise argparse.ArgumentTypeError(f"cannot set {name}")
    return fields


def _regenerator(client: Client, options: argparse.Namespace) -> Regenerator:
    model = options.model or client.first_model()
    limit = {"max_tokens": options.max_tokens} if options.max_tokens else {}
    priority = {"priority": "low"} if "priority" in client.extensions(options.retries) else {}
    fields: dict[str, Any] = {"model": model, "temperature": options.temperature}
    fields |= limit | priority | options.extra_body
    render = None
    if not options.chat:
        if fields.get("max_tokens") is None:
            remark(
                "Warning: without --max_tokens, many servers, ours included, "
                "stop a raw completion at 16 tokens."
            )
        from worker.clients.batch.raw_prompts import RawPromptRenderer

        render = RawPromptRenderer(
            options.tokenizer or model, fields.pop("chat_template_kwargs", {})
        )
    return Regenerator(client, fields, options.retries, " ".join(options.system_prompt), render)


def _run(dataset: Dataset, ledger: Ledger, regenerate: Regenerator, threads: int) -> None:
    pending = (row for row in dataset if ledger.is_pending(row.position))
    settled = dataset.size - ledger.count(State.PENDING)
    with progress("Conversations", dataset.size, settled) as advance:
        run_concurrently(pending, regenerate, _recorder(ledger, advance), threads)


def _recorder(
    ledger: Ledger, advance: Callable[[], None]
) -> Callable[[Answered | FailedRow], None]:
    failed = unreached = 0

    def record(result: Answered | FailedRow) -> None:
        nonlocal failed, unreached
        ledger.record(result)
        advance()
        if not isinstance(result, FailedRow):
            unreached = 0
            return
        failed += 1
        unreached += result.error_type == CONNECTION_ERROR
        if failed <= _FAILURES_SHOWN:
            remark(f"Conversation {result.conversation_id} failed: {result.error}")
        if unreached >= _UNREACHED_IN_A_ROW:
            raise ExitError(f"The server is down. {result.error}")

    return record


def _summary(ledger: Ledger, dataset: Dataset) -> str:
    sentences = [f"{ledger.count(State.DONE)} of {dataset.size} conversations are written."]
    if empty := ledger.count(State.EMPTY):
        sentences.append(f"Without a user turn: {empty}.")
    if retryable := ledger.count(State.RETRYABLE):
        sentences.append(f"Failed: {retryable} (a rerun tries them again).")
    if rejected := ledger.count(State.REJECTED):
        sentences.append(f"Rejected: {rejected} (--retry_failed tries them again).")
    if retryable or rejected:
        sentences.append(f"The reasons are in {ledger.failures_path}.")
    return " ".join(sentences)
