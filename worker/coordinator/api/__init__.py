"""The side that clients see: HTTP in OpenAI's shapes."""
