"""Workers behind one OpenAI-compatible endpoint. Clients and workers meet only in `service`."""
