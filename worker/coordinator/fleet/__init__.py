"""The side that workers see: links, the registry, queues and dispatch."""
