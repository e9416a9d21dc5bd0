"""The workers that are connected to this coordinator."""
