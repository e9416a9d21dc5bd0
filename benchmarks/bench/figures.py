"""Turns replies into figures."""

import math

from benchmarks.orders import read_stamps

RATE = 50  # Tokens a second, per stream.
INTERVAL = 1 / RATE


def percentile_ms(seconds, percent):
    ordered = sorted(seconds)
    return 1000 * ordered[math.ceil(len(ordered) * percent / 100) - 1]


def token_times(replies):
    """When each token left the generation server, and when it arrived."""
    return [
        (sent_at, arrived_at)
        for reply in replies
        for arrived_at, text in reply.arrivals
        for sent_at in read_stamps(text)
    ]


def stream_figures(replies):
    times = token_times(reply.checked() for reply in replies)
    delays = [arrived_at - sent_at for sent_at, arrived_at in times]
    return {
        "delay p50 ms": percentile_ms(delays, 50),
        "delay p99 ms": percentile_ms(delays, 99),
        "first token p99 ms": percentile_ms([reply.first_token_seconds for reply in replies], 99),
        "tokens/s": sum(map(_rate, replies)),
    }


def _rate(reply):
    times = token_times([reply])
    (first_sent_at, _), (_, last_arrived_at) = times[0], times[-1]
    return (len(times) - 1) / (last_arrived_at - first_sent_at)
