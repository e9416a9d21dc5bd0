"""Frames on their way to the coordinator."""

from collections.abc import Callable

from gevent.event import Event
from msgspec import Raw
from websocket import ABNF

from worker.engine.servers.rush import RUSH
from worker.protocol import codec, replay
from worker.protocol.job import JobError
from worker.protocol.to_coordinator import GeneratedText, Started, Token, WorkerFrame, WorkerInfo
from worker.protocol.to_worker import MAX_FRAME_BYTES

_MAX_WAITING_BYTES = 2**20
_FRAME_BYTES = 100  # Besides its text.
_FRAMES_PER_WRITE = 24
_MAX_BATCH_BYTES = 2**20

Frame = WorkerFrame | Raw


class Outbox:
    """One writer takes all that waits at once. A request's text is merged while the writer is
    behind, and in a rush, except for Open-Assistant, which gets each token's id and probability.

    It outlives a link. Frames flow only from `start` or `resume` until that link ends.
    """

    def __init__(self) -> None:
        self._sender: replay.Sender | None = None  # Only our own coordinator resumes a session.
        self._frames: list[Frame] = []
        self._mergeable: dict[str, Token] = {}
        self._bytes = 0
        self._has_frames = Event()
        self._has_room = Event()
        self.attach(None)

    def attach(self, try_write: Callable[[bytes], int] | None) -> None:
        """To a link, or to none. `try_write` never waits, and returns how many bytes it wrote."""
        self._try_write = try_write
        self._unwritten = b""
        self._is_flowing = self._is_writing = False

    def greet(self, info: WorkerInfo) -> None:
        self.put_control(ABNF(fin=1, opcode=ABNF.OPCODE_TEXT, data=codec.encode(info)))

    def start(self, may_resume: bool) -> None:
        """A new session, which has no use for the last one's frames."""
        self._frames, self._mergeable, self._bytes = [], {}, 0
        self._sender, self._is_flowing = replay.Sender() if may_resume else None, True

    def resume(self, received: int) -> None:
        assert self._sender
        self._unwritten += b"".join(map(_on_the_wire, self._sender.resume(received)))
        self._is_flowing = True
        self._has_frames.set()

    def acknowledge(self, received: int) -> None:
        if self._sender:
            self._sender.acknowledge(received)

    def put_control(self, frame: ABNF) -> None:
        """For this link alone. Whatever follows a closing frame is dropped."""
        if self._try_write:
            self._unwritten += self._encode_frames() + frame.format()
            self._has_frames.set()
        if frame.opcode == ABNF.OPCODE_CLOSE:
            self._try_write, self._is_flowing = None, False

    def put(self, frame: Frame) -> None:
        """Never waits."""
        self._frames.append(frame)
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
            is_behind = self._is_writing or not self._is_flowing
            may_merge = is_behind or (self._sender and RUSH.is_on)
            if not (may_merge and self._merge(token)):
                if not may_merge:  # No later token may overtake this one.
                    self._mergeable.pop(token.request_id, None)
                if not self._frames:
                    self._has_frames.set()
                self._frames.append(token)
                self._bytes += _FRAME_BYTES
        if len(self._frames) >= _FRAMES_PER_WRITE:
            self.flush()  # A server feeds all streams at once, and the first should not wait.
        if self._bytes > _MAX_WAITING_BYTES:
            self._wait_for_room()

    def put_result(self, result: GeneratedText | Started) -> None:
        """Raises JobError. It waits first, so a request that is killed meanwhile has sent none."""
        self._wait_for_room()
        self._put_encoded(result)

    def flush(self) -> None:
        """Write now: the writer's turn comes only after every ready stream's. Never waits."""
        if self._frames and self._is_flowing and self._try_write and not self._is_writing:
            data = self._empty()
            self._unwritten = data[self._try_write(data) :]
            self._is_writing = bool(self._unwritten)

    def take(self) -> bytes:
        """Wait for frames, and return them as they go on the wire."""
        self._is_writing = False
        self._has_frames.wait()
        self._has_frames.clear()
        self._is_writing = True
        return self._empty()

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
        data, self._unwritten = self._unwritten + self._encode_frames(), b""
        if self._is_flowing:
            self._bytes = 0
            self._has_room.set()
        return data

    def _encode_frames(self) -> bytes:
        if not (self._is_flowing and self._frames):
            return b""
        frames, self._frames = self._frames, []
        self._mergeable.clear()
        if self._sender and len(batch := codec.encode(frames)) <= _MAX_BATCH_BYTES:
            messages = [batch]
        else:
            messages = [*map(codec.encode, frames)]
        if self._sender:
            for message in messages:
                self._sender.add(message)
        return b"".join(map(_on_the_wire, messages))

    def _merge(self, token: Token) -> bool:
        waiting = self._mergeable.setdefault(token.request_id, token)
        if waiting is token:
            return False
        # A frame's reasoning comes before its text, and all its tokens count as reasoning.
        if bool(token.reasoning) != bool(waiting.reasoning) or (token.reasoning and waiting.text):
            self._mergeable[token.request_id] = token
            return False
        if waiting.raw is not None or token.raw is not None:
            waiting.raw = waiting.output + token.output
        waiting.text += token.text
        waiting.reasoning += token.reasoning
        waiting.tokens += token.tokens
        waiting.token_id, waiting.log_prob = -1, None
        waiting.finish_reason = token.finish_reason
        return True


def _on_the_wire(message: bytes) -> bytes:
    return ABNF(fin=1, opcode=ABNF.OPCODE_TEXT, data=message).format()
