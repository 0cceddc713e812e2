"""A throwaway Airflow home that keeps the real one out of reach.

`lifecycle` decides when it opens, and `home` is the sandbox itself. It finds the team's project with `layout`, takes
its options from `environment`, and is filled by `copies` and `linked_files`. `rehoming` and `leftovers` move an Airflow
that was imported earlier. `database` makes the metadata database, and `seeds` reads the export files.

This package may use `compat`, `settings` and `errors`. It knows nothing of parsing Dag files or of running tasks.
"""
