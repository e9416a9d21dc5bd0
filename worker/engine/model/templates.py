"""Renders chat templates with transformers: the model's in this process, a request's in a child."""

import json
import re
import subprocess
import sys
import warnings
from _thread import RLock  # Unlike `threading`'s, gevent leaves it a lock for real threads.
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from worker.protocol.job import invalid
from worker.text.prompt.formats import Chat

CLOCK = "strftime_now"  # As a variable, it is the time that this function of a template tells.

_ASKS_THE_CLOCK = re.compile(CLOCK + r"""\(\s*(["'])([^"'\\]*)\1\s*\)""")
_MAX_SOURCE_CHARACTERS = 2**16
_MAX_PROMPT_CHARACTERS = 2**24
_CPU_SECONDS = 2
_MEMORY_BYTES = 2**27
_WAIT_SECONDS = 20
_ONE_CHILD = RLock()  # Several at once would not fit the worker's memory.


def render(
    source: str, chat: Chat, variables: Mapping[str, Any], add_generation_prompt: bool = True
) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = dict(variables)
    if now := variables.pop(CLOCK, None):  # transformers takes no function in place of its own.
        tell = datetime.fromisoformat(now).strftime
        source = _ASKS_THE_CLOCK.sub(lambda call: repr(tell(call[2])), source)
    rendered, _ = render_jinja_template(
        [chat], chat_template=source, add_generation_prompt=add_generation_prompt, **variables
    )
    prompt: str = rendered[0]
    return prompt


def render_untrusted(source: str, chat: Chat, variables: Mapping[str, Any]) -> str:
    """Jinja's sandbox bounds what a template reaches; only a process bounds its time and memory.

    Raises JobError.
    """
    if len(source) > _MAX_SOURCE_CHARACTERS:
        raise invalid("user_template", f"is longer than {_MAX_SOURCE_CHARACTERS} characters")
    try:
        with _ONE_CHILD:
            child = subprocess.run(
                [sys.executable, "-m", __name__],
                input=json.dumps([source, chat, variables]).encode(),
                capture_output=True,
                timeout=_WAIT_SECONDS,
                env={"PYTHONPATH": ":".join(sys.path), "OPENBLAS_NUM_THREADS": "1"},  # No secrets.
            )
    except subprocess.TimeoutExpired:
        child = None
    if child is None or child.returncode < 0:
        raise invalid("user_template", "takes too long to render")
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise invalid("user_template", f"cannot be rendered: {reason[:400]}")
    return child.stdout.decode(errors="replace")


def _render_within_limits() -> None:
    import resource
    import time

    import psutil

    warnings.simplefilter("ignore")
    sys.modules["torch"] = None  # type: ignore[assignment]
    source, chat, variables = json.load(sys.stdin)
    render("", chat, {})  # Imports everything, so that the limits are the template's alone.
    seconds = int(time.process_time()) + 1 + _CPU_SECONDS
    memory = psutil.Process().memory_info().vms + _MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    try:
        prompt = render(source, chat, variables)
    except Exception as error:
        sys.exit(f"{type(error).__name__} {' '.join(str(error).split())}")
    if not 0 < len(prompt) <= _MAX_PROMPT_CHARACTERS:
        sys.exit("its output is empty or too long")
    sys.stdout.buffer.write(prompt.encode(errors="replace"))


if __name__ == "__main__":
    _render_within_limits()
