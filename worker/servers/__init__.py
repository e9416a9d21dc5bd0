"""Generation servers behind one interface, and the safety server."""
