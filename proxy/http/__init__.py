"""The client side of HTTP: connections, head checks and the sink."""
