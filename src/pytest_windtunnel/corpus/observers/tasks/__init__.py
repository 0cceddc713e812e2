"""What tasks will do when they run, read once for a file and shared by several observers."""
