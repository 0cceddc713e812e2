"""What can be told from source code without running it."""
