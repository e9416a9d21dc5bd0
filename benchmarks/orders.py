"""What a prompt asks of the scripted server. The order ends the last user message."""

import time

import msgspec

_MARK = "Order: "
_ANSWER_OPENS = "<|im_end|>\n<|im_start|>assistant\n"


class Order(msgspec.Struct, omit_defaults=True):
    story: str | None = None  # A story's seed. Without one, each token tells when it was sent.
    interval: float = 0.0  # Seconds between tokens.
    prefill: float = 0.0  # Seconds before the first.
    is_poison: bool = False  # The server dies of it.
    uses_cache: bool = False  # The server logs how much of the prompt its prefix cache lacks.

    @property
    def question(self):
        return _MARK + msgspec.json.encode(self).decode()

    @property
    def messages(self):
        return [{"role": "user", "content": self.question}]

    @property
    def prompt(self):
        """For calling the server with no worker in between."""
        return self.question + _ANSWER_OPENS


def read(prompt):
    """The order, and the answer so far."""
    chat, _, answer = prompt.rpartition(_ANSWER_OPENS)
    return parse(chat), answer


def parse(question):
    """A worker's own trials of a server hold no order."""
    _, mark, order = question.rpartition(_MARK)
    return msgspec.json.decode(order, type=Order) if mark else Order()


def stamp():
    """The monotonic clock is the same in every process of a machine."""
    return f" {time.monotonic():.6f}"


def read_stamps(text):
    return [float(word) for word in text.split()]
