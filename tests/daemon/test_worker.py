import threading
from unittest import mock

import gevent

from worker.daemon import worker
from worker.daemon.settings import Settings


def test_two_models_do_not_load_their_tokenizers_at_once(monkeypatch):
    """transformers imports its parts on first use, and a second thread may find them missing."""
    meeting, have_met = threading.Barrier(2), []

    def load(*_):
        try:
            meeting.wait(0.2)
        except threading.BrokenBarrierError:
            have_met.append(False)
        else:
            have_met.append(True)

    monkeypatch.setattr(worker, "Model", load)
    settings, seats = Settings.model_construct(), [mock.Mock(), mock.Mock()]
    loads = [gevent.spawn(worker.load_listed_model, settings, seat) for seat in seats]
    gevent.joinall(loads, raise_error=True)
    assert have_met == [False, False]
