"""One job in, its events out. It talks to generation servers, and never sees a websocket."""
