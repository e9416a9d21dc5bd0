"""The items of a stored response, as later requests and /input_items get them."""

from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from worker.coordinator.frontends.fields import Object, note
from worker.coordinator.frontends.responses.request import InputItem, InputMessage, InputText
from worker.coordinator.frontends.responses.shapes import OutputText
from worker.coordinator.frontends.responses.writer import item_id
from worker.protocol import codec

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}

read_items = msgspec.json.Decoder(list[InputItem]).decode  # An output is valid input too.
read_objects = msgspec.json.Decoder(list[Object]).decode


class ItemList(Struct):
    data: Annotated[list[Object], note("The items.")]
    first_id: Annotated[str | None, note("Of the first item here.")]
    last_id: Annotated[str | None, note("Of the last item here. Send it as `after` for more.")]
    has_more: Annotated[bool, note("Whether there is another page.")]
    object: Literal["list"] = "list"


class DeletedResponse(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: Annotated[bool, note("Always true.")] = True


def encode_input(response_id: str, items: list[InputItem]) -> bytes:
    """In the shape in which they are listed: each with an id, and content in parts."""
    listed = []
    for index, item in enumerate(items):
        if isinstance(item, InputMessage) and isinstance(item.content, str):
            part = OutputText if item.role == "assistant" else InputText
            item = InputMessage(item.role, [part(item.content)])
        fields = msgspec.to_builtins(item)
        own_id = item_id(_PREFIXES.get(fields["type"], "fco"), response_id, f"in{index}")
        listed.append(fields | {"id": own_id, "status": "completed"})
    return codec.encode(listed)
