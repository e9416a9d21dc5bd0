"""Finds how long and how many requests a generation server can take."""
