"""The part of the Responses API that needs the store."""
