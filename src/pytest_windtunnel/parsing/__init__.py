"""Turns a Dag folder into records.

`corpus` is the way in: it has each file parsed, and joins the `records`. `parsed_file` is one file's import and its
checks, and `live_bag` does the same in pytest's own process for tests that need real objects. `masking` hides secrets.

The rooms are `processes` (the fork server and its children), `cache`, `spies` and `lookups`.
This package may use `sandbox`, `compat`, `settings` and `errors`. It knows a check only by the name in a job.
"""
