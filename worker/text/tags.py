"""Tags that models write. A prompt may open one that the output then closes."""

THINK, END_THINK = "<think>", "</think>"
CLOSE_THINKING = f"\n{END_THINK}\n\n"
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

ALL = (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL, PYTHON_TAG)
