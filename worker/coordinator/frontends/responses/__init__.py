"""OpenAI's Responses API. What needs the store is in http/responses."""
