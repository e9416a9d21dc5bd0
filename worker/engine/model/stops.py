"""Which strings end an answer, and what a server has to do so that they can."""

from collections.abc import Container, Iterable, Mapping

from worker.protocol.job import FinishReason
from worker.text.vocabulary import Vocabulary


class Stops:
    def __init__(self, reasons: Mapping[str, FinishReason], vocabulary: Vocabulary) -> None:
        self.reasons = reasons
        self._vocabulary = vocabulary
        every_stop = "\0".join(reasons)
        used = {id_: token for id_, token in vocabulary.special.items() if token in every_stop}
        self.special_tokens = list(used.values())
        # A server that hides special tokens can still be told to stop at a whole one...
        self.whole_tokens = {
            id_: token for id_, token in used.items() if reasons.get(token) == "stop_sequence"
        }
        # ...but not at a longer string that has one inside.
        partial = set(self.special_tokens) - reasons.keys()
        self.around_tokens = [stop for stop in reasons if any(token in stop for token in partial)]

    def without(self, stops: Container[str]) -> "Stops":
        rest = {stop: reason for stop, reason in self.reasons.items() if stop not in stops}
        return Stops(rest, self._vocabulary)

    def plus(self, stops: Iterable[str]) -> "Stops":
        more: dict[str, FinishReason] = {stop: "stop_sequence" for stop in stops if stop}
        return Stops(more | dict(self.reasons), self._vocabulary) if more else self
