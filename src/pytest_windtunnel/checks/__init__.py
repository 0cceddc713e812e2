"""The checks. Each is one module that returns findings, and one row of `catalog`."""
