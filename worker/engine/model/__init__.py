"""What the worker knows about the model that it serves, and how it finds that out."""
