"""Workers behind one OpenAI-compatible endpoint."""
