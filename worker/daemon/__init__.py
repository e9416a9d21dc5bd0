"""The long-lived process: its link to the coordinator, its slots, and how it starts and stops."""
