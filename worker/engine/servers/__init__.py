"""Generation servers and the models on them: speaking to them, their health and their slots."""
