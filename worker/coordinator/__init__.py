"""Workers behind one OpenAI-compatible endpoint. `api` and `fleet` meet only in `service`."""
