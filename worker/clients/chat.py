"""`python -m worker chat`: a streaming chat in the terminal."""

import argparse
import os
import sys
from contextlib import closing, suppress
from typing import Any

from worker.clients import flags
from worker.clients.client import ApiError, Client
from worker.clients.response_bodies import ModelListing
from worker.clients.terminal import remark, show


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m worker chat", description="Chats with any OpenAI-compatible URL."
    )
    flags.add_server_flags(parser, "--url")
    parser.set_defaults(url="http://127.0.0.1:8000")
    add_conversation_flags(parser)
    options = flags.parse(parser, args)
    client = Client(options.url, options.api_key)
    return converse(client, options.model, options.system, options.prompt, options.temperature)


def add_conversation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--prompt", metavar="TEXT", help="print one answer and exit")
    parser.add_argument("--temperature", metavar="NUMBER", type=float, help="0 is greedy")


def converse(
    client: Client,
    model: str | None,
    system: str | None,
    prompt: str | None,
    temperature: float | None = None,
) -> int:
    """Answer `prompt`, or without one every line of input. Returns the exit code."""
    try:
        sampling = {} if temperature is None else {"temperature": temperature}
        conversation = ChatSession(client, _request_fields(client, model) | sampling, system)
        if prompt is not None:
            conversation.ask(prompt)
        elif sys.stdin.isatty():
            _interact(conversation)
        else:
            for line in filter(None, map(str.strip, sys.stdin)):
                conversation.ask(line)
    except ApiError as error:
        remark(str(error))
        return 1
    except BrokenPipeError:
        # The reader has had enough. Spare it Python's complaint about the last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


class ChatSession:
    """The history of one chat in the terminal, which each question is sent with."""

    def __init__(self, client: Client, fields: dict[str, Any], system: str | None) -> None:
        self.model: str = fields["model"]
        self._client = client
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, question: str) -> None:
        """Show the answer as it arrives. Only a finished exchange joins the history."""
        turn = {"role": "user", "content": question}
        body = self._fields | {"messages": [*self._opening, *self._turns, turn]}
        pieces: list[str] = []
        is_cut_short = False
        try:
            with closing(self._client.stream(body)) as chunks:
                for chunk in chunks:
                    if chunk.truncated:
                        remark("(The conversation was shortened to fit the model.)")
                    for choice in chunk.choices:
                        remark(choice.reasoning, end="")
                        pieces.append(choice.content)
                        show(pieces[-1])
                        is_cut_short |= choice.finish_reason == "length"
        finally:
            if any(pieces):
                show("\n")
        if is_cut_short:
            remark("(The answer reached the length limit.)")
        self._turns += [turn, {"role": "assistant", "content": "".join(pieces)}]


def _request_fields(client: Client, model: str | None) -> dict[str, Any]:
    try:
        listing = client.models()
    except ApiError as error:
        if model is None or error.status is None:
            raise
        listing = ModelListing([])  # Not every server has the route.
    if model is None and not listing.data:
        raise ApiError("The server lists no model. Is a worker connected?")
    truncation = {"truncate": True} if "truncate" in listing.extensions else {}
    return {"model": model or listing.data[0].id} | truncation


def _interact(conversation: ChatSession) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)

    remark(f"Chatting with {conversation.model}")
    remark("Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves.")
    while True:
        try:
            question = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            remark("")
            return
        try:
            if question == "/clear":
                conversation.clear()
            elif question:
                conversation.ask(question)
        except KeyboardInterrupt:
            remark("(Stopped.)")
        except ApiError as error:
            remark(str(error))
