"""A model whose template knows nothing of tools."""

import openai
import pytest

from tests.support.scripted_server import GREETING
from tests.support.stack import TOOLS
from tests.support.templates import FORGETFUL

pytestmark = pytest.mark.xdist_group("coordinator_plain_template")

TEMPLATE = FORGETFUL


def test_tools_are_refused_unless_they_may_not_be_called(chat):
    with pytest.raises(openai.BadRequestError, match="ignored") as refusal:
        chat(tools=TOOLS)
    assert refusal.value.param == "tools"
    assert chat(tools=TOOLS, tool_choice="none").choices[0].message.content == GREETING
