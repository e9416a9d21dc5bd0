"""Which strings end an answer, and what a server has to do so that they can."""

from collections.abc import Iterable, Mapping

from worker.daemon.settings import Settings
from worker.protocol.job import FinishReason
from worker.runtime.exits import ConfigError
from worker.text.prompt.formats import Format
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

    def plus(self, stops: Iterable[str]) -> "Stops":
        more: dict[str, FinishReason] = {stop: "stop_sequence" for stop in stops if stop}
        return Stops(more | dict(self.reasons), self._vocabulary) if more else self


def configured(settings: Settings, vocabulary: Vocabulary, prompt_format: Format) -> Stops:
    stops = [
        *settings.stop_words_str,
        *(_spell(ids, vocabulary) for ids in settings.stop_words_list),
    ]
    if settings.use_stop_sequences:
        stops += sorted(prompt_format.role_markers)
    ends: dict[str, FinishReason] = {}
    if not settings.force_stop_words:
        stops.append(prompt_format.end_of_turn)
        ends = {_spell([id_], vocabulary): "eos_token" for id_ in vocabulary.eos_ids}
    return Stops(ends, vocabulary).plus(stops)


def _spell(ids: list[int], vocabulary: Vocabulary) -> str:
    """Stops are matched as text, because not every server streams ids."""
    if len(ids) == 1 and ids[0] in vocabulary.added:
        return vocabulary.added[ids[0]]
    text = vocabulary.decode(ids) if max(ids) < vocabulary.size else ""
    if not text or "\ufffd" in text:
        raise ConfigError(f"Bad setting. STOP_WORDS_LIST: {ids} is not text in this tokenizer")
    return text
