"""OpenAI's Responses API, without anything that needs stored state."""
