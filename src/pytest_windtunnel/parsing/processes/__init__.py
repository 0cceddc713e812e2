"""The processes that parse: a fork server, a child for each file, and the pool in pytest that keeps them at work."""
