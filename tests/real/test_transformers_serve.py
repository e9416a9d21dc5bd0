"""The chat route of `transformers serve` answers through the fleet as it does directly."""

import openai
import pytest

from tests.real.fleet import FRANCE, about_a_circle, fleet_of, outcome


@pytest.fixture(scope="module")
def fleet(transformers_serve):
    with fleet_of(transformers_serve, MODEL_PROMPT_FORMAT="server") as running:
        yield running


@pytest.mark.parametrize("max_tokens", [3, 16])
def test_a_chat_is_the_servers_own(fleet, max_tokens):
    direct = outcome(fleet.chat_directly(FRANCE, max_tokens=max_tokens))
    assert direct[0].startswith("The capital of")
    assert outcome(fleet.chat(FRANCE, max_tokens=max_tokens)) == direct


def test_what_it_would_drop_in_silence_is_refused(fleet):
    with pytest.raises(openai.BadRequestError, match="no vision"):
        fleet.chat(about_a_circle("red"))
    with pytest.raises(openai.BadRequestError, match="tools"):
        fleet.chat(FRANCE, tools=[{"type": "function", "function": {"name": "time"}}])
