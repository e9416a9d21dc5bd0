"""The chat route of `transformers serve` answers through the fleet as it does directly."""

import openai
import pytest

from tests.real.fleet import FRANCE, about_a_circle, fleet_of, outcome
from tests.support.real_servers import transformers_server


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


def test_a_seed_is_refused_only_where_requests_share_their_random_numbers(fleet):
    assert fleet.chat(FRANCE, temperature=1, seed=7, max_tokens=2).choices
    flags = ("--continuous-batching", "--cb-num-blocks", "8", "--cb-max-batch-tokens", "64")
    with transformers_server(*flags) as server, fleet_of(server) as batching:
        with pytest.raises(openai.BadRequestError, match="seed"):
            batching.chat(FRANCE, temperature=1, seed=7)
        assert "Paris" in batching.chat(FRANCE, seed=7).choices[0].message.content
