"""Ways to rewrite a chat for a template that would refuse it or drop part of it.

None of them loses any text.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from worker.text.prompt.formats import Chat

Repair = Callable[[Chat], Chat]
Entry = Mapping[str, Any]  # One message of a chat.

BLANK = " "  # Some templates refuse a message with no content at all.


def drop_empty_messages(chat: Chat) -> Chat:
    kept = [m for m in chat if m["content"] or "tool_calls" in m or m["role"] == "tool"]
    return kept or [{"role": "user", "content": BLANK}]


def late_system_as_user(chat: Chat) -> Chat:
    first = next((i for i, m in enumerate(chat) if m["role"] != "system"), len(chat))
    return [*chat[:first], *system_as_user(chat[first:])]


def system_as_user(chat: Chat) -> Chat:
    """A system message joins the user's message after it, if there is one."""
    repaired: list[Entry] = []
    follows_system = False
    for message in chat:
        is_system = message["role"] == "system"
        if follows_system and (is_system or message["role"] == "user"):
            repaired[-1] = _joined(repaired[-1], message) | {"role": "user"}
        else:
            repaired.append({**message, "role": "user"} if is_system else message)
        follows_system = is_system
    return repaired


def name_results(chat: Chat) -> Chat:
    names = {c.get("id"): c["function"]["name"] for m in chat for c in m.get("tool_calls", ())}
    return [
        {"name": names.get(m.get("tool_call_id"), "tool"), **m} if m["role"] == "tool" else m
        for m in chat
    ]


def one_call_per_turn(chat: Chat) -> Chat:
    """Each call becomes a turn of its own, followed by its result."""
    repaired: list[Entry] = []
    for message, results in _with_results(chat):
        if len(calls := message.get("tool_calls", ())) < 2:
            repaired += [message, *results]
            continue
        places = {call.get("id"): place for place, call in enumerate(calls)}
        has_ids = len(places) == len(calls)
        turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [{**message, "tool_calls": calls[:1]}]
        for place, result in enumerate(results):
            place = places.get(result.get("tool_call_id"), place) if has_ids else place
            turns[min(place, len(turns) - 1)].append(dict(result))
        repaired += [entry for turn in turns for entry in turn]
    return repaired


def speech_before_calls(chat: Chat) -> Chat:
    """What the assistant said beside its calls becomes a turn of its own."""
    repaired: list[Entry] = []
    for message in chat:
        if message["content"] and "tool_calls" in message:
            repaired.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        repaired.append(message)
    return repaired


def calls_as_text(chat: Chat) -> Chat:
    def written(message: Entry) -> Entry:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    return [written(m) if "tool_calls" in m else m for m in chat]


def results_as_user(chat: Chat) -> Chat:
    return [
        {"role": "user", "content": f"Tool result: {m['content']}"} if m["role"] == "tool" else m
        for m in chat
    ]


def join_neighbours(chat: Chat) -> Chat:
    """Messages in a row by the user, or by the system, become one.

    Not the assistant's: a template that drops an old thought drops all the text before it too.
    """
    repaired: list[Entry] = []
    for message in chat:
        if repaired and repaired[-1]["role"] == message["role"] in ("system", "user"):
            repaired[-1] = _joined(repaired[-1], message)
        else:
            repaired.append(message)
    return repaired


def alternate(chat: Chat) -> Chat:
    """Blank turns make user and assistant alternate. Calls count as part of the next answer."""
    repaired: list[Entry] = []
    expected = "user"
    for message in chat:
        role = message["role"]
        if role in ("user", "assistant"):
            if role != expected:
                repaired.append({"role": expected, "content": BLANK})
            expected = "assistant" if role == "user" or "tool_calls" in message else "user"
        repaired.append(message)
    return repaired


# In the order in which they apply. All together, they leave a plain chat of user and assistant.
ALL: tuple[Repair, ...] = (
    drop_empty_messages,
    name_results,
    one_call_per_turn,
    calls_as_text,
    speech_before_calls,
    results_as_user,
    late_system_as_user,
    system_as_user,
    join_neighbours,
    alternate,
)
# Those that take a chat furthest from what the model was trained on come first.
WORST_FIRST: tuple[Repair, ...] = (
    calls_as_text,
    results_as_user,
    system_as_user,
    late_system_as_user,
    speech_before_calls,
    one_call_per_turn,
    alternate,
    join_neighbours,
    drop_empty_messages,
    name_results,
)


def _with_results(chat: Chat) -> Iterator[tuple[Entry, Chat]]:
    """Each message, with the tool results that follow it."""
    starts = [i for i, message in enumerate(chat) if i == 0 or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(chat)], strict=True):
        yield chat[start], chat[start + 1 : end]


def _joined(first: Entry, second: Entry) -> dict[str, Any]:
    texts = (
        f"{m['name']}: {m['content']}" if m.get("name") else m["content"] for m in (first, second)
    )
    joined = {**first, **second, "content": "\n\n".join(texts)}
    joined.pop("name", None)
    return joined
