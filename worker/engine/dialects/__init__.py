"""One module for each kind of generation server."""
