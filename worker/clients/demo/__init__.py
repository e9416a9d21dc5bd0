"""The whole product on one machine: a generation server, a coordinator, a worker and a chat."""
