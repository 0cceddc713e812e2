"""Follow a function's source through the user's helpers and constants, without running any of it."""
