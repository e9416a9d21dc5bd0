"""One module or package for each client API. Nothing below them knows any of these APIs."""
