from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.protocol.replay import Receiver, Sender

SIZES = st.sampled_from([1, 100, 40_000, 200_000])
STEPS = st.one_of(SIZES, st.sampled_from(["deliver", "acknowledge", "drop", "greet", "welcome"]))


class Network:
    """Both ends, and a link that loses whatever is on its way when it drops."""

    def __init__(self):
        self.sender, self.receiver = Sender(), Receiver()
        self.sent, self.arrived = [], []
        self.messages, self.counts = deque(), deque()
        self.is_up, self.welcomed_with = True, None

    def send(self, size):
        message = b"%d " % len(self.sent) + bytes(size)
        self.sent.append(message)
        self.sender.add(message)
        if self.is_up:
            self.messages.append(message)

    def deliver(self):
        if self.messages:
            self.arrived.append(self.messages.popleft())
            if self.receiver.count(len(self.arrived[-1])):
                self.counts.append(self.receiver.received)

    def acknowledge(self):
        if self.counts:
            self.sender.acknowledge(self.counts.popleft())

    def drop(self):
        self.messages, self.counts = deque(), deque()
        self.is_up, self.welcomed_with = False, None

    def greet(self):
        if not self.is_up:
            self.welcomed_with = self.receiver.received

    def welcome(self):
        if not self.is_up and self.welcomed_with is not None:
            self.messages, self.is_up = deque(self.sender.resume(self.welcomed_with)), True

    def settle(self):
        self.greet()
        self.welcome()
        while self.messages or self.counts:
            self.deliver()
            self.acknowledge()


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(STEPS, max_size=80))
def test_every_message_arrives_once_and_in_order_whatever_drops(steps):
    network = Network()
    for step in steps:
        network.send(step) if isinstance(step, int) else getattr(network, step)()
        assert network.arrived == network.sent[: len(network.arrived)]
    network.settle()
    assert network.arrived == network.sent


def test_a_sound_link_keeps_little():
    network = Network()
    for _ in range(2000):
        network.send(100)
        network.settle()
        assert sum(map(len, network.sender._kept)) < 70_000


@pytest.mark.parametrize("received", [0, 4])
def test_an_impossible_count_is_refused(received):
    sender = Sender()
    for message in (b"a", b"b", b"c"):
        sender.add(message)
    sender.acknowledge(1)
    with pytest.raises(ValueError, match="not what was sent"):
        sender.resume(received)
    assert sender.resume(1) == [b"b", b"c"]
