"""What outlasts a coordinator: responses, usage and drains, in SQLite or in Redis."""
