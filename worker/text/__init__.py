"""Conversation to prompt, and the model's output to an answer. No I/O."""
