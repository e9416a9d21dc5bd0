"""Clients of any OpenAI-compatible URL. They load no model code."""
