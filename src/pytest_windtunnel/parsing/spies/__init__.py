"""Spies notice what a Dag file does as it is imported: what it reads, whom it connects to, and when it asks the time.

Each is a context manager that patches or listens, and tells a function or an `input_log`. `input_tracing` joins those
that the cache needs, `fingerprints` gives an input's state, and `callers` tells on whose behalf something runs.
This package may use `lookups`, the records and `user_code`. It starts no process and stores nothing in the cache.
"""
