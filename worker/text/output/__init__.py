"""Token stream to answer: stops, reasoning and tool calls. No I/O.

What each stage has released depends only on the text so far, never on how it was split. That is
what lets a new worker replay an answer and carry on without repeating anything.
"""
