"""pytest's side of the checks: the catalog's items, each Dag file's own items, the plan, xdist and the watch.

An item asks `parsing` for records and `checks` for findings, and hands those to `reports`.
"""
