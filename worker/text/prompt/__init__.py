"""Conversation to prompt: formats, marker defusing and the context budget. No I/O."""
