"""Inference Worker. Every Python name in this package is internal: use its commands."""
