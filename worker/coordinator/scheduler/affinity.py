"""Which worker served each conversation last, and so may still have its prefix cached."""

from collections import OrderedDict

from worker.coordinator.service import Conversation

MAX_CONVERSATIONS = 65_536
HEAD_START = 0.25  # As a share of the worker's slots: a cache hit is not worth a crowded GPU.
TIE_BREAK = 1e-9


class Affinity:
    def __init__(self) -> None:
        self._member_ids: OrderedDict[str, str] = OrderedDict()

    def head_starts(self, conversation: Conversation) -> dict[str, float]:
        """By member id: how much less loaded than it is a worker should seem."""
        if (member_id := self._member_ids.get(conversation.key)) is None:
            return {}
        return {member_id: HEAD_START if conversation.is_under_way else TIE_BREAK}

    def remember(self, conversation: Conversation, member_id: str) -> None:
        self._member_ids[conversation.key] = member_id
        self._member_ids.move_to_end(conversation.key)
        if len(self._member_ids) > MAX_CONVERSATIONS:
            self._member_ids.popitem(last=False)
