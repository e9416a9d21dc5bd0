"""Inference Worker. Every Python name in this package is internal: use its commands."""

__version__ = "0.2.0"
