"""Decides which job runs where, and sees each through to its end."""
