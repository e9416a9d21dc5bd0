"""Frames on their way to the coordinator."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from gevent.event import Event
from msgspec import Raw
from websocket import ABNF

from worker.protocol import codec
from worker.protocol.job import JobError
from worker.protocol.to_coordinator import GeneratedText, Token, WorkerFrame, WorkerInfo
from worker.protocol.to_worker import MAX_FRAME_BYTES

_MAX_WAITING_BYTES = 2**20
_FRAME_BYTES = 100  # Besides its text.
_FRAMES_PER_WRITE = 24
_MAX_BATCH_BYTES = 2**20

Frame = WorkerFrame | WorkerInfo | ABNF | Raw


class Outbox:
    """One writer takes all that waits at once. While it is behind, a request's text is merged."""

    def __init__(self, try_write: Callable[[bytes], int]) -> None:
        """`try_write` never waits, and returns how many bytes it wrote."""
        self.may_batch = False  # The coordinator reads an array of frames in one message.
        self._try_write = try_write
        self._unwritten = b""
        self._frames: list[Frame] = []
        self._mergeable: dict[str, Token] = {}
        self._bytes = 0
        self._is_writing = False
        self._cutoff: int | None = None  # Where the frames end, once a closing frame was put.
        self._has_frames = Event()
        self._has_room = Event()

    def put(self, frame: Frame) -> None:
        """Never waits. Whatever follows a closing frame is dropped."""
        self._frames.append(frame)
        if self._cutoff is None and isinstance(frame, ABNF) and frame.opcode == ABNF.OPCODE_CLOSE:
            self._cutoff = len(self._frames)
        self._has_frames.set()

    def put_token(self, token: Token) -> None:
        """Waits while too much is waiting, which in turn slows down the generation server.

        Raises JobError.
        """
        if token.logprobs or token.tool_calls:
            self._mergeable.pop(token.request_id, None)
            self._put_encoded(token)
        else:
            self._bytes += len(token.text) + len(token.reasoning) + len(token.raw or "")
            if not (self._is_writing and self._merge(token)):
                if not self._frames:
                    self._has_frames.set()
                self._frames.append(token)
                self._bytes += _FRAME_BYTES
        if len(self._frames) >= _FRAMES_PER_WRITE:
            self.flush()  # A server feeds all streams at once, and the first should not wait.
        if self._bytes > _MAX_WAITING_BYTES:
            self._wait_for_room()

    def put_result(self, result: GeneratedText) -> None:
        """Raises JobError. It waits first, so a request that is killed meanwhile has sent none."""
        self._wait_for_room()
        self._put_encoded(result)

    def flush(self) -> None:
        """Write now: the writer's turn comes only after every ready stream's. Never waits."""
        if self._frames and not self._is_writing:
            data = self._empty()
            self._unwritten = data[self._try_write(data) :]
            self._is_writing = bool(self._unwritten)

    def take(self) -> bytes:
        """Wait for frames, and return them as they go on the wire."""
        self._is_writing = False
        self._has_frames.wait()
        self._has_frames.clear()
        self._is_writing = True
        unwritten, self._unwritten = self._unwritten, b""
        return unwritten + self._empty()

    def _put_encoded(self, frame: WorkerFrame) -> None:
        """For what may be large: as JSON it is compact, and its size is known."""
        data = codec.encode(frame)
        if len(data) >= MAX_FRAME_BYTES:  # It would end the link, and every answer on it.
            problem = f"a frame of the answer would be over {MAX_FRAME_BYTES // 2**20} MiB"
            raise JobError("invalid_request", f"{problem}: ask for less, such as fewer logprobs")
        self._bytes += _FRAME_BYTES + len(data)
        self.put(Raw(data))

    def _wait_for_room(self) -> None:
        while self._bytes > _MAX_WAITING_BYTES:
            self._has_room.clear()
            self._has_room.wait()

    def _empty(self) -> bytes:
        frames, self._frames, self._bytes = self._frames, [], 0
        if self._cutoff is not None:
            frames, self._cutoff = frames[: self._cutoff], 0
        self._mergeable.clear()
        self._has_room.set()
        return b"".join(_in_batches(frames) if self.may_batch else map(_on_the_wire, frames))

    def _merge(self, token: Token) -> bool:
        waiting = self._mergeable.setdefault(token.request_id, token)
        if waiting is token:
            return False
        if token.reasoning and waiting.text:  # A frame's reasoning counts as before its text.
            self._mergeable[token.request_id] = token
            return False
        if waiting.raw is not None or token.raw is not None:
            waiting.raw = _raw(waiting) + _raw(token)
        waiting.text += token.text
        waiting.reasoning += token.reasoning
        waiting.tokens += token.tokens
        waiting.token_id, waiting.log_prob = -1, None
        waiting.finish_reason = token.finish_reason
        return True


def _raw(token: Token) -> str:
    return token.text if token.raw is None else token.raw


def _in_batches(frames: Sequence[Frame]) -> Iterator[bytes]:
    for is_control, group in itertools.groupby(frames, lambda frame: type(frame) is ABNF):
        neighbours = list(group)
        if not is_control and len(batch := codec.encode(neighbours)) <= _MAX_BATCH_BYTES:
            yield _text_message(batch)
        else:
            yield from map(_on_the_wire, neighbours)


def _on_the_wire(frame: Frame) -> bytes:
    return frame.format() if isinstance(frame, ABNF) else _text_message(codec.encode(frame))


def _text_message(data: bytes) -> bytes:
    return ABNF(fin=1, opcode=ABNF.OPCODE_TEXT, data=data).format()
