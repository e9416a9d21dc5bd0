"""gpt-oss writes a series of messages. Each one's header names its channel, and any tool.

<|channel|>analysis<|message|>A thought.<|end|><|start|>assistant
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>
"""

from worker.text.families.family import CallFormat, Family, Markers
from worker.text.families.formats import named_json

MESSAGE, END = "<|message|>", "<|end|>"
RECIPIENT = "to=functions."
ANSWER = Markers(f"<|channel|>final{MESSAGE}", END)

_CALLS = CallFormat(
    "harmony",
    f"<|channel|>commentary {RECIPIENT}",
    "",
    named_json.reader(rf"{named_json.NAME}(?=[\s<])[^{{\0]{{0,256}}?<\|message\|>"),
    before_name="",
    after_name=f" <|constrain|>json{MESSAGE}",
    inner_markers=("<|start|>", "<|constrain|>"),
    has_json_arguments=True,
)

FORMATS = [_CALLS]
FAMILY = Family(
    thoughts=(Markers(f"<|channel|>analysis{MESSAGE}", END),),
    answer=ANSWER,
    wraps_every_answer=True,
    calls=_CALLS,
    ends=("<|return|>", "<|call|>"),
    has_channels=True,
)
