"""The ways to put a job to a server, and to turn its output into an answer."""
