"""Runs one attempt at a job, and names the cause if it fails."""
