"""A Dag folder in, records out: each file is imported and checked in a process of its own."""
