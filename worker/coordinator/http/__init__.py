"""The HTTP server: routes, event streams, metrics and pages."""
