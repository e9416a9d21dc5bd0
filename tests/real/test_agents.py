"""Real Codex and Claude Code, set up by the manual's recipes, in front of a scripted model.

Install them with `npm install @openai/codex @anthropic-ai/claude-code`, and give the programs'
paths in CODEX and CLAUDE.
"""

import base64
import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.coordinator import CLIENT_KEY
from tests.support.scripted_server import End, Http, ScriptedServer
from tests.support.stack import Stack
from tests.support.templates import HERMES

DOCS = Path(__file__).parents[2] / "docs"
CONTEXT = 65536
IDLE_SECONDS = 10  # The least that Claude Code takes.
DONE = "All is done."
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAABAAAAAQCAIAAACQkWg2AAAAF0lEQVR4nGP4z8BAEiJN9aiGUQ1DSgMAkPn/Afnh+ngAAAAASUVORK5CYII="
)
PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Agent:
    def __init__(self, program, stack, folder):
        self.program, self.stack, self.folder = program, stack, folder / "project"
        self.home = folder / "home"
        self.folder.mkdir()
        self.home.mkdir()

    def recipe(self, page, language, context):
        [text] = re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
        text = re.sub(r"\bMODEL\b", self.stack.hub.model, text)
        text = text.replace(str(CONTEXT), str(context))
        return text.replace("http://127.0.0.1:8000", self.stack.hub.url)

    def follow(self, *turns, context=CONTEXT):
        """Runs a session in which the model writes these turns. Returns the model's prompts."""
        remaining, server = list(turns), self.stack.server

        def script(request):
            is_summary = re.search("CHECKPOINT COMPACTION|detailed summary", request.prompt[-9000:])
            if is_summary:
                return ["<summary>The gist so far.</summary>", End()]
            return [*(remaining.pop(0) if remaining else [DONE]), End()]

        server.reset()
        server.script = script
        command, variables = self.command(context)
        base = {"PATH": os.environ["PATH"], "HOME": str(self.home), "KEY": CLIENT_KEY}
        run = subprocess.run(
            [*command, "Do it."],
            env=base | variables,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert run.returncode == 0 and DONE in run.stdout, run.stdout + run.stderr[-3000:]
        assert not remaining
        return [each.prompt for each in server.calls]


class Codex(Agent):
    def command(self, context):
        quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\n"
        quiet += "feedback.enabled = false\nfeatures.plugins = false\n"
        impatient = f"stream_idle_timeout_ms = {IDLE_SECONDS}000\nstream_max_retries = 0\n"
        (self.home / ".codex").mkdir(exist_ok=True)
        recipe = self.recipe("api-responses.md", "toml", context)
        (self.home / ".codex/config.toml").write_text(quiet + recipe + impatient)
        options = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
        return [self.program, "exec", *options], {}

    def writes(self, name, text):
        return call("exec_command", cmd=f"printf %s '{text}' > {name}")

    def reads(self, name):
        if name.endswith(".png"):
            return call("view_image", path=str(self.folder / name))
        return call("exec_command", cmd=f"cat {name}")


class ClaudeCode(Agent):
    def command(self, context):
        recipe = self.recipe("api-messages.md", "sh", context)
        recipe = recipe.strip().replace("claude --model", '"$0" --model')
        variables = {
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_AUTOUPDATER": "1",
            "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": f"{IDLE_SECONDS}000",
            "CLAUDE_STREAM_IDLE_TIMEOUT_MS": f"{IDLE_SECONDS}000",
            "CLAUDE_CODE_MAX_RETRIES": "0",
        }
        line = f'{recipe} --permission-mode acceptEdits -p "$1"'
        return ["sh", "-c", line, self.program], variables

    def writes(self, name, text):
        return call("Write", file_path=str(self.folder / name), content=text)

    def reads(self, name):
        return call("Read", file_path=str(self.folder / name))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    if not (os.environ.get("CODEX") or os.environ.get("CLAUDE")):
        pytest.skip("neither CODEX nor CLAUDE names a program")
    with contextlib.ExitStack() as cleanup:
        server, card = (
            ScriptedServer("vllm"),
            {"id": "m", "owned_by": "vllm", "max_model_len": CONTEXT},
        )
        server.pages["/v1/models"] = Http(200, {"data": [card]})
        cleanup.callback(server.stop)
        folder = tmp_path_factory.mktemp("model")
        stack = Stack(cleanup, server, folder, HERMES, COORDINATOR_KEEPALIVE_INTERVAL=2)
        stack.add_worker(MAX_TOTAL_LENGTH=CONTEXT)
        yield stack


@pytest.fixture(params=[("CODEX", Codex), ("CLAUDE", ClaudeCode)], ids=["codex", "claude"])
def agent(request, stack, tmp_path):
    variable, kind = request.param
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no program")
    return kind(os.environ[variable], stack, tmp_path)


def test_a_slow_call_outlasts_the_idle_timeout_and_writes_its_file(agent):
    first, second = agent.writes("a.txt", "one two").split(" two")
    prompts = agent.follow([first, IDLE_SECONDS * 1.5, " two" + second])
    assert (agent.folder / "a.txt").read_text() == "one two"
    assert len(prompts) == 2  # Nothing was asked for again.


def test_an_image_from_a_tool_is_a_note(agent):
    (agent.folder / "a.png").write_bytes(PNG)
    assert "The tool returned an image" in agent.follow([agent.reads("a.png")])[-1]


def test_a_pdf_from_a_tool_is_a_note(agent):
    if isinstance(agent, Codex):
        pytest.skip("Codex has no tool that returns a PDF")
    (agent.folder / "a.pdf").write_bytes(PDF)
    assert "The tool returned a file" in agent.follow([agent.reads("a.pdf")])[-1]


@pytest.mark.parametrize("believed", [CONTEXT, 200_000])
def test_a_session_that_overflows_is_compacted(agent, believed):
    """With too large a context in its settings, only our refusal tells the agent."""
    names = [f"{n}.txt" for n in range(16)]
    for name in names:
        (agent.folder / name).write_text(f"{' '.join('abcd' * 25)}\n" * 40)
    turns = [[agent.reads(name)] for name in names]
    if isinstance(agent, Codex) and believed > CONTEXT:  # It compacts only by its own setting.
        with pytest.raises(AssertionError, match="Codex ran out of room"):
            agent.follow(*turns, context=believed)
        return
    prompts = agent.follow(*turns, context=believed)
    assert "The gist so far." in prompts[-1] and "The gist so far." not in prompts[1]
