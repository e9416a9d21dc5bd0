"""What a benchmark asks: the items of a file, or synthetic prompts."""

import hashlib
import json
import random
from pathlib import Path
from typing import Any

from msgspec import Struct

from worker.runtime.exits import ConfigError
from worker.runtime.inputs import read_all

# Each is one token in common vocabularies, so a prompt's length is known without a tokenizer.
_TEXT = """time year people way day man thing woman life child world school state family student
group country problem hand part place case week company system program question work government
number night point home water room mother area money story fact month lot right study book eye job
word business issue side kind head house service friend father power hour game line end member law
car city community name team minute idea body information back parent face others level office door
health person art war history party result change morning reason research girl moment air teacher"""
_WORDS = _TEXT.split()


class Item(Struct):
    item_id: str | int
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if bool(self.prompt) == bool(self.messages):
            raise ValueError("An item needs either `prompt` or `messages`")

    @property
    def question(self) -> dict[str, Any]:
        return {"prompt": self.prompt} if self.prompt else {"messages": self.messages}

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.question, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def characters(self) -> int:
        contents = [message.get("content") or "" for message in self.messages or []]
        return len(self.prompt or "") + sum(len(str(content)) for content in contents)


def read_items(path: Path) -> list[Item]:
    """All of them or ConfigError, because a benchmark of some of the items would mislead."""
    items = read_all(path, Item)
    if not items:
        raise ConfigError(f"{path} holds no items.")
    seen = set()
    for item in items:
        if item.item_id in seen:
            raise ConfigError(f"{path}: the item_id {item.item_id!r} appears twice.")
        seen.add(item.item_id)
    return items


def synthetic_items(count: int, tokens: int, seed: int, concurrency: int) -> list[Item]:
    """Each step of a sweep gets other prompts, so that no prefix cache can help it."""
    openings = random.Random(f"{seed} {concurrency}").sample(_WORDS, len(_WORDS))
    items = []
    for index in range(count):
        rest = random.Random(f"{seed} {concurrency} {index}").choices(_WORDS, k=tokens - 1)
        prompt = " ".join([openings[index % len(openings)], *rest])
        items.append(Item(f"synthetic-{index}", prompt))
    return items
